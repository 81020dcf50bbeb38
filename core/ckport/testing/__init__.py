"""The plugin contract as tests to inherit, with its Hypothesis strategies. Needs the `testing` extra.

class TestBlob(ckport.testing.FormatContract):
    format = "blob"
"""

from ._compare import assert_same
from ._formats import FormatContract
from ._strategies import checkpoints, keys, tensors
from ._transforms import TransformContract

__all__ = ["FormatContract", "TransformContract", "assert_same", "checkpoints", "keys", "tensors"]
