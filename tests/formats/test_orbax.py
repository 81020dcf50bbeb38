"""Orbax's trees and steps. Orbax and Flax judge what is written."""

import json
import shutil

import jax
import msgpack
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax.training import checkpoints, train_state
from hypothesis import strategies as st
from orbax.checkpoint._src.metadata import pytree_metadata_options

import ckport
from ckport import testing
from ckport_plugins.formats.orbax import Orbax
from support import CORPUS, bits, floats, snapshot

W = floats(2, 3)
LOADERS = {
    "pytree": lambda path: ocp.PyTreeCheckpointer().restore(path),
    "standard": lambda path: ocp.StandardCheckpointer().restore(path),
    "v1": lambda path: ocp.v1.load(path),
    "flax": lambda path: checkpoints.restore_checkpoint(path, None),
}


def exactly(tree):
    return jax.tree.map(lambda leaf: bits(leaf) if hasattr(leaf, "dtype") else (type(leaf), leaf), tree)


def is_writable(ckpt):
    try:
        return bool(Orbax().prepare(ckpt, ckport.Location("out.orbax"), ocdbt=False))
    except ckport.Error:
        return False


class TestOrbax(testing.FormatContract):
    format = "orbax"

    def checkpoints(self):
        return super().checkpoints().filter(is_writable)


class TestPlainZarr(TestOrbax):
    options = "ocdbt=false"


class TestOrbaxStep(TestOrbax):
    options = "step=3"

    def checkpoints(self):
        return testing.checkpoints(Orbax.holds, names=st.sampled_from(["default", "w", "0"])).filter(is_writable)


@pytest.mark.parametrize("loader", LOADERS)
def test_each_loader_sees_what_orbax_would_have_written(tmp_path, loader):
    tree = {
        "layers": [{"a.b": W, "c/d": np.array(1.5, np.float16)}, (W + 1, None)],
        "by_id": {3: W + 2},
        "empty": [{}, [], (), optax.EmptyState()],
        "values": {"step": 1 << 40, "rate": 0.1, "done": True, "name": "größe"},
    }
    ckport.save(tree, tmp_path / "ours.orbax")
    ocp.PyTreeCheckpointer().save(tmp_path / "theirs", tree)
    assert exactly(LOADERS[loader](tmp_path / "ours.orbax")) == exactly(LOADERS[loader](tmp_path / "theirs"))


@pytest.mark.parametrize("options", ["", "compress=zstd", "ocdbt=false"])
def test_orbax_loads_every_dtype_that_is_written(tmp_path, options):
    tree = {name: np.array([1, 0.5, -2]).astype(ckport.dtypes.to_numpy(name)) for name in Orbax.holds.dtypes}
    ckport.save(tree, tmp_path / "out.orbax", format=f"orbax {options}")
    assert exactly(LOADERS["pytree"](tmp_path / "out.orbax")) == exactly(tree)


def test_a_train_state_is_restored_into_its_target(tmp_path):
    state = train_state.TrainState.create(apply_fn=None, params={"w": jax.numpy.asarray(W)}, tx=optax.adamw(0.1))
    state = state.apply_gradients(grads=state.params)
    ckport.save(state, tmp_path / "out.orbax")
    restored = ocp.StandardCheckpointer().restore(tmp_path / "out.orbax", state)
    assert exactly(restored) == exactly(state)


@pytest.mark.parametrize("options", ["", "ocdbt=false"])
@pytest.mark.parametrize(
    ("tree", "cause"),
    [
        ({"a.b": W, "a": {"b": W}}, "would both be named 'a.b'"),
        ({"a.b": "x", "a": {"b": "y"}}, "would both be named 'a.b'"),
        ({"../w": W}, "could not find the array"),
        ({"/w": W}, "could not find the array"),
        ({"": W}, "could not find the array"),
        ({"hollow": np.zeros((0, 2))}, "'hollow' has no elements"),
        ({}, "nothing that Orbax can load"),
    ],
)
def test_what_orbax_could_not_load_is_refused(tmp_path, tree, cause, options):
    with pytest.raises(ckport.Error, match=cause):
        ckport.save(tree, tmp_path / "out.orbax", format=f"orbax {options}")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("tree", "cause"),
    [
        ({"é" * 128: W}, "over 255 bytes"),
        ({"_METADATA": W}, "keeps for itself"),
        ({"checkpoint": 3}, "keeps for itself"),
        ({"w": W, "w/0.0": W}, "where a file of 'w' lies"),
    ],
)
def test_plain_zarr_refuses_a_name_that_cannot_be_a_directory(tmp_path, tree, cause):
    with pytest.raises(ckport.Error, match=cause):
        ckport.save(tree, tmp_path / "out.orbax", format="orbax ocdbt=false")
    assert not list(tmp_path.iterdir())


