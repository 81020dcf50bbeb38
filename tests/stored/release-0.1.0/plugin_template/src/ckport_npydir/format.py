"""A directory with one NAME.npy for each tensor. Characters that a file name cannot have are percent-encoded."""

import json
from urllib.parse import quote, unquote

from ckport import Checkpoint, Damaged, Holds, Location, Metadata, dtypes
from ckport_plugins.formats.npy import read_npy, write_npy

INDEX = "index.json"  # optional: the order of the files, and ckport's structure record


class Format:
    """A directory of .npy files, each of which np.load reads. One that ckport did not write opens with --from npydir.

    Example: ckport convert model.safetensors model.npydir
    """

    # The core flattens the tree to names, refuses other dtypes, and puts all else into the record.
    holds = Holds(dtypes=dtypes.STANDARD, record=True, directory=True)

    def sniff(self, source: Location) -> bool:
        # Claim only what is surely ours. A bare directory of .npy files might be a run, so it needs --from npydir.
        return (source / INDEX).head.startswith(b'{"npydir"')

    def read(self, source: Location) -> Checkpoint:
        index = json.loads((source / INDEX).read()) if (source / INDEX).exists() else {}
        files = index.get("files", [name for name in source.names() if name.endswith(".npy")])
        if not files and not index:
            raise Damaged("it holds no .npy file")
        # read_npy parses the header and leaves the rest in the file.
        tensors = {(unquote(file.removesuffix(".npy")),): read_npy((source / file).data()) for file in files}
        return Checkpoint(tensors, metadata=Metadata(record=index.get("record")))

    def write(self, ckpt: Checkpoint, target: Location) -> Location:
        files = {f"{quote(str(name), safe='')}.npy": tensor for (name,), tensor in ckpt.tensors.items()}
        for file, tensor in files.items():
            with (target / file).create() as out:
                write_npy(tensor, out)  # the core streams it, on every core, and notes what to verify
        with (target / INDEX).create() as out:
            out.write(json.dumps({"npydir": 1, "files": list(files), "record": ckpt.metadata.record}).encode())
        return target / INDEX  # published last
