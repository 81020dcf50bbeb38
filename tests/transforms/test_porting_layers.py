"""Attention, recurrent cells and stacked layers compute in Flax what they do in torch."""

import warnings

import jax
import numpy as np
import pytest
import torch
from flax import linen as nn
from flax import nnx
from torch import nn as tnn

import ckport
from support import bits, floats

KEY = jax.random.key(0)
X = floats(2, 3, 4) / 4


@pytest.fixture
def port(tmp_path):
    def through(tree, *transforms, like=None):
        ckport.save(tree, tmp_path / "a.safetensors", overwrite=True)
        return ckport.load(tmp_path / "a.safetensors", transforms=transforms, like=like)

    return through


def randomised(module):
    torch.manual_seed(0)
    for tensor in module.state_dict().values():
        tensor.uniform_(-1, 1)
    return module.eval()


def run(module, *inputs):
    output = module(*map(torch.from_numpy, inputs))
    return (output[0] if isinstance(output, tuple) else output).detach().numpy()


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=2e-5)


def all_bits(tree):
    return jax.tree.map(bits, dict(tree))


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"kdim": 5, "vdim": 6}], ids=str)
@pytest.mark.parametrize("api", ["linen", "nnx"])
def test_multihead_attention(port, options, api):
    theirs = randomised(tnn.MultiheadAttention(4, 2, batch_first=True, **options))
    state, use_bias = theirs.state_dict(), options.get("bias", True)
    if api == "linen":
        inputs = X, floats(2, 3, options.get("kdim", 4), seed=1), floats(2, 3, options.get("vdim", 4), seed=2)
        ours = nn.MultiHeadDotProductAttention(2, use_bias=use_bias)
        ported = port(state, "torch-to-flax", like=jax.eval_shape(ours.init, KEY, *inputs))
        close(ours.apply(ported, *inputs), run(theirs, *inputs))
    else:
        width = options.get("kdim", 4)
        theirs = randomised(tnn.MultiheadAttention(4, 2, batch_first=True, bias=use_bias, kdim=width, vdim=width))
        state, inputs = theirs.state_dict(), (X, floats(2, 3, width, seed=1), floats(2, 3, width, seed=2))
        ours = nnx.MultiHeadAttention(2, 4, in_kv_features=width, use_bias=use_bias, decode=False, rngs=nnx.Rngs(0))
        nnx.update(ours, ported := port(state, "torch-to-flax", like=nnx.state(ours, nnx.Param)))
        close(ours(*inputs), run(theirs, *inputs))
    for like in (state, None):
        assert all_bits(port(ported, "flax-to-torch", like=like)) == all_bits(state)


def test_without_a_template_attention_is_left_and_that_is_said(port):
    with pytest.warns(ckport.Note, match="only a template .* gives the number of heads"):
        assert "in_proj_weight" in port(tnn.MultiheadAttention(4, 2).state_dict(), "torch-to-flax linear=**")["params"]


def assert_torch_computes_the_same_again(port, ported, theirs, like):
    expected = run(theirs, X)
    back = port(ported, "flax-to-torch", like=like)
    for tensor in theirs.state_dict().values():
        tensor.zero_()
    theirs.load_state_dict({name: torch.as_tensor(tensor) for name, tensor in back.items()})
    close(run(theirs, X), expected)


@pytest.mark.parametrize(
    "kind, cell",
    [(tnn.LSTM, nn.LSTMCell), (tnn.LSTM, nn.OptimizedLSTMCell), (tnn.GRU, nn.GRUCell), (tnn.RNN, nn.SimpleCell)],
)
def test_a_recurrent_layer_in_linen(port, kind, cell):
    theirs, ours = randomised(kind(4, 4, batch_first=True)), nn.RNN(cell(4))
    ported = port(theirs.state_dict(), "torch-to-flax", like=jax.eval_shape(ours.init, KEY, X))
    close(ours.apply(ported, X), run(theirs, X))
    assert_torch_computes_the_same_again(port, ported, theirs, theirs.state_dict())


def test_without_a_template_a_recurrent_layer_stays_as_it_is(port):
    state = tnn.LSTM(4, 6, proj_size=2).state_dict()
    with pytest.warns(ckport.Note, match="Left 'weight_hh_l0' as torch has it: only a template"):
        assert all_bits(port(state, "torch-to-flax")["params"]) == all_bits(state)


