"""A fault at any write, sync or rename of any writer leaves the old checkpoint or the new one, whole."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import ckport
from ckport import Data, Error, Tensor
from ckport._io import local, publish, staging
from support import CORPUS, floats, snapshot

CALLS = ["posix_fallocate", "fsync", "replace", "link", "symlink", "unlink", "rmdir", "mkdir"]
PLAIN = "npz/pickled-dict-member/arrays.npz"
# The format, the name to write, and a source that suits it.
WRITERS = {
    "safetensors": ("safetensors", "out.safetensors", PLAIN),
    "shards": ("safetensors shard=1", "out/", "safetensors/empty-and-scalar/model.safetensors"),
    "npz": ("npz", "out.npz", PLAIN),
    "flax": ("flax", "out.msgpack", PLAIN),
    "torch": ("torch", "out.pt", PLAIN),
    "dcp": ("torch-dcp", "out", PLAIN),
    "pickle": ("pickle", "out.pkl.gz", PLAIN),
    "orbax": ("orbax", "out.orbax", PLAIN),
    "tensorflow": ("tensorflow", "out/", PLAIN),
    "tensorflow prefix": ("tensorflow", "out.index", PLAIN),
    "keras": ("keras", "out.weights.h5", "keras/keras3-weights-h5/model.weights.h5"),
    "t5x": ("t5x", "out", PLAIN),
    "equinox": ("equinox", "out.eqx", PLAIN),
    "gguf": ("gguf", "out.gguf", "quantized/gguf-q4_0/model.gguf"),
    "trax": ("trax", "out.pkl.gz", "trax/v1.4-loop-bfloat16/run"),
    "alf": ("alf", "out", "alf/ppo-cuda-no-replay"),
    "dopamine": ("dopamine", "out", "dopamine/dqn-linen-no-optimizer/checkpoints"),
    "apax": ("apax", "out", "apax/v0.7-false-ensemble/model"),
}


@contextmanager
def before_each_call(action):
    """Runs `action(number)` before each call that changes the disk."""
    lock, count, acting = threading.RLock(), [0], []

    def wrap(function):
        def wrapped(*args, **keywords):
            with lock:
                if not acting:
                    acting.append(count.__setitem__(0, count[0] + 1))
                    try:
                        action(count[0])
                    finally:
                        acting.clear()
                return function(*args, **keywords)

        return wrapped

    with pytest.MonkeyPatch.context() as patch:
        for name in filter(lambda name: hasattr(os, name), CALLS):
            patch.setattr(os, name, wrap(getattr(os, name)))
        patch.setattr(publish, "exchange", wrap(publish.exchange))
        patch.setattr(local, "_pwrite", wrap(local._pwrite))
        yield count


def content(place):
    """The tensors' bytes, or None if there is no checkpoint. Falling back to another step would be an error."""
    if not os.path.exists(place):
        return None
    with ckport.open(place) as ckpt:
        return {path: tensor.data.read() for path, tensor in ckpt.tensors.items()}


def halve(ckpt):
    floating = [path for path, tensor in ckpt.tensors.items() if tensor.dtype == "float32"]
    return ckpt.map_tensors(lambda t: Tensor.from_function(lambda a: a / 2 + 1, t, elementwise=True), floating)


class Trial:
    """One kind of write, in a directory that also holds a neighbour."""

    def __init__(self, directory, writer, mode):
        self.format, self.name, source = WRITERS[writer]
        self.source, self.mode, self.start = CORPUS / source, mode, directory / "start"
        self.start.mkdir()
        (self.start / "neighbour.txt").write_text("keep me")
        if mode == "keep":
            self.name = "run/"
            ckport.convert(self.source, f"{self.start}/run/", dst_format=f"{self.format} step=1")
            self.format += " step=2 keep=1"
        elif mode != "new":
            ckport.convert(self.source, f"{self.start}/{self.name}", dst_format=self.format)
        self.old = content(self.start / self.name)
        self.write(done := self.copy(self.start, directory / "done"))
        self.new, self.finished = content(done / self.name), sorted(snapshot(done))
        assert self.new != self.old

    @staticmethod
    def copy(directory, target):
        shutil.rmtree(target, ignore_errors=True)
        return shutil.copytree(directory, target, symlinks=True)

    def write(self, directory, *, again=False):
        target = f"{directory}/{self.name}"
        source = target if self.mode == "in place" and not again else self.source
        ckport.convert(
            source,
            target,
            dst_format=self.format,
            transforms=[halve],
            overwrite=self.mode == "force" or again or source == target,
        )

    def check(self, directory):
        try:
            found = content(directory / self.name)
        except Error:
            assert self.old is None  # a first write may leave a directory with no commit file yet
            found = None
        assert found in (self.old, self.new)
        assert (directory / "neighbour.txt").read_text() == "keep me"

    def check_a_later_run_cleans_up(self, directory):
        self.write(directory, again=True)
        assert content(directory / self.name) == self.new
        assert not [path for path in directory.rglob("*") if path.is_symlink() or path.name.startswith(".ckport")]
        assert set(snapshot(directory)) >= set(self.finished)


