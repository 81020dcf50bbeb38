"""`dequantize`. The corpus has each library's own files; these are their variants, packed here or by gguf and torch."""

import json
import pickle
import subprocess
import sys
import tracemalloc
import warnings

import gguf
import ml_dtypes
import numpy as np
import pytest
import torch

import ckport
from ckport import Checkpoint, Data, Error, Metadata, Tensor
from ckport_plugins.gguf_blocks import BLOCK_TYPES
from ckport_plugins.transforms.dequantizing import dequantize
from gguf_files import Type, metadata_of, random_blocks, write
from support import CORPUS, bits, floats

FP8 = ml_dtypes.float8_e4m3fn


def model(tensors, settings=None, **config):
    config |= {"quantization_config": settings} if settings else {}
    companions = {"config.json": Data.of(json.dumps(config).encode())} if config else {}
    return Checkpoint.from_tree(tensors, metadata=Metadata(companions=companions))


def plain(ckpt, dtype=None):
    return {"/".join(map(str, path)): bits(t.numpy()) for path, t in dequantize(dtype)(ckpt).tensors.items()}


def codes(width, *shape):
    return np.random.default_rng([width, *shape]).integers(0, 2**width, shape)


def packed(numbers, width):
    """Each row as one long integer with its first number lowest, cut into words."""
    size = 4 * -(-numbers.shape[1] * width // 32)
    rows = (sum(int(number) << width * at for at, number in enumerate(row)) for row in numbers)
    return np.array([np.frombuffer(row.to_bytes(size, "little"), "<i4") for row in rows])


@pytest.mark.parametrize(
    ("shape", "grid", "block", "settings"),
    [
        ((6, 10), (), (6, 10), {"quant_method": "fp8"}),
        ((6, 10), (1,), (6, 10), None),
        ((6, 10), (6, 1), (1, 10), {"quant_method": "fbgemm_fp8"}),
        ((6, 10), (6, 2), (1, 5), None),
        ((6, 10), (2, 3), (4, 4), {"quant_method": "fp8", "weight_block_size": [4, 4]}),
        ((6, 10), (2, 2), (4, 8), {"quant_method": "fp8", "weight_block_size": [4, 8]}),
        ((3, 6, 10), (3, 2, 3), (4, 4), {"quant_method": "fp8", "weight_block_size": [4, 4]}),
        ((3, 6, 10), (3, 1, 10), (6, 1), None),
        ((3, 6, 10), (3, 1, 1), (6, 10), None),
        ((130, 200), (2, 2), (128, 128), None),
    ],
)
def test_fp8_with_each_arrangement_of_scales(shape, grid, block, settings):
    weight, scale = floats(*shape).astype(FP8), np.asarray(floats(*grid))
    spread = np.kron(np.atleast_2d(scale), np.ones(block, "f4"))[..., : shape[-2], : shape[-1]]
    tensors = {"fc.weight": weight, "fc.weight_scale": scale, "fc.input_scale": floats(1), "fc.bias": floats(6)}
    expected = {"fc.weight": bits(weight.astype("f4") * spread), "fc.bias": bits(floats(6))}
    assert plain(model(tensors, settings)) == expected


@pytest.mark.parametrize("dtype", ["uint8", ml_dtypes.float8_e8m0fnu])
def test_a_scale_of_one_byte_is_a_power_of_two(dtype):
    weight, scale = floats(2, 4).astype(FP8), np.uint8([[126], [130]]).view(dtype)
    found = plain(model({"weight": weight, "weight_scale_inv": scale}))
    assert found == {"weight": bits(weight.astype("f4") * np.float32([[0.5], [8]]))}


@pytest.mark.parametrize("order", ["no index", "shuffled"])
@pytest.mark.parametrize("layout", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("width", [2, 3, 4, 8])
def test_gptq(width, layout, order):
    numbers, zeros, scales = codes(width, 32, 96), codes(width, 3, 32), floats(3, 32).astype("f2")
    index = np.arange(96, dtype="i4") // 40  # the last group is short
    stored_zeros = (zeros - 1) % 2**width if layout == "gptq" else zeros
    tensors = {"qweight": packed(numbers, width).T, "qzeros": packed(stored_zeros, width), "scales": scales}
    if order == "shuffled":
        tensors["g_idx"] = index = np.random.default_rng(0).permutation(index)
    settings = {"quant_method": "gptq", "bits": width, "group_size": 40, "checkpoint_format": layout}
    expected = (numbers - zeros[index].T).astype("f4") * scales[index].T.astype("f4")
    assert plain(model({"fc": tensors}, settings)) == {"fc/weight": bits(expected)}


@pytest.mark.parametrize("zero_points", [None, "packed", "int8"])
@pytest.mark.parametrize("width", [3, 4, 8])
def test_compressed_tensors(width, zero_points):
    numbers, scales, half = codes(width, 10, 36), floats(10, 3).astype(ml_dtypes.bfloat16), 2 ** (width - 1)
    zeros = codes(width, 10, 3) if zero_points else np.full((10, 3), half)
    tensors = {"weight_packed": packed(numbers, width), "weight_scale": scales, "weight_shape": np.array([10, 36])}
    if zero_points:
        tensors["weight_zero_point"] = (
            packed(zeros.T, width).T if zero_points == "packed" else (zeros - half).astype("i1")
        )
    group = {"weights": {"num_bits": width, "group_size": 12}}
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"0": group}}
    expected = (numbers - zeros.repeat(12, 1)).astype("f4") * scales.astype("f4").repeat(12, 1)
    assert plain(model(tensors, settings)) == {"weight": bits(expected)}


