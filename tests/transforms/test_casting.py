import itertools
import subprocess
import sys
import tracemalloc

import jax
import numpy as np
import pytest
import torch

import ckport
from ckport import dtypes
from support import bits, floats
from trees import applied, notes, refusal, result

NARROW = ["bfloat16", "float16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]


def awkward(dtype):
    """Every tie between two values of a narrow type with its two neighbours, and NaN and the infinities."""
    with np.errstate(all="ignore"):
        if dtypes.itemsize(dtype) < 4:
            return np.arange(256 ** dtypes.itemsize(dtype), dtype=f"u{dtypes.itemsize(dtype)}").view(
                dtypes.to_numpy(dtype)
            )
        ties = (np.arange(1 << 17, dtype="u4") << 15).view("f4")
        ties = np.concatenate([ties, (np.arange(0x33000, 0x47900, dtype="u4") << 12).view("f4")]).astype(dtype)
        return np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])


def cast(array, dtype, options=""):
    return result({"x": array}, f"cast {dtype} x {options}")["x"]


def by_torch(array, dtype):
    tensor = torch.from_numpy(array.view("u1")).view(getattr(torch, array.dtype.name))
    return tensor.to(getattr(torch, dtype)).view(torch.uint8).numpy().view(dtypes.to_numpy(dtype))


def by_jax(array, dtype):
    with jax.enable_x64():
        return np.asarray(jax.numpy.asarray(array).astype(dtype))


def values(array):
    """The bits, with one NaN for all: the frameworks do not agree on its payload."""
    with np.errstate(all="ignore"):
        wide = array.astype("f8")
    return array.dtype, np.where(np.isnan(wide), np.nan, wide).tobytes()


@pytest.mark.parametrize("target", [*NARROW, "float32"])
@pytest.mark.parametrize("source", ["float64", "float32", "bfloat16", "float16", "float8_e5m2"])
def test_rounds_as_torch_does(source, target):
    array = awkward(source)
    saturate = "saturate=true" if target == "float8_e4m3fn" else ""
    assert values(cast(array, target, saturate)) == values(by_torch(array, target))


@pytest.mark.parametrize("target", [*NARROW, "float32"])
@pytest.mark.parametrize("source", ["float32", "bfloat16", "float16", "float8_e4m3fn"])
def test_rounds_as_jax_does(source, target):
    array = awkward(source)
    assert values(cast(array, target)) == values(by_jax(array, target))


@pytest.mark.parametrize("target", ["bfloat16", "float16"])
def test_float64_is_rounded_twice_as_jax_does(target):
    array = awkward("float64")
    array = array[~(abs(array) < np.finfo("f4").tiny)]  # XLA flushes these to zero on a CPU
    assert values(cast(array, target)) == values(by_jax(array, target))


def test_any_float32_becomes_the_float16_that_numpy_makes():
    array = np.random.default_rng(0).integers(0, 1 << 32, 1 << 19, dtype="u4").view("f4")
    with np.errstate(all="ignore"):
        for part in (array, array[abs(array) <= 65504]):  # with and without values that need special care
            assert bits(cast(part, "float16")) == bits(part.astype("f2"))


def test_a_nan_becomes_the_bfloat16_that_jax_makes():
    nans = np.array([0x7F800001, 0x7FFFFFFF, 0xFF800001, 0xFFFFFFFF], "u4").view("f4")
    assert bits(cast(nans, "bfloat16")) == bits(by_jax(nans, "bfloat16"))


@pytest.mark.parametrize(
    ("array", "target"),
    [
        (np.array([2**30 + 2**22 + 1, -7, 2**62]), "bfloat16"),
        (np.array([300, -1, 5]), "uint8"),
        (np.array([1.9, -1.9, 1e30, -1e30, np.nan, 2.0**31], "f4"), "int32"),
        (np.array([2.0**63, -(2.0**63), 0.5]), "int64"),
        (np.array([0, -0.0, 2, np.nan], "f4"), "bool"),
        (np.array([True, False]), "bfloat16"),
        (np.array([1 + 2j]), "complex64"),
    ],
)
def test_other_numbers_convert_as_in_jax(array, target):
    assert bits(cast(array, target)) == bits(by_jax(array, target))


def test_every_real_dtype_becomes_every_other():
    real = sorted(name for name in dtypes.STANDARD | dtypes.EXTENDED if not name.startswith("complex"))
    for source, target in itertools.product(real, real):
        one = np.ones((1, 2)).astype(dtypes.to_numpy(source))
        assert bits(cast(one, target)) == bits(np.ones((1, 2)).astype(dtypes.to_numpy(target))), (source, target)


