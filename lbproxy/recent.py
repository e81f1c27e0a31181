"""A mapping of bounded size."""

from collections.abc import Iterable
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class Recent(Generic[Key, Value]):
    """Keeps at least the `size` entries that were put last, and at most about twice as many.

    It has two generations and drops the older one whole, which costs far less than an exact LRU.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._newer: dict[Key, Value] = {}
        self._older: dict[Key, Value] = {}

    def __len__(self) -> int:
        return len(self._newer) + len(self._older)

    def put(self, keys: Iterable[Key], value: Value) -> None:
        if len(self._newer) >= self._size:
            self._older, self._newer = self._newer, {}
        for key in keys:
            self._newer[key] = value

    def get(self, key: Key) -> Value | None:
        return self._newer.get(key) or self._older.get(key)

    def get_all(self, keys: Iterable[Key]) -> list[Value]:
        """The values of those keys that it has."""
        newer, older = self._newer, self._older
        return [value for key in keys if (value := newer.get(key) or older.get(key))]
