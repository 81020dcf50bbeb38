"""The functions that programs call."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

from ._contract.bound import Number
from ._contract.registry import Registry
from ._engine.comparing.result import Diff
from ._engine.context import start_operation
from ._engine.inputs import Choice
from ._engine.progress import Progress, progress_from
from ._engine.report import Report
from ._engine.request import Request
from ._engine.transforming import Transform
from ._io.location import Place
from ._ir.checkpoint import Checkpoint
from ._ir.errors import Error, explaining
from ._ir.notes import Notes, as_keyword, noting


def convert(
    src: Any,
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
    memory: int | str | None = None,
    scheduler: str | None = None,
    progress: bool | Progress = False,
    registry: Registry | None = None,
) -> Report:
    """Write the checkpoint at `src` to `dst`, whole or not at all, with every tensor's bits kept.

    `src` is a path, a URL, a `Checkpoint` or a live tree of arrays. `progress=True` shows a bar.
    The formats and each transform are specs, such as "safetensors shard=5GB"; a transform may also be a function.
    `step` is a number, "latest", "best" or "all". The result must fit `like`, a checkpoint or a live tree.
    `strict` refuses what would otherwise be reported as a loss. `memory`, such as "1GB", trades memory for speed.
    `scheduler` is the address of a Dask scheduler, whose workers then write the result's files.
    """
    from ._engine.conversion import Conversion

    conversion = Conversion(
        src,
        dst,
        transforms=transforms,
        src_format=src_format,
        dst_format=dst_format,
        step=step,
        like=like,
        registry=registry,
        memory=memory,
    )
    with conversion, progress_from(progress) as shown:
        return conversion.run(
            overwrite=overwrite, verify=verify, strict=strict, dry_run=dry_run, scheduler=scheduler, progress=shown
        )


def open(
    src: Any,
    *,
    transforms: Iterable[str | Transform] = (),
    format: str | None = None,
    step: Choice = None,
    registry: Registry | None = None,
) -> Checkpoint:
    """The lazy checkpoint at `src`, or at the latest step of a run directory. Use it in a `with` block."""
    request = _request(src=src, format=format, step=step, transforms=transforms, registry=registry)
    operation = request.start()
    with ExitStack() as on_failure, noting(operation.notes):
        on_failure.callback(operation.storage.close)
        ckpt = request.open(operation)[1]
        on_failure.pop_all()
    return Checkpoint.unchecked(*ckpt.folded(), ckpt.metadata, operation.storage.close)


def load(
    src: Any,
    *,
    transforms: Iterable[str | Transform] = (),
    into: str | None = None,
    like: Any = None,
    format: str | None = None,
    step: Choice = None,
    progress: bool | Progress = False,
    registry: Registry | None = None,
) -> Any:
    """The checkpoint as a nested tree of arrays: NumPy's, or those of `into` ("jax", "torch" or "tensorflow").

    With a live tree as `like`, the result has that tree's own classes and kinds of array. `src` may be one too.
    """
    from ._engine import rebuilding

    request = _request(src=src, format=format, step=step, transforms=transforms, like=like, registry=registry)
    with request.start().running() as operation:
        source, ckpt = request.open(operation)
        with explaining("load", source.metadata.source or "the tree"), progress_from(progress) as shown:
            tree = rebuilding.load(ckpt, like, into, operation, shown)
            operation.check_unchanged()
        return tree


def save(
    tree: Any,
    dst: Place,
    *,
    format: str | None = None,
    step: Number | None = None,
    keep: int | None = None,
    overwrite: bool = False,
    progress: bool | Progress = False,
    registry: Registry | None = None,
) -> Report:
    """Write a `Checkpoint`, or a nested tree of arrays of any framework, as `convert` would.

    With a `step`, `dst` is a run directory, in which `keep` leaves only that many of the newest steps.
    """
    from ._engine import live
    from ._engine.writing.plan import Destination, Plan
    from ._engine.writing.writing import Policy, carry_out

    if live.is_place(tree) and not live.is_place(dst):
        raise Error("save takes the tree first, and then the path", remedy="Swap them.")
    with start_operation(registry, Notes(_as_own_keyword)).running() as operation:
        with explaining("write", destination := operation.locate(dst, is_input=False)):
            ckpt = live.flatten(tree, operation.registry)
            is_file_name = any(each.has_suffix(destination.name) for each in operation.registry.formats.values())
            if (step is not None or keep is not None) and is_file_name and not destination.wants_directory:
                raise Error(
                    "step= and keep= are for a run directory, and this is named like a file",
                    remedy="Name a directory, and give the format as format=.",
                )
            format = _with_options(format, step=step, keep=keep)
        plan = Plan.to_save(ckpt, Destination(destination, format), operation)
        with progress_from(progress) as shown:
            return carry_out(plan, Policy(overwrite=overwrite, progress=shown))


def diff(
    a: Any,
    b: Any,
    *,
    transforms: Iterable[str | Transform] = (),
    format: str | None = None,
    step: Choice = None,
    atol: float | None = None,
    rtol: float | None = None,
    progress: bool | Progress = False,
    registry: Registry | None = None,
) -> Diff:
    """How `b` differs from `a`; the result is true if it does. Each is a path, a `Checkpoint` or a live tree.

    `transforms`, `format` and `step` apply to `a`. Bits are compared, unless `atol` or `rtol` is given.
    """
    from ._engine.comparing import sides

    request = _request(src=a, format=format, step=step, transforms=transforms, registry=registry)
    with progress_from(progress) as shown:
        return sides.diff(request, b, atol, rtol, shown)


def steps(run: Place, *, format: str | None = None, registry: Registry | None = None) -> list[Number]:
    """The numbers of a run's finished steps, ascending; none for a single checkpoint or a run that has not begun."""
    return _request(src=run, format=format, registry=registry).steps()


def _with_options(format: str | None, **options: Any) -> str:
    """A format's spec with these options too. A step is often a framework's scalar, as `state.step` is."""
    words = [format or ""]
    for name, value in options.items():
        if value is not None:
            number = value if isinstance(value, int | float | str) else _as_number(value)
            words.append(f"{name}={number}")
    return " ".join(words)


def _as_number(scalar: Any) -> Number:
    return int(scalar) if float(scalar).is_integer() else float(scalar)


def _as_own_keyword(name: str, value: object) -> str:
    """A function with one checkpoint calls its format just that."""
    return as_keyword(name.removeprefix("src_").removeprefix("dst_"), value)


_request = partial(Request, spelling=_as_own_keyword)
