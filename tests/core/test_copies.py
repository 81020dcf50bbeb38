"""Tensors and checkpoints can be copied, and sent to another process."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

import ckport
from ckport import Checkpoint, Data, Tensor
from ckport.testing import assert_same
from support import CORPUS, bits, floats

ARRAY = floats(300, 400)
COPIES = {"copy": copy.copy, "deepcopy": copy.deepcopy, "pickle": lambda it: pickle.loads(pickle.dumps(it))}
#: A derived tensor, and what NumPy makes of the same.
RECIPES = {
    "plain": (lambda t: t, ARRAY),
    "reshape": (lambda t: t.reshape([ARRAY.size]), ARRAY.ravel()),
    "view": (lambda t: t.view("int32"), ARRAY.view("i4")),
    "transpose": (lambda t: t.transpose([1, 0]), ARRAY.T),
    "slice": (lambda t: t.slice(1, 5, 300), ARRAY[:, 5:300]),
    "flip": (lambda t: t.flip(1), ARRAY[:, ::-1]),
    "concat": (lambda t: Tensor.concat([t, t], 1), np.hstack([ARRAY, ARRAY])),
    "pieces": (lambda t: Tensor.from_pieces("float32", [300, 800], [((0, 400), t), ((0, 0), t)]), np.tile(ARRAY, 2)),
    "elementwise": (lambda t: Tensor.from_function(np.negative, t, elementwise=True), -ARRAY),
    "function": (lambda t: Tensor.from_function(np.sort, t), np.sort(ARRAY)),
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    np.save(file := tmp_path_factory.mktemp("copies") / "w.npy", ARRAY)
    return ckport.open(file)[()]


@pytest.mark.parametrize("how", COPIES)
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_copy_of_a_tensor_has_its_bits_and_is_not_tied_to_it(stored, recipe, how):
    derive, wanted = RECIPES[recipe]
    for tensor in (derive(stored), derive(Tensor.from_array(ARRAY))):
        twin = COPIES[how](tensor)
        assert twin is not tensor and bits(twin.numpy()) == bits(wanted)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_over_a_file_pickles_without_its_bytes(stored, recipe):
    assert len(pickle.dumps(RECIPES[recipe][0](stored))) < 2000


@pytest.mark.parametrize("how", COPIES)
def test_what_pickle_cannot_name_is_sent_as_its_result(stored, how):
    doubled = Tensor.from_function(lambda block: block * 2, stored, elementwise=True)
    streamed = Tensor("uint8", [2], Data.stream(2, lambda: [b"a", b"b"]))
    assert bits(COPIES[how](doubled).numpy()) == bits(ARRAY * 2) and COPIES[how](streamed).data.read() == b"ab"


def test_a_deep_copy_does_not_follow_a_live_array():
    twin = copy.deepcopy(Tensor.from_array(live := np.zeros(3)))
    live += 1
    assert not twin.numpy().any()


@pytest.mark.parametrize("how", COPIES)
@pytest.mark.parametrize(
    "source",
    [
        "torch/zip-views/model.pt",
        "pickle/jax0.4-trainstate/state.pkl.xz",
        "orbax/v0.12-manager-composite/run",
        "apax/v0.7-trained/model",
    ],
)
def test_a_copy_of_a_checkpoint_outlives_it(source, how):
    with ckport.open(CORPUS / source) as ckpt:
        twin = COPIES[how](ckpt)
    assert_same(twin, ckport.open(CORPUS / source))
    assert (twin.metadata.source, twin.metadata.step) == (ckpt.metadata.source, ckpt.metadata.step)
    assert [each.read() for each in twin.metadata.companions.values()] == [
        each.read() for each in ckpt.metadata.companions.values()
    ]


@pytest.mark.parametrize("suffix", ["pt", "safetensors", "npz", "orbax"])
def test_another_process_writes_a_pickled_checkpoint_with_its_ties(tmp_path, suffix):
    ckport.save({"embed": ARRAY, "layers": [{"head": ARRAY}, ()], "step": 3}, source := tmp_path / f"in.{suffix}")
    ckpt = ckport.open(source, transforms=["transpose 1,0 **", "cast float16"])
    sent = pickle.dumps(ckpt)
    assert len(sent) < 5000
    script = "import ckport, pickle, sys; ckport.save(pickle.load(sys.stdin.buffer), 'out.pkl')"
    subprocess.run([sys.executable, "-c", script], input=sent, cwd=tmp_path, check=True)
    found = pickle.loads((tmp_path / "out.pkl").read_bytes())
    assert found["embed"] is found["layers"][0]["head"] and bits(found["embed"]) == bits(ARRAY.T.astype("f2"))
    assert (found["layers"][1], found["step"]) == ((), 3)


def test_a_pickled_recipe_notices_that_its_file_has_changed(tmp_path):
    np.save(tmp_path / "w.npy", ARRAY)
    sent = pickle.dumps(ckport.open(tmp_path / "w.npy")[()])
    np.save(tmp_path / "w.npy", np.tile(ARRAY, 2))
    with pytest.raises(ckport.Error, match="changed"):
        pickle.loads(sent).numpy()


def test_metadata_is_copied_with_it():
    metadata = ckport.Metadata(step=1, attributes={"a": "b"}, properties={"sizes": [1, 2]})
    assert COPIES["pickle"](Checkpoint({}, metadata=metadata)).metadata == metadata
