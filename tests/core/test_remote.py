"""Checkpoints on S3, in memory and behind other fsspec URLs."""

import collections
import importlib.util
import io
import json
import pickle
import sys
import traceback

import fsspec
import numpy as np
import pytest
import safetensors.numpy

import ckport
from ckport._contract.entries import StoreEntry
from ckport_plugins.stores import client, reading
from ckport_plugins.stores import s3 as s3_module
from servers import KEY, SECRET
from support import CORPUS, bits, floats, snapshot

TREE = {"a": floats(2, 3), "b": np.arange(4)}


def same(tree, wanted=TREE):
    return {key: bits(value) for key, value in tree.items()} == {key: bits(value) for key, value in wanted.items()}


@pytest.mark.parametrize(
    ("name", "to"),
    [
        *((f"x.{suffix}", None) for suffix in ("safetensors", "npz", "msgpack", "orbax", "pt", "pkl", "pkl.gz")),
        ("hub/", "safetensors shard=24"),
        ("run", "flax step=3"),
    ],
)
def test_s3_gets_the_bytes_that_a_disk_gets_and_gives_them_back(s3, tmp_path, name, to):
    ckport.save(TREE, f"{tmp_path}/{name}", format=to)
    ckport.save(TREE, s3.at(name), format=to)
    assert {key: s3.get(key) for key in s3.names()} == snapshot(tmp_path)
    assert same(ckport.load(s3.at(name)))


def source_of(case):
    source = json.loads((case / "expected.json").read_text())["source"]
    return source if isinstance(source, str) else source[0]


@pytest.mark.parametrize(
    "pattern",
    ["alf/single*", "apax/v0.7-energy*", "dopamine/dqn-prelinen", "keras/keras3-archive", "npz/npy-single",
     "orbax/v0.12-zarr3-ocdbt", "tensorflow/*", "torch/*dcp*", "trax/*shard*", "trax/*traject*"],
)  # fmt: skip
def test_a_real_checkpoint_goes_from_s3_to_s3_as_from_disk_to_disk(s3, tmp_path, pattern):
    case = min(CORPUS.glob(pattern))
    for key, content in snapshot(case).items():
        s3.put(f"old/{key}", content)
    source = source_of(case)
    format = ckport.convert(case / source, "x.pkl", dry_run=True).source_format
    to = format if format in ("alf", "dopamine", "npy", "trax", "trax-trajectories") else "pickle"
    to, transforms = ("apax", ["select model/params"]) if format == "apax" else (to, [])
    ckport.convert(case / source, tmp_path / "new", dst_format=to, transforms=transforms)
    report = ckport.convert(
        s3.at(f"old/{source}".removesuffix("/.")), s3.at("new"), dst_format=to, transforms=transforms
    )
    assert report.source_format == format
    written = {key: s3.get(key) for key in s3.names() if key.startswith("new")}
    # apax's configuration names the directory that it is in.
    assert written == {key: text.replace(bytes(tmp_path), s3.url.encode()) for key, text in snapshot(tmp_path).items()}


@pytest.mark.parametrize("name", ["a*[0-9] é", "what?x=1", "a#b", "a::b", "100%41"])
def test_a_name_is_never_a_glob_a_query_or_a_chain(s3, name):
    memory = fsspec.filesystem("memory")
    bystander = "a1 é.npz"
    s3.put(bystander, b"kept")
    memory.pipe_file(f"/{s3.bucket}/{bystander}", b"kept")
    for place in s3.at(f"{name}/{name}.npz"), f"memory://{s3.bucket}/{name}/{name}.npz":
        ckport.save({"old": floats(1)}, place)
        ckport.save(TREE, place, overwrite=True)
        assert same(ckport.load(place))
    assert sorted(s3.names()) == sorted([bystander, f"{name}/{name}.npz"])
    assert sorted(path.split("/", 2)[2] for path in memory.store if f"/{s3.bucket}/" in path) == sorted(s3.names())


