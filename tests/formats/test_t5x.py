"""T5X does not install beside today's JAX, so `restore` takes its loader's steps, with Flax and TensorStore."""

import flax.serialization
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
import tensorstore

import ckport
from ckport.testing import FormatContract
from support import bits, floats, snapshot

LARGE = floats(300, 70)


class TestT5x(FormatContract):
    format = "t5x"

    def shape(self, tree):
        state = {"step": np.array(1, "int32"), "param_states": {}}
        return {"version": 3, "optimizer": {"target": {"model": tree}, "state": state}}


def restore(directory):
    def visit(node):
        if not isinstance(node, dict):
            return node
        if not node.keys() >= {"driver", "kvstore", "metadata"}:
            return {key: visit(child) for key, child in node.items()}
        spec = tensorstore.Spec(node).to_json()
        del spec["metadata"]["chunks"], spec["metadata"]["compressor"]
        assert spec["kvstore"]["driver"] == "file" and spec["dtype"] != "uint16"
        spec["kvstore"]["path"] = str(directory / spec["kvstore"]["path"])
        array = tensorstore.open(spec, open=True).result().read().result()
        assert list(array.shape) == spec["metadata"]["shape"]
        return array

    contents = flax.serialization.msgpack_restore((directory / "checkpoint").read_bytes())
    assert contents["version"] == 3
    return visit(contents["optimizer"])


def saved(directory, apart, version=3, on_gcs=False, inline=None):
    """A checkpoint as T5X saves it, with each array of `apart` in gzipped chunks."""
    target = dict(inline or {})
    for key, array in apart.items():
        name, chunks = f"target.{key}", [max(size // 2, 1) for size in array.shape]
        metadata = {"chunks": chunks, "compressor": {"id": "gzip"}, "shape": list(array.shape)}
        spec = {"driver": "zarr", "dtype": array.dtype.name, "metadata": metadata}
        store = {"kvstore": {"driver": "file", "path": str(directory / name)}}
        tensorstore.open(spec | store, create=True).result().write(array).result()
        on_bucket = {"kvstore": {"driver": "gcs", "bucket": "t5x-dummy-bucket"}, "path": name}
        target[key] = spec | (on_bucket if on_gcs else {"kvstore": {"driver": "file", "path": f"{name}/"}})
    optimizer = {"target": target, "state": {"step": np.array(7, "int32"), "param_states": {}}}
    content = flax.serialization.msgpack_serialize({"version": version, "optimizer": optimizer})
    (directory / "checkpoint").write_bytes(content)
    return directory


def weights(place):
    return ckport.load(place)["optimizer"]["target"]


@pytest.mark.parametrize("on_gcs", [False, True])
def test_both_forms_of_spec_are_followed(tmp_path, on_gcs):
    apart = {"kernel": LARGE, "scale": np.array(2, "float32"), "half": LARGE.astype(ml_dtypes.bfloat16)}
    step = saved(tmp_path / "checkpoint_7", apart, on_gcs=on_gcs)
    for place in (tmp_path, step, step / "checkpoint", step / "target.kernel" / "0.0"):
        assert ckport.open(place).metadata.format == "t5x"
        assert {key: bits(array) for key, array in weights(place).items()} == {k: bits(v) for k, v in apart.items()}


@pytest.mark.parametrize(("version", "dtype"), [(2, "bfloat16"), (3, "uint16")])
def test_version_2_keeps_bfloat16_as_uint16_but_only_in_tensorstore(tmp_path, version, dtype):
    raw = LARGE.astype(ml_dtypes.bfloat16).view("uint16")
    found = weights(saved(tmp_path, {"kernel": raw}, version, inline={"counts": raw}))
    assert bits(found["kernel"]) == (dtype, raw.shape, raw.tobytes()) and bits(found["counts"]) == bits(raw)


def test_the_input_pipelines_state_is_a_loss(tmp_path):
    step = saved(tmp_path / "checkpoint_7", {"kernel": LARGE})
    tf.train.Checkpoint(ds=iter(tf.data.Dataset.range(3))).write(str(step / "train_ds-000-of-001"))
    report = ckport.convert(tmp_path, tmp_path / "out.npz")
    assert report.source_format == "t5x" and "train_ds-000-of-001" in report.losses[0]


def test_a_missing_chunk_is_damage(tmp_path):
    (saved(tmp_path, {"kernel": LARGE}) / "target.kernel" / "1.0").unlink()
    with pytest.raises(ckport.Damaged, match=r"1\.0 is missing"):
        ckport.load(tmp_path)


@pytest.mark.parametrize("above", [(), ("target",), ("optimizer", "target")])
def test_weights_are_written_where_t5x_restores_them(tmp_path, above):
    arrays = {"kernel": LARGE, "half": LARGE.repeat(2).astype(ml_dtypes.bfloat16), "bias": floats(3)}
    arrays |= {"counts": LARGE.view("uint16"), "a/b": LARGE + 1, "Twin": LARGE + 2, "twin": LARGE + 3}
    tree = {"layer": arrays}
    for key in reversed(above):
        tree = {key: tree}
    ckport.save(tree, tmp_path, format="t5x step=12")
    step = tmp_path / "checkpoint_12"
    found = restore(step)
    assert {key: bits(array) for key, array in found["target"]["layer"].items()} == {
        key: bits(array) for key, array in arrays.items()
    }
    assert bits(found["state"]["step"]) == bits(np.int32(12)) and found["state"]["param_states"] == {}
    assert {file.name for file in step.iterdir()} == {"checkpoint", "target.layer.kernel", "target.layer.half"}


def test_version_2_is_written_as_version_3_and_old_steps_are_pruned(tmp_path):
    half = LARGE.repeat(2).astype(ml_dtypes.bfloat16)
    saved(tmp_path / "checkpoint_7", {"kernel": half.view("uint16")}, version=2)
    report = ckport.convert(tmp_path, tmp_path, dst_format="t5x step=8 keep=1")
    assert any("relabelled" in note for note in report.notes)
    assert bits(restore(tmp_path / "checkpoint_8")["target"]["kernel"]) == bits(half)
    assert [file.name for file in tmp_path.iterdir()] == ["checkpoint_8"]


def test_overwriting_removes_the_old_arrays_and_nothing_else(tmp_path):
    step = saved(tmp_path / "checkpoint_7", {"old": LARGE})
    (step / "PINNED").write_text("1")
    ckport.save({"new": floats(2)}, tmp_path, format="t5x step=7", overwrite=True)
    assert snapshot(step).keys() == {"checkpoint", "PINNED"}
