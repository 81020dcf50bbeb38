"""Trax does not install beside today's JAX, so its files are loaded here as its own loaders do it."""

import collections
import gzip
import io
import json
import os
import pickle
import shutil

import numpy as np
import pytest

import ckport
from ckport import Error
from ckport_plugins.formats.trax import Trax
from judges import flatten
from support import CORPUS, bits, floats

TRAX = CORPUS / "trax"
TimeStep = collections.namedtuple("TimeStep", "observation done raw_reward processed_reward action info")


class Loader(pickle.Unpickler):
    def find_class(self, module, name):
        if module.startswith(("trax.", "tensor2tensor.", "jax.")):
            return TimeStep if name == "TimeStep" else type(name, (), {"__module__": module})
        return super().find_class(module, name)


def unpickle(file):
    content = file.read_bytes()
    return Loader(io.BytesIO(gzip.decompress(content) if file.suffix == ".gz" else content), encoding="latin1").load()


def sidecar(file):
    stream, size = io.BytesIO(content := gzip.decompress(file.read_bytes())), len(content)
    return list(iter(lambda: bits(np.load(stream)) if stream.tell() < size else None, None))


def plain(value):
    """A loaded tree, in a form that == compares to the last bit and class."""
    if isinstance(value, np.ndarray | np.generic):
        return bits(value)
    if isinstance(value, dict | list | tuple):
        return type(value).__name__, {
            key: plain(child) for key, child in (value.items() if isinstance(value, dict) else enumerate(value))
        }
    if isinstance(value, type | np.dtype):
        return np.dtype(value.__name__ if isinstance(value, type) else value)
    return (type(value).__module__, plain(vars(value))) if hasattr(value, "__dict__") else value


@pytest.mark.parametrize("via", [None, "safetensors"])
@pytest.mark.parametrize(
    "name",
    [
        "ppo-4tuple/run/model-000012.pkl",
        "v1.1-tuple-kept-copies/run/model.pkl",
        "v1.2-dict-shared-weights/model.pkl",
        "v1.3-trainer-flat/model.pkl.gz",
        "v1.3-loop-inline-bfloat16/run/model.pkl.gz",
        "v1.3-loop-shards/run/model.pkl.gz",
        "v1.4-loop-bfloat16/run/model.pkl.gz",
    ],
)
def test_it_is_written_back_as_trax_wrote_it(tmp_path, name, via):
    original = source = TRAX / name
    if via:
        ckport.convert(original, source := tmp_path / "via.safetensors")
    out = tmp_path / "out" / original.name
    report = ckport.convert(source, out, dst_format=via and "trax", strict=True)
    assert plain(unpickle(out)) == plain(unpickle(original))
    for file in set(report.files) - {out.name}:
        read = sidecar if "npy" in file else lambda shard: plain(unpickle(shard))
        assert read(out.parent / file) == read(original.parent / file)
    assert len(report.files) == {"v1.3-loop-shards": 2, "v1.4-loop-bfloat16": 3}.get(name.split("/")[0], 1)


@pytest.mark.parametrize(
    ("name", "weights"),
    [("ppo-3tuple-py2/run", "0/0"), ("v1.1-tuple-kept-copies/run", "0/0/0"), ("v1.2-dict-shared-weights", "weights")],
)
@pytest.mark.parametrize(
    ("layout", "find"),
    [
        ("tuple", lambda state: state[0][0][0]),
        ("dict", lambda state: state["weights"]),
        ("flat", lambda state: state["flat_weights"]),
        ("ppo3", lambda state: state[0][0] if len(state) == 3 else None),
        ("ppo4", lambda state: state[0][0] if hasattr(state[3], "_values") else None),
    ],
)
def test_each_layout_has_the_models_weights_where_its_loader_looks(tmp_path, name, weights, layout, find):
    ckport.convert(TRAX / name, tmp_path / "model.pkl", dst_format=f"trax layout={layout}")
    wanted = ckport.load(TRAX / name, transforms=[f"subtree {weights}"])
    assert list(map(bits, flatten(find(unpickle(tmp_path / "model.pkl"))).values())) == list(
        map(bits, flatten(wanted).values())
    )
    assert ckport.open(tmp_path / "model.pkl").metadata.layout == layout


def test_flat_weights_cannot_be_nested(tmp_path):
    with pytest.raises(Error, match="only the model's code knows"):
        ckport.convert(TRAX / "v1.3-trainer-flat", tmp_path / "model.pkl", dst_format="trax layout=dict")


def test_uint16_is_refused_where_trax_would_take_it_for_bfloat16(tmp_path):
    with pytest.raises(Error, match="uint16, which Trax would not give back"):
        ckport.save([np.uint16([1])], tmp_path / "model.pkl.gz", format="trax layout=sidecars")