def test_file_urls_and_other_file_systems_take_names_literally(tmp_path):
    ckport.save(TREE, f"file://{tmp_path}/a?b#c.npz")
    ckport.convert(f"file://{tmp_path}/a?b#c.npz", f"local://{tmp_path}/new/[x]?y.orbax")
    assert same(ckport.load(tmp_path / "new" / "[x]?y.orbax"))
    assert [each.name for each in (tmp_path / "new").iterdir()] == ["[x]?y.orbax"]


def test_a_file_and_a_directory_replace_each_other(s3):
    ckport.save({"old": floats(1)}, s3.at("x"), format="npz")
    ckport.save({"old": floats(2)}, s3.at("x"), format="orbax", overwrite=True)
    assert "x" not in s3.names()
    assert same(ckport.load(s3.at("x")), {"old": floats(2)})


def test_what_another_client_changes_is_seen(s3):
    place = s3.at("run")
    assert place.names() == []
    s3.put("run/a", b"1")
    assert place.names() == ["a"]
    s3.put("run/b", b"2")
    assert place.names() == ["a", "b"]
    for value in (1, 2):
        s3.put("x.safetensors", safetensors.numpy.save({"a": np.array([value])}))
        assert ckport.load(s3.at("x.safetensors"))["a"] == value


def test_a_mistyped_bucket_is_not_created(s3):
    with pytest.raises(ckport.Error, match=r"s3://no-such-bucket.*bucket does not exist"):
        ckport.save(TREE, ckport.Location("s3://no-such-bucket/x.npz", s3.options))
    assert "no-such-bucket" not in [each["Name"] for each in s3.boto.list_buckets()["Buckets"]]


@pytest.mark.parametrize("fault", ["drop", "lost", 503])
def test_every_kind_of_request_survives_a_fault(s3, fault):
    ckport.save({"old": floats(1)}, s3.at("x.npz"))
    turns = collections.defaultdict(lambda: iter([fault]))
    s3.fault = lambda request: next(turns[request.command, request.path], None)
    ckport.save(TREE, s3.at("x.npz"), overwrite=True)
    assert len(s3.faults) > 10
    assert s3.names() == ["x.npz"]
    assert same(np.load(io.BytesIO(s3.get("x.npz"))))


@pytest.mark.parametrize("fault", ["cut", "short", "drop", 503])
def test_a_short_or_failed_read_is_read_again(s3, fault):
    s3.put("x.safetensors", safetensors.numpy.save(TREE))
    turns = iter([fault] * 3)
    s3.fault = lambda request: next(turns, None) if "Range" in request.headers else None
    assert same(ckport.load(s3.at("x.safetensors")))
    assert len(s3.faults) == 3


def test_a_large_file_goes_in_parts_and_only_a_failed_part_is_sent_again(s3, monkeypatch):
    monkeypatch.setattr(s3_module, "_MOST_COPIED", 6 << 20)
    tree, turns = {"w": floats(9 << 18)}, iter([503, "drop"])
    s3.fault = lambda request: next(turns, None) if "partNumber=2" in request.path else None
    ckport.save(tree, s3.at("x.safetensors"))
    parts = [each for each in s3.log if "partNumber" in each.path and "x-amz-copy-source" not in each.headers]
    assert sorted(each.path.rpartition("partNumber=")[2][0] for each in parts) == ["1", "2", "2", "2"]
    assert same(safetensors.numpy.load(s3.get("x.safetensors")), tree)


def test_a_store_that_stays_down_is_given_up_and_is_not_taken_for_damage(s3):
    s3.fault = lambda request: 503
    with pytest.raises(ckport.Error, match=rf"{s3.url}/x.npz.*Gave up after {client.ATTEMPTS} attempts") as caught:
        ckport.load(s3.at("x.npz"))
    assert not isinstance(caught.value, ckport.Damaged)
    assert len(s3.log) == client.ATTEMPTS


