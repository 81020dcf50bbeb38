"""The order of a tree's leaves, which is all that ties an Equinox file to its model.

It is JAX's: the fields of a class as they are declared, and the keys of a dict sorted, but for an OrderedDict's. Most
formats keep a class as a dict, or under flat names. There, only the stored order can still be that of the fields.
A pickled object has its fields in the order in which they were set, and its static ones too.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from ckport import Checkpoint, Error, Leaf, Node, Path, Tensor, argument, note, quote_path

Shape = tuple[int, ...]
Order = Literal["sorted", "stored"]


def is_number(leaf: object) -> bool:
    return type(leaf) in (bool, int, float, complex)


def paths_to_write(ckpt: Checkpoint, template: Checkpoint | None, order: Order | None) -> list[Path]:
    """Every path of `ckpt`, in the order of the template if there is one."""
    model = ckpt if template is None else template
    paths = _paths(model, order or _likely_order(model))
    if order is None and _is_in_doubt(model):
        note(
            "The leaves are in the stored order, which must be that of the model's fields. "
            f"{argument('like')} with a .safetensors that ckport.save made of the model removes the doubt. "
            f"If it is made of dicts, whose keys JAX sorts, pass {argument('dst_format', 'equinox order=sorted')}."
        )
    return list(dict.fromkeys([*(path for path in paths if path in ckpt), *ckpt]))


def paths_to_read(shapes: Sequence[Shape], template: Checkpoint) -> list[Path]:
    """The template's path for each record, given their shapes."""
    orders: list[Order] = ["sorted"] if _likely_order(template) == "sorted" else ["stored", "sorted"]
    whole = [_saved(_paths(template, order), template) for order in orders]
    # People often save eqx.filter(model, eqx.is_array), which has no Python numbers.
    arrays_only = [[path for path in paths if path in template.tensors] for paths in whole]
    for candidates in (whole, arrays_only):
        fitting = [paths for paths in candidates if [_shape(template[path]) for path in paths] == list(shapes)]
        if not fitting:
            continue
        if _is_in_doubt(template) and len(set(shapes)) < len(shapes):
            note(
                "The template does not record the order of the model's fields, and leaves of one shape also fit it in "
                "another. The live model, or a .safetensors that ckport.save made of it, determines their names."
            )
        if len(fitting[0]) < len(whole[0]):
            note("The file has only the model's arrays, so its Python numbers are the template's.")
        return fitting[0]
    raise _misfit(shapes, whole[0], template)


def _likely_order(ckpt: Checkpoint) -> Order:
    """Whether the tree's dicts are surely dicts: it is live, or from a file that would have told a class from one."""
    keeps_classes = ckpt.metadata.format is None or any(k.base == "object" for k in ckpt.kinds.values())
    return "sorted" if keeps_classes else "stored"


def _is_in_doubt(ckpt: Checkpoint) -> bool:
    """Whether it has names whose order may be the file's own, as in safetensors, which sorts them, or in a pickle."""
    is_as_stored = _likely_order(ckpt) == "stored" or ckpt.metadata.format == "pickle"
    return is_as_stored and any(type(key) is str for path in ckpt.tensors for key in path)


def _paths(ckpt: Checkpoint, order: Order) -> list[Path]:
    def visit(node: Any, path: Path) -> Iterator[Path]:
        if type(node) is not Node or not node:
            yield path
            return
        kind = node.kind
        keys: Sequence[Any] = range(len(node)) if kind.is_sequence else kind.fields or list(node)
        if order == "sorted" and kind.base == "dict" and kind.name != "collections.OrderedDict":
            keys = sorted(keys, key=lambda key: (type(key) is str, key))
        for key in keys:
            yield from visit(node[key], (*path, key))

    return list(visit(ckpt.to_nodes(), ()))


def _saved(paths: list[Path], ckpt: Checkpoint) -> list[Path]:
    """Equinox passes over strings, functions and all else."""
    return [path for path in paths if path in ckpt.tensors or is_number(ckpt[path])]


def _shape(leaf: Leaf) -> Shape:
    return leaf.shape if type(leaf) is Tensor else ()


def _misfit(shapes: Sequence[Shape], paths: list[Path], template: Checkpoint) -> Error:
    faults = [f"it has {len(shapes):,} leaves and the template {len(paths):,}"] if len(shapes) != len(paths) else []
    for position, (shape, path) in enumerate(zip(shapes, paths, strict=False)):
        if shape != (wanted := _shape(template[path])):
            faults.append(f"leaf {position} has the shape {list(shape)} where {quote_path(path)} has {list(wanted)}")
            break
    by_position = argument("src_format", "equinox like=false")
    return Error(
        f"its leaves cannot be named after {template.metadata.source or 'the template'}: {', and '.join(faults)}",
        remedy="The template must be the model that was saved: live, or as a .safetensors that ckport.save made of it. "
        f"Or pass {by_position} to open them by position.",
    )
