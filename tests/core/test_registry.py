"""One bad plugin never takes the tool down."""

import subprocess
import sys

import numpy as np
import pytest

import ckport
from ckport import Error
from support import CORPUS, registry_with

SOURCE = CORPUS / "npz/pickled-dict-member/arrays.npz"
HOOK = "import ckport\n@ckport.hookimpl\ndef ckport_register(registry):\n    "


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a distribution whose entry point is one module."""

    def run(name, code):
        module = f"{name.replace('-', '_')}_{tmp_path.name}"
        (info := tmp_path / f"{name}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[ckport]\nplugin = {module}\n")
        (tmp_path / f"{module}.py").write_text(code)
        monkeypatch.syspath_prepend(tmp_path)

    return run


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import absent_module", "absent_module"),
        ("raise SystemExit(3)", "SystemExit"),
        (HOOK.replace("ckport_register", "ckport_regster") + "pass", "ckport_regster"),
        (HOOK.replace("(registry)", "(reg)") + "pass", "reg"),
        ("def ckport_register(registry): pass", "@ckport.hookimpl"),
        (HOOK + "registry.add_transform('half', abs); registry.add_format('x', 'a:B', sufixes=[])", "sufixes"),
        (HOOK + "pass\nCKPORT_CONTRACT = 99", "upgrade ckport"),
        (HOOK + "registry.add_format('npz', 'absent:Npz', magic=b'?')", "npz@bad-plugin"),
    ],
)
def test_a_broken_plugin_is_named_and_the_rest_work(install, cli, tmp_path, code, cause):
    install("bad-plugin", code)
    status, _, err = cli("convert", SOURCE, tmp_path / "out.npz")
    assert status == 0 and "bad-plugin" in err and cause in err
    assert "half" not in ckport.Registry().transforms


def test_a_name_that_two_strangers_take_must_be_qualified(install):
    install("one", HOOK + "registry.add_transform('twin', lambda: lambda ckpt: ckpt.subtree('plain'))")
    install("two", HOOK + "registry.add_transform('twin', lambda: lambda ckpt: ckpt)")
    with pytest.raises(Error, match="twin@one or twin@two"):
        ckport.open(SOURCE, transforms=["twin"], registry=ckport.Registry())
    assert list(ckport.open(SOURCE, transforms=["twin@one"], registry=ckport.Registry())) == [()]


def test_code_that_does_not_load_fails_only_where_it_is_needed(install, cli):
    install(
        "lab",
        HOOK
        + "registry.add_format('x', 'absent:X'); registry.add_transform('y', 'a:b', requires=['absent'], extra='all')",
    )
    assert cli("inspect", SOURCE).status == 0
    assert "'x' of the plugin lab does not load" in cli("inspect", SOURCE, "--from", "x").err
    assert "pip install 'lab[all]'" in cli("inspect", SOURCE, "-t", "y").err
    assert "unavailable" in cli("plugins").out


FAULTY = """
import ckport

class Faulty:
    def sniff(self, source):
        return 1 / 0

    def read(self, source):
        return ckport.Checkpoint({("a", "w"): ckport.Tensor("int8", [1], ckport.Data.stream(1, lambda: {}["oops"]))})

    def write(self, ckpt, target):
        raise ValueError("no ink")

@ckport.hookimpl
def ckport_register(registry):
    registry.add_format("faulty", Faulty)
    registry.add_transform("boom", lambda: lambda ckpt: [][0])
"""


@pytest.mark.parametrize(
    ("words", "parts"),
    [
        (["--from", "faulty"], ["faulty_plugin", "arrays.npz", "'a/w'", "KeyError: 'oops'"]),
        (["--to", "faulty"], ["faulty_plugin.py", "out.npz", "ValueError: no ink"]),
        (["-t", "boom"], ["faulty_plugin.py", "arrays.npz", "IndexError"]),
    ],
)
def test_an_exception_in_a_plugin_names_the_plugin_the_file_and_the_path(cli, tmp_path, words, parts):
    (plugin := tmp_path / "faulty_plugin.py").write_text(FAULTY)
    try:
        status, _, err = cli("convert", SOURCE, tmp_path / "out.npz", *words, "--plugin", plugin)
        assert status == 2 and all(part in err for part in parts), err
        assert cli("inspect", SOURCE, "--plugin", plugin).status == 0
    finally:
        del sys.modules["faulty_plugin"]


def test_a_tie_between_formats_names_both_unless_the_suffix_breaks_it(tmp_path):
    registry = ckport.Registry()
    registry.add_format("rival", "absent:Rival", magic=b"PK", suffixes=[".rival"])
    (tmp_path / "plain").write_bytes(SOURCE.read_bytes())
    with pytest.warns(ckport.Note), pytest.raises(Error, match="'npz' or 'rival'"):
        ckport.open(tmp_path / "plain", registry=registry)
    with pytest.warns(ckport.Note):
        assert ckport.open(SOURCE, registry=registry).metadata.format == "npz"
    assert "rival" not in ckport.Registry().formats


def test_listing_imports_no_plugins_code():
    script = "import sys, ckport.cli; ckport.cli.main(['plugins']); print(*(m for m in sys.modules if 'plugins.' in m))"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert {name for name in loaded.splitlines()[-1].split() if name.startswith("ckport_plugins")} == {
        f"ckport_plugins.{name}"
        for name in ("formats", "formats.pickled_types", "transforms", "frameworks", "stores", "commands", "maps")
    }


def test_what_ckport_has_gained_gives_way_to_a_plugin_that_had_it_first(tmp_path):
    class Theirs:
        def sniff(self, source):
            return source.head.startswith(b"GGUF")

        def read(self, source):
            return ckport.Checkpoint(
                {("theirs",): ckport.Tensor.from_range(source, source.data().size - 4, "uint8", [4])}
            )

        def write(self, ckpt, target):
            with target.create() as out:
                out.write(b"GGUF\3\0\0\0" + bytes(16))
                out.write_tensor(ckpt["theirs",])

    def register(registry):
        registry.add_format("gguf", Theirs, suffixes=[".gguf", ".h5", ".joblib"])
        registry.add_transform("lora", lambda: lambda ckpt: ckpt.map_paths(lambda _: ("theirs",)))

    registry = registry_with(register)
    assert not registry.problems and registry.formats["gguf@ckport"].is_built_in
    for name in ("a.gguf", "a.h5", "a.joblib"):
        ckport.convert({"w": np.ones(4, "u1")}, tmp_path / name, transforms=["lora"], registry=registry)
        assert list(ckport.load(tmp_path / name, registry=registry)) == ["theirs"]
