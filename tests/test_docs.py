"""The docs' commands and code run, and do what the text says."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import ckport
import public_api
from support import CORPUS, ROOT, blocks, commands


@pytest.fixture
def follow(cli, tmp_path, monkeypatch):
    """Runs a page's commands, beside `examples/` and the corpus cases that it names."""

    def run(page, **cases):
        shutil.copytree(ROOT / "examples", tmp_path / "examples")
        for name, case in cases.items():
            shutil.copytree(CORPUS / case, tmp_path / name)
        monkeypatch.chdir(tmp_path)
        output = ""
        for program, *words in commands(page):
            if program == "ckport":
                status, out, err = cli(*words)
                assert status == 0, err
                output += out
            else:
                subprocess.run([sys.executable, "-m", program, *words], check=True)
        return output

    return run


def assert_has(path, expected, *transforms):
    """The tensors at `path` are those that the original project's own function gave."""
    tensors = ckport.open(path, transforms=transforms).tensors
    wanted = json.loads((CORPUS / expected).read_text())["tensors"]
    found = {"/".join(map(str, key)): hashlib.sha256(tensor.data.read()).hexdigest() for key, tensor in tensors.items()}
    assert found == {"/".join(map(str, each["path"])): each["sha256"] for each in wanted}


def test_the_trax_recipe(follow):
    case = "trax/v1.2-transplant-two-towers"
    others = {"run": "trax/v1.1-tuple-kept-copies/run", "trajectories": "trax/trajectories-nested/trajectories"}
    follow("docs/recipes/trax.md", world=f"{case}/world", policy=f"{case}/policy", **others)
    assert_has("warm_policy/model-000000.pkl", f"{case}/expected-transplant.json", "subtree 0/0")
    assert not ckport.diff("run_1.2/model_12.pkl", "weights.npz", transforms=["subtree weights"])
    assert sum(map(len, ckport.load("train").values())) == 4


def test_the_alf_recipe(follow):
    follow("docs/recipes/alf.md", old_run=ROOT / "tests/projects/runs/alf-june-2020", run="alf/sac-three-steps")
    layers = [
        "_actor_network._encoding_net._nets.0",
        "_actor_network._projection_net._projection_layer._module",
        "_value_network._encoding_net._nets.0",
        "_value_network._encoding_net._nets.1",
    ]
    names = ckport.open("new_run/train/algorithm/ckpt-5", format="torch").children(("algorithm",))
    assert names == [f"{layer}.{parameter}" for layer in layers for parameter in ("_weight", "_bias")]
    assert all("network" in name or "alpha" in name for name in ckport.load("networks.safetensors"))


def test_the_dopamine_recipe(follow):
    follow("docs/recipes/dopamine.md", old="dopamine/dqn-prelinen")
    networks = "select online_params target_params"
    assert_has("new/checkpoints/ckpt.10", "dopamine/dqn-prelinen/expected-unbundle.json", networks)
    assert "params" in ckport.load("network.msgpack") and "add_count" in np.load("replay.npz")


def test_the_reference_runs_and_has_every_public_name(follow):
    follow("docs/api.md")
    exec("".join(blocks("docs/api.md", "python")), scope := {})
    assert scope["kernel"].ndim == 4 and scope["read"] == ["checkpoint_10"] and os.path.isfile("model.npz")
    page = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in ckport.__all__ if not re.search(rf"[`\n@]{name}\b", page)] == []


def test_the_reference_has_the_members_of_what_plugins_implement_and_tools_use():
    pages = "".join((ROOT / f"docs/{name}.md").read_text("utf-8") for name in ("api", "ir"))
    tools = [ckport.Conversion, ckport.Input, ckport.Holds, ckport.Metadata]
    bases = [ckport.Command, ckport.Format, ckport.Framework, ckport.Store, ckport.StoreReader, ckport.StoreWriter]
    names = [name for cls in tools + bases for name in public_api.members(cls)] + ckport.text.__all__
    assert [name for name in names if not name.startswith("_") and not re.search(rf"[`.]{name}\b", pages)] == []


def test_the_files_that_a_contributor_is_shown_are_there():
    names = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "CONTRIBUTING.md").read_text("utf-8"))
    absent = {name for name in names if not (ROOT / name).exists() and not (ROOT / "core/ckport" / name).exists()}
    assert absent == {"run/", "tests/corpus/FAMILY/CASE/"}


def test_the_readme_links_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    pages = [page.relative_to(ROOT).as_posix() for page in ROOT.glob("docs/**/*.md")]
    assert [page for page in pages if f"]({page})" not in readme] == []


def test_no_link_is_broken():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], (
                page,
                anchor,
            )
