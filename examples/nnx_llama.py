"""A Llama in Flax NNX, with its layers scanned. `port nnx` fills it from a Hugging Face model.

Usage: python nnx_llama.py CHECKPOINT HF_DIRECTORY PROMPT
"""

import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
from flax import nnx

import ckport


def rotated(x, theta):
    """Rotary position embedding of [batch, time, heads, head_dim], on the two halves of each head."""
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * theta ** (-jnp.arange(half) / half)
    first, second, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Attention(nnx.Module):
    def __init__(self, config, rngs):
        width, heads = config["hidden_size"], config["num_attention_heads"]
        kv_heads, head_dim = config.get("num_key_value_heads", heads), config.get("head_dim") or width // heads
        self.theta = config.get("rope_parameters", config)["rope_theta"]
        self.query = nnx.LinearGeneral(width, (heads, head_dim), use_bias=False, rngs=rngs)
        self.key = nnx.LinearGeneral(width, (kv_heads, head_dim), use_bias=False, rngs=rngs)
        self.value = nnx.LinearGeneral(width, (kv_heads, head_dim), use_bias=False, rngs=rngs)
        self.out = nnx.LinearGeneral((heads, head_dim), width, axis=(-2, -1), use_bias=False, rngs=rngs)

    def __call__(self, x):
        query, key = rotated(self.query(x), self.theta), rotated(self.key(x), self.theta)
        return self.out(jax.nn.dot_product_attention(query, key, self.value(x), is_causal=True))


class Block(nnx.Module):
    def __init__(self, config, rngs):
        width, hidden = config["hidden_size"], config["intermediate_size"]
        self.attention_norm = nnx.RMSNorm(width, epsilon=config["rms_norm_eps"], rngs=rngs)
        self.attention = Attention(config, rngs)
        self.mlp_norm = nnx.RMSNorm(width, epsilon=config["rms_norm_eps"], rngs=rngs)
        self.gate = nnx.Linear(width, hidden, use_bias=False, rngs=rngs)
        self.up = nnx.Linear(width, hidden, use_bias=False, rngs=rngs)
        self.down = nnx.Linear(hidden, width, use_bias=False, rngs=rngs)

    def __call__(self, x):
        x += self.attention(self.attention_norm(x))
        normed = self.mlp_norm(x)
        return x + self.down(nnx.silu(self.gate(normed)) * self.up(normed))


class Llama(nnx.Module):
    def __init__(self, config, rngs):
        width, vocab = config["hidden_size"], config["vocab_size"]
        keys = jax.random.split(rngs.params(), config["num_hidden_layers"])
        self.embed = nnx.Embed(vocab, width, rngs=rngs)
        self.layers = nnx.vmap(lambda key: Block(config, nnx.Rngs(key)))(keys)
        self.norm = nnx.RMSNorm(width, epsilon=config["rms_norm_eps"], rngs=rngs)
        is_tied = config.get("tie_word_embeddings")
        self.head = None if is_tied else nnx.Linear(width, vocab, use_bias=False, rngs=rngs)

    def __call__(self, tokens):
        through_layers = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        x = self.norm(through_layers(self.embed(tokens), self.layers))
        return self.embed.attend(x) if self.head is None else self.head(x)


def load(checkpoint, hf_directory):
    """The model in float32, with the weights that `port nnx` has written."""
    config = json.loads(Path(hf_directory, "config.json").read_text())
    graph, shapes = nnx.split(nnx.eval_shape(lambda: Llama(config, nnx.Rngs(0))))
    return nnx.merge(graph, ckport.load(checkpoint, transforms=["cast float32"], like=shapes))


if __name__ == "__main__":
    from tokenizers import Tokenizer

    checkpoint, hf_directory, prompt = sys.argv[1:]
    tokenizer = Tokenizer.from_file(f"{hf_directory}/tokenizer.json")
    logits = load(checkpoint, hf_directory)(jnp.array([tokenizer.encode(prompt).ids]))
    print(prompt + tokenizer.decode([int(logits[0, -1].argmax())]))
