"""The layout of the recurrence's boxes in shared memory, and that they change no bit."""

import math
from itertools import pairwise

import numpy as np
import pytest
from array_helpers import assert_same, fetch, overwrite, put, signed_values
from hypothesis import given, strategies as st
from swr_helpers import LAYOUTS, in_layout, random_inputs

import cuspear as cs
from cuspear.dtypes import BF16, F32, I32
from cuspear.kernels.scan import Sequences
from cuspear.kernels.scan_box import Lanes, cover_with_boxes
from cuspear.runtime.plan import Plan
from cuspear.runtime.target import Target
from cuspear.runtime.tensor import Tensor

shapes = st.tuples(st.integers(1, 40), st.integers(2, 700), st.integers(1, 40), st.integers(1, 40))
margins = st.tuples(*[st.sampled_from([0, 0, 1, 8])] * 4)


def view(shape, margin, dtype, time_major):
    """[batch, token, head, channel], cut from an array that is larger by `margin`."""
    order = (0, 2, 3, 1) if time_major else (0, 1, 2, 3)
    whole = Tensor.contiguous(0, tuple(shape[axis] + margin[axis] for axis in order), dtype)
    return whole.transpose(*np.argsort(order))[tuple(slice(n, None) for n in margin)]


@given(shapes, margins, st.sampled_from([BF16, F32]), st.booleans(), st.booleans())
def test_a_box_keeps_its_elements_apart_and_aligned_as_in_memory(shape, margin, dtype, time_major, packed):
    shape = (1, *shape[1:]) if packed else shape
    u, y = view(shape, margin, dtype, time_major), view(shape, (0, 0, 0, 0), dtype, time_major)
    lanes = Lanes(4, 4)
    sequences = Sequences.of(Plan(Target()), u, Tensor.contiguous(1, (9,), I32) if packed else None, None)
    cover = cover_with_boxes({"a": u[..., 0], "u": u, "y": y}, sequences, lanes, time_major)
    assert cover["shared_bytes"] <= Target(backend="portable").shared_bytes

    size, taken = list(cover["boxes"]["size"].values()), []
    assert cover["grid"] == math.prod(-(-n // step) for n, step in zip(shape, size, strict=True))
    for name in ("a", "u", "y"):
        staging, chunk = cover[name], 16 // dtype.itemsize
        array = staging["array"]
        index = np.indices([*size[:3], 1 if name == "a" else size[3]]).reshape(4, -1)
        index[1] += cover["boxes"]["overhang"]
        in_array = array.offset // dtype.itemsize + np.array(array.strides) @ index
        first = staging["byte"] // dtype.itemsize + array.offset // dtype.itemsize % chunk
        in_shared = first + np.array(list(staging["stride"].values())) @ index
        assert (in_shared % chunk == in_array % chunk).all()
        # A chunk is loaded whole, so it must have one source.
        pairs = set(zip(in_shared // chunk, in_array // chunk, strict=True))
        assert len(pairs) == len(set(in_shared // chunk))
        taken.append(in_shared)
    assert len(np.unique(np.concatenate(taken))) == sum(map(len, taken))
    assert taken[-1].max() * dtype.itemsize < cover["listing"]["byte"]


@pytest.mark.cuda
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dim", [16, 37])
def test_a_sequence_has_the_same_bits_alone_and_among_short_ones(layout, dim):
    bounds = np.cumsum([0, *[1, 2, 3] * 20, 160, 7, 75, *[1] * 40]).tolist()
    inputs = random_inputs((1, bounds[-1], 3, dim), BF16)

    def results(part, cu_seqlens=None):
        a, u, dy = (put("cuda", in_layout(x[:, part], layout)) for x in inputs)
        y, pullback = cs.swr_vjp(a, u, layout=layout, cu_seqlens=cu_seqlens)
        return [fetch(x) for x in (y, *pullback(dy))]

    packed = results(slice(None), bounds)
    for start, end in pairwise(bounds[60:64]):
        part = np.s_[:, start:end] if layout == "bthd" else np.s_[..., start:end]
        for alone, among_others in zip(results(slice(start, end)), packed, strict=True):
            assert_same(alone, among_others[part])


@pytest.mark.cuda
@pytest.mark.parametrize("length", [2, 5, 16])
def test_a_zero_in_the_state_has_one_sign_in_any_batch(length):
    """Alone, the sequence takes a decode step or a patch, and among empty ones a box."""
    shape = 1, length, 3, 16
    a, u = put("cuda", np.full(shape[:3], -0.0), BF16), put("cuda", np.full(shape, -0.0), BF16)
    overwrite(a[:, 1:], 1)
    for rows, cu_seqlens in (1, None), (9, [0, *[length] * 9]):
        state = cs.swr_state(rows, 3, device="cuda")
        assert np.signbit(fetch(cs.swr(a, u, state=state, cu_seqlens=cu_seqlens))).all()
        assert not signed_values(state.sums).any()
