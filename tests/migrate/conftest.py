import json

import pytest

import ckport
from support import floats

MANIFEST = """
[[migration]]
src = "old/*.npz"
dst = "new/{stem}.safetensors"
"""


class Archive:
    """A directory with old/a.npz, old/b.npz and old/c.npz, and a manifest that migrates them."""

    def __init__(self, root, cli):
        self.root, self._cli = root, cli
        for seed, name in enumerate("abc"):
            self.save(f"old/{name}.npz", seed)
        self.write(MANIFEST)

    def __truediv__(self, name):
        return self.root / name

    def save(self, name, seed, to=None):
        ckport.save({"w": floats(3, seed=seed), "b": floats(2)}, f"{self.root}/{name}", format=to, overwrite=True)

    def write(self, manifest):
        (self / "ckport.toml").write_text(manifest)

    def add(self, lines):
        self.write((self / "ckport.toml").read_text() + lines + "\n")

    def run(self, *words):
        return self._cli("migrate", self / "ckport.toml", *words)

    def migrate(self, *words, status=0):
        """The status of each result that is not up to date. `self.reasons` then says why."""
        result = self.run("--json", *words)
        assert result.status == status, result.err
        results = json.loads(result.out)["results"]
        self.reasons = {each["destination"]: each["reason"] for each in results}
        return {each["destination"]: each["status"] for each in results if each["status"] != "current"}

    @property
    def lock(self):
        return (self / "ckport.lock").read_text()


@pytest.fixture(autouse=True)
def outside_ci(monkeypatch):
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)


@pytest.fixture
def archives(tmp_path, cli):
    return lambda name: Archive(tmp_path / name, cli)


@pytest.fixture
def archive(archives):
    return archives("clone")
