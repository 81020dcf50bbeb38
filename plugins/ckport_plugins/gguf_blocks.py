"""How a quantized GGUF tensor lies in a checkpoint. The format and `dequantize` share this.

The tensor NAME of the type Q4_K is the uint8 leaf NAME/Q4_K. Its leading axes are the tensor's, and its last holds the
blocks of one row. The type is part of the path so that it goes wherever the bytes go.
"""

import re
from typing import NamedTuple

from ckport import Error, Path, Tensor


class BlockType(NamedTuple):
    name: str
    number: int  # in ggml's enum
    values: int  # in one block
    size: int  # of one block, in bytes


BLOCK_TYPES = {
    name: BlockType(name, *facts)
    for name, facts in {
        "Q4_0": (2, 32, 18),
        "Q4_1": (3, 32, 20),
        "Q5_0": (6, 32, 22),
        "Q5_1": (7, 32, 24),
        "Q8_0": (8, 32, 34),
        "Q8_1": (9, 32, 40),
        "Q2_K": (10, 256, 84),
        "Q3_K": (11, 256, 110),
        "Q4_K": (12, 256, 144),
        "Q5_K": (13, 256, 176),
        "Q6_K": (14, 256, 210),
        "Q8_K": (15, 256, 292),
        "IQ2_XXS": (16, 256, 66),
        "IQ2_XS": (17, 256, 74),
        "IQ3_XXS": (18, 256, 98),
        "IQ1_S": (19, 256, 50),
        "IQ4_NL": (20, 32, 18),
        "IQ3_S": (21, 256, 110),
        "IQ2_S": (22, 256, 82),
        "IQ4_XS": (23, 256, 136),
        "IQ1_M": (29, 256, 56),
        "TQ1_0": (34, 256, 54),
        "TQ2_0": (35, 256, 66),
        "MXFP4": (39, 32, 17),
        "NVFP4": (40, 64, 36),
        "Q1_0": (41, 128, 18),
    }.items()
}
_UNKNOWN = r"TYPE([0-9]{1,9})_([0-9]{1,18}(?:x[0-9]{1,18})*)"
# `join`, or a flat format without the structure record, makes the label the end of a name.
_LABELLED = re.compile(rf"(?:(?P<name>.*)[./])?(?P<label>{'|'.join(BLOCK_TYPES)}|{_UNKNOWN})", re.DOTALL)


def unknown_label(number: int, shape: tuple[int, ...]) -> str:
    """For a type that is not in the table, such as TYPE57_11x768. Its bytes are flat, so the label has its shape."""
    return f"TYPE{number}_{'x'.join(map(str, shape or (1,)))}"


def is_label(part: str) -> bool:
    return part in BLOCK_TYPES or re.fullmatch(_UNKNOWN, part) is not None


def split_label(path: Path) -> tuple[Path, str] | None:
    """The tensor's own path and the label of its type, if the path ends in one."""
    if not path or (match := _LABELLED.fullmatch(str(path[-1]))) is None:
        return None
    own = path[:-1] if match["name"] is None else (*path[:-1], match["name"])
    return own, match["label"]


def type_and_shape(label: str, blocks: Tensor) -> tuple[int, tuple[int, ...]]:
    """ggml's number for the type, and the shape of the values that the blocks stand for."""
    if unknown := re.fullmatch(_UNKNOWN, label):
        return int(unknown[1]), tuple(map(int, unknown[2].split("x")))
    kind = BLOCK_TYPES[label]
    if not blocks.shape or blocks.shape[-1] % kind.size:
        raise Error(
            f"the rows of {blocks} are not whole {label} blocks of {kind.size} bytes",
            remedy="Apply the transform 'dequantize' before any that changes the last axis.",
        )
    return kind.number, (*blocks.shape[:-1], blocks.shape[-1] // kind.size * kind.values)
