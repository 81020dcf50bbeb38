"""apax's model directories, judged by the calls with which apax loads them."""

import json

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import yaml
from flax.training import checkpoints
from hypothesis import strategies as st

import ckport
from ckport import testing
from ckport_plugins.formats.apax import Apax
from support import CORPUS, bits, floats, snapshot

APAX = CORPUS / "apax"
MEMBERS = [APAX / f"v0.7-three-members/member_{each}" for each in "abc"]


def restore(model, *, old):
    """The configuration and the parameters, found through the first as apax finds them."""
    config = yaml.safe_load((model / "config.yaml").read_text())
    best = f"{config['data']['directory']}/{config['data']['experiment']}/best"
    if old:
        tree = checkpoints.restore_checkpoint(best, target=None, step=None)
    else:
        tree = ocp.CheckpointManager(best).restore(step=None, args=ocp.args.StandardRestore())
    return config, jax.tree.map(bits, tree["model"]["params"])


def params(model):
    return ckport.load(model)["model"]["params"]


class TestApax(testing.FormatContract):
    format = "apax"
    options = "step=1"

    def shape(self, tree):
        return {"model": {"params": tree}, "epoch": 1}

    def checkpoints(self):
        return testing.checkpoints(Apax.holds, names=st.sampled_from(["w", "b", "dense_0", "é"]))


@pytest.mark.parametrize("version", ["0.3", "0.7", "0.14"])
def test_a_model_is_written_as_its_own_apax_finds_it(tmp_path, version):
    source = APAX / f"v{version}-trained/model"
    ckport.convert(source, tmp_path / "copy", dst_format="apax", strict=True)
    config, found = restore(tmp_path / "copy", old=version != "0.14")
    assert found == jax.tree.map(bits, params(source))
    expected = yaml.safe_load((source / "config.yaml").read_text())
    expected["data"] |= {"directory": str(tmp_path), "experiment": "copy"}
    assert config == expected


def test_the_layout_can_be_chosen(tmp_path):
    ckport.convert(MEMBERS[0], tmp_path / "new", dst_format="apax layout=manager")
    assert restore(tmp_path / "new", old=False)[1] == jax.tree.map(bits, params(MEMBERS[0]))


def test_best_is_the_default_and_latest_can_be_asked_for():
    model = APAX / "v0.7-trained/model"
    for place, step, expected in [
        (model, None, "best/checkpoint_1"),
        (model, "latest", "latest/checkpoint_0"),
        (model, 0, "best/checkpoint_0"),
        (model / "config.yaml", None, "best/checkpoint_1"),
        (model / "latest", None, "latest/checkpoint_0"),
    ]:
        with ckport.open(place, step=step) as ckpt:
            assert (ckpt.metadata.format, str(ckpt.metadata.source)) == ("apax", str(model / expected))


@pytest.mark.parametrize(("name", "size"), [("full-ensemble", 3), ("false-ensemble", 1), ("trained", 1)])
def test_inspect_reports_the_size_of_the_ensemble(cli, name, size):
    assert json.loads(cli("inspect", APAX / f"v0.7-{name}/model", "--json").out)["details"]["ensemble"] == size


def test_a_stack_is_an_ensemble_and_a_member_is_not(tmp_path):
    ckport.convert(MEMBERS[0], tmp_path / "all", dst_format="apax", transforms=[f"stack {MEMBERS[1]} {MEMBERS[2]}"])
    config, found = restore(tmp_path / "all", old=True)
    assert config["model"]["ensemble"] == {"kind": "full", "n_members": 3}
    assert found == jax.tree.map(lambda *arrays: bits(np.stack(arrays)), *map(params, MEMBERS))
    ckport.convert(tmp_path / "all", tmp_path / "one", dst_format="apax", transforms=["index 2"])
    config, found = restore(tmp_path / "one", old=True)
    assert (config["model"]["ensemble"], found) == (None, jax.tree.map(bits, params(MEMBERS[2])))


@pytest.mark.parametrize("name", ["v0.7-false-ensemble", "v0.3-trained"])
def test_a_stack_of_any_model_has_its_size_in_the_configuration(tmp_path, name):
    source = APAX / name / "model"
    ckport.convert(source, tmp_path / "two", dst_format="apax", transforms=[f"stack {source} at=model/params"])
    config = yaml.safe_load((tmp_path / "two/config.yaml").read_text())
    assert (config.get("n_models") or config["model"]["ensemble"]["n_members"]) == 2
    assert ("n_models" in config) != ("ensemble" in config["model"])


