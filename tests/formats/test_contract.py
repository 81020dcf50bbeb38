"""The plain formats run the kit that other people's plugins run."""

from ckport.testing import FormatContract


class TestSafetensors(FormatContract):
    format = "safetensors"


class TestFlax(FormatContract):
    format = "flax"


class TestNpz(FormatContract):
    format = "npz"


class TestPickle(FormatContract):
    format = "pickle"


class TestTorch(FormatContract):
    format = "torch"
