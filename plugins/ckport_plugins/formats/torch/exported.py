"""`torch.export.save`'s `.pt2`: for each program a graph, a state dict and constants.

Until torch 2.8, the state dict and the constants were each a whole `torch.save` inside the archive. Since, each storage
is a member, and a JSON file describes the tensors.
"""

import re
from typing import Any

from ckport import Damaged, Error, Node, Opaque

from ...zip_reader import Archive
from ..common.json_file import parse_json
from ..pickle import Unpickled, entries, is_count, load_pickle
from .members import Members
from .modules import ORDERED
from .saved import load_saved, with_constants
from .storages import META, Storage

EARLY_PROGRAM = "serialized_exported_program.json"  # until torch 2.7, in an archive with no root directory
_PROGRAM = re.compile(r"models/([^/]+)\.json")
_NOT_DATA = re.compile(
    r"archive_(format|version)|models/[^/]+\.json|data/sample_inputs/.*|serialized_(exported_program|example_inputs)\.\w+"
)
#: By their numbers in the schema of exported programs.
_DTYPES = {
    1: "uint8",
    2: "int8",
    3: "int16",
    4: "int32",
    5: "int64",
    6: "float16",
    7: "float32",
    8: "float64",
    9: "complex32",
    10: "complex64",
    11: "complex128",
    12: "bool",
    13: "bfloat16",
    28: "uint16",
    29: "float8_e4m3fn",
    30: "float8_e5m2",
    31: "float8_e4m3fnuz",
    32: "float8_e5m2fnuz",
    33: "float8_e8m0fnu",
    34: "uint32",
    35: "uint64",
}


def load_exported(members: Members, constants: bool) -> Unpickled:
    """The one program's state dict, or each program's under its name."""
    reader = _Reader(members)
    if EARLY_PROGRAM in members:
        parts = {"model": (reader.early("state_dict"), reader.early("constants"))}
    else:
        names = [match[1] for match in map(_PROGRAM.fullmatch, members.names) if match]
        parts = {name: (reader.payload(name, "weights"), reader.payload(name, "constants")) for name in names}
    if not parts:
        raise Error(
            "it is a .pt2 archive with no exported program, as AOTInductor makes with the weights compiled in",
            remedy="Name the file that torch.export.save wrote.",
        )
    programs = {
        name: with_constants(Node(ORDERED, weights), others, constants, "program")
        for name, (weights, others) in parts.items()
    }
    members.note_unread(_NOT_DATA)
    root = programs if len(programs) > 1 else next(iter(programs.values()))
    return Unpickled.of(root)


class _Reader:
    def __init__(self, members: Members) -> None:
        self._members = members
        self._storages: dict[str, Storage] = {}
        self._pickled: dict[str, Any] = {}

    def early(self, part: str) -> dict[str, Any]:
        name = f"serialized_{part}.pt"
        if name not in self._members:  # the first versions gave the same content another suffix, or had no constants
            name = f"serialized_{part}.json"
        return {} if part == "constants" and name not in self._members else self._saved_dict(name)

    def payload(self, program: str, part: str) -> dict[str, Any]:
        """A program's "weights" or its "constants"."""
        directory = f"data/{part}"
        if (whole := f"{directory}/{program}.pt") in self._members:
            return self._saved_dict(whole)
        name = f"{directory}/{program}_{part}_config.json"
        match parse_json(self._members.read(name), f"its member '{name}'"):
            case {"config": dict(config)}:
                return {key: self._entry(key, entry, directory) for key, entry in config.items()}
        raise Damaged(f"its member '{name}' describes no tensors")

    def _entry(self, key: str, entry: Any, directory: str) -> Any:
        match entry:
            case {"path_name": str(member), "use_pickle": True}:
                return self._unpickled(f"{directory}/{member}")
            case {
                "path_name": str(member),
                "tensor_meta": {"dtype": int(code), "sizes": [*sizes], "strides": [*strides], "storage_offset": offset},
            }:
                shape, steps = tuple(_number(size, key) for size in sizes), tuple(_number(s, key) for s in strides)
                return self._view(f"{directory}/{member}", code, _number(offset, key), shape, steps)
        raise Damaged(f"its description of {key!r} is malformed")

    def _view(self, member: str, code: int, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        if member not in self._storages:
            data = self._members.open(member)
            self._storages[member] = Storage("uint8", data.size, data, self._members.big_endian)
        storage = self._storages[member]
        if not storage.count and all(shape):
            return META
        if code not in _DTYPES:
            return Opaque(f"a tensor of torch.export's type {code}, which ckport lacks")
        return storage.view(offset, shape, strides, _DTYPES[code])

    def _saved_dict(self, name: str) -> dict[str, Any]:
        saved = self._unpickled(name) if self._members.open(name).size else {}
        if not all(type(key) is str for key in entries(saved)):
            raise Damaged(f"its member '{name}' is no dict of named tensors")
        return entries(saved)

    def _unpickled(self, name: str) -> Any:
        """A `torch.save`, or for an object that is no tensor a mere pickle."""
        if name not in self._pickled:
            data = self._members.open(name)
            if data.read(0, min(data.size, 2)) == b"PK":
                archive = Archive(data)
                root = next(iter(archive.members), "").partition("/")[0] + "/"
                found = load_saved(Members(archive, root, self._members.file), constants=False)
            else:
                found = load_pickle(data)
            self._pickled[name] = found.root
        return self._pickled[name]


def _number(symbolic: Any, key: str) -> int:
    match symbolic:
        case {"as_int": number} if is_count(number):
            return int(number)
    raise Damaged(f"its description of {key!r} has a size that is no number")
