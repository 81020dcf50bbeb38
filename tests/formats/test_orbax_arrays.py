"""TensorStore writes OCDBT stores and zarr arrays, and judges what is read from them."""

import json
import pickle
import shutil
import subprocess
import sys
import tracemalloc

import fsspec
import numpy as np
import pytest
import tensorstore as ts

import ckport
from ckport_plugins.formats.common.crc32c import crc32c
from ckport_plugins.formats.orbax import ocdbt
from support import CORPUS, bits, floats

BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
ZSTD = {"name": "zstd"}


def zarr2(chunks, **more):
    return "zarr", {"chunks": chunks, "compressor": {"id": "zstd"}, **more}


def zarr3(chunks, codecs, **more):
    grid = {"name": "regular", "configuration": {"chunk_shape": chunks}}
    return "zarr3", {"chunk_grid": grid, "codecs": codecs, **more}


def sharded(inner, codecs=(BYTES, ZSTD), **more):
    return [{"name": "sharding_indexed", "configuration": {"chunk_shape": inner, "codecs": list(codecs), **more}}]


def list_arrays(directory, *names, **settings):
    value = {"value_type": "jax.Array", "skip_deserialize": False}
    tree = {name: {"key_metadata": [{"key": name, "key_type": 2}], "value_metadata": value} for name in names}
    (directory / "_METADATA").write_text(json.dumps({"tree_metadata": tree, **settings}))


def save(directory, array, encoding, *, in_ocdbt=False, region=..., **settings):
    store = {"driver": "ocdbt", "base": f"file://{directory}/"} if in_ocdbt else {"driver": "file"}
    spec = {"driver": encoding[0], "metadata": encoding[1]}
    spec["kvstore"] = {**store, "path": "w/" if in_ocdbt else f"{directory}/w/"}
    stored = ts.open(spec, create=True, shape=array.shape, dtype=array.dtype).result()
    stored[region] = array[region]
    list_arrays(directory, "w", **settings)
    return stored


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"max_decoded_node_bytes": 200, "max_inline_value_bytes": 12},
        {"max_decoded_node_bytes": 500, "compression": None, "version_tree_arity_log2": 1},
        {"manifest_kind": "numbered"},
    ],
)
def test_the_index_has_what_tensorstore_stored(tmp_path, config):
    store = ts.KvStore.open({"driver": "ocdbt", "base": f"file://{tmp_path}/", "config": config}).result()
    random = np.random.default_rng(0)
    for version in range(6):
        with ts.Transaction(atomic=True) as transaction:
            for number in random.integers(0, 400, 100):
                key = f"layer_{number % 7}.{number}/é"
                store.with_transaction(transaction)[key] = random.bytes(random.integers(0, 50 * version + 1))
        del store[key]
    index = ocdbt.read_index(ckport.Location(tmp_path))
    assert len(index) > 200
    assert {key: ocdbt.value_data(value).read() for key, value in index.items()} == {
        key: store[key] for key in store.list().result()
    }


@pytest.mark.parametrize("in_ocdbt", [False, True])
@pytest.mark.parametrize(
    "encoding",
    [
        zarr2([7, 6, 5]),
        zarr2([2, 4, 3]),
        zarr2([9, 9, 9], compressor=None),
        zarr2([3, 6, 2], compressor=None, dimension_separator="/"),
        zarr2([4, 1, 5], compressor={"id": "gzip"}),
        zarr2([4, 3, 5], compressor={"id": "zlib"}),
        zarr2([4, 4, 4], compressor={"id": "blosc"}),
        zarr2([4, 4, 4], order="F", dtype=">f4"),
        zarr3([3, 3, 3], [BYTES]),
        zarr3([3, 3, 3], [BYTES, {"name": "gzip"}], chunk_key_encoding={"name": "v2"}),
        zarr3([4, 6, 4], sharded([2, 3, 2])),
        zarr3([4, 6, 4], sharded([2, 3, 2], [BYTES])),
        zarr3([4, 6, 4], sharded([2, 3, 2], index_location="start")),
        zarr3([4, 6, 4], sharded([2, 3, 2], [BYTES, {"name": "crc32c"}])),
        zarr3([4, 4, 4], [{"name": "transpose", "configuration": {"order": [2, 0, 1]}}, BYTES, ZSTD]),
    ],
)
def test_any_grid_and_codec_gives_the_array(tmp_path, encoding, in_ocdbt):
    save(tmp_path, floats(7, 6, 5), encoding, in_ocdbt=in_ocdbt)
    assert bits(ckport.load(tmp_path)["w"]) == bits(floats(7, 6, 5))


@pytest.mark.filterwarnings("ignore::ckport.Note")
@pytest.mark.parametrize("fill", [0, 2.5, "NaN"])
def test_chunks_that_an_older_writer_left_out_have_the_fill_value(tmp_path, fill):
    stored = save(
        tmp_path,
        floats(8, 4),
        zarr3([4, 4], sharded([2, 2]), fill_value=fill, data_type="float32"),
        region=np.s_[:2, :2],
    )
    assert bits(ckport.load(tmp_path)["w"]) == bits(stored.read().result())


@pytest.mark.parametrize("encoding", [zarr2([2, 4]), zarr3([2, 4], sharded([2, 4]))])
@pytest.mark.parametrize("in_ocdbt", [False, True])
def test_a_missing_chunk_is_an_error(tmp_path, encoding, in_ocdbt):
    save(tmp_path, floats(4, 4), encoding, in_ocdbt=in_ocdbt, region=0, store_array_data_equal_to_fill_value=True)
    with pytest.raises(ckport.Damaged, match=r"the chunk .*w/(1\.0|c/1/0) is missing"):
        ckport.load(tmp_path)