pytestmark = pytest.mark.filterwarnings("error:Falling back:ckport.Note")


@pytest.fixture(params=[(w, mode) for w in WRITERS for mode in ("new", "force", "in place", "keep")], ids=" ".join)
def trial(request, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)  # still a moment to fail at, but nothing to wait for
    return Trial(tmp_path, *request.param)


def test_a_kill_at_any_moment_leaves_one_whole_checkpoint(trial, tmp_path):
    work = trial.copy(trial.start, tmp_path / "work")
    # A killed process leaves the disk as it is at that moment.
    with before_each_call(lambda number: trial.copy(work, tmp_path / f"killed/{number}")) as count:
        trial.write(work)
    assert count[0] > 3
    for killed in (tmp_path / "killed").iterdir():
        trial.check(killed)
        if int(killed.name) % max(count[0] // 10, 2) == 0:
            trial.check_a_later_run_cleans_up(killed)


@pytest.mark.parametrize("fault", ["full disk", "I/O error", "Ctrl-C"])
def test_a_fault_at_any_moment_leaves_one_whole_checkpoint(trial, tmp_path, fault, request):
    with before_each_call(int) as count:
        trial.write(trial.copy(trial.start, tmp_path / "work"))
    every = 1 if request.config.getoption("--thorough") else max(count[0] // 12, 1)
    for moment in range(1 + len(fault) % every, count[0] + 1, every):

        def fail(number, moment=moment):
            if fault == "full disk" and number >= moment:  # and it stays full
                raise OSError(errno.ENOSPC, "No space left on device")
            if number == moment:
                raise KeyboardInterrupt if fault == "Ctrl-C" else OSError(errno.EIO, "Input/output error")

        work = trial.copy(trial.start, tmp_path / "work")
        try:
            with before_each_call(fail):
                trial.write(work)
        except (Error, KeyboardInterrupt):
            trial.check(work)
        else:
            assert content(work / trial.name) == trial.new
        if fault == "full disk":
            trial.check_a_later_run_cleans_up(work)
        else:
            assert not [path for path in work.rglob("*") if path.is_symlink() or path.name.startswith(".ckport")]


def test_without_links_a_kill_loses_nothing_and_the_next_run_recovers(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no links here")

    monkeypatch.setattr(os, "link", refuse)
    trial = Trial(tmp_path, "trax", "force")
    work = trial.copy(trial.start, tmp_path / "work")
    with before_each_call(lambda number: trial.copy(work, tmp_path / f"killed/{number}")):
        trial.write(work)
    for killed in (tmp_path / "killed").iterdir():
        assert content(killed / trial.name) in (trial.old, trial.new, None)
        ckport.save({}, killed / "other.pkl")
        trial.check(killed)


def test_a_destination_that_is_a_mount_point_is_staged_inside_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "_is_rooted", ckport.Location.is_dir)
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    test_a_kill_at_any_moment_leaves_one_whole_checkpoint(Trial(tmp_path, "alf", "force"), tmp_path)
    assert any(list(killed.glob("out/.ckport-*")) for killed in (tmp_path / "killed").iterdir())


STALLING = """
import signal, time, ckport

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN

def stall(ckpt):
    def chunks():
        print("stalled", flush=True)
        for _ in range(6000):
            time.sleep(0.01)
            yield bytes(100)
    return ckport.Checkpoint({("w",): ckport.Tensor("uint8", [600000], ckport.Data.stream(600000, chunks))})

@ckport.hookimpl
def ckport_register(registry):
    registry.add_transform("stall", lambda: stall)
"""


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_signal_cleans_up_and_a_later_run_spares_a_live_one(tmp_path, name):
    (tmp_path / "stalling.py").write_text(STALLING)
    (out := tmp_path / "out").mkdir()
    words = ["convert", CORPUS / PLAIN, out / "a.npz", "-t", "stall", "--plugin", tmp_path / "stalling.py"]
    with subprocess.Popen(
        [sys.executable, "-m", "ckport", *words],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        assert process.stdout.readline() == b"stalled\n"
        ckport.save({}, out / "b.pkl")
        assert len(os.listdir(out)) == 2
        process.send_signal(getattr(signal, name))
        assert process.wait(20) == {"SIGINT": 130, "SIGTERM": 143, "SIGKILL": -9}[name]
        assert b"Traceback" not in process.stderr.read()
    assert len(os.listdir(out)) == (2 if name == "SIGKILL" else 1)
    ckport.save({}, out / "c.pkl")
    assert sorted(os.listdir(out)) == ["b.pkl", "c.pkl"]


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("name", ["out.npz", "out.orbax"])
def test_two_writers_never_mix(tmp_path, name, overwrite):
    together, failures = threading.Barrier(2), []

    def write(value):
        def chunks():
            together.wait(20)  # both have seen that the destination is free
            yield bytes([value])

        tree = {"last": Tensor("uint8", [1], Data.stream(1, chunks)), f"only{value}": np.uint8([value])}
        try:
            ckport.save(tree, tmp_path / name, overwrite=overwrite)
        except Error as error:
            failures.append(str(error))

    threads = [threading.Thread(target=write, args=[value]) for value in (1, 2)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    found = ckport.load(tmp_path / name)
    assert found.keys() == {"last", f"only{found['last'][0]}"}
    assert ["overwrite=True" in failure for failure in failures] == [True] * (not overwrite)
    assert len([file for file in snapshot(tmp_path) if "only" in file]) <= 2


def test_force_replaces_only_the_checkpoints_own_files(case, tmp_path):
    hub = case("safetensors/hf-sharded")
    (hub / "tokenizer.json").write_text("{}")
    ckport.save({"w": floats(2)}, hub, format="safetensors", overwrite=True)
    assert sorted(os.listdir(hub)) == [
        "config.json",
        "expected.json",
        "generation_config.json",
        "model.safetensors",
        "tokenizer.json",
    ]

    tree = case("orbax/v0.12-train-state") / "ckpt"
    (tree / "README").write_text("mine")
    with pytest.raises(Error, match=r"other files \(README\)"):
        ckport.save({"w": floats(2)}, tree, format="flax", overwrite=True)
    ckport.save({"w": floats(2)}, tree, format="orbax", overwrite=True)
    assert (tree / "README").read_text() == "mine"
    assert not (tree / "ocdbt.process_0").exists() and len(list((tree / "d").iterdir())) == 2


def test_force_on_a_link_leaves_what_it_pointed_at(tmp_path):
    ckport.save({"w": 1}, tmp_path / "blob.pkl")
    (tmp_path / "link.pkl").symlink_to("blob.pkl")
    ckport.save({"w": 2}, tmp_path / "link.pkl", overwrite=True)
    assert [ckport.load(tmp_path / name)["w"] for name in ("blob.pkl", "link.pkl")] == [1, 2]


def test_data_is_synced_before_it_replaces_and_not_otherwise(tmp_path, monkeypatch):
    calls = []
    for name in ("fsync", "replace"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *args, name=name, real=real: (calls.append(name), real(*args))[1])
    ckport.save({"w": 1}, tmp_path / "a.pkl")
    ckport.save({"w": 2}, tmp_path / "a.pkl", overwrite=True)
    assert calls == ["replace", "fsync", "replace", "fsync"]


@pytest.mark.parametrize("change", ["rewritten", "cut", "replaced"])
def test_a_source_that_changes_while_it_is_read_is_an_error(tmp_path, change):
    source = tmp_path / "in.safetensors"
    ckport.save({"w": floats(50_000)}, source)
    os.utime(source, (1, 1))

    def meddle(ckpt):
        content = source.read_bytes()[:-4] + bytes(4 * (change != "cut"))
        if change == "replaced":
            source.unlink()
        source.write_bytes(content)
        return ckpt

    with pytest.raises(Error, match=r"in\.safetensors changed while it was being read"):
        ckport.convert(source, tmp_path / "out.npz", transforms=[meddle])
    assert os.listdir(tmp_path) == ["in.safetensors"]


@pytest.mark.parametrize("set_aside", [os.rename, lambda old, new: shutil.copytree(old, new, symlinks=True)])
@pytest.mark.parametrize("writer", ["shards", "orbax"])
def test_recovery_leaves_whole_a_copy_that_was_set_aside(tmp_path, monkeypatch, writer, set_aside):
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    trial = Trial(tmp_path, writer, "force")
    (trial.start / trial.name / "README").write_text("so that the directory cannot be swapped whole")
    work = trial.copy(trial.start, tmp_path / "work")
    with before_each_call(lambda number: trial.copy(work, tmp_path / f"killed/{number}")):
        trial.write(work)
    linked = [each for each in (tmp_path / "killed").iterdir() if any(map(Path.is_symlink, each.glob("out*/**/*")))]
    assert len(linked) > 3
    for killed in sorted(linked)[::3]:
        set_aside(killed / trial.name, killed / "backup")
        kept = content(killed / "backup")
        trial.write(killed, again=True)
        assert content(killed / "backup") == kept
        assert not [path for path in killed.glob("[!.]*/**/*") if path.is_symlink()]