def test_mxfp4_under_openais_names_keeps_its_axes():
    with ckport.open(CORPUS / "quantized/mxfp4-gpt-oss/model") as ckpt:
        name = "model.layers.0.mlp.experts.down_proj"
        swapped = dequantize()(ckpt)[name,].numpy()
        parts = {f"mlp2_weight.{part}": ckpt[f"{name}_{part}",] for part in ("blocks", "scales")}
        assert plain(model(parts)) == {"mlp2_weight": bits(swapped.swapaxes(1, 2))}


@pytest.mark.parametrize("name", ["awq-gemm", "gptq", "fp8-short-edges", "fp8-whole-blocks", "mxfp4-gpt-oss"])
def test_weights_without_their_config_give_the_same(name):
    directory = CORPUS / "quantized" / name / "model"
    with ckport.open(directory) as ckpt:
        assert plain(ckpt.with_metadata(companions={})) == plain(ckpt)


def test_config_names_the_settings_of_a_lone_file(tmp_path):
    (tmp_path / "config.json").write_text(
        '{"quantization_config": {"quant_method": "fp8", "weight_block_size": [3, 3]}}'
    )
    ckport.save({"weight": np.ones((4, 4), FP8), "weight_scale_inv": floats(2, 2)}, tmp_path / "fp8.safetensors")
    found = ckport.load(
        tmp_path / "fp8.safetensors", transforms=[f"dequantize config={tmp_path.as_posix()}/config.json"]
    )
    assert bits(found["weight"]) == bits(floats(2, 2)[[0, 0, 0, 1]][:, [0, 0, 0, 1]])


@pytest.mark.parametrize("name", sorted(set(BLOCK_TYPES) - {"Q8_1", "Q8_K", "Q1_0"}))
def test_every_type_of_gguf(tmp_path, name):
    blocks, kind = random_blocks(Type[name], 2, 3)
    with ckport.open(write(tmp_path / "in.gguf", {"w": (blocks, kind)})) as ckpt, np.errstate(all="ignore"):
        np.testing.assert_array_equal(dequantize()(ckpt)["w",].numpy(), gguf.dequantize(blocks, kind), strict=True)


def test_a_type_that_gguf_cannot_dequantize_stops_no_other(tmp_path):
    tensors = {"w": (gguf.quantize(floats(2, 32), Type.Q8_0), Type.Q8_0), "odd": random_blocks(Type.Q8_K, 1)}
    file = write(tmp_path / "in.gguf", tensors)
    report = ckport.convert(file, tmp_path / "out.safetensors", transforms=["dequantize bf16"])
    assert "odd/Q8_K" in report.losses[0]
    found = ckport.load(tmp_path / "out.safetensors")["w"]
    assert bits(found) == bits(gguf.dequantize(*tensors["w"]).astype(ml_dtypes.bfloat16))


def test_without_the_gguf_package_the_extra_is_named():
    code = "import sys, ckport; sys.modules['gguf'] = None; ckport.open(sys.argv[1], transforms=['dequantize'])"
    file = CORPUS / "quantized/gguf-q4_0/model.gguf"
    assert "ckport[gguf]" in subprocess.run([sys.executable, "-c", code, file], capture_output=True, text=True).stderr


