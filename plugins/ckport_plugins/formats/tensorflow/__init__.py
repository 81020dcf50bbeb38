"""TensorFlow's checkpoints. One is a *prefix* that several files share; here its `.index` file stands for it."""

from collections import Counter
from typing import Any, Literal

from ckport import Checkpoint, Context, Error, Format, Holds, Location, Metadata, Path, Step, Tensor, argument, note
from ckport.text import some

from ..common.string_arrays import string_shapes, with_string_arrays
from . import prefixes
from .graph import is_graph, read_graph
from .prefixes import INDEX, SIDE_FILE, STATE
from .tensors import TYPE_NUMBERS
from .variables import read_v1, read_v2

_SAVED_MODEL = "saved_model.pb"
_GRAPHS = (_SAVED_MODEL, "saved_model.pbtxt")
_OBJECT_GRAPH, _ATTRIBUTE = "_CHECKPOINTABLE_OBJECT_GRAPH", "/.ATTRIBUTES/"
_VARIABLE = f"{_ATTRIBUTE}VARIABLE_VALUE"
_USUAL_PREFIX = "model.ckpt"


class TensorFlow(Format):
    """A TensorFlow checkpoint, SavedModel or frozen graph. TensorFlow itself is not needed.

    Name the prefix, any of its files, or the directory, which opens where tf.train.latest_checkpoint would. Each key
    is one flat name, and a partitioned variable is joined. names=model leaves out /.ATTRIBUTES/VARIABLE_VALUE.
    constants=true adds the constants of a SavedModel's graph to its variables.

    The destination is a prefix. In a directory, that is prefix= and the step.

    Example: ckport convert model.safetensors out/model.ckpt --to tensorflow
    """

    holds = Holds(dtypes=TYPE_NUMBERS.keys(), sep="/", values=(bytes,), record=True, directory=True)

    def sniff(self, source: Location) -> bool:
        if source.is_dir():
            return any((source / name).is_file() for name in _GRAPHS)
        return source.is_file() and (is_graph(source) or prefixes.is_checkpoint(source))

    def locate(self, source: Location) -> Location | None:
        name, directory = source.name, source.parent
        if (name in _GRAPHS and not is_graph(source)) or (name == STATE and prefixes.last_saved(directory) is not None):
            return directory
        side = SIDE_FILE.fullmatch(name) if source.exists() else None
        found = prefixes.main_file(directory, side[1] if side else name)
        if found is None and side and side[2] != "meta":
            raise Error(
                "it holds only values", remedy=f"Their names and shapes are in {side[1]}{INDEX}, which is missing."
            )
        return found

    def steps(self, directory: Location, *, prefix: str | None = None) -> list[Step]:
        steps = prefixes.list_steps(directory)
        return [step for step in steps if prefix is None or step.series == prefix.rstrip("-_.")]

    def files(self, source: Location) -> list[Location]:
        """Without a graph, which nothing that ckport writes would replace."""
        main = _variables_of(source) if source.is_dir() else source
        try:
            return prefixes.value_files(main, main.parent.names()) if main.is_file() else []
        except Error:  # its store has no listing
            return [main]

    def read(
        self, source: Location, *, names: Literal["file", "model"] = "file", constants: bool = False
    ) -> Checkpoint:
        record = partial = None
        if source.is_dir():
            version, leaves = "v2", _read_saved_model(source, constants)
        elif source.name.endswith(INDEX):
            version, (leaves, record) = "v2", read_v2(source)
        elif is_graph(source):
            graph = read_graph(source)
            version, leaves = "graph", graph.constants
            if graph.variables:
                partial = f"The graph is not frozen: the values of {some(graph.variables)} are in a checkpoint."
        else:
            version, leaves = "v1", read_v1(prefixes.v1_files(source))
        metadata = Metadata(details={"version": version}, record=record, partial=partial)
        return Checkpoint.from_tree(_with_model_names(leaves) if names == "model" else leaves, metadata=metadata)

    def prepare(self, ckpt: Checkpoint, target: Location, context: Context, step: int | None = None) -> Checkpoint:
        if step is not None and (step < 0 or not isinstance(step, int)):
            raise Error(f"TensorFlow's steps are whole numbers from 0 on, and {step} is not one.")
        if step is not None and target.is_file():
            raise Error("it is a file, and a step needs a run directory.")
        if target.is_dir() and self.sniff(target):
            raise Error("it is a SavedModel", remedy=f"To replace its variables, name {_variables_of(target)}.")
        if context.like is not None and (_OBJECT_GRAPH,) in context.like:
            ckpt = ckpt.map_paths(_as_object_key)
        if (_OBJECT_GRAPH,) in ckpt and not any(_ATTRIBUTE in str(path[0]) for path in ckpt):
            # With it, tf.train.Checkpoint would look for keys that are no longer there.
            note(f"{_OBJECT_GRAPH} was left out, because no variable has the key that it gives.")
            ckpt = ckpt.drop(_OBJECT_GRAPH)
        return ckpt.with_metadata(details={"strings": string_shapes(ckpt)})

    def write(self, ckpt: Checkpoint, target: Location, step: int | None = None, *, prefix: str | None = None) -> None:
        from .writing import write_v2  # sniffing imports this module for every file

        if step is None and not target.wants_directory:
            if prefix is not None:
                raise Error("prefix= is for a directory", remedy="End the destination in a slash, or leave it out.")
            directory, name = target.parent, target.name.removesuffix(INDEX)
        else:
            series = prefix.rstrip("-_.") if prefix else _series_in(target.destination)
            directory, name = target, series if step is None else f"{series}-{step}"
        variables = with_string_arrays(ckpt, ckpt.metadata.details["strings"])
        write_v2(variables, ckpt.metadata.record, directory, name)
        if prefixes.becomes_latest(directory.destination, name):
            prefixes.write_state(directory, name)


def _variables_of(saved_model: Location) -> Location:
    return saved_model / "variables" / f"variables{INDEX}"


def _read_saved_model(directory: Location, wants_constants: bool) -> dict[str, Any]:
    """Its variables. One that has none keeps its weights in the graph."""
    index, file = _variables_of(directory), directory / _SAVED_MODEL
    variables = read_v2(index)[0] if index.is_file() else {}
    if not wants_constants and Tensor in map(type, variables.values()):
        return variables
    if not file.is_file():
        raise Error("its graph is in text form, from which ckport reads no constants", remedy="Save it as binary.")
    graph = read_graph(file)
    if graph.variables and not index.is_file():
        raise Error(f"{index} is missing", remedy=f"It has the values of {some(graph.variables)}.")
    return variables | {f"{name}:0" if name in variables else name: leaf for name, leaf in graph.constants.items()}


def _with_model_names(variables: dict[str, Any]) -> dict[str, Any]:
    short = {key: key.removesuffix(_VARIABLE) for key in variables}
    uses = Counter(short.values())
    return {short[key] if uses[short[key]] == 1 else key: value for key, value in variables.items()}


def _as_object_key(path: Path) -> Path:
    """With the suffix again that names=model leaves out."""
    name = str(path[0])
    return path if name == _OBJECT_GRAPH or _ATTRIBUTE in name else (name + _VARIABLE, *path[1:])


def _series_in(run: Location) -> str:
    series = sorted({step.series for step in prefixes.list_steps(run)})
    if len(series) > 1:
        choosing = argument("dst_format", f"tensorflow prefix={series[0]}")
        raise Error(f"it holds several series of checkpoints: {some(series)}", remedy=f"Choose one, as in {choosing}.")
    return series[0] if series and series[0] else _USUAL_PREFIX
