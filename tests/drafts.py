"""One transformer as many codebases would store it, and a judge of the maps that `ckport map` drafts between them."""

import contextlib
import hashlib
import io
import json
import random
import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

import ckport
from ckport.cli import main

ROLES = ("embed", "head", "last", "first", "second", "q", "k", "v", "o", "gate", "up", "down")
#: For each codebase: a layer's prefix, and its name for each role.
NAMES = {
    "transformers": "model.layers.{}. model.embed_tokens lm_head model.norm input_layernorm post_attention_layernorm "
    "self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.o_proj mlp.gate_proj mlp.up_proj mlp.down_proj",
    "meta": "layers.{}. tok_embeddings output norm attention_norm ffn_norm attention.wq attention.wk attention.wv "
    "attention.wo feed_forward.w1 feed_forward.w3 feed_forward.w2",
    "gguf": "blk.{}. token_embd output output_norm attn_norm ffn_norm attn_q attn_k attn_v attn_output ffn_gate ffn_up "
    "ffn_down",
    "torchtune": "layers.{}. tok_embeddings output norm sa_norm mlp_norm attn.q_proj attn.k_proj attn.v_proj "
    "attn.output_proj mlp.w1 mlp.w3 mlp.w2",
    "maxtext": "decoder.layers_{}. token_embedder decoder.logits_dense decoder.decoder_norm "
    "pre_self_attention_layer_norm post_self_attention_layer_norm self_attention.query self_attention.key "
    "self_attention.value self_attention.out mlp.wi_0 mlp.wi_1 mlp.wo",
    "litgpt": "transformer.h.{}. transformer.wte lm_head transformer.ln_f norm_1 norm_2 attn.q attn.k attn.v attn.proj "
    "mlp.fc_1 mlp.fc_2 mlp.proj",
    "linen": "Block_{}. Embed_0 Dense_0 RMSNorm_0 RMSNorm_0 RMSNorm_1 Attention_0.Dense_0 Attention_0.Dense_1 "
    "Attention_0.Dense_2 Attention_0.Dense_3 Mlp_0.Dense_1 Mlp_0.Dense_0 Mlp_0.Dense_2",
    "trees": "stage{}. ash elm oak yew fir wood.pine wood.lime wood.teak wood.palm park.plum park.pear park.fig",
}
_INTERLEAVING = ("meta", "gguf", "torchtune")  # RoPE's pairs are neighbours
#: Vocabulary, width, layers, heads, key heads, head size and the MLP's width.
SIZES = {
    "all different": (50, 24, 3, 4, 2, 8, 40),
    "square attention": (50, 24, 2, 4, 2, 6, 48),
    "all square": (16, 16, 4, 4, 4, 4, 16),
    "one key head": (31, 12, 12, 3, 1, 4, 36),
}


@dataclass(frozen=True)
class Style:
    names: str
    layout: str = "torch"  # or "flax", or "heads" for Flax's with heads apart
    stacked: int | None = None  # the axis of the layers
    qkv: str = "apart"  # or "fused", or "by heads"
    mlp: tuple[str, ...] = ()  # the parts that are fused
    first_layer: int = 0

    @classmethod
    def draw(cls, chance, names):
        return cls(
            names,
            layout=chance.choice(["torch", "flax", "heads"]),
            stacked=chance.choice([None, None, 0, 1]),
            qkv=chance.choice(["apart", "apart", "apart", "fused", "by heads"]),
            mlp=chance.choice([(), (), (), ("gate", "up"), ("up", "gate")]),
            first_layer=chance.choice([0, 0, 0, 1]),
        )


