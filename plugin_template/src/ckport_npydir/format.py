"""A directory with one NAME.npy for each tensor. Characters that a file name cannot have are percent-encoded."""

import json
from urllib.parse import quote, unquote

from ckport import Checkpoint, Damaged, Format, Holds, Location, Metadata, dtypes
from ckport_plugins.formats.npy import read_npy, write_npy
from typing_extensions import override

INDEX = "index.json"  # optional: the order of the files, and ckport's structure record


class Directory(Format):
    """A directory of .npy files, each of which np.load reads. One that ckport did not write opens with --from npydir.

    Example: ckport convert model.safetensors model.npydir
    """

    # The core flattens the tree to names, refuses other dtypes, and puts all else into the record.
    holds = Holds(dtypes=dtypes.STANDARD, record=True, directory=True)

    @override  # with this, mypy catches a misspelt name too
    def sniff(self, source: Location) -> bool:
        # Claim only what is surely ours. A bare directory of .npy files might be a run, so it needs --from npydir.
        return (source / INDEX).head.startswith(b'{"npydir"')

    @override
    def read(self, source: Location) -> Checkpoint:
        if (source / INDEX).exists():
            files, record = read_index(source / INDEX)
        else:
            files, record = [name for name in source.names() if name.endswith(".npy")], None
            if not files:
                raise Damaged("it holds no .npy file", remedy="Name the directory that has them.")
        # read_npy parses the header and leaves the rest in the file.
        tensors = {(unquote(file.removesuffix(".npy")),): read_npy((source / file).data()) for file in files}
        return Checkpoint(tensors, metadata=Metadata(record=record))

    @override
    def write(self, ckpt: Checkpoint, target: Location) -> Location:
        files = {f"{quote(str(name), safe='')}.npy": tensor for (name,), tensor in ckpt.tensors.items()}
        for file, tensor in files.items():
            with (target / file).create() as out:
                write_npy(tensor, out)  # the core streams it, on every core, and notes what to verify
        with (target / INDEX).create() as out:
            out.write(json.dumps({"npydir": 1, "files": list(files), "record": ckpt.metadata.record}).encode())
        return target / INDEX  # published last


def read_index(file: Location) -> tuple[list[str], str | None]:
    """A malformed file is `Damaged`. ckport reports any other exception as a bug in the plugin."""
    try:
        index = json.loads(file.read())
    except ValueError as error:
        raise Damaged(f"its {INDEX} is not JSON") from error
    match index:
        case {"npydir": 1, "files": [*files], "record": str() | None as record}:
            return [str(name) for name in files], record
    raise Damaged(f"its {INDEX} is not of version 1")
