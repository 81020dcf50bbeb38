"""The built-in transforms."""

import ckport

_SUMMARIES = {
    "paths": {
        "subtree": "keep one subtree, as the new root",
        "nest": "move everything under a path",
        "select": "keep only what matches",
        "drop": "leave out what matches",
        "copy": "copy a tensor or subtree to a second path",
        "split": "turn flat names into nested paths",
        "join": "turn nested paths into flat names",
    },
    "renaming": {"rename": "rewrite paths by a regular expression or a file of rules"},
    "casting": {"cast": "change the dtype"},
    "axes": {
        "transpose": "reorder the axes",
        "reshape": "change the shape of tensors",
        "index": "take one index of an axis, such as an ensemble's member",
        "merge-axes": "merge neighbouring axes",
    },
    "fusing": {
        "chunk": "split a fused tensor, such as qkv",
        "concat": "fuse tensors, such as q, k and v",
        "stack-layers": "stack numbered layers, as nn.scan holds them",
        "unstack-layers": "split stacked layers into numbered ones",
    },
    "combining": {
        "stack": "make an ensemble of several checkpoints",
        "average": "average several checkpoints, or the last steps of a run",
        "merge": "fill what is missing from another checkpoint",
    },
    "projects.prelinen": {
        "pre-linen": "renumber submodules as Flax's convert_pre_linen does",
        "dopamine-linen": "bring a pre-Linen Dopamine bundle up to Linen",
    },
    "projects.flax_optim": {
        "linen-variables": "turn a pre-Linen train state into Linen variables",
        "optim-to-optax": "turn a flax.optim train state into one for optax",
    },
    "projects.apax": {
        "energy-model": "remove apax's energy_model level",
        "energy-grad-model": "add apax's energy_model level",
    },
    "projects.trax": {"transplant": "put a Trax TransformerLM's decoder into a policy"},
    "projects.alf": {"alf-legacy": "update ALF's old FC and _log_alpha parameters"},
    "porting": {
        "torch-to-flax": "give a torch state dict Flax's names and layouts",
        "flax-to-torch": "give Flax variables torch's names and layouts",
        "linen-to-nnx": "turn Linen variables into an NNX state",
        "nnx-to-linen": "turn an NNX state into Linen variables",
    },
}
#: A plugin may have offered these before ckport did.
_YIELDING = {
    "dequantizing": {"dequantize": "turn quantized weights into plain ones"},
    "resizing": {
        "slice": "keep a range of an axis",
        "pad": "lengthen an axis, such as a vocabulary",
    },
    "layers": {"keep-layers": "keep some layers, and renumber them"},
    "lora": {"lora": "merge a LoRA adapter into its base model"},
}


@ckport.hookimpl
def ckport_register(registry: ckport.Registry) -> None:
    def add(modules: dict[str, dict[str, str]]) -> None:
        for module, summaries in modules.items():
            for name, summary in summaries.items():
                registry.add_transform(name, f"{__name__}.{module}:{name.replace('-', '_')}", summary=summary)

    add(_SUMMARIES)
    with registry.yielding():
        add(_YIELDING)
