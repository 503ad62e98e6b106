"""cs.capture and its replays."""

import gc

import numpy as np
import pytest
from array_helpers import assert_close, assert_same, assert_same_state, fetch, overwrite, put
from swr_helpers import assert_tokens, gates, tokens

import cuspear as cs
from cuspear.dtypes import F16, F32, I32
from cuspear.testing.case import ROUNDED_ONCE


def test_capture_advances_nothing_and_each_replay_does(device):
    state, a, example = cs.swr_state(1, 1, device=device), gates(device, [1]), tokens(device, [7])
    graph = cs.capture(cs.swr, a, example, state=state)
    assert_same_state(state, cs.swr_state(1, 1, device=device))
    assert_tokens(graph(a, tokens(device, [1])), [1])
    assert_tokens(graph(a, tokens(device, [2])), [3])
    assert_tokens(example, [7])
    state.reset()
    assert_tokens(graph(a, tokens(device, [5])), [5])


def test_replayed_decode_steps_match_one_call(device):
    layer = cs.nn.Phalanx(64, dtype=F32, device=device, rng=0)
    x = cs.randn((2, 40, 64), dtype=F32, device=device, rng=1)
    state = layer.init_state(2)
    outputs = [fetch(layer(x[:, :5], state=state))]
    graph = cs.capture(layer, x[:, :1], state=state)
    outputs += [fetch(graph(x[:, t : t + 1])) for t in range(5, 40)]
    assert_close(np.concatenate(outputs, axis=1), layer(x), ROUNDED_ONCE[F32])


def test_a_training_step_replays_with_the_current_weights(device):
    layer = cs.nn.Phalanx(64, dtype=F32, device=device, rng=0)
    x = cs.randn((2, 40, 64), dtype=F32, device=device, rng=1)

    def step(x):
        y, pullback = layer.vjp(x)
        return pullback(y)

    graph = cs.capture(step, x)
    layer.load_state_dict(cs.nn.Phalanx(64, device="cpu", rng=2).state_dict())
    (dx, grads), (expected_dx, expected_grads) = graph(x), step(x)
    assert_same(dx, expected_dx)
    for name, expected in expected_grads.items():
        assert_same(grads[name], expected)


def test_bound_cu_seqlens_are_read_at_each_replay(device):
    a, u, cu_seqlens = gates(device, [1] * 4), tokens(device, [1, 2, 3, 4]), put(device, [0, 2, 4], I32)
    graph = cs.capture(cs.swr, a, u, cu_seqlens=cu_seqlens)
    assert_tokens(graph(a, u), [1, 3, 3, 7])
    overwrite(cu_seqlens, [0, 1, 4])
    assert_tokens(graph(a, u), [1, 2, 5, 9])


def test_bound_host_cu_seqlens_outlive_the_capture(device):
    a, u = gates(device, [1] * 4), tokens(device, [1, 2, 3, 4])
    graph = cs.capture(cs.swr, a, u, cu_seqlens=[0, 2, 4])
    gc.collect()
    bystanders = [put(device, [0, 1, 4], I32) for _ in range(16)]  # These would take over freed memory.
    assert_tokens(graph(a, u), [1, 3, 3, 7])
    assert all(fetch(x).tolist() == [0, 1, 4] for x in bystanders)


def test_cu_seqlens_may_be_an_argument_from_the_host(device):
    a, u = gates(device, [1] * 4), tokens(device, [1, 2, 3, 4])
    graph = cs.capture(lambda a, u, bounds: cs.swr(a, u, cu_seqlens=bounds), a, u, [0, 2, 4])
    assert_tokens(graph(a, u, [0, 2, 4]), [1, 3, 3, 7])
    assert_tokens(graph(a, u, np.array([0, 1, 4], np.uint8)), [1, 2, 5, 9])