def test_a_shallow_ensemble_keeps_its_entry_and_cannot_be_stacked(case, tmp_path):
    source = case("apax/v0.14-trained") / "model"
    file = source / "config.yaml"
    file.write_text(file.read_text().replace("ensemble: null", "ensemble: {kind: shallow, n_members: 4}"))
    ckport.convert(source, tmp_path / "copy", dst_format="apax")
    assert ckport.open(tmp_path / "copy").metadata.details == {"ensemble": 1, "shallow_ensemble": 4}
    with pytest.raises(ckport.Error, match="stack of shallow ensembles"):
        ckport.convert(source, tmp_path / "two", dst_format="apax", transforms=[f"stack {source}"])


def test_steps_are_added_and_pruned_in_best_alone(tmp_path):
    source, model = APAX / "v0.7-trained/model", tmp_path / "model"
    ckport.convert(source, model, dst_format="apax", step="all")
    ckport.convert(source, model / "latest", dst_format="orbax prefix=checkpoint_", step="latest")
    ckport.convert(source, model, dst_format="apax step=2 keep=2")
    steps = {name.rpartition("/")[0] for name in snapshot(model) if name.endswith("/_METADATA")}
    assert steps == {"best/checkpoint_1", "best/checkpoint_2", "latest/checkpoint_0"}


def test_a_step_joins_a_model_without_touching_its_configuration(case):
    model = case("apax/v0.14-trained") / "model"
    before = snapshot(model)
    ckport.convert(model, model, dst_format="apax step=7", transforms=["subtree model/params"])
    assert ckport.steps(model)[-1] == 7
    assert before.items() <= snapshot(model).items()


def test_another_models_configuration_is_not_replaced_unasked(case):
    model = case("apax/v0.7-trained") / "model"
    before = snapshot(model)
    with pytest.raises(ckport.Error, match=r"config\.yaml already exists"):
        ckport.convert(MEMBERS[0], model, dst_format="apax step=5")
    assert snapshot(model) == before


@pytest.mark.parametrize("text", ["data: [", "- 1", "data: !!python/name:os.getcwd", "data: !!bool x"])
def test_a_broken_configuration_stops_only_writing(case, tmp_path, text):
    model = case("apax/v0.14-trained") / "model"
    (model / "config.yaml").write_text(text)
    assert not ckport.diff(model, APAX / "v0.14-trained/model")
    with pytest.raises(ckport.Error, match=r"config\.yaml is not"):
        ckport.convert(model, tmp_path / "copy", dst_format="apax")


def test_a_tree_without_parameters_is_refused(tmp_path):
    with pytest.raises(ckport.Error, match="apax loads model/params"):
        ckport.save({"w": floats(2)}, tmp_path / "model", format="apax")


@pytest.mark.parametrize("version", ["0.7", "0.14"])
@pytest.mark.parametrize(("step", "spec"), [("latest", "apax"), (0, "apax latest=true")])
def test_a_step_to_resume_from_goes_to_latest_too(tmp_path, version, step, spec):
    report = ckport.convert(APAX / f"v{version}-trained/model", tmp_path / "copy", dst_format=spec, step=step)
    assert snapshot(tmp_path / "copy/latest") == snapshot(tmp_path / "copy/best") != {}
    assert not report.notes


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"dst_format": "apax"}, "step='latest'"),
        ({"dst_format": "apax", "step": "latest", "transforms": ["drop model/opt_state"]}, "Nothing was written to"),
        ({"dst_format": "apax latest=false", "step": "latest"}, None),
    ],
)
def test_a_result_that_training_would_not_find_is_noted(tmp_path, options, said):
    notes = ckport.convert(APAX / "v0.14-trained/model", tmp_path / "copy", **options).notes
    assert not (tmp_path / "copy/latest").exists()
    assert said in " ".join(notes) if said else not notes


def test_a_step_in_latest_is_replaced_whole(case, tmp_path):
    own, copy = case("apax/v0.14-trained") / "model", tmp_path / "copy"
    ckport.convert(own, copy, dst_format="apax", step="latest")
    options = {"dst_format": "apax", "step": "latest", "transforms": ["cast float16"], "overwrite": True}
    ckport.convert(copy, copy, **options)
    assert not ckport.diff(copy / "latest", copy / "best") and ckport.diff(copy / "latest", own / "latest")
    ckport.convert(own, own, **options)
    assert not ckport.diff(own / "latest", copy / "latest")
