"""Small Hugging Face directories, and transformers as their judge."""

from pathlib import Path

import safetensors.torch
import torch
import transformers


def put(directory, *names):
    """Files with different contents: weights where their library reads the suffix, and otherwise text."""
    for number, name in enumerate(names):
        file, weights = Path(directory, name), {"w": torch.full((4,), float(number))}
        file.parent.mkdir(parents=True, exist_ok=True)
        if file.suffix == ".safetensors":
            safetensors.torch.save_file(weights, file)
        elif file.suffix in (".bin", ".pt", ".pth"):
            torch.save(weights, file)
        else:
            file.write_text(f'{{"name": "{name}"}}')


def tiny_llama(**changes):
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | {"num_attention_heads": 4} | changes))


def assert_loads_as(directory, model, **options):
    found, facts = type(model).from_pretrained(directory, output_loading_info=True, **options)
    assert not any(facts.values())
    torch.testing.assert_close(found.state_dict(), model.state_dict(), rtol=0, atol=0)
