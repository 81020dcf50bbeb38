"""Hugging Face directories: the names of their weights, and what goes along."""

import json
import os
import tracemalloc

import pytest
import safetensors
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from transformers import AutoModelForCausalLM

import ckport
from ckport import Damaged, Data, Error
from hub_models import assert_loads_as, put, tiny_llama
from support import floats, snapshot


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def convert(src, dst, to="safetensors", *transforms, **options):
    return ckport.convert(src, dst, dst_format=to, transforms=transforms, **options)


@pytest.mark.parametrize("by_file", [False, True])
@pytest.mark.parametrize(
    ("torch_name", "safe_name", "config"),
    [
        ("pytorch_model.bin", "model.safetensors", "config.json"),
        ("pytorch_model.ema.bin", "model.ema.safetensors", "config.json"),
        ("diffusion_pytorch_model.fp16.bin", "diffusion_pytorch_model.fp16.safetensors", "config.json"),
        ("adapter_model.bin", "adapter_model.safetensors", "adapter_config.json"),
    ],
)
def test_weights_keep_their_stem_and_variant(torch_name, safe_name, config, by_file):
    put("old", torch_name, config)
    convert(f"old/{torch_name}" if by_file else "old", "new/", strict=True)
    convert(f"new/{safe_name}" if by_file else "new", "back/", "torch", strict=True)
    assert (set(os.listdir("new")), set(os.listdir("back"))) == ({safe_name, config}, {torch_name, config})


@pytest.mark.parametrize("name", ["model.best.safetensors", "model.5.safetensors", "weights.safetensors"])
def test_any_other_name_becomes_the_usual_one(name):
    put("old", name, "config.json")
    convert(f"old/{name}", "new/")
    assert os.listdir("new") == ["model.safetensors"]


def test_an_adapter_in_shards_is_a_loss():
    ckport.save({"a": floats(4), "b": floats(4)}, "old/adapter_model.bin")
    assert not convert("old", "one/", "safetensors shard=32").losses
    assert "PEFT" in convert("old", "two/", "safetensors shard=16").losses[0]


def test_numbered_models_are_still_a_run():
    put("run", "model.1.safetensors", "model.2.safetensors", "config.json")
    assert ckport.steps("run") == [1, 2]


@pytest.mark.parametrize("to", ["safetensors", "safetensors shard=10kB", "torch shard=10kB"])
@pytest.mark.parametrize("part", ["", "model.safetensors.index.fp16.json", "model.fp16-00002-of-*"])
def test_a_variants_shards_convert_whole_and_load(tmp_path, part, to):
    model = tiny_llama().half()
    model.save_pretrained("hf", variant="fp16", max_shard_size="10KB")
    convert(next(tmp_path.glob(f"hf/{part}")), "new/", to, strict=True)
    assert_loads_as("new", model, variant="fp16")


@pytest.mark.parametrize("size", ["10KB", "1GB"])
def test_a_variant_may_have_a_version_in_its_name(tmp_path, size):
    model = tiny_llama()
    model.save_pretrained("hf", variant="v1.5", max_shard_size=size)
    assert not ckport.diff("hf", max(tmp_path.glob("hf/model.v1.5*.safetensors")))
    convert("hf", "new/", "safetensors shard=10kB", strict=True)
    assert_loads_as("new", model, variant="v1.5")


@pytest.mark.parametrize("index", ["model.safetensors.fp16.index.json", "model.fp16.safetensors.index.json"])
def test_older_names_of_a_variants_index_are_read_and_replaced(index):
    ckport.save({"a": floats(4), "b": floats(4)}, "hf/model.fp16.safetensors", format="safetensors shard=16")
    os.rename("hf/model.safetensors.index.fp16.json", f"hf/{index}")
    assert list(ckport.load("hf/model.fp16-00001-of-00002.safetensors")) == ["a", "b"]
    convert("hf", "hf", overwrite=True)
    assert os.listdir("hf") == ["model.fp16.safetensors"]


def test_a_directory_opens_as_from_pretrained_would_and_never_guesses_a_variant():
    put("hf", "pytorch_model.bin", "model.fp16.safetensors", "model.bf16.safetensors")
    assert ckport.open("hf").metadata.format == "torch"
    os.remove("hf/pytorch_model.bin")
    with pytest.raises(Error, match=r"several variants: model\.bf16\.safetensors, model\.fp16\.safetensors"):
        ckport.open("hf")


