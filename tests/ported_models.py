"""Tiny Hugging Face models whose sizes all differ, and the ports of them that each naming's own library has judged.

`corpus/recipes/accepted_*.py` run the libraries, and record in `maps/accepted.json` what gave the right logits.
"""

import hashlib
import zlib

import numpy as np

import ckport

DECODER = {
    "vocab_size": 50,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
TIED = {**DECODER, "tie_word_embeddings": True}
GEMMA = {**DECODER, "query_pre_attn_scalar": 16, "sliding_window": 5}
SIGLIP = {"hidden_size": 18, "intermediate_size": 22, "num_hidden_layers": 2, "num_attention_heads": 3}
VIT = {**SIGLIP, "image_size": 20, "patch_size": 5, "num_labels": 7, "layer_norm_eps": 1e-6}
WITH_IMAGES = {
    "text_config": {**GEMMA, "num_hidden_layers": 7},
    "vision_config": {**SIGLIP, "image_size": 224, "patch_size": 14, "vision_use_head": False},
    "mm_tokens_per_image": 256,
}

#: The class and the config of each model.
MODELS = {
    "llama": ("LlamaForCausalLM", DECODER),
    "llama-biases": ("LlamaForCausalLM", {**DECODER, "attention_bias": True, "mlp_bias": True}),
    "llama3.2": ("LlamaForCausalLM", {**TIED, "rope_parameters": LLAMA3_ROPE}),
    "llama-wide": (
        "LlamaForCausalLM",
        {**DECODER, "vocab_size": 56, "num_attention_heads": 24, "num_key_value_heads": 8},
    ),
    "mistral": ("MistralForCausalLM", DECODER),
    "mixtral": ("MixtralForCausalLM", {**DECODER, "num_local_experts": 5}),
    "qwen2": ("Qwen2ForCausalLM", {**DECODER, "hidden_size": 64}),  # llama.cpp needs width = heads * head_dim
    "qwen3": ("Qwen3ForCausalLM", TIED),
    "qwen3-moe": (
        "Qwen3MoeForCausalLM",
        {**DECODER, "num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 12, "norm_topk_prob": True},
    ),
    "gemma": ("GemmaForCausalLM", DECODER),
    "gemma2": ("Gemma2ForCausalLM", {**GEMMA, "num_hidden_layers": 6, "query_pre_attn_scalar": 6}),
    "gemma2-all-heads": ("Gemma2ForCausalLM", {**GEMMA, "num_key_value_heads": 4}),
    "gemma3": ("Gemma3ForCausalLM", {**GEMMA, "num_hidden_layers": 15}),
    "gemma3-one-block": ("Gemma3ForCausalLM", {**GEMMA, "num_hidden_layers": 6}),
    "gemma3-no-block": ("Gemma3ForCausalLM", GEMMA),
    "gemma3-images": ("Gemma3ForConditionalGeneration", WITH_IMAGES),
    "vit": ("ViTForImageClassification", VIT),
}

#: Each is MODEL NAMING [SETTING...].
PORTS = [
    "llama maxtext scan=false",
    "llama3.2 maxtext",
    "mistral maxtext",
    "mixtral maxtext",
    "qwen2 maxtext",
    "qwen2 maxtext scan=false",
    "qwen3 maxtext",
    "qwen3-moe maxtext",
    "qwen3-moe maxtext scan=false",
    "gemma maxtext spare=6",
    "gemma2 maxtext spare=6",
    "gemma2 maxtext scan=false",
    "gemma3 maxtext",
    "gemma3-one-block maxtext",
    "gemma3-no-block maxtext",
    "gemma3-no-block maxtext scan=false",
    "gemma3-images maxtext",
    "gemma2 gemma flat=true transpose_gating=false spare=6",
    "gemma2-all-heads gemma",
    "gemma3-no-block gemma",
    "gemma3-images gemma",
    "gemma3-images gemma flat=true",
    "vit big_vision",
    "vit big_vision scan=true prefix=params",
    "vit big_vision class_position=false",
    "vit vit_jax prefix=optimizer",
    "llama-biases gguf",
    "llama3.2 gguf",
    "qwen2 gguf",
    "qwen3 gguf",
    "mixtral fused",
    "llama megatron",
    "llama3.2 megatron",
]


def save_model(name, directory):
    """transformers gives the names and shapes. Each tensor is then drawn from its name, alike in any version."""
    import transformers
    from safetensors.numpy import load_file, save_file

    kind, settings = MODELS[name]
    kind = getattr(transformers, kind)
    kind(kind.config_class(**settings)).save_pretrained(directory)
    tensors = load_file(directory / "model.safetensors")
    for key, tensor in tensors.items():
        # Multiples of 1/256, so that adding 1 is exact.
        tensor[...] = np.random.RandomState(zlib.crc32(key.encode())).randint(-128, 128, tensor.shape) / 256
        if "norm" in key and key.endswith("weight") and not name.startswith("gemma"):
            tensor += 1
        if key.endswith("position_embeddings"):
            tensor[:, 0] = 0  # that of ViT's class token, which big_vision can do without
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})


def port(case, model, directory):
    """Port the model in one directory as a line of PORTS says, and give the result's path."""
    _, naming, *settings = case.split()
    suffix = {"gguf": ".gguf", "big_vision": ".npz", "vit_jax": ".npz"}.get(naming, "")
    result = directory / f"ported{suffix}"
    ckport.convert(model, result, transforms=[" ".join(["port", naming, *settings])])
    return result


def digest(place):
    """Of every tensor's path, dtype, shape and bytes."""
    found = hashlib.sha256()
    with ckport.open(place) as ckpt:
        for path in sorted(ckpt.tensors, key=str):
            found.update(f"{path} {ckpt[path].dtype} {ckpt[path].shape}".encode() + ckpt[path].numpy().tobytes())
    return found.hexdigest()[:24]
