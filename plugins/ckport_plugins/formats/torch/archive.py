"""torch has several kinds of zip archive. Each has all its members in one directory, and is told by one of them."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from ckport import Damaged, Data, Location

from ...zip_reader import Archive
from ..hub.names import weights_among
from ..pickle import Unpickled
from .early_script import MODEL, load_early_script
from .exported import EARLY_PROGRAM, load_exported
from .members import Members, Unzipped
from .package import load_package
from .saved import load_saved

#: Given the members, and whether the user asked for the constants.
Loader = Callable[[Members, bool], Unpickled]
_LOADERS: dict[str, Loader] = {
    ".data/extern_modules": load_package,
    "archive_format": load_exported,
    "data.pkl": load_saved,
    MODEL: load_early_script,
}
_VERSIONS = ("version", ".data/version")


class Layout(NamedTuple):
    root: str  # "archive/", or the stem that the file was saved under
    load: Loader


def layout_of(names: Collection[str]) -> Layout | None:
    """For the names of a zip archive's members."""
    marks = [name for name in names if name.partition("/")[2] in _LOADERS or name == EARLY_PROGRAM]
    # Other libraries' archives have a model.json too.
    marks = [name for name in marks if not name.endswith(MODEL) or name.removesuffix(MODEL) + "version" in names]
    if EARLY_PROGRAM in marks:
        return Layout("", load_exported)
    roots = {name.partition("/")[0] + "/" for name in marks}
    if len(roots) != 1:
        return None
    root = roots.pop()
    return next(Layout(root, load) for mark, load in _LOADERS.items() if root + mark in marks)


def unzipped_layout(directory: Location) -> Layout | None:
    """A `data.pkl` could be anyone's, so the archive's version must be there too.

    Weights in Hugging Face's layout come first, since they may have been written there since.
    """
    names = directory.names()

    def has(name: str) -> bool:
        return name.partition("/")[0] in names and (directory / name).is_file()

    if not any(map(has, _VERSIONS)) or weights_among(names):
        return None
    loaders = {**_LOADERS, EARLY_PROGRAM: load_exported}
    return next((Layout("", load) for mark, load in loaders.items() if has(mark)), None)


def load_archive(data: Data, constants: bool, file: Location | None) -> tuple[Unpickled, Data]:
    """What the first archive in `data` holds, and the bytes that follow it."""
    archive = Archive(data)
    if (layout := layout_of(archive.members)) is None:
        raise Damaged("it is a zip archive with no data.pkl")
    return layout.load(Members(archive, layout.root, file), constants), archive.tail


def load_unzipped(directory: Location, layout: Layout, constants: bool) -> Unpickled:
    pickle = directory / "data.pkl"
    return layout.load(Members(Unzipped(directory), layout.root, pickle if pickle.is_file() else None), constants)
