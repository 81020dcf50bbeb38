"""Live arrays of each framework are saved and loaded with their bits, as the framework itself sees them."""

import subprocess
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest
import safetensors.torch
import torch
from flax import nnx, serialization
from flax.core import freeze
from flax.training.train_state import TrainState

import ckport
from support import bits, floats

NARROW = ["bool", "uint8", "int16", "uint32", "float16", "bfloat16", "float32", "complex64", "float8_e4m3fn"]
WIDE = ["int64", "float64"]


def any_bits(dtype, shape):
    """Random bytes, so that there are NaNs with payloads and subnormal numbers."""
    dtype = ckport.dtypes.to_numpy(dtype)
    raw = np.random.default_rng(0).integers(0, 2 if dtype.name == "bool" else 256, (*shape, dtype.itemsize), np.uint8)
    return raw.view(dtype).reshape(shape)


def raw(array):
    if isinstance(array, torch.Tensor):
        data = array.detach().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes() if array.numel() else b""
        return str(array.dtype).removeprefix("torch."), tuple(array.shape), data
    return bits(array.numpy() if hasattr(array, "numpy") else array)


@pytest.mark.parametrize("into", ["jax", "torch", "tensorflow"])
def test_every_dtype_goes_into_a_framework_and_out_again(tmp_path, into):
    shapes = {"scalar": (), "empty": (0, 3), "matrix": (40, 50)}
    names = NARROW if into == "jax" else NARROW + WIDE
    tree = {f"{dtype} {name}": any_bits(dtype, shape) for dtype in names for name, shape in shapes.items()}
    tree["signalling"] = np.array(0x7F800001, np.uint32).view(np.float32)
    ckport.save(tree, tmp_path / "a.safetensors")
    loaded = ckport.load(tmp_path / "a.safetensors", into=into)
    kind = getattr(sys.modules[into], "Array" if into == "jax" else "Tensor")
    assert all(isinstance(array, kind) for array in loaded.values())
    assert {name: raw(array) for name, array in loaded.items()} == {name: bits(array) for name, array in tree.items()}
    ckport.save(loaded, tmp_path / "b.safetensors")
    assert (tmp_path / "a.safetensors").read_bytes() == (tmp_path / "b.safetensors").read_bytes()


@pytest.mark.parametrize("dtype", WIDE)
def test_jax_never_narrows_silently(tmp_path, dtype):
    tree = {"wide": any_bits(dtype, (3,))}
    ckport.save(tree, tmp_path / "a.msgpack")
    for options in ({"into": "jax"}, {"like": {"wide": jax.ShapeDtypeStruct((3,), dtype)}}):
        with pytest.raises(ckport.Error, match=f"at 'wide', JAX would narrow {dtype}.*jax_enable_x64"):
            ckport.load(tmp_path / "a.msgpack", **options)
    with jax.enable_x64():
        assert bits(ckport.load(tmp_path / "a.msgpack", into="jax")["wide"]) == bits(tree["wide"])


@pytest.mark.parametrize("into", ["jax", "torch", "tensorflow"])
def test_a_dtype_that_a_framework_lacks_is_named(tmp_path, into):
    ckport.save({"names": np.array(["a", "b"])}, tmp_path / "a.npz")
    with pytest.raises(ckport.Error, match=r"at 'names', \w+ has no \w+ of str32"):
        ckport.load(tmp_path / "a.npz", into=into)


def test_an_unknown_framework_is_refused(tmp_path):
    ckport.save({"w": floats(2)}, tmp_path / "a.msgpack")
    with pytest.raises(ckport.Error, match="Did you mean 'torch'"):
        ckport.load(tmp_path / "a.msgpack", into="pytorch")


def test_torch_views_parameters_and_gradients_are_saved_by_value(tmp_path):
    base = torch.from_numpy(floats(6, 4))
    tree = {
        "transposed": base.T,
        "strided": base.to(torch.bfloat16)[1::2, 1:],
        "expanded": base[0].expand(3, 4),
        "parameter": torch.nn.Parameter(base + 1),
        "computed": base.clone().requires_grad_() * 2,
        "conjugate": torch.complex(base, base).conj(),
    }
    ckport.save(tree, tmp_path / "a.safetensors")
    found = safetensors.torch.load_file(tmp_path / "a.safetensors")
    assert {name: raw(found[name]) for name in tree} == {name: raw(t.resolve_conj()) for name, t in tree.items()}


def test_the_tied_weights_of_a_state_dict_stay_tied_and_other_views_do_not(tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(4, 4), torch.nn.Linear(4, 4, bias=False))
    model[1].weight = model[0].weight
    ckport.save({**model.state_dict(), "turned": model[0].weight.T}, tmp_path / "a.pt")
    for found in (torch.load(tmp_path / "a.pt"), ckport.load(tmp_path / "a.pt", into="torch")):
        assert found["0.weight"].data_ptr() == found["1.weight"].data_ptr() != found["turned"].data_ptr()
        assert torch.equal(found["turned"], model[0].weight.T)


