"""The manual's recipe and the CI example work as they are written."""

import shlex

import yaml

import ckport
from pages import follow
from support import ROOT, blocks, floats


def test_the_first_recipe_prints_what_the_manual_shows(archive, monkeypatch):
    archive.write(*blocks("docs/migrate.md", "toml"))
    monkeypatch.chdir(archive.root)
    follow("docs/migrate.md")


def test_the_ci_manifest_migrates_a_bucket_and_the_hook_checks_it(s3, archive, cli, monkeypatch):
    for key in "old/2021/m.pkl", "old/scratch/m.pkl":
        ckport.save({"w": floats(2)}, s3.at(key))
    options = ", ".join(f"{key} = '{value}'" for key, value in s3.options.items())
    archive.write((ROOT / "examples/ci/ckport.toml").read_text())
    archive.add(f"[defaults]\nsrc_options = {{ {options} }}\ndst_options = {{ {options} }}")
    monkeypatch.setenv("CHECKPOINT_BUCKET", s3.bucket)
    monkeypatch.chdir(archive.root)
    (hook,) = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    check = shlex.split(hook["entry"])[1:]
    assert [cli(*words).status for words in (check, ["migrate"], check)] == [1, 0, 0]
    assert [name for name in s3.names() if name.startswith("new/")] == ["new/2021/m.safetensors", "new/ckport.lock"]
