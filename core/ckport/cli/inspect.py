"""ckport inspect"""

import math
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from typing import Any

from .._contract.commands import Command
from .._engine.comparing.measuring import is_number, measure, sha256
from .._engine.inputs import Opened
from .._engine.progress import progress_bar
from .._engine.reading.nesting import advice
from .._engine.reading.opening import nested_formats
from .._io.scheduler import Scheduler
from .._ir.checkpoint import Checkpoint, naming_tensors
from .._ir.display import columns
from .._ir.errors import explaining
from .._ir.notes import note
from .._ir.outline import outline, totals
from .._ir.paths import Path
from .._ir.tensor import Tensor
from .._ir.text import some
from .._ir.tree import Empty, Opaque
from . import options

_LISTED_STEPS = 40  # --json has them all


class InspectCommand(Command):
    def configure(self, parser: ArgumentParser) -> None:
        options.add_source(parser)
        parser.add_argument("--hash", action="store_true", help="add each tensor's SHA-256")
        parser.add_argument("--stats", action="store_true", help="add min, max, mean, and the NaN and infinity counts")
        parser.add_argument("--all", action="store_true", help="show every entry, without abbreviating")

    def run(self, arguments: Namespace) -> int:
        request = options.request(arguments, self.registry)
        with request.start().running() as operation:
            ckpt = request.open(operation)[1]
            opened = operation.opened[0]
            measured = ckpt.tensors.values() if arguments.hash or arguments.stats else ()
            with explaining("read", opened.location):
                with naming_tensors(ckpt), Scheduler(memory=operation.memory) as scheduler, progress_bar() as progress:
                    facts = measure(measured, lambda tensor: _facts(tensor, arguments), scheduler, progress)
                operation.check_unchanged()
                if nested := nested_formats(ckpt, operation):
                    note(advice(nested))
        if arguments.json:
            self.show_json(_as_json(opened, ckpt, facts, nested))
        else:
            remarks = {tensor: _remark(each) for tensor, each in facts.items()}
            formats = {ckpt[path]: format for path, format in nested.items()}
            rows = outline(ckpt.folded_nodes(), remarks, fold=not arguments.all, formats=formats)
            self.show([*_heading(opened, ckpt), *columns(rows), totals(ckpt.tensors.values())])
        return 0


def _facts(tensor: Tensor, arguments: Namespace) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    if arguments.stats and is_number(tensor.dtype):
        from .._engine.comparing.elements import statistics

        facts |= statistics(tensor)
    if arguments.hash:
        facts["sha256"] = sha256(tensor)
    return facts


def _remark(facts: dict[str, Any]) -> str:
    said = {key: f"{value:.6g}" if isinstance(value, float) else value for key, value in facts.items()}
    return " ".join(f"{key}={value}" for key, value in said.items() if value is not None)


def _steps(opened: Opened) -> list[dict[str, Any]]:
    steps = opened.run.steps if opened.run else []
    return [{"step": step.number, "label": step.label, "path": str(step.location)} for step in steps]


def _heading(opened: Opened, ckpt: Checkpoint) -> list[str]:
    metadata = ckpt.metadata
    facts = {"layout": metadata.layout, "step": metadata.step, **metadata.details}
    said = [f"{key.replace('_', ' ')} {value}" for key, value in facts.items() if value is not None]
    lines = [f"{opened.location}: {', '.join([str(opened.checkpoint.metadata.format), *said])}"]
    if opened.run is not None:
        names = [
            " ".join(str(each) for each in (step.label, step.number) if each is not None) or step.location.name
            for step in opened.run.steps
        ]
        lines.append(f"steps: {some(names, _LISTED_STEPS)}")
    return lines


def _as_json(
    opened: Opened, ckpt: Checkpoint, facts: dict[Tensor, dict[str, Any]], nested: dict[Path, str]
) -> dict[str, Any]:
    metadata = ckpt.metadata
    found: dict[str, list[Any]] = {"tensors": [], "scalars": [], "empty": [], "opaque": []}
    for path, leaf in ckpt.items():
        if isinstance(leaf, Tensor):
            measured = {key: plain(value) for key, value in facts.get(leaf, {}).items()}
            found["tensors"].append({"path": path, "dtype": leaf.dtype, "shape": leaf.shape, **measured})
        elif isinstance(leaf, Empty):
            found["empty"].append(path)
        elif isinstance(leaf, Opaque):
            found["opaque"].append({"path": path, "label": leaf.label})
        else:
            found["scalars"].append({"path": path, "value": plain(leaf)})
    return {
        "format": opened.checkpoint.metadata.format,
        "step": metadata.step,
        "layout": metadata.layout,
        "steps": _steps(opened),
        "details": dict(metadata.details),
        "attributes": dict(metadata.attributes),
        "properties": plain(metadata.properties),
        "companions": list(metadata.companions),
        "nested": [{"path": path, "format": format} for path, format in nested.items()],
        **found,
    }


def plain(value: Any) -> Any:
    """A value as JSON can hold it."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, Tensor):
        return plain(value.numpy().tolist())
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, complex):
        return {"real": plain(value.real), "imag": plain(value.imag)}
    if isinstance(value, int) and value.bit_length() > 4096:
        return {"int": hex(value)}
    return {"bytes": value.hex()} if isinstance(value, bytes) else value
