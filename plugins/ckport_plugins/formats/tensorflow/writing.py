"""Writing a V2 checkpoint with one data file. `variables` describes the layout."""

from collections.abc import Mapping

from ckport import Error, Location, Output, Tensor

from ..common.crc32c import crc32c
from ..common.protobuf import encode_field, encode_fixed32, encode_varint
from ..common.string_arrays import Strings
from .table import masked, write_table
from .tensors import STRING, TYPE_NUMBERS
from .variables import RECORD_FIELD


def write_v2(variables: Mapping[str, Tensor | Strings], record: str | None, directory: Location, prefix: str) -> None:
    one_shard, first_version = encode_field(1, 1), encode_field(3, encode_field(1, 1))
    header = one_shard + first_version + (encode_field(RECORD_FIELD, record.encode()) if record else b"")
    entries, by_key = {b"": header}, {_key(name): value for name, value in variables.items()}
    with (directory / f"{prefix}.data-00000-of-00001").create() as out:
        for key, value in by_key.items():
            entries[key] = _write_variable(value, out)
    with (directory / f"{prefix}.index").create() as out:
        write_table(entries, out)


def _key(name: str) -> bytes:
    key = name.encode(errors="replace")
    if key[:1] in (b"", b"\0") or key.decode() != name:  # the header's key is empty, and those of slices start with 0
        raise Error(f"{name!r} cannot be the name of a TensorFlow variable", remedy="Rename it with a transform.")
    return key


def _write_variable(value: Tensor | Strings, out: Output) -> bytes:
    """Returns its entry in the index."""
    start = out.tell()
    if isinstance(value, Strings):
        kind, crc = STRING, _write_strings(value.values, out)
    else:
        kind, crc = TYPE_NUMBERS[value.dtype], _write_tensor(value, out)
    shape = b"".join(encode_field(2, encode_field(1, size)) for size in value.shape)
    place = encode_field(4, start) + encode_field(5, out.tell() - start)
    return encode_field(1, kind) + encode_field(2, shape) + place + encode_fixed32(6, masked(crc))


def _write_tensor(tensor: Tensor, out: Output) -> int:
    crc = 0

    def extend(chunk: bytes) -> None:
        nonlocal crc
        crc = crc32c(chunk, crc)

    out.write_observed(tensor, extend)
    return crc


def _write_strings(strings: list[bytes], out: Output) -> int:
    """The lengths are stored as varints, but count as four bytes each in both checksums."""
    crc = crc32c(b"".join(len(string).to_bytes(4, "little") for string in strings))
    rest = masked(crc).to_bytes(4, "little") + b"".join(strings)
    out.write(b"".join(encode_varint(len(string)) for string in strings) + rest)
    return crc32c(rest, crc)
