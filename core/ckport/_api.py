"""The functions that programs call."""

from collections.abc import Iterable
from typing import Any

from ._compare.result import Diff
from ._errors import explaining
from ._ir.checkpoint import Checkpoint
from ._notes import collecting
from ._pipeline import live, rebuilding
from ._pipeline.context import Context
from ._pipeline.converting import Conversion, Reading, finish
from ._pipeline.opening import Source
from ._pipeline.report import Report
from ._pipeline.runs import Choice
from ._pipeline.series import Number
from ._pipeline.transforming import Transform
from ._pipeline.writing import Plan, Policy
from ._plugins.registry import Registry
from ._storage.location import Place


def convert(
    src: Place,
    dst: Place,
    *,
    transforms: Iterable[str | Transform] = (),
    src_format: str | None = None,
    dst_format: str | None = None,
    step: Choice = None,
    like: Any = None,
    overwrite: bool = False,
    verify: bool = True,
    strict: bool = False,
    dry_run: bool = False,
    registry: Registry | None = None,
) -> Report:
    """Write the checkpoint at `src` to `dst`, whole or not at all, with every tensor's bits kept.

    The formats and each transform are specs, such as "safetensors shard=5GB"; a transform may also be a function.
    `step` is a number, "latest", "best" or "all". The result must fit `like`, a checkpoint or a live tree.
    `strict` refuses what would otherwise be reported as a loss.
    """
    reading = Reading(src=src, format=src_format, step=step, transforms=transforms, like=like, registry=registry)
    policy = Policy(overwrite=overwrite, verify=verify, strict=strict)
    return Conversion(reading=reading, dst=dst, format=dst_format, policy=policy, dry_run=dry_run).run()


def open(
    src: Place,
    *,
    transforms: Iterable[str | Transform] = (),
    format: str | None = None,
    step: Choice = None,
    registry: Registry | None = None,
) -> Checkpoint:
    """The lazy checkpoint at `src`, or at the latest step of a run directory. Use it in a `with` block."""
    reading = Reading(src=src, format=format, step=step, transforms=transforms, registry=registry)
    context = reading.context()
    try:
        ckpt = reading.open(context)[1].with_metadata()
    except BaseException:
        context._close()
        raise
    ckpt._release = context._close
    return ckpt


def load(
    src: Place,
    *,
    transforms: Iterable[str | Transform] = (),
    into: str | None = None,
    like: Any = None,
    format: str | None = None,
    step: Choice = None,
    registry: Registry | None = None,
) -> Any:
    """The checkpoint as a nested tree of arrays: NumPy's, or those of `into` ("jax", "torch" or "tensorflow").

    With a live tree as `like`, the result has that tree's own classes and kinds of array.
    """
    reading = Reading(src=src, format=format, step=step, transforms=transforms, like=like, registry=registry)
    with reading.context() as context:
        opened, ckpt = reading.open(context)
        with explaining("load", opened.location):
            tree = rebuilding.load(ckpt, like, into, context)
            context._check_unchanged()
        return tree


def save(
    tree: Any, dst: Place, *, format: str | None = None, overwrite: bool = False, registry: Registry | None = None
) -> Report:
    """Write a `Checkpoint`, or a nested tree of arrays of any framework, as `convert` would."""
    with Context(registry) as context, collecting() as notes:
        destination = context._locate(dst)
        with explaining("write", destination):
            ckpt = live.flatten(tree, context.registry)
        plan = Plan.make(ckpt, destination, format, context, as_step=False)
        return finish(plan, ckpt, Policy(overwrite=overwrite), notes, dry_run=False)


def diff(
    a: Any,
    b: Any,
    *,
    transforms: Iterable[str | Transform] = (),
    format: str | None = None,
    step: Choice = None,
    atol: float | None = None,
    rtol: float | None = None,
    registry: Registry | None = None,
) -> Diff:
    """How `b` differs from `a`; the result is true if it does. Each is a path, a `Checkpoint` or a live tree.

    `transforms`, `format` and `step` apply to `a`. Bits are compared, unless `atol` or `rtol` is given.
    """
    from ._pipeline import comparing

    reading = Reading(src=a, format=format, step=step, transforms=transforms, registry=registry)
    return comparing.diff(reading, b, atol, rtol)


def steps(run: Place, *, format: str | None = None, registry: Registry | None = None) -> list[Number]:
    """The numbers of a run directory's finished steps, in ascending order; none for a single checkpoint."""
    reading = Reading(src=run, format=format, registry=registry)
    numbers = reading.step_numbers()
    if numbers is None:
        with reading.context() as context:
            Source(context._locate(run), format, context).open()  # what is no checkpoint at all is an error
    return [number for number in numbers or () if isinstance(number, int | float)]
