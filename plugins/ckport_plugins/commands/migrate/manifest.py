"""Reading `ckport.toml`, and finding every mistake in it that needs no look at a checkpoint."""

from __future__ import annotations

import json
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ckport import Error
from ckport.text import suggest

from ...messages import failing_at
from ...text_files import decode_text_file

Number = int | float
Choice = Number | str | None

VERSION = 1
USUAL_NAME = "ckport.toml"

_TEXT, _TEXTS, _TABLE = "text in quotes", "a list of strings", "a table"
_STEP, _FLAG = 'a number or a word such as "latest", "best" or "all"', "true or false"
_TYPES: dict[str, tuple[type, ...]] = {
    _TEXT: (str,),
    _TEXTS: (list, str),
    _TABLE: (dict,),
    _STEP: (int, float, str),
    _FLAG: (bool,),
}
_MIGRATION = {
    "src": _TEXT,
    "dst": _TEXT,
    "exclude": _TEXTS,
    "from": _TEXT,
    "to": _TEXT,
    "step": _STEP,
    "transforms": _TEXTS,
    "like": _TEXT,
    "strict": _FLAG,
    "src_options": _TABLE,
    "dst_options": _TABLE,
}
_TOP = {"plugins": _TEXTS, "lock": _TEXT, "lock_options": _TABLE, "defaults": _TABLE}
_MAP = {"file": _TEXT, "naming": _TEXT, "architectures": _TEXTS}
_VARIABLE = re.compile(r"\$\{(\w+)\}")


@dataclass(frozen=True, kw_only=True)
class Migration:
    """One `[[migration]]`, with the defaults filled in."""

    label: str
    src: str
    dst: str
    exclude: tuple[str, ...] = ()
    src_format: str | None = None
    dst_format: str | None = None
    step: Choice = None
    transforms: tuple[str, ...] = ()
    like: str | None = None
    strict: bool = False
    src_options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    dst_options: Mapping[str, Any] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class MapFile:
    """One `[[map]]`, which `port` may use."""

    file: str
    naming: str
    architectures: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Manifest:
    path: str
    root: str  # the directory that relative paths start from
    migrations: tuple[Migration, ...]
    plugins: tuple[str, ...]
    maps: tuple[MapFile, ...]
    lock: str
    lock_options: Mapping[str, Any] = field(repr=False)

    @classmethod
    def read(cls, path: str) -> Manifest:
        path = os.path.expanduser(path)
        if os.path.isdir(path):
            path = os.path.join(path, USUAL_NAME)
        with failing_at(path, "read"):
            document = _parse(path)
            if (version := document.pop("version", VERSION)) not in (VERSION, str(VERSION)):
                raise Error(f"it has version {version!r}, and this ckport reads version {VERSION}. Upgrade ckport.")
        tables, problems = document.pop("migration", None), list[str]()
        maps = _map_files(document.pop("map", []), problems)
        top = _checked(document, _TOP, "at the top", problems)
        defaults = _checked(top.get("defaults", {}), _MIGRATION, "[defaults]", problems)
        if isinstance(tables, dict):
            problems.append("write [[migration]], with two pairs of brackets.")
        elif not problems and not (isinstance(tables, list) and {type(each) for each in tables} == {dict}):
            problems.append("it has no [[migration]] with a src and a dst.")
        if problems:
            raise refusal(path, problems)
        migrations = [_migration(table, defaults, f"migration {n}", problems) for n, table in enumerate(tables, 1)]
        if problems:
            raise refusal(path, problems)
        return cls(
            path=path,
            root=os.path.realpath(os.path.dirname(path)),
            migrations=tuple(migrations),
            plugins=top.get("plugins", ()),
            maps=maps,
            lock=top.get("lock", "ckport.lock"),
            lock_options=top.get("lock_options", defaults.get("dst_options", {})),
        )


def refusal(path: str, problems: list[str]) -> Error:
    problems = list(dict.fromkeys(problems))
    if len(problems) == 1:
        return Error(problems[0], remedy="Nothing was written.").at(path, "use")
    return Error(f"it has {len(problems)} problems", problems, remedy="Nothing was written.").at(path, "use")


def as_key(name: str, value: object) -> str:
    """An argument of `convert` as a manifest has it, for messages."""
    if name == "overwrite":
        return "--force"
    key = {"src_format": "from", "dst_format": "to"}.get(name, name)
    return key if value is None else f"{key} = {json.dumps(value)}"


