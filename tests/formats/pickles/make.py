"""Writes the files here, which need libraries or versions that the tests do not have: `python make.py FUNCTION`.

| Function | Run with |
|---|---|
| joblib_files | joblib 0.9.4 and 1.1.1 |
| exported | torch 2.5 and 2.8 |
| early_script | torch 1.1 |
| nnx_state | flax 0.8.5, 0.10.2, 0.11.2 and 0.12.0 |
| chainer_model | chainer 7.8.1 |
| sonnet_model | dm-sonnet 2.0.2 |
"""

import pickle
import sys
from pathlib import Path

HERE = Path(__file__).parent


def minor(version):
    return ".".join(version.split(".")[:2])


def joblib_files():
    import joblib
    import numpy as np

    tree = {"kernel": np.arange(6, dtype="f4").reshape(2, 3).T, "objects": np.array(["a", None], object)}
    name = f"joblib-{minor(joblib.__version__)}"
    joblib.dump(tree, str(HERE / f"{name}.pkl"))
    if name == "joblib-0.9":
        joblib.dump(tree, str(HERE / f"{name}-zlib.pkl"), compress=3, cache_size=0)


def exported():
    import torch

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = (torch.nn.Linear(2, 2, bias=False) for _ in range(2))
            self.first.weight = self.second.weight = torch.nn.Parameter(torch.arange(4.0).reshape(2, 2))
            self.offset = torch.tensor([7.0, 8.0])

        def forward(self, x):
            return self.second(self.first(x)) + self.offset

    path = HERE / f"torch-{minor(torch.__version__)}.pt2"
    program = torch.export.export(Network(), (torch.ones(2),))
    for node in program.graph.nodes:
        node.meta["stack_trace"] = "forward"  # in place of this machine's paths
    torch.export.save(program, path)
    loaded = torch.export.load(path)
    torch.save({**loaded.state_dict, **loaded.constants}, HERE / "exported.pt")


def early_script():
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)).eval()
    torch.jit.trace(model, torch.ones(1, 2)).save(str(HERE / "script-1.1.pt"))
    torch.save(dict(torch.jit.load(str(HERE / "script-1.1.pt")).state_dict()), str(HERE / "script-1.1-state.pt"))


def nnx_state():
    import flax
    from flax import nnx

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(2, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs))
    state = nnx.state(model)
    flat = state.flat_state()
    seen = {"/".join(map(str, path)): variable.value.tolist() for path, variable in dict(flat).items()}
    (HERE / f"nnx-{minor(flax.__version__)}.pkl").write_bytes(pickle.dumps({"state": state, "seen": repr(seen)}))


def chainer_model():
    import chainer

    model = chainer.Chain()
    with model.init_scope():
        model.blocks = chainer.ChainList(chainer.links.Linear(2, 3), chainer.links.BatchNormalization(3))
    serializer = chainer.serializers.DictionarySerializer()
    serializer.save(model)
    seen = {name: array.tolist() for name, array in serializer.target.items() if array.ndim}
    (HERE / "chainer.pkl").write_bytes(pickle.dumps({"state": model, "seen": repr(seen)}))


def sonnet_model():
    import sonnet
    import tensorflow as tf

    model = sonnet.Sequential([sonnet.Linear(3), sonnet.Linear(1, with_bias=False)])
    model(tf.ones((1, 2)))
    found = model._flatten(predicate=lambda value: isinstance(value, tf.Variable), with_path=True)
    seen = {"/".join(map(str, path)): variable.numpy().tolist() for path, variable in found}
    (HERE / "sonnet.pkl").write_bytes(pickle.dumps({"state": model, "seen": repr(seen)}))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
