"""What people type without reading the manual."""

import io
import os
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch

import ckport
from ckport import Checkpoint, Error
from ckport._ir.display import abridged
from hub_models import assert_loads_as, tiny_llama
from support import CORPUS, filled, floats

pytestmark = pytest.mark.usefixtures("here")


# Live trees


def test_a_live_tree_is_a_source():
    tree = {"module.w": torch.ones(2), "epoch": 3}
    specs = [r"rename ^module\. ''"]
    loaded = ckport.load(tree, transforms=specs, like={"w": torch.zeros(2), "epoch": 0})
    loaded["w"] += 1
    assert (loaded["w"].tolist(), tree["module.w"].tolist()) == ([2, 2], [1, 1])
    assert ckport.convert(tree, "a.npz", transforms=specs, dry_run=True).paths == ((("module.w",), "w", "float32[2]"),)
    assert ckport.convert(tree, "a.npz", transforms=specs).verified and list(np.load("a.npz")["w"]) == [1, 1]
    with ckport.open("a.npz") as ckpt, ckport.Conversion(ckpt, "b.npz", transforms=["average a.npz"]) as conversion:
        assert conversion.check() == {} and conversion.run().source == "a.npz"
    assert ckport.open(tree)["epoch"] == 3


@pytest.mark.parametrize("source", [None, b"a.npz", io.BytesIO(), ["a.npz", "b.npz"]])
def test_a_mistake_for_a_path_is_no_tree(source):
    with pytest.raises(Error, match="neither a path nor a URL"):
        ckport.convert(source, "out.npz")


@pytest.mark.parametrize("options", [{"step": 3}, {"step": "all"}, {"src_format": "npz"}])
def test_a_tree_has_no_step_or_format_to_choose(options):
    with pytest.raises(Error, match="apply to a path"):
        ckport.convert({"w": floats(1)}, "out.npz", **options)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_tied_model_fits_its_own_checkpoint(device, recwarn):
    (model := tiny_llama(tie_word_embeddings=True)).save_pretrained("hf")
    with torch.device(device):
        template = tiny_llama(tie_word_embeddings=True).state_dict()
    state = ckport.load("hf", like=template)
    assert state["lm_head.weight"] is state["model.embed_tokens.weight"]
    assert state["lm_head.weight"].equal(model.lm_head.weight)
    assert not [each for each in recwarn if each.category is ckport.Note]
    assert "left out" in ckport.convert(model.state_dict(), "back.safetensors", like="hf").notes[0]
    with pytest.raises(Error, match="1 missing"):
        ckport.load("hf", like=tiny_llama(tie_word_embeddings=False).state_dict())


def test_a_tie_between_two_subtrees_is_filled_with_a_note():
    ckport.save({"params": {"w": floats(2)}}, "a.npz")
    blank = np.zeros(2, "f4")
    with pytest.warns(ckport.Note, match="'ema/w' from 'params/w'"):
        assert ckport.load("a.npz", like={"params": {"w": blank}, "ema": {"w": blank}})["ema"]["w"].any()


# Runs and directories


@pytest.mark.parametrize("format", [None, "npz", "orbax", "torch"])
def test_a_training_loop(format):
    assert ckport.steps("run") == []
    os.mkdir("run")
    for name in ("config.json", "step_10.log", "checkpoint_tmp"):
        Path("run", name).write_text("{}")
    assert ckport.steps("run") == []
    for number, step in enumerate([0, np.int32(1), torch.tensor(2), np.array(3)]):
        report = ckport.save({"w": np.full(2, number)}, "run", format=None if number else format, step=step, keep=2)
    assert (ckport.steps("run"), report.format) == ([2, 3], format or "safetensors")
    assert ckport.load("run")["w"].tolist() == [3, 3]


def test_a_step_does_not_make_a_directory_of_a_files_name():
    with pytest.raises(Error, match="named like a file"):
        ckport.save({"w": floats(1)}, "model.npz", step=1)
    assert not os.listdir()


def test_a_damaged_run_does_not_pass_for_a_new_one():
    os.mkdir("run")
    Path("run/checkpoint_5.npz").write_text("cut")
    with pytest.raises(ckport.Damaged):
        ckport.steps("run")


@pytest.mark.parametrize("destination", ["new/", "new", "llama-3.2-1b"])
def test_a_directory_takes_the_sources_format(destination):
    (model := tiny_llama()).save_pretrained("hf")
    ckport.convert("hf", destination, dst_format="shard=10KB")
    assert Path(destination, "model.safetensors.index.json").exists()
    assert_loads_as(destination, model)


def test_a_directory_takes_safetensors_from_a_format_that_is_only_read():
    ranks = CORPUS / "ranks/zero3/checkpoint"
    assert ckport.convert(ranks, "new/").format == "safetensors"
    assert not ckport.diff(ranks, "new/model.safetensors")


def test_a_name_that_may_be_a_files_still_needs_a_format():
    filled("hf/model.safetensors")
    for source, destination in [("hf", "new.safetensor"), ("hf/model.safetensors", "new")]:
        with pytest.raises(Error, match="does not imply a format"):
            ckport.convert(source, destination)


def test_steps_that_are_directories_have_no_suffix():
    (model := tiny_llama()).save_pretrained("hf")
    for step in (1, 2, 3):
        ckport.convert("hf", "run", dst_format=f"step={step} keep=2")
    ckport.convert("run", "copy", step="all", dst_format="torch")
    assert sorted(os.listdir("run")) == sorted(os.listdir("copy")) == ["checkpoint_2", "checkpoint_3"]
    assert_loads_as("copy/checkpoint_3", model)
    ckport.save(model.state_dict(), "sharded", format="safetensors shard=10KB", step=1)
    assert os.listdir("sharded") == ["checkpoint_1"]


