"""The pickled types that are plain data."""

import ckport


def register(registry: ckport.Registry) -> None:
    pass
