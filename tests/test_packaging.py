"""ckport as a new user gets it: installed in an empty environment, outside the checkout."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest
import safetensors.numpy

from support import CORPUS, ROOT


def run(*words, cwd):
    done = subprocess.run(list(map(str, words)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Environment:
    def __init__(self, home, *requirements):
        self.home = home
        run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=home)
        self.install(*requirements)

    def install(self, *requirements):
        run(sys.executable, "-m", "uv", "pip", "install", "--python", "venv/bin/python", *requirements, cwd=self.home)

    def __call__(self, program, *words):
        return run(self.home / "venv/bin" / program, *words, cwd=self.home)

    def converts_as_the_readme_does(self):
        shutil.copytree(ROOT / "examples/old_run", self.home / "examples/old_run")
        self(*shlex.split(re.search(r"\.venv/bin/(ckport convert .*)", (ROOT / "README.md").read_text())[1]))
        assert "params.Conv_0.kernel" in safetensors.numpy.load_file(self.home / "model.safetensors")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    home = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "uv", "build", "--out-dir", home, ROOT, cwd=home)  # by way of the source archive
    return Environment(home, f"{next(home.glob('*.whl'))}[testing]")


def test_the_wheel_runs_the_readmes_conversion(wheel):
    wheel.converts_as_the_readme_does()


def test_so_does_an_install_from_git(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    Environment(tmp_path, f"git+{ROOT.as_uri()}").converts_as_the_readme_does()


def test_no_framework_comes_with_it_and_a_missing_extra_is_named(wheel):
    names = "jax", "torch", "tensorflow", "h5py", "core", "plugins"
    assert wheel("python", "-c", f"from importlib.util import find_spec as f; print(any(map(f, {names})))") == "False\n"
    with pytest.raises(AssertionError, match=r"pip install 'ckport\[keras\]'"):
        wheel("ckport", "inspect", CORPUS / "keras/keras3-archive/model.keras")


@pytest.mark.parametrize("name", ["npydir", "my-lab"])
def test_the_template_and_a_renamed_copy_install_pass_and_convert(wheel, name):
    if name == "npydir":
        shutil.copytree(ROOT / "plugin_template", wheel.home / "ckport-npydir")
    else:
        wheel("ckport", "new-plugin", name)
        files = [file for file in (wheel.home / f"ckport-{name}").rglob("*") if file.is_file()]
        assert len(files) == 8 and not any("npydir" in f"{file}{file.read_text()}" for file in files)
    wheel.install(f"./ckport-{name}")
    wheel("pytest", f"ckport-{name}")
    source = CORPUS / "torch/zip-optimizer/model.pt"
    wheel("ckport", "convert", source, f"there.{name}")
    wheel("ckport", "convert", f"there.{name}", f"back-{name}.pt", "--strict")
    wheel("ckport", "diff", source, f"back-{name}.pt")