def with_slashes(path: str) -> str:
    """A path as any system reads it, whichever system it was typed on."""
    return path if "://" in path else path.replace("\\", "/")


def decode(content: bytes) -> str:
    """Text as any editor saves it: UTF-8 or UTF-16, with or without a mark, and with any line ends."""
    return re.sub(r"\r+\n?", "\n", decode_text_file(content))


def _parse(path: str) -> dict[str, Any]:
    if not os.path.exists(path):
        raise Error("there is no such file. Name the manifest, or write one with a [[migration]] that has src and dst.")
    with open(path, "rb") as file:
        text = decode(file.read())
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        # Single quotes are the remedy for both a Windows path and a regular expression.
        hint = " Put text with a backslash in single quotes." if re.search(r"'\\'|hex value", str(error)) else ""
        if not hint and re.search("[\xa0\u2018-\u201d]", text):
            hint = " It has curly quotes or no-break spaces, as when pasted from a document; type them again."
        raise Error(f"it is not valid TOML: {error}.{hint}") from None


def _migration(table: dict[str, Any], defaults: dict[str, Any], label: str, problems: list[str]) -> Migration:
    known = len(problems)
    values = defaults | _checked(table, _MIGRATION, label, problems)
    if len(problems) == known:  # a misspelt key is not also a missing one
        problems += [f"{label} has no {key}." for key in ("src", "dst") if key not in values]
    if isinstance(step := values.get("step"), str) and re.fullmatch(r"-?\d+(\.\d+)?", step):
        values["step"] = float(step) if "." in step else int(step)
    formats = {"src_format": values.pop("from", None), "dst_format": values.pop("to", None)}
    return Migration(**{"label": label, "src": "", "dst": "", **formats, **values})


def _map_files(tables: Any, problems: list[str]) -> tuple[MapFile, ...]:
    if not isinstance(tables, list) or not all(isinstance(each, dict) for each in tables):
        problems.append("write [[map]], with two pairs of brackets.")
        return ()
    checked = [_checked(table, _MAP, f"map {number}", problems) for number, table in enumerate(tables, 1)]
    problems += [
        f"map {number} has no {key}." for number, each in enumerate(tables, 1) for key in _MAP if key not in each
    ]
    return tuple(MapFile(**values) for values in checked if values.keys() == _MAP.keys())


def _checked(table: dict[str, Any], keys: dict[str, str], label: str, problems: list[str]) -> dict[str, Any]:
    values = {}
    for key, value in table.items():
        try:
            values[key] = _value(key, value, keys)
        except Error as error:
            problems.append(f"{label}: {error}")
    return values


def _value(key: str, value: Any, keys: dict[str, str]) -> Any:
    if key not in keys:
        if key in _MIGRATION:
            raise Error(f"the key '{key}' belongs under [defaults] or [[migration]].")
        if key in (*_TOP, "version"):
            raise Error(f"the key '{key}' belongs at the top, before the first table.")
        known = [*keys, "version", "migration", "map"] if keys is _TOP else keys
        raise Error(f"there is no key '{key}'. {suggest(key.lower(), known)}")
    kind = keys[key]
    if type(value) not in _TYPES[kind] or (type(value) is list and not all(type(each) is str for each in value)):
        raise Error(f"{key} must be {kind}.")
    if kind is _TEXTS:
        texts = [value] if isinstance(value, str) else value
        return tuple(texts if key == "transforms" else (_path(key, text) for text in texts))
    if key in ("src", "dst", "like", "lock", "file"):
        return _path(key, value)
    return _expanded(value) if key.endswith("_options") else value


def _path(key: str, text: str) -> str:
    if not text.strip():
        raise Error(f"{key} is empty.")
    if re.search(r"[\0-\x1f]", text):
        raise Error(f"{key} has a control character, as when \\n follows a Windows directory. Use single quotes.")
    return with_slashes(_expanded(text))


def _expanded(value: Any) -> Any:
    """`value` with each `${NAME}` taken from the environment."""

    def variable(match: re.Match[str]) -> str:
        if not os.environ.get(match[1]):  # CI systems give a secret that is not set as an empty text
            raise Error(f"the environment variable {match[1]} is not set.")
        return os.environ[match[1]]

    if isinstance(value, dict):
        return {key: _expanded(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_expanded(each) for each in value]
    return _VARIABLE.sub(variable, value) if isinstance(value, str) else value
