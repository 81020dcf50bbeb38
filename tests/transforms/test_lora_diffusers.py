"""`lora` on the files that diffusers saves, judged by its own load_lora_weights and fuse_lora."""

import copy

import peft
import pytest
import safetensors.torch
import torch

import ckport
from ckport import Error

diffusers = pytest.importorskip("diffusers")
pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.filterwarnings("ignore")]

FILE = "lora/pytorch_lora_weights.safetensors"


@pytest.fixture
def unet():
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    sizes = {"layers_per_block": 1, "norm_num_groups": 4, "cross_attention_dim": 6, "attention_head_dim": 2}
    model = diffusers.UNet2DConditionModel(**blocks, **sizes)
    model.save_pretrained("unet")
    return model


def train(unet, **settings):
    tuned = copy.deepcopy(unet)
    targets = ["to_q", "to_k", "to_out.0", "conv1"]
    tuned.add_adapter(peft.LoraConfig(r=2, lora_alpha=5, target_modules=targets, init_lora_weights=False, **settings))
    return tuned


def save(tuned, *, has_settings=False, rename=dict):
    layers = rename(peft.get_peft_model_state_dict(tuned))
    settings = tuned.peft_config["default"].to_dict() if has_settings else None
    diffusers.StableDiffusionPipeline.save_lora_weights("lora", layers, unet_lora_adapter_metadata=settings)


def assert_fuses_as_diffusers_does(unet, prefix="unet"):
    report = ckport.convert("unet", "merged/", transforms=["lora lora"], strict=True)
    fused = copy.deepcopy(unet)
    fused.load_lora_adapter("lora", prefix=prefix, weight_name="pytorch_lora_weights.safetensors")
    fused.fuse_lora()
    fused.unload_lora()
    assert ckport.diff("unet", "merged")
    torch.testing.assert_close(type(unet).from_pretrained("merged").state_dict(), fused.state_dict())
    return report


@pytest.mark.parametrize("has_settings", [True, False])
@pytest.mark.parametrize("settings", [{}, {"rank_pattern": {"to_k": 3}}, {"use_dora": True}])
def test_a_pipelines_lora(unet, settings, has_settings):
    save(train(unet, **settings), has_settings=has_settings)
    report = assert_fuses_as_diffusers_does(unet)
    assert ("alpha" in str(report.notes)) != has_settings


def test_a_models_own_lora(unet):
    train(unet, use_rslora=True).save_lora_adapter("lora")
    assert_fuses_as_diffusers_does(unet, prefix=None)


def test_factors_that_are_called_down_and_up(unet):
    save(tuned := train(unet))
    wanted = ckport.load("unet", transforms=["lora lora"])
    save(tuned, rename=diffusers.utils.convert_state_dict_to_diffusers)
    assert any(".lora.down." in name for name in safetensors.torch.load_file(FILE))
    assert not ckport.diff("unet", wanted, transforms=[f"lora {FILE}"])


def test_each_component_gets_its_own_and_none_is_passed_over():
    ones = {"unet": torch.ones(1, 2), "text_encoder": torch.ones(3, 2)}
    lora = {f"{name}.fc.lora_A.weight": a for name, a in ones.items()}
    ckport.save(lora | {f"{name}.fc.lora_B.weight": a.T for name, a in ones.items()}, FILE)
    pipeline = {name: {"fc.weight": torch.zeros(2, 2)} for name in ones}
    merged = ckport.load(pipeline, transforms=["lora lora"])
    assert [merged[name]["fc.weight"].tolist() for name in ones] == [[[1, 1], [1, 1]], [[3, 3], [3, 3]]]
    with pytest.raises(Error, match="text_encoder"):
        ckport.load({"unet": pipeline["unet"]}, transforms=["lora lora"])


def test_an_alpha_beside_the_factors_is_never_ignored(unet):
    save(train(unet))
    tensors = safetensors.torch.load_file(FILE)
    safetensors.torch.save_file(tensors | {next(iter(tensors)).replace("lora_A.weight", "alpha"): torch.ones(())}, FILE)
    with pytest.raises(Error, match=r"alpha.*unused"):
        ckport.load("unet", transforms=["lora lora"])
