"""What was written against a release, and what a release wrote, keeps working."""

import array
import copy
import json
import os
import shutil
import subprocess
import sys
import tomllib
import types
import weakref

import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import ckport
import public_api
import stored_files
from ckport import Checkpoint, Context, Damaged, Data, Error, Holds, Location, Metadata, Node, Step, Tensor
from support import CORPUS, ROOT, filled, registry_with, snapshot

RELEASE = ROOT / "tests/stored/release-0.1.0"
API = json.loads((RELEASE / "api.json").read_text())
FILES = json.loads((RELEASE / "files.json").read_text())


def test_todays_interface_includes_the_releases():
    # Unless replay= is given, the buffer is still not read. The new default only adds a note that says so.
    harmless = ["--from dopamine: the default of replay is no longer false"]
    assert list(public_api.breaks(API, public_api.describe())) == harmless


@pytest.mark.parametrize(
    ("name", "change", "fault"),
    [
        ("ckport.convert", lambda found: found.reverse(), "the order"),
        ("ckport.convert", lambda found: found.pop(), "registry is gone"),
        ("ckport.convert", lambda found: found[-1].pop("default"), "the default of registry"),
        ("ckport.convert", lambda found: found[1].update(takes="positional-only"), "dst is given in another way"),
        ("ckport.Holds", lambda found: found.append({"name": "x", "takes": "keyword-only"}), "x is new and required"),
        ("--to trax", lambda found: found[0]["choices"].remove("flat"), "layout no longer takes ['flat']"),
        ("command convert", lambda found: found[3].update(how="StoreAction None"), "-t is given in another way"),
    ],
)
def test_a_break_would_be_seen(name, change, fault):
    change(changed := copy.deepcopy(API[name]))
    (found,) = public_api.breaks(API, API | {name: changed})
    assert found.startswith(f"{name}: {fault}")
    assert list(public_api.breaks({name: API[name]}, {})) == [f"{name} is gone"]


