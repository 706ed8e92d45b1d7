"""What a script prints as `key value` lines."""

from collections import defaultdict


class KeyValueOutput:
    def __init__(self, output: str, separator: str = " ") -> None:
        self.values: dict[str, list[str]] = defaultdict(list)
        for line in output.splitlines():
            key, _, value = line.partition(separator)
            self.values[key].append(value)

    def all(self, key: str) -> list[str]:
        return self.values.get(key, [])

    def first(self, key: str) -> str:
        """Empty if the script did not print the key."""
        return next(iter(self.all(key)), "")
