"""apax's model directories: `config.yaml` beside the Orbax runs `best/` and `latest/`.

The tree is `{model: {step, params, opt_state}, epoch}`. A step is Flax's `checkpoint_N/` in apax 0.3 and 0.7, and a
CheckpointManager's `N/default/` in 0.14. Neither kind of apax loads the other's steps or its configuration.
apax predicts with the newest step of `best/`, and resumes training from that of `latest/`.
"""

import copy
import os
import re
from contextlib import suppress
from typing import Any, Literal

from ckport import Checkpoint, Data, Error, Format, Location, Step, Tensor, argument, note

from .orbax import Encoding, Orbax, write_checkpoint

_CONFIG = "config.yaml"
_RUNS = ("best", "latest")
_STEP = re.compile(r"(checkpoint_)?([0-9]+)")
_PREFIXES = {"apax flax": "checkpoint_", "apax manager": ""}  # by layout
#: The number of axes that a single model's dense layers have.
_RANKS = {"w": 2, "kernel": 2, "b": 1, "bias": 1}
_FIX_CONFIG = "Fix it, or pass config=FILE."
_ORBAX = Orbax()


class Apax(Format):
    """An apax model directory. It opens at the newest step of best/, or with --step latest, of latest/.

    Writing adds a step to best/, and config.yaml with the directory, experiment name and ensemble size of the result.
    A step that was read from latest/, or any with latest=true, goes to latest/ too, where training resumes.
    config=FILE gives the configuration if the source has none. layout=flax is for apax 0.3 and 0.7, and layout=manager
    for 0.14; the default is the source's. ocdbt=false writes plain zarr, as for orbax.

    Example: ckport convert models/a models/both --to apax -t 'stack models/b'
    """

    holds = Orbax.holds

    def sniff(self, source: Location, *, base: Checkpoint) -> bool:
        return source.parent.name in _RUNS and _config_of(source).is_file() and _fits(base)

    def locate(self, source: Location) -> Location | None:
        return source.parent if source.name == _CONFIG and self.steps(source.parent) else None

    def steps(self, directory: Location) -> list[Step]:
        steps = []
        for label in _RUNS:
            run = directory / label
            found = [Step(int(m[2]), run / name, label=label) for name in run.names() if (m := _STEP.fullmatch(name))]
            if any(_ORBAX.sniff(step.location) for step in found):
                steps += sorted(found, key=lambda step: -(step.number or 0))
        return steps

    def read(self, source: Location, *, base: Checkpoint) -> Checkpoint:
        file = _config_of(source)
        companions = {_CONFIG: file.data()} if source.parent.name in _RUNS and file.is_file() else {}
        details = {"ensemble": _members(base)}
        if companions and (shallow := _shallow(file.read())) is not None:
            details["shallow_ensemble"] = shallow
        layout = "apax flax" if source.name.startswith("checkpoint_") else "apax manager"
        return base.with_metadata(layout=layout, companions=companions, details=details)

    def files(self, source: Location) -> list[Location]:
        return _ORBAX.files(source)

    def prepare(
        self,
        ckpt: Checkpoint,
        target: Location,
        *,
        step: int | float,
        config: Location | None = None,
        layout: Literal["flax", "manager"] | None = None,
        latest: bool | None = None,
        ocdbt: bool = True,
    ) -> Checkpoint:
        if not isinstance(step, int) or step < 0:
            raise Error(f"apax finds only whole steps from 0 up, not {step}", remedy=f"Pass {_option('step=N')}.")
        ckpt = _ORBAX.prepare(_as_training_state(ckpt), target, ocdbt=ocdbt)
        present = self.steps(target)
        best = [each for each in present if each.label == "best"]
        if layout is None and best:
            layout = "flax" if best[0].location.name.startswith("checkpoint_") else "manager"
        chosen = f"apax {layout}" if layout else ckpt.metadata.layout
        text = _config_text(ckpt, target, config)
        if text is None:
            note(f"There is no {_CONFIG}, from which apax builds the model. Give one with {_option('config=FILE')}.")
        ckpt = ckpt.with_metadata(
            layout=chosen if chosen in _PREFIXES else "apax manager",
            companions={} if text is None else {_CONFIG: Data.of(_fitted(text, target, _members(ckpt)))},
        )
        runs = _runs_to_write(ckpt, latest)
        for run in runs:
            newest = next((each for each in present if each.label == run), None)
            if newest is not None and (newest.number or 0) > step:
                note(f"apax will still load {newest.location}, which is a later step than {step}.")
        if type(epoch := ckpt.get(("epoch",))) is int and epoch != step:
            note(f"Step {epoch} was relabelled as step {step}, but apax continues from its epoch, which stays {epoch}.")
        if "latest" not in runs and latest is not False:
            _note_why_not_resumed(ckpt, target, latest)
        return ckpt

    def write(
        self, ckpt: Checkpoint, target: Location, *, step: int, latest: bool | None = None, ocdbt: bool = True
    ) -> Location:
        if (config := ckpt.metadata.companions.get(_CONFIG)) is not None:
            there = target.destination / _CONFIG
            with (target / _CONFIG).create(replace=there.is_file() and there.read() == config.read()) as out:
                out.write(config)
        for run in _runs_to_write(ckpt, latest):
            place = _place(ckpt, target / run, step)
            commit = write_checkpoint(ckpt, place, Encoding(ocdbt=ocdbt), as_step=place.name == str(step))
        return commit

    def read_back(self, ckpt: Checkpoint, target: Location, *, step: int) -> Checkpoint:
        return _ORBAX.read_back(ckpt, _place(ckpt, target / "best", step))


def _option(text: str) -> str:
    return argument("dst_format", f"apax {text}")


