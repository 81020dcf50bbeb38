"""The names in a directory of TensorFlow's checkpoints, and its file `checkpoint`, which says which is the latest."""

import codecs
import re

from ckport import Location, Step, note

from .table import is_table

INDEX, STATE = ".index", "checkpoint"
SIDE_FILE = re.compile(r"(.*)\.(data-\d+-of-\d+|meta)")
_V1_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})")
_NUMBERED = re.compile(r"(?P<series>.*[-_.=]|)(?P<number>[0-9]+)(\.[A-Za-z]\w*)*")
_LAST_SAVED = re.compile(rb'^\s*model_checkpoint_path\s*:\s*"(.*)"', re.MULTILINE)
_ALL_SAVED = re.compile(rb'^\s*all_model_checkpoint_paths\s*:\s*"(.*)"', re.MULTILINE)


def is_checkpoint(file: Location) -> bool:
    """Whether it is a table, or an index that may be cut and has a data file beside it."""
    if is_table(file.data()):
        return True
    start = f"{file.name.removesuffix(INDEX)}.data-"
    return file.name.endswith(INDEX) and any(name.startswith(start) for name in file.parent.names())


def main_file(directory: Location, prefix: str) -> Location | None:
    """The file that stands for a prefix: its index, its V1 table, or the first of several."""
    if not prefix.strip("."):
        return None
    if (index := directory / f"{prefix}{INDEX}").is_file():
        return index
    shards = (name for name in directory.names() if (shard := _V1_SHARD.fullmatch(name)) and shard[1] == prefix)
    table = directory / (prefix if (directory / prefix).is_file() else next(shards, prefix))
    return table if table.is_file() and is_table(table.data()) else None


def v1_files(table: Location) -> list[Location]:
    if (shard := _V1_SHARD.fullmatch(table.name)) is None:
        return [table]
    return [table.parent / f"{shard[1]}-{number:05}-of-{shard[2]}" for number in range(int(shard[2]))]


def value_files(main: Location, names: list[str]) -> list[Location]:
    """The files of a checkpoint's variables, among the `names` in its directory."""
    if not main.name.endswith(INDEX):
        return [file for file in v1_files(main) if file.name in names]
    start = f"{main.name.removesuffix(INDEX)}.data-"
    return [main, *(main.parent / name for name in names if name.startswith(start) and SIDE_FILE.fullmatch(name))]


def list_steps(directory: Location) -> list[Step]:
    names, last = directory.names(), last_saved(directory)
    prefixes = {name.removesuffix(INDEX) for name in names if name.endswith(INDEX)}
    prefixes |= {shard[1] for name in names if (shard := _V1_SHARD.fullmatch(name))}
    if last is not None:  # V1 files have no suffix that tells them
        series = _series(last)[0]
        prefixes |= {name for name in names if _series(name)[0] == series and not SIDE_FILE.fullmatch(name)}
    steps = []
    for prefix in sorted(prefixes, key=lambda prefix: (prefix != last, -(_series(prefix)[1] or 0), prefix)):
        main = None if prefix.endswith(INDEX) else main_file(directory, prefix)
        if main is not None and is_checkpoint(main):
            series, number = _series(prefix)
            graph = [directory / f"{prefix}.meta"] if f"{prefix}.meta" in names else []
            steps.append(Step(number, main, (*value_files(main, names), *graph), series=series))
    return steps


def _series(prefix: str) -> tuple[str, int | None]:
    """The series that a prefix is in, and its step. A last `model.ckpt` belongs with `model.ckpt-10`."""
    numbered = _NUMBERED.fullmatch(prefix)
    return (prefix, None) if numbered is None else (numbered["series"].rstrip("-_."), int(numbered["number"]))


def last_saved(directory: Location) -> str | None:
    """The name that the `checkpoint` file gives. Its directory is that of the machine which saved, and is not used."""
    state = directory / STATE
    found = _LAST_SAVED.search(state.read()) if b"model_checkpoint_path" in state.head else None
    return None if found is None else _base_name(found[1])


def _base_name(quoted: bytes) -> str:
    path = codecs.decode(quoted, "unicode_escape", "replace").encode("latin-1", "replace").decode(errors="replace")
    return re.split(r"[/\\]", path)[-1]


def becomes_latest(directory: Location, prefix: str) -> bool:
    """Whether the `checkpoint` file is to name a new prefix. Only a later step changes where a training run resumes."""
    state, last = directory / STATE, last_saved(directory)
    if last is None and (state.exists() or prefix == STATE):
        note(f"{state} is not TensorFlow's, and stays as it is. So tf.train.latest_checkpoint will not find {prefix}.")
        return False
    if last is None or main_file(directory, last) is None:
        return True
    (old_series, old_step), (series, step) = _series(last), _series(prefix)
    if old_step is not None and (series != old_series or (step is not None and step < old_step)):
        note(f"{state} still names {last} as the latest checkpoint.")
        return False
    return last != prefix


def write_state(directory: Location, prefix: str) -> None:
    """Names are relative, so the directory can be moved."""
    state = directory / STATE
    earlier = _ALL_SAVED.findall(state.destination.read()) if state.destination.is_file() else []
    escaped = re.sub(rb"[^\w.=-]", lambda byte: b"\\%03o" % byte[0][0], prefix.encode())
    with state.create(replace=True) as out:
        out.write(b'model_checkpoint_path: "%s"\n' % escaped)
        for path in [*(each for each in earlier if _base_name(each) != prefix), escaped]:
            out.write(b'all_model_checkpoint_paths: "%s"\n' % path)
