"""Many connections for one file, within the memory budget and without fetching what is not wanted."""

import gzip
import io
import json
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
import zstandard

import ckport
from ckport._io import uploads
from ckport._io.read_ahead import ReadAhead
from ckport._io.scheduler import Scheduler
from ckport_plugins.formats import safetensors as safetensors_format
from ckport_plugins.stores import gcs as gcs_module
from ckport_plugins.stores import parts, reading
from ckport_plugins.stores import s3 as s3_module
from servers import Crowd, bucket, gcs, serving  # noqa: F401
from support import bits, floats

# ruff: noqa: F811

STRIDE = 1 << 19
TREE = {"w": np.random.default_rng(0).random((1024, 2048), np.float32)}


@pytest.fixture(autouse=True)
def small_requests(monkeypatch):
    """So that a few megabytes make many."""
    monkeypatch.setattr(reading.Reader, "stride", STRIDE)
    monkeypatch.setattr(reading, "_MOST_AHEAD", 4)
    monkeypatch.setattr(parts, "PART", STRIDE)
    monkeypatch.setattr(s3_module, "PART", STRIDE)
    monkeypatch.setattr("moto.s3.models.S3_UPLOAD_PART_MIN_SIZE", 1)


def is_large_read(request):
    first, _, last = request.headers.get("Range", "").removeprefix("bytes=").partition("-")
    return bool(last) and int(last) - int(first) > STRIDE // 2


def is_part(request):
    return "partNumber" in request.path and "x-amz-copy-source" not in request.headers


def fetched(server):
    return sum(each.sent for each in server.log)


def archive(save):
    save(file := io.BytesIO(), **TREE)
    return file.getvalue()


SOURCES = {
    "plain": lambda: safetensors.numpy.save(TREE),
    "checksummed": partial(archive, np.savez),
    "deflated": partial(archive, np.savez_compressed),
    "gzipped": lambda: gzip.compress(pickle.dumps(TREE), 1),
}


@pytest.mark.parametrize(
    ("kind", "transforms", "wanted"),
    [
        *((kind, [], TREE["w"]) for kind in SOURCES),
        ("plain", ["transpose 1,0"], TREE["w"].T),
        ("deflated", ["transpose 1,0", "cast float16"], TREE["w"].T.astype("f2")),
    ],
)
def test_one_tensor_is_fetched_once_over_many_connections(tmp_path, kind, transforms, wanted):
    (tmp_path / "x").write_bytes(content := SOURCES[kind]())
    with serving(tmp_path) as web:
        web.crowd = Crowd(is_large_read, 10)
        ckport.convert(f"{web.url}/x", tmp_path / "y.safetensors", transforms=transforms)
    assert bits(safetensors.numpy.load_file(tmp_path / "y.safetensors")["w"]) == bits(wanted)
    assert web.crowd.most >= 10
    assert fetched(web) < (1.6 if kind == "gzipped" else 1.05) * len(content)  # that is sniffed from its start first


def test_compressed_chunks_are_fetched_side_by_side_in_the_order_of_use(tmp_path):
    def decoded(packed):
        yield zstandard.decompress(packed.read())

    rows = [zstandard.compress(row.tobytes()) for row in np.split(TREE["w"], 16)]
    (tmp_path / "chunks").write_bytes(b"".join(reversed(rows)))
    with serving(tmp_path) as web:
        data, chunks = ckport.Location(f"{web.url}/chunks").data(), []
        for row in rows:
            chunks.append(ckport.Data.stream(STRIDE, partial(decoded, data.slice(data.size - len(row)))))
            data = data.slice(0, data.size - len(row))
        web.crowd = Crowd(is_large_read, 10)
        tensor = ckport.Tensor("float32", TREE["w"].shape, ckport.Data.join(chunks))
        ckport.save({"w": tensor}, tmp_path / "y.npz")
    assert bits(np.load(tmp_path / "y.npz")["w"]) == bits(TREE["w"])
    assert web.crowd.most >= 10


def test_from_store_to_store_both_sides_have_many_connections(s3, tmp_path):
    tree = {f"w{n}": row for n, row in enumerate(np.split(TREE["w"], 16))}
    safetensors.numpy.save_file(tree, tmp_path / "x.safetensors")
    with serving(tmp_path) as web:
        web.crowd, s3.crowd = Crowd(is_large_read, 10), Crowd(is_part, 8)
        ckport.convert(f"{web.url}/x.safetensors", s3.at("y.npz"))
    assert min(web.crowd.most, s3.crowd.most) >= 8
    found = np.load(io.BytesIO(s3.get("y.npz")))
    assert all(bits(found[name]) == bits(row) for name, row in tree.items())


def test_the_copy_that_publishes_a_large_file_is_made_of_many_at_once(s3, monkeypatch):
    monkeypatch.setattr(s3_module, "_MOST_COPIED", STRIDE)
    s3.crowd = Crowd(lambda request: "x-amz-copy-source" in request.headers, 10)
    ckport.save(TREE, s3.at("x.safetensors"))
    assert s3.crowd.most >= 10
    assert s3.get("x.safetensors") == safetensors.numpy.save(TREE)


