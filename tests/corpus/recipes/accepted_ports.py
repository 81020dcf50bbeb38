"""Ports each of ported_models.PORTS, for the other accepted_* recipes. Needs the tests' environment, with tests/ on PYTHONPATH.

All are run as: RECIPE.py WORK. This one also takes a word, which chooses among the ports.
"""
import json
import shutil
import string
import sys
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from ported_models import MODELS, PORTS, digest, port, save_model

IDS = np.array([[3, 5, 7, 11, 13, 17, 19, 23]])


def save_tokenizer(directory):
    """llama.cpp needs one. Token N is the Nth letter."""
    words = [*string.ascii_letters[:48], "\u010a", "aa"]  # the first of these two is a line feed
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({word: n for n, word in enumerate(words)}, [("a", "a")]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(str(directory / "tokenizer.json"))


for case in PORTS:
    if "".join(sys.argv[2:]) not in case:
        continue
    directory, name = Path(sys.argv[1], case.replace(" ", "_").replace("=", "-")), case.split()[0]
    shutil.rmtree(directory, ignore_errors=True)
    save_model(name, directory / "hf")
    model = getattr(transformers, MODELS[name][0]).from_pretrained(directory / "hf", attn_implementation="eager")
    model.requires_grad_(False)
    size = getattr(getattr(model.config, "vision_config", model.config), "image_size", 1)
    pixels = torch.randn(1, 3, size, size)
    found = {"ids": IDS, "pixels": pixels, "logits": model(pixels if name == "vit" else torch.tensor(IDS)).logits}
    if name == "gemma3-images":
        found["image_tokens"] = model.model.get_image_features(pixels).pooler_output
    np.savez(directory / "io.npz", **found)
    save_tokenizer(directory / "hf")
    ported = port(case, directory / "hf", directory)
    (directory / "case.json").write_text(json.dumps({"case": case, "ported": ported.name, "digest": digest(ported)}))