def test_two_leaves_that_orbax_saved_as_one_are_reported(tmp_path):
    ocp.PyTreeCheckpointer().save(tmp_path / "in", {"a.b": W, "a": {"b": W + 1}})
    with pytest.raises(ckport.Error, match="under one name"):
        ckport.convert(tmp_path / "in", tmp_path / "out.msgpack", strict=True)


def test_a_manager_finds_the_steps_with_no_arguments(tmp_path):
    for step in (9, 10, 11):
        ckport.save({"w": W + step}, tmp_path, format=f"orbax step={step} keep=2")
    with ocp.CheckpointManager(tmp_path) as manager:
        assert sorted(manager.all_steps()) == [10, 11]
        assert exactly(manager.restore(None)) == exactly({"w": W + 11})


def test_a_step_goes_on_with_a_managers_prefix_and_padding(case):
    run = case("orbax/v0.6-manager-prefix") / "run"
    ckport.save({"w": W}, run, format="orbax step=300")
    options = ocp.CheckpointManagerOptions(step_prefix="model", step_format_fixed_length=6)
    with ocp.CheckpointManager(run, options=options) as manager:
        assert exactly(manager.restore(300)) == exactly({"w": W})


@pytest.mark.parametrize(
    ("name", "prefix"),
    [("v0.12-orbax-backend", "checkpoint_"), ("v0.6-prefix-and-tmp", "model_"), (None, "checkpoint_")],
)
def test_flax_finds_a_step_in_its_run(case, tmp_path, name, prefix):
    run = case(f"flax/{name}") / "run" if name else tmp_path / "run"
    (run / "model_tmp").unlink(missing_ok=True)
    ckport.save({"w": W}, run, format="orbax step=20" + ("" if name else f" prefix={prefix}"))
    assert exactly(checkpoints.restore_checkpoint(run, None, prefix=prefix)) == exactly({"w": W})


def test_a_step_that_a_manager_would_not_find_is_refused(tmp_path):
    with pytest.raises(ckport.Error, match="only whole steps"):
        ckport.save({"w": W}, tmp_path, format="orbax step=0.5")


@pytest.mark.parametrize("through_a_file", [False, True])
def test_items_stay_items(tmp_path, through_a_file):
    source = CORPUS / "orbax/v0.4-manager-composite/run"
    expected = ckport.load(source)
    if through_a_file:
        ckport.convert(source, source := tmp_path / "between.safetensors")
    ckport.convert(source, tmp_path / "run", dst_format="orbax keep=1")
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        assert exactly(dict(manager.restore(100))) == exactly(expected)


@pytest.mark.parametrize(
    ("layout", "items"),
    [('{"config": "json", "state": "tree"}', {"config", "state"}), ("{broken", {"default"}), ("3", {"default"})],
)
def test_the_items_in_a_record_of_the_first_release_are_understood(tmp_path, layout, items):
    ckpt = ckport.Checkpoint.from_tree({"config": {"rate": 0.5}, "state": {"w": W}})
    ckport.save(ckpt.with_metadata(layout=f"orbax items {layout}"), tmp_path / "old.safetensors")
    ckport.convert(tmp_path / "old.safetensors", tmp_path / "run", dst_format="orbax step=1")
    assert {each.name for each in (tmp_path / "run/1").iterdir() if each.is_dir()} == items
    with ckport.open(tmp_path / "run") as found:
        assert found.metadata.properties.get("layout") == (json.loads(layout) if "state" in items else None)


def test_a_managers_metrics_are_no_item(tmp_path):
    with ocp.CheckpointManager(tmp_path, options=ocp.CheckpointManagerOptions(best_fn=len)) as manager:
        manager.save(1, args=ocp.args.StandardSave({"w": W}), metrics={"loss": 0.5}, custom_metadata={"seeds": [1]})
    assert exactly(ckport.load(tmp_path)) == exactly({"w": W})
    ckport.convert(tmp_path, tmp_path, dst_format="orbax step=1", overwrite=True)
    with ocp.CheckpointManager(tmp_path) as manager:
        assert exactly(manager.restore(1)) == exactly({"w": W})
        assert manager.metadata(1).custom_metadata == {"seeds": [1]}


