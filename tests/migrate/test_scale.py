"""Several processes, a cluster, and runs that are killed or that race. Each ends as a serial run does."""

import json
import signal
import subprocess
import sys
import time

import pytest

from cluster import running_cluster
from support import snapshot

#: A transform whose tensors, as they are written, let the test act on the process that writes them.
PLUGIN = """
import os, signal, time, ckport

def trip(array, source):
    order = os.path.join(os.path.dirname(source), "..", "..", "order")
    try:
        if source.endswith("e.npz"):
            what = open(order).read()
            if what != "always die":
                os.rename(order, order + "ed")
            time.sleep(60) if what == "hang" else os.kill(os.getpid(), signal.SIGKILL)
    except FileNotFoundError:
        pass
    return array

def tripwire():
    def apply(ckpt):
        return ckpt.map_tensors(lambda t: ckport.Tensor.from_function(lambda a: trip(a, str(ckpt.metadata.source)), t))
    return apply

@ckport.hookimpl
def ckport_register(registry):
    registry.add_transform("tripwire", tripwire)
"""


@pytest.fixture
def twins(archives):
    """An archive to test, and what it holds after a serial run."""
    serial, other = archives("serial"), archives("other")
    for archive in serial, other:
        for seed, name in enumerate("defgh"):
            archive.save(f"old/{name}.npz", seed)
            archive.save("run", seed, to=f"flax step={seed}")
        (archive / "tripwire.py").write_text(PLUGIN)
        archive.write("plugins = ['tripwire.py']\n" + (archive / "ckport.toml").read_text())
        archive.add("transforms = ['tripwire']\n[[migration]]\nsrc = 'run'\ndst = 'steps'\nstep = 'all'\nto = 'orbax'")
    assert len(serial.migrate()) == 13
    return other, snapshot(serial.root)


def start(archive, *words):
    command = [sys.executable, "-m", "ckport", "migrate", archive.root, "--json", *words]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_local_processes_outlive_one_that_is_killed(twins, tmp_path):
    archive, serial = twins
    (tmp_path / "order").write_text("die")
    assert len(archive.migrate("--jobs", 2)) == 13
    assert (tmp_path / "ordered").exists()
    assert snapshot(archive.root) == serial


def test_a_checkpoint_that_always_kills_its_process_fails_alone(twins, tmp_path):
    archive, _ = twins
    (tmp_path / "order").write_text("always die")
    found = archive.migrate("--jobs", 2, status=2)
    assert [name for name in found if found[name] == "failed"] == ["new/e.safetensors"]


def test_a_killed_run_resumes_with_what_was_in_flight(twins, tmp_path):
    archive, serial = twins
    (tmp_path / "order").write_text("hang")
    with start(archive) as run:
        wait_for(lambda: (tmp_path / "ordered").exists() and (archive / "ckport.lock").exists())
        wait_for(lambda: len(json.loads(archive.lock)["results"]) == 4)
        run.kill()
    assert list(archive.migrate().values()) == ["converted"] * 9
    assert snapshot(archive.root) == serial


@pytest.mark.parametrize("jobs", ["1", "2"])
def test_sigterm_cleans_up_and_keeps_what_is_done(twins, tmp_path, jobs):
    archive, _ = twins
    (tmp_path / "order").write_text("hang")
    with start(archive, "--jobs", jobs) as run:
        wait_for((tmp_path / "ordered").exists)
        run.terminate()
        assert run.wait() == 128 + signal.SIGTERM
    assert not list(archive.root.rglob(".ckport-*"))
    assert "new/a.safetensors" in archive.lock or "new/b.safetensors" in archive.lock  # each worker's first


def test_two_runs_at_once_leave_the_lock_of_one(twins):
    archive, serial = twins
    runs = [start(archive), start(archive)]
    assert [(run.communicate()[1], run.returncode) for run in runs] == [(b"", 0)] * 2
    assert snapshot(archive.root) == serial


def test_a_dask_cluster_outlives_a_worker_that_is_killed(twins, tmp_path):
    archive, serial = twins
    (tmp_path / "order").write_text("die")
    with running_cluster(tmp_path) as cluster:
        assert len(archive.migrate("--scheduler", cluster.address)) == 13
        assert {worker.poll() for worker in cluster.workers} == {None, -signal.SIGKILL}
    assert snapshot(archive.root) == serial
