"""Cost grows in line with the work. It is counted in Python calls and directory entries, never timed."""

import cProfile
import os
import pstats
import subprocess
import sys

import numpy as np
import pytest

import ckport
from support import floats


def growth(prepare, tmp_path, size):
    """How many times the calls grow for four times the work."""
    counts = []
    for number, count in enumerate((2, size, 4 * size)):  # the first one imports
        (directory := tmp_path / str(number)).mkdir()
        job, profile = prepare(directory, count), cProfile.Profile()
        profile.runcall(job)
        counts.append(pstats.Stats(profile).total_calls)
    return counts[2] / counts[1]


@pytest.mark.parametrize(("source", "target"), [("npz", "safetensors"), ("orbax", "orbax keep=1000")])
def test_every_step(tmp_path, source, target):
    def prepare(directory, count):
        for step in range(count):
            ckport.save({"w": floats(2)}, directory / "run", format=f"{source} step={step}")
        return lambda: ckport.convert(directory / "run", directory / "out", step="all", dst_format=target)

    assert growth(prepare, tmp_path, 15) < 4.6


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_stacking_and_unstacking(tmp_path, axis):
    def prepare(directory, count):
        np.savez(directory / "in.npz", **{f"l{index}": floats(4, 4) for index in range(count)})

        def job():
            ckport.convert(directory / "in.npz", directory / "a.npz", transforms=f"stack-layers l{{}} w axis={axis}")
            ckport.convert(directory / "a.npz", directory / "b.npz", transforms=f"unstack-layers w l{{}} axis={axis}")

        return job

    assert growth(prepare, tmp_path, 300) < 4.6


@pytest.fixture
def crowded(tmp_path):
    for number in range(3000):
        (tmp_path / f"{number}.log").touch()
    return tmp_path


def test_a_write_does_not_list_a_large_directory(crowded):
    np.savez(crowded / "in.npz", w=floats(2))
    ckport.convert(crowded / "in.npz", crowded / "first.safetensors")
    profile = cProfile.Profile()
    profile.runcall(ckport.convert, crowded / "in.npz", crowded / "out.safetensors")
    calls = {name: count for (_, _, name), (count, *_) in pstats.Stats(profile).stats.items()}
    assert max(calls.values()) < 1500
    assert not [name for name in os.listdir(crowded) if name.startswith(".")]


def test_what_a_killed_write_left_in_a_large_directory_is_swept(crowded):
    program = """
import os, sys, ckport
ckport.save({"w": ckport.Tensor("int8", [1], ckport.Data.stream(1, lambda: os._exit(9)))}, sys.argv[1])
"""
    for name in "abc":
        assert subprocess.run([sys.executable, "-c", program, crowded / f"{name}.npz"]).returncode == 9
    assert len([name for name in os.listdir(crowded) if name.startswith(".")]) == 2  # the last one's, and the index
    ckport.save({"w": floats(2)}, crowded / "other.npz")
    assert not [name for name in os.listdir(crowded) if name.startswith(".")]
