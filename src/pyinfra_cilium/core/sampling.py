"""Deterministic samples of bounded size."""

from collections.abc import Collection, Sequence


def sample_evenly(names: Collection[str], most: int) -> list[str]:
    """A sample in even steps through the sorted names, which reaches each rack or pool that they spell."""
    return _take_even_steps(sorted(names), most)


def sample_in_order(nodes: Collection[str], order: Sequence[str], most: int) -> list[str]:
    """With the `order` of a rollout, half of the sample goes first, and the rest is spread through it."""
    usable = set(nodes)
    ordered = [node for node in order if node in usable]
    if not ordered:
        return sample_evenly(nodes, most)
    return ordered[: most // 2] + _take_even_steps(ordered[most // 2 :], most - most // 2)


def _take_even_steps(ordered: Sequence[str], most: int) -> list[str]:
    count = min(most, len(ordered))
    return [ordered[step * len(ordered) // count] for step in range(count)]
