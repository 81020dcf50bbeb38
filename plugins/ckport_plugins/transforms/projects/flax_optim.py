"""Train states around a `flax.optim` optimizer, which Flax has removed.

[optimizer/]target[/params]       `params` is there if the target was an nn.Model, or Linen's variables
[optimizer/]state/step
[optimizer/]state/param_states    mirrors the target, with each parameter's slots beneath it
model_state                       pre-Linen: by whole path, {"/Block_4/BatchNorm_1": {mean, var}}
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import methodcaller
from typing import Any

from ckport import Checkpoint, Error, Kind, Node, Path, Tensor, Transform, note, quote_path

from ...messages import listed
from ...tensors import scalar
from ..common import children, from_nodes, independent
from .prelinen import renumbered

_AUTOMATIC = re.compile(r"([A-Z_]\w*)_(\d+)")  # a class's name and a number
_OPTIMIZERS = {(): "sgd", ("momentum",): "momentum", ("grad_ema", "grad_sq_ema"): "adam"}
_EMPTY = Kind("namedtuple", "optax._src.base.EmptyState")
_TRACE = Kind("namedtuple", "optax.transforms._accumulation.TraceState", ("trace",))
_ADAM = Kind("namedtuple", "optax._src.transform.ScaleByAdamState", ("count", "mu", "nu"))
_SCHEDULE = Kind("namedtuple", "optax._src.transform.ScaleByScheduleState", ("count",))


def linen_variables() -> Transform:
    """Turn a pre-Linen train state into Linen's {params, batch_stats}, for `model.apply`.

    The parameters are renumbered as by `pre-linen`, and the statistics take the names of their layers.

    Example: -t linen-variables
    """

    def apply(ckpt: Checkpoint) -> Checkpoint:
        state = _TrainState.of(ckpt)
        return from_nodes(state.variables(state.renumbering()), ckpt)

    return apply


def optim_to_optax(*, schedule: bool = False, adamw: bool = False, renumber: bool | None = None) -> Transform:
    """Turn a flax.optim train state into {step, params, batch_stats, opt_state}, for optax.sgd or optax.adam.

    schedule=true is for a learning rate that is a function of the step, and adamw=true for optax.adamw.
    A state whose names show it to be pre-Linen is renumbered; renumber= overrides that.

    Example: -t 'optim-to-optax schedule=true'
    """

    def apply(ckpt: Checkpoint) -> Checkpoint:
        state = _TrainState.of(ckpt)
        old = state.is_pre_linen() if renumber is None else renumber
        if old and renumber is None:
            note("The state is pre-Linen, so its layers were renumbered. renumber=false keeps their names.")
        rename = state.renumbering() if old else lambda tree: tree
        optimizer, count = state.optimizer_name(), state.count()
        if adamw and optimizer != "adam":
            raise Error(f"adamw=true needs Adam's state, and this is that of {optimizer}.")

        first = Node(_EMPTY)
        if optimizer == "momentum":
            first = Node(_TRACE, {"trace": rename(state.slot("momentum"))})
        elif optimizer == "adam":
            mu, nu = rename(state.slot("grad_ema")), rename(state.slot("grad_sq_ema"))
            first = Node(_ADAM, {"count": independent(count), "mu": mu, "nu": nu})
        last = Node(_SCHEDULE, {"count": independent(count)}) if schedule else Node(_EMPTY)
        opt_state = (first, Node(_EMPTY), last) if adamw else (first, last)

        state.report_the_rest()
        step = state.root.get("step", count)
        return from_nodes({"step": step, **state.variables(rename), "opt_state": opt_state}, ckpt)

    return apply


@dataclass(frozen=True)
class _TrainState:
    root: Node
    optimizer: Node
    params: Node
    slots: Any  # `param_states`, from the level of `params`
    stats: Node  # nested like the parameters
    stats_path: Path
    whole_paths: bool  # the statistics were saved by pre-Linen's nn.Collection

    @classmethod
    def of(cls, ckpt: Checkpoint) -> _TrainState:
        root = children(ckpt.to_nodes())
        found = {(key,): child for key, child in root.items() if children(children(child).get("target"))}
        if children(root.get("target")):
            found = {(): root}
        if not found:
            raise Error(
                "it has no flax.optim optimizer, which has a 'target'", remedy="For bare parameters, use pre-linen."
            )
        if len(found) > 1:
            raise Error(f"it has several optimizers: {listed(found)}", remedy="Drop all but one first.")
        (optimizer,) = found.values()
        params, slots = optimizer["target"], children(optimizer.get("state")).get("param_states")
        if children(params.get("params")) and params.keys() <= {"params", "module"}:
            params, slots = params["params"], children(slots).get("params")
        return cls(root, optimizer, params, slots, *_statistics(root))

    def variables(self, rename: Callable[[Any], Any]) -> dict[str, Any]:
        return {"params": rename(self.params)} | ({"batch_stats": rename(self.stats)} if self.stats else {})

    def is_pre_linen(self) -> bool:
        """Whether the names prove it. Where none does, renumbering could only harm names that were given by hand."""
        if self.stats:
            return self.whole_paths
        levels = list(_numbers(self.params))
        gaps = any(sorted(numbers) != list(range(len(numbers))) for level in levels for numbers in level.values())
        return gaps and not _is_linen(self.params)

    def renumbering(self) -> Callable[[Any], Any]:
        """One renaming for all the trees. Numbered alone, the statistics would skip the layers that have none."""
        guide = _with_modules(self.params, self.stats)
        if self.whole_paths and guide != self.params and _is_linen(self.params):
            raise Error(
                "the parameters have Linen's names already, and the statistics do not", remedy="Leave out pre-linen."
            )
        return lambda tree: renumbered(tree, guide)

    def count(self) -> Tensor:
        """The number of updates so far, as the int32 scalar that optax keeps."""
        step = children(self.optimizer.get("state")).get("step")
        if isinstance(step, int):
            return scalar(step, "int32")
        if not isinstance(step, Tensor):
            raise Error("the optimizer has no 'state/step'", remedy="To keep only the model, use linen-variables.")
        if step.shape:
            raise Error(
                f"the optimizer's step is {step}, as if replicated over devices", remedy="Apply 'index 0' first."
            )
        return Tensor.from_function(methodcaller("astype", "int32"), step, dtype="int32", elementwise=True)

    def optimizer_name(self) -> str:
        names = {tuple(sorted(map(str, children(slots)))) for slots in _per_parameter(self.params, self.slots)}
        if self.slots is None or len(names) > 1 or not names <= _OPTIMIZERS.keys():
            slots = ", ".join(sorted({name for each in names for name in each})) or "none"
            raise Error(
                f"the optimizer's slots ({slots}) are not those of one GradientDescent, Momentum or Adam",
                remedy="To keep only the model, use 'subtree' or linen-variables.",
            )
        return _OPTIMIZERS[next(iter(names), ())]

    def slot(self, name: str) -> Any:
        """One slot of every parameter, in a tree like that of the parameters."""

        def pick(params: Any, slots: Any, path: Path) -> Any:
            if isinstance(params, Node):
                picked = {key: pick(params[key], children(slots).get(key), (*path, key)) for key in params}
                return Node(params.kind, picked)
            value = children(slots).get(name)
            if isinstance(params, Tensor) and (not isinstance(value, Tensor) or value.shape != params.shape):
                raise Error(f"the parameter {quote_path(path)} is {params}, but its {name} is {value}.")
            return value

        return pick(self.params, self.slots, ())

    def report_the_rest(self) -> None:
        settings = children(children(self.optimizer.get("optimizer_def")).get("hyper_params"))
        if settings:
            note(f"Give optax the old settings: {', '.join(f'{key}={value}' for key, value in settings.items())}.")
        used = {"step", "target", "state", "optimizer_def"} if self.root is self.optimizer else {"step"}
        rest: list[Path] = [
            (key,)
            for key, child in self.root.items()
            if key not in used and key not in self.stats_path[:1] and child not in (self.optimizer, None, {})
        ]
        if len(self.stats_path) > 1 and not self.whole_paths:
            holder = self.stats_path[0]
            rest += [(holder, key) for key in self.root[holder] if key != "batch_stats"]
        if rest:
            note(f"optim-to-optax left out {listed(rest, 8)}.", loss=True)


def _statistics(root: Node) -> tuple[Node, Path, bool]:
    """The batch statistics, where they were, and whether their keys were whole paths."""
    places: dict[Path, Node] = {(key,): children(child) for key, child in root.items()}
    places |= {
        (*path, key): children(node.get(key)) for path, node in places.items() for key in ("state", "batch_stats")
    }
    found = {path: node for path, node in places.items() if node and (path[-1] == "batch_stats" or _by_path(node))}
    if len(found) > 1:
        raise Error(f"it has several sets of statistics: {listed(found)}", remedy="Drop all but one first.")
    path, saved = next(iter(found.items()), ((), Node()))
    if not saved or not _by_path(saved):
        return saved, path, False
    stats = Node()
    for key, values in saved.items():
        node = stats
        for part in filter(None, key.split("/")):
            node = node.setdefault(part, Node())
        if not isinstance(values, Node):
            raise Error(
                f"{quote_path((*path, key))} is a bare value, and Linen's variables have names", remedy="Drop it first."
            )
        node.update(values)
    return stats, path, True


def _by_path(node: Node) -> bool:
    return all(str(key).startswith("/") for key in node)


def _with_modules(params: Node, stats: Node) -> Node:
    """The parameters, and the modules that have only statistics, since those take a number too."""
    modules = {key: child for key, child in stats.items() if isinstance(child, Node)}
    return Node(params.kind, params | {key: _with_modules(children(params.get(key)), modules[key]) for key in modules})


def _numbers(params: Any) -> Iterator[dict[str, list[int]]]:
    """For each module, the numbers of its unnamed submodules by class."""
    level: dict[str, list[int]] = {}
    for key, child in children(params).items():
        if isinstance(child, Node) and (match := _AUTOMATIC.fullmatch(str(key))):
            level.setdefault(match[1], []).append(int(match[2]))
        yield from _numbers(child)
    yield level


def _is_linen(params: Node) -> bool:
    """Whether two submodules share a number, which pre-Linen's one counter never gives."""
    levels = ([number for numbers in level.values() for number in numbers] for level in _numbers(params))
    return any(len(set(numbers)) < len(numbers) for numbers in levels)


def _per_parameter(params: Any, slots: Any) -> Iterator[Any]:
    if isinstance(params, Tensor):
        yield slots
    for key, child in children(params).items():
        yield from _per_parameter(child, children(slots).get(key))
