"""GGUF, judged by the `gguf` package."""

import json
import shutil
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest
from gguf.scripts import gguf_convert_endian

import ckport
from ckport import Checkpoint, Damaged, Error, Metadata, Note, Opaque, Tensor
from ckport.testing import FormatContract
from ckport_plugins.gguf_blocks import BLOCK_TYPES
from gguf_files import Type, metadata_of, random_blocks, tensors_of, write
from pages import follow
from servers import serving
from support import CORPUS, bits, floats

MIXED = {
    "token_embd.weight": random_blocks(Type.Q4_K, 3),
    "output_norm.weight": floats(5),
    "blk.0.attn_q.weight": random_blocks(Type.Q8_0, 4),
    "blk.0.ffn_up_exps.weight": random_blocks(Type.Q4_0, 2, 3),
    "half": floats(3, 5).astype("f2"),
    "counts": np.arange(7, dtype="i4"),
}


class TestContract(FormatContract):
    format = "gguf"


def every_type(writer):
    for kind in ("uint8", "uint16", "uint32", "uint64"):
        getattr(writer, f"add_{kind}")(kind, np.iinfo(kind).max)
        getattr(writer, f"add_{kind[1:]}")(kind[1:], np.iinfo(kind[1:]).min)
    writer.add_float32("float32", 1e-5)
    writer.add_float64("float64", 1e-5)
    writer.add_bool("bool", True)
    writer.add_array("tokenizer.ggml.tokens", ["a", "名", ""])
    writer.add_array("scores", [0.5, -1.0])
    writer.add_array("flags", [True, False])
    writer.add_array("nested", [[1, 2], [3]])
    writer.add_key_value("raw", b"\xff\xfe", gguf.GGUFValueType.STRING)


def plain(value):
    if isinstance(value, Tensor):
        return value.dtype, value.numpy().tolist()
    return [plain(item) for item in value] if isinstance(value, list) else value


def patched(file, old, new):
    content = file.read_bytes()
    assert content.count(old) == 1
    file.write_bytes(content.replace(old, new))
    return file


@pytest.mark.parametrize("order", gguf.GGUFEndian)
def test_metadata_keeps_its_types(tmp_path, order):
    file = write(tmp_path / "in.gguf", {"w": floats(2, 3)}, fill=every_type, endianess=order)
    with ckport.open(file) as ckpt:
        assert bits(ckpt["w",].numpy()) == bits(floats(2, 3))
        found = {key: plain(value) for key, value in ckpt.metadata.properties.items()}
    assert found == {
        "general.architecture": "llama",
        **{kind: (kind, np.iinfo(kind).max) for kind in ("uint8", "uint16", "uint64")},
        **{kind: (kind, np.iinfo(kind).min) for kind in ("int8", "int16", "int32", "int64")},
        "uint32": 2**32 - 1,
        "float32": float(np.float32(1e-5)),
        "float64": ("float64", 1e-5),
        "bool": True,
        "tokenizer.ggml.tokens": ["a", "名", ""],
        "scores": ("float32", [0.5, -1.0]),
        "flags": ("bool", [True, False]),
        "nested": [("int32", [1, 2]), ("int32", [3])],
        "raw": b"\xff\xfe",
    }


