"""`lora`, judged by PEFT's own merge_and_unload."""

import copy
import json
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers

import ckport
from ckport import Error
from ckport_plugins.transforms.lora import arithmetic
from hub_models import tiny_llama
from pages import follow
from support import floats

pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.fixture(autouse=True)
def _small_bands(request, monkeypatch):
    """So that these small weights have several bands and blocks."""
    if "memory" not in request.node.name:
        monkeypatch.setattr(arithmetic, "_BAND", 300)
        monkeypatch.setattr(arithmetic, "_BLOCK", 100)


def llama(**changes):
    return tiny_llama(num_hidden_layers=2, **changes)


def gpt2():
    config = transformers.GPT2Config(vocab_size=50, n_embd=24, n_layer=2, n_head=2, n_positions=8)
    return transformers.GPT2LMHeadModel(config)


def train(model, config=None, **settings):
    """Saves an adapter with random values, and gives what PEFT merges it into."""
    torch.manual_seed(1)
    wrapped = peft.get_peft_model(copy.deepcopy(model), config or peft.LoraConfig(r=3, lora_alpha=5, **settings))
    with torch.no_grad():
        for parameter in wrapped.parameters():
            if parameter.requires_grad:
                parameter += torch.randn_like(parameter) * 0.1
    wrapped.save_pretrained("adapter")
    return peft.PeftModel.from_pretrained(copy.deepcopy(model), "adapter").merge_and_unload()


def assert_merges(model, wanted, spec="lora adapter"):
    model.save_pretrained("base")
    ckport.convert("base", "merged/", transforms=[spec], dst_format="safetensors", strict=True)
    found, facts = type(wanted).from_pretrained("merged", output_loading_info=True)
    assert not any(facts.values())
    torch.testing.assert_close(found.state_dict(), wanted.state_dict(), rtol=0, atol=2e-6)
    assert found.config.tie_word_embeddings == wanted.config.tie_word_embeddings


def change_config(**changes):
    file = Path("adapter/adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True},
        {"use_dora": True, "target_modules": ["q_proj", "down_proj", "embed_tokens"]},
        {
            "rank_pattern": {"v_proj": 2, "^model.layers.1.*q_proj": 6},
            "alpha_pattern": {"layers.0.self_attn.v_proj": 9},
        },
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["lm_head", "input_layernorm"]},
        {"bias": "all"},
        {"lora_bias": True},
        {"trainable_token_indices": [7, 0, 49]},
    ],
    ids=str,
)
def test_each_setting(settings):
    model = llama(attention_bias=True)
    assert_merges(model, train(model, **settings))


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["embed_tokens"], "target_modules": ["lm_head"]},
        {"trainable_token_indices": [3]},
    ],
    ids=str,
)
def test_tied_weights(settings):
    model = llama(tie_word_embeddings=True)
    wanted = train(model, **settings)
    assert_merges(model, wanted)
    # A state dict has both names.
    merged = ckport.load(model.state_dict(), transforms=["lora adapter"], into="torch")
    torch.testing.assert_close(merged, dict(wanted.state_dict()), rtol=0, atol=2e-6)


@pytest.mark.parametrize(
    "settings",
    [{"use_dora": True, "target_modules": ["c_attn", "c_proj"]}, {"target_modules": ["attn.c_proj", "lm_head"]}],
)
def test_weights_that_are_stored_transposed(settings):
    model = gpt2()
    assert_merges(model, train(model, fan_in_fan_out=True, **settings))


@pytest.mark.parametrize("use_dora", [False, True])
def test_convolutions(use_dora):
    layers = torch.nn.Conv1d(3, 4, 3), torch.nn.Conv2d(4, 5, (3, 2)), torch.nn.Conv2d(5, 5, 1), torch.nn.Conv3d(2, 4, 2)
    model = torch.nn.Sequential(*layers)
    wanted = train(model, target_modules=list("0123"), use_dora=use_dora)
    merged = ckport.load(model.state_dict(), transforms=["lora adapter"], like=model.state_dict())
    torch.testing.assert_close(merged, wanted.state_dict(), rtol=0, atol=2e-6)