def test_a_run_whose_directories_have_a_suffix_goes_on_so():
    tiny_llama().save_pretrained("run/checkpoint_1.safetensors")
    ckport.convert("run", "run", dst_format="step=2 keep=1")
    assert os.listdir("run") == ["checkpoint_2.safetensors"]


# Showing


class Page(HTMLParser):
    def __init__(self, shown):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(shown._repr_html_())

    def handle_starttag(self, tag, _):
        self.tags.add(tag)

    def handle_data(self, text):
        self.text += text


def test_a_notebook_shows_names_as_text():
    name = "<img src=x onerror=alert(1)>\x1b&amp;"
    report = ckport.convert({name: floats(2)}, "<i>.npz", dry_run=True)
    for shown in (Checkpoint({name: floats(2)}), ckport.diff({name: floats(2)}, {"w": 1}), report):
        page = Page(shown)
        assert name.replace("\x1b", "\\x1b") in page.text
        assert page.tags <= {"div", "p", "b", "code", "table", "tr", "td"}
        assert "\x1b" not in f"{shown}{shown!r}"


def test_nothing_lists_thousands_of_names(cli):
    many = {f"w{number}": np.float32([1e9]) for number in range(2000)}
    report = ckport.convert(many, "a.safetensors", transforms=["cast float16"])
    different = ckport.diff(many, {"w": 1})
    assert len(report.losses) == 2000 and "1,997 more such notes" in str(report)
    for shown in (Checkpoint(many), different, report):
        assert len(Page(shown).text) < 10_000 and len(repr(shown)) < 200
    ckport.save(many, "many.safetensors")
    ckport.save({"x": floats(1)}, "one.npz")
    for words in (
        ["many.safetensors", "-t", "cast float16"],
        ["many.safetensors", "-t", "cast float16", "--strict"],
        ["one.npz", "-t", "merge many.safetensors"],
        ["one.npz", "-t", "average many.safetensors"],
    ):
        assert 0 < len(cli("convert", *words, "out.npz", "--force").err) < 3000


def test_progress_is_told_every_byte():
    tree, told = {"small": floats(3), "large": floats(1 << 18)}, []

    def progress(phase, total):
        told.append((phase, total, counts := []))
        return counts.append

    ckport.save(tree, "a.safetensors", progress=progress)
    ckport.convert("a.safetensors", "b.npz", verify=False, progress=progress)
    ckport.load("b.npz", progress=progress)
    ckport.diff("b.npz", tree, progress=progress)
    assert [phase for phase, *_ in told] == ["Writing", "Verifying", "Writing", "Loading", "Comparing"]
    assert {(total, sum(counts)) for _, total, counts in told} == {(12 + (1 << 20),) * 2}


def test_a_bar_is_shown_only_when_asked_for(capsys):
    ckport.save({"w": floats(3)}, "a.npz")
    assert capsys.readouterr() == ("", "")
    ckport.load("a.npz", progress=True)
    out, err = capsys.readouterr()
    assert not out and "Loading" in err and "12/12 bytes" in err


@pytest.mark.skipif(shutil.which("bash") is None, reason="needs bash")
@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("con", "convert"),
        ("convert --dry", "--dry-run"),
        ("convert a b -t unstack-l", "unstack-layers"),
        ("convert a b --to safet", "safetensors"),
        ("inspect mod", "model.pt"),
        ("migrate --che", "--check"),
    ],
)
def test_bash_completes(typed, offered, capsys):
    Path("model.pt").touch()
    with pytest.raises(SystemExit, match="0"):
        ckport.cli.main(["--print-completion", "bash"])
    script = f"{capsys.readouterr().out}\nCOMP_WORDS=(ckport {typed}); COMP_CWORD={len(typed.split())}\n"
    done = subprocess.run(
        ["bash", "-c", f"{script}_shtab_ckport; echo ${{COMPREPLY[@]}}"], capture_output=True, text=True
    )
    assert done.stdout.split() == [offered]


def test_the_script_for_completion_is_the_same_however_the_flag_is_written(capsys):
    scripts = set()
    for words in (["--print-completion", "bash"], ["--print-completion=bash"], ["--print", "bash"]):
        with pytest.raises(SystemExit, match="0"):
            ckport.cli.main(words)
        scripts.add(capsys.readouterr().out)
    assert len(scripts) == 1 and "--dry-run" in scripts.pop()


def test_notes_are_shown_in_the_order_in_which_they_were_made():
    notes = ["'a' overflows.", "It is old.", "'b' overflows."]
    assert abridged(notes) == notes


def test_get_takes_the_keywords_of_any_mapping():
    assert Checkpoint({"a": 1}).get(key=("b",), default=2) == 2


@pytest.mark.parametrize(
    ("spec", "hint"),
    [
        ("drop model.layers.1", "Did you mean 'model.layers.1.*'?"),
        ("select layers.{0,1}", "Did you mean '*.layers.{0,1}.*'?"),
        ("subtree model", "the transform 'split .'"),
    ],
)
def test_a_modules_name_among_flat_names_gets_what_to_type(spec, hint):
    with pytest.raises(Error) as raised:
        ckport.load({f"model.layers.{layer}.weight": floats(2) for layer in range(3)}, transforms=[spec])
    assert hint in raised.value.remedy


def test_what_a_template_holds_besides_its_model_is_no_loss():
    filled("step/model.safetensors")
    filled("step/optimizer.pt")
    assert ckport.convert("step/model.safetensors", "out.npz", like="step", strict=True).verified


def test_save_says_when_its_arguments_are_swapped():
    with pytest.raises(Error, match="the tree first"):
        ckport.save("out.npz", {"w": floats(2)})
