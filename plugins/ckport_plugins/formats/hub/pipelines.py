"""Taking a pipeline's tree apart again. For the writer, a tensor has one flat name: `COMPONENT/NAME`."""

from collections.abc import Iterator, Mapping

from ckport import Checkpoint, Error, Leaf, Location, Path, Tensor, note, quote_path

from .names import SAFETENSORS, SUFFIXES, Name, some_sorted
from .reading import Model, Origin, find_models


def components(ckpt: Checkpoint, origin: Origin) -> Iterator[tuple[str, Model, Checkpoint]]:
    """The prefix of each component, what was read for it, and what the transforms have made of that."""
    for path, leaf in ckpt.items():
        if len(path) != 2 or f"{path[0]}/" not in origin.models or not isinstance(leaf, Tensor):
            directories = (f"{origin.directory}/{prefix}" for prefix in origin.models)
            raise Error(
                f"a pipeline holds only tensors in its components, and {quote_path(path)} is not one",
                remedy=f"To convert one component, name its directory: {some_sorted(directories)}.",
            )
    for prefix, model in origin.models.items():
        component = prefix.removesuffix("/")
        if component in ckpt.children():
            yield prefix, model, ckpt.subtree((component,))
        else:
            note(f"The pipeline's component {component} is left without weights, and will not load.", loss=True)


def refuse_other_pipeline(target: Location, names: Mapping[str, Name]) -> None:
    """Replacing a pipeline removes all of its weights, so each of them needs a successor among `names`."""
    orphans = []
    for prefix, files in find_models(target, target.names(), SUFFIXES).items():
        file, name = next(iter(files.items()))
        if prefix and names.get(prefix) != name:
            orphans.append(prefix + file)
    if orphans:
        raise Error(
            f"it holds a pipeline with {some_sorted(orphans)}, which the result lacks",
            remedy="Choose another directory.",
        )


def flattened(ckpt: Checkpoint, suffix: str) -> Checkpoint:
    """A tree that needs no structure record, for which no file of a pipeline is the place."""
    leaves: dict[Path, Leaf] = {}
    for (name, key), tensor in ckpt.tensors.items():
        # safetensors holds no ties, so each use becomes a tensor of its own.
        leaves[f"{name}/{key}",] = tensor.reshape(tensor.shape) if suffix == SAFETENSORS else tensor
    return Checkpoint(leaves, metadata=ckpt.metadata).with_metadata(step=None, layout=None, attributes={})


def component(flat: Checkpoint, prefix: str) -> Checkpoint:
    """One component of a flattened pipeline."""
    named = ((str(path[0]), leaf) for path, leaf in flat.items())
    return Checkpoint({(name.removeprefix(prefix),): leaf for name, leaf in named if name.startswith(prefix)})


def joined(components: Mapping[str, Checkpoint]) -> Checkpoint:
    """The flattened pipeline that has these components, by their prefixes."""
    leaves: dict[Path, Leaf] = {}
    for prefix, each in components.items():
        leaves |= {(f"{prefix}{path[0]}",): leaf for path, leaf in each.items()}
    return Checkpoint(leaves)
