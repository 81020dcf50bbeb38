"""Dopamine's files, loaded as its Checkpointer and replay buffer do it. Its own Runner judges in tests/projects."""

import gzip
import os
import pickle
import random
import shutil

import numpy as np
import optax
import pytest
from flax.core import FrozenDict

import ckport
from support import CORPUS, ROOT, bits, floats, snapshot

PRE_LINEN = CORPUS / "dopamine/dqn-prelinen/checkpoints"
RUNS = ROOT / "tests/projects/runs"
WITH_BUFFER = {"src_format": "dopamine replay=true"}
CONTENT = "checkpoints/1/replay/checkpoint.msgpack"


@pytest.fixture(params=["4.0.9", "4.1.2"])
def rainbow(request, tmp_path):
    return shutil.copytree(RUNS / f"dopamine-{request.param}-rainbow", tmp_path / "run")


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


def test_the_sum_tree_keeps_its_class(tmp_path):
    ckport.convert(RUNS / "dopamine-4.0.9-rainbow", tmp_path, dst_format="dopamine", strict=True, **WITH_BUFFER)
    content = gzip.decompress((tmp_path / "sum_tree_ckpt.1.gz").read_bytes())
    assert b"dopamine.replay_memory.sum_tree\nSumTree" in content


def test_the_buffer_of_4_1_comes_back_byte_for_byte(tmp_path):
    source = RUNS / "dopamine-4.1.2-rainbow"
    assert ckport.open(source, format="dopamine replay=true")["replay", "add_count"] == 18
    ckport.convert(source, tmp_path / "via.npz", **WITH_BUFFER)
    ckport.convert(tmp_path / "via.npz", tmp_path / "new", dst_format="dopamine root=true", strict=True)
    assert (tmp_path / "new" / CONTENT).read_bytes() == (source / CONTENT).read_bytes()
    assert (tmp_path / "new/checkpoints/1/commit_success.txt").exists()


def test_a_broken_buffer_of_4_1_is_damage(tmp_path):
    run = shutil.copytree(RUNS / "dopamine-4.1.2-dqn", tmp_path / "run")
    whole = (run / CONTENT).read_bytes()
    cuts = [whole[:length] for length in random.Random(0).sample(range(len(whole)), 20)]
    for content in [
        *cuts,
        b"",
        whole + b"\0",
        b"\x80",
        b"\x90",
        b"\x81\x01\x90",
        b"\x81\xa1a\xc1",
        b"\x91" * 5000,
        None,
    ]:
        (run / CONTENT).unlink() if content is None else (run / CONTENT).write_bytes(content)
        with pytest.raises(ckport.Damaged, match=r"checkpoint\.msgpack"):
            ckport.open(run, format="dopamine replay=true")


def test_a_buffer_is_never_left_out_without_a_note(rainbow, tmp_path):
    assert "replay=true" in " ".join(ckport.convert(rainbow, tmp_path / "bundle.safetensors").notes)
    with pytest.raises(ckport.Error, match=r"strict=True.*no replay buffer.*replay=true"):
        ckport.convert(rainbow, tmp_path / "new", dst_format="dopamine root=true", strict=True)
    report = ckport.convert(rainbow, tmp_path / "new", src_format="dopamine replay=false", dst_format="dopamine")
    assert "allow_partial_reload" in " ".join(report.notes) and not report.losses


def test_a_bundle_that_is_replaced_beside_its_buffer_loses_nothing(rainbow):
    before = snapshot(rainbow)
    ckport.convert(rainbow, rainbow, dst_format="dopamine", overwrite=True, strict=True)
    assert [name for name, content in snapshot(rainbow).items() if content != before[name]] == ["checkpoints/ckpt.1"]
    assert snapshot(rainbow).keys() == before.keys()


def test_the_buffer_is_optional(tmp_path):
    ckport.convert(PRE_LINEN, tmp_path / "bare", dst_format="dopamine")
    report = ckport.convert(tmp_path / "bare", tmp_path / "new", dst_format="dopamine", strict=True, **WITH_BUFFER)
    assert "no replay buffer beside" in " ".join(report.notes)
    assert sorted(os.listdir(tmp_path / "new")) == ["ckpt.10", "sentinel_checkpoint_complete.10"]


def test_pruning_takes_the_buffer_and_nothing_that_lies_among_it(rainbow):
    foreign = {"checkpoints/backup_ckpt.1.gz", "checkpoints/1/notes.txt"}
    ckport.convert(rainbow, rainbow, dst_format="dopamine step=2", **WITH_BUFFER)
    for name in foreign:
        (rainbow / name).parent.mkdir(exist_ok=True)
        (rainbow / name).write_text("mine")
    ckport.convert(rainbow, rainbow, dst_format="dopamine step=3 keep=2", **WITH_BUFFER)
    assert {name for name in snapshot(rainbow) if "1" in name} == foreign
    ckport.convert(rainbow, rainbow, dst_format="dopamine step=4 keep=2", **WITH_BUFFER)
    assert not [name for name in os.listdir(rainbow / "checkpoints") if "2" in name]


def test_a_tensorflow_agents_bundle_is_not_taken_for_its_networks(rainbow, tmp_path):
    (rainbow / "checkpoints/tf_ckpt-1.index").write_bytes(b"")
    assert "tf_ckpt-1" in " ".join(ckport.convert(rainbow / "checkpoints/ckpt.1", tmp_path / "out.npz").losses)


def test_sacs_optimizer_still_mirrors_its_parameters(tmp_path):
    params = {"params": {"w": floats(2)}}
    bundle = {"network_params": params, "target_params": params, "optimizer_state": optax.adam(0.1).init(params)}
    ckport.save(bundle, tmp_path, format="dopamine step=0")
    _, found = latest(tmp_path)
    _, state = optax.adam(0.1).update(found["network_params"], found["optimizer_state"])
    assert state[0].count == 1


def test_the_directory_of_a_buffer_leads_to_its_bundle(tmp_path):
    steps = shutil.copytree(RUNS / "dopamine-4.1.2-dqn", tmp_path / "run") / "checkpoints"
    with ckport.open(steps / "1", format="dopamine replay=true") as ckpt:
        assert (ckpt.metadata.step, "replay" in ckpt.children()) == (1, True)
    assert ckport.convert(steps / "1", tmp_path / "out.pkl").source == str(steps / "ckpt.1")
    (steps / "ckpt.1").unlink()
    with pytest.raises(ckport.Error, match=r"only the replay buffer .* ckpt\.1 is missing\.$"):
        ckport.open(steps / "1")
