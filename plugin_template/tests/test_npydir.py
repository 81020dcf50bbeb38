import ckport
import numpy as np
import pytest
from ckport.testing import FormatContract, TransformContract


class TestFormat(FormatContract):
    format = "npydir"


class TestScale(TransformContract):
    transform = "npydir-scale 0.5 w"

    def example(self):
        return {"w": np.ones(3, np.float32), "steps": np.arange(2)}


def test_numpy_loads_what_is_written(tmp_path):
    ckport.save({"layer": {"w": np.float32([1, 2])}}, tmp_path / "in.npz")
    ckport.convert(tmp_path / "in.npz", tmp_path / "out.npydir", transforms=["npydir-scale 0.5"])
    assert np.load(tmp_path / "out.npydir" / "layer.w.npy").tolist() == [0.5, 1.0]


def test_reads_what_numpy_wrote(tmp_path):
    np.save(tmp_path / "w.npy", np.arange(6).reshape(2, 3).T)
    assert ckport.load(tmp_path, format="npydir")["w"].tolist() == [[0, 3], [1, 4], [2, 5]]


def test_a_malformed_index_is_damage(tmp_path):
    (tmp_path / "index.json").write_text('{"npydir": 1, "fi')
    with pytest.raises(ckport.Damaged, match="is not JSON"):
        ckport.open(tmp_path)


def test_a_pickled_namedtuple_gets_its_field_names(tmp_path):
    (tmp_path / "state.pkl").write_bytes(b"\x80\x02cnpydir_lab\nMoments\nK\x01K\x02\x86\x81.")
    assert ckport.load(tmp_path / "state.pkl") == {"mean": 1, "variance": 2}
