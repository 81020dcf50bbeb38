"""A checkpoint's directory: one tree, or a step of a CheckpointManager with a directory for each *item*."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from ckport import Checkpoint, Damaged, Location, Metadata, note
from ckport.text import some

from ..common.json_file import read_json
from .ocdbt import MANIFEST
from .stores import PROCESS
from .tree import AGGREGATE, METADATA, Tree, is_tree

STEP_METADATA, RECORD, DEFAULT, JSON_FILE = "_CHECKPOINT_METADATA", "ckport.json", "default", "metadata"
#: The layout of a step that opens by item. `properties["layout"]` then has "tree" or "json" for each item.
_BY_ITEM = "orbax items"
#: With a name after it, the layout of a tree that belongs in that item when it is written as a step.
_ONE_ITEM = "orbax item "
#: The attribute that holds `custom_metadata` as JSON, unless that is itself a map of strings.
CUSTOM = "custom_metadata"

_V1_MARKER, COMMITTED = "orbax.checkpoint", "commit_success.txt"
#: The files that may lie directly in a checkpoint's directory.
TOP_FILES = (
    *(METADATA, AGGREGATE, MANIFEST, STEP_METADATA, RECORD, _V1_MARKER, COMMITTED),
    *("_sharding", "_strings.json"),
)
#: The files of an OCDBT store and Orbax's notes on arrays, from the tree's directory.
_STORE_FILE = re.compile(
    r"(ocdbt\.process_\w+/)?(manifest\.\w+|(d|ocdbt_data|ocdbt_meta)/[0-9a-f]{32})|array_metadatas/process_\d+"
)
#: The files of an array, from its own directory.
ARRAY_FILE = re.compile(r"\.zarray|zarr\.json|(c|\d+)([./]\d+)*")
_NUMBERED = re.compile(r"(.*[_-])?\d+(\.\d+)?(e-?\d+)?")
_STEP = re.compile(r"((checkpoint|ckpt|step)[_-])?\d+")
_UNFINISHED = ".orbax-checkpoint-tmp"
_MOST_UNFINISHED = 8  # more unmarked steps in a row come from an Orbax that writes no marker
#: The step metadata of ckport's first release, which wrote no marker.
_FIRST_RELEASE = {"item_handlers", CUSTOM}


def is_checkpoint(directory: Location) -> bool:
    if not directory.is_dir():
        return False
    if is_tree(directory) or any((directory / name).is_file() for name in (STEP_METADATA, _V1_MARKER)):
        return True
    if _is_item(directory / DEFAULT) or ((directory / MANIFEST).is_file() and (directory / "_sharding").is_file()):
        return True
    # An old step has no mark of its own. A directory of whole checkpoints, or of steps, must not pass for one.
    trees = [name for name in directory.names() if is_tree(directory / name)] if _is_numbered(directory.name) else []
    return bool(trees) and not any(
        _is_numbered(name) or _UNFINISHED in name or (directory / name / STEP_METADATA).is_file() for name in trees
    )


def _is_item(directory: Location) -> bool:
    """A tree that was saved by itself has its own step metadata, and the item of a step has none."""
    return is_tree(directory) and not (directory / STEP_METADATA).is_file()


def is_finished(step: Location, earlier: Iterable[Location]) -> bool:
    """Orbax marks a finished save on object stores, and since 0.12.3 everywhere. Only the steps before tell which."""
    if _is_marked(step) or not step.is_dir() or not any(map(_is_marked, islice(earlier, _MOST_UNFINISHED))):
        return True
    return _step_metadata(step).keys() == _FIRST_RELEASE


def in_its_item(ckpt: Checkpoint) -> Checkpoint:
    """A tree whose layout names the item that its project restores, as a step that has just that item."""
    layout = ckpt.metadata.layout or ""
    if not layout.startswith(_ONE_ITEM):
        return ckpt
    name = layout.removeprefix(_ONE_ITEM)
    properties = {**ckpt.metadata.properties, "layout": {name: "tree"}}
    step = Checkpoint({}, metadata=ckpt.metadata).graft((name,), ckpt)
    return step.with_metadata(layout=_BY_ITEM, properties=properties)


def item_kinds(metadata: Metadata) -> dict[str, Any]:
    """What each item was, if the checkpoint came from a step that opened by item."""
    layout, kinds = metadata.layout or "", None
    if layout == _BY_ITEM:
        kinds = metadata.properties.get("layout")
    elif layout.startswith(_BY_ITEM):  # records of the first release go on with the kinds as JSON
        with suppress(ValueError, RecursionError):
            kinds = json.loads(layout.removeprefix(_BY_ITEM))
    return kinds if isinstance(kinds, dict) else {}


def _is_marked(step: Location) -> bool:
    return (step / COMMITTED).is_file()


def _is_numbered(name: str) -> bool:
    return _NUMBERED.fullmatch(name) is not None


class Saved:
    """What one save left in a directory."""

    def __init__(self, directory: Location) -> None:
        self._directory = directory
        self._metadata = _step_metadata(directory)
        self._trees: dict[str, Tree] = {}  # by item; "" is the directory itself
        self._json: dict[str, Location] = {}
        self._deleted: list[str] = []
        handlers = self._metadata.get("item_handlers")
        self._handlers = handlers if isinstance(handlers, dict) else {}
        if _has_own_tree(directory) or (isinstance(handlers, str) and not (directory / DEFAULT).is_dir()):
            self._trees[""] = Tree(directory)
            return
        for name in sorted({*self._handlers, *(name for name in directory.names() if (directory / name).is_dir())}):
            self._add_item(name)
        if self._deleted and not self._trees:
            raise Damaged(f"it lacks the items that its {STEP_METADATA} lists: {some(self._deleted)}")
        if not self._trees and not self._json:
            raise Damaged(f"it has neither {METADATA}, nor the older {AGGREGATE}, nor an item with one of them")

    def _add_item(self, name: str) -> None:
        item, handler = self._directory / name, str(self._handlers.get(name, ""))
        if _UNFINISHED in name:
            raise Damaged(f"its save did not finish: {item} is still there")
        if _has_own_tree(item):
            self._trees[name] = Tree(item)
            return
        inside = [each for each in item.names() if each != COMMITTED]
        if name == "metrics" and inside in ([], ["metrics"]):
            return  # the manager's own record of which step is best, which it does not restore either
        if len(inside) == 1 and (inside[0] in (JSON_FILE, "data.json") or "Json" in handler):
            self._json[name] = item / inside[0]
        elif not item.exists():  # people delete the optimizer's state to save space, and Orbax restores the rest
            self._deleted.append(name)
        elif not inside:
            raise Damaged(f"the item {item} is empty")
        elif name == DEFAULT or re.search("PyTree|Standard", handler) or _has_arrays(item, inside):
            self._trees[name] = Tree(item)  # reading it tells what it lacks
        else:
            note(f"The item {item} was left out, because it is neither a tree nor JSON.", loss=True)

    def read(self) -> Checkpoint:
        for name in self._deleted:
            note(f"The item {self._directory / name} is listed but not there. The other items were read.", loss=True)
        items = {name: tree.read(is_recent=bool(self._metadata)) for name, tree in self._trees.items()}
        items |= {name: Checkpoint.from_tree(read_json(file)) for name, file in self._json.items()}
        if len(items) == 1 and self._is_unnamed(*items):
            (ckpt,) = items.values()
        else:
            ckpt = self._by_item(items)
        record = self._directory / RECORD
        custom = [self._metadata.get(CUSTOM), *(tree.custom_metadata for tree in self._trees.values())]
        return ckpt.with_metadata(
            attributes=_attributes(next(filter(None, custom), {})),
            record=record.read().decode(errors="replace") if record.is_file() else None,
        )

    def _by_item(self, items: dict[str, Checkpoint]) -> Checkpoint:
        names = sorted(items)
        metadata = Metadata(
            layout=_BY_ITEM,
            properties={"layout": {name: "json" if name in self._json else "tree" for name in names}},
            partial=next(filter(None, (item.metadata.partial for item in items.values())), None),
        )
        return Checkpoint.from_tree({name: items[name].to_nodes() for name in names}, metadata=metadata)

    def _is_unnamed(self, item: str) -> bool:
        if item in ("state", "pytree"):  # where the v1 API puts a tree that was given no name
            return ".v1." in str(self._handlers.get(item)) or (self._directory / _V1_MARKER).is_file()
        return item in ("", DEFAULT)

    def files(self) -> Iterator[Location]:
        """Its own files, and nothing that someone has put among them."""
        for item, tree in self._trees.items():
            if not self._owns(item):
                continue
            with suppress(Damaged):  # what can still be told must not stay and mix with a new tree
                tree.read()
            directory = self._directory / item if item else self._directory
            yield from (directory / name for name in directory.walk() if _belongs(name, tree))
            yield from tree.string_files
        for item, file in self._json.items():
            if self._owns(item):
                yield from filter(Location.is_file, (file, file.parent / COMMITTED))
        if "" not in self._trees:
            names = (*TOP_FILES, "metrics/metrics", f"metrics/{COMMITTED}")
            yield from filter(Location.is_file, (self._directory / name for name in names))

    def _owns(self, item: str) -> bool:
        """Whether a directory that opens as an item surely is one, and no checkpoint of its own that lies here."""
        if item == "" or self._handlers:
            return item == "" or item in self._handlers
        is_step = _STEP.fullmatch(self._directory.name) or self._metadata or (self._directory / _V1_MARKER).is_file()
        return not (self._directory / item / STEP_METADATA).is_file() and bool(is_step or len(self._trees) == 1)


def _has_own_tree(directory: Location) -> bool:
    return any((directory / name).is_file() for name in (METADATA, AGGREGATE, MANIFEST, "_sharding"))


def _has_arrays(directory: Location, names: list[str]) -> bool:
    return any(PROCESS.fullmatch(name) or (directory / name / ".zarray").is_file() for name in names[:8])


def _belongs(name: str, tree: Tree) -> bool:
    if name in TOP_FILES or _STORE_FILE.fullmatch(name):
        return True
    cuts = (at for at, letter in enumerate(name) if letter == "/")
    return any(name[:at] in tree.arrays and ARRAY_FILE.fullmatch(name, at + 1) for at in cuts)


def _step_metadata(directory: Location) -> dict[str, Any]:
    """Orbax rewrites this file after the save, and does without one that is broken."""
    file = directory / STEP_METADATA
    try:
        metadata = read_json(file) if file.is_file() else {}
    except Damaged as error:
        note(f"A file that the tensors do not need was ignored: {error}.")
        return {}
    return metadata if isinstance(metadata, dict) else {}


def _attributes(custom: Any) -> dict[str, str]:
    if isinstance(custom, dict) and all(isinstance(value, str) for value in custom.values()):
        return custom
    return {CUSTOM: json.dumps(custom)}
