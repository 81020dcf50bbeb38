"""Checkpoints on TensorFlow's own file systems, with `GFile` as the other party."""

import io
import pickle

import numpy as np
import pytest

import ckport
from ckport_plugins.stores import gfile as gfile_module
from ckport_plugins.stores import reading
from support import CORPUS, bits, floats, snapshot

gfile = pytest.importorskip("tensorflow").io.gfile

TREE = {"a": floats(2, 3), "b": np.arange(4)}


def same(tree, wanted=TREE):
    return {key: bits(value) for key, value in tree.items()} == {key: bits(value) for key, value in wanted.items()}


def write(url, content):
    with gfile.GFile(url, "wb") as file:
        file.write(content)


def read(url):
    with gfile.GFile(url, "rb") as file:
        return file.read()


@pytest.fixture
def ram(tmp_path):
    gfile.makedirs(url := f"ram://{tmp_path.name}")
    return url


def test_a_pickle_that_gfile_wrote_becomes_an_npz_that_it_reads(ram):
    write(f"{ram}/in[1]*.pkl", pickle.dumps(TREE))
    ckport.convert(f"{ram}/in[1]*.pkl", f"{ram}/out.npz")
    assert same(np.load(io.BytesIO(read(f"{ram}/out.npz"))))
    assert sorted(gfile.listdir(ram)) == ["in[1]*.pkl", "out.npz"]


def test_an_npz_that_gfile_wrote_replaces_a_pickle_that_it_reads(ram):
    np.savez(buffer := io.BytesIO(), **TREE)
    write(f"{ram}/in.npz", buffer.getvalue())
    write(f"{ram}/out.pkl", pickle.dumps({"old": floats(1)}))
    with pytest.raises(ckport.Error, match="overwrite=True"):
        ckport.convert(f"{ram}/in.npz", f"{ram}/out.pkl")
    ckport.convert(f"gfile+{ram}/in.npz", f"gfile+{ram}/out.pkl", overwrite=True)
    assert same(pickle.loads(read(f"{ram}/out.pkl")))


def test_trax_converts_on_ram_as_on_a_disk(ram, tmp_path):
    source = min(file for file in CORPUS.glob("trax/**/model.pkl.gz") if list(file.parent.glob("*.npy.gz")))
    for name, content in snapshot(source.parent).items():
        write(f"{ram}/{name}", content)
    report = ckport.convert(f"{ram}/model.pkl.gz", f"{ram}/new/model.pkl.gz")
    ckport.convert(source, tmp_path / "model.pkl.gz")
    assert report.format == "trax"
    assert {name: read(f"{ram}/new/{name}") for name in gfile.listdir(f"{ram}/new")} == snapshot(tmp_path)
    assert not ckport.diff(f"{ram}/new/model.pkl.gz", source)


def test_a_name_is_free_though_another_begins_with_it(ram):
    ckport.save({"w": floats(1)}, f"{ram}/run", format="flax step=10")
    ckport.save(TREE, f"{ram}/run", format="flax step=1")
    assert ckport.steps(f"{ram}/run") == [1, 10]
    assert same(ckport.load(f"{ram}/run", step=1))


def test_orbax_goes_through_gfile_both_ways(ram, tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "in", TREE)
        checkpointer.wait_until_finished()
        ckport.convert(f"gfile+file://{tmp_path}/in", f"{ram}/x.orbax")
        ckport.convert(f"{ram}/x.orbax", f"gfile+file://{tmp_path}/out.orbax")
        assert same(checkpointer.restore(tmp_path / "out.orbax"))
    assert sorted(each.name for each in tmp_path.iterdir()) == ["in", "out.orbax"]


def test_a_large_file_streams(ram):
    tree = {"w": floats(9 << 18)}
    ckport.save(tree, f"{ram}/x.pkl")
    assert same(pickle.loads(read(f"{ram}/x.pkl")), tree)


def test_a_scheme_whose_files_fill_a_large_buffer_is_not_read_many_times_over(ram, monkeypatch):
    size, fills = 1 << 22, []

    class Buffering(gfile.GFile):
        """As on gs://, at a sixteenth of the size."""

        held = range(0)

        def read(self, count=-1):
            if self.tell() not in self.held or self.tell() + count - 1 not in self.held:
                self.held = range(self.tell(), self.tell() + size)
                fills.append(self.held)
            return super().read(count)

    for seed in (0, 1):  # the second finds other bytes under the same name
        ckport.save(tree := {"w": floats(3 << 20, seed=seed)}, f"{ram}/x.safetensors", overwrite=True)
        with monkeypatch.context() as patch:
            patch.setattr(gfile, "GFile", Buffering)
            patch.setattr(gfile_module, "_BUFFERED", ("ram",))
            patch.setattr(gfile_module, "_WINDOW", size * 15 // 16)
            patch.setattr(reading.Reader, "stride", size // 16)
            fills.clear()
            assert same(ckport.load(f"{ram}/x.safetensors"), tree)
        assert len(fills) == 4


def test_a_scheme_that_nobody_knows_is_named(cli):
    result = cli("inspect", "memroy://x")
    assert result.status == 2
    assert "Did you mean 'memory'?" in result.err