def test_a_dequantized_gguf_file_names_its_new_type(tmp_path):
    tensors = {"w": (gguf.quantize(floats(2, 32), Type.Q8_0), Type.Q8_0)}
    file = write(
        tmp_path / "in.gguf", tensors, fill=lambda writer: writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    )
    ckport.convert(file, tmp_path / "out.gguf", transforms=["dequantize float16"], strict=True)
    assert metadata_of(tmp_path / "out.gguf")["general.file_type"][1] == gguf.LlamaFileType.MOSTLY_F16


@pytest.fixture
def quietly():
    """torch has deprecated its quantized tensors, but people's files still have them."""
    with warnings.catch_warnings(action="ignore"):
        yield


@pytest.mark.parametrize("via", [None, "safetensors"])
def test_torchs_tensors(tmp_path, quietly, via):
    values = torch.from_numpy(floats(3, 4, 5))
    tensors = {
        str(kind): torch.quantize_per_tensor(values, 0.037, 3, kind)
        for kind in (torch.qint8, torch.quint8, torch.qint32)
    }
    for axis, count in enumerate(values.shape):
        scales = torch.from_numpy(abs(floats(count)).astype("f8") / 17)
        tensors[f"axis{axis}"] = torch.quantize_per_channel(values, scales, torch.arange(count), axis, torch.qint8)
    torch.save(tensors, file := tmp_path / "in.pt")
    if via:
        ckport.convert(file, file := tmp_path / f"via.{via}")
    with ckport.open(file) as ckpt:
        assert plain(ckpt) == {name: bits(tensor.dequantize().numpy()) for name, tensor in tensors.items()}


@pytest.mark.parametrize("whole", [False, True], ids=["state dict", "module"])
@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
def test_torchs_packed_layers_load_into_the_plain_model(tmp_path, quietly, dtype, whole):
    from torch.ao import quantization

    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Embedding(7, 4), torch.nn.Linear(4, 3), torch.nn.Linear(3, 2, bias=False))
    linear = quantization.default_dynamic_qconfig if dtype is torch.qint8 else quantization.float16_dynamic_qconfig
    specs = {torch.nn.Linear: linear, torch.nn.Embedding: quantization.float_qparams_weight_only_qconfig}
    quantized = quantization.quantize_dynamic(layers, specs)
    torch.save(quantized if whole else quantized.state_dict(), tmp_path / "in.pt")
    ckport.convert(tmp_path / "in.pt", tmp_path / "out.pt", transforms=["dequantize"])
    layers.load_state_dict(torch.load(tmp_path / "out.pt"), strict=True)
    for ours, theirs in zip(layers, quantized, strict=True):
        assert torch.equal(ours.weight, theirs.weight().dequantize())
    assert torch.equal(layers[1].bias, quantized[1].bias())


def test_the_config_loses_its_settings_and_gives_the_dtype(tmp_path):
    tensors = {"weight": floats(2, 2).astype(FP8), "weight_scale": floats(1)}
    text_config = {"hidden_size": 2, "quantization_config": {"quant_method": "fp8"}}
    ckpt = model(tensors, torch_dtype="bfloat16", text_config=text_config)
    companions = {**ckpt.metadata.companions, "quantize_config.json": Data.of(b"{}")}
    result = dequantize()(ckpt.with_metadata(companions=companions))
    assert result["weight",].dtype == "bfloat16"
    found = {name: json.loads(data.read()) for name, data in result.metadata.companions.items()}
    assert found == {"config.json": {"torch_dtype": "bfloat16", "text_config": {"hidden_size": 2}}}


def test_each_component_of_a_pipeline_has_its_own_config():
    tree = {"unet": {"weight": floats(2, 2).astype(FP8), "weight_scale": floats(1)}, "vae": {"weight": floats(2)}}
    config = {"dtype": "float16", "quantization_config": {"quant_method": "fp8"}}
    companions = {"unet/config.json": Data.of(json.dumps(config).encode()), "vae/config.json": Data.of(b"{}")}
    result = dequantize()(Checkpoint.from_tree(tree, metadata=Metadata(companions=companions)))
    assert [tensor.dtype for tensor in result.tensors.values()] == ["float16", "float32"]
    assert json.loads(result.metadata.companions["unet/config.json"].read()) == {"dtype": "float16"}