def _config_of(step: Location) -> Location:
    return step.parent.parent / _CONFIG


def _place(ckpt: Checkpoint, run: Location, step: int) -> Location:
    return run / f"{_PREFIXES[str(ckpt.metadata.layout)]}{step}"


def _runs_to_write(ckpt: Checkpoint, latest: bool | None) -> tuple[str, ...]:
    is_resumed = _wants_latest(ckpt, latest) and _can_resume(ckpt)
    return ("latest", "best") if is_resumed else ("best",)


def _wants_latest(ckpt: Checkpoint, latest: bool | None) -> bool:
    source = ckpt.metadata.source
    return source is not None and source.parent.name == "latest" if latest is None else latest


def _can_resume(ckpt: Checkpoint) -> bool:
    """apax restores into a whole training state, and stops at a step in latest/ that has less."""
    return "epoch" in ckpt.children() and {"step", "opt_state"} <= set(ckpt.children(("model",)))


def _note_why_not_resumed(ckpt: Checkpoint, model: Location, latest: bool | None) -> None:
    is_wanted = _wants_latest(ckpt, latest)
    if is_wanted and not _can_resume(ckpt):
        note(
            "Nothing was written to latest/, because training resumes only from epoch, model/step and model/opt_state."
        )
    elif not is_wanted and _can_resume(ckpt) and not (model / "latest").exists():
        note(
            "apax resumes training only from latest/. Without it, it starts over and prunes this step. "
            f"To resume training, pass {argument('step', 'latest')} or {_option('latest=true')}."
        )


def _fits(ckpt: Checkpoint) -> bool:
    return "params" in ckpt.children(("model",))


def _as_training_state(ckpt: Checkpoint) -> Checkpoint:
    """The tree with the variables at model/params, where apax looks for them."""
    if _fits(ckpt):
        return ckpt
    if "params" not in ckpt.children():
        raise Error(
            "apax loads model/params, and the tree has neither that nor params",
            remedy=f"Move them there with {argument('transforms', 'nest')}.",
        )
    place = ("model",) if "params" in ckpt.children(("params",)) else ("model", "params")
    note(f"The tree was put under '{'/'.join(place)}', where apax looks for it.")
    return Checkpoint({}, metadata=ckpt.metadata).graft(place, ckpt)


def _members(ckpt: Checkpoint) -> int:
    """The size of a full ensemble, or 1. Equal leading sizes are not enough: one square layer has them too."""
    params = {path: tensor.shape for path, tensor in ckpt.tensors.items() if path[:2] == ("model", "params")}
    leading = {shape[:1] for shape in params.values()}
    if len(leading) != 1 or not (size := leading.pop()):
        return 1
    if isinstance(step := ckpt.get(("model", "step")), Tensor) and step.shape == size:
        return size[0]
    # Stacking leaves a step that is a plain value as it is, but gives every layer one more axis.
    ranks = [len(shape) > _RANKS[path[-1]] for path, shape in params.items() if path[-1] in _RANKS]
    return size[0] if all(ranks or [len(params) > 1, *(len(shape) > 1 for shape in params.values())]) else 1


def _config_text(ckpt: Checkpoint, target: Location, given: Location | None) -> bytes | None:
    if given is not None:
        if not given.is_file():
            raise Error(f"there is no file {given}, which config= names.")
        return given.read()
    if _CONFIG in ckpt.metadata.companions:
        return ckpt.metadata.companions[_CONFIG].read()
    return (target / _CONFIG).read() if (target / _CONFIG).is_file() else None


def _parse(text: bytes) -> dict[str, Any]:
    import yaml

    try:
        config = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, RecursionError) as error:  # as for `!!bool x`
        cause = " ".join(str(error).split())
        raise Error(f"{_CONFIG} is not valid YAML ({cause})", remedy=_FIX_CONFIG) from error
    if not isinstance(config, dict) or not all(isinstance(config.get(key, {}), dict) for key in ("data", "model")):
        raise Error(f"{_CONFIG} is not a configuration of apax", remedy=_FIX_CONFIG)
    return config


def _shallow_members(config: dict[str, Any]) -> int | None:
    """The size of an ensemble of last layers, which the weights do not show."""
    match config:
        case {"model": {"ensemble": {"kind": "shallow", "n_members": int(members)}}}:
            return members
    return None


def _shallow(text: bytes) -> int | None:
    try:
        return _shallow_members(_parse(text)) if b"shallow" in text else None
    except Error:
        return None  # the weights open without it


def _fitted(text: bytes, target: Location, members: int) -> bytes:
    """The configuration of a model at `target`. apax looks for the weights in DIRECTORY/EXPERIMENT."""
    import yaml

    before = _parse(text)
    config = copy.deepcopy(before)
    config.setdefault("data", {}).update(directory=os.path.expanduser(str(target.parent)), experiment=target.name)
    if _shallow_members(config) is not None:
        if members > 1:
            raise Error(
                f"{_CONFIG} cannot describe a stack of shallow ensembles",
                remedy="Give apax the list of models instead.",
            )
    elif "n_models" in config:
        config["n_models"] = members
    elif members > 1 or config.get("model", {}).get("ensemble") is not None:
        config.setdefault("model", {})["ensemble"] = {"kind": "full", "n_members": members} if members > 1 else None
    if (there := target / _CONFIG).is_file():
        with suppress(Error):  # a model's own file stays, however it spells the directory
            own = _parse(there.read())
            if own == config | {"data": config["data"] | {"directory": own.get("data", {}).get("directory")}}:
                return there.read()
    return text if config == before else str(yaml.safe_dump(config, sort_keys=False)).encode()
