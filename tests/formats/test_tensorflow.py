"""TensorFlow writes checkpoints, and its own reader judges ours."""

import subprocess
import sys

import fsspec
import numpy as np
import pytest
import tensorflow as tf

import ckport
from ckport import testing
from ckport_plugins.formats.tensorflow import table
from support import CORPUS, bits, floats, snapshot

V1_DTYPES = ["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "float16", "float32", "float64", "complex64"]
SAVE = {"v1": lambda path, names, slices, data: tf.raw_ops.SaveSlices(
            filename=path, tensor_names=names, shapes_and_slices=slices, data=data),
        "v2": lambda path, names, slices, data: tf.raw_ops.SaveV2(
            prefix=path, tensor_names=names, shape_and_slices=slices, tensors=data)}  # fmt: skip


def save(version, path, tree):
    SAVE[version](str(path), list(tree), [""] * len(tree), list(tree.values()))


def loaded(path, **options):
    return {name: bits(array) for name, array in ckport.load(path, **options).items() if hasattr(array, "dtype")}


class TestTensorFlow(testing.FormatContract):
    format = "tensorflow"


@pytest.mark.parametrize("version", SAVE)
def test_every_dtype_has_its_bits(tmp_path, version):
    numbers = np.array([[0, 1, -1], [-128, 300, -(1 << 40)]])
    tree = {dtype: (numbers % 999 if dtype == "float16" else numbers).astype(dtype) for dtype in V1_DTYPES}
    tree |= {"long": np.arange(-300_000, 300_000, 3) ** 3, "scalar": np.float32(2), "hollow": np.zeros((0, 2), "i4")}
    save(version, tmp_path / "model", {**tree, "text": np.array([[b"a", b""], [b"\xff", b"b" * 300]], object)})
    assert loaded(tmp_path / "model") == {name: bits(array) for name, array in tree.items()}
    assert ckport.load(tmp_path / "model")["text"] == [[b"a", b""], [b"\xff", b"b" * 300]]


@pytest.mark.parametrize("version", SAVE)
def test_slices_are_joined(tmp_path, version):
    whole = floats(9000, 5)
    pieces = {"0,70:-": whole[:70], "70,8200:0,2": whole[70:8270, :2], "70,8200:2,3": whole[70:8270, 2:]}
    pieces["8270,730:-"] = whole[8270:]
    SAVE[version](f"{tmp_path}/all", ["a/é"] * 4, [f"9000 5 {each}" for each in pieces], list(pieces.values()))
    assert loaded(tmp_path / "all") == {"a/é": bits(whole)}
    SAVE[version](f"{tmp_path}/part", ["w"], ["9000 5 0,70:-"], [whole[:70]])
    with pytest.raises(ckport.Damaged, match=r"at .w., the pieces .* leave a gap"):
        ckport.load(tmp_path / "part")


def test_shards_are_one_checkpoint(tmp_path):
    tree = {"a": floats(2), "b": floats(3)}
    for number, name in enumerate(tree):
        save("v1", tmp_path / f"model-5-{number:05}-of-00002", {name: tree[name]})
        save("v2", tmp_path / f"parts/{name}", {name: tree[name]})
    parts = [f"{tmp_path}/parts/{name}" for name in tree]
    tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=parts, destination_prefix=f"{tmp_path}/new/model")
    for place in ("", "model-5", "model-5-00001-of-00002", "new", "new/model", "new/model.data-00001-of-00002"):
        assert loaded(tmp_path / place) == {name: bits(array) for name, array in tree.items()}, place


def test_an_index_of_many_blocks_is_read_whole(tmp_path):
    tree = {f"{number}/{'x' * 2000}": np.int32(number) for number in range(300)}
    save("v2", tmp_path / "model", tree)
    assert loaded(tmp_path / "model") == {name: bits(array) for name, array in tree.items()}


def test_snappy_is_decompressed():
    # 72 bytes: the literal "abc", then copies with offsets of one, two and four bytes, and a literal with a long length
    packed = bytes([72, 2 << 2]) + b"abc" + bytes([3 << 2 | 1, 3, 0 << 2 | 2, 2, 0, 3, 11, 0, 0, 0, 60 << 2, 59])
    assert table._unsnap(ckport.Data.of(packed + b"z" * 60)) == b"abcabcabca" + b"c" + b"a" + b"z" * 60
    with pytest.raises(ckport.Damaged):
        table._unsnap(ckport.Data.of(packed))


def test_a_directory_opens_where_tensorflow_would(case):
    run = case("tensorflow/tf1-saver")
    assert ckport.steps(run) == [9, 10]
    for named, step in (("model.ckpt-9", 9), ("/elsewhere/model.ckpt-9", 9), ("absent-3", 10), ("..", 10)):
        (run / "checkpoint").write_text(f'model_checkpoint_path: "{named}"\n')
        assert ckport.open(run).metadata.step == ckport.open(run / "checkpoint").metadata.step == step
    assert ckport.open(run / "model.ckpt-10.meta").metadata.step == 10


def test_a_cut_newest_step_falls_back(case):
    run = case("tensorflow/tf2-manager")
    (run / "ckpt-10.data-00000-of-00001").write_bytes(b"cut")
    with pytest.warns(ckport.Note, match=r"Falling back.*ckpt-10\.data-00000-of-00001 is cut short"):
        assert ckport.open(run).metadata.step == 9


@pytest.mark.parametrize(("name", "prefix"), [("tf1-v1-single-file", "model.ckpt"), ("tf2-dtypes", "ckpt")])
def test_a_changed_byte_is_an_error_or_the_right_data(case, name, prefix):
    source = case(f"tensorflow/{name}")
    expected = loaded(source / prefix)
    for file, content in snapshot(source).items():
        for at in range(0, len(content), 37) if file.startswith(prefix) else ():
            (source / file).write_bytes(content[:at] + bytes([content[at] ^ 0x11]) + content[at + 1 :])
            try:
                assert loaded(source / prefix) == expected, (file, at)
            except ckport.Error as error:
                assert prefix in str(error)
        (source / file).write_bytes(content)


def test_values_without_their_index_say_what_is_missing(case):
    source = case("tensorflow/tf2-dtypes")
    (source / "ckpt.index").unlink()
    with pytest.raises(ckport.Error, match=r"ckpt\.index, which is missing"):
        ckport.open(source / "ckpt.data-00000-of-00001")


def test_a_url_opens():
    source = CORPUS / "tensorflow/tf2-saved-model/model"
    fsspec.filesystem("memory").put(str(source), "/saved-model", recursive=True)
    assert not ckport.diff("memory://saved-model", source)


def test_tensorflow_is_not_imported():
    program = "import sys, ckport; [ckport.load(each) for each in sys.argv[1:]]; print('tensorflow' in sys.modules)"
    sources = [CORPUS / "tensorflow/tf1-v1-single-file/model.ckpt", CORPUS / "tensorflow/tf2-manager"]
    assert subprocess.check_output([sys.executable, "-c", program, *sources], text=True) == "False\n"


def test_an_array_of_no_strings_keeps_its_rows(tmp_path):
    words = tf.zeros((2, 0), tf.string)
    save("v2", tmp_path / "model", {"words": words, "w": floats(2)})
    assert ckport.load(tmp_path / "model")["words"] == words.numpy().tolist() == [[], []]
