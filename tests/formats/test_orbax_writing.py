"""The OCDBT stores and chunks that ckport writes. TensorStore and Orbax judge."""

import math
import os
import subprocess
import sys
from functools import partial

import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore as ts
from hypothesis import given
from hypothesis import strategies as st

import ckport
from ckport import Data, Tensor
from ckport_plugins.formats.orbax import chunking, indexing
from support import bits, floats, snapshot

ENCODINGS = ["", "shard=1MB", "compress=zstd shard=1MB", "ocdbt=false", "ocdbt=false compress=zstd"]
#: Padded at the end, padded for each index of a short axis, flat, in exact chunks, and in one.
TREE = {"prime": floats(1009, 512), "layers": floats(3, 523, 256), "flat": floats(300_007), "even": floats(512, 512)}
TREE |= {"small": floats(2, 3), "rank0": np.array(7, "i2")}
ON_A_MESH = """
import sys, jax, numpy as np, orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

expected, mesh = np.load(sys.argv[1]), Mesh(np.reshape(jax.devices(), (4, 2)), ("x", "y"))
for path in sys.argv[2:]:
    for spec in (P(("x", "y")), P(None, ("x", "y")), P("x", "y")):
        sharding = NamedSharding(mesh, spec)
        target = {name: jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=sharding) for name, w in expected.items()}
        for name, found in ocp.StandardCheckpointer().restore(path, target).items():
            assert found.sharding == sharding and np.array_equal(found, expected[name]), (path, spec, name)
print("restored")
"""


def exactly(tree):
    return {name: bits(leaf) for name, leaf in tree.items()}


def store_at(directory):
    return ts.KvStore.open({"driver": "ocdbt", "base": f"file://{directory}/"}).result()


def convert_counting(tmp_path, options, **arguments):
    """Write TREE from tensors that come only from start to end. Returns the report, and the size of each read."""
    reads = []

    def chunks(array):
        reads.append(array.nbytes)
        yield array.tobytes()

    def stream(_):
        data = {name: Data.stream(array.nbytes, partial(chunks, array)) for name, array in TREE.items()}
        return ckport.Checkpoint({(name,): Tensor(w.dtype.name, w.shape, data[name]) for name, w in TREE.items()})

    np.savez(source := tmp_path / "in.npz", w=floats(1))
    return ckport.convert(
        source, tmp_path / "out", transforms=[stream], dst_format=f"orbax {options}", **arguments
    ), reads


@pytest.mark.parametrize("options", ENCODINGS)
def test_orbax_and_ckport_read_each_encoding(tmp_path, options):
    ckport.save(TREE | {"step": 3, "name": "run"}, tmp_path / "out", format=f"orbax {options}")
    for found in (ocp.PyTreeCheckpointer().restore(tmp_path / "out"), ckport.load(tmp_path / "out")):
        assert (found.pop("step"), found.pop("name")) == (3, "run")
        assert exactly(found) == exactly(TREE)
    assert (tmp_path / "out/manifest.ocdbt").exists() == ("ocdbt=false" not in options)


def test_orbax_restores_onto_a_mesh_by_rows_and_by_columns(tmp_path):
    np.savez(tmp_path / "in.npz", matrix=floats(1048, 512), layers=floats(8, 520, 256), small=floats(8, 8))
    for name, options in (("plain", ""), ("zstd", "compress=zstd")):
        ckport.convert(tmp_path / "in.npz", tmp_path / name, dst_format=f"orbax shard=2MB {options}")
    command = [sys.executable, "-c", ON_A_MESH, *(tmp_path / name for name in ("in.npz", "plain", "zstd"))]
    environment = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=8"}
    assert subprocess.check_output(command, env=environment, text=True) == "restored\n"


@pytest.mark.parametrize(
    ("shape", "part"),
    [((2048, 1024), np.s_[256:512]), ((4001, 1024), np.s_[500:1000]), ((4, 1024, 512), np.s_[:, 128:256])],
)
def test_a_host_fetches_about_its_share(tmp_path, shape, part):
    def bytes_read():
        (metric,) = ts.experimental_collect_matching_metrics("/tensorstore/kvstore/file/bytes_read", True)
        return metric["values"][0]["value"]

    array = floats(*shape)
    ckport.save({"w": array}, tmp_path / "out.orbax")
    stored = ts.open({"driver": "zarr"}, kvstore=store_at(tmp_path / "out.orbax") / "w/").result()
    before = bytes_read()
    assert bits(stored[part].read().result()) == bits(array[part])
    assert array.nbytes / 8 <= bytes_read() - before < 1.55 * array.nbytes / 8


