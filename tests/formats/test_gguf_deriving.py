"""A GGUF file's metadata from a model's config and tokenizer, judged by transformers and the `gguf` package."""

import json

import gguf
import numpy as np
import pytest
import tokenizers
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import ckport
from gguf_files import metadata_of
from support import floats

SIZES = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 24}
SIZES |= {"num_hidden_layers": 1, "max_position_embeddings": 512, "vocab_size": 320}
TEXT = "the 1234 quick foxes' den isn't <|end|> 名 here"


def byte_level():
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([TEXT] * 2, vocab_size=300, show_progress=False)
    model = json.loads(trained.to_str())["model"]
    merges = list(map(tuple, model["merges"]))
    tokenizer = transformers.Qwen2Tokenizer(vocab=model["vocab"], merges=merges, eos_token="<|end|>")
    tokenizer.add_tokens(["<think>"])
    tokenizer.chat_template = "{{ messages }}"
    return tokenizer


def sentencepiece():
    pieces = ["<unk>", "<s>", "</s>", "<0x0A>", "▁", "a", "b", "▁a", "ab"]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    return transformers.LlamaTokenizer(vocab=vocabulary, merges=[("a", "b"), ("▁", "a")], add_bos_token=True)


def converted(directory, config, tokenizer=None):
    """The metadata and the notes of a model that has only an embedding."""
    config.save_pretrained(directory)
    if tokenizer is not None:
        tokenizer.save_pretrained(directory)
    ckport.save({"token_embd.weight": floats(320, 32)}, directory / "model.safetensors")
    report = ckport.convert(directory, directory / "out.gguf", strict=True)
    return {key: value for key, (_, value) in metadata_of(directory / "out.gguf").items()}, " ".join(report.notes)


def test_transformers_finds_the_same_qwen_and_tokenizer(tmp_path):
    config, tokenizer = transformers.Qwen2Config(**SIZES, rope_theta=5e5), byte_level()
    metadata, notes = converted(tmp_path, config, tokenizer)
    assert "llama.cpp" not in notes and "ckport.record" not in metadata
    (alone := tmp_path / "alone").mkdir()
    (tmp_path / "out.gguf").rename(alone / "out.gguf")
    found = transformers.AutoConfig.from_pretrained(alone, gguf_file="out.gguf")
    assert {key: getattr(found, key) for key in SIZES} == SIZES
    assert (found.model_type, found.rope_parameters["rope_theta"]) == ("qwen2", 5e5)
    assert transformers.AutoTokenizer.from_pretrained(alone, gguf_file="out.gguf").encode(TEXT) == tokenizer.encode(
        TEXT
    )
    special = gguf.SpecialVocab(tmp_path, load_merges=True)
    assert metadata["tokenizer.ggml.merges"] == special.merges
    assert metadata["tokenizer.chat_template"] == special.chat_template
    assert metadata["tokenizer.ggml.eos_token_id"] == special.special_token_ids["eos"]
    assert (metadata["tokenizer.ggml.pre"], metadata["tokenizer.ggml.add_bos_token"]) == ("qwen2", False)
    types = dict(zip(metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"], strict=True))
    kinds = [gguf.TokenType(types[token]).name for token in ("a", "<|end|>", "<think>", "[PAD319]")]
    assert kinds == ["NORMAL", "CONTROL", "USER_DEFINED", "UNUSED"]


def test_sentencepiece_gets_its_scores_from_the_merges(tmp_path):
    metadata, _ = converted(tmp_path, transformers.MistralConfig(**SIZES), sentencepiece())
    assert (metadata["general.architecture"], metadata["tokenizer.ggml.model"]) == ("llama", "llama")
    assert metadata["tokenizer.ggml.scores"][8] > metadata["tokenizer.ggml.scores"][7]
    kinds = [gguf.TokenType(kind).name for kind in metadata["tokenizer.ggml.token_type"][:5]]
    assert kinds == ["UNKNOWN", "CONTROL", "CONTROL", "BYTE", "NORMAL"]
    assert metadata["tokenizer.ggml.add_bos_token"] and metadata["tokenizer.ggml.add_space_prefix"]


def test_llama_3s_scaling_becomes_a_tensor(tmp_path):
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 1e4}
    config = transformers.LlamaConfig(**SIZES, rope_parameters=rope | {"original_max_position_embeddings": 128})
    converted(tmp_path, config)
    factors = ckport.load(tmp_path / "out.gguf")["rope_freqs.weight"]
    assert len(set(factors)) > 2
    scaled = ROPE_INIT_FUNCTIONS["llama3"](config)[0].numpy()
    np.testing.assert_allclose(1e4 ** -(np.arange(0, 16, 2) / 16) / factors, scaled, rtol=1e-5)


def test_yarn_becomes_entries(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 1e4}
    metadata, _ = converted(tmp_path, transformers.Qwen2Config(**SIZES, rope_parameters=rope))
    keys = (gguf.Keys.Rope.SCALING_TYPE, gguf.Keys.Rope.SCALING_FACTOR, gguf.Keys.Rope.SCALING_ORIG_CTX_LEN)
    assert [metadata[key.format(arch="qwen2")] for key in keys] == ["yarn", 4.0, 128]


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ("LlamaConfig", "without a tokenizer, and the source has no tokenizer.json"),
        ("GemmaConfig", "without the model's architecture, sizes and tokenizer, and ckport derives that only"),
    ],
)
def test_what_cannot_be_derived_is_noted(tmp_path, config, reason):
    _, notes = converted(tmp_path, getattr(transformers, config)(**SIZES))
    assert reason in notes and "metadata=OTHER.gguf" in notes


def test_an_unknown_way_to_split_text_is_not_guessed(tmp_path):
    tokenizer = byte_level()
    tokenizer.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    metadata, notes = converted(tmp_path, transformers.Qwen2Config(**SIZES), tokenizer)
    assert "splits text in another way" in notes and "tokenizer.ggml.model" not in metadata


def test_files_that_were_edited_by_hand_give_their_metadata(tmp_path):
    converted(tmp_path, transformers.Qwen2Config(**SIZES), byte_level())
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("{", '{"max_position_embeddings": 7,', 1))
    (tmp_path / "chat_template.jinja").write_text("{{ é }}", encoding="utf-8-sig")
    ckport.convert(tmp_path, tmp_path / "again.gguf")
    metadata = {key: value for key, (_, value) in metadata_of(tmp_path / "again.gguf").items()}
    assert metadata["qwen2.context_length"] == transformers.AutoConfig.from_pretrained(tmp_path).max_position_embeddings
    assert metadata["tokenizer.chat_template"] == "{{ é }}"
