"""How many tensors `ckport map` pairs rightly, marks as a choice, and pairs wrongly.

Prints the table of docs/drafting-maps.md.

Usage: python benchmarks/drafting.py [NAMINGS] [--models 200]
"""

import argparse
import itertools
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

from measure import row, table

import ckport

TESTS = Path(__file__).resolve().parent.parent / "tests"
sys.path.insert(0, str(TESTS))

import drafts  # noqa: E402

#: Width, layers, heads, key heads, head size, the MLP's width and vocabulary, with many of them equal.
SIZES = [(16, 4, 4, 4, 4, 16, 16), (16, 2, 2, 2, 8, 32, 32), (24, 1, 4, 1, 6, 48, 48), (8, 8, 8, 2, 8, 64, 64)]
#: The class that Transformers makes for each architecture.
CLASSES = {
    "bert": "BertForPreTraining",
    "distilbert": "DistilBertForQuestionAnswering",
    "gemma2": "Gemma2ForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "t5": "T5ForConditionalGeneration",
    "vit": "ViTForImageClassification",
    "whisper": "WhisperForConditionalGeneration",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("namings", nargs="?", type=Path, default=TESTS / "corpus/namings", help="the corpus's cases")
    parser.add_argument("--models", type=int, default=200, help="how many pairs of models to generate")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    table("Source", "Tensors", "Right", "Choice", "Of those, guessed right", "Wrong")
    with tempfile.TemporaryDirectory() as directory:
        cases, total = sorted(arguments.namings.glob("*/expected-to-hf.json")), Counter()
        for case in cases:
            total += (counts := drafts.counted(drafts.measure_case(case, Path(directory))))
            report(case.parent.name, counts)
        report("All of those, to Hugging Face's naming", total)
        outcomes = (drafts.measure_way_back(case, Path(directory)) for case in cases)
        report("The same, from it", sum(map(drafts.counted, outcomes), Counter()))
        outcomes = (drafts.measure(*pair, Path(directory)) for _, *pair in equal_sizes(Path(directory)))
        report("Models with equal sizes, between any two namings", sum(map(drafts.counted, outcomes), Counter()))
        for label, same_values in (("fresh values", False), ("equal values", True)):
            count = arguments.models // 10 if same_values else arguments.models  # comparing values takes longer
            pairs = map(drafts.drawn, range(count))
            outcomes = (drafts.measure(*pair, Path(directory), same_values=same_values) for pair in pairs)
            report(f"{count} generated pairs, {label}", sum(map(drafts.counted, outcomes), Counter()))


def equal_sizes(directory):
    """Tiny models of Transformers', in each two of the namings that the shipped maps give them."""
    maps = ckport.Registry().maps.values()
    for architecture, sizes in itertools.product(CLASSES, SIZES):
        if namings := sorted({each.naming for each in maps if architecture in each.architectures}):
            save_model(CLASSES[architecture], sizes, directory / "model")
            models = {}
            for naming in ["hf", *namings]:
                if (architecture, naming) == ("gemma2", "maxtext") and sizes[1] % 2:
                    continue  # it keeps the layers in pairs
                with ckport.open(directory / "model", transforms=[f"port {naming}"] * (naming != "hf")) as ckpt:
                    models[naming] = {"/".join(map(str, path)): each.numpy() for path, each in ckpt.tensors.items()}
            for source, target in itertools.permutations(models, 2):
                yield f"{architecture} {sizes}, {source} to {target}", models[source], models[target]


def save_model(name, sizes, directory):
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    width, layers, heads, key_heads, head_dim, hidden, vocab = sizes
    values = [
        (width, "hidden_size n_embd d_model dim max_position_embeddings n_positions max_source_positions num_mel_bins"),
        (layers, "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers"),
        (heads, "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads"),
        (key_heads, "num_key_value_heads"),
        (head_dim, "head_dim d_kv"),
        (hidden, "intermediate_size moe_intermediate_size n_inner d_ff hidden_dim encoder_ffn_dim decoder_ffn_dim"),
        (vocab, "vocab_size max_target_positions"),
        (4, "num_experts num_local_experts patch_size image_size"),
        (2, "num_experts_per_tok"),
        (0, "pad_token_id bos_token_id eos_token_id decoder_start_token_id"),
    ]
    cls = getattr(transformers, name)
    known = cls.config_class().to_dict()
    model = cls(cls.config_class(**{key: size for size, keys in values for key in keys.split() if key in known}))
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_()
    model.save_pretrained(directory)


def report(label, counts):
    numbers = counts.total(), counts["right"], counts["good"] + counts["bad"], counts["good"], counts["wrong"]
    row(label, *(f"{number:,}" for number in numbers))


if __name__ == "__main__":
    main()
