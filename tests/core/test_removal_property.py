"""In any directory, a write removes or alters only what its dry run named, and that is never another checkpoint."""

import json
import os
import random
from contextlib import chdir
from pathlib import Path

import pytest

from support import filled

# The files that one call makes are one checkpoint. Each is a name, and the format to save it in.
CHECKPOINTS = [
    *((name, "torch") for name in ("a.pt", "fold_1.pt", "fold_2.pt", "consolidated.00.pth", "consolidated.01.pth")),
    *((f"checkpoint_{step}.pt", "torch") for step in (1, 2, 3)),
    *((f"checkpoint_{step}.safetensors", "safetensors shard=64") for step in (1,)),
    *((name, "orbax") for name in ("default", "large", "m.orbax", "1", "2", "seed_1", "seed_2")),
    *((name, "flax") for name in ("checkpoint_4", "resnet_50", "resnet_101")),
    ("model.safetensors", "safetensors shard=64"),
    ("adapter_model.safetensors", "safetensors"),
    ("pytorch_model.bin", "torch shard=64"),
    ("hf/model.safetensors", "safetensors"),
    ("hf/adapter_model.safetensors", "safetensors shard=64"),
    ("a.npz", "npz"),
    ("a.pkl.gz", "pickle"),
]
OTHERS = ["log_1.txt", "log_2.txt", "a.txt", "hf/tokenizer.json", "m.orbax/README", "checkpoint_0.pt"]
LINKS = {"best.pt": "checkpoint_1.pt", "current.orbax": "m.orbax", "latest": "1", "gone.pt": "absent", "link": "hf"}
SUFFIXES = {".pt": "torch", ".bin": "torch", ".safetensors": "safetensors", ".npz": "npz", ".orbax": "orbax"}
FORMATS = ["torch", "safetensors", "safetensors shard=64", "orbax", "flax", "npz"]
OPTIONS = ["", "", "step=2", "step=3 keep=1", "step=9 keep=1", "step=9 keep=2"]
STEPS = {"1", "2", "checkpoint_4", "checkpoint_1.safetensors", *(f"checkpoint_{step}.pt" for step in (1, 2, 3))}


def state():
    """Each file's bytes, and each link's text. No link is followed."""
    found = {}
    for directory, inner, files in os.walk("d"):
        for path in (Path(directory, name) for name in (*inner, *files)):
            if path.is_symlink() or path.is_file():
                found[path.as_posix()] = os.readlink(path) if path.is_symlink() else path.read_bytes()
    return found


def populate(chance):
    """Fill the directory `d`. Returns the name of the checkpoint that each file belongs to."""
    owners = {}
    for value, (name, format) in enumerate(chance.sample(CHECKPOINTS, chance.randint(3, 14))):
        report = filled(f"d/{name}", value, format)
        owners |= {f"{os.path.dirname(report.destination)}/{file}": name for file in report.files}
    for name in chance.sample(OTHERS, 3):
        if Path("d", name).parent.is_dir():
            Path("d", name).write_text("not a checkpoint")
    for name in chance.sample(sorted(LINKS), 3):
        os.symlink(LINKS[name], f"d/{name}")
    return owners


def choose_command(chance, owners):
    source = chance.choice(["new.pt", *(f"d/{name}" for name in sorted(set(owners.values())) if "-" not in name)])
    destination = chance.choice(["d", "d/", "d/", "d/hf", *(f"d/{name}" for name in sorted(os.listdir("d")))])
    format = SUFFIXES.get(Path(destination).suffix) or f"{chance.choice(FORMATS)} {chance.choice(OPTIONS)}"
    if chance.random() < 0.3:
        migration = {"src": source, "dst": destination, "to": format}
        Path("ckport.toml").write_text("[[migration]]\n" + "".join(f'{k} = "{v}"\n' for k, v in migration.items()))
        return ["migrate"], destination, format
    return ["convert", source, destination, "--to", format], destination, format


def removals(cli, *words):
    status, out, _ = cli(*words, "--force", "--json")
    reports = [] if status else json.loads(out).get("results") or [json.loads(out)]
    return [{name for report in reports for name in report[key]} for key in ("replaced", "pruned")]


def inside(path, names):
    return any(path == name or path.startswith(f"{name}/") for name in names)


def allowed_to_go(destination, format, owners):
    """The checkpoints that have the result's name, worked out from the command alone."""
    name = destination.removeprefix("d").strip("/")
    step = next((word[5:] for word in format.split() if word.startswith("step=")), r"\d")
    usual = {"torch": "pytorch_model.bin", "safetensors": "model.safetensors"}.get(format.split()[0])
    own = {name, f"{name}/{usual}".lstrip("/")}
    if name and not destination.endswith("/") and format.split()[0] in ("npz", "flax"):  # a file takes that name
        own |= {each for each in owners.values() if each.startswith(f"{name}/")}
    if destination in owners:
        own.add(owners[destination])
    return own | {each for each in STEPS if not name and (step in each or "step=" not in format)}


@pytest.mark.parametrize("seed", range(12))
def test_only_what_the_dry_run_names_goes(cli, tmp_path, seed):
    chance, removed = random.Random(seed), 0
    for trial in range(25):
        (tmp_path / str(trial)).mkdir()
        with chdir(tmp_path / str(trial)):
            filled("new.pt", 99, names="ab")
            owners = populate(chance)
            words, destination, format = choose_command(chance, owners)
            before = state()
            replaced, pruned = removals(cli, *words, "--dry-run")
            assert state() == before, words
            done = removals(cli, *words)
            after = state()
            assert done == [replaced, pruned] or after == before, words  # only a write can fail its verification
            changed = {path for path in before if after.get(path) != before[path]}
            assert all(inside(path, replaced | pruned) for path in changed), (words, format)

            assert len({owners.get(path, path) for path in replaced}) <= 1, (words, format)
            for path in replaced - {destination}:
                assert owners.get(path) in allowed_to_go(destination, format, owners), (words, format, path)
            for path in (path for path in before if inside(path, pruned)):
                assert "keep=" in format and owners.get(path) in STEPS, (words, format, path)
            for link in (f"d/{name}" for name in LINKS if f"d/{name}" not in replaced):
                assert link not in before or not inside(f"d/{before[link]}", pruned), (words, format)
            removed += len(changed)
    assert removed
