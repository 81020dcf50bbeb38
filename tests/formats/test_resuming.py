"""A result lies where its trainer looks and has the number that it had, or a note says otherwise."""

import shutil

import pytest

import ckport
from support import CORPUS, ROOT, snapshot

RUNS = ROOT / "tests/projects/runs"
each_root = pytest.mark.parametrize(
    ("format", "run", "subdirectory", "file"),
    [
        ("alf", RUNS / "alf-june-2020", "train/algorithm", "ckpt-5"),
        ("dopamine", RUNS / "dopamine-4.0.9-dqn", "checkpoints", "ckpt.1"),
    ],
)


def mentions_root(report):
    return any("root=true" in note for note in report.notes)


@each_root
def test_root_writes_where_the_trainer_looks(tmp_path, format, run, subdirectory, file):
    report = ckport.convert(run, tmp_path / "new", dst_format=f"{format} root=true")
    assert (tmp_path / "new" / subdirectory / file).is_file() and not mentions_root(report)
    assert not ckport.diff(run, tmp_path / "new")


@each_root
def test_a_root_that_is_converted_without_it_gets_a_note(tmp_path, format, run, subdirectory, file):
    assert mentions_root(ckport.convert(run, tmp_path / "flat", dst_format=format))
    assert (tmp_path / "flat" / file).is_file()
    assert not mentions_root(ckport.convert(tmp_path / "flat", tmp_path / "again", dst_format=format))
    assert not mentions_root(ckport.convert(run, tmp_path / "named" / subdirectory, dst_format=format))
    existing = shutil.copytree(run, tmp_path / "existing")
    assert not mentions_root(ckport.convert(run, existing, dst_format=f"{format} step=9"))


@each_root
def test_steps_in_the_root_itself_are_neither_replaced_nor_pruned(tmp_path, format, run, subdirectory, file):
    ckport.convert(run, tmp_path, dst_format=format)
    misplaced = snapshot(tmp_path)
    ckport.convert(run, tmp_path, dst_format=f"{format} root=true")
    ckport.convert(run, tmp_path, dst_format=f"{format} step=9 keep=1")
    assert misplaced.items() <= snapshot(tmp_path).items()
    assert ckport.steps(tmp_path) == ckport.steps(tmp_path / subdirectory) == [9]


@pytest.mark.parametrize(
    ("format", "run", "step"),
    [
        ("alf", "alf/sac-three-steps", 10),
        ("apax", "apax/v0.14-trained/model", 1),
        ("dopamine", "dopamine/dqn-prelinen", 10),
        ("trax", "trax/v1.1-tuple-kept-copies/run", 12),
        ("trax", "trax/v1.4-loop-sidecars/run", 4),
        ("trax", "trax/ppo-4tuple/run", 12),
    ],
)
def test_a_step_is_relabelled_only_with_a_note(tmp_path, format, run, step):
    kept = ckport.convert(CORPUS / run, tmp_path / "kept", dst_format=f"{format} step={step}")
    moved = ckport.convert(CORPUS / run, tmp_path / "moved", dst_format=f"{format} step=77")
    assert "was relabelled" not in " ".join(kept.notes)
    assert f"Step {step} was relabelled as step 77" in " ".join(moved.notes)
