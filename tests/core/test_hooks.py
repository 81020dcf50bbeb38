"""A stranger adds a store, a command and a naming of steps, through the hook and public names alone."""

import copy
import io
import sys

import numpy as np
import pytest

import ckport
from ckport import Error, Stat
from ckport.testing import assert_same
from support import filled, plugin, registry_with

FILES = {}


class Reader:
    stride = 1 << 16

    def __init__(self, content):
        self._content = content

    def pread(self, offset, size):
        return self._content[offset : offset + size]

    def close(self):
        pass


class Shelf(ckport.Store):
    """Files in a dict, to read."""

    @classmethod
    def connect(cls, url, options):
        if options.get("key", "right") != "right":
            raise Error("the key is wrong")
        return cls(), "/" + url.partition("://")[2].strip("/")

    def url(self, path):
        return f"shelf:/{path}"

    def stat(self, path):
        if path in FILES:
            return Stat(False, len(FILES[path]), str(hash(FILES[path])))
        return Stat(True, 0, "") if self.list(path) else None

    def list(self, path):
        inside = path.rstrip("/") + "/"
        names = [name.removeprefix(inside).partition("/") for name in FILES if name.startswith(inside)]
        return {name: bool(slash) for name, slash, _ in names}

    def open(self, path, stat):
        return Reader(FILES[path])


class Writer:
    seekable = False

    def __init__(self, path):
        self._path, self._content = path, b""

    def reserve(self, offset, size):
        pass

    def pwrite(self, offset, chunk):
        assert offset == len(self._content)
        self._content += bytes(chunk)

    def close(self):
        FILES[self._path] = self._content

    def abort(self):
        pass


class WritableShelf(Shelf):
    def create(self, path):
        return Writer(path)

    def move(self, source, target):
        for name in self._under(source):
            FILES[target + name.removeprefix(source)] = FILES.pop(name)

    def remove(self, path):
        for name in self._under(path):
            del FILES[name]

    def _under(self, path):
        return [name for name in FILES if f"{name}/".startswith(f"{path}/")]


def shelf(cls):
    FILES.clear()
    np.savez(buffer := io.BytesIO(), w=np.arange(3))
    FILES["/old/checkpoint_5.npz"] = buffer.getvalue()
    return registry_with(lambda it: it.add_store("shelf", cls))


def test_a_store_of_five_methods_is_read_and_not_written():
    registry = shelf(Shelf)
    assert ckport.steps("shelf://old", registry=registry) == [5]
    assert ckport.load("shelf://old", registry=registry)["w"].tolist() == [0, 1, 2]
    with pytest.raises(Error, match="store that can only be read"):
        filled("shelf://new/a.npz", registry=registry)
    with pytest.raises(Error, match="the key is wrong"):
        ckport.Location("shelf://old", {"key": "wrong"}, registry=registry)


@pytest.mark.parametrize("format", ["safetensors", "orbax"])
def test_with_three_more_it_takes_runs_and_keeps_no_litter(format):
    registry = shelf(WritableShelf)
    for step in (1, 2, 3):
        assert filled("shelf://new/run", step, f"{format} step={step} keep=2", registry=registry).verified
    filled("shelf://new/run", 9, f"{format} step=3", overwrite=True, registry=registry)
    assert ckport.steps("shelf://new/run", registry=registry) == [2, 3]
    assert ckport.load("shelf://new/run", registry=registry)["a"][0, 0] == 9
    assert not [name for name in FILES if ckport.Store.HIDDEN in name]


def test_a_checkpoint_from_it_can_be_copied():
    ckpt = ckport.open("shelf://old", registry=shelf(Shelf))
    assert_same(copy.deepcopy(ckpt), ckpt)


COUNT = """
import ckport

class Count(ckport.Command):
    def configure(self, parser):
        parser.add_argument("src")
        parser.add_argument("--most", type=int, default=9)

    def run(self, arguments):
        with ckport.open(arguments.src, registry=self.registry) as ckpt:
            ckport.note("Counted.")
            self.show([f"{len(ckpt)} leaves\\x1b"])
            return int(len(ckpt) > arguments.most)

@ckport.hookimpl
def ckport_register(registry):
    registry.add_command(NAME, "counting:Count", summary="count 100% of the leaves")
"""


@pytest.fixture
def counting(here):
    def write(name="count"):
        with open("counting.py", "w") as file:
            file.write(f"NAME = {name!r}{COUNT}")
        return "--plugin", "counting.py"

    filled("a.npz")
    yield write
    sys.modules.pop("counting")


def test_a_command_gets_its_arguments_the_terminal_and_the_exit_status(cli, counting):
    assert cli("count", "a.npz", *counting()) == (0, "3 leaves\\x1b\n", "ckport: note: Counted.\n")
    assert cli("count", "a.npz", "--most", 2, *counting()).status == 1
    status, _, err = cli("count", "absent.npz", *counting())
    assert status == 2 and err.startswith("ckport: cannot read absent.npz")


def test_a_command_is_in_the_help_and_the_listing(cli, counting, capsys):
    assert "count 100% of the leaves" in cli("plugins", *counting()).out
    assert "count 100% of the leaves" in cli("plugins", "count", *counting()).out
    with pytest.raises(SystemExit):
        cli("--help", *counting())
    assert "count 100% of the leaves" in capsys.readouterr().out


def test_a_command_cannot_take_the_place_of_ckports_own(cli, counting):
    status, out, err = cli("inspect", "a.npz", *counting("inspect"))
    assert status == 0 and "float32" in out and "'inspect' of the plugin counting.py was left out" in err


def test_a_naming_finds_the_step_among_several_numbers(here):
    def by_round(name):
        return ("loss#_round#", name.rpartition("round")[2]) if "_round" in name else None

    for loss, number in ((9, 1), (4, 2)):
        filled(f"run/loss{loss}_round{number}.npz", number)
    registry = ckport.Registry([plugin(lambda it: it.add_step_naming("rounds", by_round))])
    assert ckport.steps("run", registry=registry) == [1, 2]
