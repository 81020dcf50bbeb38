"""Text files that people edit, such as maps, rules and manifests."""

import json


def decode_text_file(content: bytes, errors: str = "strict") -> str:
    """UTF-8 with or without a byte order mark, or the UTF-16 that PowerShell writes, just as `json.loads` takes."""
    return content.decode(json.detect_encoding(content), errors)
