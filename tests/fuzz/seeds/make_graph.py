"""Writes frozen.pb: constants in each of the forms that a graph stores them in, one of them inside a function."""

from pathlib import Path

import numpy as np


def main():
    import tensorflow as tf

    with tf.Graph().as_default() as graph:
        for dtype in ("float32", "float16", "int64", "bool", "complex64"):
            tf.constant(np.arange(3).astype(dtype))
            tf.constant(np.ones((), dtype), shape=(2, 3))
        tf.function(lambda: tf.constant([b"a", b"b"]))()
    Path(__file__).with_name("frozen.pb").write_bytes(graph.as_graph_def().SerializeToString())


if __name__ == "__main__":
    main()
