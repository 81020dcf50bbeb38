"""A Hugging Face directory's config follows a cast, and whatever keeps the result from loading is a loss."""

import json
import math
from pathlib import Path

import pytest
import torch
import transformers

import ckport
from ckport import Checkpoint, Data, Tensor
from hub_models import assert_loads_as, put, tiny_llama
from support import snapshot


@pytest.fixture
def llama(tmp_path, monkeypatch):
    """Saved in `hf`."""
    monkeypatch.chdir(tmp_path)
    model = tiny_llama()
    model.save_pretrained("hf")
    return model


def losses(src, dst, *transforms, to="safetensors"):
    report = ckport.convert(src, dst, dst_format=to, transforms=transforms, overwrite=True, dry_run=True)
    return " ".join(report.losses)


def edit(file, **changes):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | changes))


@pytest.mark.parametrize("src", ["hf", "hf/model.safetensors"])
@pytest.mark.parametrize("dst", ["new/", "hf/", "hf/model.safetensors"])
def test_a_cast_model_loads_in_its_new_dtype(llama, src, dst):
    ckport.convert(src, dst, dst_format="safetensors", transforms=["cast bf16"], overwrite=True, strict=True)
    assert_loads_as(dst.partition("/")[0], llama.bfloat16())


def test_converting_again_renews_the_dtype_and_no_cast_changes_no_byte(llama):
    for transforms in (["cast fp16"], ["cast bf16"], ["cast bf16 lm_head.weight"], []):
        ckport.convert("hf", "new/", dst_format="safetensors", transforms=transforms, overwrite=True, strict=True)
    assert Path("new/config.json").read_bytes() == Path("hf/config.json").read_bytes()


def test_nested_configs_follow_but_not_the_settings_of_a_quantizer(llama):
    nested = {"torch_dtype": "float32", "audio": {"dtype": "float16"}, "vision": {"dtype": None}}
    edit("hf/config.json", thinker=nested, quantization={"dtype": "float32"})
    ckport.convert("hf", "new/", dst_format="torch", transforms=["cast bf16"])
    config = json.loads(Path("new/config.json").read_text())
    assert config["thinker"] == {"torch_dtype": "bfloat16", "audio": {"dtype": "bfloat16"}, "vision": {"dtype": None}}
    assert config["quantization"] == {"dtype": "float32"}


def test_a_config_that_other_weights_share_stays(llama):
    before = snapshot("hf")
    for src, dst in (("hf", "hf/model.fp16.safetensors"), ("hf/model.fp16.safetensors", "hf/")):
        ckport.convert(src, dst, dst_format="safetensors", transforms=["cast fp16"], overwrite=True, strict=True)
    assert snapshot("hf").items() > before.items()


def grow_vocabulary(ckpt):
    return ckpt.map_tensors(lambda tensor: Tensor.concat([tensor] * 2, 0) if tensor.shape == (50, 24) else tensor)


def narrow_mlp(ckpt):
    return ckpt.map_tensors(lambda tensor: tensor.slice(0, 0, 30) if tensor.shape == (40, 24) else tensor)


@pytest.mark.parametrize(
    ("transform", "said"),
    [
        ("drop model.layers.3.*", "num_hidden_layers is 4, but the tensors have 3 layers"),
        (grow_vocabulary, "vocab_size is 50, but the embedding has 100 rows"),
        (narrow_mlp, "intermediate_size is 40"),
        ("cast float8_e4m3fn", "no quantization_config"),
    ],
)
def test_a_transform_that_outdates_the_config_is_a_loss(llama, transform, said):
    assert said in losses("hf", "new/", transform)


@pytest.mark.parametrize("dst", ["other/", "other/model.safetensors"])
@pytest.mark.parametrize("src", ["hf", "bare.npz"])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("num_hidden_layers", 6),
        ("vocab_size", 51),
        ("hidden_size", 40),
        ("dtype", "float16"),
        ("quantization_config", {"quant_method": "gptq"}),
    ],
)
def test_the_destinations_config_must_fit(llama, src, dst, key, value):
    ckport.convert("hf", "bare.npz")
    Path("other").mkdir()
    Path("other/config.json").write_bytes(Path("hf/config.json").read_bytes())
    assert not losses(src, dst)
    edit("other/config.json", **{key: value})
    assert key in losses(src, dst)