def test_its_template_and_its_tutorial_pass_their_own_tests(tmp_path):
    shutil.copytree(RELEASE / "tutorial", tmp_path, dirs_exist_ok=True)
    package = shutil.copytree(RELEASE / "plugin_template", tmp_path / "package")
    project = tomllib.loads((package / "pyproject.toml").read_text())["project"]
    ((name, module),) = project["entry-points"]["ckport"].items()
    (info := package / "src/ckport_npydir-0.1.0.dist-info").mkdir()  # all that installing it would add
    (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    (info / "entry_points.txt").write_text(f"[ckport]\n{name} = {module}\n")
    path = os.pathsep.join([str(package / "src"), *sys.path])
    words = [sys.executable, "-m", "pytest", "-q", "test_mine.py", "package/tests"]
    done = subprocess.run(words, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr


def test_its_tutorials_commands_run_without_a_warning(cli, tmp_path):
    blob, clip = (
        shutil.copy(RELEASE / f"tutorial/{name}.py", tmp_path / f"old_{name}.py") for name in ("blob", "clip")
    )
    run = ROOT / "examples/old_run"
    for words in (
        ["convert", run, tmp_path / "model.blob"],
        ["diff", run, tmp_path / "model.blob"],
        ["convert", run, tmp_path / "run", "--step", "all", "--to", "blob indent=2 keep=5"],
        ["inspect", run, "-t", "clip 0.1 **/kernel", "--stats"],
    ):
        status, _, err = cli(*words, "--plugin", blob, "--plugin", clip)
        assert (status, err) == (0, "")
    assert sorted(os.listdir(tmp_path / "run")) == ["checkpoint_10.blob", "checkpoint_9.blob"]


@pytest.mark.filterwarnings("error::ckport.Note")
@pytest.mark.parametrize("name", FILES)
def test_a_file_that_it_wrote_opens_as_it_did_then(name):
    assert stored_files.contents(RELEASE / "files" / name) == FILES[name]


def test_there_is_a_file_of_each_format_that_it_wrote():
    written = {name.removeprefix("--to ") for name in API if name.startswith("--to ")}
    assert written == {found["format"] for found in FILES.values()}


@pytest.mark.parametrize("suffix", ["pt", "safetensors", "npz", "pkl.gz", "orbax"])
def test_its_record_gives_torch_the_versions_of_its_modules(tmp_path, suffix):
    import torch

    ckport.convert(RELEASE / f"files/state-dict.{suffix}", tmp_path / "back.pt", strict=True)
    original = torch.load(CORPUS / "torch/zip-state-dict/model.pt")
    assert torch.load(tmp_path / "back.pt")._metadata == original._metadata


@pytest.mark.parametrize("name", ["items", "items.safetensors"])
def test_its_record_gives_orbax_its_items(tmp_path, name):
    ckport.convert(RELEASE / "files" / name, tmp_path, dst_format="orbax step=4", strict=True)
    assert sorted(each.name for each in (tmp_path / "4").iterdir() if each.is_dir()) == ["config", "ema", "params"]
    assert json.loads((tmp_path / "4/config/metadata").read_text()) == {"lr": 0.01, "widths": [4, 2], "name": "demo"}


def test_its_record_gives_trax_its_layout(tmp_path):
    ckport.convert(RELEASE / "files/trax.npz", tmp_path / "model.pkl.gz", dst_format="trax")
    assert snapshot(tmp_path).keys() == snapshot(RELEASE / "files/trax").keys()


class Ledger:
    """A format that inherits nothing, with each method of contract 1 and with helpers whose names are now special."""

    holds = Holds(dtypes={"uint8"}, sep="/", directory=True)

    def sniff(self, source):
        return source.name.endswith(".ledger") and source.is_file()

    def steps(self, directory):
        names = [name for name in reversed(directory.names()) if self.is_finished(name)]
        return [Step(int(name[0]), directory / name, tuple(self.files(directory / name))) for name in names]

    def is_finished(self, name):
        return name.endswith(".ledger")

    def locate(self, source):
        return source.parent / source.name.replace(".label", ".ledger")

    def files(self, source):
        return [source, source.parent / source.name.replace(".ledger", ".label")]

    def read_block(self, source):
        return Tensor("uint8", [source.data().size], source.data())

    def read(self, source, context, *, partial: str = ""):
        name = self.files(source)[1].read().decode() + partial
        metadata = Metadata(step=int(source.name[0]), details={"formats": len(context.registry.formats)})
        return Checkpoint({(name,): self.read_block(source)}, metadata=metadata)

    def prepare(self, ckpt, target, step):
        return ckpt.subtree("kept")

    def write(self, ckpt, target, step: int):
        (((name,), tensor),) = ckpt.items()
        ledger, label = self.files(target / f"{step}.ledger")
        with ledger.create() as out:
            out.write_tensor(tensor)
        with label.create() as out:
            out.write(name.encode())
        return ledger


def test_a_format_with_a_layout_of_its_own(tmp_path):
    registry = registry_with(lambda it: it.add_format("ledger", Ledger, parts=["*.label"]))
    assert registry.problems == []
    for step in (1, 2, 3):
        tree = {"kept": {"w": np.uint8([step])}, "other": 1}
        assert ckport.save(tree, tmp_path, format=f"ledger step={step} keep=2", registry=registry).verified
    assert sorted(os.listdir(tmp_path)) == ["2.label", "2.ledger", "3.label", "3.ledger"]
    assert ckport.load(tmp_path, registry=registry) == {"w": 3}
    assert ckport.load(tmp_path / "2.label", format="ledger partial=2", registry=registry) == {"w2": 2}


def test_a_program_makes_a_context_and_locations(tmp_path):
    filled(tmp_path / "a.npz")
    with Context() as context:
        assert context.like is None and "npz" in context.registry.formats
        assert len(context.open(Location(tmp_path) / "a.npz", format="npz")) == 3
        with pytest.raises(Error, match="no earlier steps"):
            context.history(1)
    with Context(ckport.Registry(), str(tmp_path)) as context:
        context.like, context.registry = context.open("a.npz"), ckport.Registry(installed=False)
        assert not context.registry.formats
        assert context.like.metadata.source == Location(tmp_path / "a.npz", {}, registry=context.registry)


def test_a_program_extends_locations_and_keeps_a_cache_by_them(tmp_path):
    class Tagged(Location):
        def __init__(self, path, tag):
            super().__init__(path)
            self.tag = tag

    filled(tmp_path / "a.npz")
    cache = weakref.WeakKeyDictionary({(place := Location(tmp_path / "a.npz")): 1})
    assert cache[tagged := Tagged(str(place), "mine")] == 1 and len(ckport.open(tagged)) == 3


def test_a_reader_gives_numpys_text_as_a_plain_value(tmp_path):
    ckport.save(Checkpoint({("name",): np.str_("net")}), tmp_path / "a.safetensors")
    assert ckport.load(tmp_path / "a.safetensors") == {"name": "net"}


def test_a_program_extends_and_rewords_errors(tmp_path):
    class Refused(Damaged):
        def __init__(self, code):
            super().__init__(f"code {code}", ["a detail"])

    def refuse(ckpt):
        error = Refused(7)
        error.message = f"{error.message}, it says."
        raise error

    filled(tmp_path / "a.npz")
    with pytest.raises(Refused) as caught:
        ckport.open(tmp_path / "a.npz", transforms=[refuse])
    assert caught.value.message == f"cannot apply 'refuse' to {tmp_path / 'a.npz'}: code 7, it says."
    assert (caught.value.details, str(caught.value)) == (("a detail",), f"{caught.value.message}\n  a detail")


def test_a_program_reads_the_registrys_tables():
    registry = ckport.Registry()
    npz, adam = registry.formats["npz"], registry.pickle_types["optax._src.transform.ScaleByAdamState"]
    assert (npz.name, npz.origin, list(npz.suffixes), npz.writes, npz.missing()) == (
        "npz",
        "ckport",
        [".npz"],
        True,
        None,
    )
    assert npz.plugin.holds.record and callable(registry.transforms["cast"].load())
    assert (adam.base, adam.fields) == ("namedtuple", ("count", "mu", "nu"))


def test_a_plugin_brings_a_file_system():
    class Vault(MemoryFileSystem):
        protocol, store, pseudo_dirs = "vault", {}, [""]

        def __init__(self, scheme):
            super().__init__()

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.rpartition("://")[2])

    registry = registry_with(lambda it: it.add_filesystem("vault", Vault))
    filled("vault+deep://shelf/a.npz", 5, registry=registry)
    assert list(Vault.store) == ["/shelf/a.npz"]
    assert ckport.load("vault+deep://shelf/a.npz", registry=registry)["a"][0, 0] == 5


def test_a_bridge_inherits_nothing_and_has_no_unfilled(tmp_path):
    class Bridge:
        def expand(self, value):
            if type(value) is array.array:
                return Tensor("uint8", [len(value)], Data.of(value))
            return Node(children=vars(value)) if type(value) is types.SimpleNamespace else NotImplemented

        def rebuild(self, like, content):
            return self.from_numpy(content) if type(like) is array.array else types.SimpleNamespace(**content)

        def from_numpy(self, values):
            return array.array("B", values.tobytes())

    registry = registry_with(lambda it: it.add_framework("plain", Bridge, modules=["types"]))
    saved, blank = (types.SimpleNamespace(w=array.array("B", values)) for values in ([1, 2], [0, 0]))
    ckport.save(saved, tmp_path / "a.npz", registry=registry)
    assert ckport.load(tmp_path / "a.npz", like=blank, registry=registry) == saved
    assert ckport.load(tmp_path / "a.npz", into="plain", registry=registry) == vars(saved)