def test_the_block_types_are_those_of_the_library():
    theirs = {
        kind.name: (kind.name, kind.value, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items() if sizes[0] > 1
    }
    assert theirs == BLOCK_TYPES


def test_a_quantized_tensor_opens_as_rows_of_blocks_under_its_type(tmp_path, cli):
    file = write(tmp_path / "in.gguf", MIXED)
    with ckport.open(file) as ckpt:
        assert bits(ckpt["blk.0.ffn_up_exps.weight", "Q4_0"].numpy()) == bits(MIXED["blk.0.ffn_up_exps.weight"][0])
    shown = cli("inspect", file).out
    assert "gguf, architecture llama" in shown
    assert "Q4_K uint8[3, 288]" in " ".join(shown.split())


@pytest.mark.parametrize("alignment", [None, 8, 256])
@pytest.mark.parametrize("via", ["gguf", "safetensors", "pt", "npz"])
def test_a_file_comes_back_byte_for_byte(tmp_path, via, alignment):
    def fill(writer):
        every_type(writer)
        if alignment:
            writer.add_custom_alignment(alignment)

    file = write(tmp_path / "in.gguf", MIXED, fill=fill)
    ckport.convert(file, tmp_path / f"via.{via}", strict=True)
    ckport.convert(tmp_path / f"via.{via}", tmp_path / "out.gguf", strict=True)
    assert (tmp_path / "out.gguf").read_bytes() == file.read_bytes()


@pytest.mark.parametrize("more", [[], ["split ."], ["join ."]])
def test_the_type_survives_transforms(tmp_path, more):
    file = write(tmp_path / "in.gguf", MIXED)
    transforms = ["select blk.0.attn_q.weight", "rename attn_q attn_k", *more]
    ckport.convert(file, tmp_path / "out.gguf", transforms=transforms)
    expected = {"blk.0.attn_k.weight": tensors_of(file)["blk.0.attn_q.weight"]}
    assert tensors_of(tmp_path / "out.gguf") == expected
    ckport.convert(tmp_path / "out.gguf", tmp_path / "again.gguf")
    assert tensors_of(tmp_path / "again.gguf") == expected


@pytest.mark.parametrize("rule", [r"\.weight$ .w", r"^(.*)\.weight$ \1.w", "weight w"])
def test_rename_goes_by_the_name_of_a_quantized_tensor(tmp_path, rule):
    file = write(tmp_path / "in.gguf", MIXED)
    ckport.convert(file, tmp_path / "out.gguf", transforms=[f"rename {rule}"])
    expected = {name.replace("weight", "w"): tensor for name, tensor in tensors_of(file).items()}
    assert tensors_of(tmp_path / "out.gguf") == expected


def test_a_nested_tree_with_blocks_comes_back(tmp_path):
    content = MIXED["blk.0.attn_q.weight"][0]
    ckport.save({"layers": [{"q": {"Q8_0": content}}], "step": 3}, tmp_path / "out.gguf")
    assert tensors_of(tmp_path / "out.gguf") == {"layers.0.q": ("Q8_0", [4, 64], content.tobytes())}
    assert list(ckport.open(tmp_path / "out.gguf")) == [("layers", 0, "q", "Q8_0"), ("step",)]


def test_blocks_that_were_cut_are_refused(tmp_path):
    file = write(tmp_path / "in.gguf", MIXED)
    with pytest.raises(Error, match=r"token_embd.weight/Q4_K.*not whole Q4_K blocks.*dequantize"):
        ckport.convert(file, tmp_path / "out.gguf", transforms=["transpose 1,0 token_embd.weight"])


def test_a_tensor_of_an_unknown_type_stops_no_other_and_is_written_back(tmp_path):
    file = write(tmp_path / "in.gguf", MIXED)
    patched(file, struct.pack("<QQI", 64, 4, Type.Q8_0), struct.pack("<QQI", 64, 4, 157))
    with pytest.warns(Note, match=r"'blk.0.attn_q.weight' \(type 157\)"), ckport.open(file) as ckpt:
        assert bits(ckpt["half",].numpy()) == bits(MIXED["half"])
        content = ckpt["blk.0.attn_q.weight", "TYPE157_4x64"].data.read()
    assert content.rstrip(b"\0") == MIXED["blk.0.attn_q.weight"][0].tobytes()
    ckport.convert(file, tmp_path / "out.gguf", strict=True)
    assert (tmp_path / "out.gguf").read_bytes() == file.read_bytes()


def test_big_endian_blocks_become_little_endian(tmp_path, monkeypatch):
    tensors = {name: value for name, value in MIXED.items() if name != "counts"} | {"six": random_blocks(Type.Q6_K, 2)}
    little, big = write(tmp_path / "little.gguf", tensors), write(tmp_path / "big.gguf", tensors)
    monkeypatch.setattr(sys, "argv", ["convert", str(big), "big"])
    monkeypatch.setattr("builtins.input", lambda prompt: "YES")
    gguf_convert_endian.main()
    assert big.read_bytes() != little.read_bytes()
    ckport.convert(big, tmp_path / "out.gguf", strict=True)
    assert (tmp_path / "out.gguf").read_bytes() == little.read_bytes()


def test_big_endian_blocks_of_another_type_are_a_loss(tmp_path):
    tensors = {"w": floats(3), "q": random_blocks(Type.Q5_K, 1)}
    file = write(tmp_path / "in.gguf", tensors, endianess=gguf.GGUFEndian.BIG)
    with pytest.warns(Note, match="byte order of the blocks of 'q'"), ckport.open(file) as ckpt:
        assert isinstance(ckpt["q",], Opaque)
        assert bits(ckpt["w",].numpy()) == bits(floats(3))


def test_versions(tmp_path):
    file = patched(write(tmp_path / "in.gguf", MIXED), b"GGUF\3", b"GGUF\2")
    assert len(ckport.open(file).tensors) == len(MIXED)
    with pytest.raises(Error, match=r"version 4.*Upgrade") as caught:
        ckport.open(patched(file, b"GGUF\2", b"GGUF\4"))
    assert not isinstance(caught.value, Damaged)


def test_tensors_that_overlap_are_damage(tmp_path):
    file = write(tmp_path / "in.gguf", {"a": floats(16), "b": floats(16)})
    with pytest.raises(Damaged, match=r"at 'a', its bytes overlap"):
        ckport.open(patched(file, struct.pack("<IQ", 0, 64), struct.pack("<IQ", 0, 32)))


def test_a_large_vocabulary_opens_without_numpy_and_goes_through_safetensors(tmp_path):
    tokens = [f"token{number}" for number in range(150_000)]
    vocabulary = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.merges": tokens}
    ckport.save(Checkpoint({("w",): floats(2)}, metadata=Metadata(properties=vocabulary)), tmp_path / "in.gguf")
    code = "import ckport, sys; ckport.convert(*sys.argv[1:]); assert not {'numpy', 'gguf'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code, tmp_path / "in.gguf", tmp_path / "out.safetensors"], check=True)
    assert ckport.open(tmp_path / "out.safetensors").metadata.properties == vocabulary


def test_a_header_on_a_url_takes_few_requests(tmp_path):
    vocabulary = {"tokenizer.ggml.tokens": [f"token{number}" for number in range(150_000)]}
    ckport.save(Checkpoint({("w",): floats(2)}, metadata=Metadata(properties=vocabulary)), tmp_path / "in.gguf")
    with serving(tmp_path) as server, ckport.open(f"{server.url}/in.gguf") as ckpt:
        assert ckpt.metadata.properties == vocabulary
        assert len(server.log) < 15


@pytest.fixture(params=[False, True], ids=["even", "first without tensors"])
def split(request, tmp_path):
    (tmp_path / "set").mkdir()
    write(tmp_path / "set/model.gguf", MIXED, fill=every_type, split_max_tensors=2, small_first_shard=request.param)
    return sorted((tmp_path / "set").iterdir())


def test_any_file_of_a_split_set_or_its_directory_opens_the_set(tmp_path, split):
    whole = write(tmp_path / "whole.gguf", MIXED, fill=every_type)
    for source in (*split, split[0].parent):
        ckport.convert(source, tmp_path / "out.gguf", overwrite=True, strict=True)
        assert (tmp_path / "out.gguf").read_bytes() == whole.read_bytes()


@pytest.mark.parametrize("gone", [0, -1])
def test_a_missing_file_of_a_set_is_named(split, gone):
    split[gone].unlink()
    with pytest.raises(Damaged, match=f"lacks {split[gone].name}"):
        ckport.open(split[1])


def test_files_of_a_set_that_were_swapped_are_damage(split):
    split[2].write_bytes(split[1].read_bytes())
    with pytest.raises(Damaged, match=rf"{split[2].name}.*that it is file 3"):
        ckport.open(split[0])


def test_a_renamed_file_of_a_set_is_only_a_part(tmp_path, split):
    with pytest.raises(Error, match=r"only a part.*split files"):
        ckport.convert(split[1].rename(tmp_path / "model.gguf"), tmp_path / "out.safetensors")


def base_model(writer):
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_block_count(1)
    writer.add_token_list(["a", "b", "c"])


def test_metadata_is_taken_from_another_file(tmp_path):
    write(tmp_path / "base.gguf", MIXED, fill=base_model, split_max_tensors=3)
    spec = f"gguf metadata={(tmp_path / 'base-00002-of-00002.gguf').as_posix()}"
    report = ckport.save({"token_embd.weight": floats(3, 4).astype("f2")}, tmp_path / "out.gguf", format=spec)
    assert not report.notes
    assert metadata_of(tmp_path / "out.gguf") == {
        "general.architecture": (["STRING"], "llama"),
        "general.file_type": (["UINT32"], gguf.LlamaFileType.MOSTLY_F16),
        "llama.block_count": (["UINT32"], 1),
        "tokenizer.ggml.tokens": (["ARRAY", "STRING"], ["a", "b", "c"]),
    }


@pytest.mark.parametrize(
    ("tree", "expected"),
    [
        ({"token_embd.weight": floats(5, 4)}, "3 tokens and token_embd.weight has 5 rows"),
        ({"model.layers.0.mlp.up_proj.weight": floats(2, 2)}, "port gguf"),
        ({"blk.0.a": floats(2), "blk.1.a": floats(2)}, "block_count is 1 and the tensors have 2 layers"),
        ({"blk.0.attn_norm.weight": floats(2).astype("f2")}, "only in float32"),
        ({"x" * 64: floats(2)}, "llama.cpp will refuse"),
    ],
)
def test_what_llama_cpp_would_refuse_is_noted(tmp_path, tree, expected):
    base = write(tmp_path / "base.gguf", {}, fill=base_model)
    report = ckport.save(tree, tmp_path / "out.gguf", format=f"gguf metadata={base.as_posix()}")
    assert expected in " ".join(report.notes)


def test_the_scaling_of_rope_comes_along_with_the_metadata(tmp_path):
    base = write(tmp_path / "base.gguf", {"rope_freqs.weight": floats(4), "w": floats(3)})
    ckport.save({"w": floats(2)}, tmp_path / "out.gguf", format=f"gguf metadata={base.as_posix()}")
    assert tensors_of(tmp_path / "out.gguf") == {
        "w": ("F32", [2], floats(2).tobytes()),
        "rope_freqs.weight": tensors_of(base)["rope_freqs.weight"],
    }


def test_without_metadata_the_note_names_the_option(tmp_path):
    report = ckport.save({"w": floats(2, 3)}, tmp_path / "out.gguf")
    assert "metadata=OTHER.gguf" in report.notes[0]
    assert tensors_of(tmp_path / "out.gguf") == {"w": ("F32", [2, 3], floats(2, 3).tobytes())}


def test_metadata_from_what_is_not_gguf_is_refused(tmp_path):
    (config := tmp_path / "config.json").write_text(json.dumps({}))
    with pytest.raises(Error, match=r"config.json: it is not a GGUF file"):
        ckport.save({"w": floats(2)}, tmp_path / "out.gguf", format=f"gguf metadata={config.as_posix()}")


def test_python_values_get_a_type_that_holds_them_or_are_a_loss(tmp_path):
    properties = {
        "a": -1,
        "b": 2**40,
        "c": 2**63,
        "d": [1, 2],
        "e": [1, 2**31],
        "dict": {},
        "mixed": [1, "a"],
        "huge": 2**64,
    }
    ckpt = Checkpoint({("w",): floats(2)}, metadata=Metadata(properties=properties))
    report = ckport.save(ckpt, tmp_path / "out.gguf")
    assert "dict, mixed" in report.losses[0] and "huge" in report.losses[0]
    assert metadata_of(tmp_path / "out.gguf") == {
        "a": (["INT32"], -1),
        "b": (["INT64"], 2**40),
        "c": (["UINT64"], 2**63),
        "d": (["ARRAY", "INT32"], [1, 2]),
        "e": (["ARRAY", "UINT32"], [1, 2**31]),
    }


def test_plain_uint8_is_refused(tmp_path):
    with pytest.raises(Error, match="'w' is uint8, which gguf cannot record"):
        ckport.save({"w": np.zeros(3, "u1")}, tmp_path / "out.gguf")


def test_the_manual(tmp_path, monkeypatch):
    shutil.copytree(CORPUS / "quantized/gguf-q4_k", tmp_path / "q4")
    monkeypatch.chdir(tmp_path)
    follow("docs/gguf.md")
