"""The manual's commands print what its pages show. A page that needs a format's own helpers is tested beside them."""

import inspect
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import ckport
from pages import follow, run
from support import CORPUS, ROOT, blocks

pytestmark = pytest.mark.usefixtures("here")


def lay_out(**cases):
    """Copy `examples/` here, and each corpus case under the name that a page gives it."""
    shutil.copytree(ROOT / "examples", "examples")
    for name, case in cases.items():
        shutil.copytree(CORPUS / case, name, ignore=shutil.ignore_patterns("expected*.json"))


#: The pages that need nothing but files, and the corpus cases that each one names.
PAGES = {
    "diff": {},
    "formats": {},
    "namings": {},
    "orbax": {"t5x_run": "namings/t5x-tensorstore"},
    "projects": {"alf_run": "alf/sac-three-steps"},
    "pytorch": {},
    "quantized": {"gptq": "quantized/gptq"},
    "safety": {},
}


@pytest.mark.parametrize("page", PAGES)
def test_a_page_shows_what_its_commands_print(page):
    lay_out(**PAGES[page])
    follow(f"docs/{page}.md")


def test_the_page_on_hugging_face():
    lay_out(old_model="torch/hf-sharded")
    ckport.save({"conv_in.weight": np.ones(4, "f4")}, "pipeline/unet/diffusion_pytorch_model.bin")
    Path("pipeline/model_index.json").write_text('{"unet": ["diffusers", "UNet2DModel"]}')
    follow("docs/huggingface.md")
    assert ckport.open("half")["unet", "conv_in.weight"].dtype == "float16"


def test_the_page_on_maps():
    lay_out()
    Path("conv.map").write_text(blocks("docs/maps.md", "text")[0])
    follow("docs/maps.md")


def test_the_page_on_porting():
    """Its Python needs real models, and tests/transforms/test_real_models.py runs that."""
    lay_out()
    (session,) = blocks("docs/porting.md", "console")
    command, _, shown = session.removeprefix("$ ").partition("\n")
    assert run(command) == (2, shown)


def test_the_page_on_ranks():
    ranks = {"actor": "ranks/fsdp2-dtensor/checkpoint", "deepspeed_run": "ranks/zero3/checkpoint"}
    lay_out(llama="namings/meta-llama2-two-shards/original", **ranks)
    follow("docs/ranks.md")
    assert ckport.open("model/model.safetensors")["up.weight",].shape == (11, 7)
    assert not ckport.diff("checkpoint", "deepspeed_run")


def test_the_page_on_runs():
    lay_out()
    follow("docs/runs.md")
    assert ckport.steps("new_run") == [9, 10]
    assert ckport.steps("run") == [1000]


def test_the_page_on_the_ir():
    lay_out()
    follow("docs/ir.md")


def test_the_plugin_tutorial():
    lay_out()
    for name, code in zip(["blob", "clip", "shelf", "test_mine"], blocks("docs/plugins.md", "python"), strict=True):
        Path(f"{name}.py").write_text(code, encoding="utf-8")
    follow("docs/plugins.md")
    assert sorted(os.listdir("run")) == ["checkpoint_10.blob", "checkpoint_9.blob"]
    assert os.path.isfile("ckport-my-format/src/ckport_my_format/format.py")


def test_the_page_on_tensorflow_and_keras():
    import keras
    import torch

    nn, layers = torch.nn, keras.layers
    theirs = nn.ModuleDict({"stem": nn.Conv2d(2, 3, 3), "norm": nn.BatchNorm2d(3, 1e-3), "head": nn.Linear(12, 5)})
    chance = torch.Generator().manual_seed(0)
    for tensor in theirs.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape, generator=chance))
    torch.save(theirs.eval().state_dict(), "model.pt")
    cases = {"archive": "keras/keras3-archive", "template": "keras/keras3-weights-h5", "train": "tensorflow/tf1-saver"}
    lay_out(shards="../formats/pieces/keras", **cases)
    follow("docs/tensorflow.md")
    assert ckport.steps("train") == [10, 11]

    stack = [layers.Conv2D(3, 3), layers.BatchNormalization(), layers.Flatten(), layers.Dense(5)]
    (ours := keras.Sequential([keras.Input((4, 4, 2)), *stack])).load_weights("ported.weights.h5")
    image = torch.linspace(-1, 1, 32).reshape(1, 4, 4, 2)
    with torch.no_grad():
        wanted = theirs.head(theirs.norm(theirs.stem(image.permute(0, 3, 1, 2))).permute(0, 2, 3, 1).flatten(1))
    np.testing.assert_allclose(ours(image.numpy()), wanted, rtol=1e-4)


def test_the_reference_gives_each_function_its_signature():
    shown = dict(re.findall(r"^(\w+)\((.*?)\) ->", blocks("docs/api.md", "text")[0], re.DOTALL | re.MULTILINE))
    assert list(shown) == ["convert", "open", "load", "save", "steps", "diff"]
    for name, text in shown.items():
        parameters = inspect.signature(getattr(ckport, name)).parameters.values()
        untyped = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
        assert str(untyped) == f"({' '.join(text.split())}, registry=None)"
