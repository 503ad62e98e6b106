"""Calls among other libraries, streams, devices and threads."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from array_helpers import assert_close, assert_same, fetch, put
from swr_helpers import DIM, assert_tokens, gates, random_inputs, tokens, window_sum

import cuspear as cs
from cuspear.dtypes import BF16, F32
from cuspear.ops.dispatch import copy
from cuspear.runtime import libraries
from cuspear.runtime.memory import address_of, device_of
from cuspear.testing.case import ROUNDED_ONCE


class Foreign:
    """An array of some other library: it offers DLPack and nothing else."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    return torch


def test_dlpack_arrays_are_adopted_without_a_copy(device):
    a, u, out = gates(device, [1, 1]), tokens(device, [1, 2]), tokens(device, [0, 0])
    assert address_of(cs.asarray(Foreign(u), device=device)) == address_of(u)
    _, pullback = cs.swr_vjp(Foreign(a), Foreign(u), out=Foreign(out))
    assert_tokens(out, [1, 3])
    assert_tokens(pullback(Foreign(u)).u, [3, 2])


@pytest.mark.cuda
def test_torch_bfloat16_tensors_pass_both_ways(torch):
    host_a, host_u, _ = random_inputs((2, 40, 2, DIM), BF16)
    a, u = (torch.from_numpy(x.astype(F32)).to(torch.bfloat16).cuda() for x in (host_a, host_u))
    assert address_of(cs.asarray(u, device="cuda")) == u.data_ptr()
    y = cs.swr(a, u)
    assert_close(y, window_sum(host_a, host_u), ROUNDED_ONCE[BF16])
    assert_same(torch.from_dlpack(y).cpu().float().numpy(), y)
    assert_same(cs.swr(a[:, :20], u[:, :20]), fetch(y)[:, :20])


def test_torch_bfloat16_tensors_on_the_cpu_are_shared_and_can_be_loaded(device):
    torch = pytest.importorskip("torch")
    weight = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).T
    shared = cs.asarray(weight, device="cpu")
    assert (shared.dtype, address_of(shared)) == (BF16, weight.data_ptr())
    layer = cs.nn.Linear(2, 3, bias=False, device=device)
    layer.load_state_dict({"weight": weight})
    assert cs.asnumpy(layer.weight).tolist() == [[0, 3], [1, 4], [2, 5]]


@pytest.mark.cuda
def test_torch_state_is_updated_in_place(torch):
    sums, position = torch.zeros(1, 2, 1, DIM).cuda(), torch.zeros(1, dtype=torch.int32).cuda()
    cs.swr(gates("cuda", [1, 1]), tokens("cuda", [1, 2]), state=cs.State(sums=sums, position=position))
    assert_tokens(sums.cpu().numpy(), [3, 3])
    assert position.item() == 2


@pytest.mark.cuda
def test_a_tensor_from_another_stream_is_waited_for(torch):
    u, ones = torch.zeros(1, 3, 1, DIM).cuda(), torch.ones(1, 3, 1, DIM).cuda()
    a = gates("cuda", [1] * 3)
    cs.swr(a, u)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        u.copy_(ones)
        y = cs.swr(a, u)
    assert_tokens(y, [1, 2, 3])


@pytest.mark.cuda
def test_a_torch_view_is_shared_and_kept_alive_and_one_that_needs_gradients_is_refused(torch):
    view = torch.arange(12.0).cuda().reshape(3, 4).T[1:]
    shared, address = cs.asarray(view, device="cuda"), view.data_ptr()
    del view
    bystander = torch.zeros(12).cuda()  # It would take over freed memory.
    assert address_of(shared) == address
    assert fetch(shared).tolist() == [[1, 5, 9], [2, 6, 10], [3, 7, 11]]
    with pytest.raises(TypeError, match=r"rms_norm: x .* require gradient"):
        cs.rms_norm(bystander.requires_grad_())


@pytest.mark.cuda
def test_work_goes_on_a_torch_stream(torch):
    # Adopted beforehand, since DLPack would itself order the streams.
    u, ones = torch.zeros(1, 3, 1, DIM).cuda(), torch.ones(1, 3, 1, DIM).cuda()
    a, shared_u = gates("cuda", [1] * 3), cs.asarray(u, device="cuda")
    out = cs.swr(a, shared_u)
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream), cs.stream(stream):
        torch.cuda._sleep(20_000_000)
        u.copy_(ones)
        cs.swr(a, shared_u, out=out)
    stream.synchronize()
    assert_tokens(out, [1, 2, 3])


@pytest.mark.cuda
@pytest.mark.parametrize("replayed", [False, True])
def test_work_goes_on_the_current_stream(replayed):
    cuda = libraries.cupy().cuda
    a, u, ones = gates("cuda", [1] * 3), tokens("cuda", [0] * 3), tokens("cuda", [1] * 3)
    ballast = cs.zeros((2, 1 << 26), dtype=F32, device="cuda")
    call = cs.capture(cs.swr, a, u) if replayed else cs.swr
    call(a, copy(u))  # Compiles now, so that the calls below are quick.
    copy(ballast[0], out=ballast[1])
    cuda.Device().synchronize()
    with cs.stream(cuda.Stream(non_blocking=True)) as stream:
        for _ in range(50):  # Keeps the stream busy, so that a launch on another would still see zeros in u.
            copy(ballast[0], out=ballast[1])
        copy(ones, out=u)
        y = call(a, u)
        stream.synchronize()
        assert_tokens(y, [1, 2, 3])


@pytest.mark.cuda
def test_results_are_on_the_device_of_the_inputs():
    cuda = libraries.cupy().cuda
    if cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    with cuda.Device(0):
        a, u = gates("cuda:1", [1, 1]), tokens("cuda:1", [1, 2])
        y, pullback = cs.swr_vjp(a, u, cu_seqlens=[0, 2])
        assert {device_of(x) for x in (y, *pullback(u))} == {"cuda:1"}
        assert_tokens(y, [1, 3])
        assert_tokens(cs.asarray(y, device="cuda:0"), [1, 3])
        with pytest.raises(ValueError, match="a is on cuda:0, u is on cuda:1"):
            cs.swr(gates("cuda:0", [1, 1]), u)


def test_threads_share_a_plan_but_not_their_data(device):
    count, length = 8, 40
    barrier = threading.Barrier(count, timeout=60)

    def decode(seed):
        a, u, _ = random_inputs((1, length, 3, DIM), seed=seed)
        own_stream = device == "cuda" and cs.stream(libraries.cupy().cuda.Stream(non_blocking=True))
        with own_stream or contextlib.nullcontext():
            state, on_a, on_u = cs.swr_state(1, 3, device=device), put(device, a), put(device, u)
            barrier.wait()
            steps = [cs.swr(on_a[:, t : t + 1], on_u[:, t : t + 1], state=state) for t in range(length)]
            return np.concatenate([fetch(y) for y in steps], axis=1), window_sum(a, u)

    with ThreadPoolExecutor(count) as pool:
        for result, expected in pool.map(decode, range(count)):
            assert_close(result, expected, ROUNDED_ONCE[F32])
