"""Writes the seeds here: small files with the kinds of object that the corpus lacks."""

import collections
import pickle
from pathlib import Path

import numpy as np
import torch


def main():
    here = Path(__file__).parent
    table = np.array([(1, [2, 3], (4,))], [("id", ">i2"), ("xy", "f4", 2), ("inner", [("z", "u1")])])
    objects = {
        "table": table,
        "masked": np.ma.masked_array([1, 2], [True, False]),
        "ragged": np.array([[1], None], object),
        "days": np.array(["2020-01-01"], "M8[D]"),
        "permuted": np.arange(8, dtype="u1").reshape(2, 2, 2).transpose(1, 2, 0),
        "values": [1j, {1}, frozenset([2]), bytearray(b"ab"), b"\xff" * 300, np.str_("é"), np.dtype("f2")],
        "keys": {np.int64(1): 0, np.float32(0.5): 1, np.str_("a"): 2, (1, "b"): 3},
        "lists": collections.defaultdict(list, a=[1]),
    }
    for protocol in (0, 2, 5):
        (here / f"objects-{protocol}.pkl").write_bytes(pickle.dumps(objects, protocol))
    np.save(here / "table.npy", table)

    tagged = torch.arange(2)
    tagged.tag = "mine"
    quantized = torch.ao.nn.quantized
    layers = torch.nn.ModuleList([quantized.Linear(1, 1), quantized.Embedding(1, 4)])
    layers.anchors = [torch.ones(1)]
    tensors = [torch.tensor([1j]).conj(), torch.tensor([1j]).conj().imag, tagged, torch.eye(2).to_sparse_csr()]
    torch.save({"layers": layers, "tensors": tensors}, here / "objects.pt")


if __name__ == "__main__":
    main()
