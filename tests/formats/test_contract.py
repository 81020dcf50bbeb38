"""The built-in formats run the kit that other people's plugins run."""

from hypothesis import strategies as st

import ckport
from ckport import Checkpoint
from ckport.testing import FormatContract, tensors


class TestSafetensors(FormatContract):
    format = "safetensors"


class TestFlax(FormatContract):
    format = "flax"


class TestNpz(FormatContract):
    format = "npz"


class TestNpy(FormatContract):
    format = "npy"

    def checkpoints(self):
        return st.builds(lambda tensor: Checkpoint({("w",): tensor}), tensors(ckport.dtypes.STANDARD))

    def shape(self, tree):
        return list(tree.values())[-1]


class TestPickle(FormatContract):
    format = "pickle"


class TestTorch(FormatContract):
    format = "torch"


class TestTrax(FormatContract):
    format = "trax"

    def shape(self, tree):
        return {"step": 1, "weights": tree, "slots": [], "opt_params": {}}


class TestAlf(FormatContract):
    format, options = "alf", "step=1"

    def shape(self, tree):
        return {"algorithm": tree, "global_step": 1}


class TestDopamine(FormatContract):
    format, options = "dopamine", "step=1"

    def shape(self, tree):
        return {"online_params": tree, "current_iteration": 1, "logs": {}}


class TestTrajectories(FormatContract):
    format = "trax-trajectories"

    def shape(self, tree):
        kind = ckport.Kind("object", "tensor2tensor.envs.trajectory.Trajectory")
        return {"1.pkl": [ckport.Node(kind, {"_time_steps": [{"action": 1, "observation": tree}]})]}


class TestTorchDcp(FormatContract):
    format = "torch-dcp"
