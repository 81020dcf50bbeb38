"""The batches in which a pickle holds a long list of numbers: MARK, a thousand values, APPENDS."""

import re
import struct

BATCH = 1000  # as Python's own pickler has it
LONGEST_BATCH = 2 + 9 * BATCH

_NUMBER = rb"G.{8}|J.{4}|M..|K."  # a float, and integers of 4, 2 and 1 bytes
_ONE = re.compile(_NUMBER, re.DOTALL)
_MANY = re.compile(rb"\(((?:%b)++)e" % _NUMBER, re.DOTALL)
_FLOAT, _FLOATS = struct.Struct(">xd"), struct.Struct(">" + "xd" * BATCH)


def decode_batch(content: bytes) -> tuple[list[int | float], int]:
    """The numbers of the batch that `content` starts with, and its size. Nothing, if it starts otherwise."""
    if (match := _MANY.match(content)) is None:
        return [], 0
    body = match[1]
    if len(body) == _FLOATS.size and body[:: _FLOAT.size] == b"G" * BATCH:
        return list(_FLOATS.unpack(body)), match.end()
    return list(map(_decode, _ONE.findall(body))), match.end()


def _decode(opcode: bytes) -> int | float:
    if len(opcode) == _FLOAT.size:
        return float(_FLOAT.unpack(opcode)[0])
    return int.from_bytes(opcode[1:], "little", signed=len(opcode) == 5)
