"""Helpers for wording messages as ckport does."""

from ._contract.specs import plain_spec
from ._ir.matching import suggest
from ._ir.text import printable, some, without_credentials

__all__ = ["plain_spec", "printable", "some", "suggest", "without_credentials"]
