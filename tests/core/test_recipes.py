"""Random chains of rearrangements and functions against NumPy, with so little memory that every path is taken."""

import itertools
import json
import pickle
import zlib

import numpy as np
import pytest
import safetensors.numpy
import tensorstore
import torch

import chains
import ckport
from ckport import Damaged, Data, Tensor
from ckport._io import local, scheduler
from ckport._ir import data, spool
from ckport._ir.recipes import blocks, computing, copying, gather, planning, tiles
from support import bits


@pytest.fixture
def tiny(monkeypatch):
    """Makes tensors of a few kB take the paths that those of gigabytes do."""
    for module in (data, computing, planning, tiles):
        monkeypatch.setattr(module, "CHUNK", 64)
    for module, name, value in [
        (data, "PIECE", 256),
        (scheduler, "PIECE", 256),
        (scheduler, "SMALL", 32),
        (gather, "TILE", 512),
        (copying, "SLAB", 128),
        (copying, "_GAP", 8),
        (copying, "_TILE", 2),
        (copying, "_NARROW", 2),
        (data, "TINY", 0),
        (blocks, "TINY", 0),
        (blocks, "_SHORTEST_RUN", {data.Access.LOCAL: 32, data.Access.COSTLY: 64}),
        (blocks, "_SMALLEST_PART", 0),
        (tiles, "_STREAM", 64),
        (tiles, "_SMALL_TILE", 128),
    ]:
        monkeypatch.setattr(module, name, value)


class Counted:
    """Stored bytes, and how many of them have been read."""

    stride, reach = 48, 0

    def __init__(self, content, is_local):
        self.content, self.is_local, self.count = content, is_local, []

    def pread(self, offset, size):
        self.count.append(size)
        return self.content[offset : offset + size]

    def pread_into(self, offset, out):
        return False


def stored(rng, array, files):
    """The array's bytes as a range, a remote range, a range with a checksum, or a stream."""
    kind, content = rng.integers(4), array.tobytes()
    files.append(Counted(content, is_local=kind != 1))
    whole = data.Range(files[-1], 0, len(content))
    if kind == 3:
        return Data.stream(whole.size, whole.chunks)
    return whole.checked(zlib.crc32(content), "it") if kind == 2 else whole


