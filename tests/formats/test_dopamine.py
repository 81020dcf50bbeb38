"""Dopamine pins an old JAX, so its files are loaded here as its Checkpointer and replay buffer do it."""

import gzip
import os
import pickle

import numpy as np
import optax
import pytest
from flax.core import FrozenDict

import ckport
from support import CORPUS, bits

PRE_LINEN = CORPUS / "dopamine/dqn-prelinen/checkpoints"


def latest(run):
    number = max(int(file.suffix[1:]) for file in run.glob("sentinel_checkpoint_complete.*"))
    return number, pickle.loads((run / f"ckpt.{number}").read_bytes())


def test_a_migrated_run_is_found_with_its_replay_buffer(tmp_path):
    options = {"src_format": "dopamine replay=true", "transforms": ["dopamine-linen"]}
    ckport.convert(PRE_LINEN, tmp_path, dst_format="dopamine", strict=True, **options)
    number, bundle = latest(tmp_path)
    assert (number, bundle["current_iteration"], type(bundle["online_params"])) == (10, 10, FrozenDict)
    assert "replay" not in bundle and "params" in bundle["target_params"]
    for theirs in PRE_LINEN.glob("*_ckpt.10.gz"):
        assert bits(np.load(gzip.open(tmp_path / theirs.name))) == bits(np.load(gzip.open(theirs)))  # noqa: SIM115


def test_linen_parameters_are_frozen_and_optax_can_go_on(tmp_path):
    source = CORPUS / "dopamine/dqn-linen-plain-dict/checkpoints"
    ckport.convert(source, tmp_path, src_format="dopamine replay=true", dst_format="dopamine")
    _, bundle = latest(tmp_path)
    assert type(bundle["online_params"]) is FrozenDict
    _, state = optax.adam(0.1).update(bundle["online_params"], bundle["optimizer_state"])
    assert state[0].count == bundle["optimizer_state"][0].count + 1
    name = "episode_end_indices_ckpt.7.gz"
    ours, theirs = (pickle.loads(gzip.decompress((run / name).read_bytes())) for run in (tmp_path, source))
    assert ours == theirs


def test_a_bundle_without_its_sentinel_is_unfinished(case):
    run = case("dopamine/dqn-prelinen") / "checkpoints"
    (run / "sentinel_checkpoint_complete.10").unlink()
    assert ckport.steps(run) == ckport.steps(run.parent) == [9]


def test_replacing_a_bundle_keeps_its_buffer_and_pruning_takes_it(case):
    run = case("dopamine/dqn-prelinen") / "checkpoints"
    before = set(os.listdir(run))
    ckport.convert(run, run, transforms=["dopamine-linen"], dst_format="dopamine keep=1", overwrite=True)
    assert set(os.listdir(run)) == {name for name in before if ".10" in name}


def test_a_buffer_that_lacks_a_file_is_an_error(case):
    run = case("dopamine/dqn-linen-no-optimizer") / "checkpoints"
    (run / "$store$_reward_ckpt.0.gz").unlink()
    with pytest.raises(ckport.Error, match=r"lacks \$store\$_reward_ckpt\.0\.gz"):
        ckport.open(run, format="dopamine replay=true")