def test_replay_does_not_write_to_memory_that_others_got_since(device):
    a, u = gates(device, [1] * 4), tokens(device, [1] * 4)
    graph = cs.capture(lambda a, u: cs.swr(a, cs.swr(a, u)), a, u)
    bystanders = [tokens(device, [9] * 4) for _ in range(16)]
    assert_tokens(graph(a, u), [1, 3, 6, 10])
    for bystander in bystanders:
        assert_tokens(bystander, [9] * 4)


def test_a_result_can_be_fed_back(device):
    a, u = gates(device, [1] * 4), tokens(device, [1] * 4)
    graph = cs.capture(cs.swr, a, u)
    assert_tokens(graph(a, graph(a, u)), [1, 3, 6, 10])


def test_a_function_of_no_arrays_is_captured_on_the_default_device(device, monkeypatch):
    monkeypatch.setenv("CUSPEAR_DEVICE", device)
    state, a, u = cs.swr_state(1, 1), gates(device, [1]), tokens(device, [1])
    graph = cs.capture(lambda: cs.swr(a, u, state=state))
    assert_tokens(graph(), [1])
    assert_tokens(graph(), [2])


def test_refused_replay_changes_nothing(device):
    state, a, u = cs.swr_state(1, 1, device=device), gates(device, [1]), tokens(device, [1])
    graph = cs.capture(lambda a, u, state: (a, cs.swr(a, u, state=state)), a, u, state=state)
    copied_in, _ = graph(a, u)
    before, other = state.copy(), gates(device, [0.5])
    with pytest.raises(ValueError, match=r"argument 1 must have shape \[1, 1, 1, 16\], got \[1, 2, 1, 16\]"):
        graph(other, tokens(device, [1, 1]))
    with pytest.raises(TypeError, match="argument 1 must be float32, got float16"):
        graph(other, tokens(device, [1], F16))
    with pytest.raises(TypeError, match="captured with 2 arguments, got 1"):
        graph(other)
    assert_tokens(copied_in, [1])
    assert_same_state(state, before)


def test_bad_captures_are_refused():
    a, u = gates("cpu", [1]), tokens("cpu", [1])
    with pytest.raises(TypeError, match=r"argument 2 is a State.*by keyword"):
        cs.capture(cs.swr, a, u, cs.swr_state(1, 1, device="cpu"))
    with pytest.raises(TypeError, match=r"argument 0 must be a NumPy, CuPy or other DLPack array, got float"):
        cs.capture(cs.swr, 0.5, u)
    with pytest.raises(TypeError, match="fn must be a function or a layer"):
        cs.capture(a, u)


@pytest.mark.cuda
def test_devices_may_not_mix():
    a, u = gates("cuda", [1]), tokens("cuda", [1])
    with pytest.raises(ValueError, match="capture: arrays must share a device"):
        cs.capture(cs.swr, a, u, state=cs.swr_state(1, 1, device="cpu"))
    with pytest.raises(ValueError, match="argument 1 must be on cuda"):
        cs.capture(cs.swr, a, u)(a, tokens("cpu", [1]))


@pytest.mark.cuda
def test_an_error_while_capturing_leaves_the_gpu_usable():
    a, u = gates("cuda", [1, 1]), tokens("cuda", [1, 2])
    with pytest.raises(ValueError, match="passes must be 1 or 2"):
        cs.capture(lambda a, u: cs.swr(a, cs.swr(a, u), passes=3), a, u)
    assert_tokens(cs.swr(a, u), [1, 3])
    assert_tokens(cs.capture(cs.swr, a, u)(a, u), [1, 3])


@pytest.mark.cuda
def test_a_replay_does_not_call_the_function_and_reuses_its_result():
    calls = []

    def counted(a, u):
        calls.append(None)
        return cs.swr(a, u)

    a, u = gates("cuda", [1]), tokens("cuda", [1])
    graph = cs.capture(counted, a, u)
    assert graph(a, u) is graph(a, u)
    assert len(calls) == 1
