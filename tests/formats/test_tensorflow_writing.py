"""TensorFlow loads the checkpoints that ckport writes."""

import os

import numpy as np
import pytest
import tensorflow as tf

import ckport
from ckport import dtypes
from support import CORPUS, bits, floats, snapshot


def save(tree, prefix, options="", **arguments):
    return ckport.save(tree, prefix, format=f"tensorflow {options}", **arguments)


def as_tensorflow_reads(prefix):
    reader = tf.train.load_checkpoint(str(prefix))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def latest(directory):
    return os.path.basename(tf.train.latest_checkpoint(directory))


@pytest.mark.parametrize("dtype", [*sorted(dtypes.STANDARD), "bfloat16", "float8_e5m2", "float8_e4m3fn", "int4"])
def test_every_dtype_has_its_bits(tmp_path, dtype):
    array = np.array([[0, 1, 2], [3, -4, 7]]).astype(dtypes.to_numpy(dtype))
    tree = {"matrix": array, "scalar": array[1, 2], "hollow": array[:0]}
    save(tree, tmp_path / "model.ckpt")
    found = tf.raw_ops.RestoreV2(
        prefix=f"{tmp_path}/model.ckpt", tensor_names=list(tree), shape_and_slices=[""] * 3, dtypes=[dtype] * 3
    )
    assert [bits(each.numpy()) for each in found] == [bits(each) for each in tree.values()]


def test_a_saver_restores_nested_weights(tmp_path):
    kernel = floats(700, 900)
    ckport.save({"dense": {"kernel": kernel.T}, "global_step": np.int64(7), "epoch": 3}, tmp_path / "in.pt")
    ckport.convert(
        tmp_path / "in.pt", tmp_path / "out/é.ckpt", dst_format="tensorflow", transforms=["transpose 1,0 dense/kernel"]
    )
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        variables = [tf.compat.v1.get_variable("dense/kernel", kernel.shape), tf.compat.v1.train.create_global_step()]
        tf.compat.v1.train.Saver().restore(session, tf.train.latest_checkpoint(tmp_path / "out"))
        assert list(map(bits, session.run(variables))) == [bits(kernel), bits(np.int64(7))]
    assert ckport.load(tmp_path / "out")["epoch"] == 3


def test_an_index_of_many_blocks_is_searched(tmp_path):
    tree = {f"{number}/{'é' * 300}": np.int32(number) for number in range(1500)}
    save(tree, tmp_path / "model")
    assert as_tensorflow_reads(tmp_path / "model") == tree


def test_an_object_checkpoint_still_restores_with_its_vocabulary(tmp_path):
    def model(weight, words):
        return tf.train.Checkpoint(w=tf.Variable(weight), words=tf.Variable(words))

    words = [[b"a", b""], [b"\xff", b"b" * 300]]
    model(floats(3), words).write(f"{tmp_path}/in")
    assert not ckport.convert(tmp_path / "in", tmp_path / "out", dst_format="tensorflow").losses
    (fresh := model(np.zeros(3, "f4"), [[b""] * 2] * 2)).read(f"{tmp_path}/out").assert_consumed()
    assert (bits(fresh.w.numpy()), fresh.words.numpy().tolist()) == (bits(floats(3)), words)


def test_model_names_make_a_checkpoint_by_name(tmp_path):
    tf.train.Checkpoint(head=tf.train.Checkpoint(w=tf.Variable(2.0))).write(f"{tmp_path}/in")
    ckport.convert(tmp_path / "in", tmp_path / "out", src_format="names=model", dst_format="tensorflow")
    assert as_tensorflow_reads(tmp_path / "out") == {"head/w": 2.0}


def test_model_names_get_their_keys_back_from_a_template(tmp_path):
    tf.train.Checkpoint(w=tf.Variable(2.0)).write(source := f"{tmp_path}/in")
    ckport.convert(source, tmp_path / "out", src_format="names=model", dst_format="tensorflow", like=source)
    (fresh := tf.train.Checkpoint(w=tf.Variable(0.0))).read(f"{tmp_path}/out").assert_consumed()
    assert fresh.w.numpy() == 2


def test_a_prefix_is_replaced_whole_and_keeps_its_graph(case):
    run = case("tensorflow/tf1-saver")
    before = snapshot(run)
    (run / "model.ckpt-9.data-00001-of-00002").write_bytes(b"stale")
    with pytest.raises(ckport.Error, match="already exists"):
        save({"w": np.float32(1)}, run / "model.ckpt-9")
    save({"w": np.float32(1)}, run / "model.ckpt-9", overwrite=True)
    assert as_tensorflow_reads(run / "model.ckpt-9") == {"w": 1}
    after = snapshot(run)
    assert after.keys() == before.keys()
    assert {name for name in before if before[name] != after[name]} == {
        "model.ckpt-9.index",
        "model.ckpt-9.data-00000-of-00001",
    }


def test_only_a_later_step_changes_where_a_run_resumes(case):
    run = case("tensorflow/tf2-manager")
    save({"w": floats(2)}, run, "step=11 keep=2")
    assert (latest(run), ckport.steps(run)) == ("ckpt-11", [10, 11])
    assert not list(run.glob("ckpt-9*"))
    assert "still names ckpt-11" in save({"w": floats(2)}, run / "slim-11").notes[0]
    with pytest.raises(ckport.Error, match="several series"):
        save({"w": floats(2)}, run, "step=11", overwrite=True)
    save({"w": floats(3)}, run, "step=11 prefix=slim", overwrite=True)
    assert (latest(run), as_tensorflow_reads(run)["w"].shape) == ("ckpt-11", (2,))


def test_every_step_of_a_run_is_written(tmp_path):
    ckport.convert(CORPUS / "tensorflow/tf1-saver", tmp_path / "run", step="all", dst_format="tensorflow")
    listed = tf.train.get_checkpoint_state(tmp_path / "run").all_model_checkpoint_paths
    assert list(map(os.path.basename, listed)) == ["model.ckpt-9", "model.ckpt-10"]


def test_another_programs_file_named_checkpoint_stays(tmp_path):
    (tmp_path / "checkpoint").write_text("mine")
    assert "stays as it is" in save({"w": floats(2)}, tmp_path / "model").notes[0]
    assert (tmp_path / "checkpoint").read_text() == "mine"


def test_a_saved_model_is_not_written_over(case):
    with pytest.raises(ckport.Error, match=r"SavedModel.*variables\.index"):
        save({"w": floats(2)}, case("tensorflow/tf2-saved-model") / "model", overwrite=True)
