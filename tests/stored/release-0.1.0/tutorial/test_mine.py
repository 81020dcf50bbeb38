import numpy as np
from ckport.testing import FormatContract, TransformContract


class TestBlob(FormatContract):
    format = "blob"
    plugins = ["blob.py"]


class TestClip(TransformContract):
    transform = "clip 0.5 w"
    plugins = ["clip.py"]

    def example(self):
        return {"w": np.ones(3, np.float32), "step": np.int32(7)}
