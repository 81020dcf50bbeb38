"""`port` from and to the directories of transformers 4, and from a model inside a wrapper."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
from safetensors import safe_open

import ckport
from support import CORPUS, floats

pytestmark = pytest.mark.usefixtures("here")
NAMINGS = CORPUS / "namings"
FILES = {"flax": "flax_model.msgpack", "h5": "tf_model.h5"}


def listing(directory):
    return {file.name for file in Path(directory).iterdir()}


def old_model(naming):
    shutil.copytree(NAMINGS / f"{naming}-bert", "old", ignore=shutil.ignore_patterns("expected*"), dirs_exist_ok=True)
    Path("old/vocab.txt").write_text("[PAD]\n")


@pytest.mark.parametrize("naming", FILES)
def test_from_a_directory_and_back(cli, naming):
    old_model(naming)
    assert cli("convert", "old/", "hf/", "-t", "port hf", "--strict").status == 0
    assert listing("hf") == {"config.json", "vocab.txt", "model.safetensors"}
    assert cli("convert", "hf/", "again/", "-t", f"port {naming}", "--strict").status == 0
    assert listing("again") == {"config.json", "vocab.txt", FILES[naming]}
    assert not ckport.diff("again", "hf", transforms=["port hf"])
    assert "already exists" in cli("convert", "hf/", "again/", "-t", f"port {naming}").err


def test_shards_open_and_give_way_to_one_file():
    old_model("flax")
    ckport.convert("old", "hf/", transforms=["port hf"])
    names = ["/".join(path) for path in ckport.open("old")]
    shard = Path("old/flax_model.msgpack").rename("old/flax_model-00001-of-00001.msgpack")
    Path("old/flax_model.msgpack.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(names, shard.name)}))
    assert not ckport.diff("old", "hf", transforms=["port hf"])
    ckport.convert("hf", "old/", transforms=["port flax"], overwrite=True)
    assert listing("old") == {"config.json", "vocab.txt", "flax_model.msgpack"}


def test_flax_goes_before_h5_and_anything_else_before_both():
    old_model("h5")
    old_model("flax")
    report = ckport.convert("old", "hf/", transforms=["port hf"], strict=True)
    assert report.source_format == "hf-flax" and any("not tf_model.h5" in note for note in report.notes)
    ckport.save({"w": floats(2)}, "old/", format="flax step=3")
    assert list(ckport.open("old")) == [("w",)]
    ckport.save({"v": floats(2)}, "old/model.safetensors")
    assert list(ckport.open("old")) == [("v",)]


def test_the_label_of_the_sources_library_is_not_ported():
    old_model("flax")
    ckport.save(ckport.open("old").with_metadata(attributes={"format": "flax"}), "old/flax.safetensors")
    ckport.convert("old/flax.safetensors", "hf/", transforms=["port hf"])
    assert safe_open("hf/model.safetensors", "np").metadata()["format"] == "pt"
    ckport.save(ckport.open("hf").with_metadata(attributes={"format": "pt"}), "labelled/", format="safetensors")
    assert not ckport.convert("labelled", "model.msgpack", transforms=["port flax"]).losses


@pytest.mark.parametrize(
    ("wrapping", "file", "naming", "advice"),
    [
        (["nest params"], "a.msgpack", "hf", ["subtree params"]),
        (["port hf", "rename ^ module."], "a.pt", "flax", [r'rename ^module\. ""']),
        (
            ["port hf", "rename ^ module.", "nest state_dict"],
            "a.pt",
            "hf",
            ["subtree state_dict", r'rename ^module\. ""'],
        ),
    ],
)
def test_a_refusal_says_how_to_take_off_a_wrapper(cli, wrapping, file, naming, advice):
    old_model("flax")
    ckport.convert("old", file, transforms=wrapping)
    port = ["-t", f"port {naming} config=old"]
    words = [word for spec in advice for word in ("-t", spec)]
    assert f"put {shlex.join(words)} first" in cli("convert", file, "out/", *port).err
    assert cli("convert", file, "out/", *words, *port).status == 0


def test_a_step_takes_the_config_of_its_run_even_in_a_tar():
    archive = shutil.make_archive("run", "gztar", NAMINGS, "t5x-tensorstore")
    ckport.convert(archive, "hf/", transforms=["port hf"])
    assert json.loads(Path("hf/config.json").read_text())["model_type"] == "t5"
