"""Several writers, and writers that die, on a store that has neither locks nor a rename."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ckport
from ckport_plugins.stores import lease


def tree(value):
    return {name: np.full(4, value, np.int8) for name in "ab"}


def values(place):
    return {int(value) for array in ckport.load(place).values() for value in array}


def save(place, value, **options):
    try:
        return ckport.save(tree(value), place, format="safetensors shard=4", **options) and value
    except ckport.Error as error:
        assert "already exists" in str(error)


def test_of_writers_that_race_one_wins_and_none_mix(s3):
    with ThreadPoolExecutor(3) as pool:
        winners = set(pool.map(lambda value: save(s3.at("model/"), value), [1, 2, 3])) - {None}
        assert len(winners) == 1
        assert values(s3.at("model")) == winners
        assert all(pool.map(lambda value: save(s3.at("model/"), value, overwrite=True), [4, 5]))
    assert values(s3.at("model")) in ({4}, {5})
    assert len(s3.names()) == 3


def test_the_commit_file_appears_last(s3):
    save(s3.at("model/"), 1)
    published = [each.path for each in s3.log if each.method == "PUT" and ".ckport-" not in each.path]
    assert len(published) == 3
    assert published[-1].endswith("model.safetensors.index.json")


def test_the_next_writer_finishes_what_a_killed_one_began(s3, tmp_path):
    save(s3.at("model/"), 1)
    ckport.save(tree(2), tmp_path / "new.npz")
    options = [f"--dst-option={key}={value}" for key, value in s3.options.items()]
    words = [tmp_path / "new.npz", f"{s3.url}/model/", "--to=safetensors shard=4", "--force", *options]

    def kill_between_shards(request):
        if request.command == "PUT" and request.path.startswith(f"/{s3.bucket}/model/model-00002"):
            writer.kill()
            return "drop"

    s3.fault = kill_between_shards
    writer = subprocess.Popen([sys.executable, "-m", "ckport", "convert", *words])
    assert writer.wait() < 0
    s3.reset()
    with pytest.raises(ckport.Error):  # no checkpoint, rather than a mixed one
        ckport.load(s3.at("model"))
    ckport.save(tree(3), s3.at("other.npz"))
    assert values(s3.at("model")) == {2}
    assert not [key for key in s3.names() if ".ckport-" in key]


def test_a_lock_from_another_machine_is_respected_until_it_falls_silent(s3, monkeypatch):
    monkeypatch.setattr(lease, "SILENCE", 0.3)
    s3.put(".ckport-lock", json.dumps(["elsewhere", 1, "aa", time.time()]).encode())
    s3.put(".ckport-1-aa/owner", json.dumps(["elsewhere", 1, "bb", time.time()]).encode())
    s3.put(".ckport-1-bb/owner", json.dumps(["elsewhere", 2, "cc", time.time()]).encode())
    ckport.save(tree(1), s3.at("x.npz"))
    assert sum(each.method == "GET" and each.path.endswith(".ckport-lock") for each in s3.log) > 2
    assert s3.names() == [".ckport-1-bb/owner", "x.npz"]  # a live run's staging stays


def test_a_holder_that_lives_keeps_its_lock(monkeypatch):
    monkeypatch.setattr(lease, "BEAT", 0.01)
    store = ckport.Location("memory://leases").store
    with store.lock("/leases"):
        first = store.get("/leases/.ckport-lock")
        while store.get("/leases/.ckport-lock") == first:
            time.sleep(0.01)
        assert not store.put_if_absent("/leases/.ckport-lock", b"")
    assert store.list("/leases") == {}
