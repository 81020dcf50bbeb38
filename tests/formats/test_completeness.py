"""What a source holds becomes a leaf, is structure or code, or is reported: as a loss, or as a missing part."""

import functools
import io
import json
import pickle
import shutil
import types
import zipfile

import cloudpickle
import flax.serialization
import h5py
import numpy as np
import pytest
import torch

import ckport
from support import CORPUS, ROOT, bits, floats

PIECES = ROOT / "tests" / "formats" / "pieces"
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning")


def missing(source, **options):
    with ckport.open(source, **options) as ckpt:
        return ckpt.metadata.partial


def losses(source):
    """Of a conversion to pickle, which holds any tree. It fails for a piece."""
    assert missing(source) is None
    return " ".join(ckport.convert(source, source.parent / "out.pkl", dry_run=True).losses)


def torch_saved(tree, **options):
    torch.save(tree, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def saved_by(save):
    def saved(array):
        save(buffer := io.BytesIO(), array)
        return buffer.getvalue()

    return saved


def save_hdf5(buffer, array):
    with h5py.File(buffer, "w") as file:
        file["w"] = array


def save_keras(buffer, array):
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("model.weights.h5", saved_by(save_hdf5)(array))


SAVERS = {
    "pickle": lambda array: pickle.dumps({"w": array}),
    "torch zip": lambda array: torch_saved({"w": torch.tensor(array)}),
    "torch stream": lambda array: torch_saved({"w": torch.tensor(array)}, _use_new_zipfile_serialization=False),
    "npz": saved_by(np.savez),
    "hdf5": saved_by(save_hdf5),
    "keras": saved_by(save_keras),
    "npy": saved_by(np.save),
    "npy of objects": saved_by(lambda buffer, array: np.save(buffer, {"w": array})),
}


def add_members(archive, members):
    with zipfile.ZipFile(archive, "a") as opened:
        for name, content in members.items():
            opened.writestr(name, content)


# What follows the end


@pytest.mark.parametrize("tail", [b"", b"checksum 1234", bytes(5000)], ids=["nothing", "text", "padding"])
@pytest.mark.parametrize("how", SAVERS)
def test_a_few_bytes_after_the_end_are_a_loss(tmp_path, how, tail):
    (file := tmp_path / "in").write_bytes(SAVERS[how](floats(3)) + tail)
    assert losses(file).startswith(f"{len(tail):,} bytes after the end") if tail else not losses(file)
    assert losses(file).count("were not read") == bool(tail)  # the core does not repeat the reader


@pytest.mark.parametrize("how", [how for how in SAVERS if not how.startswith("npy")])
@pytest.mark.parametrize("size", [2, 300, 30_000])
def test_a_second_save_is_a_loss_or_if_larger_the_missing_part(tmp_path, how, size):
    first, second = SAVERS[how](floats(300)), SAVERS[how](floats(size, seed=1))
    (file := tmp_path / "in").write_bytes(first + second)
    assert f"{len(second):,} bytes after the end" in (missing(file) if len(second) > len(first) else losses(file))
    assert [bits(tensor.numpy()) for tensor in ckport.open(file).tensors.values()] == [bits(floats(300))]


def test_a_pickle_without_tensors_is_only_a_header_for_what_follows(tmp_path):
    (file := tmp_path / "in.pkl").write_bytes(pickle.dumps({"notes": "long " * 200}) + pickle.dumps(floats(2)))
    assert "after the end of the first pickle" in missing(file)


@pytest.mark.parametrize("first", ["npy", "npy of objects"])
def test_the_first_of_several_arrays_is_a_piece_however_large(tmp_path, first):
    (file := tmp_path / "in.npy").write_bytes(SAVERS[first](floats(1000)) + SAVERS["npy"](floats(1)))
    with pytest.raises(ckport.Error, match=r"first of several arrays.*'equinox' opens them all"):
        ckport.convert(file, tmp_path / "out.npz", src_format="npy")
    assert ckport.convert(file, tmp_path / "out.npz", src_format="equinox", strict=True).tensors == 2


def test_bytes_after_the_last_tensorflow_variable_are_a_loss(case):
    (index,) = case("tensorflow/tf2-dtypes").glob("*.index")
    assert "after the last" not in losses(index)
    with open(next(index.parent.glob("*.data-*")), "ab") as file:
        file.write(b"more")
    assert "4 bytes after the end of the last variable" in losses(index)


# Arrays that lie elsewhere


@pytest.mark.parametrize(
    "reference",
    [
        "//GDAPlaceholder:params/kernel",
        "PLACEHOLDER://params.kernel",
        {"driver": "zarr", "kvstore": {"driver": "file", "path": "params.kernel"}, "metadata": {"shape": [2]}},
    ],
)
def test_msgpack_that_only_refers_to_an_array_is_a_piece(tmp_path, reference):
    tree = {"params": {"bias": floats(2)}, "config": {"driver": "zarr"}}
    (file := tmp_path / "in.msgpack").write_bytes(flax.serialization.msgpack_serialize(tree))
    assert not losses(file)
    tree["params"]["kernel"] = reference
    file.write_bytes(flax.serialization.msgpack_serialize(tree))
    assert "references to 'params/kernel', whose" in missing(file)


def test_a_spec_that_orbax_cannot_follow_is_refused(tmp_path):
    tree = {"bias": floats(2), "kernel": {"driver": "n5", "kvstore": {"driver": "file", "path": "kernel"}}}
    (tmp_path / "checkpoint").write_bytes(flax.serialization.msgpack_serialize(tree))
    with pytest.raises(ckport.Error, match="references to 'kernel'"):
        ckport.open(tmp_path)


# Keras


@pytest.mark.parametrize("number", range(3))
def test_a_keras_shard_is_a_piece_without_its_index(tmp_path, number):
    shard = shutil.copytree(PIECES / "keras", tmp_path / "in") / f"model_{number:05}.weights.h5"
    assert missing(shard) is None
    (shard.parent / "model.weights.json").unlink()
    assert "model.weights.json that lists the others is missing" in missing(shard)


def test_keras_weights_numbered_by_epoch_or_in_one_shard_are_whole(tmp_path):
    (whole,) = (CORPUS / "keras/keras3-weights-h5").glob("*.h5")
    files = [shutil.copy(whole, tmp_path / f"model_{epoch:05}.weights.h5") for epoch in range(2)]
    assert not any(map(losses, files))
    (tmp_path / "model.weights.json").write_text(json.dumps({"weight_map": {"/layers/dense/vars": files[0].name}}))
    assert not any(map(losses, files))


@pytest.mark.parametrize("unpacked", [False, True])
@pytest.mark.parametrize("member", ["model_00001.weights.h5", "model.weights.npz", "assets/vocabulary.txt"])
def test_other_files_of_a_keras_model_are_reported(case, member, unpacked):
    add_members(source := case("keras/keras3-archive") / "model.keras", {member: b"content"})
    if unpacked:
        shutil.unpack_archive(source, source := source.with_name("model"), "zip")
    assert member in (losses(source) if member.startswith("assets") else missing(source))


def test_an_array_in_an_hdf5_attribute_is_a_loss(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["norm/scale"] = floats(3)
        file["norm"].attrs.update(mean=floats(3), version=2, names=["a", "b"])
    assert losses(tmp_path / "in.h5") == "Arrays in HDF5 attributes were left out: '/norm/mean'."


# Ranks


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("dtensor.pt", "one rank's shard of 'embed.weight', 'up.weight'"),
        ("sharded-tensor.pt", "one rank's shard of 'embed.weight', 'up.weight'"),
        ("zero2-optimizer.pt", "ZeRO"),
        ("zero3-model.pt", "ZeRO"),
    ],
)
def test_one_ranks_file_is_a_piece_whatever_its_name(name, words):
    assert words in missing(PIECES / name)


