"""Transforms that move, keep or leave out paths, and touch no tensor."""

from collections.abc import Callable

from ckport import Checkpoint, Error, Path, Pattern, Transform, path_text, quote_path

from .common import exists, independent, located


def subtree(path: Path) -> Transform:
    """Keep only the subtree at PATH, as the new root. The rest is never read.

    Example: -t 'subtree model/params'
    """
    scope = f"{_shown(path)}/"

    def apply(ckpt: Checkpoint) -> Checkpoint:
        if path_text(path) not in ckpt and any(_shown(each).startswith(scope) for each in ckpt):
            # No container, but the start of names that have slashes of their own, as TensorFlow's do.
            return ckpt.map_paths(lambda each: _after(scope, each))
        return ckpt.subtree(path)

    return apply


def nest(path: Path) -> Transform:
    """Move everything under PATH. `subtree` undoes it.

    Example: -t 'nest params'
    """
    return lambda ckpt: Checkpoint({path: None}, metadata=ckpt.metadata).graft(path, ckpt)


def select(*patterns: Pattern, optional: bool = False) -> Transform:
    """Keep only what a pattern matches, at its own path.

    Example: -t 'select params batch_stats'
    """
    _require(patterns)
    return lambda ckpt: ckpt.select(*patterns, optional=optional)


def drop(*patterns: Pattern, optional: bool = False) -> Transform:
    """Leave out what a pattern matches.

    Example: -t 'drop opt_state **/head'
    """
    _require(patterns)
    return lambda ckpt: ckpt.drop(*patterns, optional=optional)


def copy(path: Path, new: Path, *, overwrite: bool = False) -> Transform:
    """Copy the tensor or subtree at PATH to NEW. The copy is not tied to the original.

    Anything already at NEW is replaced only with overwrite=true.

    Example: -t 'copy wte.weight lm_head.weight'
    """

    def apply(ckpt: Checkpoint) -> Checkpoint:
        branch, target = ckpt.subtree(path).map_tensors(independent), located(ckpt, new)
        if new and path_text(new) in ckpt:
            target = ckpt.find(new)
        elif len(found := ckpt.find(path)) < len(path) and not exists(ckpt, target[: len(found)]):
            target = (*target[: len(found) - 1], _shown(new[len(found) - 1 :]))  # a name with slashes, as PATH is
        if exists(ckpt, target) and not overwrite:
            raise Error(f"{quote_path(target)} exists already", remedy="Add overwrite=true to replace it.")
        return ckpt.graft(target, branch)

    return apply


def split(sep: str, *, at: Path = ()) -> Transform:
    """Split every key at SEP, so that flat names nest. With at=, only the keys beneath that path.

    Example: -t 'split .'
    """
    if not sep:
        raise Error("the separator is empty", remedy="Give one, as in 'split .'.")

    def nested(path: Path) -> Path:
        return tuple(piece for part in path for piece in (part.split(sep) if isinstance(part, str) else [part]))

    return _beneath(at, nested)


def join(sep: str, *, at: Path = ()) -> Transform:
    """Join the parts of every path with SEP, into one flat name. With at=, only the parts beneath that path.

    Example: -t 'join .'
    """
    return _beneath(at, lambda path: (sep.join(map(str, path)),) if path else ())


def _shown(path: Path) -> str:
    return "/".join(map(str, path))


def _after(scope: str, path: Path) -> Path | None:
    """What is left of a path that starts with `scope`."""
    for depth in range(1, len(path) + 1):
        if (text := _shown(path[:depth])).startswith(scope):
            return (text.removeprefix(scope), *path[depth:])
    return None


def _beneath(at: Path, rename: Callable[[Path], Path]) -> Transform:
    def apply(ckpt: Checkpoint) -> Checkpoint:
        root = ckpt.find(at)
        depth = len(root)
        return ckpt.map_paths(lambda path: root + rename(path[depth:]) if path[:depth] == root else path)

    return apply


def _require(patterns: tuple[Pattern, ...]) -> None:
    if not patterns:
        raise Error("it needs a pattern, such as params or **/bias.")