@given(
    st.lists(st.integers(1, 140) | st.integers(1, 60_000), max_size=4).filter(lambda shape: math.prod(shape) < 1 << 29),
    st.sampled_from([1, 2, 4, 16]),
)
def test_chunks_are_ranges_of_bounded_size_with_little_padding(shape, width):
    grid, nbytes = chunking.grid_for(tuple(shape), width), math.prod(shape) * width
    assert [chunk.start for chunk in grid.chunks] + [nbytes] == [0] + [chunk.stop for chunk in grid.chunks]
    cut = [axis for axis, size in enumerate(shape) if grid.shape[axis] != size]
    assert not cut or math.prod(grid.shape[: cut[-1]]) == 1
    assert grid.nbytes <= 12 << 20 and grid.nbytes * len(grid.chunks) <= 1.04 * nbytes
    assert len(grid.chunks) <= max(nbytes >> 13, 1)


def test_tensorstore_follows_and_extends_a_tree_of_several_levels(tmp_path, monkeypatch):
    monkeypatch.setattr(indexing, "_LEAF_BYTES", 600)
    monkeypatch.setattr(indexing, "_CHILDREN", 4)
    tree = {f"{'é' * (n % 3)}w{n % 50}{'/x' * (n // 50)}": np.full(3, n, "i4") for n in range(200)}
    ckport.save(tree, tmp_path / "out", format="orbax shard=100")
    store = store_at(tmp_path / "out")
    (version,) = ts.ocdbt.dump(store.base).result()["versions"]
    assert version["root_height"] >= 3
    index_size = (tmp_path / "out" / indexing.file_name(0)).stat().st_size
    statistics = {"num_keys": 400, "num_indirect_value_bytes": 2400, "num_tree_bytes": index_size}
    assert version["root"]["statistics"] == statistics
    assert sorted(store.list().result()) == sorted(f"{n}/{key}".encode() for n in tree for key in (".zarray", "0"))
    assert all(store[f"{name}/0"] == array.tobytes() for name, array in tree.items())
    store["w6/0"] = np.int32([1, 2, 3]).tobytes()
    assert exactly(ckport.load(tmp_path / "out")) == exactly(tree | {"w6": np.int32([1, 2, 3])})


def test_many_tensors_make_few_files(tmp_path):
    report = ckport.save({f"w{n}": floats(4) for n in range(3000)}, tmp_path / "out.orbax")
    assert len(report.files) == 7 and report.files[-1] == "out.orbax/commit_success.txt"
    assert len(store_at(tmp_path / "out.orbax").list().result()) == 6000


def test_data_files_are_bounded_and_divide_only_what_none_could_hold(tmp_path):
    tree = {"a": floats(150_000), "b": floats(150_000), "large": floats(1024, 512)}
    ckport.save(tree, tmp_path / "out", format="orbax shard=1MB")
    sizes = [file.stat().st_size for file in sorted((tmp_path / "out/d").iterdir())[1:]]
    assert sizes == [600_000, 600_000 + (1 << 18), 3 << 18, 3 << 18, 1 << 18]
    with pytest.raises(ckport.Error, match="Leave out shard= or ocdbt="):
        ckport.save(tree, tmp_path / "plain", format="orbax shard=1MB ocdbt=false")


@pytest.mark.parametrize("options", ENCODINGS)
def test_the_same_input_gives_the_same_bytes(tmp_path, options):
    for name in "ab":
        ckport.save(TREE, tmp_path / name, format=f"orbax {options}")
    assert snapshot(tmp_path / "a") == snapshot(tmp_path / "b")


def test_zstd_makes_it_smaller(tmp_path):
    ckport.save({"w": np.arange(1 << 20, dtype="f4") % 7}, tmp_path / "out", format="orbax compress=zstd")
    assert sum(map(len, snapshot(tmp_path / "out").values())) < 50_000


@pytest.mark.parametrize(("options", "verify"), [("", True), ("shard=1MB", True), ("compress=zstd", False)])
def test_the_source_is_read_once(tmp_path, options, verify):
    _, reads = convert_counting(tmp_path, options, verify=verify)
    assert sorted(reads) == sorted(array.nbytes for array in TREE.values())


