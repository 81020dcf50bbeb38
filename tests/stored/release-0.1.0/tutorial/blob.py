import json

import ckport
from ckport import Checkpoint, Holds, Location, Metadata, Tensor


class Blob:
    """A JSON header, and then the tensors. indent=N makes the header readable.

    Example: ckport convert model.pt model.blob --to 'blob indent=2'
    """

    holds = Holds(record=True)

    def read(self, source: Location) -> Checkpoint:
        data = source.data()
        start = 8 + int.from_bytes(data.read(4, 8), "little")
        ckport.check_limit("header", start, "bytes of header")
        header = json.loads(data.read(8, start))
        tensors = {}
        for name, dtype, shape in header["tensors"]:
            tensors[name,] = Tensor.from_range(source, start, dtype, shape)
            start += tensors[name,].nbytes
        return Checkpoint(tensors, metadata=Metadata(record=header["record"]))

    def write(self, ckpt: Checkpoint, target: Location, *, indent: int | None = None) -> None:
        entries = [(name, tensor.dtype, tensor.shape) for (name,), tensor in ckpt.tensors.items()]
        header = json.dumps({"tensors": entries, "record": ckpt.metadata.record}, indent=indent).encode()
        with target.create() as out:
            out.write(b"BLOB" + len(header).to_bytes(4, "little") + header)
            for tensor in ckpt.tensors.values():
                out.write_tensor(tensor)


@ckport.hookimpl
def ckport_register(registry: ckport.Registry) -> None:
    registry.add_format("blob", Blob, suffixes=[".blob"], magic=b"BLOB", summary="a header and bytes")
