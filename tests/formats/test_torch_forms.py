"""torch's forms beside a plain `torch.save`, each held against what torch itself loads."""

import io
import pickle
import struct
import tarfile
import zipfile
from collections import OrderedDict
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from torch.ao import quantization

import ckport
from judges import from_torch
from support import bits

pytestmark = [
    pytest.mark.usefixtures("here"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning"),
]
FIXTURES = Path(__file__).parent / "pickles"


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.register_buffer("window", torch.randn(3, 8).T[2:6, 1])
        self.register_buffer("cache", torch.randn(4), persistent=False)

    def forward(self, x):
        return self.second(self.first(x)) * self.window + self.cache


def assert_holds(found, state):
    assert {key: bits(array) for key, array in found.items()} == {k: bits(from_torch(t)) for k, t in state.items()}


def assert_tied(path):
    with ckport.open(path) as ckpt:
        assert ckpt["first.weight",] is ckpt["second.weight",]


class EarlyParameter:
    """Pickles as a Parameter did before torch 0.4."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __reduce__(self):
        return torch.nn.Parameter, (), (self.tensor, None, None, True, False)


def save_tar(path, tree, tensors, storages, views=()):
    """`tensors` has (tensor, key of its storage) by key, and `storages` a flat tensor by key."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return next((str(key) for key, (tensor, _) in tensors.items() if tensor is value), None)

    def dumps(*values):
        return b"".join(pickle.dumps(value, 2) for value in values)

    Pickler(objects := io.BytesIO(), 2).dump(tree)
    members = {"sys_info": dumps({"protocol_version": 1000}), "pickle": objects.getvalue()}
    members |= {"tensors": dumps(len(tensors)), "storages": dumps(len(storages))}
    for key, (tensor, storage) in tensors.items():
        numbers = *tensor.shape, *tensor.stride(), tensor.storage_offset()
        members["tensors"] += dumps((key, storage, torch.FloatTensor))
        members["tensors"] += struct.pack(f"<ii{len(numbers)}q", tensor.ndim, -1, *numbers)
    for key, flat in storages.items():
        kind = getattr(torch, flat.type().removeprefix("torch.").replace("Tensor", "Storage"))
        members["storages"] += dumps((key, "cpu", kind)) + struct.pack("<q", len(flat)) + flat.numpy().tobytes()
    members["storages"] += dumps(list(views))
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(content), 1.5
            archive.addfile(member, io.BytesIO(content))


def early_weights(path):
    flat, steps = torch.randn(24), torch.arange(3)
    weight, window = flat.view(6, 4).T, torch.zeros(8)[1::2]
    tree = OrderedDict(weight=EarlyParameter(weight), tied=weight, window=window, steps=steps)
    tensors = {1: (weight, 10), 2: (window, 12), 3: (steps, 11)}
    save_tar(path, tree, tensors, {10: flat, 11: steps}, [(12, 10, 5, 8)])


def test_the_tar_format_with_parameters_and_views_of_storages():
    early_weights("old.pth")
    assert_holds(ckport.load("old.pth"), torch.load("old.pth", weights_only=False))
    ckport.convert("old.pth", "new.pt", strict=True)
    found = torch.load("new.pt")
    assert found["weight"].data_ptr() == found["tied"].data_ptr()


@pytest.mark.parametrize("size", [2100, 4700, 7200])
def test_a_cut_tar_is_damaged(size):
    early_weights("old.pth")
    Path("cut").write_bytes(Path("old.pth").read_bytes()[:size])
    with pytest.raises(ckport.Damaged, match=r"cut short|lacks the member"):
        ckport.load("cut")


def test_a_tensor_from_before_0_3_is_an_object_with_its_view_for_a_state():
    class Early:
        def __reduce__(self):
            return torch.FloatTensor, (), (torch.arange(6.0).storage(), 1, (2, 2), (1, 2))

    torch.save({"w": Early()}, "old.pth", _use_new_zipfile_serialization=False)
    assert_holds(ckport.load("old.pth"), torch.load("old.pth", weights_only=False))


def test_an_exported_program_is_its_state_dict_and_its_constants_can_be_had():
    torch.export.save(torch.export.export(Network(), (torch.ones(1, 4),)), "model.pt2")
    program = torch.export.load("model.pt2")
    assert_holds(ckport.load("model.pt2"), program.state_dict)
    assert_holds(ckport.load("model.pt2", format="torch constants=true"), program.state_dict | program.constants)
    assert_tied("model.pt2")
    (loss,) = ckport.convert("model.pt2", "out.pt").losses
    assert "cache" in loss and "constants=true" in loss
    Network().load_state_dict(torch.load("out.pt"))

    zipfile.ZipFile("model.pt2").extractall()
    assert not ckport.diff("model", "model.pt2")


def test_several_programs_open_under_their_names():
    layers = {"encoder": torch.nn.Linear(2, 3), "decoder": torch.nn.Linear(2, 1)}
    programs = {name: torch.export.export(layer, (torch.ones(2),)) for name, layer in layers.items()}
    torch.export.pt2_archive._package.package_pt2("both.pt2", exported_programs=programs)
    found = ckport.load("both.pt2")
    for name, layer in layers.items():
        assert_holds(found[name], layer.state_dict())


@pytest.mark.parametrize("version", ["2.5", "2.8"])
def test_earlier_layouts_of_exported_programs(version):
    path = FIXTURES / f"torch-{version}.pt2"
    assert_holds(ckport.load(path, format="torch constants=true"), torch.load(FIXTURES / "exported.pt"))
    assert not ckport.convert(path, "out.pt", src_format="torch constants=true").losses
    assert_tied(path)


def test_a_script_that_torch_no_longer_loads():
    assert_holds(ckport.load(FIXTURES / "script-1.1.pt"), torch.load(FIXTURES / "script-1.1-state.pt"))
    assert not ckport.convert(FIXTURES / "script-1.1.pt", "out.pt").losses


def test_a_package_of_one_pickle_is_that_pickle():
    with torch.package.PackageExporter("package.pt") as package:
        package.extern("**")
        package.save_pickle("model", "model.pkl", Network())
    assert_holds(ckport.load("package.pt"), Network().state_dict())
    assert_tied("package.pt")
    (loss,) = ckport.convert("package.pt", "out.pt").losses
    assert "cache" in loss


def test_a_package_with_traced_and_scripted_modules_and_resources(monkeypatch):
    monkeypatch.setattr(torch.package.package_exporter, "_gate_torchscript_serialization", False)
    layer = torch.nn.Sequential(torch.nn.Linear(2, 3))
    models = {"fx": torch.fx.symbolic_trace(layer), "script": torch.nn.Sequential(torch.jit.script(layer))}
    with torch.package.PackageExporter("package.pt") as package:
        package.extern("**")
        for name, model in models.items():
            package.save_pickle("models.all", name, model)
        package.save_text("config", "labels.txt", "cat dog")
    found, importer = ckport.load("package.pt"), torch.package.PackageImporter("package.pt")
    for name in models:
        assert_holds(found["models"]["all"][name], importer.load_pickle("models.all", name).state_dict())
    (loss,) = ckport.convert("package.pt", "out.pt").losses
    assert "config/labels.txt" in loss


@pytest.mark.parametrize("named", ["weights", "weights/data.pkl"])
@pytest.mark.parametrize("is_script", [False, True])
def test_an_unzipped_file(named, is_script):
    model = torch.nn.Linear(2, 3)
    torch.jit.script(model).save("weights.pt") if is_script else torch.save(model.state_dict(), "weights.pt")
    zipfile.ZipFile("weights.pt").extractall("unzipped")
    ckport.convert(f"unzipped/{named}", "out.pt", strict=True)
    model.load_state_dict(torch.load("out.pt"))
    assert not ckport.diff("out.pt", "weights.pt")

    Path("unzipped/weights/data/1").unlink()
    with pytest.raises(ckport.Damaged, match="data/1 is missing"):
        ckport.load(f"unzipped/{named}")


@pytest.mark.parametrize("format", ["torch", "safetensors"])
def test_weights_that_are_written_beside_an_unzipped_file_are_what_the_directory_holds(format):
    torch.save({"old": torch.ones(1)}, "weights.pt")
    zipfile.ZipFile("weights.pt").extractall()
    ckport.save({"new": np.ones(1)}, "weights", format=format, overwrite=True)
    assert list(ckport.load("weights")) == ["new"] and Path("weights/data/0").exists()


def test_a_module_that_fx_traced_also_as_a_submodule():
    traced = torch.fx.symbolic_trace(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)))
    for model in (traced, torch.nn.ModuleDict({"inner": traced})):
        torch.save(model, "fx.pt")
        assert_holds(ckport.load("fx.pt"), model.state_dict())


