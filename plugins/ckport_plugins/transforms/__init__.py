"""The built-in transforms."""

import ckport

_SUMMARIES = {
    "paths": {
        "subtree": "keep what lies at a path, as the root",
        "nest": "put everything beneath a path",
        "select": "keep only what matches",
        "drop": "leave out what matches",
        "copy": "put a copy of a leaf or subtree at a second path",
        "split": "turn flat names into nested paths",
        "join": "turn nested paths into flat names",
    },
    "renaming": {"rename": "rewrite paths by a regular expression or a file of rules"},
    "casting": {"cast": "change the dtype"},
    "axes": {
        "transpose": "reorder the axes",
        "reshape": "give the same elements another shape",
        "index": "take one member out of a stack",
        "merge-axes": "make neighbouring axes one",
    },
    "fusing": {
        "chunk": "take a fused tensor apart, such as qkv",
        "concat": "fuse tensors, such as q, k and v",
        "stack-layers": "stack numbered layers, as nn.scan holds them",
        "unstack-layers": "take stacked layers apart",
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
    "layers": {"keep-layers": "keep some layers, and number them anew"},
    "lora": {"lora": "fold a PEFT adapter into its base"},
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
