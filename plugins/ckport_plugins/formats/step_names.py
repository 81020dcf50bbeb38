"""The names that Lightning's and Keras's checkpoint callbacks make, in which the last number is not the step."""

import re

_NUMBER = r"\d+(?:\.\d+)?(?:e[-+]?\d+)?"
_FIELD = re.compile(rf"(?:(?P<counter>step|iter[a-z]*|epoch)[=_-]?|(?:loss|acc[a-z]*)[_-]?|=)(?P<number>{_NUMBER})")


def with_fields(stem: str) -> tuple[str, str] | None:
    """The series of a name, and its step, or else its epoch.

    >>> with_fields("epoch=1-step=400-loss=0.5")
    ('epoch=#-step=#-loss=#', '400')
    """
    fields = list(_FIELD.finditer(stem.lower()))
    counters = sorted((field for field in fields if field["counter"]), key=lambda field: field["counter"] == "epoch")
    if not counters or len(fields) < 2:
        return None
    return _FIELD.sub(lambda field: field[0].removesuffix(field["number"]) + "#", stem.lower()), counters[0]["number"]
