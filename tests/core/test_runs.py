import json
import os

import numpy as np
import pytest

import ckport
from ckport import Error
from support import CORPUS, snapshot


def make(directory, *names, format="flax"):
    """Each checkpoint holds its own name."""
    for name in names:
        ckport.save({"name": name, "w": np.zeros(2)}, directory / name, format=format)
    return directory


@pytest.mark.parametrize(
    ("names", "steps"),
    [
        (["checkpoint_9", "checkpoint_10"], [9, 10]),
        (["model_-3", "model_1e-05", "model_0.25"], [-3, 1e-05, 0.25]),
        (["ckpt-2.bin", "ckpt-11.bin"], [2, 11]),
        (["model_000050", "model_000200"], [50, 200]),
        (["9", "10"], [9, 10]),
        (["epoch3.pt", "epoch12.pt"], [3, 12]),
        (["epoch=9-step=40.ckpt", "epoch=10-step=44.ckpt"], [40, 44]),
        (["epoch=9-val_loss=0.52.ckpt", "epoch=10-val_loss=0.31.ckpt"], [9, 10]),
        (["step_9_loss_0.5.pt", "step_10_loss_0.3.pt"], [9, 10]),
        (["gpt2_run3_step_9.pt", "gpt2_run3_step_10.pt"], [9, 10]),
    ],
)
def test_the_latest_step_is_the_highest_number(tmp_path, names, steps):
    make(tmp_path, *names, "checkpoint_tmp", "checkpoint_99.orbax-checkpoint-tmp-123")
    (tmp_path / "log_100.txt").write_text("loss 0.1")
    assert ckport.steps(tmp_path) == steps
    assert ckport.load(tmp_path)["name"] == names[-1]
    assert ckport.load(tmp_path, step=steps[0])["name"] == names[0]


def test_model_sizes_are_not_steps(tmp_path):
    with pytest.raises(Error, match=r"Name one of resnet18\.bin, resnet50\.bin"):
        ckport.open(make(tmp_path, "resnet18.bin", "resnet50.bin"))


def test_best_is_chosen_only_when_asked_for(tmp_path):
    make(tmp_path, "step_1.bin", "model_best.bin")
    assert [ckport.load(tmp_path, step=step)["name"] for step in (None, "best")] == ["step_1.bin", "model_best.bin"]


def test_two_series_need_a_prefix(tmp_path):
    make(tmp_path, "actor_1", "critic_2")
    with pytest.raises(Error, match=r"actor_\*, critic_\*.*prefix="):
        ckport.open(tmp_path)
    assert ckport.load(tmp_path, format="flax prefix=actor_")["name"] == "actor_1"
    assert ckport.load(tmp_path, format="prefix=critic")["name"] == "critic_2"


def test_a_damaged_newest_step_falls_back_loudly_unless_asked_for(tmp_path, cli):
    os.truncate(make(tmp_path, "checkpoint_1", "checkpoint_2") / "checkpoint_2", 30)
    status, out, err = cli("inspect", tmp_path, "--json")
    assert (status, json.loads(out)["step"]) == (0, 1)
    assert "checkpoint_1" in err and "checkpoint_2" in err
    assert cli("inspect", tmp_path, "--step", "2").status == 2
    assert cli("convert", tmp_path, tmp_path / "out.pt", "--strict").status == 2


def test_a_missing_step_lists_those_that_are_there(tmp_path):
    with pytest.raises(Error, match=r"no step 5\. Choose from 2, 1"):
        ckport.open(make(tmp_path, "checkpoint_1", "checkpoint_2"), step=5)


def test_inspect_lists_the_steps(cli):
    assert "steps: 10, 9" in cli("inspect", CORPUS / "flax/v0.3-steps-9-10/run").out


def test_flax_finds_an_added_step_and_only_older_steps_are_pruned(tmp_path, cli):
    from flax.training import checkpoints

    run = make(tmp_path / "run", "checkpoint_1", "checkpoint_2", "checkpoint_3")
    (run / "checkpoint_0").write_text("notes, not a step")
    source, before = make(tmp_path, "new") / "new", snapshot(run)
    assert "Would prune" in (out := cli("convert", source, run, "--to", "flax step=10 keep=2", "--dry-run").out)
    assert "checkpoint_2" in out and snapshot(run) == before
    assert cli("convert", source, run, "--to", "flax step=10 keep=2").status == 0
    assert sorted(os.listdir(run)) == ["checkpoint_0", "checkpoint_10", "checkpoint_3"]
    assert checkpoints.restore_checkpoint(run, None)["name"] == "new"


def test_orbaxs_manager_finds_an_added_step(tmp_path):
    import orbax.checkpoint as ocp

    for step in (9, 10, 11):
        ckport.save({"w": np.full(2, step)}, tmp_path, format=f"orbax step={step} keep=2")
    manager = ocp.CheckpointManager(tmp_path)
    assert (manager.all_steps(), manager.restore(11)["w"].tolist()) == ([10, 11], [11, 11])


def test_a_new_step_goes_on_with_the_runs_names_and_never_prunes_newer_ones(tmp_path):
    make(tmp_path, "model_0005.pt", "model_0020.pt", format="torch")
    ckport.save({"w": 1}, tmp_path, format="torch step=7 keep=1")
    assert sorted(os.listdir(tmp_path)) == ["model_0007.pt", "model_0020.pt"]


def test_the_step_defaults_to_the_sources(tmp_path):
    ckport.convert(make(tmp_path / "a", "checkpoint_7"), f"{tmp_path}/b/", dst_format="npz")
    assert os.listdir(tmp_path / "b") == ["checkpoint_7.npz"]
    with pytest.raises(Error, match="step=N"):
        ckport.save({"w": 1}, tmp_path / "b", format="npz")


def test_a_whole_run_converts_and_in_place_only_with_force(tmp_path):
    run = make(tmp_path / "run", "checkpoint_1", "checkpoint_2")
    report = ckport.convert(run, tmp_path / "copy", dst_format="safetensors", step="all")
    assert [each.step for each in report.steps] == ckport.steps(tmp_path / "copy") == [1, 2]
    before = snapshot(run)
    with pytest.raises(Error, match="overwrite=True"):
        ckport.convert(run, run, dst_format="orbax", step="all")
    assert snapshot(run) == before
    ckport.convert(run, run, dst_format="orbax", step="all", overwrite=True)
    assert [(path.name, path.is_dir()) for path in sorted(run.iterdir())] == [
        ("checkpoint_1", True),
        ("checkpoint_2", True),
    ]
    assert ckport.load(run, step=1)["name"] == "checkpoint_1"
