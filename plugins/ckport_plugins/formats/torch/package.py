"""`torch.package`: pickles among the source files of their classes, with storages in common under `.data/`."""

import re
from functools import partial
from typing import Any

from ckport import Damaged, Error, Node, note

from ..pickle import Global, Record, Unpickled, is_count
from .members import Members
from .modules import as_module
from .saved import script_state, source_code

_NOT_DATA = re.compile(r".*\.py|\.data/(extern_modules|python_version|ts_code/code/.*)")
_PICKLE_START = re.compile(rb"\x80[\x03\x04]")  # the protocols that the exporter allows
_SCRIPTS = ".data/ts_code"


def load_package(members: Members, constants: bool) -> Unpickled:
    """The one pickle's tree, or each pickle's under its member's name."""
    names = [name for name in members.names if _is_pickle(members, name)]
    if not names:
        raise Error("it is a torch.package with no pickle in it", remedy="Unzip it, and name the checkpoint inside.")
    importer = _Importer(members, constants)
    roots = {name: importer.load(name) for name in names}
    members.note_unread(_NOT_DATA)
    if len(names) == 1:
        note(f"The package was opened as its one pickle, {names[0]}.")
    return Unpickled.of(roots[names[0]] if len(names) == 1 else _by_directory(roots), importer.records)


def _by_directory(roots: dict[str, Any]) -> Node:
    top = Node()
    for name, root in roots.items():
        *packages, resource = name.split("/")
        node = top
        for package in packages:
            if type(node := node.setdefault(package, Node())) is not Node:
                break
        if type(node) is not Node or resource in node:
            raise Damaged(f"its member '{name}' shares a name with a directory")
        node[resource] = root
    return top


def _is_pickle(members: Members, name: str) -> bool:
    """A resource may have any name, and `save_binary` may have put a whole torch file there."""
    if name.startswith(".data/") or _NOT_DATA.fullmatch(name):
        return False
    member = members.peek(name)
    return member.size > 2 and bool(_PICKLE_START.match(member.read(0, 2))) and member.read(member.size - 1) == b"."


class _Importer:
    def __init__(self, members: Members, constants: bool) -> None:
        self._members, self._constants = members, constants
        self.records: list[Record] = []
        self._reduced: dict[int, Record] = {}
        self._scripts: dict[str, Record] = {}

    def load(self, name: str, persistent: Any = None) -> Any:
        found = self._members.load(name, persistent or self._persistent)
        self.records += found.records
        return found.root

    def _persistent(self, identifier: Any) -> Any:
        """A storage, or an object that reduces itself with the importer's help, as a traced module does."""
        match identifier:
            case ("reduce_package", *_, Global("torch.jit._script.unpackage_script_module"), (str(number),)):
                if number not in self._scripts:
                    self._scripts[number] = self._script(number)
                return self._scripts[number]
            case ("reduce_package", identity, Global(function), tuple(args)) if is_count(identity):
                return self._reduced.setdefault(identity, Record(function, args))
            case ("reduce_package", Global(function), tuple(args)):  # before torch 1.9
                return Record(function, args)
        return self._members.storage(identifier, ".data/{}.storage".format)

    def _script(self, number: str) -> Record:
        storage = partial(self._members.storage, member_for=".data/{}".format)
        module = self.load(f"{_SCRIPTS}/{number}/data.pkl", storage)
        if type(module) is not Record:
            raise Damaged("one of its scripts is no object")
        constants = self._members.load(f"{_SCRIPTS}/{number}/constants.pkl", storage).root
        code = source_code(self._members, f"{_SCRIPTS}/code")
        return as_module(module.name, script_state(module, constants, code, self._constants))