def test_the_same_shapes_under_another_architecture_are_a_loss(llama):
    tiny_llama(num_attention_heads=2).save_pretrained("other")
    assert "but the source's is" in losses("hf", "other/")


def test_a_config_made_for_the_transformed_model_is_not(llama):
    tiny_llama(num_hidden_layers=3).save_pretrained("other")
    assert not losses("hf", "other/", "drop model.layers.3.*")


def test_the_sources_config_must_fit_but_may_have_another_dtype(llama):
    edit("hf/config.json", dtype="bfloat16")
    assert not losses("hf", "new/")
    edit("hf/config.json", num_hidden_layers=2)
    assert "num_hidden_layers is 2" in losses("hf", "new/")


def test_a_quantized_model_fits_until_it_is_cast(llama):
    ckport.convert("hf", "hf/", dst_format="safetensors", transforms=["cast float8_e4m3fn *proj*"], overwrite=True)
    edit("hf/config.json", quantization_config={"quant_method": "fp8"})
    assert not losses("hf", "new/")
    assert "no tensor is quantized" in losses("hf", "new/", "cast bf16")


def test_one_stack_of_an_encoder_decoder_is_held_to_its_count(llama):
    config = transformers.T5Config(vocab_size=20, d_model=8, d_kv=4, d_ff=12, num_layers=2, num_heads=2)
    transformers.T5ForConditionalGeneration(config).save_pretrained("t5")
    assert "layers is 2" in losses("t5", "new/", "drop decoder.block.1.*")


@pytest.mark.parametrize(
    ("there", "to", "is_loss"),
    [
        (["model.safetensors"], "torch", True),
        (["pytorch_model.bin"], "safetensors", False),
        (["model.fp16.safetensors"], "torch", False),
        (["diffusion_pytorch_model.bin"], "safetensors", True),
        (["adapter_model.safetensors", "adapter_config.json"], "safetensors", True),
        (["adapter_model.safetensors", "adapter_config.json", "config.json"], "safetensors", False),
    ],
)
def test_weights_that_would_be_loaded_instead_are_a_loss(tmp_path, there, to, is_loss):
    put(tmp_path, "in.pt", *(f"hf/{name}" for name in there))
    assert (f"{there[0]}, which stays" in losses(tmp_path / "in.pt", tmp_path / "hf", to=to)) == is_loss


ARCHITECTURES = """
    AlbertModel BartForConditionalGeneration BertForMaskedLM BlenderbotForCausalLM BloomForCausalLM CLIPModel
    ConvNextModel DebertaV2Model DistilBertModel ElectraModel FalconForCausalLM Gemma3ForConditionalGeneration
    GPT2LMHeadModel GPTNeoXForCausalLM LlavaForConditionalGeneration MambaForCausalLM MarianMTModel MixtralForCausalLM
    MllamaForConditionalGeneration ModernBertModel OPTForCausalLM Phi3ForCausalLM Qwen2VLForConditionalGeneration
    Qwen3MoeForCausalLM SiglipModel SwinModel T5EncoderModel T5ForConditionalGeneration ViTModel Wav2Vec2Model
    WhisperForConditionalGeneration XLNetModel
""".split()  # noqa: SIM905


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_ordinary_model_raises_no_alarm(tmp_path, name):
    """At full size, since a dry run reads no tensor."""
    architecture = getattr(transformers, name)
    with torch.device("meta"):
        model = architecture(architecture.config_class())
    shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
    unread = {
        (key,): Tensor("float32", shape, Data.stream(4 * math.prod(shape), list)) for key, shape in shapes.items()
    }
    model.config.save_pretrained(tmp_path / "hf")
    put(tmp_path, "in.pt")
    assert not losses(tmp_path / "in.pt", tmp_path / "hf", lambda _: Checkpoint(unread))
