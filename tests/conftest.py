"""What all tests share: the `cuda` marker, fixtures for devices, Hypothesis settings and a private cache."""

import os
import tempfile

import pytest
from gemm_helpers import place  # noqa: F401
from hypothesis import HealthCheck, settings

import cuspear as cs
from cuspear.runtime import libraries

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
    if needing_gpu and (problem := libraries.gpu_problem()):
        for item in needing_gpu:
            item.add_marker(pytest.mark.skip(reason=problem))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """Runs a test once on the references and once on the kernels."""
    return request.param


@pytest.fixture
def large_gpu():
    """For arrays of over 2^31 elements. Their memory goes back to the driver afterwards."""
    if cs.device_info().memory_bytes < 20 * 2**30:
        pytest.skip("needs 20 GiB of GPU memory")
    yield
    libraries.cupy().get_default_memory_pool().free_all_blocks()