def test_the_destination_does_not_name_the_weights():
    put("hf", "adapter_model.safetensors", "pytorch_model.bin")
    before = snapshot("hf")
    convert("hf/pytorch_model.bin", "hf", overwrite=True)
    assert snapshot("hf").items() > before.items() and os.path.exists("hf/model.safetensors")


@pytest.mark.parametrize("name", ["qwen2.5-7b", "Mistral-7B-v0.1", "bert.base"])
def test_a_dot_does_not_make_a_name_a_files(name):
    put("hf", "model.safetensors", "config.json")
    convert("hf", name)
    assert snapshot(name).keys() == snapshot("hf").keys()


@pytest.mark.parametrize("name", ["out.safetensors", "out.PT", "out.pth.tar", "out.ckpt"])
def test_a_files_suffix_does(name):
    put("hf", "model.safetensors", "config.json")
    convert("hf", name, "torch")
    assert os.path.isfile(name)


@pytest.mark.parametrize("attributes", [{}, {"by": "me"}, {"format": "numpy"}])
@pytest.mark.parametrize(("dst", "to"), [("hf/", ""), ("hf/model.safetensors", ""), ("hf/x.safetensors", "shard=16")])
def test_transformers_4_finds_its_format_attribute_and_a_round_trip_does_not(tmp_path, attributes, dst, to):
    safetensors.torch.save_file({"a": torch.ones(4), "b": torch.ones(4)}, "in.safetensors", attributes or None)
    convert("in.safetensors", dst, f"safetensors {to}")
    found = {safetensors.safe_open(file, "pt").metadata()["format"] for file in tmp_path.glob("hf/*.safetensors")}
    assert found == {"pt"} and ckport.open(dst).metadata.attributes == attributes


# What goes along

PLAIN = ["config.json", "LICENSE", ".gitattributes", "tokenizer.model.v3", "training_args.bin", "1_Pooling/config.json"]
FURTHER = ["2_Dense/model.safetensors", "a/b.c/head.pt", "optimizer.pt", "model.ema.safetensors", "adapter_model.bin"]
EXPORTS = ["onnx/model.onnx", "original/consolidated.00.pth"]
COPIES = ["pytorch_model.bin", "model.fp16.safetensors", "tf_model.h5", "flax_model.msgpack.index.json"]
NEVER = [".git/lfs/objects/a.bin", "1_Pooling/.cache/x", "checkpoint-500/model.safetensors"]


@pytest.mark.parametrize(("to", "weights"), [("safetensors", "model.safetensors"), ("torch", "pytorch_model.bin")])
def test_everything_but_other_copies_and_steps_goes_along(to, weights):
    put("hf", "model.safetensors", *PLAIN, *FURTHER, *EXPORTS, *COPIES, *NEVER)
    report = convert("hf", "new/", to, strict=True)
    old, new = snapshot("hf"), snapshot("new")
    assert new.pop(weights) and new == {name: old[name] for name in PLAIN + FURTHER + EXPORTS}
    assert "checkpoint-500" in str(report.notes) and "pytorch_model.bin and 1 more" in str(report.notes)


def test_after_a_transform_further_weights_are_a_loss_and_exports_stay_behind():
    put("hf", "model.safetensors", "2_Dense/model.safetensors", *EXPORTS)
    [loss] = convert("hf", "new/", "safetensors", "cast bf16").losses
    assert "2_Dense/model.safetensors" in loss
    assert snapshot("new").keys() == {"model.safetensors", "2_Dense/model.safetensors"}


@pytest.mark.parametrize("dst", ["new/", "new.safetensors"])
def test_a_trainers_state_stays_behind_on_request_and_is_then_no_loss(dst):
    state = ["optimizer.pt", "rng_state_1.pth", "trainer_state.json", "training_args.bin", "global_step5/zero_pp.pt"]
    kept = ["model.safetensors", "tokenizer.json", "scheduler/scheduler_config.json"]
    put("hf", *state, *kept)
    assert "training_state=false" in str(convert("hf", "all/", "safetensors", "cast bf16").losses)
    convert("hf", dst, "training_state=false", "cast bf16", strict=True)
    assert not os.path.isdir(dst) or snapshot(dst).keys() == set(kept)


