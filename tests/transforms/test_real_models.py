"""The recipes in docs/porting.md take real models to Flax, where they compute the same, and back to the same bits."""

import re

import huggingface_hub
import jax
import numpy as np
import pytest
import torch
from flax import linen as nn
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import load_file
from torch.nn import functional

import ckport
from support import ROOT, bits, floats


def download(repository, name):
    try:
        return huggingface_hub.hf_hub_download(repository, name)
    except LocalEntryNotFoundError as error:
        pytest.skip(f"the Hugging Face hub cannot be reached: {error.__cause__ or error}")


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    """Runs the code under a heading of the page, and gives its variables."""
    monkeypatch.chdir(tmp_path)

    def run(heading, **names):
        page = (ROOT / "docs" / "porting.md").read_text(encoding="utf-8")
        names |= {"ckport": ckport, "jax": jax, "hf_hub_download": download}
        exec(re.search(rf"### {heading}\n.*?```python\n(.*?)```", page, re.DOTALL)[1], names)
        return names

    return run


def assert_agree(found, expected):
    expected = expected.detach().numpy()
    assert found.shape == expected.shape
    assert np.abs(np.asarray(found) - expected).max() <= 1e-4 * np.abs(expected).max()


def conv(features, size, stride, name):
    return nn.Conv(features, (size, size), stride, size // 2, use_bias=False, name=name)


def batch_norm(name):
    return nn.BatchNorm(use_running_average=True, name=name)


class Block(nn.Module):
    features: int
    stride: int

    @nn.compact
    def __call__(self, x):
        y = nn.relu(batch_norm("bn1")(conv(self.features, 3, self.stride, "conv1")(x)))
        y = batch_norm("bn2")(conv(self.features, 3, 1, "conv2")(y))
        if self.stride > 1:
            x = batch_norm("downsample_1")(conv(self.features, 1, self.stride, "downsample_0")(x))
        return nn.relu(x + y)


class ResNet18(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(batch_norm("bn1")(conv(64, 7, 2, "conv1")(x)))
        x = nn.max_pool(x, (3, 3), (2, 2), [(1, 1), (1, 1)])
        for stage in range(4):
            x = Block(64 << stage, 2 if stage else 1, name=f"layer{stage + 1}_0")(x)
            x = Block(64 << stage, 1, name=f"layer{stage + 1}_1")(x)
        return nn.Dense(1000, name="fc")(x.mean((1, 2)))


def resnet18_in_torch(state, x):
    def unit(x, conv, norm, stride=1):
        weight = state[f"{conv}.weight"]
        statistics = (state[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(functional.conv2d(x, weight, None, stride, weight.shape[-1] // 2), *statistics)

    x = functional.max_pool2d(unit(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for at in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        stride = 2 if f"{at}.downsample.0.weight" in state else 1
        y = unit(unit(x, f"{at}.conv1", f"{at}.bn1", stride).relu(), f"{at}.conv2", f"{at}.bn2")
        x = (y + (x if stride == 1 else unit(x, f"{at}.downsample.0", f"{at}.downsample.1", stride))).relu()
    return functional.linear(x.mean((2, 3)), state["fc.weight"], state["fc.bias"])


def test_resnet18_crosses_over_and_back(recipe):
    model, images = ResNet18(), floats(2, 96, 64, 3)
    ran = recipe("ResNet-18", model=model, images=images)
    original = load_file(ran["weights"])
    expected = resnet18_in_torch(original, torch.from_numpy(images).permute(0, 3, 1, 2))
    assert_agree(jax.jit(model.apply)(ran["variables"], images), expected)
    assert jax.tree.map(bits, load_file("torch.safetensors")) == jax.tree.map(bits, original)


class Attention(nn.Module):
    @nn.compact
    def __call__(self, x):
        q, k, v = nn.Dense(3 * 768, name="c_attn")(x).reshape(len(x), 3, 12, 64).swapaxes(0, 1)
        heads = nn.dot_product_attention(q, k, v, mask=np.tri(len(x), dtype=bool))
        return nn.Dense(768, name="c_proj")(heads.reshape(x.shape))


class Mlp(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(768, name="c_proj")(nn.gelu(nn.Dense(4 * 768, name="c_fc")(x)))


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x):
        x += Attention(name="attn")(nn.LayerNorm(1e-5, name="ln_1")(x))
        return x + Mlp(name="mlp")(nn.LayerNorm(1e-5, name="ln_2")(x))


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        words = nn.Embed(50257, 768, name="wte")
        x = words(tokens) + nn.Embed(1024, 768, name="wpe")(np.arange(len(tokens)))
        for index in range(6):
            x = Layer(name=f"h_{index}")(x)
        return words.attend(nn.LayerNorm(1e-5, name="ln_f")(x))


class DistilGpt2(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        return Transformer(name="transformer")(tokens)


def test_distilgpt2_crosses_over_and_back(recipe):
    from transformers import GPT2LMHeadModel

    for name in ("config.json", "model.safetensors"):
        directory = download("distilbert/distilgpt2", name).removesuffix(name)
    torch_model = GPT2LMHeadModel.from_pretrained(directory).eval()
    model, tokens = DistilGpt2(), np.array([464, 2068, 7586, 21831, 18045, 625, 262], np.int32)
    ran = recipe("DistilGPT-2", model=model, tokens=tokens, torch_model=torch_model)
    assert_agree(jax.jit(model.apply)(ran["variables"], tokens), torch_model(torch.from_numpy(tokens)[None]).logits[0])
    back, original = ran["state_dict"], torch_model.state_dict()
    assert list(back) == list(original)
    assert [name for name in original if bits(back[name]) != bits(original[name])] == []
    assert back["lm_head.weight"] is back["transformer.wte.weight"]