def test_multihead_attention():
    model = torch.nn.ModuleDict({"attn": torch.nn.MultiheadAttention(8, 2)})
    wanted = train(model, target_modules=["attn"])
    merged = ckport.load(model.state_dict(), transforms=["lora adapter"], into="torch")
    torch.testing.assert_close(merged, dict(wanted.state_dict()), rtol=0, atol=2e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_the_sum_is_rounded_once(dtype):
    model = llama().to(dtype)
    wanted = train(model, peft.LoraConfig(r=1, lora_alpha=3, modules_to_save=["lm_head"]))  # no order of summation
    merged = ckport.load(model.state_dict(), transforms=["lora adapter"], into="torch")
    torch.testing.assert_close(merged, dict(wanted.state_dict()), rtol=0, atol=0)


def test_a_vocabulary_that_grew_in_training():
    model = llama()
    model.save_pretrained("original")
    grown = transformers.LlamaForCausalLM.from_pretrained("original")
    grown.resize_token_embeddings(64, mean_resizing=False)
    assert_merges(model, train(grown))


def test_a_new_head_on_a_base_without_the_prefix():
    classifier = transformers.LlamaForSequenceClassification(llama(pad_token_id=0).config)
    wanted = train(classifier, task_type="SEQ_CLS")
    assert_merges(classifier.model, wanted)


def test_a_base_with_more_around_it():
    model = llama()
    wanted = train(model.model).state_dict()
    trainer = {"epoch": 3, "state_dict": {f"net.{name}": value for name, value in model.state_dict().items()}}
    merged = ckport.load(trainer, transforms=["lora adapter"], into="torch")["state_dict"]
    torch.testing.assert_close({name: merged[f"net.model.{name}"] for name in wanted}, dict(wanted))
    twice = {"ema": model.state_dict(), "raw": llama().state_dict()}
    with pytest.raises(Error, match=r"several places: 'ema\.model\.', 'raw\.model\.'"):
        ckport.load(twice, transforms=["lora adapter"])
    merged = ckport.load(twice, transforms=["lora adapter at=ema"], into="torch")
    torch.testing.assert_close({name: merged["ema"][f"model.{name}"] for name in wanted}, dict(wanted))
    torch.testing.assert_close(merged["raw"], dict(twice["raw"]), rtol=0, atol=0)


def test_a_model_whose_names_differ_on_disk():
    vision = transformers.CLIPVisionConfig(
        hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2, image_size=8, patch_size=4
    )
    config = transformers.LlavaConfig(vision_config=vision, text_config=llama().config, image_token_index=1)
    model = transformers.LlavaForConditionalGeneration(config)
    assert_merges(model, train(model, target_modules=["q_proj", "lm_head", "linear_1"]))


def test_scale_multiplies_alpha_and_an_optimizer_beside_the_adapter_is_no_loss():
    model = llama()
    train(model)
    change_config(lora_alpha=2.5)
    wanted = peft.PeftModel.from_pretrained(copy.deepcopy(model), "adapter").merge_and_unload()
    change_config(lora_alpha=5)
    torch.save({"m": torch.ones(2)}, "adapter/optimizer.pt")
    assert_merges(model, wanted, "lora adapter scale=0.5")


@pytest.mark.parametrize("spec", ["lora run", "lora run step=5"])
def test_nor_is_the_optimizer_in_a_trainers_step(spec):
    model = llama()
    wanted = train(model)
    torch.save({"m": torch.ones(2)}, "adapter/optimizer.pt")
    Path("run").mkdir()
    Path("adapter").rename("run/checkpoint-5")
    assert_merges(model, wanted, spec)


def test_the_result_can_be_sent_to_another_process_and_rearranged():
    model = llama()
    wanted = train(model, use_dora=True).model.layers[0].self_attn.q_proj.weight.detach().numpy()
    model.save_pretrained("base")
    with ckport.open("base", transforms=["lora adapter"]) as ckpt:
        tensor = pickle.loads(pickle.dumps(ckpt["model.layers.0.self_attn.q_proj.weight"]))
        np.testing.assert_allclose(tensor.transpose((1, 0))[3:, ::2], wanted.T[3:, ::2], atol=2e-6)


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"peft_type": "IA3"}, "peft_type is IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, "trained on a base that PEFT had changed"),
        ({"target_parameters": ["experts.w"]}, "with target_parameters"),
        ({"use_dora": True}, "has no lora_magnitude_vector"),
        ({"r": 4}, "has the rank 3, and its adapter_config.json says 4"),
        ({"lora_alpha": "x"}, "not a number"),
        ({"alpha_pattern": {"(": 1}}, "not a table of regular expressions"),
    ],
)
def test_what_cannot_be_folded_in_is_refused(changes, fault):
    train(model := llama())
    change_config(**changes)
    with pytest.raises(Error, match=fault):
        ckport.load(model.state_dict(), transforms=["lora adapter"])