@pytest.mark.parametrize(
    "kind, cell",
    [(tnn.LSTM, nnx.LSTMCell), (tnn.LSTM, nnx.OptimizedLSTMCell), (tnn.GRU, nnx.GRUCell), (tnn.RNN, nnx.SimpleCell)],
)
def test_a_recurrent_layer_in_nnx(port, kind, cell):
    theirs, ours = randomised(kind(4, 5, batch_first=True)), nnx.RNN(cell(4, 5, rngs=nnx.Rngs(0)))
    state, like = theirs.state_dict(), nnx.state(ours, nnx.Param)
    if kind is tnn.GRU:  # NNX's has no bias inside the reset gate
        with pytest.raises(ckport.Error, match="no place for the last third of 'bias_hh_l0'"):
            port(state, "torch-to-flax", like=like)
        state["bias_hh_l0"][10:] = 0
    nnx.update(ours, ported := port(state, "torch-to-flax", like=like))
    close(ours(X), run(theirs, X))
    assert_torch_computes_the_same_again(port, ported, theirs, state)


class Deep(nn.Module):
    def setup(self):
        self.lstm = [nn.Bidirectional(nn.RNN(nn.LSTMCell(2)), nn.RNN(nn.LSTMCell(2))) for _ in range(2)]

    def __call__(self, x):
        return self.lstm[1](self.lstm[0](x))


class Compact(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            x = nn.RNN(nn.GRUCell(4))(x)
        return x


@pytest.mark.parametrize(
    "theirs, ours",
    [
        (tnn.LSTM(4, 2, 2, batch_first=True, bidirectional=True), Deep()),
        (tnn.GRU(4, 4, 2, batch_first=True), Compact()),
        (tnn.GRU(4, 4, 2, batch_first=True, bias=False), Compact()),
    ],
)
def test_layers_and_directions_find_their_cells(port, theirs, ours):
    state = {f"lstm.{name}": tensor for name, tensor in randomised(theirs).state_dict().items()}
    close(ours.apply(port(state, "torch-to-flax", like=jax.eval_shape(ours.init, KEY, X)), X), run(theirs, X))


def test_it_is_said_where_only_linens_numbers_order_the_layers(port):
    with pytest.warns(ckport.Note, match="Took 'GRUCell_1' for the second layer"):
        port(tnn.GRU(4, 4, 2).state_dict(), "torch-to-flax", like=jax.eval_shape(Compact().init, KEY, X))


def test_a_projection_is_refused(port):
    like = jax.eval_shape(nn.RNN(nn.LSTMCell(6)).init, KEY, X)
    with pytest.raises(ckport.Error, match="'weight_hr_l0' is an LSTM's projection"):
        port(tnn.LSTM(4, 6, proj_size=2).state_dict(), "torch-to-flax", like=like)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x = nn.LayerNorm(1e-5, name="norm1")(x + nn.MultiHeadDotProductAttention(2, name="self_attn")(x))
        hidden = nn.relu(nn.Dense(6, name="linear1")(x))
        return nn.LayerNorm(1e-5, name="norm2")(x + nn.Dense(4, name="linear2")(hidden)), None


class Scanned(nn.Module):
    length: int
    axis: int

    @nn.compact
    def __call__(self, x):
        scan = nn.scan(Block, variable_axes={"params": self.axis}, split_rngs={"params": True}, length=self.length)
        return scan(name="layers")(x, None)[0]


@pytest.mark.parametrize("length, axis", [(2, 0), (4, 1), (11, 0)])  # as many as heads; as the width; past 9
def test_layers_are_stacked_as_linen_scans_them(port, length, axis):
    layer = tnn.TransformerEncoderLayer(4, 2, 6, batch_first=True)
    theirs, ours = randomised(tnn.TransformerEncoder(layer, length)), Scanned(length, axis)
    ported = port(theirs.state_dict(), "torch-to-flax", like=jax.eval_shape(ours.init, KEY, X))
    close(ours.apply(ported, X), run(theirs, X))
    assert all_bits(port(ported, "flax-to-torch", like=theirs.state_dict())) == all_bits(theirs.state_dict())


def test_layers_are_stacked_as_nnx_maps_them_and_a_doubtful_axis_is_refused(port):
    theirs = randomised(tnn.Sequential(*(tnn.Linear(4, 4) for _ in range(4))))
    ours = nnx.vmap(lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)))(jax.random.split(KEY, 4))
    with pytest.raises(ckport.Error, match="Add layer_axis=0 or layer_axis=1"):
        port(theirs.state_dict(), "torch-to-flax linear=**", like=nnx.state(ours))
    nnx.update(ours, port(theirs.state_dict(), "torch-to-flax linear=** layer_axis=0", like=nnx.state(ours)))
    close(nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(X, ours), run(theirs, X))