@pytest.mark.parametrize("options", ENCODINGS)
def test_a_dry_run_reads_no_tensor_and_foresees_what_is_replaced(tmp_path, options):
    ckport.save(TREE, tmp_path / "out", format=f"orbax {options}")
    foreseen, reads = convert_counting(tmp_path, options, overwrite=True, dry_run=True)
    assert not reads
    assert foreseen.replaced == convert_counting(tmp_path, options, overwrite=True)[0].replaced


def test_damage_in_the_source_of_a_compressed_chunk_names_its_tensor(tmp_path):
    damaged = Tensor("uint8", [1 << 20], Data.of(bytes(1 << 20)).checked(1, "the member"))
    with pytest.raises(ckport.Damaged, match=r"'bad'.*the member does not match"):
        ckport.save({"good": TREE["even"], "bad": damaged}, tmp_path / "out", format="orbax compress=zstd")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("old", ["ocdbt=false", "shard=1MB"])
@pytest.mark.parametrize("new", ["ocdbt=false", ""])
def test_overwriting_leaves_no_stale_file(tmp_path, old, new):
    ckport.save(TREE | {"d": floats(2)}, tmp_path / "out", format=f"orbax {old}")
    for name in ("out", "fresh"):
        ckport.save({"d": floats(3)}, tmp_path / name, format=f"orbax {new}", overwrite=True)
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "fresh")


def test_data_files_that_are_replaced_after_opening_are_an_error(tmp_path):
    for name, seed in (("in", 0), ("new", 1)):
        ckport.save({"w": floats(4, seed=seed)}, tmp_path / name, format="orbax")
    with ckport.open(tmp_path / "in") as ckpt:
        os.replace(tmp_path / "new" / indexing.file_name(1), tmp_path / "in" / indexing.file_name(1))
        with pytest.raises(ckport.Error, match="changed while it was being read"):
            ckpt["w",].numpy()


@pytest.mark.parametrize("name", ["manifest.ocdbt", indexing.file_name(0), indexing.file_name(1)])
def test_a_missing_or_cut_file_is_named(tmp_path, name):
    ckport.save({"w": floats(4)}, tmp_path / "in.orbax")
    file = tmp_path / "in.orbax" / name
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ckport.Damaged, match=f"{name} is cut short"):
        ckport.load(tmp_path / "in.orbax")
    file.unlink()
    with pytest.raises(ckport.Damaged, match=f"{name} is missing"):
        ckport.load(tmp_path / "in.orbax")


@pytest.mark.parametrize("tree", [{"name": "run", "none": None}, {"step": 3}])
def test_a_tree_without_tensors_is_restored(tmp_path, tree):
    ckport.save(tree, tmp_path / "out.orbax")
    assert ocp.PyTreeCheckpointer().restore(tmp_path / "out.orbax") == tree


def test_names_that_no_directory_could_have_are_keys_in_ocdbt(tmp_path):
    names = ["checkpoint", "_METADATA", "é" * 200, "w", "w/0", "w/.zarray", "manifest.ocdbt", "x.__lock"]
    tree = {name: floats(2, seed=seed) for seed, name in enumerate(names)}
    ckport.save(tree, tmp_path / "out.orbax")
    assert exactly(ocp.PyTreeCheckpointer().restore(tmp_path / "out.orbax")) == exactly(tree)


@pytest.mark.parametrize(
    ("name", "options", "is_ocdbt"),
    [
        ("v0.1-manager", "", False),
        ("v0.1-manager", "ocdbt=true", True),
        ("v0.4-manager-composite", "", True),
        ("v0.4-manager-composite", "ocdbt=false", False),
    ],
)
def test_a_step_is_plain_zarr_in_a_run_whose_reader_may_need_that(case, name, options, is_ocdbt):
    run = case(f"orbax/{name}") / "run"
    for step in (1000, 1001):  # the second follows the first
        notes = ckport.save({"w": floats(2)}, run, format=f"orbax step={step} keep=1 {options}").notes
        assert (run / f"{step}/default/manifest.ocdbt").exists() == is_ocdbt
        assert ("ocdbt=true" in " ".join(notes)) == (not is_ocdbt and not options)


def test_a_copy_of_padded_chunks_imports_nothing_heavy(tmp_path):
    np.savez(tmp_path / "in.npz", **TREE)
    program = (
        "import sys, ckport; ckport.convert(*sys.argv[1:], dst_format='orbax shard=1MB');"
        "print(sorted({'numpy', 'ml_dtypes', 'tensorstore'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", program, tmp_path / "in.npz", tmp_path / "out"]
    assert subprocess.check_output(command, text=True) == "[]\n"
