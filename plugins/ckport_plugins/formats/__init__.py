"""The built-in formats."""

from typing import Any

import ckport

from . import pickled_types

_ORBAX_PARTS = [
    *("_*", "checkpoint", "metadata", "orbax.checkpoint", "commit_success.txt", "ckport.json"),
    *("*ocdbt*", "process_*", "?" * 32),  # OCDBT's data files have 32 hexadecimal digits for a name
    *(".zarray", "zarr.json", "c", "c.*", "[0-9]*"),
]


@ckport.hookimpl
def ckport_register(registry: ckport.Registry) -> None:
    def add(name: str, target: str, summary: str, **facts: Any) -> None:
        registry.add_format(name, f"{__name__}.{target}", summary=summary, **facts)

    sharded = ["*-of-*", "*.index*.json"]
    add("safetensors", "safetensors:Safetensors", "safetensors files and Hugging Face directories",
        suffixes=[".safetensors"], parts=sharded)  # fmt: skip
    add("npz", "npz:Npz", "NumPy archives", suffixes=[".npz"], magic=b"PK")
    add("npy", "npy:Npy", "one NumPy array", suffixes=[".npy"], magic=b"\x93NUMPY")
    add("flax", "flax:Flax", "Flax's msgpack", suffixes=[".msgpack"], step_name="checkpoint_{}",
        parts=["*_gda", ".zarray", "zarr.json", "[0-9]*", "*-of-*"])  # fmt: skip
    add("orbax", "orbax:Orbax", "Orbax directories of every version", suffixes=[".orbax"], parts=_ORBAX_PARTS,
        step_name="{}")  # fmt: skip
    add("apax", "apax:Apax", "apax model directories", refines="orbax", parts=["config.yaml"])
    add("torch", "torch:Torch", "torch.save files of every version, scripts, packages and .pt2",
        suffixes=[".pt", ".pth", ".bin"], parts=[*sharded, "data.pkl"])  # fmt: skip
    add("torch-dcp", "torch_dcp:TorchDcp", "torch.distributed.checkpoint directories",
        parts=[".metadata", "__*.metadata", "*.distcp", "shard-*"])  # fmt: skip
    add("alf", "alf:Alf", "ALF runs, with optimizer and replay buffer", refines="torch", parts=["ckpt-*"])
    pickles = [".pkl", ".pkl.gz", ".pkl.bz2", ".pkl.xz", ".pkl.zst", ".pickle"]
    add("pickle", "pickle:Pickle", "plain and compressed pickles and joblib files, never run",
        suffixes=pickles, yielding_suffixes=[".joblib"])  # fmt: skip
    add("trax", "trax:Trax", "Trax 1.0 to 1.4", refines="pickle", suffixes=pickles[:2], parts=["*.npy.gz", "*.shard*"])
    add("trax-trajectories", "trax_trajectories:Trajectories", "directories of Trax's trajectory shards")
    add("dopamine", "dopamine:Dopamine", "Dopamine's JAX agents", refines="pickle",
        parts=["*_ckpt.*", "sentinel_*", "[0-9]*"])  # fmt: skip
    add("tensorflow", "tensorflow:TensorFlow", "TensorFlow checkpoints, SavedModels and frozen graphs",
        parts=["*-of-*", "*.meta", "checkpoint", "saved_model.pb"])  # fmt: skip
    add("keras", "keras:Keras", "Keras .h5, .weights.h5 and .keras", parts=["*_[0-9]*.weights.h5", "*-of-*.h5"],
        yielding_suffixes=[".h5", ".hdf5", ".keras"], step_name="step-{}.weights.h5",
        requires=["h5py"], extra="keras")  # fmt: skip
    with registry.yielding():  # a plugin may have offered these before ckport did
        add("equinox", "equinox:Equinox", "the leaves of Equinox models", suffixes=[".eqx"], magic=[b"\x93NUMPY", b"{"])
        add("t5x", "t5x:T5x", "T5X checkpoints", refines="orbax", step_name="checkpoint_{}")
        add("torch-ranks", "ranks.torch_ranks:TorchRanks", "a torch file for each rank: FSDP, Meta and Megatron",
            parts=["*rank*", "*.pt", "*.pth", "*.bin"], writes=False)  # fmt: skip
        add("deepspeed", "ranks.deepspeed:DeepSpeed", "DeepSpeed's ZeRO, as the fp32 state dict",
            parts=["*_states.pt"], writes=False)  # fmt: skip
        add("gguf", "gguf:Gguf", "GGUF files of llama.cpp, quantized or not", suffixes=[".gguf"], parts=["*-of-*.gguf"])
        add("onnx", "onnx:Onnx", "the weights of ONNX models", suffixes=[".onnx"], parts=["*.onnx?data"],
            magic=b"\x08", writes=False)  # fmt: skip
        add("hf-flax", "transformers4:FlaxDirectory", "Hugging Face directories with flax_model.msgpack",
            last_resort=True)  # fmt: skip
        add("hf-h5", "transformers4:H5Directory", "Hugging Face directories with tf_model.h5", last_resort=True,
            requires=["h5py"], extra="keras")  # fmt: skip
    registry.add_step_naming("fields", f"{__name__}.step_names:with_fields")
    registry.add_diagnosis("foreign", f"{__name__}.foreign:diagnose")
    pickled_types.register(registry)
