"""Read-only views whose entries are made only as they are asked for."""

from collections.abc import Callable, ItemsView, Iterator, Mapping, ValuesView
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class Items(ItemsView[Key, Value]):
    """Its base class would look each key up."""

    def __init__(self, mapping: Mapping[Key, Value], items: Callable[[], Iterator[tuple[Key, Value]]]) -> None:
        super().__init__(mapping)
        self._items = items

    def __iter__(self) -> Iterator[tuple[Key, Value]]:
        return self._items()


class Values(ValuesView[Value], Generic[Key, Value]):
    def __init__(self, mapping: Mapping[Key, Value], values: Callable[[], Iterator[Value]]) -> None:
        super().__init__(mapping)
        self._values = values

    def __iter__(self) -> Iterator[Value]:
        return self._values()


class View(Mapping[Key, Value]):
    def __init__(self, items: Callable[[], Iterator[tuple[Key, Value]]], get: Callable[[Key], Value]) -> None:
        self._items, self._get = items, get

    def __getitem__(self, key: Key) -> Value:
        return self._get(key)

    def __iter__(self) -> Iterator[Key]:
        return (key for key, _ in self._items())

    def __len__(self) -> int:
        return sum(1 for _ in self._items())

    def items(self) -> ItemsView[Key, Value]:
        return Items(self, self._items)

    def values(self) -> ValuesView[Value]:
        return Values(self, lambda: (value for _, value in self._items()))
