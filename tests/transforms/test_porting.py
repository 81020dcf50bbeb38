"""A ported layer computes what the original does, goes back to the same bits, and is never guessed at."""

import re

import jax
import numpy as np
import pytest
import torch
from flax import linen as nn
from flax import nnx, serialization
from torch import nn as tnn

import ckport
from ckport.testing import TransformContract
from support import bits, floats

KEY = jax.random.key(0)


@pytest.fixture
def port(tmp_path):
    def through(tree, *transforms, like=None):
        ckport.save(tree, tmp_path / "a.safetensors", overwrite=True)
        return ckport.load(tmp_path / "a.safetensors", transforms=transforms, like=like)

    return through


def randomised(module):
    torch.manual_seed(0)
    for tensor in module.state_dict().values():
        tensor.uniform_(0.1, 1) if tensor.is_floating_point() else tensor.fill_(7)
    return module.eval()


def all_bits(tree):
    return jax.tree.map(bits, dict(tree))


def channels_last(module, x):
    return module(torch.from_numpy(x).movedim(-1, 1)).movedim(1, -1).detach().numpy()


def transposed(features, size, **options):
    return nn.ConvTranspose(features, size, strides=(2,) * len(size), padding="VALID", **options)


#: The torch layer, its Flax twin, the shape of an input with its channels last, and the options that it needs.
LAYERS = {
    "linear": (tnn.Linear(3, 5), nn.Dense(5), (2, 3), ""),
    "square linear": (tnn.Linear(4, 4), nn.Dense(4), (2, 4), "linear=weight"),
    "conv 1-d": (tnn.Conv1d(2, 3, 3), nn.Conv(3, (3,), padding="VALID"), (1, 6, 2), ""),
    "conv 2-d": (tnn.Conv2d(2, 3, (3, 2), bias=False), nn.Conv(3, (3, 2), padding=0, use_bias=False), (1, 5, 5, 2), ""),
    "conv 3-d": (tnn.Conv3d(2, 3, (1, 2, 3)), nn.Conv(3, (1, 2, 3), padding="VALID"), (1, 4, 4, 4, 2), ""),
    "square conv": (tnn.Conv2d(3, 3, 3), nn.Conv(3, (3, 3), padding="VALID"), (1, 5, 5, 3), "conv=**"),
    "grouped": (tnn.Conv2d(4, 6, 3, groups=2), nn.Conv(6, (3, 3), padding=0, feature_group_count=2), (1, 5, 5, 4), ""),
    "depthwise": (tnn.Conv1d(4, 4, 3, groups=4), nn.Conv(4, (3,), padding=0, feature_group_count=4), (1, 5, 4), ""),
    "transposed 1-d": (tnn.ConvTranspose1d(2, 3, 3, 2), transposed(3, (3,)), (1, 4, 2), ""),
    "transposed 3-d": (tnn.ConvTranspose3d(2, 3, (2, 3, 4), 2), transposed(3, (2, 3, 4)), (1, 2, 2, 2, 2), ""),
    "flag": (tnn.ConvTranspose2d(2, 3, 3, 2), transposed(3, (3, 3), transpose_kernel=True), (1, 4, 4, 2), ""),
    "square transposed": (tnn.ConvTranspose2d(3, 3, 3, 2), transposed(3, (3, 3)), (1, 4, 4, 3), "conv_transpose=**"),
    "square flag": (
        tnn.ConvTranspose2d(3, 3, 3, 2),
        transposed(3, (3, 3), transpose_kernel=True),
        (1, 4, 4, 3),
        "transpose_kernel=**",
    ),
    "layer norm": (tnn.LayerNorm(4), nn.LayerNorm(1e-5), (2, 4), ""),
    "group norm": (tnn.GroupNorm(2, 4), nn.GroupNorm(2, epsilon=1e-5), (2, 3, 4), ""),
    "batch norm": (tnn.BatchNorm2d(4), nn.BatchNorm(use_running_average=True), (2, 3, 3, 4), ""),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_computes_the_same_and_goes_back_to_the_same_bits(port, name):
    theirs, ours, shape, options = LAYERS[name]
    state, x = randomised(theirs).state_dict(), floats(*shape)
    template = jax.eval_shape(ours.init, KEY, x)
    variables = port(state, f"torch-to-flax {options}", like=template)
    np.testing.assert_allclose(ours.apply(variables, x), channels_last(theirs, x), atol=1e-5)
    assert all_bits(port(variables, f"flax-to-torch {options}", like=state)) == all_bits(state)
    for tree, transform, like in ((state, "torch-to-flax", template), (variables, "flax-to-torch", state)):
        for each in (like, None) if options else ():
            with pytest.raises(ckport.Error, match=options.partition("=")[0] + r"=\w+ if it is"):
                port(tree, transform, like=each)


def test_the_option_that_a_refusal_prints_settles_it(port):
    state = {f"h.{n}.{name}.weight": floats(4, 4, seed=n) for n in range(3) for name in ("q", "k")}
    with pytest.raises(ckport.Error, match=r"'h\.0\.q\.weight' and 5 more") as caught:
        port(state, "torch-to-flax")
    options = re.findall(r"\w+=\S+", str(caught.value))
    assert options[:3] == [f"{kind}=h.*.q,h.*.k" for kind in ("linear", "conv1d", "embedding")]
    w = state["h.1.k.weight"]
    for option, layer in zip(options, [{"kernel": w.T}, {"kernel": w}, {"embedding": w}, {"scale": w}], strict=True):
        assert all_bits(port(state, f"torch-to-flax {option}")["params"]["h"]["1"]["k"]) == all_bits(layer)


def test_without_a_template_the_bias_tells_and_the_way_back_is_exact(port):
    model = tnn.Sequential(tnn.Conv2d(2, 3, 3), tnn.BatchNorm2d(3), tnn.LayerNorm((2, 3)), tnn.Linear(3, 5))
    state = randomised(model.append(tnn.ConvTranspose1d(2, 3, 4))).state_dict()
    variables = port(state, "torch-to-flax counters=keep")
    assert jax.tree.map(np.shape, variables) == {
        "params": {
            "0": {"kernel": (3, 3, 2, 3), "bias": (3,)},
            "1": {"scale": (3,), "bias": (3,)},
            "2": {"scale": (2, 3), "bias": (2, 3)},
            "3": {"kernel": (3, 5), "bias": (5,)},
            "4": {"kernel": (4, 2, 3), "bias": (3,)},
        },
        "batch_stats": {"1": {"mean": (3,), "var": (3,), "num_batches_tracked": ()}},
    }
    assert all_bits(port(variables, "flax-to-torch conv_transpose=4")) == all_bits(state)


def test_a_matrix_without_a_bias_or_a_template_is_refused(port):
    with pytest.raises(ckport.Error, match=r"(?s)the model as like.*embedding=wte if it is an Embedding"):
        port({"wte.weight": floats(9, 4)}, "torch-to-flax")


def test_the_most_specific_pattern_wins_and_an_idle_one_is_an_error(port):
    state = {"wte.weight": floats(9, 4), "fc.weight": floats(3, 4), "out.weight": floats(2, 3), "out.bias": floats(2)}
    found = port(state, "torch-to-flax linear=** embedding=wte")["params"]
    assert jax.tree.map(np.shape, found) == {
        "wte": {"embedding": (9, 4)},
        "fc": {"kernel": (4, 3)},
        "out": {"kernel": (3, 2), "bias": (2,)},
    }
    for options, message in {
        "linear=** embedding=wpe": "embedding=wpe matches no weight",
        "linear=** conv1d=out": "conv1d=out matches no weight that can be GPT-2's Conv1D",
        "linear=** embedding=**": "'wte.weight' is matched equally well",
    }.items():
        with pytest.raises(ckport.Error, match=message):
            port(state, f"torch-to-flax {options}")


class Torch(tnn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.scale = tnn.Embedding(7, 4), tnn.Parameter(torch.ones(4))
        self.blocks = tnn.ModuleList([tnn.Linear(4, 5), tnn.Linear(5, 4)])
        self.bn_1, self.head = tnn.BatchNorm1d(4), tnn.Linear(4, 7, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.bn_1(self.blocks[1](self.blocks[0](self.embed(tokens) * self.scale))))


class Linen(nn.Module):
    def setup(self):
        self.embed, self.scale = nn.Embed(7, 4), self.param("scale", nn.initializers.ones, (4,))
        self.blocks, self.bn_1 = [nn.Dense(5), nn.Dense(4)], nn.BatchNorm(use_running_average=True)

    def __call__(self, tokens):
        return self.embed.attend(self.bn_1(self.blocks[1](self.blocks[0](self.embed(tokens) * self.scale))))


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.scale = nnx.Embed(7, 4, rngs=rngs), nnx.Param(jax.numpy.ones(4))
        self.blocks = nnx.List([nnx.Linear(4, 5, rngs=rngs), nnx.Linear(5, 4, rngs=rngs)])
        self.bn_1 = nnx.BatchNorm(4, use_running_average=True, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    __call__ = Linen.__call__.__wrapped__


TOKENS = np.array([1, 6, 3])
STATE = randomised(MODEL := Torch()).state_dict()
EXPECTED = MODEL(torch.from_numpy(TOKENS)).detach().numpy()
TEMPLATE = jax.eval_shape(Linen().init, KEY, TOKENS)


def assert_computes_the_same(output):
    np.testing.assert_allclose(output, EXPECTED, rtol=1e-5)


@pytest.fixture
def variables(port):
    return port(STATE, "torch-to-flax", like=TEMPLATE)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module."])
def test_lists_prefixes_and_a_tied_head_cross_over_and_back(port, prefix):
    state = {prefix + name: tensor for name, tensor in STATE.items()}
    variables = port(state, "torch-to-flax", like=TEMPLATE)
    assert_computes_the_same(Linen().apply(variables, TOKENS))
    back = port(variables, "flax-to-torch", like=state)
    assert all_bits(back) == all_bits(state)
    assert back[f"{prefix}head.weight"] is back[f"{prefix}embed.weight"]


def test_the_command_takes_a_file_as_the_template_and_reports_the_counters(tmp_path, cli):
    torch.save(STATE, tmp_path / "model.pt")
    init = Linen().init(KEY, TOKENS)
    (tmp_path / "init.msgpack").write_bytes(serialization.to_bytes(init))
    words = "convert", tmp_path / "model.pt", tmp_path / "out.msgpack", "-t", "torch-to-flax"
    status, _, err = cli(*words, "--like", tmp_path / "init.msgpack", "--strict")
    assert status == 2 and "Left out 'bn_1.num_batches_tracked'" in err
    assert cli(*words, "--like", tmp_path / "init.msgpack").status == 0
    assert_computes_the_same(Linen().apply(serialization.from_bytes(init, words[2].read_bytes()), TOKENS))
    assert cli("diff", words[2], words[1], "-t", "flax-to-torch").status == 0


def test_a_layer_that_the_template_lacks_is_named_with_its_nearest(port):
    state = {name.replace("blocks.1", "block.1"): tensor for name, tensor in STATE.items()}
    with pytest.raises(ckport.Error, match=r"missing: 'params/blocks_1/kernel'.* is 'params/block/1/kernel'"):
        port(state, "torch-to-flax", like=TEMPLATE)


def test_a_layer_of_another_size_is_a_wrong_shape(port):
    like = {"params": {"fc": {"kernel": floats(3, 10), "bias": floats(10)}}}
    state = {"fc.weight": floats(5, 3), "fc.bias": floats(5)}
    with pytest.raises(ckport.Error, match=r"'params/fc/kernel' is float32\[3, 5\], not float32\[3, 10\]"):
        port(state, "torch-to-flax", like=like)
    with pytest.raises(ckport.Error, match=r"'fc.weight' is float32\[10, 3\], not float32\[5, 3\]"):
        port(like, "flax-to-torch", like=state)


def test_sequentials_meet_in_bare_parameters(port):
    theirs = randomised(tnn.Sequential(tnn.Linear(3, 5), tnn.ReLU(), tnn.Linear(5, 2)))
    ours, x = nn.Sequential([nn.Dense(5), nn.relu, nn.Dense(2)]), floats(2, 3)
    params = port(theirs.state_dict(), "torch-to-flax", like=ours.init(KEY, x)["params"])
    np.testing.assert_allclose(ours.apply({"params": params}, x), channels_last(theirs, x), atol=1e-5)


def test_the_heads_of_attention_are_split_and_merged(port):
    theirs, x = randomised(tnn.MultiheadAttention(6, 2, batch_first=True)), floats(1, 3, 6) / 4
    state = {f"out.{leaf}": getattr(theirs.out_proj, leaf).detach() for leaf in ("weight", "bias")}
    for leaf in ("weight", "bias"):
        parts = getattr(theirs, f"in_proj_{leaf}").detach().chunk(3)
        state |= {f"{name}.{leaf}": part for name, part in zip(("query", "key", "value"), parts, strict=True)}
    ours = nn.MultiHeadDotProductAttention(2)
    variables = port(state, "torch-to-flax linear=**", like=jax.eval_shape(ours.init, KEY, x))
    np.testing.assert_allclose(ours.apply(variables, x), theirs(*[torch.from_numpy(x)] * 3)[0].detach(), atol=1e-5)
    assert all_bits(port(variables, "flax-to-torch linear=**", like=state)) == all_bits(state)


@pytest.mark.parametrize(
    "tree, transform",
    [
        ({"epoch": 3, "state_dict": {"bias": floats(2)}}, "torch-to-flax"),
        ({"step": np.int32(3), "params": {"bias": floats(2)}}, "flax-to-torch"),
        ({"opt_state": [{"mu": floats(2)}], "params": {"bias": floats(2)}}, "linen-to-nnx"),
        ({"epoch": 3, "model": {"bias": floats(2)}}, "nnx-to-linen"),
        *[(floats(2), each) for each in ("torch-to-flax", "flax-to-torch", "linen-to-nnx", "nnx-to-linen")],
    ],
)
def test_what_is_not_just_a_model_is_refused(port, tree, transform):
    with pytest.raises(ckport.Error, match="is not a tensor of a model"):
        port(tree, transform)


def test_torch_goes_straight_to_nnx_and_back(port):
    model = Nnx(nnx.Rngs(0))
    state = port(STATE, "torch-to-flax", like=nnx.state(model, nnx.Not(nnx.RngState)))
    nnx.update(model, state)
    assert_computes_the_same(model(TOKENS))
    assert all_bits(port(state, "flax-to-torch", like=STATE)) == all_bits(STATE)


def test_linen_loads_into_nnx_by_a_template(port, variables):
    model = Nnx(nnx.Rngs(0))
    nnx.update(model, port(variables, "linen-to-nnx", like=nnx.state(model)))
    assert_computes_the_same(model(TOKENS))


def test_linen_becomes_the_pure_dict_of_nnx(port, variables):
    model = Nnx(nnx.Rngs(0))
    state, pure = nnx.state(model, nnx.Not(nnx.RngState)), port(variables, "linen-to-nnx lists=blocks")
    assert jax.tree.structure(pure) == jax.tree.structure(nnx.to_pure_dict(state))
    assert all_bits(nnx.to_pure_dict(port(pure, like=state))) == all_bits(pure)
    nnx.replace_by_pure_dict(state, pure)
    nnx.update(model, state)
    assert_computes_the_same(model(TOKENS))
    assert not ckport.diff(port(variables, "linen-to-nnx lists=blocks boxed=true"), state)


@pytest.mark.parametrize("like", [None, TEMPLATE], ids=["alone", "by a template"])
@pytest.mark.parametrize("view", [lambda state: state, nnx.to_pure_dict], ids=["boxed", "pure"])
def test_nnx_loads_into_linen_without_its_random_state(port, variables, like, view):
    state = port(variables, "linen-to-nnx", like=nnx.state(Nnx(nnx.Rngs(0))))
    with pytest.warns(ckport.Note, match="Linen keeps no random state"):
        back = port(view(state), "nnx-to-linen", like=like)
    assert all_bits(back) == all_bits(variables)
    assert_computes_the_same(Linen().apply(back, TOKENS))


def test_two_tensors_never_become_one(port):
    with pytest.raises(ckport.Error, match="name one tensor"):
        port({"params": {"w": floats(2)}, "cache": {"w": floats(2)}}, "linen-to-nnx")
    with pytest.raises(ckport.Error, match="two tensors would become 'params/a_0'"):
        port({"a": [floats(2)], "a_0": floats(2)}, "nnx-to-linen")


VARIABLES = {
    "params": {"layers_0": {"kernel": floats(3, 2, 2)}, "bn": {"scale": floats(2)}},
    "batch_stats": {"bn": {"mean": floats(2), "var": floats(2)}},
}


class TestTorchToFlax(TransformContract):
    transform, drops = "torch-to-flax", ("*.num_batches_tracked",)

    def example(self):
        return {name: tensor.numpy() for name, tensor in STATE.items() if name != "head.weight"}

    def template(self):
        return TEMPLATE


class TestFlaxToTorch(TransformContract):
    transform = "flax-to-torch conv_transpose=layers_0"

    def example(self):
        return VARIABLES


class TestLinenToNnx(TestFlaxToTorch):
    transform = "linen-to-nnx"


class TestNnxToLinen(TransformContract):
    transform = "nnx-to-linen"

    def example(self):
        return {"layers": [{"kernel": {"value": floats(2, 3)}}]}
