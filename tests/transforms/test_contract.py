"""Every built-in transform runs the kit, through the example in its own help."""

import inspect
import re
import shlex

import pytest

import ckport
from ckport.testing import TransformContract
from support import ROOT, floats


def dense(*shape):
    return {"kernel": floats(*shape), "bias": floats(shape[-1])}


def decoder():
    return [floats(5, 4), (), floats(8, 4), [floats(4), floats(4)]]


def variables():
    return {"params": {"Dense_1": dense(2, 3)}, "batch_stats": {"mean": floats(3)}}


def train_state():
    slots = {"Dense_1": {"kernel": {"momentum": floats(2, 3)}, "bias": {"momentum": floats(3)}}}
    optimizer = {"target": {"Dense_1": dense(2, 3)}, "state": {"step": 3, "param_states": slots}}
    return {"optimizer": optimizer, "model_state": {"/Dense_1": {"mean": floats(3)}}}


#: For each transform, a tree that its example applies to, and the patterns of what it leaves out.
EXAMPLES = {
    "subtree": ({"model": {"params": dense(2, 3), "step": floats(1)}}, ["model/step"]),
    "nest": (dense(2, 3), []),
    "select": (variables() | {"opt_state": floats(1)}, ["opt_state"]),
    "drop": ({"opt_state": floats(1), "params": {"head": dense(2, 3), "w": floats(2)}}, ["opt_state", "params/head"]),
    "copy": ({"wte.weight": floats(3, 2)}, []),
    "rename": ({"layer1.weight": floats(2)}, []),
    "split": ({"fc.weight": floats(2)}, []),
    "join": (variables(), []),
    "cast": (variables(), []),
    "dequantize": ({"weight": floats(2, 3).astype("i1"), "weight_scale": floats(2, 1)}, ["weight_scale"]),
    "transpose": ({"conv1.weight": floats(4, 3, 2, 1)}, []),
    "reshape": ({"query": dense(768, 24)}, []),
    "index": ({"opt_state": [floats(2, 3)]}, []),
    "merge-axes": ({"w": floats(2, 3, 4)}, []),
    "slice": ({"embed_tokens.weight": floats(32064, 1), "lm_head.weight": floats(32064, 1)}, []),
    "pad": ({"embed_tokens.weight": floats(32000, 1), "lm_head.weight": floats(32000, 1)}, []),
    "keep-layers": ({f"layers.{number}.weight": floats(2) for number in range(4)}, ["layers.2.*"]),
    "lora": ({"fc.weight": floats(3, 2), "fc.bias": floats(3)}, []),
    "chunk": ({"qkv": dense(2, 6)}, []),
    "concat": ({f"{name}_proj.weight": floats(2, 2) for name in "qkv"}, []),
    "stack-layers": ({"Block_0": dense(2, 3), "Block_1": dense(2, 3)}, []),
    "unstack-layers": ({"blocks": {"kernel": floats(2, 3, 3)}}, []),
    "stack": (variables(), []),
    "average": (variables(), []),
    "merge": ({"params": {"Dense_0": dense(2, 2)}}, []),
    "pre-linen": (train_state(), []),
    "linen-variables": (train_state(), ["optimizer/state"]),
    "optim-to-optax": (train_state(), []),
    "dopamine-linen": ({"online_params": {"Dense_1": dense(2, 3)}, "state": floats(2)}, []),
    "energy-model": ({"params": {"energy_model": dense(2, 3)}}, []),
    "energy-grad-model": (variables(), []),
    "transplant": ({"weights": [(), *decoder(), [floats(4, 5), floats(5)]]}, ["weights/5"]),
    "alf-legacy": ({"algorithm": {"fc._linear.bias": floats(2), "sac._log_alpha": floats(1)}}, []),
}
BUILT_IN = {
    name: entry
    for name, entry in ckport.Registry().transforms.items()
    if str(entry.target).startswith("ckport_plugins.transforms.")
}


class TestBuiltInTransforms(TransformContract):
    @pytest.fixture(autouse=True, params=EXAMPLES)
    def _each(self, request, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        for name in ("member_b", "member_c", "other.pt", "fresh_init.msgpack"):
            ckport.save(variables(), name, format="flax")
        ckport.save({"weights": [decoder()]}, "policy.pkl", format="pickle")
        ckport.save({"fc.lora_A.weight": floats(1, 2), "fc.lora_B.weight": floats(3, 1)}, "adapter/adapter_model.bin")
        (tmp_path / "adapter/adapter_config.json").write_text('{"r": 1, "lora_alpha": 2}')
        self.tree, self.drops = EXAMPLES[request.param]
        self.transform = shlex.split(re.search("Example: -t (.*)", inspect.getdoc(BUILT_IN[request.param].load()))[1])[
            0
        ]

    def example(self):
        return self.tree


def test_every_transform_runs_the_kit_and_is_in_the_manual():
    assert EXAMPLES.keys() == {name for name, entry in BUILT_IN.items() if ".porting:" not in entry.target}
    manual = (ROOT / "docs/transforms.md").read_text(encoding="utf-8")
    assert [name for name in BUILT_IN if not re.search(f"`{name}[` ]", manual)] == []