def source(rng, files):
    """A tensor that is stored plainly, in another order of its axes, or in chunks; and its array."""
    shape = rng.choice([2, 3, 4, 6, 7, 12], rng.integers(1, 5)).tolist()
    array = rng.integers(100, size=shape).astype(rng.choice(["int16", "int32"]))
    kind, dtype = rng.integers(3), array.dtype.name
    if kind == 0:
        return Tensor(dtype, shape, stored(rng, array, files)), array
    if kind == 1:
        order = rng.permutation(array.ndim)
        other = np.ascontiguousarray(array.transpose(order))
        strides = [stride // array.itemsize for stride in other.transpose(np.argsort(order)).strides]
        return Tensor.from_range(stored(rng, other, files), 0, dtype, shape, strides=strides), array
    steps = [-(-size // int(rng.integers(1, 4))) for size in shape]
    pieces = []
    for start in itertools.product(*(range(0, size, step) for size, step in zip(shape, steps, strict=True))):
        chunk = array[tuple(slice(first, first + step) for first, step in zip(start, steps, strict=True))]
        pieces.append((start, Tensor(dtype, chunk.shape, stored(rng, chunk, files))))
    whole = Tensor.from_pieces(dtype, shape, pieces)
    return Tensor(dtype, shape, Data.later(whole.nbytes, lambda: whole.data)), array


def scheduled(tensors, tile):
    """The bytes of each tensor, read together and in ranges, as a conversion reads them."""
    planner = scheduler.Scheduler()
    planner._plan = planning.Plan(tile)
    with planner:
        planner.add(tensors)
        return [
            b"".join(chunk for start, stop in planner.ranges(each) for chunk in planner.buffers(each, start, stop))
            for each in tensors
        ]


@pytest.mark.parametrize("seeds", range(0, 600, 100))
def test_any_chain_agrees_with_numpy(tiny, monkeypatch, seeds):
    monkeypatch.setattr(blocks, "_SMALLEST_PART", seeds % 200)
    for seed in range(seeds, seeds + 100):
        rng = np.random.default_rng(seed)
        start = source(rng, [])
        results = [chains.chain(rng, *start) for _ in range(rng.integers(1, 3))]
        tensor, array = results[0]
        low, high = sorted(rng.integers(array.nbytes + 1, size=2).tolist())
        wanted = [each.tobytes() for _, each in results]
        assert scheduled([each for each, _ in results], int(rng.choice([64, 512, 4096]))) == wanted, seed
        assert bits(tensor.numpy()) == bits(array), seed
        assert tensor.data.read(low, high) == wanted[0][low:high], seed
        if seed % 10 == 0:
            assert pickle.loads(pickle.dumps(tensor)).data.read() == wanted[0], seed


@pytest.mark.parametrize("seeds", range(0, 400, 100))
def test_any_chain_reads_its_source_once_and_passes_a_temporary_file_at_most_once(tiny, monkeypatch, seeds):
    spooled, append = [], spool.append
    monkeypatch.setattr(spool, "append", lambda chunk: spooled.append(len(chunk)) or append(chunk))
    for seed in range(seeds, seeds + 100):
        rng, files = np.random.default_rng(seed), []
        tensor, array = source(rng, files)
        result, wanted = chains.chain(rng, tensor, array, chains.MOVES)
        spooled.clear()
        assert scheduled([result], 512) == [wanted.tobytes()], seed
        assert sum(sum(file.count) for file in files) <= 1.1 * array.nbytes, seed
        assert sum(spooled) <= array.nbytes, seed


def test_shards_are_merged_without_a_temporary_file(tiny, monkeypatch):
    monkeypatch.setattr(spool, "append", lambda _: pytest.fail("it needs none"))
    array = np.arange(64 * 64, dtype="i4").reshape(64, 64)

    def shard(row, column):
        content = array[row : row + 32, column : column + 16].tobytes()
        return (row, column), Tensor("int32", (32, 16), Data.stream(len(content), lambda: [content]))

    tensor = Tensor.from_pieces(
        "int32", (64, 64), [shard(row, column) for row in (0, 32) for column in range(0, 64, 16)]
    )
    assert scheduled([tensor], 512) == [array.tobytes()]


@pytest.mark.parametrize("axis", [1, 2])
def test_thousands_of_thin_slices_cost_few_writes(monkeypatch, axis):
    writes, append = [], spool.append
    monkeypatch.setattr(spool, "append", lambda chunk: writes.append(1) or append(chunk))
    array = np.moveaxis(np.arange(1000 * 16 * 16, dtype="i4").reshape(1000, 16, 16), 0, axis).copy()
    stack = Tensor.from_array(array)
    found = scheduled([stack.slice(axis, index, index + 1) for index in range(1000)], 1 << 19)
    assert found == [array.take(index, axis).tobytes() for index in range(1000)]
    assert len(writes) < 200


@pytest.mark.parametrize("seed", range(30))
def test_a_wrong_checksum_is_found_through_any_chain(tiny, seed):
    rng, array = np.random.default_rng(seed), np.arange(7 * 12 * 6, dtype="i4").reshape(7, 12, 6)
    damaged = Data.of(array.tobytes()).checked(zlib.crc32(array) ^ 1, "it")
    tensor, _ = chains.chain(rng, Tensor("int32", array.shape, damaged), array)
    with pytest.raises(Damaged, match="checksum"):
        scheduled([tensor], 512)


def test_a_function_sees_only_the_elements_that_are_kept():
    def refusing(block):
        assert block.max() < 100
        return block

    array = np.int32([[1, 100, 100], [2, 100, 100]])
    part = Tensor.from_function(refusing, Tensor.from_array(array), elementwise=True)
    assert Tensor.concat([part, Tensor.from_array(array)]).slice(1, 0, 1).numpy().tolist() == [[1], [2], [1], [2]]


def as_zstd_chunks(array, directory):
    metadata = {"chunks": [40, 5, 300], "compressor": {"id": "zstd"}}
    spec = {"driver": "zarr", "kvstore": f"file://{directory}/in/w", "metadata": metadata}
    tensorstore.open(spec, create=True, dtype=array.dtype, shape=array.shape).result().write(array).result()
    entry = {
        "key_metadata": [{"key": "w", "key_type": 2}],
        "value_metadata": {"value_type": "jax.Array", "skip_deserialize": False},
    }
    (directory / "in/_METADATA").write_text(json.dumps({"tree_metadata": {"w": entry}, "use_ocdbt": False}))
    return directory / "in"


def as_deflated(array, directory):
    np.savez_compressed(directory / "in.npz", w=array)
    return directory / "in.npz"


def as_strided(array, directory):
    torch.save({"w": torch.from_numpy(array.transpose(2, 0, 1).copy()).permute(1, 2, 0)}, directory / "in.pt")
    return directory / "in.pt"


@pytest.mark.parametrize("save", [as_zstd_chunks, as_deflated, as_strided, "s3"])
def test_chains_over_real_files_agree_with_numpy_in_a_tiny_budget(tmp_path, s3, save):
    array = np.random.default_rng(0).integers(50, size=(96, 12, 1000), dtype="i2")
    if save == "s3":
        s3.put("in.safetensors", safetensors.numpy.save({"w": array}))
    place = s3.at("in.safetensors") if save == "s3" else save(array, tmp_path)
    for seed in range(6):
        wanted = {}

        def transform(ckpt, seed=seed, wanted=wanted):
            rng = np.random.default_rng(seed)
            results = {name: chains.chain(rng, ckpt["w",], array, most=4) for name in "ab"}
            wanted.update({name: each for name, (_, each) in results.items()})
            return ckpt.replace({(name,): each.reshape(each.shape) for name, (each, _) in results.items()})

        ckport.convert(place, tmp_path / "out.safetensors", transforms=[transform], memory=1, overwrite=True)
        found = safetensors.numpy.load_file(tmp_path / "out.safetensors")
        assert {name: bits(each) for name, each in found.items()} == {name: bits(each) for name, each in wanted.items()}


@pytest.mark.parametrize("to", ["safetensors", "orbax compress=zstd"])
@pytest.mark.parametrize("spec", ["transpose 2,0,1", "unstack-layers w w{} axis=1"])
@pytest.mark.parametrize("save", [as_zstd_chunks, as_deflated, as_strided])
def test_a_port_reads_a_real_file_once(tmp_path, monkeypatch, save, spec, to):
    place = save(np.random.default_rng(0).integers(1 << 15, size=(96, 12, 4000), dtype="i2"), tmp_path)
    size = sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file())
    count, read = [], local._pread
    monkeypatch.setattr(local, "_pread", lambda fd, size, offset: count.append(size) or read(fd, size, offset))
    monkeypatch.setattr(local.LocalReader, "pread_into", lambda *_: False)
    ckport.convert(place, tmp_path / "out", transforms=[spec], dst_format=to, memory=1, verify=False)
    assert 0.9 * size < sum(count) < 1.15 * size
