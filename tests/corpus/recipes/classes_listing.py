"""Write tests/maps/classes.json.gz from what the other classes_* recipes have left. Run as: classes_listing.py WORK FILE

For each class it has the config and the shapes of model.safetensors. For each other file of that class it says, of each
tensor, its shape, which of Hugging Face's has the same bits, and in which order of axes. That is found from the random
values alone. A file that has other weights than Hugging Face's is left out.
"""
import gzip
import itertools
import json
import sys
from pathlib import Path

import ckport


def arrays(place):
    with ckport.open(place) as ckpt:
        return {"/".join(map(str, path)): tensor.numpy() for path, tensor in ckpt.tensors.items()}


def listing(directory, hub):
    by_bits = {}
    for name, value in hub.items():
        for axes in itertools.permutations(range(value.ndim)):
            by_bits.setdefault(value.transpose(axes).tobytes(), (name, axes))
    names = ["flax_model.msgpack", "tf_model.h5", "tf_model.h5.index.json"]
    theirs = arrays(next((directory / name for name in names if (directory / name).exists()), directory))
    weights = {name: value for name, value in theirs.items() if name != "optimizer/state/step"}
    if not all(value.tobytes() in by_bits for value in weights.values()):
        return None
    found = {name: [value.shape, *by_bits[value.tobytes()]] for name, value in weights.items()}
    used = {source for _, source, _ in found.values()}
    unused = hub.keys() - used - {name.replace("decoder.bias", "bias") for name in used}  # an untied head has two
    return None if unused else found


if __name__ == "__main__":
    classes = {}
    for case in sorted(Path(sys.argv[1]).iterdir()):
        hub = arrays(case / "hf")
        directories = sorted(each for naming in ("flax", "h5", "tf1", "t5x") for each in case.glob(naming + "*"))
        files = {each.name: listing(each, hub) for each in directories}
        print(case.name, "without", [name for name, found in files.items() if not found])
        classes[case.name] = {
            "config": json.loads((case / "hf/config.json").read_text()),
            "hf": {name: value.shape for name, value in hub.items()},
            "files": {name: found for name, found in files.items() if found},
        }
    Path(sys.argv[2]).write_bytes(gzip.compress(json.dumps(classes).encode(), mtime=0))
