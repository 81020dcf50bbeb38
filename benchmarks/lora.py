"""Merging a LoRA into a Llama, beside `cp` and PEFT's merge_and_unload. Prints a table of docs/performance.md.

Usage: python benchmarks/lora.py DIRECTORY [--rounds 3] [--layers 22] [--width 2048]
"""

import argparse
import os
import sys

from measure import CKPORT, Bench, once, row, table

#: Adapters of every linear layer.
ADAPTERS = {"lora-16": {"r": 16}, "lora-128": {"r": 128}, "dora-16": {"r": 16, "use_dora": True}}
_THIS = [sys.executable, __file__]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", help="where the model is kept; it needs 8 GB")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--layers", type=int, default=22)
    parser.add_argument("--width", type=int, default=2048, help="a multiple of 64")
    arguments = parser.parse_args()
    bench = Bench(arguments.directory, arguments.rounds)
    home, target = bench.directory / f"lora-{arguments.layers}x{arguments.width}", bench.out / "merged"
    if not (home / "base").exists():
        once([*_THIS, "--make", home, arguments.layers, arguments.width])
        os.sync()
    table("Adapter", "`cp`", "ckport", "PEFT", "Speed-up", "RSS", "PEFT's RSS")
    for name in ADAPTERS:
        commands = {
            "cp": ["cp", "-r", home / "base", target],
            "ckport": [*CKPORT, "convert", home / "base", target, "-t", f"lora '{home / name}'"],
            "peft": [*_THIS, "--merge", home / "base", home / name, target],
        }
        cp, ours, theirs = bench.race(commands).values()
        times = (f"{each.seconds:.2f} s" for each in (cp, ours, theirs))
        memory = (f"{each.megabytes:,.0f} MB" for each in (ours, theirs))
        row(name, *times, f"{theirs.seconds / ours.seconds:.1f}x", *memory)
    bench.clear()


def make(home, layers, width):
    """By default, TinyLlama's sizes in bfloat16."""
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    width = int(width)
    config = transformers.LlamaConfig(
        num_hidden_layers=int(layers),
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_attention_heads=width // 64,
        num_key_value_heads=max(width // 512, 1),
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, settings in ADAPTERS.items():
        lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **settings)
        wrapped = peft.get_peft_model(model, lora)
        wrapped.save_pretrained(f"{home}/{name}")
        model = wrapped.unload()
    model.save_pretrained(f"{home}/base")


def merge(base, adapter, target):
    """The script that PEFT's documentation gives."""
    import peft
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype="auto")
    peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(target)


if __name__ == "__main__":
    # Each runs in a process of its own, so that its memory is not counted as another's.
    if job := {"--make": make, "--merge": merge}.get("".join(sys.argv[1:2])):
        job(*sys.argv[2:])
    else:
        main()
