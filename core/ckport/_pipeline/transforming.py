"""Making transforms from specs, and applying them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from .._errors import Error, explaining
from .._ir.checkpoint import Checkpoint
from .._plugins.registry import Entry
from .._plugins.specs import Option, bind, parameters, parse, split_spec
from .._storage.location import Location
from .context import Context

#: A function that gives a new checkpoint and reads no tensor data.
Transform = Callable[[Checkpoint], Checkpoint]


def transform_options(entry: Entry) -> dict[str, Option]:
    return {name: option for name, option in parameters(entry.load()).items() if name != "context"}


def build(spec: str, context: Context) -> Transform:
    """Call a spec's factory. Other checkpoints among its parameters are opened at its `step`, if it has one."""
    name, words = split_spec(spec)
    if name is None:
        raise Error(f"the transform {spec!r} lacks a name. `ckport plugins` lists them.")
    entry = context.registry.transforms[name]
    entry.require()
    given = bind(name, words, transform_options(entry))
    step = next(iter(given.get("step", ())), None)
    makers: dict[type, Callable[[str], Any]] = {
        Checkpoint: lambda text: context.open(text, step=step),
        Location: context._file,
    }
    arguments: list[Any] = []
    keywords: dict[str, Any] = {}
    for option in parameters(entry.load()).values():
        values = [parse(name, option, text, makers) for text in given.get(option.name, ())]
        if not values and not option.many:
            values = [context if option.name == "context" else option.default]
        if option.positional:
            arguments += values
        else:
            keywords[option.name] = values[0]
    transform: Transform = entry.load()(*arguments, **keywords)
    return transform


def apply(ckpt: Checkpoint, transforms: Iterable[str | Transform], subject: object, context: Context) -> Checkpoint:
    for transform in [transforms] if isinstance(transforms, str) or callable(transforms) else transforms:
        if isinstance(transform, str):
            label, name = transform, split_spec(transform)[0] or ""
            entry = context.registry.transforms.get(name)
            plugin = f"the transform {entry}"
        else:
            label, plugin = getattr(transform, "__name__", type(transform).__name__), "it"
        with explaining(f"apply '{label}' to", subject, plugin=plugin):
            result = (build(transform, context) if isinstance(transform, str) else transform)(ckpt)
            if not isinstance(result, Checkpoint):
                raise Error(f"it returned a {type(result).__name__}, not a Checkpoint.")
        ckpt = result.with_metadata(details={})  # they described what was read
    return ckpt
