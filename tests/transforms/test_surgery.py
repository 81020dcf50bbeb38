"""Resizing, choosing layers and weighted averages. `from_pretrained` judges that the config has followed."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers

import ckport
from ckport import Error
from hub_models import assert_loads_as, tiny_llama
from support import filled, floats

pytestmark = pytest.mark.usefixtures("here")


def after(tree, *specs):
    return ckport.load(tree, transforms=specs)


def operate(model, *specs, **options):
    model.save_pretrained("hf")
    return ckport.convert("hf", "out/", transforms=specs, **{"strict": True} | options)


def config(directory="out"):
    return json.loads(Path(directory, "config.json").read_text())


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_slice_and_pad_are_numpys(axis):
    array, widths = floats(4, 5, 6), [(0, 0)] * 3
    for span, index in [("1:3", np.s_[1:3]), (":-1", np.s_[:-1]), ("-2:", np.s_[-2:])]:
        wanted = np.moveaxis(np.moveaxis(array, axis, 0)[index], 0, axis)
        assert np.array_equal(after({"w": array}, f"slice {span} axis={axis}")["w"], wanted)
    widths[axis] = (0, 9 - array.shape[axis])
    for value, options in [("0", {}), ("-1.5", {"constant_values": -1.5}), ("mean", {"mode": "mean"})]:
        padded = after({"w": array}, f"pad 9 axis={axis} value={value}")["w"]
        np.testing.assert_allclose(padded, np.pad(array, widths, **options), atol=1e-6)


def test_the_mean_of_many_narrow_rows_is_summed_widely():
    rows = np.full((5000, 2), 3, ml_dtypes.bfloat16)
    assert after({"w": rows}, "pad 5001 value=mean")["w"][-1].tolist() == [3, 3]


@pytest.mark.parametrize(
    ("spec", "fault"),
    [
        ("slice 0:9", "has no elements 0:9"),
        ("slice 3", "is not a range"),
        ("pad 2", "is longer than 2"),
        ("pad 9 axis=1", "has no axis 1"),
        ("pad 9 value=300", "int8 cannot hold 300"),
        ("pad 9 value=0.5", "int8 cannot hold 0.5"),
        ("pad 9 value=mean", "has no mean"),
        ("keep-layers 0", "no path has a usual name"),
        ("keep-layers 0:2", "is not a layer number"),
    ],
)
def test_mistakes(spec, fault):
    with pytest.raises(Error, match=fault):
        after({"w": np.zeros(4, "i1")}, spec)


@pytest.mark.parametrize(("spec", "size"), [("pad 64", 64), ("slice :32", 32)])
@pytest.mark.parametrize("is_tied", [False, True])
def test_the_vocabulary_follows(spec, size, is_tied):
    model = tiny_llama(tie_word_embeddings=is_tied)
    operate(model, f"{spec} *{{embed_tokens,lm_head}}*")
    model.resize_token_embeddings(size, mean_resizing=False)
    model.lm_head.weight.data[50:] = model.model.embed_tokens.weight.data[50:] = 0
    assert_loads_as("out", model)


def test_a_tie_is_resized_under_all_its_names():
    state = after(tiny_llama(tie_word_embeddings=True).state_dict(), "pad 64 lm_head.weight")
    assert state["lm_head.weight"] is state["model.embed_tokens.weight"] and len(state["lm_head.weight"]) == 64


def test_the_width_of_the_mlp_follows():
    operate(model := tiny_llama(), "pad 48 *{gate,up}_proj*", "pad 48 *down_proj* axis=1")
    ids = torch.tensor([[1, 2, 3]])
    torch.testing.assert_close(type(model).from_pretrained("out")(ids).logits, model(ids).logits)


@pytest.mark.parametrize(
    ("spec", "loss"),
    [
        ("pad 64 *embed_tokens*", "vocab_size is 50"),
        ("pad 64 lm_head*", "vocab_size is 50"),
        ("slice :8 axis=-1", "hidden_size is 24"),
        ("slice :2 *embed_tokens* lm_head*", "eos_token_id is no longer in the vocabulary"),
    ],
)
def test_a_config_that_cannot_follow_is_a_loss(spec, loss):
    assert loss in " ".join(operate(tiny_llama(), spec, strict=False).losses)


@pytest.mark.parametrize(
    ("numbers", "wanted"), [("0..1", [0, 1]), ("{1,3}", [1, 3]), ("-1,0", [3, 0]), ("0..2,1..-1", [0, 1, 2, 1, 2, 3])]
)
def test_the_number_of_layers_follows(numbers, wanted):
    operate(model := tiny_llama(), f"keep-layers {numbers}")
    model.model.layers = torch.nn.ModuleList([model.model.layers[number] for number in wanted])
    assert_loads_as("out", model)


def test_what_the_config_lists_for_each_layer_follows():
    sizes = {"vocab_size": 50, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "head_dim": 4}
    model = transformers.Gemma2ForCausalLM(
        transformers.Gemma2Config(**sizes, num_hidden_layers=4, num_key_value_heads=2)
    )
    operate(model, "keep-layers 1,2")
    assert type(model).from_pretrained("out").config.layer_types == ["full_attention", "sliding_attention"]


@pytest.mark.parametrize(("half", "counts"), [("encoder", (2, 3)), ("decoder", (3, 2))])
def test_one_of_two_stacks(half, counts):
    sizes = {"vocab_size": 50, "d_model": 8, "d_ff": 12, "d_kv": 4, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, num_layers=3))
    with pytest.raises(Error, match=r"several stacks of layers: .*encoder\.block\.\{\}"):
        operate(model, "keep-layers 0,2")
    with pytest.raises(Error, match="has other tensors than"):  # only the first has the position biases
        operate(model, f"keep-layers 1,2 {half}.block.{{}}")
    operate(model, f"keep-layers 0,2 {half}.block.{{}}")
    del getattr(model, half).block[1]
    assert_loads_as("out", model)
    assert (config()["num_layers"], config()["num_decoder_layers"]) == counts


def test_a_setting_that_goes_by_the_layers_number_is_a_loss():
    sizes = {"vocab_size": 50, "n_embd": 8, "n_layer": 3, "n_head": 2, "scale_attn_by_inverse_layer_idx": True}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    assert not operate(model, "keep-layers 0,1", dry_run=True).losses
    assert "scale_attn_by_inverse_layer_idx" in operate(model, "keep-layers 0,2", strict=False).losses[0]


def test_layers_in_lists_and_under_other_names():
    assert after({"blocks": [{"w": n} for n in range(4)]}, "keep-layers 3,1 blocks/{}") == {
        "blocks": [{"w": 3}, {"w": 1}]
    }
    assert list(after({f"bert/layer_{n}/w": floats(1) for n in range(12)}, "keep-layers 11")) == ["bert/layer_0/w"]
    assert after({f"stage{n:02}": n for n in (1, 2, 3)}, "keep-layers 2,3 stage{}") == {"stage01": 2, "stage02": 3}
    with pytest.raises(Error, match=r"no 'model\.layers\.4'\. The layers run from 0 to 3"):
        after(tiny_llama().state_dict(), "keep-layers 2..5")


def test_surgery_in_place_renews_the_config():
    (model := tiny_llama()).save_pretrained("hf")
    ckport.convert("hf", "hf", transforms=["keep-layers 0,1"], overwrite=True, strict=True)
    del model.model.layers[2:]
    assert_loads_as("hf", model)


@pytest.mark.parametrize(
    ("spec", "wanted"),
    [
        ("average b.npz weights=0.75,0.25", 1.75),
        ("average b.npz weights=1,3", 3.25),
        ("average b.npz weights=-1,1", 3),
        ("average b.npz weights=1,0.5 normalize=false", 3),
        ("average b.npz c.npz weights=1,0.5,-0.5", -2),
        ("average nan.npz weights=1,0", 1),
    ],
)
def test_weights_of_an_average(spec, wanted):
    for name, value in {"a": 1, "b": 4, "c": 10, "nan": np.nan}.items():
        filled(f"{name}.npz", value)
    assert after("a.npz", spec)["a"][0, 0] == wanted


def test_wrong_weights_are_refused_and_an_overflow_is_a_loss():
    ckport.save({"w": np.float16([60000])}, "a.npz")
    with pytest.raises(Error, match="1 numbers for 2 checkpoints"):
        after("a.npz", "average a.npz weights=1")
    assert "overflow" in ckport.convert("a.npz", "b.npz", transforms=["average a.npz normalize=false"]).losses[0]


def test_a_finished_trainer_directory_averages_its_last_steps():
    for step in (1, 2, 6):
        filled(f"run/checkpoint-{step}/model.safetensors", step)
        torch.save({"m": torch.ones(2)}, f"run/checkpoint-{step}/optimizer.pt")
    filled("run/model.safetensors", 1)  # the best, which load_best_model_at_end saves
    Path("run/tokenizer.json").write_text("{}")
    ckport.convert("run", "soup/", transforms=["average last=2"], strict=True)
    assert ckport.load("soup")["a"][0, 0] == 4 and Path("soup/tokenizer.json").exists()
    assert after("run", "average last=3 weights=1,2,0")["a"][0, 0] == np.float32(10 / 3)
    with pytest.raises(Error, match="has 3 steps, not 4"):
        after("run", "average last=4")


def test_the_language_model_beside_a_vision_tower_of_equal_depth():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    vision = transformers.CLIPVisionConfig(**sizes, num_hidden_layers=4)
    settings = transformers.LlavaConfig(vision_config=vision, text_config=tiny_llama().config, image_token_index=1)
    model = transformers.LlavaForConditionalGeneration(settings)
    operate(model, "keep-layers 0,1 layers.{} *language_model*", "pad 64 *embed_tokens* *lm_head*")
    del model.model.language_model.layers[2:]
    model.resize_token_embeddings(64, mean_resizing=False)
    model.lm_head.weight.data[50:] = model.get_input_embeddings().weight.data[50:] = 0
    assert_loads_as("out", model)


def test_layers_are_kept_where_a_nested_config_is_null():
    model = tiny_llama()
    model.config.text_config = None
    operate(model, "keep-layers 0")
    assert (config()["num_hidden_layers"], config()["text_config"]) == (1, None)


def test_layers_keep_their_leading_zeros_where_the_name_has_other_digits():
    tree = {f"conv{number:02}_3x3": floats(2) for number in range(3)}
    assert list(after(tree, "keep-layers 1..2 conv{}_3x3")) == ["conv00_3x3", "conv01_3x3"]


def test_a_label_is_not_taken_for_a_setting():
    labels = {"width": 0, "height": 1, "depth": 2}
    operate(tiny_llama(num_hidden_layers=2, label2id=labels, id2label=dict(enumerate(labels))), "keep-layers 0")
    assert (config()["num_hidden_layers"], config()["label2id"]) == (1, labels)


def test_one_of_several_end_tokens_that_leaves_the_vocabulary_is_a_loss():
    report = operate(tiny_llama(eos_token_id=[2, 21]), "slice :20 *embed_tokens* lm_head*", strict=False)
    assert len(report.losses) == 1 and "eos_token_id" in report.losses[0]
