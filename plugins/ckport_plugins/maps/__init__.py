"""Maps between namings of weights: the transforms `map` and `port`, and the maps that are shipped."""

import os

import ckport

#: The architectures of each shipped map, as `model_type` in a config names them. A file is NAMING-WHAT.map.
_SHIPPED = {
    "big_vision-vit": ["vit"],
    "flax-bert": ["bert", "roberta", "xlm-roberta", "distilbert"],
    "flax-gpt2": ["gpt2"],
    "flax-llama": ["llama", "mistral"],
    "flax-t5": ["t5", "mt5"],
    "flax-vit": ["vit"],
    "flax-whisper": ["whisper"],
    "fused-mixtral": ["mixtral"],
    "fused-qwen3-moe": ["qwen3_moe"],
    "gemma-gemma2": ["gemma2"],
    "gemma-gemma3": ["gemma3_text"],
    "gemma-gemma3-multimodal": ["gemma3"],
    "gguf-llama": ["llama", "mistral"],
    "gguf-qwen2": ["qwen2"],
    "gguf-qwen3": ["qwen3"],
    "h5-bert": ["bert", "roberta", "xlm-roberta", "distilbert"],
    "h5-gpt2": ["gpt2"],
    "h5-t5": ["t5", "mt5"],
    "h5-vit": ["vit"],
    "h5-whisper": ["whisper"],
    "maxtext-gemma": ["gemma"],
    "maxtext-gemma2": ["gemma2"],
    "maxtext-gemma3": ["gemma3_text"],
    "maxtext-gemma3-multimodal": ["gemma3"],
    "maxtext-llama": ["llama", "mistral"],
    "maxtext-mixtral": ["mixtral"],
    "maxtext-qwen2": ["qwen2"],
    "maxtext-qwen3": ["qwen3"],
    "maxtext-qwen3-moe": ["qwen3_moe"],
    "megatron-llama": ["llama", "mistral"],
    "meta-llama": ["llama", "mistral"],
    "nnx-llama": ["llama"],
    "t5x-t5": ["t5", "mt5"],
    "t5x-umt5": ["umt5"],
    "tf1-bert": ["bert"],
    "tf1-gpt2": ["gpt2"],
    "vit_jax-vit": ["vit"],
}


@ckport.hookimpl
def ckport_register(registry: ckport.Registry) -> None:
    module = f"{__name__}.transforms"
    with registry.yielding():  # a plugin may have offered these before ckport did
        registry.add_transform("map", f"{module}:map_", summary="rename and rearrange tensors by a file of rules")
        registry.add_transform("port", f"{module}:port", summary="give a model another library's names and layouts")
    for name, architectures in _SHIPPED.items():
        file = os.path.join(os.path.dirname(__file__), "shipped", f"{name}.map")
        registry.add_map(name, file, naming=name.partition("-")[0], architectures=architectures)
