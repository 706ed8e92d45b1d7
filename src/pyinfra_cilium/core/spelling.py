"""The one "did you mean"."""

import re
from collections.abc import Callable, Collection
from difflib import get_close_matches

# Comparing costs time, and no name that we know is longer.
_LONGEST_NAME = 100
# In a short name one letter makes another word: cilium_node is not cilium_mode.
_SHORT_NAME = 10


def _normalize_letters(name: str) -> str:
    return re.sub(r"[-_\s]", "", name[:_LONGEST_NAME].lower())


def find_respelling(typed: str, known: Collection[str]) -> str | None:
    """The known name that differs only in case, dashes, underscores or spaces."""
    return next((name for name in known if _normalize_letters(name) == _normalize_letters(typed)), None)


def is_typo(typed: str, known: str) -> bool:
    """Whether only case, separators or one keystroke set two names apart."""
    typed, known = _normalize_letters(typed), _normalize_letters(known)
    if typed == known or len(known) <= _SHORT_NAME or abs(len(typed) - len(known)) > 1:
        return typed == known
    # Compare what follows the first difference.
    while typed and known and typed[0] == known[0]:
        typed, known = typed[1:], known[1:]
    added, dropped, replaced = typed[1:] == known, typed == known[1:], typed[1:] == known[1:]
    swapped = typed[:2] == known[:2][::-1] and typed[2:] == known[2:]
    return added or dropped or replaced or swapped


def find_closest(
    typed: str,
    known: Collection[str],
    *,
    likeness: float = 0.6,
    key: Callable[[str], str] = _normalize_letters,
) -> str | None:
    """The name that was most likely meant. `key` gives the form in which names are compared."""
    slips = (name for name in known if is_typo(typed, name))
    shuffled = (
        name for name in known if sorted(_normalize_letters(name)) == sorted(_normalize_letters(typed))
    )
    if found := next(slips, None) or next(shuffled, None):
        return found
    by_key = {key(name): name for name in sorted(known, key=len)}
    close = get_close_matches(key(typed[:_LONGEST_NAME]), by_key, n=1, cutoff=likeness)
    return by_key[close[0]] if close else None
