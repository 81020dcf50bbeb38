"""JSON and other text, as the indexes and headers of checkpoints hold it."""

import json
from typing import Any

from ckport import Damaged, Location, check_limit


def parse_json(text: bytes, what: object) -> Any:
    """Takes any Unicode encoding, with or without a byte order mark. A key given twice is an error."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        if len(found) < len(pairs):
            twice = next(key for key, value in pairs if found.pop(key, found) is found)
            raise Damaged(f"{what} is not valid JSON (the key {twice!r} is there twice)")
        return found

    # Parsed JSON is twenty times its text, so count first. A tensor's entry has three containers or a few more.
    check_limit("leaves", max((text.count(b"[") + text.count(b"{")) // 3, text.count(b",") // 20), "leaves")
    try:
        return json.loads(text, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise Damaged(f"{what} is not valid JSON ({error})") from error


def decode_text(content: bytes, what: str) -> str:
    try:
        return content.decode()
    except UnicodeDecodeError:
        raise Damaged(f"{what} is not UTF-8") from None


def read_json(file: Location) -> Any:
    return parse_json(file.read(), file)
