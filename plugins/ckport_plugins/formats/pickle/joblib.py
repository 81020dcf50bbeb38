"""joblib's pickles, in which a wrapper object stands for each array and the elements lie outside the opcodes.

Since joblib 0.10 they follow the wrapper's last opcode. Before, each array had a file of its own beside the pickle.
A wrapper is rewritten into the record that NumPy itself would have left, or given its .npy for `joblib_npy` to read.
"""

import math
import re
from typing import Any

from ckport import Damaged, Data, Location

from ...inflating import inflated
from .machine import CutShort, Machine
from .numpy import element_of, has_objects
from .objects import attributes
from .records import Payload, Record, malformed, plain, sizes_of

#: Starts a compressed file from before 0.10: the size in hexadecimal, padded with spaces, and then zlib's stream.
OLD_COMPRESSED = re.compile(rb"ZF0x[0-9a-f]{1,16}L? +")
# scikit-learn once had a copy of joblib among its own modules.
_WRAPPER = re.compile(r"(\w+\.)*joblib\.numpy_pickle(_compat)?\.(?P<form>Numpy|ND|ZND)ArrayWrapper")


def find_array(record: Record, machine: Machine, file: Location | None = None) -> None:
    """Give a wrapper, which has just got its state, its elements. `file` is the pickle's, if it may have side files."""
    if not record.name.endswith("ArrayWrapper") or (match := _WRAPPER.fullmatch(record.name)) is None:
        return
    fields = attributes(record) or {}
    if match["form"] == "Numpy":
        _read_inline(record, fields, machine)
        return
    if type(name := plain(fields.get("filename"))) is not str:
        raise malformed(record)
    if file is None or not (side := file.parent / name).is_file():
        return  # the wrapper stays, and marks the checkpoint as a piece
    if match["form"] == "ND":
        record.made = side.data()
    elif type(state := fields.get("state")) is tuple:
        _become_array(record, (*state, Payload(decompress_old(side.data()), "bytes")))
    else:
        raise malformed(record)


def _read_inline(record: Record, fields: dict[Any, Any], machine: Machine) -> None:
    element, shape = element_of(fields.get("dtype")), sizes_of(fields.get("shape"))
    if has_objects(element):
        inner = machine.load_within()
        if type(inner) is not Record or type(inner.state) is not tuple:
            raise malformed(record)
        _become_array(record, inner.state)
        inner.name, inner.state = record.name, None  # or it would count as an array that was left out
        return
    if fields.get("numpy_array_alignment_bytes") is not None:  # since 1.2, one byte counts the padding after it
        machine.file.read(int.from_bytes(machine.file.read(1)))
    start = machine.file.tell()
    stop = start + math.prod(shape) * element.size
    if stop > machine.data.size:
        raise CutShort
    machine.file.seek(stop)
    content = Payload(machine.data.slice(start, stop), "bytes")
    _become_array(record, (shape, fields["dtype"], plain(fields.get("order")) == "F", content))


def _become_array(record: Record, state: tuple[Any, ...]) -> None:
    record.name, record.state = "numpy.ndarray", state


def decompress_old(data: Data) -> Data:
    header = OLD_COMPRESSED.match(data.read(0, min(data.size, 32)))
    if header is None:
        raise Damaged("one of its sidecar files does not start as joblib's do")
    return Data.spool(inflated(data.slice(header.end()).chunks(), "joblib's stream", 1 << 19))