def quantized():
    layers = torch.nn.Conv2d(2, 3, 2), torch.nn.Conv2d(3, 3, 1, bias=False), torch.nn.Linear(2, 4)
    layers += (torch.nn.Linear(4, 4),)
    model = torch.nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()).eval()
    model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    observed = quantization.prepare(model)
    observed(torch.randn(2, 2, 3, 3))
    return quantization.convert(observed)


def test_a_quantized_module_is_its_state_dict():
    torch.save(model := quantized(), "module.pt")
    torch.save(model.state_dict(), "state.pt")
    assert not ckport.diff("module.pt", "state.pt")
    assert bits(ckport.load("module.pt")["1.weight"]["int_repr"]) == bits(model[1].weight().int_repr().numpy())


def test_quantized_recurrent_layers_are_their_state_dict():
    model = torch.nn.ModuleList([torch.nn.LSTM(2, 2), torch.nn.LSTMCell(2, 2), torch.nn.GRUCell(2, 2)])
    torch.save(model := quantization.quantize_dynamic(model), "module.pt")
    torch.save(model.state_dict(), "state.pt")
    assert not ckport.diff("module.pt", "state.pt")


@pytest.mark.parametrize("how", ["script", "trace"])
def test_a_quantized_script_has_the_names_of_the_module_that_it_came_from(how):
    model = quantized()
    torch.save(model.state_dict(), "state.pt")
    (torch.jit.script(model) if how == "script" else torch.jit.trace(model, torch.ones(1, 2, 3, 3))).save("script.pt")
    with ckport.open("script.pt") as found, ckport.open("state.pt") as wanted:
        assert {path: bits(tensor.numpy()) for path, tensor in found.tensors.items()} == {
            path: bits(tensor.numpy()) for path, tensor in wanted.tensors.items()
        }


