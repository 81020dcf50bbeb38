"""ALF is not on PyPI, so torch loads its three files and they are held against those of the corpus."""

import json
import os
import shutil

import pytest
import torch

import ckport
from judges import flatten
from support import CORPUS, bits

RUN = CORPUS / "alf/sac-three-steps"
SIDES = ("", "-optimizer", "-replay_buffer")


def keys(**options):
    spec = " ".join(["alf", *(f"{key}={value}" for key, value in options.items())])
    return {key.split(".")[0] for key in ckport.open(RUN, format=spec).children(("algorithm",))}


def test_the_state_is_split_as_alf_does(tmp_path):
    ckport.convert(RUN, tmp_path / "via.safetensors")
    ckport.convert(tmp_path / "via.safetensors", tmp_path / "run", dst_format="alf", strict=True)
    for side in SIDES:
        ours, theirs = (
            torch.load(tmp_path / f"run/ckpt-10{side}"),
            torch.load(RUN / f"ckpt-10{side}", weights_only=False),
        )
        assert ours.keys() == theirs.keys()
        assert {k: bits(v) for k, v in flatten(ours).items()} == {k: bits(v) for k, v in flatten(theirs).items()}
        name = f"ckpt-structure{side}.json"
        assert json.loads((tmp_path / "run" / name).read_text()) == json.loads((RUN / name).read_text())


def test_options_leave_parts_out():
    assert keys() - keys(optimizer=False) == {"_optimizers"}
    assert keys() - keys(replay_buffer=False) == {"_replay_buffer"}
    assert keys() - keys(data_transformers=False) == {"_data_transformer"}
    assert keys() - keys(ignore="_actor,_log") == {"_actor_network", "_log_alpha"}
    old = ckport.open(CORPUS / "alf/single-file-2020", format="alf optimizer=false")
    assert not old.match("**_optimizers*", optional=True)


def test_a_missing_side_file_names_the_option_that_does_without(case):
    run = case("alf/ppo-cuda-no-replay")
    (run / "ckpt-200-replay_buffer").unlink()
    with pytest.raises(ckport.Error, match="replay_buffer=false"):
        ckport.open(run)
    assert ckport.open(run, format="alf replay_buffer=false").metadata.step == 200


def test_pruning_takes_side_files_and_spares_the_best(case, tmp_path):
    run = tmp_path / "root/train/algorithm"
    run.parent.mkdir(parents=True)
    case("alf/sac-three-steps").rename(run)
    for side in SIDES:
        (run / f"ckpt-2{side}").rename(run / f"ckpt-best{side}")
    ckport.convert(tmp_path / "root", tmp_path / "root", dst_format="alf step=11 keep=2")
    assert {name for name in os.listdir(run) if "json" not in name} == {
        f"ckpt-{step}{side}" for step in ("best", 10, 11) for side in SIDES
    }
    assert int(torch.load(run / "ckpt-11")["global_step"]) == 11
    assert [ckport.open(run, step=step).metadata.step for step in (None, "best")] == [11, 2]


def test_the_offline_buffer_is_left_out_as_alf_leaves_it_out(tmp_path):
    state = {"algorithm": {"_net._weight": torch.ones(2), "_offline_replay_buffer.time_step|reward": torch.ones(3)}}
    torch.save(state | {"global_step": 1}, tmp_path / "ckpt-1")
    assert len(ckport.open(tmp_path, format="alf replay_buffer=false").tensors) == 1
    report = ckport.convert(tmp_path, tmp_path / "new", dst_format="alf")
    assert "_offline_replay_buffer" in " ".join(report.losses)
    assert [key for side in SIDES for key in torch.load(tmp_path / f"new/ckpt-1{side}")["algorithm"]] == [
        "_net._weight"
    ]


def test_a_buffer_without_its_step_opens_as_a_torch_file(tmp_path):
    file = shutil.copy(RUN / "ckpt-10-replay_buffer", tmp_path)
    assert ckport.open(file).metadata.format == "torch"


@pytest.mark.parametrize("content", [torch.ones(2), [{}], 3])
def test_a_side_file_of_another_shape_is_damage(case, content):
    run = case("alf/ppo-cuda-no-replay")
    torch.save(content, run / "ckpt-200-optimizer")
    with pytest.raises(ckport.Damaged, match="ckpt-200-optimizer is not a dict of modules"):
        ckport.open(run)


@pytest.mark.parametrize("content", [{"note": 3}, {"global_step": {"a": 1}}])
def test_what_cannot_be_merged_is_a_loss(case, tmp_path, content):
    run = case("alf/ppo-cuda-no-replay")
    torch.save(content, run / "ckpt-200-optimizer")
    assert f"'{next(iter(content))}' of" in " ".join(ckport.convert(run, tmp_path / "out.pt").losses)


def test_a_directory_with_a_steps_name_is_not_pruned(case):
    run = case("alf/ppo-cuda-no-replay")
    (run / "ckpt-1").mkdir()
    (run / "ckpt-1/notes.txt").write_text("mine")
    ckport.convert(run, run, dst_format="alf step=201 keep=1")
    assert (run / "ckpt-1/notes.txt").exists() and not (run / "ckpt-200").exists()
