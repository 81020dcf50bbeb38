"""A format that keeps no names, as Equinox's does: one .npy record for each tensor, in order."""

import numpy as np
import pytest

import ckport
from ckport import Checkpoint, Damaged, Error, Holds, dtypes
from ckport.testing import FormatContract
from ckport_plugins.formats.npy import MAGIC, npy_size, read_npy, write_npy
from support import bits, floats, plugin


class Records(ckport.Format):
    holds = Holds(dtypes=dtypes.STANDARD, names=False)

    def sniff(self, source):
        return source.name.endswith(".records")

    def read(self, source):
        return Checkpoint.from_tree(self.tensors(source.data()))

    def tensors(self, data):
        found = []
        while data.size:
            end = npy_size(data)
            found.append(read_npy(data.slice(0, end)))
            data = data.slice(end)
        return found

    def write(self, ckpt, target):
        with target.create() as out:
            for tensor in ckpt.tensors.values():
                write_npy(tensor, out)


class ClaimsEveryNpy(Records):
    def sniff(self, source):
        return True


class Counted(Records):
    """The same, after a byte that counts the records."""

    def read(self, source):
        data = source.data()
        tensors = self.tensors(data.slice(2))
        self.check(len(tensors), data.read(1, 2)[0])
        return Checkpoint.from_tree(tensors)

    def check(self, found, promised):
        if found != promised:
            raise Damaged(f"it has {found} tensors of {promised}")

    def write(self, ckpt, target):
        with target.create() as out:
            out.write(bytes([ord("#"), len(ckpt.tensors)]))
            for tensor in ckpt.tensors.values():
                write_npy(tensor, out)


class IgnoresItsCount(Counted):
    def check(self, found, promised):
        if not found and promised:
            raise Damaged("it has no tensors")


def offering(cls, magic=MAGIC):
    return [plugin(lambda registry: registry.add_format("records", cls, suffixes=[".records"], magic=magic))]


class TestRecords(FormatContract):
    format, plugins, counts_tensors = "records", offering(Records), False


class TestCounted(FormatContract):
    format, plugins = "records", offering(Counted, b"#")


@pytest.mark.parametrize(
    ("plugins", "test", "advice"),
    [
        (offering(ClaimsEveryNpy), "test_claims_nothing_else", "claims equinox.eqx"),
        (offering(IgnoresItsCount, b"#"), "test_a_cut_file_is_an_error_or_the_right_data", "cut to 190 bytes"),
        (offering(Records), "test_a_cut_file_is_an_error_or_the_right_data", "counts_tensors = False"),
    ],
)
def test_the_kit_catches(tmp_path, plugins, test, advice):
    kit = type("Contract", (FormatContract,), {"format": "records", "plugins": plugins})
    with pytest.raises(AssertionError, match=advice):
        getattr(kit(), test)(tmp_path)


@pytest.fixture
def registry(here):
    return ckport.Registry(offering(Records))


def test_it_is_written_in_order_and_the_names_are_a_loss(registry):
    arrays = {"z": floats(2, 3), "a": np.arange(4)}
    np.savez("in.npz", **arrays)
    with pytest.raises(Error, match="Names were left out"):
        ckport.convert("in.npz", "out.records", strict=True, registry=registry)
    report = ckport.convert("in.npz", "out.records", registry=registry)
    assert report.verified and len(report.losses) == 1
    with open("out.records", "rb") as file:
        assert [bits(np.load(file)) for _ in arrays] == list(map(bits, arrays.values())) and not file.read()


def test_it_opens_as_a_list_and_goes_there_and_back_without_loss(registry):
    with open("in.records", "wb") as file:
        for size in range(1, 13):  # beyond 10, the order of the names is not that of the numbers
            np.save(file, floats(size))
    assert [array.size for array in ckport.load("in.records", registry=registry)] == list(range(1, 13))
    ckport.convert("in.records", "between.safetensors", strict=True, registry=registry)
    ckport.convert("between.safetensors", "out.records", strict=True, registry=registry)
    assert ckport.Location("out.records").read() == ckport.Location("in.records").read()


def test_a_tree_without_tensors_is_refused(registry):
    with pytest.raises(Error, match="no tensors"):
        ckport.save({"step": 1}, "out.records", registry=registry)
