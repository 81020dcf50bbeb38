import json
import os
import pickle

import pytest
import safetensors.numpy
import torch

import ckport
from judges import from_torch
from support import CORPUS, bits

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def assert_holds(path, state, **options):
    found = ckport.load(path, **options)
    assert {key: bits(array) for key, array in found.items()} == {k: bits(from_torch(t)) for k, t in state.items()}


def network():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3, bias=False))
    model[2].weight = model[0].weight
    model.register_buffer("cache", torch.ones(2), persistent=False)
    return model


@pytest.mark.parametrize("mmap", [False, True])
def test_a_state_dict_comes_back_with_its_ties_and_versions(tmp_path, mmap):
    state = network().state_dict()
    torch.save(state, tmp_path / "in.pt")
    ckport.convert(tmp_path / "in.pt", tmp_path / "mid.safetensors")
    ckport.convert(tmp_path / "mid.safetensors", tmp_path / "out.pt", strict=True)
    found = torch.load(tmp_path / "out.pt", weights_only=True, mmap=mmap)
    assert (type(found), list(found), found._metadata) == (type(state), list(state), state._metadata)
    assert all(torch.equal(found[key], state[key]) and found[key].data_ptr() % 64 == 0 for key in state)
    assert found["0.weight"].data_ptr() == found["2.weight"].data_ptr()


@pytest.mark.parametrize("how", ["zip", "stream", "protocol 5", "pickle", "pickle 2", "script", "trace"])
def test_a_module_opens_as_its_state_dict_however_it_was_saved(tmp_path, how):
    model, path = network().eval(), tmp_path / "model"
    if how.startswith("pickle"):
        path.write_bytes(pickle.dumps(model, 2 if how == "pickle 2" else 4))
    elif how in ("script", "trace"):
        model = torch.jit.script(model) if how == "script" else torch.jit.trace(model, torch.ones(2, 3))
        torch.jit.save(model, path)
    else:
        torch.save(model, path, pickle_protocol=5 if "5" in how else 2, _use_new_zipfile_serialization=how != "stream")
    assert_holds(path, model.state_dict())


def test_tensors_outside_a_modules_state_dict_are_reported(tmp_path):
    torch.save(network(), tmp_path / "in.pt")
    assert "cache" in ckport.convert(tmp_path / "in.pt", tmp_path / "out.npz").losses[0]


def test_a_frozen_scripts_weights_are_its_constants(tmp_path):
    layer = torch.nn.Linear(2, 3, bias=False).eval()
    torch.jit.save(torch.jit.freeze(torch.jit.script(layer), optimize_numerics=False), tmp_path / "in.pt")
    assert not ckport.convert(tmp_path / "in.pt", tmp_path / "out.npz").losses
    assert_holds(tmp_path / "in.pt", {"CONSTANTS.c0": layer.weight})


def test_beside_a_scripts_weights_its_constants_must_be_asked_for(tmp_path):
    layer = torch.nn.Linear(2, 3).eval()
    frozen = torch.jit.freeze(torch.jit.script(layer), preserved_attrs=["bias"], optimize_numerics=False)
    torch.jit.save(frozen, tmp_path / "in.pt")
    assert "constants=true" in " ".join(ckport.convert(tmp_path / "in.pt", tmp_path / "out.npz").losses)
    assert_holds(tmp_path / "in.pt", {"bias": layer.bias, "CONSTANTS.c0": layer.weight}, format="torch constants=true")


def test_lazy_conjugates_and_attributes_give_the_values_that_torch_does(tmp_path):
    wave, tagged = torch.tensor([1 + 2j, 3 - 4j]), torch.ones(2)
    tagged.tag = "mine"
    state = {
        "conj": wave.conj(),
        "neg": wave.clone().conj().imag,
        "tagged": tagged,
        "wide": torch.ones(3, 300, 300).permute(2, 0, 1),
    }
    torch.save(state, tmp_path / "in.pt")
    assert_holds(tmp_path / "in.pt", state)


def test_compressed_sparse_and_per_channel_tensors_open_as_components(tmp_path):
    dense = torch.tensor([[0.0, 2.0], [3.0, 0.0]])
    quantized = torch.quantize_per_channel(dense, torch.tensor([0.5, 1.0]), torch.tensor([0, 1]), 0, torch.qint8)
    torch.save({"csr": dense.to_sparse_csr(), "q": quantized}, tmp_path / "in.pt")
    found = ckport.load(tmp_path / "in.pt")
    assert [found["csr"][key].tolist() for key in ("crow_indices", "col_indices", "values")] == [
        [0, 1, 2],
        [1, 0],
        [2, 3],
    ]
    assert (found["q"]["int_repr"].tolist(), found["q"]["scale"].tolist()) == (quantized.int_repr().tolist(), [0.5, 1])