def test_a_chain_that_stacks_the_layers_itself_still_works(port):
    weights, like = floats(2, 3, 4), {"layers": {"kernel": floats(2, 4, 3)}}
    state = {f"layers.{n}.weight": weights[n] for n in range(2)}
    ported = port(state, "torch-to-flax linear=layers.*", "stack-layers layers/{} layers", like=like)
    assert bits(ported["layers"]["kernel"]) == bits(weights.transpose(0, 2, 1))


def test_a_chain_that_stacks_may_edit_single_layers_and_move_the_axis(port):
    weights, like = floats(2, 3, 4), {"layers": {"kernel": floats(4, 2, 3)}}
    state = {"layers.0.weight": weights[0], "layers.1.weight": weights[1].astype("f8")}
    chain = ["cast float32 layers/1/kernel", "stack-layers layers/{} layers", "transpose 1,0,2"]
    ported = port(state, "torch-to-flax linear=layers.*", *chain, like=like)
    assert bits(ported["layers"]["kernel"]) == bits(weights.transpose(2, 0, 1))


def test_a_function_that_follows_is_given_the_single_layers(port):
    def stack(ckpt):
        kernels = [ckpt[f"layers/{n}/kernel"].numpy() for n in range(2)]
        return ckport.Checkpoint.from_tree({"layers": {"kernel": ckport.Tensor.from_array(np.stack(kernels))}})

    weights, like = floats(2, 3, 4), {"layers": {"kernel": floats(2, 4, 3)}}
    ported = port({f"layers.{n}.weight": weights[n] for n in range(2)}, "torch-to-flax linear=**", stack, like=like)
    assert bits(ported["layers"]["kernel"]) == bits(weights.transpose(0, 2, 1))


def test_a_chain_may_split_attention_itself(port):
    fused, like = floats(12, 4), {"attn": {name: {"kernel": floats(4, 4)} for name in ("q", "k", "v", "o")}}
    state = {"attn.in_proj_weight": fused, "attn.o.weight": floats(4, 4)}
    chain = ["transpose 1,0 attn/in_proj_weight", "chunk in_proj_weight q/kernel,k/kernel,v/kernel axis=1"]
    ported = port(state, "torch-to-flax linear=attn.o", *chain, like=like)
    assert bits(ported["attn"]["k"]["kernel"]) == bits(fused[4:8].T)


def test_experts_are_stacked_within_layers(port):
    weights = floats(2, 3, 5, 7)
    state = {f"layers.{i}.experts.{j}.weight": weights[i, j] for i in range(2) for j in range(3)}
    like = {"layers": {"experts": {"kernel": floats(3, 2, 7, 5)}}}
    ported = port(state, "torch-to-flax", like=like)
    assert bits(ported["layers"]["experts"]["kernel"]) == bits(weights.transpose(1, 0, 3, 2))
    assert all_bits(port(ported, "flax-to-torch", like=state)) == all_bits(state)


class Flattening(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(5, (2,), padding="VALID", name="0")(x)
        return nn.Dense(3, name="2")(jax.numpy.moveaxis(x, -1, 1).reshape(len(x), -1))


def test_a_flattened_convolution_is_warned_of_with_a_remedy_that_works(port):
    theirs = randomised(tnn.Sequential(tnn.Conv1d(4, 5, 2), tnn.Flatten(), tnn.Linear(10, 3)))
    with pytest.warns(ckport.Note, match=r"'2.weight' has 10 inputs.*5 channels at 2 positions.*moveaxis\(x, -1, 1\)"):
        ported = port(theirs.state_dict(), "torch-to-flax", like=jax.eval_shape(Flattening().init, KEY, X))
    close(Flattening().apply(ported, X), run(theirs, X.transpose(0, 2, 1)))
    with pytest.warns(ckport.Note, match="'params/2/kernel' has 10 inputs"):
        port(ported, "flax-to-torch", like=theirs.state_dict())
    pooled = tnn.Sequential(tnn.Conv1d(4, 5, 2), tnn.Linear(5, 10), tnn.Linear(10, 3))
    with warnings.catch_warnings(action="error", category=ckport.Note):
        port(pooled.state_dict(), "torch-to-flax conv=**")