def test_gcs_gets_a_large_file_as_parts_and_keeps_none(gcs, monkeypatch):
    monkeypatch.setattr(gcs_module, "_MOST_JOINED", 3)
    gcs.crowd = Crowd(lambda request: int(request.headers.get("Content-Length", 0)) > STRIDE, 10)
    ckport.save(TREE, gcs.at("x.safetensors"))
    assert gcs.crowd.most >= 10
    assert gcs.names() == ["x.safetensors"]
    assert gcs.get("x.safetensors") == safetensors.numpy.save(TREE)


@pytest.mark.parametrize("count", [1 << 16, 1 << 19])  # with one request, and in parts
def test_a_tensor_that_the_store_vouches_for_is_not_read_back(bucket, count):
    assert ckport.save({"w": floats(count)}, bucket.at("x.safetensors")).verified
    assert fetched(bucket) < 2 * count


def test_a_store_whose_tags_are_no_checksums_vouches_for_nothing(s3, monkeypatch):
    def answer(request, body, real=s3.answer):
        status, headers, content = real(request, body)
        return status, headers | ({"ETag": '"opaque"'} if request.command in ("GET", "HEAD") else {}), content

    monkeypatch.setattr(s3, "answer", answer)
    ckport.save({"w": floats(1 << 19)}, s3.at("x.safetensors"))
    assert fetched(s3) > 1 << 21


def test_bytes_that_change_on_their_way_to_the_store_are_found(bucket, monkeypatch):
    def answer(request, body, real=bucket.answer):
        return real(request, body.replace(b"\x07" * 8, b"\x08" * 8, 1))

    monkeypatch.setattr(bucket, "answer", answer)
    with pytest.raises(ckport.Error, match="'w' has different bytes"):
        ckport.save({"w": np.full(1 << 21, 7, "u1")}, bucket.at("x.safetensors"))
    assert bucket.names() == []


def test_a_header_that_points_at_another_tensor_is_found_though_the_store_vouches(s3, monkeypatch):
    def swapped(header, **options):
        return json.dumps({"a": header["b"], "b": header["a"]}, **options)

    monkeypatch.setattr(safetensors_format, "json", SimpleNamespace(dumps=swapped))
    with pytest.raises(ckport.Error, match="'a' has different bytes"):
        ckport.save({"a": floats(1 << 17), "b": floats(1 << 17, seed=1)}, s3.at("x.safetensors"))


def test_parts_that_outgrow_the_memory_wait_in_temporary_files(s3, monkeypatch):
    monkeypatch.setattr(s3_module, "_EQUAL_PARTS", 2)
    monkeypatch.setattr(s3_module, "_GROWTH", 1)
    monkeypatch.setattr(parts, "_MOST_SPOOLED", STRIDE)
    kinds, send, turns = [], s3_module._Multipart.send_part, iter([503])
    monkeypatch.setattr(s3_module._Multipart, "send_part", lambda *it: kinds.append(type(it[2])) or send(*it))
    s3.fault = lambda request: next(turns, None) if "partNumber=4" in request.path else None
    ckport.save(TREE, s3.at("x.safetensors"))
    assert (len(kinds), kinds.count(io.BytesIO), s3.faults) == (6, 2, [503])
    assert s3.get("x.safetensors") == safetensors.numpy.save(TREE)


def test_a_temporary_file_that_changes_a_part_is_found(s3, monkeypatch):
    class Faulty(io.BufferedRandom):
        def write(self, chunk):
            return super().write(bytes(len(chunk)))

    monkeypatch.setattr(s3_module, "_EQUAL_PARTS", 2)
    monkeypatch.setattr(s3_module, "_GROWTH", 1)
    monkeypatch.setattr(parts.tempfile, "TemporaryFile", lambda **_: Faulty(io.BytesIO()))
    with pytest.raises(ckport.Error, match="temporary file gave back different bytes"):
        ckport.save(TREE, s3.at("x.safetensors"))
    assert s3.names() == []


def test_ten_thousand_parts_hold_the_largest_object(monkeypatch):
    monkeypatch.undo()
    sizes, sent = [], 0
    while sent < 5 << 40:
        sizes.append(s3_module._Multipart.part_size(None, len(sizes), sent))
        sent += sizes[-1]
    assert len(sizes) <= 10_000
    assert 5 << 20 <= min(sizes) <= max(sizes) <= 5 << 30


@pytest.mark.parametrize(("memory", "at_once"), [(1, 1), (160_000_000, 2), (256_000_000, 7), (1_000_000_000, 39)])
def test_the_memory_decides_how_many_parts_are_sent_at_once(memory, at_once, monkeypatch):
    started, go, finish_one = [], threading.Event(), uploads.Uploads._finish_one
    monkeypatch.setattr(uploads.Uploads, "_finish_one", lambda self: go.set() or finish_one(self))
    with Scheduler(memory=memory) as scheduler:
        while not go.is_set():
            started.append(scheduler.in_background(1 << 23, go.wait))
    assert len(started) - 1 == at_once