@pytest.mark.parametrize("spec", ["pad 60 *embed_tokens* lm_head*", "slice :40 *embed_tokens* lm_head*"])
def test_a_context_as_long_as_the_vocabulary_does_not_contradict_a_new_vocabulary(spec):
    tiny_llama(max_position_embeddings=50).save_pretrained("hf")
    convert("hf", "new/", "safetensors", spec, strict=True)
    assert AutoModelForCausalLM.from_pretrained("new").config.max_position_embeddings == 50


def test_ties_that_the_record_restores_are_no_change():
    tied = floats(3)
    ckport.save({"a": tied, "b": tied}, "hf/", format="safetensors")
    put("hf", "2_Dense/model.safetensors")
    assert not convert("hf", "new/").losses


@pytest.mark.parametrize("dst", ["out.safetensors", "out.pt", "out.npz", "out.orbax"])
@pytest.mark.parametrize("further", FURTHER)
def test_weights_that_are_left_behind_are_a_loss(further, dst):
    put("hf", "model.safetensors", further, *PLAIN, *EXPORTS, *COPIES, *NEVER)
    with pytest.raises(Error, match=f"no loss.*was read, not {further}\\.$"):
        ckport.convert("hf", dst, strict=True, dry_run=True)
    os.remove(f"hf/{further}")
    assert ckport.convert("hf", dst, strict=True).verified


def test_weights_beyond_the_first_look_are_a_loss_too():
    put("hf", "model.safetensors", *(f"logs/{number}/a.txt" for number in range(40)), "logs/9/deep/head.pt")
    assert "head.pt" in str(ckport.convert("hf", "out.safetensors").losses)


def test_other_weights_in_the_destination_stay_and_are_a_loss():
    put("hf", "model.safetensors", "2_Dense/model.safetensors")
    ckport.save({"w": floats(2)}, "new/2_Dense/model.safetensors")
    before = snapshot("new")
    assert "2_Dense/model.safetensors differs" in str(convert("hf", "new/", overwrite=True).losses)
    assert snapshot("new").items() > before.items()


@pytest.mark.parametrize("dst", ["hf/new/", "hf/out/new/", "hf/new.safetensors"])
def test_a_destination_inside_the_source_is_no_part_of_it(dst):
    put("hf", "model.safetensors", "config.json")
    convert("hf", dst)
    once = snapshot("hf")
    convert("hf", dst, overwrite=True, strict=True)
    assert snapshot("hf") == once


def test_a_loop_of_links_and_a_pipe_are_reported():
    put("hf", "model.safetensors", "sub/a.txt")
    os.symlink("..", "hf/sub/up")
    os.mkfifo("hf/pipe")
    assert "pipe, sub/up." in str(convert("hf", "new/").losses)
    assert snapshot("new").keys() == {"model.safetensors", "sub/a.txt"}


def test_a_transform_may_add_companions_or_take_them_away():
    put("hf", "adapter_model.safetensors", "adapter_config.json", "sub/a.txt")

    def add(ckpt):
        return ckpt.with_metadata(companions={**ckpt.metadata.companions, "NOTES": Data.of(b"mine")})

    convert("hf", "more/", "safetensors", add)
    convert("hf", "none/", "safetensors", lambda ckpt: ckpt.with_metadata(companions={}))
    assert snapshot("more").keys() == {*snapshot("hf"), "NOTES"}
    assert os.listdir("none") == ["adapter_model.safetensors"]


def test_a_large_companion_is_never_read_whole():
    put("hf", "model.safetensors")
    with open("hf/optimizer.pt", "wb") as file:
        file.truncate(64 << 20)
    tracemalloc.start()
    try:
        for _ in range(2):  # copied, and then compared
            convert("hf", "new/", overwrite=True, strict=True)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert os.path.getsize("new/optimizer.pt") == 64 << 20 and peak < 32 << 20


def test_opening_does_not_walk_a_tree_of_logs(monkeypatch):
    put("hf", "model.safetensors", *(f"logs/{number}/a.txt" for number in range(400)))
    scandir, listings = os.scandir, []
    monkeypatch.setattr(os, "scandir", lambda path: listings.append(path) or scandir(path))
    ckport.open("hf")
    assert 0 < len(listings) < 100


# Pieces


