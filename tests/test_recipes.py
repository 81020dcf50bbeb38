"""The README and the recipes print what they show, and the libraries that they name accept the results."""

import copy
import hashlib
import json
import os
import shutil

import jax
import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers
import yaml
from peft.helpers import rescale_adapter_scale

import ckport
import pages
from hub_models import assert_loads_as
from support import CORPUS, ROOT, bits

pytestmark = pytest.mark.usefixtures("here")

EXAMPLES = ROOT / "examples"
SAMPLES = [{"input_ids": torch.arange(8) + start, "labels": torch.arange(8) + start} for start in range(2)]


def follow(recipe, **inputs):
    """Follow a recipe, beside a copy of each directory that it names. A relative one is in the corpus."""
    for name, source in inputs.items():
        shutil.copytree(CORPUS / source, name)
    return pages.follow(f"docs/recipes/{recipe}.md")


def llama(directory=EXAMPLES / "llama", **options):
    return transformers.LlamaForCausalLM.from_pretrained(directory, **options)


def merged_by_peft():
    return peft.PeftModel.from_pretrained(llama(), EXAMPLES / "adapter").merge_and_unload()


def same(found, expected):
    return jax.tree.map(bits, found) == jax.tree.map(bits, expected)


def assert_has(path, expected, *transforms):
    """The tensors at `path` are those that the original project's own function gave."""
    tensors = ckport.open(path, transforms=transforms).tensors
    wanted = json.loads((CORPUS / expected).read_text())["tensors"]
    found = {"/".join(map(str, key)): hashlib.sha256(tensor.data.read()).hexdigest() for key, tensor in tensors.items()}
    assert found == {"/".join(map(str, each["path"])): each["sha256"] for each in wanted}


def test_the_readme():
    """Its commands that install are run by `test_packaging.py`."""
    for directory in "examples", "tests/corpus/ranks/fsdp2-dtensor":
        shutil.copytree(ROOT / directory, directory)
    pages.follow("README.md", start="## Use")
    weights = {name: each.bfloat16() for name, each in torch.load("examples/lightning.ckpt")["state_dict"].items()}
    for file in "out/model.safetensors", "out/migrated/lightning.safetensors":
        torch.testing.assert_close(safetensors.torch.load_file(file), weights, rtol=0, atol=0)
    assert_has("out/joined.safetensors", "ranks/fsdp2-dtensor/expected.json")
    torch.testing.assert_close(llama("out/merged").state_dict(), merged_by_peft().state_dict())
    assert_loads_as("out/back", llama())
    assert ckport.steps("out/run") == [100]


def test_a_hugging_face_model():
    follow("huggingface", llama=EXAMPLES / "llama", gptq="quantized/gptq/model")
    assert_loads_as("half", llama(dtype=torch.bfloat16))
    assert_loads_as("pickled", model := llama())
    old, new = model.lm_head.weight, llama("grown").lm_head.weight
    torch.testing.assert_close(new, torch.cat([old, old.mean(0).expand(32, -1)]))
    del model.model.layers[1:3]
    assert_loads_as("draft", model)
    assert not any(llama("plain", output_loading_info=True)[1].values())


def train_with_lightning(model):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model.train()

        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    every_epoch = lightning.pytorch.callbacks.ModelCheckpoint("checkpoints", save_top_k=-1)
    trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", logger=False, callbacks=[every_epoch])
    trainer.fit(Module(), torch.utils.data.DataLoader(SAMPLES))


@pytest.mark.filterwarnings("ignore")
def test_a_trainer_or_lightning_run():
    settings = transformers.TrainingArguments("out", max_steps=6, save_steps=2, learning_rate=0.01, use_cpu=True)
    transformers.Trainer(llama(), settings, train_dataset=SAMPLES).train()
    train_with_lightning(trained := llama())
    follow("trainer", llama=EXAMPLES / "llama")
    assert_loads_as("final", llama("out/checkpoint-4"))
    heads = torch.stack([llama(f"out/checkpoint-{step}").lm_head.weight for step in (2, 4, 6)])
    torch.testing.assert_close(llama("averaged").lm_head.weight, heads.mean(0).bfloat16())
    assert_loads_as("export", trained)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_fsdp_and_deepspeed():
    runs = {"deepspeed": "ranks/zero3", "fsdp": "ranks/fsdp2-dtensor", "dcp": "torch/dcp-two-ranks"}
    shutil.copytree(CORPUS / runs["fsdp"] / "checkpoint", "half_copied", ignore=shutil.ignore_patterns("*rank_1.pt"))
    follow("fsdp-deepspeed", **{name: f"{case}/checkpoint" for name, case in runs.items()})
    assert_has("zero.safetensors", "ranks/zero3/expected.json")
    assert safetensors.torch.load_file("model/model.safetensors")["embed.weight"].dtype == torch.bfloat16
    assert not os.path.exists("short.safetensors")
    weights = safetensors.torch.load_file("weights.safetensors")
    for directory in "dcp", "resharded":
        state = {"model": {name: torch.zeros_like(each) for name, each in weights.items()}}
        dcp.load(state, checkpoint_id=directory)
        torch.testing.assert_close(state["model"], weights, rtol=0, atol=0)


