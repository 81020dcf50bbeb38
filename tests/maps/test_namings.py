"""Each naming in the corpus gives the file that transformers saves, and the way back gives the source's weights."""

import hashlib
import json
import re

import pytest

import ckport
from support import CORPUS, bits

#: The naming of each case, with the settings that its way back needs, and the file and format that hold it.
WAYS_BACK = {
    "flax-bert": ("flax", "flax_model.msgpack", None),
    "flax-gpt2": ("flax", "flax_model.msgpack", None),
    "flax-llama": ("flax", "flax_model.msgpack", None),
    "flax-t5": ("flax", "flax_model.msgpack", None),
    "fused-qwen3-moe": ("fused", "fused.safetensors", None),
    "gemma3-flat": ("gemma flat=true", "checkpoint", "orbax"),
    "gemma3-nested": ("gemma", "checkpoint", "orbax"),
    "gguf-llama": ("gguf", "model.gguf", None),
    "h5-bert": ("h5 scope=tf_bert_for_pre_training", "tf_model.h5", None),
    "h5-gpt2": ("h5 scope=tfgpt2lm_head_model", "tf_model.h5", None),
    "maxtext-llama-scanned": ("maxtext", "items", "orbax"),
    "meta-llama2-two-shards": ("meta ranks=2 llama2=true", "ranks.pt", None),
    "npz-vit": ("vit_jax", "model.npz", None),
    "t5x-inline": ("t5x", "checkpoint", "t5x"),
    "t5x-tensorstore": ("t5x", "checkpoint", "t5x"),
    "tf1-bert-adam": ("tf1", "model.ckpt", "tensorflow"),
    "tf1-gpt2": ("tf1", "model.ckpt", "tensorflow"),
}
NO_WEIGHT = re.compile(r".*(/adam_[mv]|global_step|state/step|rope\.freqs)")
CASES = sorted(each.name for each in (CORPUS / "namings").iterdir())


def expected_of(case):
    return json.loads((CORPUS / "namings" / case / "expected-to-hf.json").read_text())


def to_hugging_face(case, destination):
    directory = CORPUS / "namings" / case
    source = directory / expected_of(case)["source"]
    ckport.convert(source, destination, transforms=[f"port hf config='{directory}'"], dst_format="safetensors")
    return source


def weights(place):
    with ckport.open(place) as ckpt:
        named = {tuple(map(str, path)): tensor for path, tensor in ckpt.tensors.items()}
        return {path: bits(each.numpy()) for path, each in named.items() if not NO_WEIGHT.fullmatch("/".join(path))}


@pytest.mark.parametrize("case", CASES)
def test_transformers_loads_what_it_would_have_saved(case, tmp_path):
    import transformers
    from safetensors.numpy import load_file

    to_hugging_face(case, tmp_path / "hf")
    found = load_file(tmp_path / "hf/model.safetensors")
    assert {name: (list(each.shape), hashlib.sha256(each).hexdigest()) for name, each in found.items()} == {
        each["path"][0]: (each["shape"], each["sha256"]) for each in expected_of(case)["tensors"]
    }
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(tmp_path / "hf").architectures[0])
    _, complaints = kind.from_pretrained(tmp_path / "hf", output_loading_info=True)
    assert not any(complaints.values())


@pytest.mark.parametrize("case", CASES)
def test_the_way_back_gives_the_sources_weights(case, tmp_path):
    source = to_hugging_face(case, tmp_path / "hf")
    naming, name, format = WAYS_BACK[case]
    ckport.convert(tmp_path / "hf", tmp_path / name, transforms=[f"port {naming}"], dst_format=format)
    assert weights(tmp_path / name) == weights(source)


@pytest.mark.parametrize("case", CASES)
def test_a_template_stands_in_for_the_settings(case, tmp_path):
    source = to_hugging_face(case, tmp_path / "hf")
    with ckport.open(source) as whole:
        paths = [path for path in whole.tensors if not NO_WEIGHT.fullmatch("/".join(map(str, path)))]
        ckport.save(whole.replace({path: whole[path] for path in paths}), tmp_path / "like.pkl")
    naming = WAYS_BACK[case][0].split()[0]
    ckport.convert(tmp_path / "hf", tmp_path / "back.pkl", transforms=[f"port {naming}"], like=tmp_path / "like.pkl")
    assert weights(tmp_path / "back.pkl") == weights(source)
