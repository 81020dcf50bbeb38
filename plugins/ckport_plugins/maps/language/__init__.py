"""Map files, from text to statements. Nothing here knows a checkpoint. docs/maps.md describes the language."""

from .parsing import parse, read
from .statements import Map

__all__ = ["Map", "parse", "read"]
