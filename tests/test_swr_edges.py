"""swr where kernels tend to break: huge and empty arrays, odd views, ragged tails and hostile neighbours."""

import numpy as np
import pytest
from array_helpers import Guarded, assert_close, assert_same, assert_same_state, fetch, overwrite, put
from gemm_helpers import planned_views
from swr_helpers import DIM, LAYOUTS, assert_tokens, gates, in_layout, random_inputs, tokens, window_sum

import cuspear as cs
from cuspear.dtypes import BF16, F32, F64, I32
from cuspear.testing.case import ROUNDED_ONCE

NAN = np.nan


def forward_and_backward(a, u, dy, **options):
    """Host copies of y, da and du."""
    y, pullback = cs.swr_vjp(a, u, **options)
    return [fetch(x) for x in (y, *pullback(dy))]


@pytest.mark.cuda
@pytest.mark.usefixtures("large_gpu")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_offsets_past_32_bits(layout):
    heads, length, tail = 256, 2**19 + 32, 48

    def of_tokens(x, part):
        return x[:, part] if layout == "bthd" else x[..., part]

    a_tail, u_tail, _ = (in_layout(x, layout) for x in random_inputs((1, tail, heads, DIM), BF16))
    a = cs.zeros((1, length, heads) if layout == "bthd" else (1, heads, length), device="cuda")
    u = cs.zeros((1, length, heads, DIM) if layout == "bthd" else (1, heads, DIM, length), device="cuda")
    assert u.size > 2**31
    overwrite(of_tokens(a, np.s_[-tail:]), a_tail)
    overwrite(of_tokens(u, np.s_[-tail:]), u_tail)

    y, pullback = cs.swr_vjp(a, u, layout=layout)
    expected = forward_and_backward(a_tail.astype(F64), u_tail.astype(F64), u_tail, layout=layout)
    for result, wanted in zip((y, *pullback(u)), expected, strict=True):
        assert_close(of_tokens(result, np.s_[-tail:]), wanted, ROUNDED_ONCE[BF16])
        assert not fetch(of_tokens(result, np.s_[:tail])).any()


@pytest.mark.parametrize(("batch", "heads"), [(65536, 1), (1, 65536)])
def test_more_than_65535_sequences_or_heads(device, batch, heads):
    dim = DIM if device == "cuda" else 1  # The CPU has no grid to outgrow.
    values = (np.arange(65536) % 251).reshape(batch, 1, heads, 1).repeat(dim, axis=3)
    a, u = put(device, np.ones((batch, 1, heads)), BF16), put(device, values, BF16)
    y, da, du = forward_and_backward(a, u, u)
    assert_same(y, values)
    assert_same(du, values)
    assert not da.any()

    state = cs.swr_state(batch, heads, dim, device=device)
    cs.swr(a, u, state=state)
    assert_same(cs.swr(a, u, state=state), 2 * values)
    assert_same(state.position, np.full(batch, 2))


@pytest.mark.parametrize(
    ("view", "sums", "reverse_sums"),
    [
        pytest.param(lambda b: b[1:5], [1, 3, 6, 10], [10, 9, 7, 4], id="misaligned"),
        pytest.param(lambda b: b[::2], [0, 2, 6, 12], [12, 12, 10, 6], id="strided"),
        pytest.param(lambda b: b[3::-1], [3, 5, 6, 6], [6, 3, 1, 0], id="reversed"),
        pytest.param(lambda b: np.broadcast_to(b[2:3], (4,)), [2, 4, 6, 8], [8, 6, 4, 2], id="broadcast"),
    ],
)
def test_views_of_one_channel(device, view, sums, reverse_sums):
    a = np.broadcast_to(gates(device, [1]), (1, 4, 1))
    u = view(put(device, np.arange(8), F32))[None, :, None, None]
    y, _, du = forward_and_backward(a, u, u)
    assert_tokens(y, sums)
    assert_tokens(du, reverse_sums)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("length", [1, 17, 63, 65, 129])
def test_reads_and_writes_nothing_past_the_ends(device, layout, length):
    host = [in_layout(x, layout) for x in random_inputs((2, length, 3, DIM), BF16)]
    a, u, dy, out = (Guarded(device, x) for x in (*host, np.full_like(host[1], NAN)))
    y, pullback = cs.swr_vjp(a.view, u.view, layout=layout, out=out.view)
    assert y is out.view
    expected = forward_and_backward(*(x.astype(F64) for x in host), layout=layout)
    for result, wanted in zip((y, *pullback(dy.view)), expected, strict=True):
        assert_close(result, wanted, ROUNDED_ONCE[BF16])
    out.assert_untouched_outside()