def test_an_item_of_another_kind_is_reported(case, tmp_path):
    step = case("orbax/v0.4-manager-composite") / "run/100"
    (step / "iterator").mkdir()
    (step / "iterator/process_0-of-1.json").write_text("{}")
    assert "iterator was left out" in " ".join(ckport.convert(step, tmp_path / "out.safetensors").losses)


def test_a_step_opens_without_an_item_that_was_deleted(tmp_path):
    run, items = tmp_path / "run", {name: ocp.args.StandardSave({"w": W}) for name in ("params", "opt_state")}
    with ocp.CheckpointManager(run) as manager:
        for step in (1, 2):
            manager.save(step, args=ocp.args.Composite(**items, config=ocp.args.JsonSave({"rate": 1})))
    shutil.rmtree(run / "2/opt_state")
    report = ckport.convert(run, tmp_path / "out.pkl")
    assert report.step == 2 and "opt_state is listed but not there" in report.losses[0]
    with ocp.CheckpointManager(run) as manager:
        assert exactly(ckport.load(tmp_path / "out.pkl")) == exactly(dict(manager.restore(2).items()))
    shutil.rmtree(run / "2/params")  # with no tree left, the step is of no use
    assert ckport.convert(run, tmp_path / "older.pkl").step == 1


def test_with_rich_types_an_empty_state_stays_a_container(tmp_path):
    options = pytree_metadata_options.PyTreeMetadataOptions(support_rich_types=True)
    tree = {"opt_state": (optax.EmptyState(), {"w": W}), "nothing": None}
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(pytree_metadata_options=options)).save(tmp_path / "rich", tree)
    ckport.convert(tmp_path / "rich", tmp_path / "again.orbax", strict=True)
    for name in ("rich", "again.orbax"):
        ckpt = ckport.open(tmp_path / name)
        assert (ckpt["opt_state", 0], ckpt["nothing",]) == (ckport.Empty(ckport.Kind("namedtuple")), None)
    assert ocp.PyTreeCheckpointer().restore(tmp_path / "again.orbax")["opt_state"][0] is None


def test_a_leaf_of_a_programs_own_type_handler_is_a_loss_and_no_damage(tmp_path):
    class Vocabulary:
        pass

    class Handler(ocp.type_handlers.TypeHandler):
        metadata = deserialize = None

        def typestr(self):
            return "Vocabulary"

        async def serialize(self, values, infos, args=None):
            return []

    handlers = (np.ndarray, ocp.type_handlers.NumpyHandler()), (Vocabulary, Handler())
    registry = ocp.type_handlers.create_type_handler_registry(*handlers)
    saver = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(type_handler_registry=registry))
    saver.save(tmp_path / "ckpt", {"w": W, "words": Vocabulary()})
    assert "own TypeHandler" in ckport.convert(tmp_path / "ckpt", tmp_path / "out.npz").losses[0]
    assert bits(np.load(tmp_path / "out.npz")["w"]) == bits(W)


def test_a_save_without_its_root_manifest_opens(case):
    source = case("orbax/v0.11-sharded") / "ckpt"
    (source / "manifest.ocdbt").unlink()
    shutil.rmtree(source / "d")
    assert not ckport.diff(source, CORPUS / "orbax/v0.11-sharded/ckpt")


@pytest.mark.parametrize("use_ocdbt", [False, True])
def test_a_subtree_needs_only_its_own_data(tmp_path, use_ocdbt):
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=use_ocdbt)
    ocp.Checkpointer(handler).save(tmp_path / "in", {"params": {"w": W}, "metrics": floats(300, 300)})
    (largest := max((tmp_path / "in").rglob("*"), key=lambda file: file.stat().st_size)).unlink()
    assert exactly(ckport.load(tmp_path / "in", transforms=["subtree params"])) == exactly({"w": W})
    with pytest.raises(ckport.Damaged, match=f"{largest.name} is missing"):
        ckport.load(tmp_path / "in")


