"""`Conversion`, as a tool outside ckport would use it."""

import os
from pathlib import Path

import pytest

import ckport
from ckport import Conversion, Error, Location
from support import filled, registry_with, snapshot


@pytest.fixture(autouse=True)
def files(here):
    filled("a.npz", 1)
    filled("b.npz", 3)


def test_it_says_what_it_would_read_and_writes_nothing_until_it_runs():
    filled("run", 5, "safetensors step=7")
    before = snapshot(".")
    with Conversion("run", "out.pt", transforms=["average a.npz"], like="b.npz") as conversion:
        source, *others = conversion.inputs()
        assert (source.format, source.step) == ("safetensors", 7)
        assert source.files == (Location("run/checkpoint_7.safetensors"),)
        assert sorted(each.location.name for each in others) == ["a.npz", "b.npz"]
        assert (conversion.target(), conversion.plugins()) == (Location("out.pt"), {"ckport"})
        assert (conversion.existing(), conversion.is_written()) == ([], False) and snapshot(".") == before
        assert conversion.run().verified
    assert ckport.load("out.pt")["a"][0, 0] == 3


def test_a_tool_skips_what_is_done_and_replaces_what_is_not():
    def bring_up_to_date(source):
        with Conversion(source, "out.safetensors") as conversion:
            if conversion.is_written():
                return "skipped"
            there = conversion.existing()
            conversion.run(overwrite=True)
            assert conversion.is_written()
            return [file.name for file in there]

    assert [bring_up_to_date(name) for name in ("a.npz", "a.npz", "b.npz")] == [[], "skipped", ["out.safetensors"]]


def test_a_dry_run_may_come_before_the_real_one():
    with Conversion("a.npz", "out.pt", transforms=iter(["select a"])) as conversion:
        assert conversion.run(dry_run=True).tensors == 1 and not os.path.exists("out.pt")
        assert conversion.run().files == ("out.pt",)
        with pytest.raises(Error, match="already exists"):
            conversion.run()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"transforms": ["selct a"]}, "Did you mean 'select'"),
        ({"dst_format": "safetensors shrad=1GB"}, "Did you mean 'shard'"),
        ({"src_format": "npz viod=x"}, "Did you mean 'void'"),
        ({"like": "absent.npz"}, "like names absent.npz"),
    ],
)
def test_a_mistake_is_found_without_a_source(mistake, message):
    assert Conversion("absent.pt", "out.safetensors", dst_format="shard=1kB").check() == {"shard": 1000}
    with pytest.raises(Error, match=message):
        Conversion("absent.pt", "out.safetensors", **mistake).check()


def test_a_tool_has_its_own_paths_words_and_progress():
    os.renames("a.npz", "project/a.npz")
    done = {}

    def progress(phase, total):
        done[phase] = counts = [-total]
        return counts.append

    own = {"resolve": lambda name: f"project/{name}", "spelling": lambda name, value: f"<{name}>"}
    with Conversion("a.npz", "out.pt", **own) as conversion:
        conversion.run(progress=progress)
    assert Path("project/out.pt").is_file() and {k: sum(v) for k, v in done.items()} == {"Writing": 0, "Verifying": 0}
    with Conversion("a.npz", "out.pt", **own) as conversion, pytest.raises(Error, match="Pass <overwrite> to"):
        conversion.run()


def test_as_step_adds_to_a_run():
    filled("run", 5, "npz step=7")
    with Conversion("run", "new", dst_format="torch", as_step=True) as conversion:
        assert conversion.target() == Location("new/checkpoint_7.pt")
        conversion.run()
    assert ckport.steps("new") == [7]


def test_notes_and_plugins_are_told():
    def remark():
        return lambda ckpt: ckport.note("Seen.") or ckpt

    registry = registry_with(lambda it: it.add_transform("remark", remark))
    with Conversion("a.npz", "out.pt", transforms=["remark"], registry=registry) as conversion:
        assert conversion.notes == () and len(conversion.plugins()) == 2
        assert conversion.notes == conversion.run().notes == ("Seen.",)


def test_without_a_destination_it_only_reads():
    with Conversion("a.npz") as conversion:
        assert [each.format for each in conversion.inputs()] == ["npz"]
        with pytest.raises(Error, match="no destination"):
            conversion.run()