def test_takes_numpy_integers_as_options(device):
    y = cs.swr(gates(device, [1] * 18), tokens(device, [1] * 18), passes=np.int64(1))
    assert_tokens(y, [*range(1, 17), 1, 2])


@pytest.mark.parametrize(
    ("batch", "length", "cu_seqlens", "rows"),
    [(0, 5, None, 0), (2, 0, None, 2), (1, 0, [0, 0], 1), (1, 0, [0], 0)],
)
def test_empty_input_gives_empty_results_and_leaves_the_state_alone(device, batch, length, cu_seqlens, rows):
    a, u, dy = (put(device, x) for x in random_inputs((batch, length, 2, DIM)))
    state = cs.State(
        sums=cs.randn((rows, 2, 2, DIM), dtype=F32, device=device), position=put(device, [0] * rows, I32)
    )
    before = state.copy()
    assert cs.swr(a, u, state=state, cu_seqlens=cu_seqlens).shape == u.shape
    assert_same_state(state, before)
    grads = cs.swr_vjp(a, u, cu_seqlens=cu_seqlens)[1](dy)
    assert (grads.a.shape, grads.u.shape) == (a.shape, u.shape)


@pytest.mark.parametrize("length", [5, 17, 200])
def test_heads_without_channels_give_the_gates_no_gradient(device, length):
    def da(device):
        a, u = put(device, np.ones((2, 3, length)), F32), put(device, np.ones((2, 3, 4, length)), F32)
        return cs.swr_vjp(a, u[:, :, :0], layout="bhdt")[1](u[:, :, :0]).a

    (parts,) = planned_views(lambda: da("cpu"), ["first.source"])
    assert parts.shape == (0, 2 * 3 * length)  # On a GPU, da is a sum of no parts.
    np.testing.assert_array_equal(fetch(da(device)), np.zeros((2, 3, length)), strict=True)


def test_empty_packed_sequences_leave_their_rows_alone(device):
    def state_of(values, positions):
        sums = np.broadcast_to(np.reshape(values, (4, 1, 1, 1)), (4, 2, 1, DIM))
        return cs.State(sums=put(device, sums, F32), position=put(device, positions, I32))

    state = state_of([9, 8, 7, 6], [0, 1, 15, 1])
    y = cs.swr(gates(device, [1, 1, 1]), tokens(device, [1, 2, 5]), state=state, cu_seqlens=[0, 0, 2, 2, 3])
    assert_tokens(y, [9, 11, 11])
    assert_same_state(state, state_of([9, 11, 7, 11], [0, 3, 15, 2]))


@pytest.mark.cuda
@pytest.mark.parametrize("bounds", [[1, 3], [0, 3, 2], [0, 4], [-40, 3], [0, 2**31 - 1], [0, -(2**31), 3]])
def test_malformed_cu_seqlens_on_the_device_stay_in_bounds(bounds):
    rows, cu_seqlens = len(bounds) - 1, put("cuda", bounds, I32)
    a, u, dy = (Guarded("cuda", x).view for x in random_inputs((1, 3, 1, DIM)))
    out, sums = Guarded("cuda", np.zeros(u.shape, F32)), Guarded("cuda", np.zeros((rows, 2, 1, DIM), F32))
    state = cs.State(sums=sums.view, position=put("cuda", [0] * rows, I32))
    cs.swr(a, u, state=state, cu_seqlens=cu_seqlens, out=out.view)
    cs.swr_vjp(a, u, cu_seqlens=cu_seqlens, out=out.view)[1](dy)
    assert np.isfinite(fetch(out.view)).all()  # A read past an end would bring in a NaN.
    out.assert_untouched_outside()
    sums.assert_untouched_outside()
    assert_tokens(cs.swr(gates("cuda", [1, 1]), tokens("cuda", [1, 2])), [1, 3])


@pytest.mark.parametrize("unowned", [1, 40])
def test_tokens_after_the_last_sequence_give_zero(device, unowned):
    junk, zeros = [NAN] * unowned, [0] * unowned
    a, u = gates(device, [1, 1, *junk]), tokens(device, [1, 3, *junk])
    out = tokens(device, [NAN, NAN, *junk])
    y, da, du = forward_and_backward(a, u, u, cu_seqlens=[0, 2], out=out)
    assert_tokens(y, [1, 4, *zeros])
    assert_tokens(da, [0, 3 * DIM, *zeros])
    assert_tokens(du, [4, 3, *zeros])