@pytest.mark.parametrize(
    "make, remedy",
    [
        (lambda: torch.nn.Linear(2, 2), r"state_dict\(\)"),
        (lambda: torch.eye(2).to_sparse(), r"to_dense\(\)"),
        (lambda: torch.empty(2, device="meta"), "at 'w', the tensor is on the meta device"),
        (lambda: jax.eval_shape(lambda: jnp.ones(2)), "at 'w', there is a shape and a dtype, but no values"),
        (lambda: (array := jnp.ones(2), array.delete())[0], "at 'w', the array has been deleted"),
    ],
)
def test_what_has_no_plain_values_is_refused(tmp_path, make, remedy):
    with pytest.raises(ckport.Error, match=remedy):
        ckport.save({"w": make()}, tmp_path / "a.safetensors")
    assert not list(tmp_path.iterdir())


def test_a_train_state_is_saved_as_flax_saves_it_and_nothing_is_lost(tmp_path):
    params = freeze({"dense": {"kernel": jnp.ones((2, 3), jnp.bfloat16)}})
    state = TrainState.create(apply_fn=print, params=params, tx=optax.adam(0.1))
    ckport.save(state, tmp_path / "a.msgpack")
    assert (tmp_path / "a.msgpack").read_bytes() == serialization.to_bytes(state)
    assert ckport.save(state, tmp_path / "a.safetensors").losses == ()


def test_typed_keys_are_saved_as_their_data(tmp_path):
    keys = jax.random.split(jax.random.key(3), 4)
    ckport.save({"keys": keys}, tmp_path / "a.npz")
    assert bits(np.load(tmp_path / "a.npz")["keys"]) == bits(jax.random.key_data(keys))


def test_orbax_restores_a_saved_nnx_state(tmp_path):
    import orbax.checkpoint as ocp

    def make(seed):
        return nnx.state(nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(seed))))

    ckport.save(make(0), tmp_path / "a.orbax")
    restored = ocp.StandardCheckpointer().restore(tmp_path / "a.orbax", make(1))
    assert jax.tree.map(bits, restored) == jax.tree.map(bits, make(0))


def test_tensorflow_variables_come_back_as_variables(tmp_path):
    import keras
    import tensorflow as tf

    def make(w):
        narrow = tf.constant(w.astype(ml_dtypes.bfloat16))
        return {"v": tf.Variable(w, trainable=False), "t": narrow, "k": keras.Variable(w), "s": tf.constant(str(w))}

    ckport.save(make(floats(3)), tmp_path / "a.msgpack")
    found = ckport.load(tmp_path / "a.msgpack", like=make(np.zeros(3, np.float32)))
    assert isinstance(found["v"], tf.Variable) and not found["v"].trainable
    assert {name: bits(each.numpy()) for name, each in found.items()} == {
        name: bits(each.numpy()) for name, each in make(floats(3)).items()
    }
    with pytest.raises(ckport.Error, match="Pass a dict of its variables"):
        ckport.save(keras.layers.Dense(2), tmp_path / "b.msgpack")


def test_saving_holds_no_copy_of_the_tree(tmp_path, request):
    import tensorflow as tf

    size = (1000, 1000)
    tree = [[tf.zeros(size), torch.zeros(size).T, jnp.zeros(size)] for _ in range(10)]
    ckport.save(tree[0], tmp_path / "imports.safetensors")
    tracemalloc.start()
    request.addfinalizer(tracemalloc.stop)
    ckport.save(tree, tmp_path / "a.safetensors")
    peak = tracemalloc.get_traced_memory()[1]
    assert peak < 20_000_000 < (tmp_path / "a.safetensors").stat().st_size / 5


def test_numpy_trees_import_no_framework(tmp_path):
    code = """if True:
        import sys, numpy, ckport
        tree = {"w": numpy.ones(2), "none": {}}
        ckport.save(tree, sys.argv[1])
        ckport.load(sys.argv[1], like=tree)
        print(*{"jax", "torch", "tensorflow"} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "a.msgpack"], text=True) == "\n"


def test_a_plugin_can_bridge_another_framework(tmp_path):
    class Box:
        def __init__(self, array):
            self.array = array

    class Bridge:
        def expand(self, value):
            return ckport.Tensor.from_array(value.array) if isinstance(value, Box) else NotImplemented

        def rebuild(self, like, content):
            return Box(content)

        def from_numpy(self, array):
            return Box(array)

    registry = ckport.Registry()
    registry.add_framework("box", Bridge, modules=["numpy"])
    ckport.save([Box(floats(2))], tmp_path / "a.safetensors", registry=registry)
    for options in ({"into": "box"}, {"like": [Box(np.zeros(2, np.float32))]}):
        (box,) = ckport.load(tmp_path / "a.safetensors", registry=registry, **options)
        assert bits(box.array) == bits(floats(2))
