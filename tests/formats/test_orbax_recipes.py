"""The recipes for JAX-AHT and apax do what they say."""

import re
import shlex
import shutil

import jax
import pytest
import yaml

import ckport
from support import CORPUS, ROOT, bits


@pytest.fixture
def follow(cli, tmp_path, monkeypatch):
    def run(page, inputs):
        for name, source in inputs.items():
            shutil.copytree(CORPUS / source, tmp_path / name)
        monkeypatch.chdir(tmp_path)
        names = {}
        for language, block in re.findall(
            r"```(\w+)\n(.*?)```", (ROOT / "docs/recipes" / page).read_text("utf-8"), re.S
        ):
            if language == "python":
                exec(block, names)
                continue
            for line in block.splitlines():
                result = cli(*shlex.split(line)[1:])
                assert result.status == 0, (line, result)
        return names

    return run


def same(found, expected):
    return jax.tree.map(bits, found) == jax.tree.map(bits, expected)


def test_the_jax_aht_recipe_gives_what_its_loaders_do(follow):
    names = follow("jax-aht.md", {"fcp": "orbax/aht-fcp", "open_ended": "orbax/aht-open-ended"})
    fcp, (partner, ego) = ckport.load("fcp/saved_train_run"), ckport.load("open_ended/saved_train_run")
    population = jax.tree.map(lambda array: array.reshape(2, 12, *array.shape[3:]), fcp["checkpoints"])
    assert same(ckport.load("final.safetensors"), fcp["final_params"])
    assert same(ckport.load("partners.orbax"), partner["checkpoints"])
    assert same(ckport.load("ego.orbax"), ego["final_params"])
    assert same(ckport.load("buffer.orbax"), partner["final_buffer"]["params"])
    assert same(ckport.load("population.orbax"), population)
    assert same(names["population"], population)
    assert same(ckport.load("seed0.npz"), jax.tree.map(lambda array: array[0], population))


def test_the_apax_recipe_gives_models_that_fit_their_configuration(follow, tmp_path):
    members = {f"member_{each}": f"apax/v0.7-three-members/member_{each}" for each in "abc"}
    follow("apax.md", {"model": "apax/v0.14-trained/model", **members})
    params = ckport.load("model")["model"]["params"]
    assert same(ckport.load("energy.msgpack"), {"params": params["params"]["energy_model"]})
    assert same(ckport.load("gradient.msgpack"), params)
    assert same(ckport.load("restored")["model"]["params"], params)
    for name, ensemble in {"ensemble": {"kind": "full", "n_members": 3}, "second": None, "restored": None}.items():
        config = yaml.safe_load((tmp_path / name / "config.yaml").read_text())
        assert (config["data"]["experiment"], config["model"]["ensemble"]) == (name, ensemble)
