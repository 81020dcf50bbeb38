import io

import numpy as np
import pytest

import ckport
from ckport_plugins.formats.npy import npy_size, read_npy
from support import bits, floats


def test_consecutive_records_are_read_one_by_one():
    arrays = [floats(3, 2).T, np.array({"a": 1}), np.zeros(0, "i2"), np.array(7)]
    buffer, ends = io.BytesIO(), []
    for array in arrays:
        np.save(buffer, array)
        ends.append(buffer.tell())
    data, starts = ckport.Data.of(buffer.getvalue()), [0, *ends[:-1]]
    assert [start + npy_size(data.slice(start)) for start in starts] == ends
    assert bits(read_npy(data.slice(0, ends[0])).numpy()) == bits(arrays[0])
    with pytest.raises(ckport.Damaged, match="cut short"):
        npy_size(data.slice(0, ends[0] - 1))


@pytest.mark.parametrize(
    ("descr", "shape", "cause"),
    [
        ("<M8[Q]", (0,), "not one that ckport reads"),
        ("<m8[99999999999s]", (0,), "not one that ckport reads"),
        ("<f4", (0, 1 << 62), "NumPy cannot make an array"),
        ("|V0", (1 << 62, 4), "NumPy cannot make an array"),
        ("|V9999999999", (0,), "larger than NumPy allows"),
    ],
)
def test_an_array_that_numpy_cannot_make_is_an_error_and_no_bug(tmp_path, descr, shape, cause):
    with (tmp_path / "in.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": descr, "fortran_order": False, "shape": shape})
    with pytest.raises(ckport.Error, match=cause):
        ckport.load(tmp_path / "in.npy")


@pytest.mark.parametrize("unit", ["Y", "W", "h", "25s", "ms", "us", "as"])
def test_every_unit_of_time_opens(tmp_path, unit):
    np.save(tmp_path / "in.npy", array := np.arange(3).view(f"m8[{unit}]"))
    assert bits(ckport.load(tmp_path / "in.npy")) == bits(array)


def test_a_table_of_very_many_fields_is_not_called_damaged(tmp_path):
    with pytest.warns(UserWarning, match="format 2.0"):
        np.save(tmp_path / "wide.npy", np.zeros(1, [(f"field{number}", "f4") for number in range(5000)]))
    with pytest.raises(ckport.Error, match="too many fields") as caught:
        ckport.open(tmp_path / "wide.npy")
    assert not isinstance(caught.value, ckport.Damaged)
