"""What is redone, what is adopted, what is refused, and what `--check` says of each."""

import hashlib
import json
import os
import shutil

import pytest

import ckport
from support import CORPUS, ROOT, bits, floats, snapshot

A, B, C = (f"new/{name}.safetensors" for name in "abc")
PLUGIN = """
import ckport

def scale():
    return lambda ckpt: ckpt.map_tensors(lambda t: ckport.Tensor.from_function(lambda x: x * 2, t))

@ckport.hookimpl
def ckport_register(registry):
    registry.add_transform("scale", scale)
"""


def test_the_lock_has_the_digests_of_inputs_and_outputs_and_the_recipe(archive):
    archive.add("transforms = ['cast float16']")
    assert archive.migrate() == dict.fromkeys([A, B, C], "converted")

    def print_of(name):
        content = (archive / name).read_bytes()
        return {name: {"sha256": hashlib.sha256(content).hexdigest(), "size": len(content)}}

    lock = json.loads(archive.lock)
    recipe = {"src": "old/b.npz", "transforms": ["cast float16"]}
    files = {"inputs": print_of("old/b.npz"), "outputs": print_of(B)}
    assert lock["results"][B] == {**files, "readers": {"old/b.npz": "npz"}, "recipe": recipe}
    assert archive.lock == json.dumps(lock, indent=2, sort_keys=True) + "\n"


def test_a_second_run_touches_nothing(archive):
    archive.migrate()
    times = {file: file.stat().st_mtime_ns for file in archive.root.rglob("*")}
    assert archive.run() == (0, "3 up to date.\n", "")
    assert {file: file.stat().st_mtime_ns for file in archive.root.rglob("*")} == times


def test_the_lock_is_the_same_under_any_path(archives, cli, monkeypatch, tmp_path):
    first, second = archives("one/clone"), archives("two/ünder [x]")
    for each in first, second:
        each.save("../shared/d.npz", 5)
        each.add("[[migration]]\nsrc = '../shared/d.npz'\ndst = '../out/d.orbax'\ntransforms = ['average old/a.npz']")
        shutil.copytree(CORPUS / "apax/v0.7-energy-model", each / "apax")  # its result names its own directory
        source = json.loads((each / "apax/expected.json").read_text())["source"]
        each.add(f"[[migration]]\nsrc = 'apax/{source}'\ndst = 'models/m'\nto = 'apax'")
    first.migrate()
    monkeypatch.chdir(second.root)
    assert cli("migrate").status == 0
    assert first.lock == second.lock
    assert str(tmp_path) not in first.lock
    shutil.move(tmp_path / "one", tmp_path / "moved")
    (tmp_path / "link").symlink_to("moved/clone")
    assert cli("migrate", tmp_path / "link", "--check").status == 0
    with open(tmp_path / "link/apax" / source / "config.yaml", "a") as file:
        file.write("# edited\n")
    assert "config.yaml has changed" in cli("migrate", tmp_path / "link", "--check").out


def same_size_and_time(file):
    before, content = file.stat(), bytearray(file.read_bytes())
    content[-1] ^= 1
    file.write_bytes(content)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_check_says_which_and_why_and_writes_nothing(archive):
    assert archive.migrate("--check", status=1) == dict.fromkeys([A, B, C], "missing")
    archive.migrate()
    (archive / A).unlink()
    archive.save("old/b.npz", 7)
    same_size_and_time(archive / C)
    before = snapshot(archive.root)
    assert archive.run("--check")[:2] == (
        1,
        f"missing   {A} from old/a.npz: {A} is missing\n"
        f"stale     {B} from old/b.npz: the input old/b.npz has changed\n"
        f"altered   {C} from old/c.npz: {C} has changed since it was written\n"
        "1 missing, 1 stale, 1 altered.\n",
    )
    assert snapshot(archive.root) == before


def test_a_changed_source_or_recipe_redoes_only_its_own_results(archive):
    archive.add("[[migration]]\nsrc = 'old/a.npz'\ndst = 'x.pt'")
    archive.migrate()
    archive.save("old/b.npz", 7)
    assert archive.migrate() == {B: "converted"}
    assert bits(ckport.load(archive / B)["w"]) == bits(floats(3, seed=7))
    archive.add("transforms = ['drop b']")
    assert archive.migrate() == {"x.pt": "converted"}
    assert archive.reasons["x.pt"] == "the recipe has changed in transforms"


@pytest.mark.parametrize("line", ["transforms = ['average other.npz']", "like = 'other.npz'"])
def test_what_a_recipe_names_is_an_input_too(archive, line):
    archive.save("other.npz", 1)
    archive.add(f"[[migration]]\nsrc = 'old/a.npz'\ndst = 'x.pt'\n{line}")
    archive.migrate()
    archive.save("other.npz", 2)
    assert archive.migrate() == {"x.pt": "converted"}
    assert archive.migrate("--check") == {}


def test_a_changed_plugin_redoes_the_results_that_used_it(archive):
    (archive / "lab.py").write_text(PLUGIN)
    archive.write("plugins = ['lab.py']\n" + (archive / "ckport.toml").read_text())
    archive.add("[[migration]]\nsrc = 'old/a.npz'\ndst = 'x.pt'\ntransforms = ['scale']")
    archive.migrate()
    (archive / "lab.py").write_bytes(PLUGIN.replace("\n", "\r\n").encode())
    assert archive.migrate("--check") == {}
    (archive / "lab.py").write_text(PLUGIN.replace("* 2", "* 4"))
    assert archive.migrate("--jobs", 2) == {"x.pt": "converted"}
    assert bits(ckport.load(archive / "x.pt")["w"]) == bits(floats(3) * 4)
    assert not (archive / "__pycache__").exists()


