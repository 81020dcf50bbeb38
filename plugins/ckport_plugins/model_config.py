"""Reading and editing the JSON files that go along with a model's weights, such as its `config.json`."""

import json
from collections.abc import Mapping
from typing import Any

from ckport import Checkpoint, Data, Error, check_limit

CONFIG = "config.json"


def parse_config(data: Data, name: object) -> dict[str, Any]:
    check_limit("header", data.size, f"bytes in {name}")
    try:
        content = json.loads(data.read())
    except (ValueError, RecursionError) as error:
        raise Error(f"{name} is not valid JSON ({error})", remedy="Fix it, or download it again.") from error
    if not isinstance(content, dict):
        raise Error(f"{name} is not a JSON object", remedy="Fix it, or download it again.")
    return content


def read_config(ckpt: Checkpoint, name: str = CONFIG) -> dict[str, Any] | None:
    """A companion's content, as a copy to edit; None if the checkpoint has no such companion."""
    data = ckpt.metadata.companions.get(name)
    return None if data is None else parse_config(data, name)


def with_config(ckpt: Checkpoint, content: Mapping[str, Any] | None, name: str = CONFIG) -> Checkpoint:
    """The checkpoint with this content in a companion, or for None without that companion."""
    companions = dict(ckpt.metadata.companions)
    if content is None:
        companions.pop(name, None)
    else:
        companions[name] = Data.of(json.dumps(content, indent=2).encode() + b"\n")
    return ckpt.with_metadata(companions=companions)