class File:
    """Stands for an open remote file."""

    stride = 1 << 20

    def __init__(self, content):
        self.requests, self.reader = [], SimpleNamespace(pread=self._fetch)
        self.content, self.pread = content, self._fetch

    def _fetch(self, offset, size):
        self.requests.append(size)
        return self.content[offset : offset + size]


@pytest.mark.parametrize("order", ["told", "backward", "shuffled", "twice", "threads", "a little of each"])
def test_reading_ahead_gives_the_right_bytes_and_wastes_little_in_any_order(order):
    rng, memory = random.Random(0), 4 << 20
    file, edges = File(rng.randbytes(64 << 20)), sorted(rng.sample(range(64 << 20), 200))
    ranges = [pair for pair in pairwise(edges) if rng.random() < 0.8]
    reads = {
        "backward": ranges[::-1],
        "shuffled": rng.sample(ranges, len(ranges)),
        "twice": ranges * 2,
        "a little of each": [(start, min(stop, start + 300_000)) for start, stop in ranges],
    }.get(order, ranges)

    def read(extent):
        assert file.pread(extent[0], extent[1] - extent[0]) == file.content[slice(*extent)]
        assert sum(segment.size for segment in tuple(ahead._held)) <= memory

    with ReadAhead(memory) as ahead, ThreadPoolExecutor(4 if order == "threads" else 1) as pool:
        for extent in ranges:
            ahead.expect(file, *extent)
        list(pool.map(read, reads))
    wanted = sum(stop - start for start, stop in reads)
    assert sum(file.requests) <= (1.05 * wanted if order == "told" else 1.15 * wanted + 3 * memory)


def test_large_tensors_that_are_written_out_of_turn_are_still_fetched_ahead():
    file, size, asked = File(bytes(128 << 20)), 4 << 20, threading.current_thread()
    starts, own = range(0, len(file.content), size), []
    file.reader.pread = lambda *extent: own.append(threading.current_thread() is asked) or file._fetch(*extent)
    with ReadAhead(8 << 20) as ahead:
        for start in starts:
            ahead.expect(file, start, start + size)
        for start in [*starts[::2], *starts[1::2]]:  # as safetensors takes the wider dtype first
            for at in range(start, start + size, file.stride):
                file.pread(at, file.stride)
    assert sum(own) < len(own) / 5
    assert sum(file.requests) < 1.2 * len(file.content)


def test_more_memory_means_more_connections(tmp_path):
    (tmp_path / "x").write_bytes(SOURCES["plain"]())
    most = {}
    for memory in (20 << 20, 80 << 20):
        with serving(tmp_path) as web, ckport.open(f"{web.url}/x") as ckpt:
            web.crowd = Crowd(is_large_read, 10)
            with Scheduler(ckpt.values(), memory) as scheduler:
                next(scheduler.buffers(ckpt["w",]))
        most[memory] = web.crowd.most
    assert 2 <= most[20 << 20] <= 4 < 10 <= most[80 << 20]


def test_a_tie_that_is_written_twice_is_fetched_ahead_twice(s3):
    s3.put("x", SOURCES["plain"]())
    with ckport.open(s3.at("x")) as ckpt, Scheduler(ckpt.values()) as scheduler:
        for _ in range(2):
            s3.crowd = Crowd(is_large_read, 10)
            assert b"".join(scheduler.buffers(ckpt["w",])) == TREE["w"].tobytes()
            assert s3.crowd.most >= 10


def test_what_lies_between_the_wanted_tensors_is_not_fetched(tmp_path):
    tree = {f"{n}.{kind}": floats(size, seed=n) for n in range(8) for kind, size in [("b", 1 << 16), ("w", 1 << 17)]}
    safetensors.numpy.save_file(tree, tmp_path / "x")
    with serving(tmp_path) as web:
        found = ckport.load(f"{web.url}/x", transforms=["select *.b"])
    assert [bits(each) for each in found.values()] == [bits(tree[f"{n}.b"]) for n in range(8)]
    assert fetched(web) < 1.2 * 8 * (1 << 18)


def test_a_request_that_fails_ahead_of_its_reader_fails_the_conversion(tmp_path, no_pauses):
    (tmp_path / "x").write_bytes(SOURCES["plain"]())
    with serving(tmp_path) as web, pytest.raises(ckport.Error, match="403"):
        web.fault = lambda request: 403 if request.headers["Range"].startswith(f"bytes={9 * STRIDE}-") else None
        ckport.convert(f"{web.url}/x", tmp_path / "y.npz")
    assert [each.name for each in tmp_path.iterdir()] == ["x"]
    assert not [each for each in threading.enumerate() if each.name.startswith("ckport")]
