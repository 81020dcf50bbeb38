"""`port` as people use it: finding the map, saying why none fits, and bringing along what a model needs."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

import ckport
from support import CORPUS, ROOT, floats, registry_with

pytestmark = pytest.mark.usefixtures("here")
NAMINGS = CORPUS / "namings"


@pytest.fixture
def llama(here):
    """A Hugging Face directory, hf/."""
    source = NAMINGS / "maxtext-llama-scanned"
    ckport.convert(source / "checkpoints", "hf/", transforms=[f"port hf config='{source}'"], dst_format="safetensors")
    Path("hf/tokenizer.json").write_text("{}")


def test_to_maxtext_and_back(cli, llama):
    assert cli("convert", "hf/", "run/", "-t", "port maxtext", "--to", "orbax step=0", "--strict").status == 0
    assert cli("convert", "run/0/items", "again/", "-t", "port hf config=hf/", "--to", "safetensors").status == 0
    assert not ckport.diff("hf", "again")
    assert {file.name for file in Path("again").iterdir()} == {"config.json", "model.safetensors", "tokenizer.json"}


def test_a_directory_in_hugging_faces_naming_gets_safetensors(cli, llama):
    source = NAMINGS / "tf1-gpt2"
    assert cli("convert", source / "model.ckpt", "gpt2/", "-t", "port hf").status == 0
    assert {file.name for file in Path("gpt2").iterdir()} == {"config.json", "model.safetensors"}


def test_two_namings_connect_through_the_hub():
    source = NAMINGS / "meta-llama2-two-shards"
    config = f"config='{source}'"
    ckport.convert(source / "original", "hf/", transforms=[f"port hf {config}"], dst_format="safetensors")
    ckport.convert("hf", "direct.orbax", transforms=["port maxtext"])
    ckport.convert("hf", "unscanned.orbax", transforms=["port maxtext scan=false"])
    assert not ckport.diff(source / "original", "direct.orbax", transforms=[f"port maxtext {config}"])
    assert not ckport.diff(
        "direct.orbax", "unscanned.orbax", transforms=[f"port maxtext scan=false {config}"], atol=1e-6
    )


def test_without_a_config_the_shapes_tell_the_sizes_and_whether_the_head_is_tied(llama):
    ckport.convert(
        "hf", "elsewhere/tied.orbax", transforms=["drop lm_head.weight", "port maxtext tie_word_embeddings=true"]
    )
    report = ckport.convert("elsewhere/tied.orbax", "again.safetensors", transforms=["port hf"])
    assumption, lack = report.notes
    assert "interleave=true" in assumption and "no config.json" in lack
    assert not ckport.diff("hf", "again.safetensors", transforms=["drop lm_head.weight"])


def test_the_template_brings_the_config_and_the_tokenizer(llama):
    ckport.convert("hf", "elsewhere/model.npz", transforms=["port nnx"])
    ckport.convert("elsewhere/model.npz", "again/", transforms=["port hf"], like="hf", dst_format="safetensors")
    assert not ckport.diff("hf", "again") and Path("again/tokenizer.json").exists()


def test_optimizer_slots_are_a_loss_and_an_old_config_gets_its_model_type():
    source = shutil.copytree(NAMINGS / "tf1-bert-adam", "google")
    config = json.loads(Path(source, "config.json").read_text())
    Path(source, "bert_config.json").write_text(json.dumps({"num_hidden_layers": config["num_hidden_layers"]}))
    Path(source, "vocab.txt").write_text("[PAD]\n")
    spec = "port hf config=google/bert_config.json"
    report = ckport.convert("google/bert_model.ckpt", "bert/", transforms=[spec], dst_format="safetensors")
    assert ["adam_m" in loss for loss in report.losses] == [True]
    assert json.loads(Path("bert/config.json").read_text())["model_type"] == "bert" and Path("bert/vocab.txt").exists()


def test_a_dry_run_is_folded_by_layer(cli, llama):
    scanned = cli("convert", "hf", "out.orbax", "-t", "port maxtext", "--dry-run").out.splitlines()
    unscanned = cli("convert", "hf", "out.orbax", "-t", "port maxtext scan=false", "--dry-run").out.splitlines()
    assert len(scanned) == len(unscanned) == 3 + 9 + 1
    row = (
        "model.layers.{0..2}.mlp.down_proj.weight -> params/params/decoder/layers_{0..2}/mlp/wo/kernel float32[40, 24]"
    )
    assert row.split() in map(str.split, unscanned)


@pytest.mark.parametrize(
    ("transforms", "words"),
    [
        (["port nnx", "copy norm/scale extra", "port hf"], "The nearest is nnx-llama.map: no rule uses 'extra'"),
        (["port nnx", "drop layers/up", "port hf"], "nnx-llama.map (mlp.{part:gate|up|down}_proj"),
        (["drop model.layers.1.mlp.up*", "port gguf"], "there is no 'model.layers.1.mlp.up_proj.weight'"),
        (["port maxtext num_attention_heads=3"], "is float32[24, 64], but the rule"),
        (["port maxtex"], "maxtext, "),
        (["port maxtext scanned=false"], "Did you mean 'scan'?"),
        (["port maxtext scan=3"], "Choose scan=true or scan=false"),
        (["port tf1"], "no map leads to the naming 'tf1' for the model_type 'llama'"),
        (["nest mine", "rename \\. _", "port hf"], "no map for llama knows any of its tensors"),
    ],
)
def test_a_refusal_says_what_is_wrong(llama, transforms, words):
    with pytest.raises(ckport.Error) as caught:
        ckport.convert("hf", "out.safetensors", transforms=transforms)
    assert words in caught.value.message and not Path("out.safetensors").exists()


def test_several_maps_that_fit_are_never_chosen_by_luck():
    for name, rule in (("a", "w [i o] = k [o i]"), ("b", "w = k")):
        Path(f"{name}.map").write_text(rule)

    def register(registry):
        for name in "ab":
            registry.add_map(name, f"{name}.map", naming="mine", architectures=[f"net_{name}"])

    registry, tree = registry_with(register), {"k": floats(3, 3)}
    with pytest.raises(ckport.Error, match=r"a\.map, .*b\.map all fit"):
        ckport.load(tree, transforms=["port hf"], registry=registry)
    found = ckport.load(tree, transforms=["port hf model_type=net_a"], registry=registry)
    assert np.array_equal(found["w"], tree["k"].T)


def test_plugins_lists_architectures_by_namings(cli):
    lines = cli("plugins").out.partition("Maps, by architecture and naming\n")[2].splitlines()
    gpt2 = next(line.split() for line in lines if line.split()[0] == "gpt2")
    assert {naming for naming, mark in zip(lines[0].split(), gpt2[1:], strict=True) if mark == "x"} == {
        "flax",
        "h5",
        "tf1",
    }


def test_migrate_redoes_a_result_when_a_map_of_its_manifest_changes(cli):
    ckport.save({"w": floats(2, 3)}, "old.npz")
    Path("outer.map").write_text("include inner.map")
    Path("inner.map").write_text("w = k")
    Path("ckport.toml").write_text(
        '[[map]]\nfile = "outer.map"\nnaming = "mine"\narchitectures = ["net"]\n'
        '[[migration]]\nsrc = "old.npz"\ndst = "ported.npz"\ntransforms = ["port mine model_type=net"]\n'
        '[[migration]]\nsrc = "old.npz"\ndst = "mapped.npz"\ntransforms = ["map outer.map"]\n'
    )
    assert cli("migrate").status == cli("migrate", "--check").status == 0
    Path("inner.map").write_text("w [a b] = k [b a]")
    assert (cli("migrate", "--check").status, cli("migrate").status) == (1, 0)
    assert np.load("ported.npz")["k"].shape == np.load("mapped.npz")["k"].shape == (3, 2)


def test_smollm2_gives_the_same_logits_in_nnx_and_comes_back_with_its_bits(cli):
    import huggingface_hub
    import torch
    import transformers

    try:
        smol = huggingface_hub.snapshot_download(
            "HuggingFaceTB/SmolLM2-135M", allow_patterns=["*.json", "model.safetensors"]
        )
    except (huggingface_hub.errors.LocalEntryNotFoundError, huggingface_hub.errors.HfHubHTTPError) as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    assert cli("convert", smol, "smol.orbax", "-t", "port nnx", "--strict").status == 0
    tokens = transformers.AutoTokenizer.from_pretrained(smol)("The capital of France is", return_tensors="pt").input_ids
    with torch.no_grad():
        expected = transformers.AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32)(tokens).logits.numpy()
    found = runpy.run_path(ROOT / "examples/nnx_llama.py")["load"]("smol.orbax", smol)(tokens.numpy())
    assert np.abs(found - expected).max() < 1e-4 * np.abs(expected).max()
    assert cli("convert", "smol.orbax", "again/", "-t", f"port hf config='{smol}'", "--to", "safetensors").status == 0
    assert cli("diff", smol, "again/").status == 0


def test_the_vocab_size_that_llama_2_leaves_open_is_no_size():
    source = NAMINGS / "meta-llama2-two-shards"
    wanted = ckport.load(source / "original", transforms=[f"port hf config='{source}'"])
    assert not ckport.diff(
        source / "original", wanted, transforms=["port hf num_attention_heads=4 num_key_value_heads=2"]
    )


def test_a_size_that_one_map_cannot_have_does_not_stop_another():
    Path("halves.map").write_text("size half = width / 2\nw [(2 half)] = k [half 2]")
    Path("plain.map").write_text("w = k")

    def register(registry):
        for name in ("halves", "plain"):
            registry.add_map(name, f"{name}.map", naming=name, architectures=["net"])

    registry, settings = registry_with(register), "model_type=net width=3"
    assert list(ckport.load({"k": floats(3)}, transforms=[f"port hf {settings}"], registry=registry)) == ["w"]
    with pytest.raises(ckport.Error, match=r"the size 'half' is 1\.5"):
        ckport.load({"w": floats(3)}, transforms=[f"port halves {settings}"], registry=registry)