def test_a_newer_step_or_a_changed_chunk_makes_a_result_stale(archive):
    archive.save("run", 1, to="orbax step=1")
    archive.write("[[migration]]\nsrc = 'run'\ndst = 'x.npz'")
    archive.migrate()
    assert archive.migrate("--check") == {}
    same_size_and_time(next((archive / "run").rglob("d/*1")))
    assert archive.migrate("--check", status=1) == {"x.npz": "stale"}
    archive.migrate()
    archive.save("run", 2, to="orbax step=2")
    assert archive.migrate() == {"x.npz": "converted"}
    assert bits(ckport.load(archive / "x.npz")["w"]) == bits(floats(3, seed=2))


@pytest.mark.parametrize("known", [True, False])
def test_an_output_that_differs_is_replaced_only_by_force(archive, known):
    if known:
        archive.migrate()
    archive.save(B, 9)
    edited = (archive / B).read_bytes()
    assert archive.migrate(status=2)[B] == "failed"
    assert "--force" in archive.reasons[B]
    assert (archive / B).read_bytes() == edited
    assert archive.migrate("--force") == {B: "converted"}
    assert bits(ckport.load(archive / B)["w"]) == bits(floats(3, seed=1))


def test_a_file_that_is_no_checkpoint_is_not_replaced(archive):
    (archive / "new").mkdir()
    (archive / A).write_text("notes")
    assert archive.migrate(status=2) == {A: "failed", B: "converted", C: "converted"}
    assert (archive / A).read_text() == "notes"


@pytest.mark.parametrize(
    ("dst", "to"),
    [(f"x.{suffix}", None) for suffix in ("npz", "pt", "pkl.gz", "msgpack", "orbax")]
    + [("hub/", "safetensors shard=12"), ("x.safetensors", "safetensors shard=12"), ("run", "orbax step=3")],
)
def test_an_equal_output_is_adopted_and_one_with_a_part_missing_is_redone(archive, dst, to):
    archive.write(f"[[migration]]\nsrc = 'old/a.npz'\ndst = '{dst}'\n" + (f"to = '{to}'" if to else ""))
    (key,) = archive.migrate()
    whole = snapshot(archive.root)
    (archive / "ckport.lock").unlink()
    assert archive.migrate("--check", status=1)
    assert archive.migrate() == {key: "adopted"}
    assert snapshot(archive.root) == whole
    for name in json.loads(archive.lock)["results"][key]["outputs"]:
        (archive / name).unlink()
        assert archive.migrate() == {key: "converted"}, name
        assert snapshot(archive.root) == whole


def test_a_new_recipe_leaves_no_shard_of_the_old_one(archive):
    archive.write("[[migration]]\nsrc = 'old/a.npz'\ndst = 'hub/'\nto = 'safetensors shard=12'")
    archive.migrate()
    archive.write("[[migration]]\nsrc = 'old/a.npz'\ndst = 'hub/'\nto = 'safetensors'")
    assert archive.migrate() == {"hub": "converted"}
    assert list(snapshot(archive / "hub")) == ["model.safetensors"]


def test_a_step_never_replaces_its_own_source(archive):
    archive.save("run", 1, to="flax step=1")
    archive.write("[[migration]]\nsrc = 'run/checkpoint_1'\ndst = 'run/'\nto = 'flax'\ntransforms = ['drop b']")
    before = snapshot(archive.root)
    assert "would replace its own input" in archive.run("--force").err
    assert snapshot(archive.root) == before


def test_one_bad_checkpoint_does_not_stop_the_rest(archive):
    (archive / "old/a.npz").write_bytes(b"")
    result = archive.run()
    assert result.status == 2
    assert result.out.endswith(f"failed    {A} from old/a.npz\n2 converted, 1 failed.\n")
    assert result.err.startswith("ckport: cannot read old/a.npz: the file is empty")
    assert list(json.loads(archive.lock)["results"]) == [B, C]


def test_a_result_that_left_the_manifest_leaves_the_lock_but_not_the_disk(archive, cli):
    (archive / "other.toml").write_text("[[migration]]\nsrc = 'old/a.npz'\ndst = 'x.pt'")
    cli("migrate", archive / "other.toml")
    archive.migrate()
    archive.add("exclude = 'a.*'")
    archive.migrate()
    assert list(json.loads(archive.lock)["results"]) == [B, C, "x.pt"]
    assert (archive / A).exists()


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text[:100], "not a valid lock"),
        (lambda text: "[]", "not a valid lock"),
        (lambda text: text.replace('"sha256"', '"sha"'), "not a valid lock"),
        (lambda text: f"<<<<<<< HEAD\n{text}", "merge conflict"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "Upgrade ckport"),
    ],
)
def test_a_lock_that_cannot_be_read_is_named_and_left_alone(archive, damage, words):
    archive.migrate()
    (archive / "ckport.lock").write_text(text := damage(archive.lock))
    result = archive.run()
    assert (result.status, archive.lock) == (2, text)
    assert "ckport.lock" in result.err
    assert words in result.err


def test_a_lock_that_git_checked_out_on_windows_is_read(archive):
    archive.migrate()
    (archive / "ckport.lock").write_bytes(archive.lock.replace("\n", "\r\n").encode("utf-8-sig"))
    assert archive.migrate("--check") == {}


def test_a_manifest_and_a_lock_of_version_1_stay_valid(cli):
    assert cli("migrate", ROOT / "tests/stored/migration-v1", "--check") == (0, "4 up to date.\n", "")
