"""Settings that must be in place before any library is imported, and the fixtures that all tests share."""

import os
import shutil
from typing import NamedTuple

os.environ.update(
    NO_GCE_CHECK="true",
    AWS_EC2_METADATA_DISABLED="true",
    JAX_PLATFORMS="cpu",
    TF_CPP_MIN_LOG_LEVEL="3",
    OMP_NUM_THREADS="1",
)

import hypothesis
import pytest

from ckport.cli import main
from servers import no_pauses, s3  # noqa: F401
from support import CORPUS

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process."""

    def run(*words):
        capsys.readouterr()
        status = main([str(word) for word in words])
        return Result(status, *capsys.readouterr())

    return run


@pytest.fixture
def here(tmp_path, monkeypatch):
    """Runs the test in an empty directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def case(tmp_path):
    """Gives a copy of a corpus case that a test may change."""
    return lambda name: shutil.copytree(CORPUS / name, tmp_path / name.replace("/", "-"))


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="try every fault and many more cuts, not a sample")