def test_the_recipe_of_an_array_holds_none_of_its_elements(tmp_path):
    encoding = zarr3([256, 256], [BYTES, ZSTD], fill_value=2, data_type="float32")
    stored = save(tmp_path, floats(512, 512), encoding, region=np.s_[:256])
    with ckport.open(tmp_path) as ckpt:
        recipe = pickle.dumps(ckpt["w",])
    assert len(recipe) < 4000 and bits(pickle.loads(recipe).numpy()) == bits(stored.read().result())


def test_a_giant_array_with_no_data_is_refused(tmp_path):
    (source := tmp_path / "in").mkdir()
    spec = {"driver": "zarr3", "kvstore": f"file://{source}/w/", "metadata": zarr3([1 << 40], [BYTES])[1]}
    ts.open(spec, create=True, shape=[1 << 40], dtype="float32").result()
    list_arrays(source, "w")
    with pytest.raises(ckport.Error, match="CKPORT_MAX_BROADCAST"):
        ckport.convert(source, tmp_path / "out.safetensors")


@pytest.mark.parametrize("chunks", [[4096, 2048], [2048, 512]])
def test_a_large_array_streams_however_well_it_compresses(tmp_path, chunks):
    (source := tmp_path / "in").mkdir()
    array = np.zeros((4096, 2048), np.float32)
    array[-1] = floats(2048)
    save(source, array, zarr2(chunks), in_ocdbt=True)
    tracemalloc.start()
    ckport.convert(source, tmp_path / "out.safetensors")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < array.nbytes // 2
    assert np.array_equal(ckport.load(tmp_path / "out.safetensors")["w"], array)


def test_a_changed_bit_in_the_index_is_an_error(case):
    source = case("orbax/v0.12-train-state") / "ckpt"
    for file in [source / "manifest.ocdbt", *(source / "d").iterdir()]:
        content = file.read_bytes()
        file.write_bytes(content[:20] + bytes([content[20] ^ 1]) + content[21:])
        with pytest.raises(ckport.Damaged, match=f"{file.name} does not match its checksum"):
            ckport.load(source)
        file.write_bytes(content)


@pytest.mark.parametrize("newer", [False, True])
def test_a_data_file_outside_the_checkpoint_is_not_read(tmp_path, monkeypatch, newer):
    source = tmp_path / "in"
    config = {"compression": None}
    spec = {"driver": "ocdbt", "base": f"file://{source}/", "config": config, "btree_node_data_prefix": "xx/out/"}
    ts.KvStore.open(spec).result()["w/.zarray"] = b"{}"
    list_arrays(source, "w")
    shutil.move(source / "xx/out", tmp_path / "out")
    manifest = (source / "manifest.ocdbt").read_bytes()[:-4].replace(b"xx/out/", b"../out/")
    (source / "manifest.ocdbt").write_bytes(manifest + crc32c(manifest).to_bytes(4, "little"))
    monkeypatch.setattr(ocdbt, "_VERSION", -newer)
    with pytest.raises(ckport.Error, match="Invalid key" if newer else "leads outside"):
        ckport.load(source)


def test_tensorstore_takes_over_for_a_newer_index_on_a_local_disk(monkeypatch):
    source = CORPUS / "orbax/v0.12-train-state/ckpt"
    fsspec.filesystem("memory").put(str(source), "/newer-index", recursive=True)
    with ckport.open(source) as expected:
        assert not ckport.diff("memory://newer-index", expected)
        monkeypatch.setattr(ocdbt, "_VERSION", -1)
        assert not ckport.diff(source, expected)
    with pytest.raises(ckport.Error, match="only on a local disk"):
        ckport.open("memory://newer-index")


def test_a_plain_conversion_imports_no_heavy_library(tmp_path):
    program = (
        "import sys, ckport; ckport.convert(*sys.argv[1:]);"
        "print(sorted({'numpy', 'tensorstore', 'fsspec', 'yaml', 'h5py'} & set(sys.modules)))"
    )
    arguments = [CORPUS / "orbax/v0.12-train-state/ckpt", tmp_path / "out.orbax"]
    assert subprocess.check_output([sys.executable, "-c", program, *arguments], text=True) == "[]\n"


@pytest.mark.parametrize("encoding", [zarr2([2, 4]), zarr3([2, 4], [BYTES])])
def test_a_checkpoint_that_is_replaced_after_opening_is_an_error(tmp_path, encoding):
    for name, seed in (("in", 0), ("new", 1)):
        (tmp_path / name).mkdir()
        save(tmp_path / name, floats(4, 4, seed=seed), encoding)
    with ckport.open(tmp_path / "in") as ckpt:
        (tmp_path / "in").rename(tmp_path / "old")
        (tmp_path / "new").rename(tmp_path / "in")
        with pytest.raises(ckport.Error, match="changed while it was being read"):
            ckpt["w",].numpy()


def test_a_missing_chunk_fails_only_its_own_tensor_even_if_it_appears_later(tmp_path):
    ckport.save({"v": floats(2), "w": floats(3)}, source := tmp_path / "in.orbax", format="orbax ocdbt=false")
    (source / "w/0").rename(tmp_path / "aside")
    with ckport.open(source) as ckpt:
        (tmp_path / "aside").rename(source / "w/0")
        assert bits(ckpt["v",].numpy()) == bits(floats(2))
        with pytest.raises(ckport.Damaged, match=r"the chunk .*w/0 is missing"):
            ckpt["w",].numpy()
