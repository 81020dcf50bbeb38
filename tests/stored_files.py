"""Has whichever ckport is installed write a small file of each kind, and note what it finds in them.

For each release:

    python tests/stored_files.py tests/stored/release-VERSION
"""

import hashlib
import json
import shlex
import subprocess
import sys
from pathlib import Path

import ckport

CORPUS = Path(__file__).resolve().parent / "corpus"
#: Each result, and the rest of the command that writes it. A source is in the corpus, or is an earlier result.
RESULTS = {
    "state-dict.pt": "torch/zip-state-dict/model.pt",
    "state-dict.safetensors": "state-dict.pt",
    "state-dict.npz": "state-dict.pt",
    "state-dict.pkl.gz": "state-dict.pt",
    "state-dict.orbax": "state-dict.pt",
    "optimizer.msgpack": "torch/zip-optimizer/model.pt",
    "bare.npy": "torch/zip-bare-tensor/model.pt",
    "bare.safetensors": "bare.npy",
    "ties-once.safetensors": "torch/zip-views/model.pt --to ties=once",
    "safetensors-shards/": "torch/zip-optimizer/model.pt --to 'safetensors shard=600'",
    "torch-shards/": "state-dict.safetensors --to 'torch shard=300'",
    "classes.safetensors": "pickle/jax0.4-trainstate/state.pkl.xz",
    "items/": "orbax/v0.12-manager-composite/run --to 'orbax step=4'",
    "items.safetensors": "items",
    "trax/": "trax/v1.4-loop-sidecars/run --to trax",
    "trax.npz": "trax",
    "trajectories/": "trax/trajectories-nested/trajectories --to trax-trajectories -t 'select 1*'",
    "alf/": "alf/ppo-cuda-no-replay --to alf",
    "dopamine/": "dopamine/dqn-linen-optax --to dopamine",
    "apax/": "apax/v0.3-trained/model --to apax -t 'drop model/opt_state'",
}


def contents(place):
    """All that a program sees of a checkpoint, as JSON."""
    with ckport.open(place) as ckpt:
        first = {tensor: path for path, tensor in reversed(list(ckpt.tensors.items()))}

        def shown(leaf):
            if isinstance(leaf, ckport.Tensor):
                digest = hashlib.sha256(leaf.data.read()).hexdigest()[:12]
                return f"{leaf} {digest} as {ckport.path_text(first[leaf])}"
            return f"empty {leaf.kind.base}" if isinstance(leaf, ckport.Empty) else repr(leaf)

        kinds = {path: kind for path, kind in ckpt.kinds.items() if kind.base != "dict" or kind.name}
        return {
            "format": ckpt.metadata.format,
            "step": ckpt.metadata.step,
            "attributes": dict(ckpt.metadata.attributes),
            "companions": sorted(ckpt.metadata.companions),
            "leaves": {repr(path): shown(leaf) for path, leaf in ckpt.items()},
            "kinds": {repr(path): [kind.base, kind.name, *kind.fields] for path, kind in kinds.items()},
        }


def write(home):
    (files := home / "files").mkdir(parents=True)
    for result, command in RESULTS.items():
        source, *options = shlex.split(command)
        source = CORPUS / source if "/" in source else source
        subprocess.run([sys.executable, "-m", "ckport", "convert", source, result, *options], cwd=files, check=True)
    lines = [f"{json.dumps(name)}: {json.dumps(contents(files / name))}" for name in RESULTS]
    (home / "files.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]).resolve())
