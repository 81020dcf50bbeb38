"""The bridge to TensorFlow, and to the variables of Keras."""

import sys
from functools import partial
from typing import Any

import tensorflow as tf

from ckport import Error, Framework, Tensor, dtypes


class TensorFlow(Framework):
    def expand(self, value: Any) -> Any:
        keras = sys.modules.get("keras")  # before Keras 3, its variables and layers were TensorFlow's
        variable, layer = (getattr(keras, name, ()) for name in ("Variable", "Layer"))
        if isinstance(value, variable):
            return value.value
        if isinstance(value, (layer, tf.Module)):
            raise Error(f"a {type(value).__name__} is code as well as data", remedy="Pass a dict of its variables.")
        if not isinstance(value, tf.Tensor | tf.Variable | tf.TensorSpec):
            return NotImplemented
        if value.dtype == tf.string and value.shape.rank == 0:
            return _numpy(value)
        if value.dtype.name not in dtypes.STANDARD | dtypes.EXTENDED or not value.shape.is_fully_defined():
            raise Error(
                f"a tensor of {value.dtype.name} and shape {value.shape} is not an array of numbers of a known size",
                remedy="Convert it to a list, or leave it out.",
            )
        return Tensor.from_function(partial(_numpy, value), dtype=value.dtype.name, shape=value.shape.as_list())

    def rebuild(self, like: Any, content: Any) -> Any:
        if not isinstance(like, tf.Tensor | tf.Variable | tf.TensorSpec):
            return content  # a variable of Keras belongs to its layer, so give what its `assign` takes
        tensor = tf.constant(content) if like.dtype == tf.string else self.from_numpy(content)
        if isinstance(like, tf.Variable):
            return tf.Variable(tensor, trainable=like.trainable, name=like.name.partition(":")[0])
        return tensor

    def from_numpy(self, array: Any) -> Any:
        name = array.dtype.name
        is_tensorflows = hasattr(tf, name) or hasattr(tf.dtypes.experimental, name)
        if name not in dtypes.STANDARD | dtypes.EXTENDED or not is_tensorflows:
            raise Error(
                f"TensorFlow has no tensors of {name}", remedy="Cast or drop them with a transform, or load into NumPy."
            )
        # Alone, a 0-d array would be converted by way of a Python number, which does not keep a NaN's bits.
        return tf.reshape(tf.convert_to_tensor(array.reshape(-1)), array.shape)


def _numpy(value: Any) -> Any:
    if not hasattr(value, "numpy"):
        raise Error("there is a shape and a dtype, but no values", remedy="Use eager tensors.")
    return value.numpy()
