"""Long mixed use from several threads, and recovery from errors."""

import gc
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cuspear as cs
from cuspear.runtime import libraries

pytestmark = pytest.mark.cuda
THREADS, CALLS = 4, 10_000


def mixed_calls():
    def draw(*shape):
        return cs.randn(shape, device="cuda", rng=sum(shape))

    x, weight, taps = draw(2, 150, 128), draw(128, 128), draw(128, 4)
    heads, long = x.reshape(2, 150, 2, 64), draw(16, 4096)
    gates = cs.asarray(np.full((2, 150, 2), 0.9), dtype=cs.bfloat16, device="cuda")
    decay = cs.asarray(np.full(heads.shape, -0.1), dtype=cs.bfloat16, device="cuda")
    phalanx = cs.nn.Phalanx(128, device="cuda", rng=0)
    return [
        lambda: cs.swr(gates, heads),
        lambda: cs.swr(gates[:1], heads[:1], cu_seqlens=[0, 20, 150]),
        lambda: cs.swr_vjp(gates, heads)[1](heads).a,
        lambda: cs.linear(x, weight, activation="gelu"),
        lambda: cs.gemm(long, long, trans_b=True),
        lambda: cs.flash_attention(heads, heads, heads, is_causal=True, layout="bthd"),
        lambda: cs.causal_conv1d(x, taps, activation="silu"),
        lambda: cs.kda(heads, heads, heads, decay, gates, normalize_qk=True),
        lambda: cs.rms_norm(x),
        lambda: phalanx(x, state=phalanx.init_state(2)),
    ]


def bits(array):
    return cs.asnumpy(array).tobytes()


def test_mixed_calls_from_threads_and_streams_change_no_bit_and_leak_nothing():
    cupy = libraries.cupy()
    calls = mixed_calls()
    expected = [bits(call()) for call in calls]

    def work(seed):
        chooser, streams = random.Random(seed), [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
        wrong = set()
        for _ in range(CALLS // THREADS // 20):
            with cs.stream(chooser.choice(streams)):
                # Several are queued before any is read, so that they overlap.
                results = [(i, calls[i]()) for i in chooser.choices(range(len(calls)), k=20)]
                wrong |= {i for i, result in results if bits(result) != expected[i]}
        return wrong

    gc.collect()
    before = cupy.get_default_memory_pool().used_bytes()
    with ThreadPoolExecutor(THREADS) as pool:
        assert list(pool.map(work, range(THREADS))) == [set()] * THREADS
    gc.collect()
    assert cupy.get_default_memory_pool().used_bytes() <= before


def test_the_call_after_a_refused_one_works():
    call = mixed_calls()[0]
    expected = bits(call())
    with pytest.raises(ValueError, match="must have shape"):
        cs.swr(cs.zeros((1, 2, 3), device="cuda"), cs.zeros((1, 5, 3, 16), device="cuda"))
    assert bits(call()) == expected


def test_running_out_of_memory_updates_nothing_and_the_next_call_works():
    cupy = libraries.cupy()
    a, u = cs.randn((2, 1, 4), device="cuda", rng=0), cs.randn((2, 1, 4, 16), device="cuda", rng=1)
    state, fresh = cs.swr_state(2, 4, device="cuda"), cs.swr_state(2, 4, device="cuda")
    tokens = 2**30 - 1024  # The result would take 275 GB.
    with pytest.raises(MemoryError):
        cs.swr(cupy.broadcast_to(a, (2, tokens, 4)), cupy.broadcast_to(u, (2, tokens, 4, 16)), state=state)
    assert bits(cs.swr(a, u, state=state)) == bits(cs.swr(a, u, state=fresh))
    assert bits(state.sums) == bits(fresh.sums)
    assert cs.asnumpy(state.position).tolist() == [1, 1]