def test_peft_and_diffusers():
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    unet = diffusers.UNet2DModel(**blocks, layers_per_block=1, norm_num_groups=4)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained("pipeline", safe_serialization=False)
    styled = peft.get_peft_model(copy.deepcopy(unet), peft.LoraConfig(target_modules=["to_q"], init_lora_weights=False))
    layers = peft.get_peft_model_state_dict(styled.base_model.model)
    diffusers.StableDiffusionPipeline.save_lora_weights("style", layers)
    follow("peft-diffusers", llama=EXAMPLES / "llama", adapter=EXAMPLES / "adapter")
    torch.testing.assert_close(llama("merged").state_dict(), merged := merged_by_peft().state_dict())
    halfway = {name: ((each + merged[name]) / 2).bfloat16() for name, each in llama().state_dict().items()}
    torch.testing.assert_close(llama("gentle").state_dict(), halfway)
    torch.testing.assert_close(type(unet).from_pretrained("unet").state_dict(), unet.state_dict(), rtol=0, atol=0)
    with rescale_adapter_scale(styled, 0.8):
        styled.merge_adapter()
    torch.testing.assert_close(type(unet).from_pretrained("styled/unet").state_dict(), styled.unload().state_dict())
    half = diffusers.DiffusionPipeline.from_pretrained("half").unet.half()
    torch.testing.assert_close(half.state_dict(), unet.half().state_dict(), rtol=0, atol=0)


def test_a_training_loop():
    follow("training-loop")
    assert ckport.steps("run") == ckport.steps("jax_run") == [30, 40]
    torch.nn.Linear(4, 1).load_state_dict(safetensors.torch.load_file("model.safetensors"))


def test_llama_to_jax_and_back(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    follow("llama-jax", llama=EXAMPLES / "llama")
    assert_loads_as("again", llama())


def test_rescuing_tf1_and_old_flax_weights():
    follow("tf1-flax", tf1="tensorflow/tf1-saver", bert="namings/tf1-bert-adam", old_run=EXAMPLES / "old_run")
    assert sorted(np.load("weights.npz")) == ["conv/bias", "conv/kernel", "logits/bias", "logits/kernel"]
    assert_has("bert_hf", "namings/tf1-bert-adam/expected-to-hf.json")
    assert not any(transformers.BertForPreTraining.from_pretrained("bert_hf", output_loading_info=True)[1].values())
    assert_has("variables.msgpack", "prelinen/trainstate-batchnorm/expected-linen-variables.json")
    assert same(ckport.load("state.orbax")["params"], ckport.load("variables.msgpack")["params"])


def test_trax():
    case = "trax/v1.2-transplant-two-towers"
    others = {"run": "trax/v1.1-tuple-kept-copies/run", "trajectories": "trax/trajectories-nested/trajectories"}
    follow("trax", world=f"{case}/world", policy=f"{case}/policy", **others)
    assert_has("warm_policy/model-000000.pkl", f"{case}/expected-transplant.json", "subtree 0/0")
    assert not ckport.diff("run_1.2/model_12.pkl", "weights.npz", transforms=["subtree weights"])
    assert sum(map(len, ckport.load("train").values())) == 4


def test_alf():
    follow("alf", old_run=ROOT / "tests/projects/runs/alf-june-2020", run="alf/sac-three-steps")
    layers = [
        "_actor_network._encoding_net._nets.0",
        "_actor_network._projection_net._projection_layer._module",
        "_value_network._encoding_net._nets.0",
        "_value_network._encoding_net._nets.1",
    ]
    names = ckport.open("new_run/train/algorithm/ckpt-5", format="torch").children(("algorithm",))
    assert names == [f"{layer}.{parameter}" for layer in layers for parameter in ("_weight", "_bias")]
    assert all("network" in name or "alpha" in name for name in ckport.load("networks.safetensors"))


def test_dopamine():
    follow("dopamine", old="dopamine/dqn-prelinen")
    networks = "select online_params target_params"
    assert_has("new/checkpoints/ckpt.10", "dopamine/dqn-prelinen/expected-unbundle.json", networks)
    assert "params" in ckport.load("network.msgpack") and "add_count" in np.load("replay.npz")


def test_jax_aht_gives_what_its_loaders_do():
    names = follow("jax-aht", fcp="orbax/aht-fcp", open_ended="orbax/aht-open-ended")
    fcp, (partner, ego) = ckport.load("fcp/saved_train_run"), ckport.load("open_ended/saved_train_run")
    population = jax.tree.map(lambda array: array.reshape(2, 12, *array.shape[3:]), fcp["checkpoints"])
    assert same(ckport.load("final.safetensors"), fcp["final_params"])
    assert same(ckport.load("partners.orbax"), partner["checkpoints"])
    assert same(ckport.load("ego.orbax"), ego["final_params"])
    assert same(ckport.load("buffer.orbax"), partner["final_buffer"]["params"])
    assert same(ckport.load("population.orbax"), population)
    assert same(names["population"], population)
    assert same(ckport.load("seed0.npz"), jax.tree.map(lambda array: array[0], population))


def test_apax_gives_models_that_fit_their_configuration(tmp_path):
    members = {f"member_{each}": f"apax/v0.7-three-members/member_{each}" for each in "abc"}
    follow("apax", model="apax/v0.14-trained/model", **members)
    params = ckport.load("model")["model"]["params"]
    assert same(ckport.load("energy.msgpack"), {"params": params["params"]["energy_model"]})
    assert same(ckport.load("gradient.msgpack"), params)
    assert same(ckport.load("restored")["model"]["params"], params)
    for name, ensemble in {"ensemble": {"kind": "full", "n_members": 3}, "second": None, "restored": None}.items():
        config = yaml.safe_load((tmp_path / name / "config.yaml").read_text())
        assert (config["data"]["experiment"], config["model"]["ensemble"]) == (name, ensemble)