def test_distributed_tensors_of_a_lone_rank_are_whole(tmp_path):
    import torch.distributed as dist
    from torch.distributed._shard import sharded_tensor, sharding_spec
    from torch.distributed.tensor import DeviceMesh, Replicate, Shard, distribute_tensor

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        tensors = [
            distribute_tensor(torch.ones(4, 2), DeviceMesh("cpu", [0]), [how]) for how in (Shard(0), Replicate())
        ]
        tensors.append(sharded_tensor.ones(sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu"]), 4, 2))
        torch.save(tensors, tmp_path / "in.pt")
    finally:
        dist.destroy_process_group()
    assert missing(tmp_path / "in.pt") is None


@pytest.fixture
def dcp(case):
    return case("torch/dcp-two-ranks") / "checkpoint"


@pytest.mark.parametrize("lost", ["__1_0.distcp", ".metadata"])
def test_a_distributed_checkpoint_that_lacks_a_file_is_damaged(dcp, lost):
    (dcp / lost).unlink()
    with pytest.raises(ckport.Damaged, match=rf"{lost}.* is missing"):
        ckport.open(dcp / "__0_0.distcp")


def test_ranks_that_the_metadata_does_not_list_are_a_loss(dcp):
    (dcp / "__2_0.distcp").touch()
    assert "distcp" not in losses(dcp)
    shutil.copy(dcp / "__1_0.distcp", dcp / "__3_0.distcp")
    assert "does not list were left out: __3_0.distcp." in losses(dcp)


# Inside torch's files and pickles


@pytest.mark.parametrize("member", ["in/data/7", "in/extra/labels.txt", "in/ema.pkl", "other/weights.npy"])
def test_a_member_that_nothing_refers_to_is_a_loss(tmp_path, member):
    torch.save({"w": torch.ones(2)}, file := tmp_path / "in.pt")
    add_members(file, {"in/data/": b"", "__MACOSX/in/._data.pkl": b"litter", member: b"content"})
    assert losses(file).endswith(f"were left out: {member}.")


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("how", ["eager", "script", "trace"])
def test_an_ordinary_module_loses_nothing(tmp_path, how):
    model, file = torch.nn.LSTM(2, 2), tmp_path / "in.pt"  # it has a list of its weights too
    if how == "eager":
        torch.save(model, file)
    else:
        (torch.jit.script(model) if how == "script" else torch.jit.trace(model, torch.ones(1, 2))).save(file)
    assert not losses(file)


@pytest.mark.parametrize(
    ("make", "path"),
    [
        (lambda: torch.ones(2), "0.kept"),
        (lambda: floats(2), "0.kept"),
        (lambda: [1, torch.ones(2)], "0.kept.1"),
        (lambda: {"a": (torch.ones(2),)}, "0.kept.a.0"),
        (lambda: types.SimpleNamespace(mean=torch.ones(2)), "0.kept.mean"),
        (lambda: [torch.nn.Linear(1, 1, bias=False)], "0.kept.0.weight"),
    ],
)
def test_a_modules_other_tensors_are_named(tmp_path, make, path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    model[0].kept = make()
    torch.save(model, tmp_path / "in.pt")
    assert losses(tmp_path / "in.pt").endswith(f": {path}.")
    assert list(ckport.load(tmp_path / "in.pt")) == list(model.state_dict())


def test_a_long_list_of_omitted_tensors_says_how_many_more(tmp_path):
    model = torch.nn.Linear(2, 2)
    model.anchors = [torch.ones(2) for _ in range(8)]
    torch.save(model, tmp_path / "in.pt")
    assert losses(tmp_path / "in.pt").endswith("anchors.4 and 3 more.")


def test_quantized_layers_open_as_their_state_dict_does(tmp_path):
    layers = torch.ao.nn.quantized
    model = torch.nn.ModuleList([layers.Linear(4, 3), layers.Embedding(3, 4), layers.QFunctional()])
    model[0].scale, model[0].zero_point = 0.1, 3
    model.append(torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.LSTM(2, 2)))
    model = torch.ao.quantization.quantize_dynamic(model)
    torch.save(model, tmp_path / "module.pt")
    torch.save(model.state_dict(), tmp_path / "state.pt")
    module, state = (
        {path: bits(tensor.numpy()) for path, tensor in ckport.open(tmp_path / name).tensors.items()}
        for name in ("module.pt", "state.pt")
    )
    assert module == state
    assert module["3.0._packed_params._packed_params", 0, "int_repr"] == bits(model[3][0].weight().int_repr())


@pytest.mark.parametrize("how", ["partial", "closure", "method", "class"])
def test_arrays_inside_code_are_a_loss(tmp_path, how):
    array = floats(3)

    class Scaled:
        scale = array if how == "class" else 1

    code = {
        "partial": functools.partial(np.add, array),
        "closure": lambda x: x + array,
        "method": array.sum,
        "class": Scaled(),
    }
    (file := tmp_path / "in.pkl").write_bytes(cloudpickle.dumps({"w": floats(2), "apply": code[how]}))
    assert "1 tensor was left out" in losses(file)
    file.write_bytes(cloudpickle.dumps({"w": array, "apply": code[how]}))
    assert "1 tensor was left out" not in losses(file)


def test_a_simple_namespace_is_data(tmp_path):
    (tmp_path / "in.pkl").write_bytes(pickle.dumps(types.SimpleNamespace(w=floats(2))))
    assert bits(ckport.load(tmp_path / "in.pkl")["w"]) == bits(floats(2))


@pytest.mark.parametrize(
    ("how", "name"), [("npz", b"arr_0.npy"), ("torch zip", b"byteorder"), ("torch zip", b"data/0")]
)
@pytest.mark.parametrize("find", [bytes.index, bytes.rindex], ids=["header", "directory"])
def test_a_flipped_bit_in_a_members_name_is_damage(tmp_path, how, name, find):
    content = SAVERS[how](floats(2))
    at = find(content, name)
    (tmp_path / "in").write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
    with pytest.raises(ckport.Damaged, match=r"another name|lacks the member"):
        ckport.open(tmp_path / "in")