def weights(sizes, *, biased=(), tied=False, seed=0):
    """By role and leaf, in torch's layout, with the layers first."""
    vocab, width, layers, heads, groups, head_dim, hidden = sizes
    shapes = {"embed": (vocab, width), "head": (vocab, width), "last": (width,)}
    layer = {"first": (width,), "second": (width,), "q": (heads * head_dim, width), "o": (width, heads * head_dim)}
    layer |= dict.fromkeys("kv", (groups * head_dim, width))
    layer |= {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
    shapes |= {role: (layers, *shape) for role, shape in layer.items()}
    shapes = {(role, "weight"): shape for role, shape in shapes.items() if role != "head" or not tied}
    shapes |= {(role, "bias"): shapes[role, "weight"][:2] for role in biased}
    chance = np.random.default_rng(seed)
    return {key: chance.normal(size=shape).astype("f4") for key, shape in shapes.items()}


def stored(model, sizes, style):
    """The tensors by name."""
    prefix, *names = NAMES[style.names].split()
    names, model = dict(zip(ROLES, names, strict=True)), _conventions(dict(model), sizes, style)
    names["qkv"] = re.sub(r"[^.]*$", "grove" if style.names == "trees" else "qkv_proj", names["q"], count=1)
    names["mlp"] = re.sub(r"[^.]*$", "copse" if style.names == "trees" else "fc1", names["up"], count=1)
    tensors = {}
    for (role, leaf), array in model.items():
        is_layered = role not in ROLES[:3]
        members = [_laid_out(each, role, sizes, style) for each in (array if is_layered else [array])]
        if leaf == "weight" and style.layout != "torch":
            leaf = "embedding" if role == "embed" else "scale" if members[0].ndim == 1 else "kernel"
        name = f"{names[role]}.{leaf}"
        if not is_layered:
            tensors[name] = members[0]
        elif style.stacked is not None:
            tensors[re.sub(r"[._]?\{\}", "", prefix) + name] = np.stack(members, style.stacked)
        else:
            tensors |= {prefix.format(n) + name: each for n, each in enumerate(members, style.first_layer)}
    return {name: np.ascontiguousarray(array) for name, array in tensors.items()}


def _conventions(model, sizes, style):
    _, width, layers, _, groups, head_dim, _ = sizes
    is_gemma = ("head", "weight") not in model
    for (role, leaf), array in model.items():
        if role in ("q", "k") and style.names in _INTERLEAVING:
            array = array.reshape(layers, -1, 2, head_dim // 2, *array.shape[2:]).swapaxes(2, 3).reshape(array.shape)
        if style.names == "maxtext" and role == "q":
            array = array * np.float32(head_dim**-0.5)
        if style.names == "maxtext" and role == "embed" and is_gemma:
            array = array * np.float32(width**0.5)
        if style.names in ("maxtext", "gguf") and role in ("first", "second", "last") and is_gemma:
            array = array + 1
        model[role, leaf] = array
    for leaf in ("weight", "bias"):
        if style.qkv != "apart" and ("q", leaf) in model:
            parts = [model.pop((role, leaf)) for role in "qkv"]
            outer, rest = groups if style.qkv == "by heads" else 1, parts[0].shape[2:]
            fused = np.concatenate([part.reshape(layers, outer, -1, *rest) for part in parts], 2)
            model["qkv", leaf] = fused.reshape(layers, -1, *rest)
        if style.mlp and ("up", leaf) in model:
            model["mlp", leaf] = np.concatenate([model.pop((role, leaf)) for role in style.mlp], 1)
    return model


def _laid_out(array, role, sizes, style):
    if style.layout == "torch" or role == "embed":
        return array
    array, head_dim = array.T, sizes[5]
    if style.layout == "heads" and role in ("q", "k", "v"):
        return array.reshape(*array.shape[:-1], -1, head_dim)
    return (
        array.reshape(-1, head_dim, array.shape[1]) if (style.layout, role, array.ndim) == ("heads", "o", 2) else array
    )


def drawn(seed):
    """A model in two styles, each with its tensors in no order."""
    chance = random.Random(seed)
    sizes = chance.choice(list(SIZES.values()))
    biased = chance.choice([(), ("q", "k", "v"), ("q", "k", "v", "o", "gate", "up", "down")])
    model = weights(sizes, biased=biased, tied=chance.random() < 0.3, seed=seed)
    sides = [stored(model, sizes, Style.draw(chance, names)) for names in chance.sample(list(NAMES), 2)]
    return [dict(chance.sample(list(side.items()), len(side))) for side in sides]


def fresh(shapes):
    chance = np.random.default_rng(12345)
    return {name: chance.normal(size=shape).astype("f4") for name, shape in shapes.items()}


def drafted(source, template, *options):
    out = io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(io.StringIO()) as err:
        assert main(["map", str(source), str(template), *options]) == 0, err.getvalue()
    return out.getvalue()


def settled(text):
    """With every guess accepted."""
    return re.sub(r"(?m)^( *)\? ", r"\1", text)


def digest(array):
    return array.shape, hashlib.sha256(array.tobytes()).hexdigest()


def judge(text, source, is_right, wanted, directory):
    """What becomes of each `wanted` name: "right" or "wrong" with no mark, or a choice with a "good" or "bad" guess.

    The map is run twice. The tensors of its choices are those that change when each of those rules adds a number.
    """
    marked = re.sub(r"(?m)^( *)\? ((?!drop|ignore|tie).*)", r"\1\2 plus 1000", text)
    results = []
    for each in (settled(text), settled(marked)):
        (directory / "draft.map").write_text(each)
        with ckport.open(source, transforms=[f"map '{directory / 'draft.map'}'"]) as result:
            results.append({"/".join(map(str, path)): tensor.numpy() for path, tensor in result.tensors.items()})
    guessed, shifted = results
    outcomes = {}
    for name in wanted:
        if name not in guessed:
            outcomes[name] = "bad" if "? ignore right" in text else "wrong"
        elif digest(guessed[name]) != digest(shifted[name]):
            outcomes[name] = "good" if is_right(name, guessed[name]) else "bad"
        else:
            outcomes[name] = "right" if is_right(name, guessed[name]) else "wrong"
    return outcomes


def measure(source, truth, directory, *, same_values=False):
    """`judge` of a draft between two dicts of arrays."""

    def is_right(name, array):
        return array.shape == truth[name].shape and np.allclose(array, truth[name], rtol=1e-5, atol=1e-6)

    files = directory / "source.npz", directory / "template.npz"
    np.savez(files[0], **source)
    np.savez(files[1], **(truth if same_values else fresh({name: array.shape for name, array in truth.items()})))
    return judge(drafted(*files), files[0], is_right, truth, directory)


def measure_case(file, directory):
    """`judge` of a draft from a corpus case to fresh values with the names and shapes of its `expected-to-hf.json`."""
    expected = json.loads(file.read_text())
    truth = {each["path"][0]: (tuple(each["shape"]), each["sha256"]) for each in expected["tensors"]}
    source, template = file.parent / expected["source"], directory / "template.npz"
    np.savez(template, **fresh({name: shape for name, (shape, _) in truth.items()}))
    return judge(drafted(source, template), source, lambda name, array: digest(array) == truth[name], truth, directory)


def measure_way_back(file, directory):
    """The same from Hugging Face's naming, which the shipped map gives, to fresh values in the case's own."""
    original = file.parent / json.loads(file.read_text())["source"]
    with ckport.open(original, transforms=[f"port hf config='{file.parent}'"]) as ported, ckport.open(original) as own:
        source = {name: tensor.numpy() for (name,), tensor in ported.tensors.items()}
        truth = {"/".join(map(str, path)): tensor.numpy() for path, tensor in own.tensors.items()}
    is_weight = re.compile(r"(?!.*(adam_|step$|optimizer/state|rope\.freqs))").match
    return measure(source, {name: array for name, array in truth.items() if is_weight(name)}, directory)


def counted(outcomes):
    return Counter(outcomes.values())