def test_a_whole_optimizer_keeps_the_state_of_every_parameter(tmp_path):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    torch.save(optimizer, tmp_path / "in.pt")
    assert [state["exp_avg"].shape for state in ckport.load(tmp_path / "in.pt")["state"].values()] == [(2, 2), (2,)]


def test_foreign_classes_are_reported_and_the_result_loads_by_default(tmp_path):
    report = ckport.convert(CORPUS / "torch/zip-foreign-objects/model.pt", tmp_path / "out.pt")
    assert "'config'" in " ".join(report.losses)
    assert torch.load(tmp_path / "out.pt")["config"]["width"] == 12


@pytest.mark.parametrize("source", ["torch/hf-sharded", "safetensors/hf-sharded"])
@pytest.mark.parametrize(
    ("format", "files"), [("safetensors shard=4kB", 2), ("torch shard=4kB", 2), ("safetensors", 1)]
)
def test_from_pretrained_loads_a_written_directory(tmp_path, source, format, files):
    from transformers import AutoModelForCausalLM

    ckport.convert(CORPUS / source, tmp_path / "out", dst_format=format)
    assert sum("model" in name for name in os.listdir(tmp_path / "out")) >= files
    ours, facts = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    theirs = AutoModelForCausalLM.from_pretrained(CORPUS / source).state_dict()
    assert not any(facts.values())
    assert all(torch.equal(tensor, theirs[key]) for key, tensor in ours.state_dict().items())


def test_shards_can_be_named_as_the_one_file_that_they_stand_for(tmp_path):
    for shard, count in (("4kB", 3), ("1GB", 1)):
        target = tmp_path / "model.safetensors"
        ckport.convert(CORPUS / "torch/hf-sharded", target, dst_format=f"safetensors shard={shard}", overwrite=True)
        assert min(len(os.listdir(tmp_path)), 3) == count
        assert not ckport.diff(target, CORPUS / "torch/hf-sharded")


def test_module_versions_are_typed_and_are_recorded_as_the_first_release_reads_them(tmp_path):
    torch.save(state := network().state_dict(), tmp_path / "in.pt")
    ckport.convert(tmp_path / "in.pt", tmp_path / "mid.safetensors")
    with ckport.open(tmp_path / "in.pt") as source, ckport.open(tmp_path / "mid.safetensors") as recorded:
        assert source.kinds == recorded.kinds and dict(source.kinds[()].extra)["1"] == (("version", 2),)
    with safetensors.safe_open(tmp_path / "mid.safetensors", "np") as file:
        record = json.loads(file.metadata()["ckport"])
    assert json.loads(record["kinds"][0][3]) == state._metadata

    del record["extras"]  # which the first release did not write
    arrays = safetensors.numpy.load_file(tmp_path / "mid.safetensors")
    safetensors.numpy.save_file(arrays, tmp_path / "old.safetensors", {"ckport": json.dumps(record)})
    ckport.convert(tmp_path / "old.safetensors", tmp_path / "out.pt", strict=True)
    assert torch.load(tmp_path / "out.pt", weights_only=True)._metadata == state._metadata


@pytest.mark.parametrize("extra", ["{", "[1]", '{"": {"version": []}}', (1, 2), 3])
def test_malformed_module_versions_are_an_error_and_no_bug(tmp_path, extra):
    with pytest.raises(ckport.Error, match="the _metadata of a state dict"):
        ckport.save(
            ckport.Node(ckport.Kind("dict", "collections.OrderedDict", extra=extra), {"a": 1}), tmp_path / "a.pt"
        )


def test_a_lazy_negative_pickles_as_its_recipe(tmp_path):
    torch.save(torch.ones(1 << 16, dtype=torch.complex64).conj().imag, tmp_path / "in.pt")
    with ckport.open(tmp_path / "in.pt", transforms=[f"average {tmp_path / 'in.pt'}"]) as ckpt:
        assert len(recipe := pickle.dumps(ckpt[()])) < 10_000
        assert bits(pickle.loads(recipe).numpy()) == bits(ckpt[()].numpy())
