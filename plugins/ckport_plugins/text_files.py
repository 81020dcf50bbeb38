"""Text files that people edit, such as maps, rules and manifests."""

import json

from ckport import Error


def decode_text_file(content: bytes, errors: str = "strict") -> str:
    """UTF-8 with or without a byte order mark, or the UTF-16 that PowerShell writes, just as `json.loads` takes."""
    try:
        return content.decode(json.detect_encoding(content), errors)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise Error(f"line {line} is not UTF-8", remedy="Save the file as UTF-8.") from None