def test_a_failed_upload_leaves_nothing(s3):
    s3.fault = lambda request: 403 if "partNumber=2" in request.path else None
    with pytest.raises(ckport.Error, match="cannot write"):
        ckport.save({"w": floats(9 << 18)}, s3.at("x.safetensors"))
    assert s3.names() == []
    assert not s3.boto.list_multipart_uploads(Bucket=s3.bucket).get("Uploads")


def test_credentials_reach_no_report_and_no_traceback(s3):
    place = ckport.Location(f"s3://{KEY}:{SECRET}@{s3.bucket}/x.npz", {"endpoint_url": s3.options["endpoint_url"]})
    texts = [repr(ckport.save(TREE, place))]
    assert all(KEY in each.headers["Authorization"] for each in s3.log)
    s3.fault = lambda request: 403 if request.command == "GET" else None  # the server quotes both
    for each in place, s3.at("x.npz"):
        with pytest.raises(ckport.Error, match="refused") as caught:
            ckport.load(each)
        texts += traceback.format_exception(caught.value)
    assert KEY not in "".join(texts)
    assert SECRET not in "".join(texts)


@pytest.mark.parametrize(
    ("url", "module", "extra"),
    [("s3://b/x", "s3fs", "s3"), ("gs://b/x", "gcsfs", "gs"), ("hf://a/b", "huggingface_hub", "hf"),
     ("https://127.0.0.1/x", "aiohttp", "http")],
)  # fmt: skip
def test_a_missing_client_gives_the_install_command(cli, monkeypatch, url, module, extra):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == module else find(name))
    monkeypatch.delitem(sys.modules, module, raising=False)
    monkeypatch.setattr(StoreEntry, "load", lambda _: pytest.fail("it would connect"))
    result = cli("inspect", url)
    assert result.status == 2
    assert f"pip install 'ckport[{extra}]'" in result.err


def test_inspect_and_subtree_fetch_little_of_a_large_file(s3, cli):
    tree = {f"w{n}": floats(1 << 18) for n in range(12)}
    archive = io.BytesIO()
    np.savez(archive, **tree)
    files = {"x.safetensors": safetensors.numpy.save(tree), "x.pkl": pickle.dumps(tree), "x.npz": archive.getvalue()}
    for name, content in files.items():
        s3.put(name, content)
        s3.reset()
        with ckport.open(s3.at(name)) as ckpt:
            assert len(ckpt.tensors) == 12
        assert sum(each.sent for each in s3.log) < len(content) / 20, name
        s3.reset()
        assert bits(ckport.load(s3.at(name), transforms=["subtree w7"])) == bits(tree["w7"])
        assert sum(each.sent for each in s3.log) < len(content) / 7, name


@pytest.mark.parametrize("dump", [safetensors.numpy.save, pickle.dumps])
def test_many_small_tensors_cost_few_requests(s3, dump):
    tree = {f"w{n}": np.full(64, n, np.float32) for n in range(5000)}
    s3.put("x", dump(tree))
    assert same(ckport.load(s3.at("x")), tree)
    assert len(s3.log) < 40


@pytest.mark.parametrize("order", ["forward", "backward", "shuffled"])
def test_read_ahead_gives_the_right_bytes_in_any_order_and_in_bounded_memory(order, monkeypatch):
    monkeypatch.setattr(reading, "_MOST_KEPT", 384)
    monkeypatch.setattr(reading, "_MOST_AHEAD", 64)
    content, fetched = np.random.default_rng(0).bytes(10_000_000), []

    def fetch(start, stop):
        fetched.append(stop - start)
        return content[start:stop]

    cache = reading.BlockCache()
    reader, offsets = reading.Reader(fetch, len(content), object(), cache), np.arange(0, len(content), 2000)
    offsets = {"forward": offsets, "backward": offsets[::-1], "shuffled": np.random.default_rng(0).permutation(offsets)}
    assert all(reader.pread(at, 2000) == content[at : at + 2000] for at in offsets[order].tolist())
    assert len(fetched) < (2500 if order == "shuffled" else 30)
    assert sum(fetched) < len(content) * (12 if order == "shuffled" else 1.01)
    assert sum(len(block.content) for block in cache.blocks.values()) < 6.3e6
