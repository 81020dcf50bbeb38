"""What docs/transforms.md shows, run."""

import numpy as np
import pytest
import safetensors.numpy

import ckport
from pages import follow
from support import blocks, floats
from trees import exact, result

PAGE = "docs/transforms.md"


@pytest.fixture(autouse=True)
def _in_an_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_commands_do_what_the_text_says():
    for step in range(5):
        params = {"body": np.full(2, step, "f4"), "head": floats(2)}
        ckport.save({"params": params, "opt_state": floats(3)}, "run", format=f"flax step={step}")
    ckport.save({"fc": {"kernel": floats(4, 3), "lora_a": floats(4, 2), "lora_b": floats(2, 3)}}, "tuned.msgpack")
    follow(PAGE)
    model, mean = ckport.load("model.safetensors"), ckport.load("mean.safetensors")
    assert {key: (value.dtype.name, value.tolist()) for key, value in model.items()} == {"body": ("bfloat16", [4, 4])}
    assert exact(mean) == exact({"body": np.full(2, 3, "f4"), "head": floats(2)})


def test_the_file_of_rules_applies(tmp_path):
    (tmp_path / "rules.txt").write_text(*blocks(PAGE, "text"))
    assert result({"module.layer1.fc.weight": 1}, "rename rules=rules.txt") == {"blocks": {"1": {"fc": {"kernel": 1}}}}


def test_a_users_functions_run_lazily_in_a_chain():
    kernel, a, b = floats(4, 3), floats(4, 2), floats(2, 3)
    ckport.save({"fc": {"kernel": kernel, "lora_a": a, "lora_b": b}}, "tuned.msgpack")
    scope = {}
    exec(*blocks(PAGE, "python"), scope)
    folded = kernel + a @ b
    folded[abs(folded) < 0.5] = 0
    assert exact(safetensors.numpy.load_file("folded.safetensors")) == exact({"fc.kernel": folded.astype("f2")})

    unreadable = ckport.Tensor("float32", [1, 1], ckport.Data.stream(4, lambda: pytest.fail("a tensor was read")))
    lazy = ckport.Checkpoint.from_tree({"fc": dict.fromkeys(["kernel", "lora_a", "lora_b"], unreadable)})
    assert list(scope["prune"](scope["fold_lora"](lazy))) == [("fc", "kernel")]
