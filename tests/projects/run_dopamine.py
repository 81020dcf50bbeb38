"""Dopamine's own Runner, with tiny agents on random frames. It needs an overlay, so the tests start it as a program.

Usage: python run_dopamine.py AGENT BASE_DIR [AGENT BASE_DIR ...]

AGENT is dqn, rainbow, or partial: a DQN with allow_partial_reload. For each base directory, a Runner resumes what it
finds there and trains for two iterations. From empty ones, that wrote runs/dopamine-*, of which the second is kept.
BASE_DIR/outcome.json then has the iteration that it started from, and a digest of the network that it ended with.
"""

import hashlib
import json
import random
import sys
from importlib.metadata import version
from pathlib import Path
from unittest.mock import MagicMock

# Dopamine imports these for Atari, plots, continuous control and its TensorFlow agents, none of which takes part.
UNUSED = """ale_py baselines baselines.common chex cv2 flax.metrics gin.tf tf_slim
tensorflow_probability tensorflow_probability.substrates"""
sys.modules.update({name: MagicMock() for name in UNUSED.split()})

import flax.linen as nn  # noqa: E402
import gin  # noqa: E402
import jax  # noqa: E402
import numpy as np  # noqa: E402
from dopamine.discrete_domains import atari_lib, run_experiment  # noqa: E402
from dopamine.jax.agents.dqn.dqn_agent import JaxDQNAgent  # noqa: E402
from dopamine.jax.agents.rainbow.rainbow_agent import JaxRainbowAgent  # noqa: E402

FRAME, ACTIONS, EPISODE = (3, 3), 3, 9
BUFFERS = {
    "4.0.9": """
        OutOfGraphReplayBuffer.replay_capacity = 12
        OutOfGraphReplayBuffer.batch_size = 2
        OutOfGraphPrioritizedReplayBuffer.replay_capacity = 12
        OutOfGraphPrioritizedReplayBuffer.batch_size = 2
    """,
    "4.1.2": """
        ReplayBuffer.max_capacity = 12
        ReplayBuffer.batch_size = 2
        PrioritizedSamplingDistribution.max_capacity = 13
    """,
}


class DqnNetwork(nn.Module):
    num_actions: int

    @nn.compact
    def __call__(self, x):
        return atari_lib.DQNNetworkType(nn.Dense(self.num_actions)(x.reshape(-1) / 255))


class RainbowNetwork(nn.Module):
    num_actions: int
    num_atoms: int

    @nn.compact
    def __call__(self, x, support):
        logits = nn.Dense(self.num_actions * self.num_atoms)(x.reshape(-1) / 255).reshape(self.num_actions, -1)
        probabilities = nn.softmax(logits)
        return atari_lib.RainbowNetworkType((support * probabilities).sum(axis=1), logits, probabilities)


class RandomFrames:
    def reset(self):
        self.steps, self.game_over = 0, False
        return np.random.randint(0, 256, FRAME, np.uint8)

    def step(self, action):
        self.steps += 1
        self.game_over = self.steps == EPISODE
        return np.random.randint(0, 256, FRAME, np.uint8), np.random.rand(), self.game_over, {}


def make_agent(name):
    shared = {"observation_shape": FRAME, "stack_size": 2, "min_replay_history": 4, "update_period": 1, "seed": 0}
    if name == "rainbow":
        return JaxRainbowAgent(ACTIONS, network=RainbowNetwork, num_atoms=5, **shared)
    return JaxDQNAgent(ACTIONS, network=DqnNetwork, allow_partial_reload=name == "partial", **shared)


def train(name, base):
    random.seed(0)
    np.random.seed(0)
    agent = make_agent(name)
    runner = run_experiment.Runner(
        str(base), lambda *_, **__: agent, RandomFrames, training_steps=EPISODE, evaluation_steps=0
    )
    start = runner._start_iteration
    runner._num_iterations = start + 2
    runner.run_experiment()
    weights = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(agent.online_params))
    return {"start": start, "network": hashlib.sha256(weights).hexdigest()}


if __name__ == "__main__":
    gin.parse_config(BUFFERS[version("dopamine-rl")])
    gin.parse_config("CollectorDispatcher.collectors = ()")
    for name, base in zip(sys.argv[1::2], map(Path, sys.argv[2::2]), strict=True):
        (base / "outcome.json").write_text(json.dumps(train(name, base.resolve())))
