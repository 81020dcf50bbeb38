"""ALF is not on PyPI, so torch loads its three files and they are held against those of the corpus."""

import json
import os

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
