import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets."""
    if not os.environ.get("PYROMETER_DATA"):
        pytest.skip("PYROMETER_DATA is not set")
    return Path(os.environ["PYROMETER_DATA"])


def pytest_configure(config):
    if getattr(config.option, "numprocesses", None):  # each worker has a core, and more threads would only contend
        os.environ.setdefault("OMP_NUM_THREADS", "1")
