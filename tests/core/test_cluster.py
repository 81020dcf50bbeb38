"""One conversion on a cluster gives the bytes that it gives in one process."""

import os
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import ckport
from ckport import Damaged, Error, Tensor
from ckport._io.cluster import recording
from cluster import running_cluster
from support import bits, snapshot

SHARDED = ["safetensors shard=4MB", "orbax shard=4MB"]
PORT = ["transpose 1,0", "cast float16"]
WEIGHTS = {f"w{n}": np.random.default_rng(n).standard_normal((512, 2048), np.float32) for n in range(8)}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("dask")) as found:
        yield found


@pytest.fixture
def source(tmp_path):
    np.savez(tmp_path / "in.npz", **WEIGHTS)
    return tmp_path / "in.npz"


def bytes_read(process):
    return int(Path(f"/proc/{process}/io").read_text().split()[1])


def both(source, address, to, **arguments):
    """The report of the cluster's run, once its files are known to equal a local run's."""
    here, there = source.parent / "here", source.parent / "there"
    ckport.convert(source, here / "model", dst_format=to, **arguments)
    report = ckport.convert(source, there / "model", dst_format=to, scheduler=address, **arguments)
    assert report.verified and snapshot(there) == snapshot(here)
    return report


@pytest.mark.parametrize("transforms", [[], PORT, ["stack-layers w{} w axis=1"]])
@pytest.mark.parametrize("to", SHARDED)
def test_the_bytes_equal_a_local_runs(cluster, source, to, transforms):
    assert not [text for text in both(source, cluster.address, to, transforms=transforms).notes if "here" in text]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("to", SHARDED)
def test_the_workers_read_the_source_once_between_them_and_the_client_reads_none(cluster, source, tmp_path, to):
    def convert(name):
        ckport.convert(source, tmp_path / name, transforms=PORT, dst_format=to, scheduler=cluster.address, verify=False)

    convert("warm")  # imports are reads too
    processes, size = [os.getpid(), *(worker.pid for worker in cluster.workers)], source.stat().st_size
    before = [bytes_read(each) for each in processes]
    convert("out")
    client, *workers = (bytes_read(each) - start for each, start in zip(processes, before, strict=True))
    assert client < size / 20 and 0.9 * size < sum(workers) < 1.1 * size and min(workers) > 0


@pytest.mark.parametrize("to", SHARDED)
def test_a_worker_is_killed_in_the_middle_of_a_file(source, tmp_path, to):
    order, client = str(tmp_path / "order"), os.getpid()
    Path(order).touch()

    def trip(block):
        if os.getpid() != client and os.path.exists(order):
            os.unlink(order)
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    def tripwire(ckpt):
        return ckpt.map_tensors(lambda each: Tensor.from_function(trip, each, elementwise=True), [("w5",)])

    with running_cluster(tmp_path / "dask") as cluster:
        both(source, cluster.address, to, transforms=[tripwire])
        assert {worker.poll() for worker in cluster.workers} == {None, -signal.SIGKILL}


def test_from_one_bucket_to_another(cluster, s3):
    s3.put("in.safetensors", safetensors.numpy.save(WEIGHTS))
    ckport.convert(s3.at("in.safetensors"), s3.at("model"), dst_format=SHARDED[0], scheduler=cluster.address)
    shards = [safetensors.numpy.load(s3.get(name)) for name in s3.names() if name.endswith("8.safetensors")]
    assert {name: bits(each) for shard in shards for name, each in shard.items()} == {
        name: bits(each) for name, each in WEIGHTS.items()
    }
    assert not [name for name in s3.names() if ".ckport" in name]


def test_a_workers_error_and_its_losses_reach_the_user(cluster, source, tmp_path, cli):
    np.savez(tmp_path / "large.npz", a=np.float32([1e30]), b=np.float32([1]))
    words = ["--to", "safetensors shard=2", "--scheduler", cluster.address]
    result = cli("convert", tmp_path / "large.npz", tmp_path / "out", "-t", "cast float16", "--strict", *words)
    assert result.status == 2 and "Values of 'a' overflow float16" in result.err
    content = bytearray(source.read_bytes())
    content[len(content) * 5 // 16] ^= 1
    source.write_bytes(content)
    with pytest.raises(Damaged, match=r"at 'w2'.*does not match its checksum"):
        ckport.convert(source, tmp_path / "out", dst_format=SHARDED[0], scheduler=cluster.address)
    assert not (tmp_path / "out").exists()


def test_a_file_that_a_worker_got_wrong_is_not_published(cluster, source, tmp_path, monkeypatch):
    def swapped(self, file, stage, job=recording.Recorded.job):
        made = job(self, file, stage)
        if len(made.parts) == 2:
            made.content[-2:] = reversed(made.content[-2:])
        return made

    monkeypatch.setattr(recording.Recorded, "job", swapped)
    with pytest.raises(Error, match="has different bytes"):
        ckport.convert(source, tmp_path / "out", dst_format="safetensors shard=9MB", scheduler=cluster.address)
    assert not (tmp_path / "out").exists()


def test_what_cannot_be_spread_is_written_here_with_a_note(cluster, source, tmp_path):
    assert "written here" in both(source, cluster.address, "torch", overwrite=True).notes[-1]
    lock = threading.Lock()

    def unsendable(ckpt):
        return ckpt.map_tensors(lambda each: Tensor.from_function(lambda array: lock and array, each))

    report = both(source, cluster.address, SHARDED[0], transforms=[unsendable], overwrite=True)
    assert "cannot be sent" in report.notes[-1]


def test_a_plugin_that_the_workers_lack_runs_here(cluster, source):
    import support  # the tests' directory is not on the workers' path

    def foreign(ckpt):
        return ckpt.map_tensors(lambda each: Tensor.from_function(lambda array: support and array, each))

    assert "lack a plugin" in both(source, cluster.address, SHARDED[0], transforms=[foreign]).notes[-1]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_migrate_spreads_one_model(cluster, source, tmp_path, cli):
    for name, words in (("here", []), ("there", ["--scheduler", cluster.address])):
        (home := tmp_path / name).mkdir()
        os.link(source, home / "in.npz")
        (home / "ckport.toml").write_text(f'version = 1\n[[migration]]\nsrc="in.npz"\ndst="new"\nto="{SHARDED[0]}"')
        before = [bytes_read(worker.pid) for worker in cluster.workers]
        assert cli("migrate", home / "ckport.toml", *words).status == 0
    assert snapshot(tmp_path / "there") == snapshot(tmp_path / "here")
    assert all(bytes_read(each.pid) - start > 4e6 for each, start in zip(cluster.workers, before, strict=True))


def test_a_scheduler_that_is_not_there(source, tmp_path, cli):
    result = cli("convert", source, tmp_path / "out.safetensors", "--scheduler", "nonsense://127.0.0.1:1")
    assert result.status == 2 and "cannot be reached" in result.err
    assert os.listdir(tmp_path) == ["in.npz"]
