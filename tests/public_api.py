"""Describes the public interface of whichever ckport is installed, and compares two descriptions.

For each release, with its `testing` extra installed:

    python tests/public_api.py > tests/stored/release-VERSION/api.json

It asks only what a user could, so that it runs under any release.
"""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re
from unittest import mock

import pluggy

import ckport
import ckport.cli

MODULES = ["ckport", "ckport.dtypes", "ckport.text", "ckport.testing"]
CODECS = {
    "npy": ["read_npy", "write_npy", "npy_size"],
    "msgpack": ["read_msgpack", "write_msgpack"],
    "pickle": ["read_pickle", "write_pickle", "Record"],
}


def describe():
    """Each name, with its parameters if it takes any."""
    return dict(sorted({**names(), **hooks(), **commands(), **options()}.items()))


def names():
    things = {}
    for name in filter(importlib.util.find_spec, MODULES):
        module = importlib.import_module(name)
        things |= {f"{name}.{each}": getattr(module, each) for each in exports(module)}
    for name, documented in CODECS.items():
        module = importlib.import_module(f"ckport_plugins.formats.{name}")
        things |= {f"{module.__name__}.{each}": getattr(module, each) for each in documented if hasattr(module, each)}
    found = {name: signature(thing) for name, thing in things.items()}
    for name, thing in things.items():
        if inspect.isclass(thing) and thing.__module__.startswith("ckport"):
            found |= {f"{name}.{member}": signature(getattr(thing, member, None)) for member in members(thing)}
    return found


def exports(module):
    def is_own(name, value):
        is_function = callable(value) and getattr(value, "__module__", None) == module.__name__
        return not name.startswith("_") and (is_function or (name.isupper() and name != "TYPE_CHECKING"))

    return getattr(module, "__all__", None) or [name for name, value in vars(module).items() if is_own(name, value)]


def members(cls):
    """Its methods and attributes, with those that only an instance has, and the operators that it defines."""
    arguments = {"Registry": [], "Context": [], "Error": [""], "Pattern": [""], "Checkpoint": [{}]}.get(cls.__name__)
    found = set(dir(cls if arguments is None else cls(*arguments))) | set(getattr(cls, "__annotations__", ()))
    if dataclasses.is_dataclass(cls):
        found |= {field.name for field in dataclasses.fields(cls)}
    operators = {f"__{name}__" for name in ("bool", "enter", "exit", "getitem", "iter", "len", "truediv")}
    inherited = {name for base in cls.__mro__ if base.__module__ == "builtins" for name in dir(base)}
    return {name for name in found - inherited if not name.startswith("_") or name in operators}


def signature(thing):
    is_ours = (getattr(thing, "__module__", None) or "").startswith("ckport")
    if not is_ours or not (inspect.isclass(thing) or inspect.isroutine(thing)) or thing.__name__.startswith("__"):
        return None
    try:
        parameters = inspect.signature(thing).parameters.values()
    except ValueError:  # it is made as the built-in class that it extends
        return None
    return [parameter(each) for each in parameters]


def parameter(found):
    facts = {"name": found.name, "takes": found.kind.description}
    if found.kind in (found.VAR_POSITIONAL, found.VAR_KEYWORD):
        facts["default"] = "nothing"
    elif found.default is not found.empty:
        facts["default"] = "a function" if callable(found.default) else repr(found.default)
    return facts


def hooks():
    manager = pluggy.PluginManager
    with mock.patch.object(manager, "add_hookspecs", autospec=True, side_effect=manager.add_hookspecs) as spy:
        ckport.Registry()
    specs = inspect.getmembers(spy.call_args.args[1], inspect.isfunction)
    return {f"hook {name}": signature(function) for name, function in specs}


def run(*words):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert ckport.cli.main(list(words)) == 0
    return out.getvalue()


def parser_of(*words):
    """The parser that the command line builds for these words."""
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as spy,
        contextlib.suppress(SystemExit),
    ):
        run(*words)
    return spy.call_args.args[0]


def subparsers(parser):
    return next(action.choices for action in parser._actions if isinstance(action.choices, dict))


def commands():
    found = {"command ckport": [flag for action in parser_of()._actions for flag in flags(action)]}
    for name in subparsers(parser_of()):
        actions = subparsers(parser_of(name))[name]._actions
        found[f"command {name}"] = [flag for action in actions for flag in flags(action)]
    return found


def flags(action):
    facts = {"takes": "keyword-only" if action.option_strings else "positional-only"}
    facts["how"] = f"{type(action).__name__.strip('_')} {action.nargs}"
    if not action.required:
        facts["default"] = repr(action.default)
    if action.choices:
        facts["choices"] = list(action.choices)
    return [{"name": name, **facts} for name in action.option_strings or [action.metavar]]


def options():
    """From the lines of usage that `ckport plugins NAME` prints."""
    registry, found = ckport.Registry(), {}
    for name, entry in (*registry.formats.items(), *registry.transforms.items()):
        if entry.origin == "ckport":
            for flag, words in re.findall(rf"^(--from|--to|-t) '{name} ?(.*)'$", run("plugins", name), re.MULTILINE):
                found.setdefault(f"{flag} {name}", [option(word) for word in re.findall(r"\[[^\]]*\]|\S+", words)])
            found |= {f"suffix {suffix} of {name}": None for suffix in getattr(entry, "suffixes", ())}
    for table in ("frameworks", "filesystems", "pickle_types"):
        found |= {f"{table} {name}": None for name in getattr(registry, table)}
    return found


def option(word):
    name, is_keyword, shown = word.strip("[]").partition("=")
    kind = "keyword-only" if is_keyword else "variadic positional" if name.endswith("…") else "positional or keyword"
    facts = {"name": name.rstrip("…").lower(), "takes": kind}
    is_type = "|" in shown or shown.isupper()  # which is shown where the default is None
    if word.startswith("["):
        facts["default"] = "None" if is_type else shown
    if is_type:
        facts["choices"] = shown.split("|")
    return facts


def breaks(old, new):
    """Each way in which something that works with `old` could fail with `new`."""
    for name, parameters in old.items():
        if name not in new:
            yield f"{name} is gone"
        elif parameters is not None:
            yield from (f"{name}: {fault}" for fault in parameter_breaks(parameters, new[name] or []))


def parameter_breaks(old, new):
    def positions(parameters):
        return [each["name"] for each in parameters if "positional" in each["takes"]]

    if positions(new)[: len(positions(old))] != positions(old):
        yield f"the order {positions(old)} is now {positions(new)}"
    remaining = {each["name"]: each for each in new}
    for before in old:
        name = before["name"]
        if (now := remaining.pop(name, None)) is None:
            yield f"{name} is gone"
            continue
        is_wider = now["takes"] == "positional or keyword" and before["takes"].endswith("-only")
        if (now["takes"] != before["takes"] and not is_wider) or now.get("how") != before.get("how"):
            yield f"{name} is given in another way"
        if "default" in before and now.get("default") != before["default"]:
            yield f"the default of {name} is no longer {before['default']}"
        if "choices" in now and (lost := set(before.get("choices", ())) - set(now["choices"])):
            yield f"{name} no longer takes {sorted(lost)}"
    yield from (f"{name} is new and required" for name, each in remaining.items() if "default" not in each)


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(parameters)}" for name, parameters in describe().items()]
    print("{", ",\n".join(lines), "}", sep="\n")
