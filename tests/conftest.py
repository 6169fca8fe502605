import os
from contextlib import nullcontext
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets."""
    if not os.environ.get("PYROMETER_DATA"):
        pytest.skip("PYROMETER_DATA is not set")
    return Path(os.environ["PYROMETER_DATA"])


@pytest.fixture
def gpu():
    """A real GPU where there is one, and otherwise the stand-in."""
    import torch  # not before the number of threads is set

    from tests.standin_gpu import standin_gpu

    with nullcontext() if torch.cuda.is_available() else standin_gpu():
        yield torch.device("cuda")


def pytest_configure(config):
    if getattr(config.option, "numprocesses", None):  # each worker has a core, and more threads would only contend
        os.environ.setdefault("OMP_NUM_THREADS", "1")
