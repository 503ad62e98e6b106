"""What the tests of gemm and linear share: where they run, exact inputs, and views inside poison."""

from dataclasses import dataclass

import numpy as np
import pytest
from array_helpers import fetch
from hypothesis import strategies as st

import cuspear as cs
from cuspear.dtypes import BF16, F64
from cuspear.ops.dispatch import dry_run
from cuspear.runtime.plan import round_up
from cuspear.runtime.target import HOPPER, PORTABLE, Target, backends

BACKENDS = [pytest.param(name, marks=pytest.mark.cuda) for name in (HOPPER, PORTABLE)]
TILE_EDGES = (8, 16, 64, 128, 160, 192, 256)
RAGGED_SIZES = [1, *(edge + offset for edge in TILE_EDGES for offset in (-1, 0, 1))]
M, N, K = 72, 88, 112  # Tests share these sizes where they can, and so share compiled kernels.

gpu_only = pytest.mark.parametrize("place", BACKENDS, indirect=True)


@dataclass(frozen=True)
class Layout:
    """How a view lies in its buffer. The default has rows that start on 16-byte boundaries."""

    margin: int = 16  # Unused elements before each row.
    row_step: int = 1
    column_step: int = 1
    column_major: bool = False


ALIGNED = Layout()
LAYOUTS = {
    "aligned": ALIGNED,
    "misaligned": Layout(margin=1),
    "strided": Layout(row_step=2, column_step=3),
    "reversed": Layout(row_step=-1, column_step=-1),
    "column_major": Layout(column_major=True),
}
_steps = st.sampled_from([1, 1, 2, -1])
layouts = st.builds(Layout, st.sampled_from([16, 16, 1, 4]), _steps, _steps, st.booleans())


@dataclass(frozen=True)
class Place:
    """The device that a test runs on."""

    device: str

    def put(self, values):
        return None if values is None else cs.asarray(np.array(values, order="C"), device=self.device)

    def view(self, values, layout=ALIGNED):
        """`values` inside a larger buffer of poison, which spoils the result of any read past an edge."""
        return self._embed(values, layout)[0]

    def check_writes(self, call, expected, layout=ALIGNED):
        """`call(out)` must fill a poisoned view with `expected`, return it, and touch nothing around it."""
        out, buffer = self._embed(np.full(expected.shape, _poison(expected.dtype), expected.dtype), layout)
        assert call(out) is out
        wanted = Place("cpu")._embed(expected, layout)[1]
        np.testing.assert_array_equal(fetch(buffer), fetch(wanted), f"a result of shape {expected.shape}")

    def _embed(self, values, layout):
        swap = layout.column_major and values.ndim > 1
        stored = values.swapaxes(-1, -2) if swap else values
        steps = [1] * stored.ndim + [layout.row_step, layout.column_step]
        margins = [1] * stored.ndim + [layout.margin]
        shape, index = [], []
        for axis in range(-stored.ndim, 0):
            start, step = margins[axis], steps[axis]
            stop = start + stored.shape[axis] * abs(step)
            shape.append(round_up(stop - start, 16) + start + 16 if axis == -1 else stop + 1)
            index.append(slice(start, stop, step) if step > 0 else slice(stop - 1, start - 1, step))
        host = np.full(shape, _poison(values.dtype), values.dtype)
        host[(*index, ...)] = stored
        buffer = self.put(host)
        view = buffer[(*index, ...)]
        return view.swapaxes(-1, -2) if swap else view, buffer


@pytest.fixture(params=["cpu", *BACKENDS])
def place(request):
    """The CPU, then the GPU with each back end in force."""
    if request.param == "cpu":
        yield Place("cpu")
        return
    if request.param not in backends(cs.device_info().arch):
        pytest.skip(f"this GPU cannot run the {request.param} back end")
    with cs.backend(request.param):
        yield Place("cuda")


def planned_views(call, names, backend=HOPPER):
    """The views that `call`, on NumPy arrays, would hand to kernels as the arguments `names`."""
    with dry_run(Target(backend=backend)) as plans:
        call()
    views = []
    for arguments in (launch.arguments for plan in plans for launch in plan.launches):
        offsets = {field.offset for field in arguments.fields if field.name in names}
        views += [view for offset, view in arguments.pointers if offset in offsets]
    return views


def _poison(dtype):
    return np.iinfo(dtype).max if dtype.kind in "iu" else np.nan


def integers(shape, dtype=BF16, seed=0):
    """Whole numbers so small that float32 sums their products exactly, in any order."""
    return np.asarray(np.random.default_rng([seed, *shape]).integers(-3, 4, shape)).astype(dtype)


def normal(shape, dtype=BF16, seed=0, scale=1.0):
    return (scale * np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def assert_exact(result, expected, dtype):
    """`result` has type `dtype`, and is `expected` rounded once."""
    assert result.dtype == dtype
    np.testing.assert_array_equal(fetch(result), np.asarray(expected).astype(dtype).astype(F64), strict=True)