@pytest.mark.parametrize("name", ["ppo-4tuple", "ppo-newest-empty", "v1.1-tuple-kept-copies", "v1.3-trainer-flat"])
@pytest.mark.filterwarnings("ignore:Falling back")
def test_a_run_opens_at_the_step_that_trax_restores(name):
    expected = json.loads((TRAX / name / "expected-restored.json").read_text())
    restored = [each["value"] for each in expected["scalars"] if each["path"] in (["step"], ["epoch"])]
    assert [ckport.open(TRAX / name / expected["source"]).metadata.step] == restored


def test_a_step_adds_a_kept_copy_and_pruning_takes_the_sidecars_too(tmp_path):
    for step in (5, 6, 3):
        ckport.convert(TRAX / "v1.4-loop-sidecars/run", tmp_path, dst_format=f"trax step={step} keep=1")
    assert {name.split(".")[0] for name in os.listdir(tmp_path)} == {"model", "model_6", "model_3"}
    assert len(os.listdir(tmp_path)) == 9
    assert [unpickle(tmp_path / f"{stem}.pkl.gz")["step"] for stem in ("model", "model_3")] == [6, 3]


def test_the_only_copy_of_the_newest_step_is_not_replaced_without_force(case):
    run = case("trax/v1.4-loop-sidecars") / "run"
    with pytest.raises(Error, match="overwrite=True"):
        ckport.convert(run, run, dst_format="trax step=9")
    assert ckport.steps(run) == [2, 4]
    assert ckport.open(run, step=4).metadata.source.name == "model.pkl.gz"


def test_a_whole_ppo_run_keeps_its_names(tmp_path):
    ckport.convert(TRAX / "ppo-4tuple/run", tmp_path, dst_format="trax layout=ppo3", step="all")
    assert sorted(os.listdir(tmp_path)) == sorted(os.listdir(TRAX / "ppo-4tuple/run"))


def test_the_weights_open_without_their_slots(case):
    run = case("trax/v1.4-loop-bfloat16") / "run"
    (run / "model.opt_slots0.npy.gz").unlink()
    with pytest.raises(Error, match="slots=false"):
        ckport.open(run)
    assert len(ckport.load(run, format="trax slots=false")["flat_weights"]) == 4


def test_rewriting_only_the_pickle_leaves_the_sidecars_that_it_needs(case):
    file = case("trax/v1.4-loop-bfloat16") / "run/model.pkl.gz"
    ckport.convert(file, file, src_format="pickle", transforms=["drop history"], overwrite=True)
    assert len(ckport.load(file)["flat_weights"]) == 4


def test_a_replicated_state_loses_its_device_axis(tmp_path):
    state = (([(floats(8, 3),)], [floats(8, 3)], {"rate": floats(8)}), 7, None, ())
    (tmp_path / "in.pkl").write_bytes(pickle.dumps(state))
    assert ckport.convert(tmp_path / "in.pkl", tmp_path / "out.pkl", transforms=["index 0 0"]).format == "trax"
    assert bits(unpickle(tmp_path / "out.pkl")[0][0][0][0]) == bits(floats(8, 3)[0])


@pytest.mark.parametrize("layout", ["flat", "shards"])
@pytest.mark.parametrize(("name", "casts"), [("v1.4-loop-bfloat16/run", []), ("v1.3-trainer-flat", ["cast bfloat16"])])
def test_bfloat16_in_a_pickle_is_the_pair_that_1_3_7_loads(tmp_path, name, casts, layout):
    ckport.convert(TRAX / name, tmp_path, dst_format=f"trax layout={layout}", transforms=casts)
    state = unpickle(tmp_path / "model.pkl.gz")
    pair = state["flat_weights"][0] if layout == "flat" else unpickle(tmp_path / "model.pkl.gz.shard0")[0]
    wanted = ckport.load(TRAX / name, transforms=casts)["flat_weights"][0]
    assert plain(pair) == plain((wanted.view("uint16"), "bfloat16"))


def test_slots_never_become_pairs_which_1_3_7_would_not_undo(tmp_path):
    report = ckport.convert(
        TRAX / "v1.3-loop-inline-bfloat16/run", tmp_path, dst_format="trax", transforms=["cast bfloat16"]
    )
    assert unpickle(tmp_path / "model.pkl.gz")["slots_per_task"][0][0][0].dtype.name == "bfloat16"
    assert "ml_dtypes" in " ".join(report.notes)