@pytest.mark.parametrize(
    ("spec", "changed"),
    [
        ("cast float16", {"w"}),
        ("cast fp16 state", {"w"}),
        ("cast float16 state/*", {"w"}),
        ("cast float16 **", {"w"}),
        ("cast float16 state/count", {"count"}),
        ("cast float16 state **/mask", {"w", "mask"}),
        ("cast int16 state", {"count"}),
        ("cast int16 **/w", {"w"}),
    ],
)
def test_a_tensor_changes_its_kind_of_number_only_when_named(spec, changed):
    state = {"w": floats(2), "count": np.int32(4), "mask": np.ones(2, bool), "z": np.ones(1, "c8"), "s": np.array("a")}
    after = result({"state": state}, spec)["state"]
    assert {key for key in state if after[key].dtype != state[key].dtype} == changed


def test_a_tie_stays_one_and_an_empty_tensor_casts():
    shared = floats(3)
    ckpt = applied({"a": shared, "b": shared, "none": floats(0, 2)}, "cast bfloat16")
    assert ckpt["a",] is ckpt["b",]
    assert result(ckpt)["none"].shape == (0, 2)


@pytest.mark.parametrize(
    ("value", "spec", "outcome"),
    [
        (1e5, "float16", "became infinite or NaN"),
        (-3.4e38, "bfloat16", "became infinite or NaN"),
        (np.inf, "float8_e4m3fn", "became infinite or NaN"),
        (1e5, "float16 saturate=true", "were clamped"),
        (100, "float4_e2m1fn", "were clamped"),
        (300, "int8 big", "were clamped"),
    ],
)
def test_overflow_is_one_note_for_a_tensor_of_many_blocks(value, spec, outcome):
    tree = {"big": np.full(600_000, value, "f4"), "small": floats(3)}
    assert notes(tree, f"cast {spec}") == {f"Values of 'big' overflow {spec.split()[0]}, and {outcome}.": True}


def test_what_was_infinite_or_rounds_to_the_largest_value_is_no_overflow():
    assert notes({"mask": np.array([-np.inf, np.nan, 65519], "f4")}, "cast float16") == {}


def test_saturation_clamps_and_keeps_infinity():
    assert cast(np.array([1e9, -1e9, np.inf]), "float16", "saturate=true").tolist() == [65504, -65504, np.inf]
    assert cast(np.array([300, -300, 5]), "int8", "saturate=true").tolist() == [127, -128, 5]


def test_overflow_is_reported_and_strict_refuses_it(tmp_path, cli):
    ckport.save({"w": np.array([1e6], "f4")}, tmp_path / "in.safetensors")
    lenient = cli("convert", tmp_path / "in.safetensors", tmp_path / "out.safetensors", "-t", "cast float16")
    assert lenient.status == 0 and "'w' overflow float16" in lenient.err
    strict = cli("convert", tmp_path / "in.safetensors", tmp_path / "no.safetensors", "-t", "cast float16", "--strict")
    assert strict.status == 2 and not (tmp_path / "no.safetensors").exists()


def test_memory_does_not_grow_with_the_tensor():
    size = 1 << 27
    huge = ckport.Tensor("float32", [size // 4], ckport.Data.stream(size, lambda: [bytes(1 << 19)] * (size >> 19)))
    narrowed = applied({"w": huge}, "cast bfloat16")["w",]
    tracemalloc.start()
    total = sum(map(len, narrowed.data.chunks()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == size // 2 and peak < 1 << 23


def test_the_common_floats_need_no_ml_dtypes(tmp_path):
    ckport.save({"w": floats(3)}, tmp_path / "in.safetensors")
    program = """
import sys, ckport
specs = ["cast bfloat16", "cast float8_e4m3fn", "cast float8_e5m2", "cast float32"]
ckport.convert("in.safetensors", "out.safetensors", transforms=specs)
assert "ml_dtypes" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("cast bfloat", ["not a dtype", "Did you mean 'bfloat16'?"]),
        ("cast str32", ["not a type of number"]),
        ("cast int32", ["only of tensors that a pattern selects"]),
        ("cast float32 z", ["at 'z'", "complex64[1] cannot become float32"]),
    ],
)
def test_a_mistake_is_refused(spec, message):
    with refusal(*message):
        applied({"z": np.ones(1, "c8")}, spec)


def test_weights_go_from_bfloat16_to_float16_by_the_short_way_with_the_same_bits():
    every = awkward("bfloat16")
    array = np.concatenate([every[:, None], np.ones((len(every), 15), every.dtype)], axis=1)
    assert values(cast(array, "float16")) == values(by_torch(array, "float16"))
    assert len(notes({"x": array}, "cast float16")) == 1
    assert not notes({"x": array[:0x4780]}, "cast float16")