def test_another_base_is_refused():
    train(model := llama())
    state, name = model.state_dict(), "model.layers.1.self_attn.v_proj.weight"
    packed = {key.replace("v_proj.weight", "v_proj.qweight"): value for key, value in state.items()}
    for base, fault in [
        (tiny_llama(num_hidden_layers=1).state_dict(), r"no 'model\.layers\.1.* would be left unused"),
        (llama(hidden_size=16).state_dict(), r"float32\[16, 16\] does not fit"),
        (state | {name: state[name].to(torch.float8_e4m3fn)}, "is quantized. Apply the transform dequantize"),
        (packed, "is quantized"),
    ]:
        with pytest.raises(Error, match=fault):
            ckport.load(base, transforms=["lora adapter"])


def test_a_stray_tensor_or_a_missing_config_is_refused():
    train(model := llama())
    file = "adapter/adapter_model.safetensors"
    safetensors.torch.save_file(safetensors.torch.load_file(file) | {"base_model.model.extra": torch.ones(1)}, file)
    with pytest.raises(Error, match="no 'extra', so a tensor of adapter"):
        ckport.load(model.state_dict(), transforms=[f"lora {file}"])
    Path("adapter/adapter_config.json").unlink()
    with pytest.raises(Error, match=r"no adapter_config\.json"):
        ckport.load(model.state_dict(), transforms=["lora adapter"])


def test_merge_points_here(cli):
    train(model := llama())
    model.save_pretrained("base")
    status, _, err = cli("convert", "base", "out.safetensors", "-t", "merge adapter")
    assert status == 2 and "-t 'lora adapter'" in err


def test_a_large_weight_takes_little_memory():
    weight, a, b = floats(8192, 4096), floats(2, 4096), floats(8192, 2)
    ckport.save({"fc.weight": weight}, "base.safetensors")
    adapter = {"fc.lora_A.weight": a, "fc.lora_B.weight": b, "fc.lora_magnitude_vector": np.ones(8192, "f4")}
    ckport.save(adapter, "adapter/adapter_model.safetensors")
    Path("adapter/adapter_config.json").write_text('{"r": 2, "lora_alpha": 2, "use_dora": true}')
    tracemalloc.start()
    try:
        ckport.convert("base.safetensors", "out.safetensors", transforms=["lora adapter"])
        assert tracemalloc.get_traced_memory()[1] < weight.nbytes / 2
    finally:
        tracemalloc.stop()
    rows = (weight[::1000] + b[::1000] @ a).astype("f8")
    with ckport.open("out.safetensors") as ckpt:
        np.testing.assert_allclose(ckpt["fc.weight"][::1000], rows / np.linalg.norm(rows, axis=1)[:, None], atol=1e-7)


def test_the_page_on_editing():
    train(model := tiny_llama())
    model.save_pretrained("base")
    follow("docs/editing.md")
    assert not ckport.diff("cut", "base")
    assert not ckport.diff("base", "steered", transforms=["lora adapter scale=0.5"], atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "options", "fault"),
    [
        ({}, "scale=nan", "scale="),
        ({"lora_alpha": 1e308}, "", "lora_alpha"),
        ({"modules_to_save": 5}, "", "not a list"),
    ],
)
def test_settings_that_make_no_sense_are_refused(changes, options, fault):
    train(model := llama(), target_modules=["q_proj"])
    change_config(**changes)
    with pytest.raises(Error, match=fault):
        ckport.load(model.state_dict(), transforms=[f"lora adapter {options}"])
