"""The one parser of command lines, for the flags of k3s, the Cilium agent and the Cilium CLI."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple


class Argument(NamedTuple):
    # With its dashes. Empty for a word that is neither a flag nor a flag's value.
    flag: str
    # None for a flag that stands alone.
    value: str | None
    # As it was written, in one word or two.
    words: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.flag.lstrip("-")


def _is_flag(word: str) -> bool:
    """A negative number is a value."""
    return word.startswith("-") and word.lstrip("-")[:1].isalpha()


def parse_arguments(words: Iterable[object]) -> Iterator[Argument]:
    """`--flag=value`, `--flag value` and `--flag`, in their order."""
    unread = [str(word) for word in words][::-1]
    while unread:
        word = unread.pop()
        flag, equals, value = word.partition("=")
        if not _is_flag(word):
            yield Argument("", word, (word,))
        elif equals:
            yield Argument(flag, value, (word,))
        elif unread and not _is_flag(unread[-1]):
            value = unread.pop()
            yield Argument(flag, value, (word, value))
        else:
            yield Argument(flag, None, (word,))


def list_option_values(words: Iterable[object]) -> dict[str, list[str]]:
    """Every value of each flag, by the flag's name. A flag that stands alone is `true`."""
    found: dict[str, list[str]] = {}
    for argument in parse_arguments(words):
        if argument.flag:
            found.setdefault(argument.name, []).append("true" if argument.value is None else argument.value)
    return found
