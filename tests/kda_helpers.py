"""What the tests of the convolution, the norm, the delta rule and its layers share."""

from itertools import pairwise

import numpy as np
import pytest
from array_helpers import fetch, put
from hypothesis import strategies as st

from cuspear.dtypes import F32
from cuspear.kernels.kda import CHUNKED, RECURRENT
from cuspear.runtime.target import pinned
from cuspear.testing.families.kda import RMS_TOLERANCE
from cuspear.testing.oracle import rms_error

NAN = np.nan
DIM = 128
BY_TOKEN = ("q", "k", "v", "g", "beta")
KERNELS = [pytest.param(name, marks=pytest.mark.cuda) for name in (CHUNKED, RECURRENT)]


@pytest.fixture(params=["cpu", *KERNELS])
def kda_device(request):
    """Runs a test on the reference, and on each kernel wherever it takes the inputs."""
    if request.param == "cpu":
        yield "cpu"
    else:
        with pinned(kda=request.param):
            yield "cuda"


def assert_rms_close(result, expected, tolerance=RMS_TOLERANCE):
    got, wanted = fetch(result), fetch(expected)
    assert got.shape == wanted.shape
    assert np.isfinite(wanted).all()
    assert rms_error(got, wanted) <= tolerance


def random(shape, dtype=F32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def on(device, arrays):
    return {name: put(device, array) for name, array in arrays.items()}


def offsets(data, tokens, most=5):
    """Drawn cu_seqlens that end at `tokens`. Sequences may be empty."""
    return [0, *sorted(data.draw(st.lists(st.integers(0, tokens), max_size=most))), tokens]


def in_chunks(call, edges):
    """The outputs of `call(tokens)` for each slice between `edges`, joined on the host."""
    return np.concatenate([fetch(call(slice(*ends))) for ends in pairwise(edges)], axis=1)