@pytest.mark.parametrize("clean", [np.s_[:2], np.s_[2:]], ids=["first", "second"])
def test_nan_does_not_leak_between_packed_sequences(device, clean):
    a, u = np.full((2, 4), NAN)
    a[clean], u[clean] = 1, [1, 3]
    y, da, du = forward_and_backward(
        gates(device, a), tokens(device, u), tokens(device, u), cu_seqlens=[0, 2, 4]
    )
    assert_tokens(y[:, clean], [1, 4])
    assert_tokens(da[:, clean], [0, 3 * DIM])
    assert_tokens(du[:, clean], [4, 3])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("length", [20, 32])
def test_nan_does_not_leak_between_rows_of_a_batch(device, layout, length):
    inputs = random_inputs((3, length, 2, DIM))
    expected = forward_and_backward(*(put(device, in_layout(x, layout)) for x in inputs), layout=layout)
    for x in inputs:
        x[[0, 2]] = NAN
    results = forward_and_backward(*(put(device, in_layout(x, layout)) for x in inputs), layout=layout)
    for result, wanted in zip(results, expected, strict=True):
        assert_same(result[1], wanted[1])


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint8])
@pytest.mark.parametrize("on_host", [False, True])
def test_cu_seqlens_is_read_afresh_in_any_integer_type(device, dtype, on_host):
    a, u = gates(device, [1] * 4), tokens(device, [1, 2, 3, 4])
    cu_seqlens = put("cpu" if on_host else device, [0, 2, 4], dtype)
    assert_tokens(cs.swr(a, u, cu_seqlens=cu_seqlens), [1, 3, 3, 7])
    overwrite(cu_seqlens, [0, 1, 4])
    assert_tokens(cs.swr(a, u, cu_seqlens=cu_seqlens), [1, 2, 5, 9])


@pytest.mark.parametrize("future", ["redrawn", "nan"])
def test_later_tokens_change_no_bit_of_earlier_results(device, future):
    a, u, _ = random_inputs((1, 64, 2, DIM))
    before = fetch(cs.swr(put(device, a), put(device, u)))
    other_a, other_u, _ = random_inputs(u.shape, seed=1)
    a[:, 5:], u[:, 5:] = (other_a[:, 5:], other_u[:, 5:]) if future == "redrawn" else (NAN, NAN)
    assert_same(fetch(cs.swr(put(device, a), put(device, u)))[:, :5], before[:, :5])


@pytest.mark.parametrize("shift", [0, 7])
def test_out_may_overlap_u(device, shift):
    a, u, _ = random_inputs((1, 500 + shift, 2, DIM))
    a, u, buffer = a[:, :500], u[:, :500], put(device, u)
    y = cs.swr(put(device, a), buffer[:, :500], out=buffer[:, shift:])
    assert_close(y, window_sum(a, u), ROUNDED_ONCE[F32])


def test_vjp_refuses_an_out_that_overlaps_what_the_pullback_reads(device):
    a, u, _ = random_inputs((1, 40, 2, DIM))
    buffer = put(device, u)
    overlapping = {"u": (put(device, a), buffer), "a": (buffer[..., 0], put(device, u))}
    for name, inputs in overlapping.items():
        with pytest.raises(ValueError, match=f"^swr_vjp: out overlaps {name},"):
            cs.swr_vjp(*inputs, out=buffer)
    assert_same(buffer, u)


def test_vjp_takes_an_out_that_only_interleaves_with_u(device):
    a, u, dy = random_inputs((1, 40, 2, DIM))
    a, dy, buffer = put(device, a), put(device, dy), put(device, np.concatenate([u, u], axis=2))
    u, out = buffer[:, :, :2], buffer[:, :, 2:]
    expected = forward_and_backward(a, u, dy)
    for result, wanted in zip(forward_and_backward(a, u, dy, out=out), expected, strict=True):
        assert_same(result, wanted)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_bits_depend_on_neither_the_run_nor_the_batch(device, layout):
    inputs = [in_layout(x, layout) for x in random_inputs((64, 70, 2, DIM))]
    alone = [put(device, x[37:38]) for x in inputs]
    among_others = forward_and_backward(*(put(device, x) for x in inputs), layout=layout)
    for _ in range(20):
        for result, wanted in zip(forward_and_backward(*alone, layout=layout), among_others, strict=True):
            assert_same(result, wanted[37:38])
