"""The form of a new step. Whatever reads the run can read its latest step, so that one decides."""

import re
from typing import NamedTuple

from ckport import Location

from .items import is_checkpoint
from .ocdbt import DATA, MANIFEST
from .tree import is_tree

FLAX_PREFIX = "checkpoint_"
_NUMBER = r"-?\d+(?:\.\d+)?(?:e[-+]?\d+)?"


class StepForm(NamedTuple):
    has_items: bool  # as a manager's step has; Flax's is itself the tree
    ocdbt: bool  # Orbax 0.2 reads that only if its program asks for it


def step_form(target: Location, step: int | float | None) -> StepForm:
    if step is None:
        return StepForm(has_items=False, ocdbt=True)
    prefix = re.sub(f"{_NUMBER}$", "", target.name)
    latest = _latest_step(target.parent, prefix)
    if latest is None:
        return StepForm(has_items=prefix != FLAX_PREFIX, ocdbt=True)
    if latest.is_file():
        return StepForm(has_items=False, ocdbt=True)
    if is_tree(latest):
        return StepForm(has_items=False, ocdbt=_uses_ocdbt(latest))
    items = [latest / name for name, is_directory in latest.entries().items() if is_directory]
    return StepForm(has_items=True, ocdbt=any(map(_uses_ocdbt, items)) or not any(map(is_tree, items)))


def _latest_step(run: Location, prefix: str) -> Location | None:
    pattern = re.compile(re.escape(prefix) + _NUMBER)
    names = sorted(filter(pattern.fullmatch, run.names()), key=lambda name: -float(name.removeprefix(prefix)))
    steps = (run / name for name in names)
    return next((step for step in steps if step.is_file() or is_checkpoint(step)), None)


def _uses_ocdbt(tree: Location) -> bool:
    """Its data files tell too, since the step may be one that is written again for being damaged."""
    return (tree / MANIFEST).is_file() or (tree / DATA).is_dir()