ONLINE = {"config_groups": {"v": {"apply": [{"location": "weight_input"}, {"location": "input"}]}}}
GPTQ = {"qweight": np.zeros((4, 8), "i4"), "qzeros": np.zeros((1, 1), "i4"), "scales": floats(1, 8)}


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        ({"w": floats(2, 2)}, None, "no quantized weights"),
        ({"weight": floats(2, 2).astype(FP8)}, None, "no quantized weights.*cast bfloat16"),
        ({"weight": floats(2, 2).astype(FP8)}, {"quant_method": "fp8"}, "needs 'weight_scale_inv'"),
        ({"w": floats(2, 2)}, {"quant_method": "bitsandbytes"}, "quantized with bitsandbytes"),
        ({"weight": np.zeros((4, 1), "u1"), "weight.absmax": floats(1)}, None, "does not know.*weight.absmax"),
        (GPTQ, {"quant_method": "gptq", "checkpoint_format": "marlin"}, "layout 'marlin'"),
        (GPTQ, {"quant_method": "compressed-tensors", "transform_config": ONLINE}, "rotate their activations"),
        (GPTQ, {"quant_method": "awq", "version": "GEMV"}, "layout 'gemv'"),
        (GPTQ | {"scales": floats(1, 7)}, {"quant_method": "gptq"}, "do not fit together as GPTQ"),
        (GPTQ | {"weight": floats(1)}, None, "would become 'weight', which exists"),
        (GPTQ | {"g_idx": np.full(32, 5)}, None, "groups beyond"),
        (
            {"weight": floats(8, 8).astype(FP8), "weight_scale_inv": floats(2, 2)},
            {"quant_method": "fp8", "weight_block_size": [2, 2]},
            "do not fit together",
        ),
    ],
)
def test_refusals(tensors, settings, message):
    with pytest.raises(Error, match=message):
        plain(model(tensors, settings))


LARGE = {
    "fp8": {"weight": ("float8_e4m3fn", 4096, 4096), "weight_scale_inv": ("float32", 32, 32)},
    "gptq": {"qweight": ("int32", 512, 4096), "qzeros": ("int32", 32, 512), "scales": ("float16", 32, 4096)},
    "awq": {"qweight": ("int32", 4096, 512), "qzeros": ("int32", 32, 512), "scales": ("float16", 32, 4096)},
    "mxfp4": {"w_blocks": ("uint8", 4, 2048, 64, 16), "w_scales": ("uint8", 4, 2048, 64)},
    "gguf": {"w.Q4_0": ("uint8", 4096, 2304)},
}


@pytest.mark.parametrize("scheme", LARGE)
def test_a_large_weight_streams_and_any_part_can_be_read(scheme):
    def random(dtype, *shape):
        size = np.prod(shape) * ckport.dtypes.itemsize(dtype)
        return Tensor(dtype, shape, Data.of(np.random.default_rng(0).integers(0, 60, size, "u1")))

    (weight,) = dequantize()(model({name: random(*form) for name, form in LARGE[scheme].items()})).values()
    start, middle = 10 * 2**20 + 12, b""
    tracemalloc.start()
    try:
        at = 0
        for chunk in weight.data.chunks():
            middle += chunk[max(start - at, 0) : max(start + 1000 - at, 0)]
            at += len(chunk)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < weight.nbytes / 2
    sent = pickle.dumps(weight)  # as to a cluster: the recipe, not the values
    assert len(sent) < weight.nbytes / 2
    assert pickle.loads(sent).data.read(start, start + 1000) == middle


@pytest.mark.parametrize("before", [[], ["join ."]], ids=["nested", "joined"])
@pytest.mark.parametrize("kind", [torch.quint4x2, torch.quint2x4])
def test_torchs_tensors_of_several_codes_in_a_byte(tmp_path, quietly, kind, before):
    values = torch.from_numpy(abs(floats(3, 2, 5)))
    tensors = {
        "whole": torch.quantize_per_tensor(values, 0.25, 1, kind),
        "rows": torch.quantize_per_channel(values, torch.tensor([0.25, 0.5, 0.125]), torch.ones(3), 0, kind),
    }
    torch.save(tensors, tmp_path / "in.pt")
    found = ckport.load(tmp_path / "in.pt", transforms=[*before, "dequantize"], into="torch")
    torch.testing.assert_close(dict(found), {name: each.dequantize() for name, each in tensors.items()}, rtol=0, atol=0)


def test_rows_that_are_too_short_to_tell_the_width_of_the_codes_are_refused(tmp_path):
    torch.save({"w": torch.quantize_per_tensor(torch.ones(3, 2), 1.0, 0, torch.quint4x2)}, tmp_path / "in.pt")
    with pytest.raises(ckport.Error, match="quint4x2 or quint2x4"):
        ckport.load(tmp_path / "in.pt", transforms=["dequantize"])
