"""Keras's files, and whatever else HDF5 allows in them."""

import zipfile

import h5py
import ml_dtypes
import numpy as np
import pytest

import ckport
from support import CORPUS, bits, floats

ARCHIVE = CORPUS / "keras/keras3-archive/model.keras"


def test_any_storage_gives_the_array(tmp_path):
    array = floats(50, 7)
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("zipped", data=array, chunks=(8, 3), compression="gzip", shuffle=True)
        file.create_dataset("swapped", data=array, dtype=">f4")
        file.create_dataset("both", data=array, dtype=">f4", chunks=True)
        file.create_dataset("unwritten", (3,), "f4", fillvalue=2)
        file.create_dataset("half", data=array.astype(ml_dtypes.bfloat16).view("V2")).attrs["dtype"] = "bfloat16"
        file["vocabulary"] = ["a", "bc"]
    found = ckport.load(tmp_path / "in.h5")
    assert [bits(found[name]) for name in ("zipped", "swapped", "both")] == [bits(array)] * 3
    assert bits(found["unwritten"]) == bits(np.full(3, 2, "f4"))
    assert bits(found["half"]) == bits(array.astype(ml_dtypes.bfloat16))
    assert found["vocabulary"] == [b"a", b"bc"]


def test_an_old_layout_has_bfloat16_without_saying_so(tmp_path):
    array = floats(3).astype(ml_dtypes.bfloat16)
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["head/head/bias"] = file["other"] = array.view("V2")
        file["head"].attrs["weight_names"] = ["head/bias"]
    with pytest.warns(ckport.Note, match="read as bfloat16"):
        found = ckport.load(tmp_path / "in.h5")
    assert (bits(found["head"]["head"]["bias"]), bits(found["other"])) == (bits(array), bits(array.view("V2")))


def test_weights_come_in_the_models_order(tmp_path):
    paths = ckport.open(CORPUS / "keras/keras2-weights-h5/weights.hdf5")
    assert [path[::2] for path in paths][:3] == [("stem", "kernel:0"), ("stem", "bias:0"), ("norm", "gamma:0")]
    with h5py.File(tmp_path / "in.weights.h5", "w") as file:
        file.update({f"vars/{number}": floats(2) for number in range(11)})
    assert list(ckport.load(tmp_path / "in.weights.h5")["vars"]) == [str(number) for number in range(11)]


@pytest.mark.parametrize("how", ["link", "storage", "virtual"])
def test_another_file_is_never_read(tmp_path, how):
    with h5py.File(other := str(tmp_path / "other.h5"), "w") as file:
        file["secret"] = floats(4)
    with h5py.File(tmp_path / "in.h5", "w") as file:
        if how == "link":
            file["w"] = h5py.ExternalLink(other, "secret")
        elif how == "storage":
            file.create_dataset("w", (4,), "f4", external=[(other, 0, 16)])
        else:
            layout = h5py.VirtualLayout((4,), "f4")
            layout[:] = h5py.VirtualSource(other, "secret", (4,))
            file.create_virtual_dataset("w", layout)
    with pytest.raises(ckport.Error, match=r"'/w'.* another file"):
        ckport.load(tmp_path / "in.h5")


def test_links_within_the_file_end(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["a/w"] = floats(2)
        file["a/up"], file["tied"], file["soft"] = file["a"], file["a/w"], h5py.SoftLink("/a/w")
    with pytest.warns(ckport.Note, match="'/soft' was left out"), ckport.open(tmp_path / "in.h5") as ckpt:
        assert list(ckpt) == [("a", "w"), ("tied",)]
        assert ckpt["a", "w"] is ckpt["tied",]


def test_a_giant_dataset_with_no_data_is_refused(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("w", (1 << 40,), "f4", chunks=(1024,))
    with pytest.raises(ckport.Error, match="CKPORT_MAX_BROADCAST"):
        ckport.open(tmp_path / "in.h5")


def test_an_archive_opens_unpacked_and_packed_again(tmp_path):
    with zipfile.ZipFile(ARCHIVE) as archive:
        archive.extractall(tmp_path / "unpacked")
    with zipfile.ZipFile(tmp_path / "again.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for file in sorted((tmp_path / "unpacked").iterdir()):
            archive.write(file, file.name)
    assert not ckport.diff(tmp_path / "unpacked", ARCHIVE)
    assert not ckport.diff(tmp_path / "again.zip", ARCHIVE)


def test_a_changed_weight_in_an_archive_is_an_error(tmp_path):
    kernel = ckport.load(ARCHIVE)["layers"]["dense"]["vars"]["0"].tobytes()
    (tmp_path / "in.keras").write_bytes(ARCHIVE.read_bytes().replace(kernel, kernel[::-1]))
    with pytest.raises(ckport.Damaged, match="does not match its checksum"):
        ckport.load(tmp_path / "in.keras")


def test_another_zip_with_a_configuration_is_not_claimed(tmp_path):
    with zipfile.ZipFile(tmp_path / "in.zip", "w") as archive:
        archive.writestr("config.json", "{}")
    with pytest.raises(ckport.Error, match="it is a zip archive"):
        ckport.open(tmp_path / "in.zip")
