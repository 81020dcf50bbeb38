"""Read-only views whose entries are made only as they are asked for."""

from collections.abc import Callable, ItemsView, Iterator, Mapping, ValuesView
from functools import cached_property
from typing import Any, Generic, TypeVar

from .paths import Path, path_text, untyped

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


class ByName(dict[Path, Value]):
    """A dict by paths, in which a string finds a path as `inspect` shows it or as messages do."""

    @cached_property
    def _paths(self) -> dict[str, Path]:
        return {"/".join(untyped(path)): path for path in self} | {path_text(path): path for path in self}

    def __missing__(self, key: object) -> Value:
        if isinstance(key, str):
            return self[self._paths[key]]
        raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        return key in self._paths if isinstance(key, str) else super().__contains__(key)

    def get(self, key: Any, default: Any = None) -> Any:
        path: Any = self._paths.get(key) if isinstance(key, str) else key
        return super().get(path, default)