def test_a_shard_that_no_index_lists_is_a_piece():
    ckport.save({name: floats(4) for name in "abc"}, "hf/", format="safetensors shard=16")
    os.link("hf/model-00001-of-00003.safetensors", "hf/model-00001-of-00002.safetensors")
    stray = ckport.open("hf/model-00001-of-00002.safetensors").metadata.partial
    assert stray == "It is shard 1 of 2, and the index model.safetensors.index.json does not list it."
    os.remove("hf/model.safetensors.index.json")
    alone = ckport.open("hf/model-00002-of-00003.safetensors").metadata.partial
    assert alone == "It is shard 2 of 3, and the index model.safetensors.index.json that lists the others is missing."


@pytest.mark.parametrize("name", ["fold-1-of-5.safetensors", "model-00001-of-00001.safetensors"])
def test_a_whole_model_with_such_a_name_is_not(name):
    safetensors.torch.save_file({"w": torch.ones(2)}, name)
    assert ckport.convert(name, "out.npz", strict=True).verified


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_file_of_dcp_is_a_piece_unless_dcp_wrote_an_index(tmp_path):
    for name, distributed in (("ranks", True), ("whole", False)):
        writer = dcp.HuggingFaceStorageWriter(name, save_distributed=distributed)
        dcp.save({"w": torch.ones(4)}, storage_writer=writer, no_dist=True)
    assert "one rank's file" in ckport.open(next(tmp_path.glob("ranks/shard-*"))).metadata.partial
    ckport.convert("whole", "out.safetensors", strict=True)
    assert ckport.open("out.safetensors").metadata.partial is None


# Pipelines


@pytest.fixture
def pipeline(tmp_path):
    put("pipe", "unet/diffusion_pytorch_model.bin", "unet/config.json", "scheduler/scheduler_config.json")
    put("pipe", "vae/diffusion_pytorch_model.fp16.safetensors", "vae/config.json")
    model = tiny_llama(tie_word_embeddings=True)
    model.save_pretrained("pipe/text_encoder")
    classes = {"unet": "UNet2DModel", "vae": "VQModel", "text_encoder": "Llama", "scheduler": "DDIMScheduler"}
    index = {name: ["diffusers", each] for name, each in classes.items()} | {"safety_checker": [None, None]}
    (tmp_path / "pipe/model_index.json").write_text(json.dumps(index))
    return model


@pytest.mark.parametrize(("to", "suffix"), [("safetensors shard=10kB", "safetensors"), ("torch", "bin")])
def test_every_component_of_a_pipeline_is_converted(pipeline, to, suffix):
    convert("pipe", "new", to, "cast bf16", strict=True)
    names = {f"unet/diffusion_pytorch_model.{suffix}", f"vae/diffusion_pytorch_model.fp16.{suffix}"}
    others = {name for name in snapshot("pipe") if name.endswith(".json")}
    assert {name for name in snapshot("new") if "text_encoder/model" not in name} >= names | others
    assert_loads_as("new/text_encoder", pipeline.bfloat16())
    assert not ckport.diff("pipe", "new", transforms=["cast bf16"])


def test_a_pipeline_is_cast_in_place_by_component(pipeline):
    before = snapshot("pipe/vae")
    convert("pipe", "pipe", "safetensors", "cast bf16 text_encoder/**", overwrite=True, strict=True)
    assert AutoModelForCausalLM.from_pretrained("pipe/text_encoder").dtype == torch.bfloat16
    assert snapshot("pipe/vae").keys() == before.keys() and ckport.load("pipe/vae")["w"].dtype == "float32"


def test_a_pipeline_does_not_replace_one_with_more_components(pipeline):
    convert("pipe", "new/")
    put("new", "controlnet/diffusion_pytorch_model.safetensors")
    with pytest.raises(Error, match="holds a pipeline with controlnet/"):
        convert("pipe", "new/", overwrite=True)


def test_a_part_of_a_pipeline_does_not_pass_for_it(pipeline):
    assert list(ckport.load("pipe")) == ["text_encoder", "unet", "vae"]
    with pytest.raises(Error, match="name its directory: pipe/text_encoder/, pipe/unet/, pipe/vae/"):
        convert("pipe", "new/", "safetensors", "subtree unet")
    assert "vae is left without weights" in str(convert("pipe", "new/", "safetensors", "drop vae").losses)
    assert "lacks the weights of vae" in ckport.open("new").metadata.partial
    os.truncate("pipe/unet/diffusion_pytorch_model.bin", 100)
    with pytest.raises(Damaged, match="in pipe/unet/"):
        ckport.open("pipe")
