"""GGUF files as the `gguf` package writes and reads them."""

import gguf
import numpy as np

Type = gguf.GGMLQuantizationType


def write(path, tensors, *, fill=lambda writer: None, **options):
    """`tensors` maps a name to an array, or to blocks and their type. `fill` adds metadata."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    fill(writer)
    for name, value in tensors.items():
        array, kind = value if isinstance(value, tuple) else (value, None)
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def random_blocks(kind, *rows, count=2):
    """`count` blocks of random bits to a row, and their type."""
    size = gguf.GGML_QUANT_SIZES[kind][1]
    return np.random.default_rng(kind).integers(0, 256, (*rows, count * size), np.uint8), kind


def tensors_of(path):
    return {
        each.name: (each.tensor_type.name, each.shape[::-1].tolist(), each.data.tobytes())
        for each in gguf.GGUFReader(path).tensors
    }


def metadata_of(path):
    fields = gguf.GGUFReader(path).fields
    return {
        key: ([t.name for t in field.types], field.contents()) for key, field in fields.items() if key[:5] != "GGUF."
    }
