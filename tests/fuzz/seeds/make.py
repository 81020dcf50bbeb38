"""Writes the seeds here: small files with the kinds of object that the corpus lacks."""

import collections
import io
import os
import pickle
import stat
import sys
import tarfile
import zipfile
from pathlib import Path

import joblib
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

    joblib.dump({name: objects[name] for name in ("table", "ragged", "permuted")}, here / "objects.joblib", protocol=2)
    archives(here)
    torch_forms(here)


def archives(here):
    """Plain, since no mutation survives a compressed tar."""
    np.save(array := io.BytesIO(), np.arange(3))
    with tarfile.open(here / "links.tar", "w") as archive:
        for name, kind, link in (
            ("./a/", tarfile.DIRTYPE, ""),
            ("./a/w.npy", tarfile.REGTYPE, ""),
            ("./a/" + "long" * 30, tarfile.LNKTYPE, "./a/w.npy"),
            ("./b/é.npy", tarfile.SYMTYPE, "../a/w.npy"),
        ):
            member = tarfile.TarInfo(name)
            member.type, member.linkname, member.size = kind, link, array.tell() if kind == tarfile.REGTYPE else 0
            archive.addfile(member, io.BytesIO(array.getvalue()))
        end = archive.offset + 2 * tarfile.BLOCKSIZE
    os.truncate(here / "links.tar", end)
    with zipfile.ZipFile(here / "methods.zip", "w") as archive:
        for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
            archive.writestr(zipfile.ZipInfo(f"a/m{method}x"), array.getvalue(), method)
        link = zipfile.ZipInfo("link")
        link.external_attr = stat.S_IFLNK << 16
        archive.writestr(link, "a/m0x")
    values = {"zip": (here / "methods.zip").read_bytes(), "twice": pickle.dumps([array.getvalue()])}
    (here / "values.nested").write_bytes(pickle.dumps(values))


def torch_forms(here):
    sys.path[:0] = str(here.parents[1]), str(here.parents[1] / "formats")
    from test_torch_forms import early_weights

    early_weights(here / "tar.pth")
    layer = torch.nn.Linear(1, 2)
    program = torch.export.export(layer, (torch.ones(1),))
    for node in program.graph.nodes:
        node.meta["stack_trace"] = "forward"  # in place of this machine's paths
    torch.export.save(program, here / "program.pt2")
    with torch.package.PackageExporter(here / "models.package") as package:
        package.extern("**")
        package.save_pickle("models", "fx.pkl", torch.fx.symbolic_trace(layer))
        others = [torch.ao.nn.quantized.Conv1d(1, 1, 1), torch.zeros(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)]
        package.save_pickle("models", "others.pkl", others)


if __name__ == "__main__":
    main()
