"""Small Keras models whose weights are all random."""

import keras
import numpy as np
from keras import layers

from support import bits


def randomized(model, seed):
    chance = np.random.default_rng(seed)
    for variable in model.weights:
        variable.assign(chance.uniform(1, 2, variable.shape).astype(variable.dtype))
    return model


def weights(model):
    return [bits(variable.numpy()) for variable in model.weights]


def nested(seed=0):
    """Its layers are not in alphabetical order, and the inner model saves a norm's statistics after another layer."""
    inner = [keras.Input((3,)), layers.BatchNormalization(name="norm"), layers.Dense(3, name="fc")]
    outer = [keras.Input((3,)), layers.Dense(3, name="stem"), layers.Dropout(0.5), keras.Sequential(inner, name="body")]
    return randomized(keras.Sequential([*outer, layers.Dense(3, name="head")], name="net"), seed)


def by_name(model):
    """As the author sees them: the path of each variable, without the model's own name."""
    return {variable.path.removeprefix(f"{model.name}/"): bits(variable.numpy()) for variable in model.weights}


def nested_by_name(model):
    found = by_name(model)
    return {name if name.startswith(("stem", "head", "body")) else f"body/{name}": each for name, each in found.items()}
