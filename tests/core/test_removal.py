"""--force removes only the checkpoint that it replaces, keep= only steps, and each removal is reported."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import ckport
from ckport import Error
from support import CORPUS, filled, snapshot

pytestmark = pytest.mark.usefixtures("here")


def value_of(place, **options):
    return ckport.load(place, **options)["a"][0, 0]


def unchanged(before):
    return before.items() <= snapshot(".").items()


@pytest.mark.parametrize("format", ["safetensors", "torch", "orbax", "npz", "flax"])
@pytest.mark.parametrize("directory", ["exp", "exp/"])
@pytest.mark.parametrize("is_marked", [True, False])
def test_force_keeps_the_other_checkpoints_in_a_directory(cli, format, directory, is_marked):
    for value, name in enumerate(["default", "large", "ema"]):
        filled(f"exp/{name}", value, "orbax")
        if not is_marked:  # as Orbax saved before 0.6
            os.unlink(f"exp/{name}/_CHECKPOINT_METADATA")
    before = snapshot(".")
    cli("convert", "exp/large", directory, "--to", format, "--force")
    assert unchanged(before)


def test_force_keeps_a_copy_that_lies_inside_a_step():
    filled("run", 1, "orbax step=5 ocdbt=false")
    filled("run/5/backup", 2, "orbax")
    report = filled("run", 3, "orbax step=5", names="ab", overwrite=True)
    assert value_of("run/5/backup") == 2 and not os.path.exists("run/5/default/c")
    assert "run/5/default/c/0.0" in report.replaced


def test_force_keeps_weights_of_another_format_beside_the_new_ones():
    filled("hf/pytorch_model.bin")
    with pytest.raises(Error, match=r"holds hf/pytorch_model\.bin already.*overwrite=True"):
        ckport.convert("hf", "hf", dst_format="safetensors")
    assert ckport.convert("hf", "hf", dst_format="safetensors", overwrite=True).replaced == ()
    assert sorted(os.listdir("hf")) == ["model.safetensors", "pytorch_model.bin"]


@pytest.mark.parametrize(("old", "new"), [("", "shard=64"), ("shard=64", ""), ("shard=64", "shard=128")])
@pytest.mark.parametrize("name", ["hf/", "hf/weights.safetensors"])
def test_force_removes_the_rest_of_the_same_checkpoint_and_says_so(name, old, new):
    filled(name, 1, f"safetensors {old}")
    filled("new.pt", 2)
    before = snapshot(".")
    foreseen = ckport.convert("new.pt", name, dst_format=f"safetensors {new}", overwrite=True, dry_run=True)
    assert snapshot(".") == before
    report = ckport.convert("new.pt", name, dst_format=f"safetensors {new}", overwrite=True)
    assert set(report.replaced) == set(foreseen.replaced) == before.keys() - {"new.pt"}
    assert sorted(os.listdir("hf")) == sorted(map(os.path.basename, report.files))


def test_force_clears_a_damaged_tree_that_would_hide_the_new_one():
    shutil.copytree(CORPUS / "orbax/v0.12-train-state/ckpt", "old")
    os.truncate("old/_METADATA", 9)
    filled("old", 2, "orbax", overwrite=True)
    assert value_of("old") == 2


@pytest.mark.parametrize(
    "names",
    [
        "fold_1.pt fold_2.pt",
        "resnet_50.pt resnet_101.pt",
        "consolidated.00.pth consolidated.01.pth",
        "seed_1/pytorch_model.bin seed_2/pytorch_model.bin",
        "1/pytorch_model.bin 2/pytorch_model.bin",
        "ensemble_model_1.pt ensemble_model_2.pt",
        "arbiter_1.pt arbiter_2.pt",
    ],
)
def test_keep_neither_prunes_nor_joins_what_may_be_no_steps(names):
    for name in names.split():
        filled(f"d/{name}")
    before = snapshot(".")
    report = filled("d/", 2, "torch step=1000 keep=1")
    assert unchanged(before) and report.destination == "d/checkpoint_1000.pt"
    assert "prefix=" in " ".join(report.notes)


def test_keep_spares_shards_that_are_named_like_steps():
    filled("d/model_1.pt", names="ab")
    filled("d/model_2.pt", names="cd")
    assert filled("d/", 2, "torch step=3 keep=1").pruned == ()


def test_prefix_says_that_a_series_is_steps():
    for step in (1, 2):
        filled(f"d/actor_{step}.pt")
    assert filled("d/", 2, "torch step=3 keep=2 prefix=actor_").pruned == ("d/actor_1.pt",)
    assert sorted(os.listdir("d")) == ["actor_2.pt", "actor_3.pt"]


@pytest.mark.parametrize(
    ("link", "text"),
    [("best", "step_1"), ("best.bin", "step_1/pytorch_model.bin"), ("best/m.bin", "../step_1/pytorch_model.bin")],
)
def test_keep_spares_what_a_link_leads_to(link, text):
    for step in (1, 2):
        filled(f"run/step_{step}/pytorch_model.bin", step)
    Path("run", link).parent.mkdir(exist_ok=True)
    os.symlink(text, f"run/{link}")
    report = filled("run", 3, "torch step=3 keep=1")
    assert value_of(f"run/{link}") == 1 and report.pruned == ("run/step_2",)
    assert "step_1 was not pruned" in " ".join(report.notes)


def test_keep_follows_a_chain_of_links_and_removes_a_linked_step_as_a_link():
    for step in (1, 2):
        filled(f"elsewhere/{step}.pt", step)
        os.makedirs("run", exist_ok=True)
        os.symlink(f"../elsewhere/{step}.pt", f"run/model_{step}.pt")
    os.symlink(os.path.abspath("run/model_1.pt"), "run/best.pt")
    assert filled("run", 3, "torch step=3 keep=1").pruned == ("run/model_2.pt",)
    assert (value_of("run/best.pt"), value_of("elsewhere/2.pt")) == (1, 2)


def test_keep_spares_a_linked_step_in_a_formats_own_layout():
    for step in (1, 2):
        ckport.save({"algorithm": {"w": np.ones(2)}}, "run", format=f"alf step={step}")
    os.symlink("ckpt-1-optimizer", "run/favourite")
    ckport.save({"algorithm": {"w": np.ones(2)}}, "run", format="alf step=3 keep=1")
    assert ckport.steps("run") == [1, 3]


@pytest.mark.parametrize("name", ["current.orbax", "current.orbax/"])
def test_force_replaces_a_link_to_a_directory(name):
    filled("v1.orbax", 1)
    os.symlink("v1.orbax", "current.orbax")
    assert filled(name, 2, overwrite=True).replaced == ("current.orbax",)
    assert (value_of("v1.orbax"), value_of("current.orbax")) == (1, 2)


def test_force_refuses_a_link_to_a_directory_that_holds_more():
    filled("v1/model.safetensors")
    Path("v1/tokenizer.json").write_text("{}")
    os.symlink("v1", "current")
    with pytest.raises(Error, match=r"current is a link to .*v1.*Name that"):
        filled("current", 2, "safetensors", overwrite=True)
    assert value_of("v1") == 1


def test_a_run_that_is_a_link_takes_steps():
    filled("scratch", 1, "orbax step=1")
    os.symlink("scratch", "run")
    for _ in range(2):
        filled("run", 2, "orbax step=2 keep=1", overwrite=True)
    assert os.listdir("scratch") == ["2"] and os.path.islink("run")


def test_a_link_that_waits_for_its_file_needs_force():
    os.symlink(".git/annex/objects/absent", "a.pt")
    with pytest.raises(Error, match="overwrite=True"):
        filled("a.pt")


@pytest.mark.parametrize("format", ["safetensors", "torch"])
def test_one_shard_is_refused_as_a_destination(format):
    filled("hf/", 1, "safetensors shard=64")
    before = snapshot(".")
    with pytest.raises(Error, match="one file of the checkpoint hf"):
        filled("hf/model-00002-of-00003.safetensors", 2, format, overwrite=True)
    assert snapshot(".") == before


@pytest.mark.parametrize(("name", "format"), [("a.pt", None), ("a.orbax", None), ("a/", "safetensors shard=64")])
def test_replaced_files_keep_their_mode_and_new_ones_take_it(name, format):
    filled(name, names="ab", format=format)
    for path in Path().rglob("*"):
        path.chmod(0o700 if path.is_dir() else 0o600)
    filled(name, 2, format, overwrite=True)
    assert {path.stat().st_mode & 0o777 for path in Path().rglob("*") if path.is_file()} == {0o600}
    assert os.stat(name).st_mode & 0o077 == 0


@pytest.mark.parametrize("format", ["torch", "orbax"])
def test_a_step_that_cannot_be_deleted_is_reported_and_blocks_nothing(monkeypatch, format):
    for step in (1, 2):
        filled("run", step, f"{format} step={step}")
    stuck = next(path for path in sorted(Path("run").rglob("*")) if path.is_file()).stat().st_ino

    def unlink(path, real=os.unlink):
        if os.path.lexists(path) and os.lstat(path).st_ino == stuck:
            raise PermissionError(errno.EPERM, "Operation not permitted")
        real(path)

    monkeypatch.setattr(os, "unlink", unlink)
    report = filled("run", 3, f"{format} step=3 keep=1")
    assert [name[-4:].removesuffix(".pt")[-1] for name in report.pruned] == ["2"]
    assert "could not be deleted: Operation not permitted" in " ".join(report.notes)
    filled("run", 4, f"{format} step=4")
    assert value_of("run") == 4


def test_a_whole_run_in_place_reads_only_the_old_steps():
    for step in (1, 2, 3):
        filled(f"run/checkpoint_{step}.pt", 4 * step)
    how = {"step": "all", "dst_format": "torch", "transforms": ["average run/checkpoint_1.pt"]}
    report = ckport.convert("run", "run", overwrite=True, **how)
    assert [value_of("run", step=step) for step in (1, 2, 3)] == [4, 6, 8]
    assert report.replaced == tuple(f"run/checkpoint_{step}.pt" for step in (1, 2, 3))


@pytest.mark.parametrize("format", ["torch", "safetensors"])
def test_a_whole_run_in_place_changes_nothing_if_a_late_step_fails(format):
    for step in (1, 2):
        filled(f"run/checkpoint_{step}.pt", step)
    last = Path("run/checkpoint_2.pt")
    last.write_bytes(last.read_bytes().replace(np.float32(2).tobytes() * 16, bytes(64), 1))
    before = snapshot(".")
    with pytest.raises(ckport.Damaged, match="checksum"):
        ckport.convert("run", "run", step="all", dst_format=format, transforms=["cast bf16"], overwrite=True)
    assert snapshot(".") == before


def test_a_whole_run_with_keep_prunes_what_its_dry_run_names():
    for step in (3, 4, 5):
        filled(f"old/checkpoint_{step}.pt", step)
    for step in (1, 2):
        filled(f"new/checkpoint_{step}.npz", step)
    foreseen, done = (ckport.convert("old", "new", step="all", dst_format="npz keep=2", dry_run=dry) for dry in (1, 0))
    assert foreseen.pruned == done.pruned == ("new/checkpoint_1.npz", "new/checkpoint_2.npz")
    assert ckport.steps("new") == [4, 5]


def test_the_command_names_each_removal(cli):
    for step in (1, 2):
        filled(f"run/checkpoint_{step}.pt", step)
    words = "convert", "run", "run", "--to", "torch step=2 keep=1", "--force"
    assert "Would replace run/checkpoint_2.pt\nWould prune run/checkpoint_1.pt\n" in cli(*words, "--dry-run").out
    assert "Replaced run/checkpoint_2.pt\nPruned run/checkpoint_1.pt\n" in cli(*words).out


def test_a_dry_run_over_a_checkpoint_reads_no_tensor():
    filled("out.npz")
    unreadable = ckport.Tensor("uint8", [4], ckport.Data.stream(4, lambda: 1 / 0))
    swap = [lambda ckpt: ckport.Checkpoint({("w",): unreadable})]
    assert ckport.convert("out.npz", "out.npz", transforms=swap, overwrite=True, dry_run=True).replaced == ("out.npz",)


def test_migrate_names_each_removal_and_its_dry_run_writes_nothing(cli):
    filled("a.npz")
    filled("new/", 1, "safetensors shard=64")
    filled("new/model.safetensors", 2, "safetensors shard=64", overwrite=True)
    Path("ckport.toml").write_text('[[migration]]\nsrc = "a.npz"\ndst = "new/"\nto = "safetensors"\n')
    before = snapshot(".")
    status, out, _ = cli("migrate", "--dry-run", "--force")
    assert (status, snapshot(".")) == (0, before) and "Would replace new/model-00003-of-00003.safetensors" in out
    assert "Replaced new/model-00003-of-00003.safetensors" in cli("migrate", "--force").out