def test_four_bit_quantized_tensors_are_their_bytes_and_their_size():
    tensor = torch.quantize_per_tensor(torch.rand(3, 4) * 7, 0.5, 0, torch.quint4x2)
    torch.save({"q": tensor}, "in.pt")
    found = ckport.load("in.pt")["q"]
    assert (found["int_repr"].tolist(), found["size"]) == (tensor.int_repr().tolist(), [3, 4])


def every_pair(*shape):
    return (torch.arange(np.prod(shape)) % 256).to(torch.uint8).reshape(shape).view(torch.float4_e2m1fn_x2)


def assert_same_pairs(found, wanted):
    assert found.dtype == torch.float4_e2m1fn_x2 and torch.equal(found.view(torch.uint8), wanted.view(torch.uint8))


def test_fp4_has_the_low_four_bits_first():
    torch.save(torch.tensor([[0x21, 0xF7]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2), "in.pt")
    assert ckport.load("in.pt", transforms=["cast float32"]).tolist() == [[0.5, 1, 6, -6]]


@pytest.mark.parametrize(
    "pairs", [every_pair(3, 5).T, every_pair(0, 2), every_pair(700, 1001)], ids=["view", "0", "big"]
)
def test_fp4_is_written_back_packed(pairs):
    torch.save({"pairs": pairs, "bytes": torch.ones(3, dtype=torch.uint8)}, "in.pt")
    ckport.convert("in.pt", "mid.safetensors", strict=True)
    assert_same_pairs(safetensors.torch.load_file("mid.safetensors")["pairs"], pairs)
    safetensors.torch.save_file({"pairs": pairs.view(torch.uint8).contiguous().view(pairs.dtype)}, "theirs.safetensors")
    ckport.convert("theirs.safetensors", "out.pt", strict=True)
    assert_same_pairs(torch.load("out.pt")["pairs"], pairs)


def test_fp4_passes_to_and_from_live_tensors_and_can_be_cut_between_a_pair():
    ckport.save({"pairs": (pairs := every_pair(4, 6))}, "in.pt")
    assert_same_pairs(torch.load("in.pt")["pairs"], pairs)
    assert_same_pairs(ckport.load("in.pt", into="torch")["pairs"], pairs)
    with ckport.open("in.pt") as ckpt:
        whole = ckpt["pairs",]
        assert bits(whole.slice(1, 3, 8).numpy()) == bits(whole.numpy()[:, 3:8])


@pytest.mark.parametrize("name", ["out.pt", "out.safetensors"])
def test_fp4_that_makes_no_pairs_is_refused(name):
    with pytest.raises(ckport.Error, match=r"'odd' is float4_e2m1fn\[2, 3\], but FP4 is stored in pairs"):
        ckport.save({"odd": np.zeros((2, 3), ml_dtypes.float4_e2m1fn)}, name)


def test_a_type_that_ckport_lacks_does_not_stop_the_others():
    torch.save({"w": torch.ones(2), "bits": torch.tensor([7], dtype=torch.int16).view(torch.bits16)}, "in.pt")
    assert "torch.bits16" in ckport.convert("in.pt", "out.npz").losses[0]
    assert {name: array.tolist() for name, array in np.load("out.npz").items()} == {"w": [1, 1], "bits": [7]}

    torch.save({"w": torch.ones(2), "new": torch.ones(2, dtype=torch.uint16)}, "in.pt")
    zipfile.ZipFile("in.pt").extractall()
    Path("in/data.pkl").write_bytes(Path("in/data.pkl").read_bytes().replace(b"uint16", b"posit8"))
    assert "'new'" in ckport.convert("in", "rest.npz").losses[0]
    assert list(np.load("rest.npz")) == ["w"]


def test_nor_does_one_in_safetensors():
    header = b'{"six":{"dtype":"F6_E2M3","shape":[4],"data_offsets":[0,3]},'
    header += b'"w":{"dtype":"U8","shape":[1],"data_offsets":[3,4]}}'
    Path("in.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes([1, 2, 3, 4]))
    assert "'six' is F6_E2M3[4]" in ckport.convert("in.safetensors", "out.npz").losses[0]
    assert {name: array.tolist() for name, array in np.load("out.npz").items()} == {"six": [1, 2, 3], "w": [4]}