@pytest.mark.filterwarnings("ignore::ckport.Note")
@pytest.mark.parametrize(
    "name", ["v0.0-params", "v0.3-strings", "v0.5-partly-aggregated", "v0.12-v1-api", "v0.12-manager-composite"]
)
def test_a_missing_or_cut_file_is_an_error_or_the_right_data(case, name):
    source = case(f"orbax/{name}") / ("run/4" if "manager" in name else "ckpt")
    expected = exactly(ckport.load(source))
    for file, content in snapshot(source).items():
        for length in (None, 0, len(content) // 2, len(content) - 1):
            (source / file).unlink() if length is None else (source / file).write_bytes(content[:length])
            try:
                assert exactly(ckport.load(source)) == expected, (file, length)
            except ckport.Error as error:
                assert " met " not in str(error), "the error is an accident"
        (source / file).write_bytes(content)


def test_numbers_do_not_silently_become_tensors_when_their_types_are_lost(case, tmp_path):
    ckport.save({"w": W, "step": 3}, tmp_path / "new.orbax")
    for source in (tmp_path / "new.orbax", case("orbax/v0.4-train-state") / "ckpt"):
        (source / "_METADATA").unlink()
        with pytest.raises(ckport.Error, match="_METADATA is missing"):
            ckport.convert(source, tmp_path / "out.safetensors", strict=True)


@pytest.mark.parametrize(("options", "file"), [("", f"d/{1:032x}"), ("ocdbt=false", "w/0.0")])
def test_a_run_falls_back_past_a_step_that_lacks_a_chunk(tmp_path, options, file):
    for step in (1, 2):
        ckport.save({"w": W + step}, tmp_path, format=f"orbax step={step} {options}")
    (tmp_path / "2/default" / file).unlink()
    with pytest.warns(ckport.Note, match=f"Falling back to .*1, because .*2/default/{file} is missing"):
        assert exactly(ckport.load(tmp_path)) == exactly({"w": W + 1})


def test_any_file_of_a_checkpoint_stands_for_it(case):
    for name in ("v0.12-train-state", "v0.4-sharded-no-ocdbt", "v0.6-zarr3-zeros"):
        source = case(f"orbax/{name}") / "ckpt"
        with ckport.open(source) as whole:
            for file in snapshot(source):
                with ckport.open(source / file) as found:
                    assert list(found) == list(whole), file


def test_force_replaces_the_checkpoint_and_nothing_among_it(case):
    source = case("orbax/v0.12-train-state") / "ckpt"
    (source / "README.md").write_text("mine")
    ckport.save({"other": W}, source / "export.safetensors")
    assert list(ckport.load(source / "export.safetensors")) == ["other"]
    ckport.save({"w": W}, source, format="orbax", overwrite=True)
    own = {"_METADATA", "_CHECKPOINT_METADATA", "checkpoint", "commit_success.txt", "manifest.ocdbt"}
    own |= {f"d/{number:032x}" for number in (0, 1)}
    assert set(snapshot(source)) == own | {"README.md", "export.safetensors"}
    assert exactly(LOADERS["pytree"](source)) == exactly({"w": W})


def test_a_directory_of_checkpoints_is_no_step(tmp_path):
    for name in "ab":
        ckport.save({"w": W}, tmp_path / "seed_1" / f"{name}.orbax")
    with pytest.raises(ckport.Error, match=r"Name one of a\.orbax, b\.orbax"):
        ckport.open(tmp_path / "seed_1")


def test_no_name_leads_outside(tmp_path):
    ckport.save({"secret": W}, tmp_path / "other.orbax", format="orbax ocdbt=false")
    (source := tmp_path / "in").mkdir()
    spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": f"{tmp_path}/other.orbax/secret/"}}
    for leaf, cause in (("PLACEHOLDER://../other.orbax/secret", "leads outside"), (spec, "in/secret is missing")):
        (source / "checkpoint").write_bytes(msgpack.packb({"w": leaf}))
        with pytest.raises(ckport.Error, match=cause):
            ckport.load(source)
    listing = (tmp_path / "other.orbax/_METADATA").read_text().replace('"secret"', json.dumps("../other.orbax/secret"))
    (source / "_METADATA").write_text(listing)
    with pytest.raises(ckport.Error, match="leads outside"):
        ckport.load(source)


def test_a_slash_in_a_strings_name_nests_as_in_orbax(tmp_path):
    tree = {"train/name": "run", "a~0": "b", "w": floats(1)}
    ocp.PyTreeCheckpointer().save(tmp_path / "theirs", tree)
    ckport.convert(tmp_path / "theirs", tmp_path / "ours.orbax")
    found = ocp.PyTreeCheckpointer().restore(tmp_path / "ours.orbax")
    assert (found["train/name"], found["a~0"]) == ("run", "b")
    for odd in ({"a": "x", "a/b": "y"}, {"a~b": "x"}):
        with pytest.raises(ckport.Error, match="Rename it"):
            ckport.save(odd, tmp_path / "odd.orbax")
