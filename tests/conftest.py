"""What all tests share: the `cuda` marker, the `device` fixture, Hypothesis settings and a private cache."""

import os
import tempfile

import pytest
from hypothesis import HealthCheck, settings

from cuspear.runtime.libraries import gpu_problem

# Every run draws the same examples. There is no deadline, since an example may have to compile a kernel.
settings.register_profile(
    "cuspear",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("cuspear")


def pytest_configure(config):
    if not os.environ.get("CUSPEAR_CACHE_DIR"):
        # In the environment, so that workers and subprocesses share it and compile each kernel once.
        folder = tempfile.TemporaryDirectory(prefix="cuspear-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["CUSPEAR_CACHE_DIR"] = folder.name


def pytest_collection_modifyitems(items):
    needing_gpu = [item for item in items if item.get_closest_marker("cuda")]
    if needing_gpu and (problem := gpu_problem()):
        for item in needing_gpu:
            item.add_marker(pytest.mark.skip(reason=problem))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """Runs a test once on the references and once on the kernels."""
    return request.param
