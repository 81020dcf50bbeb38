"""Real apax and real Dopamine go on from what ckport wrote, exactly as they do from their own files."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ckport
from support import CORPUS

HERE = Path(__file__).parent


def run_in(overlay, program, jobs, directory):
    """Importing a project takes longer than its work here, so one process does all of a module's jobs."""
    if "CKPORT_TEST_OVERLAYS" not in os.environ:
        pytest.skip("needs the overlays that scripts/test.py installs")
    environment = os.environ | {
        "PYTHONPATH": str(Path(os.environ["CKPORT_TEST_OVERLAYS"], overlay)),
        # Nearly all of the work is compiling, and the jobs compile the same functions.
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "true",
        "JAX_COMPILATION_CACHE_DIR": str(directory / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    command = [sys.executable, HERE / program, *(word for job in jobs for word in job)]
    done = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module", params=["4.0.9", "4.1.2"])
def dopamine(request, tmp_path_factory):
    """The outcome of training on from each base directory, by its name."""
    home, jobs = tmp_path_factory.mktemp("dopamine"), []
    for agent in ("dqn", "rainbow"):
        own = shutil.copytree(HERE / f"runs/dopamine-{request.param}-{agent}", home / f"{agent}-own")
        whole = {"src_format": "dopamine replay=true", "transforms": ["dopamine-linen"], "strict": True}
        ckport.convert(own, home / f"{agent}-converted", dst_format="dopamine root=true", **whole)
        ckport.convert(own, home / f"{agent}.safetensors", **whole)
        ckport.convert(home / f"{agent}.safetensors", home / f"{agent}-returned", dst_format="dopamine root=true")
        jobs += [(agent, f"{agent}-{name}") for name in ("own", "converted", "returned")]
    for name, spec in [("misplaced", "dopamine"), ("relabelled", "dopamine root=true step=7")]:
        ckport.convert(home / "dqn-own", home / name, src_format="dopamine replay=true", dst_format=spec)
    for name in ("no-buffer", "no-buffer-allowed"):
        ckport.convert(home / "dqn-own", home / name, dst_format="dopamine root=true")
    jobs += [("dqn", "misplaced"), ("dqn", "relabelled"), ("dqn", "no-buffer"), ("partial", "no-buffer-allowed")]
    run_in(f"dopamine-{request.param}", "run_dopamine.py", jobs, home)
    return {name: json.loads((home / name / "outcome.json").read_text()) for _, name in jobs}


@pytest.mark.parametrize("agent", ["dqn", "rainbow"])
def test_dopamine_trains_on_to_the_same_weights(dopamine, agent):
    assert dopamine[f"{agent}-own"]["start"] == 2
    assert dopamine[f"{agent}-converted"] == dopamine[f"{agent}-returned"] == dopamine[f"{agent}-own"]


def test_dopamine_does_what_the_notes_say(dopamine):
    starts = {name: dopamine[name]["start"] for name in ("misplaced", "relabelled", "no-buffer", "no-buffer-allowed")}
    assert starts == {"misplaced": 0, "relabelled": 8, "no-buffer": 0, "no-buffer-allowed": 2}
    assert dopamine["no-buffer-allowed"]["network"] != dopamine["dqn-own"]["network"]  # so the buffer does count


@pytest.fixture(scope="module")
def apax(tmp_path_factory):
    """The result of each job, by its action and model."""
    home = tmp_path_factory.mktemp("apax")
    own = shutil.copytree(CORPUS / "apax/v0.14-trained/model", home / "models/model")  # where its config.yaml says
    ckport.convert(own, home / "resumed", dst_format="apax", step="latest", strict=True)
    ckport.convert(own, home / "params.safetensors", transforms=["subtree model/params"])
    ckport.convert(home / "params.safetensors", home / "restored", dst_format=f"apax config={own}/config.yaml step=0")
    ckport.convert(own, home / "stack", dst_format="apax", transforms=[f"stack {own}"])
    ckport.convert(home / "stack", home / "member", dst_format="apax", transforms=["index 1"])
    jobs = [("predict", name) for name in ("models/model", "restored", "stack", "member")]
    jobs += [("train", "models/model"), ("train", "resumed")]
    run_in("apax-0.14", "run_apax.py", jobs, home)
    return {(action, name): json.loads((home / name / f"{action}.json").read_text()) for action, name in jobs}


@pytest.mark.parametrize("name", ["restored", "stack", "member"])
def test_apax_predicts_the_same(apax, name):
    for quantity, expected in apax["predict", "models/model"].items():
        np.testing.assert_allclose(apax["predict", name][quantity], expected, atol=1e-5)


def test_apax_trains_on_to_the_same_weights(apax):
    assert apax["train", "resumed"]["epochs"] == [1, 2]
    assert apax["train", "resumed"] == apax["train", "models/model"]
