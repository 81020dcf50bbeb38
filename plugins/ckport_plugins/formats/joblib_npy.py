"""The .npy files beside an early joblib pickle. An .npy may hold a pickle in turn, so neither codec reads them."""

from typing import Any

from ckport import Data

from .npy import Header
from .pickle import Record, load_pickle


def build_side_file(record: Record) -> Any:
    if not isinstance(data := record.made, Data):
        return NotImplemented  # the file is missing
    header = Header.of(data)
    content = data.slice(len(header.text))
    return load_pickle(content).root if header.element is None else header.value(content)
