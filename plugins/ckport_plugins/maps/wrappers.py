"""Finding a model that is wrapped, as in `params/`, `state_dict/` or `module.`, to say how to take it out."""

import re
from collections import Counter
from collections.abc import Callable, Iterator

from ckport import Checkpoint, Error, argument

_DEEPEST, _WIDEST = 3, 4  # the wrappers in one another, and those that are tried at each depth
_WORD = re.compile(r"\w[\w-]*")
_PREFIX = re.compile(rf"{_WORD.pattern}[./](?=.)")


def with_unwrapping(error: Error, ckpt: Checkpoint, fits: Callable[[Checkpoint], bool]) -> Error:
    """`error`, whose remedy names the fewest transforms after which a map fits, if there are any."""
    level: list[tuple[list[str], Checkpoint]] = [([], ckpt)]
    for _ in range(_DEEPEST):
        level = [([*specs, spec], inner) for specs, outer in level for spec, inner in _unwrapped(outer)][:_WIDEST]
        if found := [specs for specs, inner in level if fits(inner)]:
            ways = (" ".join(argument("transforms", spec) for spec in specs) for specs in found)
            error.remedy = f"It fits without its wrapper: put {' or '.join(ways)} first."
            break
    return error


def _unwrapped(ckpt: Checkpoint) -> Iterator[tuple[str, Checkpoint]]:
    """Each transform that takes off one level, with its result. The largest subtrees come first."""
    containers = Counter(path[0] for path in ckpt.tensors if len(path) > 1)
    for key, _ in containers.most_common(_WIDEST):
        if _WORD.fullmatch(str(key)):
            yield f"subtree {key}", ckpt.subtree((key,))
    if containers or not all(ckpt):  # a bare tensor has an empty path
        return
    starts = (_PREFIX.match(str(path[0])) for path in ckpt.tensors)
    for prefix, _ in Counter(start[0] for start in starts if start).most_common(1):
        inner = {(str(path[0]).removeprefix(prefix),): leaf for path, leaf in ckpt.items()}
        if prefix.endswith("."):
            yield rf'rename ^{prefix[:-1]}\. ""', Checkpoint(inner, metadata=ckpt.metadata)
        else:
            beneath = {path: leaf for path, leaf in inner.items() if (f"{prefix}{path[0]}",) in ckpt}
            yield f"subtree {prefix[:-1]}", Checkpoint(beneath, metadata=ckpt.metadata)
