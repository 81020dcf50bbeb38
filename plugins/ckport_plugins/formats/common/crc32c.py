"""CRC-32C, the checksum of Google's formats."""


def crc32c(content: bytes, before: int = 0) -> int:
    """The checksum of `content`, going on from that of what came `before` it."""
    import google_crc32c

    return int(google_crc32c.extend(before, content))
