"""Bounds on what a file may make ckport do. Each is set by an environment variable."""

import os

from .errors import Error

DEFAULTS = {
    "header": 100_000_000,  # bytes of one index, header or plain value, which are held in memory
    "depth": 100,  # containers inside containers
    "leaves": 1_000_000,
    "sharing": 1_000_000,  # path parts that come from visiting a shared container again
    "inflation": 2_000,  # decompressed bytes for each compressed one; deflate itself stops near 1,030
    "broadcast": 1 << 30,  # bytes that a tensor has beyond those that are stored for it
}


def limit(name: str) -> int:
    """The current value of a limit."""
    variable = f"CKPORT_MAX_{name.upper()}"
    try:
        return int(os.environ.get(variable, DEFAULTS[name]))
    except ValueError:
        raise Error(f"{variable} must be a whole number, not {os.environ[variable]!r}.") from None


def check_limit(name: str, value: int, what: str) -> None:
    """Refuse a `value` that is over the limit. `what` says what was counted, as in "bytes of header"."""
    if value > limit(name):
        remedy = f"If you trust the file, raise CKPORT_MAX_{name.upper()}."
        raise Error(f"it has more than {limit(name):,} {what}", remedy=remedy)