@pytest.mark.parametrize(
    ("name", "options", "target", "said"),
    [
        ("v1.1-tuple-kept-copies/run", {"dst_format": "trax layout=dict"}, "new/", "same layers"),
        ("v1.2-dict-shared-weights", {"dst_format": "trax layout=sidecars"}, "new/", "no input_signature"),
        ("v1.2-dict-shared-weights", {"transforms": ["subtree weights"]}, "new/", "load only the weights"),
        ("v1.2-dict-shared-weights", {}, "model.pkl.gz", "only uncompressed"),
        ("v1.3-trainer-flat", {}, "model.pkl", "only gzipped"),
        ("v1.3-loop-shards/run", {"dst_format": "trax layout=flat"}, "new/", "not regrouped"),
        ("v1.4-loop-sidecars/run", {"dst_format": "trax layout=flat"}, "new/", "which slots belong"),
        ("v1.4-loop-sidecars/run", {"src_format": "trax slots=false"}, "new/", "no optimizer slots"),
    ],
)
def test_a_result_that_trax_cannot_resume_is_noted(tmp_path, name, options, target, said):
    report = ckport.convert(TRAX / name, f"{tmp_path}/{target}", **{"dst_format": "trax"} | options)
    assert said in " ".join(report.notes)


@pytest.mark.parametrize(
    "name", ["ppo-4tuple/run", "v1.3-loop-shards/run", "v1.3-trainer-flat", "v1.4-loop-bfloat16/run"]
)
def test_a_plain_copy_needs_no_note(tmp_path, name):
    assert ckport.convert(TRAX / name, tmp_path, dst_format="trax").notes == ()


@pytest.mark.parametrize("content", [3, {"a": 1}, None])
def test_a_shard_that_is_no_list_is_damage(case, content):
    run = case("trax/v1.3-loop-shards") / "run"
    (run / "model.pkl.gz.shard0").write_bytes(pickle.dumps(content))
    with pytest.raises(ckport.Damaged, match="shard0 is not a list of weights"):
        ckport.open(run)


def test_a_pickle_that_was_read_without_its_side_files_is_refused(tmp_path):
    source = TRAX / "v1.4-loop-bfloat16/run/model.pkl.gz"
    with pytest.raises(Error, match="src_format='trax'"):
        ckport.convert(source, tmp_path, src_format="pickle", dst_format="trax layout=sidecars")


def test_an_older_copy_does_not_own_the_sidecars_of_its_namesake(case):
    run = case("trax/v1.4-loop-sidecars") / "run"
    shutil.copy(TRAX / "v1.2-dict-shared-weights/model.pkl", run / "model_2.pkl")
    steps = Trax().steps(ckport.Location(run), ckport.Context())
    owned = {step.location.name: len(step.files) for step in steps}
    assert owned == {"model.pkl.gz": 3, "model_2.pkl.gz": 3, "model_2.pkl": 1}


def test_a_run_that_keeps_its_trajectories_opens_as_the_run(case):
    run = case("trax/ppo-4tuple") / "run"
    shutil.copytree(TRAX / "trajectories-nested/trajectories", run / "trajectories")
    assert ckport.open(run).metadata.format == "trax"


@pytest.mark.filterwarnings("ignore:The shard")
class TestTrajectories:
    SOURCE = TRAX / "trajectories-nested/trajectories"

    def test_each_shard_is_split_as_trax_does(self):
        sides = [
            ckport.load(self.SOURCE, format=f"trax-trajectories split={s} eval_frac=0.25") for s in ("train", "eval")
        ]
        assert [sum(map(len, side.values())) for side in sides] == [4, 3]
        with pytest.raises(Error, match="no trajectory for eval"):
            ckport.open(self.SOURCE, format="trax-trajectories split=train eval_frac=0")

    def test_writing_merges_into_a_shard_and_leaves_out_what_has_no_action(self, tmp_path):
        def idle_first(ckpt):
            return ckpt.graft(("0/1.pkl", 0, "_time_steps", 0, "action"), ckport.Checkpoint.from_tree(None))

        ckport.convert(self.SOURCE, tmp_path, dst_format="trax-trajectories step=4")
        report = ckport.convert(self.SOURCE, tmp_path, dst_format="trax-trajectories step=4", transforms=[idle_first])
        assert os.listdir(tmp_path) == ["4.pkl"] and "1 trajectories" in " ".join(report.losses)
        shard = unpickle(tmp_path / "4.pkl")
        assert len(shard) == 7 + 6
        assert plain(shard[:2]) == plain(unpickle(self.SOURCE / "0/1.pkl"))

    def test_a_checkpoint_written_among_the_shards_removes_nothing(self, case):
        dumps = case("trax/trajectories-nested") / "trajectories"
        (dumps / "notes.txt").write_text("mine")
        ckport.save({"w": floats(1)}, dumps, format="orbax", overwrite=True)
        assert (dumps / "notes.txt").exists() and (dumps / "0/1.pkl").exists()

    def test_in_place_nothing_is_doubled(self, case):
        dumps = case("trax/trajectories-nested") / "trajectories"
        ckport.convert(dumps, dumps, dst_format="trax-trajectories", overwrite=True)
        assert not ckport.diff(dumps, self.SOURCE)
