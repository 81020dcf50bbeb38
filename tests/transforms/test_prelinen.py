"""Old weights, renumbered, must compute in today's Flax what they computed in `flax.nn`."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
from flax.training.checkpoints import convert_pre_linen
from hypothesis import given
from hypothesis import strategies as st

import ckport
import pages
from support import CORPUS, floats
from trees import applied, exact, notes, refusal, result, trees


class Block(nn.Module):
    norm: bool = True

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(3)(x)
        return nn.tanh(nn.BatchNorm(use_running_average=True)(x) if self.norm else x)


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            x = nn.relu(nn.BatchNorm(use_running_average=True)(nn.Conv(3, (2, 2))(x)))
        return nn.Dense(2, name="head")(Block()(x.mean((1, 2))))


class Uneven(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = Block(norm=False)(nn.Dense(3)(x))
        return Block()(x)


class Deep(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(12):
            x = nn.tanh(nn.LayerNorm()(nn.Dense(4)(x)))
        return x


class MlpBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.gelu(nn.Dense(6)(x))
        return nn.Dense(4)(x)


class EncoderBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = x + nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x))
        return x + MlpBlock()(nn.LayerNorm()(x))


class Positions(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x + self.param("pos_embedding", nn.initializers.zeros, (1, *x.shape[1:]))


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = Positions(name="posembed_input")(x)
        for index in range(2):
            x = EncoderBlock(name=f"encoderblock_{index}")(x)
        return nn.LayerNorm(name="encoder_norm")(x)


class VisionTransformer(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(4, (2, 2), strides=2, padding="VALID", name="embedding")(x).reshape(len(x), -1, 4)
        token = jnp.tile(self.param("cls", nn.initializers.zeros, (1, 1, 4)), (len(x), 1, 1))
        return nn.Dense(3, name="head")(Encoder(name="Transformer")(jnp.concatenate([token, x], 1))[:, 0])


def assert_computes_as_before(model, variables, case):
    with np.load(CORPUS / case / "io.npz") as io:
        np.testing.assert_allclose(model.apply(variables, io["input"]), io["output"], atol=2e-5)


@pytest.mark.filterwarnings("ignore::ckport.Note")
@pytest.mark.parametrize(
    ("model", "case", "source", "specs"),
    [
        (ConvNet(), "trainstate-batchnorm", "run", ["linen-variables"]),
        (ConvNet(), "trainstate-batchnorm", "run", ["optim-to-optax", "select params batch_stats"]),
        (Uneven(), "batch-stats-in-second-block-only", "run", ["linen-variables"]),
        (Uneven(), "batch-stats-in-second-block-only", "run", ["optim-to-optax", "select params batch_stats"]),
        (Deep(), "deep-natural-sort", "model.msgpack", ["pre-linen"]),
    ],
)
def test_renumbered_weights_compute_as_the_old_model_did(model, case, source, specs):
    variables = ckport.load(CORPUS / "prelinen" / case / source, transforms=specs)
    assert_computes_as_before(model, variables, f"prelinen/{case}")


@pytest.fixture
def vit_recipe(tmp_path, monkeypatch):
    """Runs the command of the ViT recipe on the npz of some arrays, and gives the variables that it writes."""
    from flax.serialization import msgpack_restore

    def run(arrays):
        monkeypatch.chdir(tmp_path)
        np.savez("ViT-B_16.npz", **arrays)
        scope = pages.follow("docs/recipes/vit.md")
        written = msgpack_restore((tmp_path / "vit.msgpack").read_bytes())
        assert exact(scope["variables"]) == exact(written)
        return written

    return run


def test_the_vit_recipe_gives_a_model_that_computes_as_before(vit_recipe):
    variables = vit_recipe(np.load(CORPUS / "npz/vit-prelinen/model.npz"))
    assert_computes_as_before(VisionTransformer(), variables, "npz/vit-prelinen")


def test_the_vit_recipe_squeezes_the_group_norms_of_a_hybrid(vit_recipe):
    wide = floats(1, 1, 1, 4)
    names = ["gn_root/scale", "block1/unit01/gn1/bias", "block1/unit01/gn_proj/scale", "block1/unit01/conv1/kernel"]
    params = vit_recipe(dict.fromkeys(names, wide))["params"]
    unit = {"gn1": {"bias": wide.ravel()}, "gn_proj": {"scale": wide.ravel()}, "conv1": {"kernel": wide}}
    assert exact(params) == exact({"gn_root": {"scale": wide.ravel()}, "block1": {"unit01": unit}})


names = st.builds(
    "{}{}".format,
    st.sampled_from(["Dense_", "Conv_", "a_1_", "mod2_", "_", "x_1e", "n-", "r_0.", ""]),
    st.sampled_from(["0", "1", "2", "7", "07", "10", "11", "-1", "", "1\n", "\N{ARABIC-INDIC DIGIT THREE}"]),
)


def key_order(tree):
    return [(key, key_order(child)) for key, child in tree.items()] if isinstance(tree, dict) else None


@given(trees(names), st.dictionaries(names, st.integers(), max_size=20))
def test_pre_linen_is_flaxs_own_function(tree, many):
    tree = tree | many
    ours, theirs = result(tree, "pre-linen"), convert_pre_linen(tree)
    assert exact(ours) == exact(theirs)
    assert key_order(ours) == key_order(theirs)


def test_pre_linen_stays_beneath_its_path_and_passes_int_keys():
    tree = {"old": {"Dense_3": 1, 5: {"Conv_2": 2}}, "layer_1": 3}
    assert result(tree, "pre-linen old") == {"old": {"Dense_0": 1, 5: {"Conv_0": 2}}, "layer_1": 3}


def test_pre_linen_warns_of_statistics_that_it_cannot_name():
    (text,) = notes({"model_state": {"/Block_4/BatchNorm_1": {"mean": floats(1)}}}, "pre-linen")
    assert "linen-variables" in text


def test_dopamine_linen_wraps_old_networks_in_a_frozen_dict_once():
    network = {"Conv_0": {"bias": floats(1)}, "Dense_1": {"bias": floats(2)}}
    bundle = applied({"online_params": network, "target_params": network, "logs": {"iteration_9": 1}}, "dopamine-linen")
    linen = {"params": {"Conv_0": network["Conv_0"], "Dense_0": network["Dense_1"]}}
    assert exact(result(bundle)) == exact({"online_params": linen, "target_params": linen, "logs": {"iteration_9": 1}})
    assert {kind.name for kind in bundle.kinds.values()} == {"flax.core.frozen_dict.FrozenDict"}
    assert list(bundle.kinds) == [("online_params",), ("target_params",)]
    assert applied(bundle, "dopamine-linen") == bundle


def test_dopamine_linen_leaves_a_linen_bundle_of_plain_dicts_alone():
    bundle = applied({"online_params": {"params": {"layer_1": floats(1)}}})
    after = applied(bundle, "dopamine-linen")
    assert after == bundle and not after.kinds
    with refusal("neither 'online_params'"):
        applied({"w": floats(1)}, "dopamine-linen")
