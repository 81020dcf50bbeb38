"""The arguments of `convert`, as messages write them for a user of the command line."""

import shlex

_FLAGS = {"overwrite": "--force", "src_format": "--from", "dst_format": "--to", "transforms": "-t"}


def as_flag(name: str, value: object) -> str:
    flag = _FLAGS.get(name, f"--{name.replace('_', '-')}")
    return flag if value is None or value is True else f"{flag} {shlex.quote(str(value))}"
