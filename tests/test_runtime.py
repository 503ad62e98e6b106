"""Tensor views, argument packing, the memo, and the choice of back end."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, strategies as st
from hypothesis.extra.numpy import basic_indices

import cuspear as cs
from cuspear.atomic import replacing
from cuspear.dtypes import BF16, F32, I32
from cuspear.ops import dispatch
from cuspear.runtime import graphs, libraries, memory, raw
from cuspear.runtime.arguments import Arguments
from cuspear.runtime.devices import DeviceInfo
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan
from cuspear.runtime.target import Target, current_target, pinned, planned_for, settings_key
from cuspear.runtime.tensor import Tensor
from cuspear.runtime.tensor_map import TensorMap, can_map

H100 = DeviceInfo("cuda:0", "H100", (9, 0), 132, 232_448, 50 << 20, 80 << 30)
A100 = replace(H100, name="A100", compute_capability=(8, 0), sm_count=108)
SHAPE = (3, 4, 8)


@pytest.fixture(autouse=True)
def no_forced_backend(monkeypatch):
    monkeypatch.delenv("CUSPEAR_BACKEND", raising=False)


@given(st.permutations(range(3)), st.data())
def test_a_tensor_view_reaches_the_elements_that_numpy_does(axes, data):
    array = np.arange(np.prod(SHAPE), dtype=I32).reshape(SHAPE)
    index = data.draw(basic_indices(array.transpose(axes).shape, min_dims=1, allow_newaxis=True))
    expected = array.transpose(axes)[index]
    view = Tensor.contiguous(0, SHAPE, I32).transpose(*axes)[index]
    byte_strides = [4 * step for step in view.strides]
    np.testing.assert_array_equal(np.ndarray(view.shape, I32, array, view.offset, byte_strides), expected)
    assert view.span == ((4 * expected.min(), 4 * expected.max() + 4) if expected.size else (0, 0))


def test_a_tensor_reshapes_only_without_a_copy():
    tensor = Tensor.contiguous(0, SHAPE, F32)
    assert tensor[..., :4].reshape(12, 4).strides == (8, 1)
    assert not tensor[..., :4].can_reshape(3, 16)
    assert tensor[:1].broadcast_to(SHAPE).strides == (0, 8, 1)


@given(st.permutations(range(3)), st.data())
def test_a_tensor_reshapes_when_and_as_numpy_does(axes, data):
    array = np.broadcast_to(
        np.arange(96, dtype=I32).reshape(SHAPE).transpose(axes), (2, *np.take(SHAPE, axes))
    )
    array = array[data.draw(basic_indices(array.shape, min_dims=1, allow_newaxis=True))]
    shape, left = [], array.size
    for _ in range(data.draw(st.integers(0, 4))):
        shape.append(data.draw(st.sampled_from([n for n in range(1, 200) if left % n == 0])))
        left //= shape[-1]
    shape.insert(data.draw(st.integers(0, len(shape))), data.draw(st.sampled_from([left, -1, left + 1])))
    tensor = Tensor.of(array, 0, 0)
    try:
        expected = Tensor.of(array.reshape(shape, copy=False), 0, 0)
    except ValueError:
        assert not tensor.can_reshape(*shape)
        return
    assert tensor.reshape(*shape).shape == expected.shape
    assert tensor.reshape(*shape) == expected or array.size == 0


def test_the_vector_width_follows_the_address_and_every_stride():
    tensor = Tensor.contiguous(0, (4, 16), BF16)
    assert [tensor[:, start:].vector_width() for start in (0, 1, 2, 4, 8)] == [8, 1, 2, 4, 8]
    assert replace(tensor, misalignment=4).vector_width() == 2
    assert Tensor.contiguous(0, (4, 12), BF16).vector_width() == 4
    assert tensor[:, ::2].vector_width() == tensor.swapaxes().vector_width() == 1
    assert tensor.swapaxes().is_vectorized(axis=0)


def test_runs_of_one_element_still_need_a_contiguous_axis():
    tensor = Tensor.contiguous(0, (4, 16), BF16)
    assert [tensor[:, 2:].has_runs(width) for width in (1, 2, 4)] == [True, True, False]
    assert tensor[:, 1:].has_runs() and tensor.swapaxes()[:, :1].has_runs()
    strided = [tensor[:, ::2], tensor[:, ::-1], tensor.swapaxes(), tensor[:, :1].broadcast_to((4, 16))]
    assert not any(x.has_runs() for x in strided)


def test_tma_takes_only_aligned_rows_that_run_forwards():
    tensor = Tensor.contiguous(0, (4, 16), BF16)
    assert can_map(tensor[::2, 8:])
    assert not any(map(can_map, [tensor[::-1], tensor[:, 1:], tensor[:1].broadcast_to((4, 16))]))


def test_arguments_are_laid_out_as_a_c_struct():
    class Inner(ctypes.Structure):
        _fields_ = (("data", ctypes.c_void_p), ("strides", ctypes.c_int64 * 2), ("count", ctypes.c_int))

    class Outer(ctypes.Structure):
        _fields_ = (("first", ctypes.c_int), ("inner", Inner), ("scale", ctypes.c_float))

    view = Tensor.contiguous(3, (4, 16), BF16)[::-1]
    arguments = Arguments.pack({"first": -7, "inner": {"view": view, "count": np.int64(5)}, "scale": 0.5})
    assert arguments.data == bytes(Outer(-7, Inner(None, (-16, 1), 5), 0.5))
    assert arguments.pointers == [(Outer.inner.offset, view)]
    assert [field.cuda_type for field in arguments.fields] == ["int", "View<bf16, 2>", "int", "float"]


def test_a_tensor_map_is_aligned_and_an_absent_tensor_stays_null():
    tensor_map = TensorMap(Tensor.contiguous(0, (64, 64), BF16), box=(64, 64))
    arguments = Arguments.pack({"bias": Tensor.absent(1, F32), "a": tensor_map, "rows": 1})
    assert (arguments.pointers, arguments.maps, len(arguments.data)) == ([], [(64, tensor_map)], 256)
    unused = Arguments.pack({"unused": TensorMap(Tensor.absent(2, BF16), box=(64, 64))})
    assert (unused.maps, unused.data) == ([], bytes(128))


def test_sizes_that_a_kernel_cannot_take_are_refused_and_an_empty_grid_is_skipped():
    plan, kernel = Plan(Target()), Kernel("none.cuh", "none")
    with pytest.raises(ValueError, match="rows is 2147483648"):
        plan.launch(kernel, grid=1, block=32, rows=2**31)
    with pytest.raises(ValueError, match=r"inner\.rows is -2147483649"):
        plan.launch(kernel, grid=1, block=32, scale=1e30, inner={"rows": np.int64(-(2**31) - 1)})
    with pytest.raises(ValueError, match="grid"):
        plan.launch(kernel, grid=(1, 65536), block=32, rows=1)
    plan.launch(kernel, grid=(4, 0), block=32, rows=1)
    assert plan.launches == []


def test_the_memo_is_bounded_and_forgets_its_oldest_entry(monkeypatch):
    monkeypatch.setattr(dispatch, "_memo", {})
    for key in range(dispatch.MEMO_ENTRIES + 10):
        dispatch._remember((key,), None)
    assert list(dispatch._memo) == [(key + 10,) for key in range(dispatch.MEMO_ENTRIES)]


@pytest.mark.cuda
def test_a_repeated_call_reuses_its_plan_with_new_addresses(monkeypatch):
    monkeypatch.setattr(dispatch, "_memo", {})
    monkeypatch.setattr(dispatch, "MEMO_ENTRIES", 3)
    host = np.arange(64, dtype=F32)
    x = memory.upload(host, "cuda:0")
    # Moved by whole vectors, then misaligned, strided, shorter, and the first again after it was dropped.
    parts = np.s_[:8, 8:16, 1:9, :16:2, :4, :8]
    for part, entries in zip(parts, [1, 1, 2, 3, 3, 3], strict=True):
        np.testing.assert_array_equal(raw.download_view(dispatch.copy(x[part])), host[part])
        assert len(dispatch._memo) == entries


@pytest.mark.cuda
def test_tensor_maps_follow_operands_that_move_and_that_stay():
    host = np.arange(3 * 64 * 64).reshape(3, 64, 64) % 5 - 2
    x = cs.asarray(host, dtype=BF16, device="cuda")
    pairs = [(0, 1), (0, 1), (2, 1), (2, 0), (0, 1)]
    results = [cs.tensor_core_gemm(x[i], x[j]) for i, j in pairs]
    for (i, j), result in zip(pairs, results, strict=True):
        np.testing.assert_array_equal(cs.asnumpy(result), host[i] @ host[j])


@pytest.mark.cuda
@pytest.mark.parametrize("count", [0, 5, graphs.STAGED_BYTES // 4, graphs.STAGED_BYTES // 4 + 1])
def test_host_indices_may_change_as_soon_as_their_upload_is_queued(count):
    ballast = cs.zeros((2, 1 << 26), dtype=F32, device="cuda")
    host = np.arange(count, dtype=I32)
    for _ in range(20):
        dispatch.copy(ballast[0], out=ballast[1])
    uploads = [graphs.upload_indices(view, "cuda:0", "ids") for view in (host, host[::-1])]
    host[:] = -1
    assert [x.get().tolist() for x in uploads] == [list(range(count)), list(range(count))[::-1]]


@pytest.mark.cuda
def test_host_indices_are_uploaded_again_only_if_they_or_the_stream_changed():
    host = np.arange(4, dtype=I32)
    first, same = (graphs.upload_indices(host, "cuda:0", "ids") for _ in range(2))
    host[2] = 9
    changed = graphs.upload_indices(host, "cuda:0", "ids")
    with libraries.cupy().cuda.Stream(non_blocking=True):
        assert graphs.upload_indices(host, "cuda:0", "ids") is not changed
    assert same is first
    assert (first.get().tolist(), changed.get().tolist()) == ([0, 1, 2, 3], [0, 1, 9, 3])


def test_the_default_back_end_is_the_best_that_the_card_has():
    assert current_target(H100) == Target()
    assert current_target(A100) == Target("sm_80", "portable", 108)
    assert current_target(replace(H100, compute_capability=(12, 0))) == Target("sm_120a", "portable")
    with pytest.raises(cs.CudaUnavailableError, match="sm_80 or newer"):
        current_target(replace(H100, compute_capability=(7, 5)))


def test_a_forced_back_end_holds_for_its_block_and_its_thread():
    with cs.backend("portable"), ThreadPoolExecutor(1) as pool:
        assert current_target(H100).backend == "portable"
        assert pool.submit(current_target, H100).result().backend == "hopper"
    with pytest.raises(ZeroDivisionError), cs.backend("portable"):
        raise ZeroDivisionError
    assert current_target(H100).backend == "hopper"


def test_the_environment_sets_the_back_end_unless_a_block_does(monkeypatch):
    monkeypatch.setenv("CUSPEAR_BACKEND", "portable")
    assert current_target(H100).backend == "portable"
    with cs.backend("hopper"):
        assert current_target(H100).backend == "hopper"


def test_a_back_end_that_is_unknown_or_that_the_card_lacks_is_refused(monkeypatch):
    with pytest.raises(ValueError, match=r"backend must be .* got 'ampere'"):
        cs.backend("ampere")
    with cs.backend("hopper"), pytest.raises(ValueError, match="A100 is sm_80"):
        current_target(A100)
    monkeypatch.setenv("CUSPEAR_BACKEND", "ampere")
    with pytest.raises(ValueError, match="CUSPEAR_BACKEND"):
        current_target(H100)


def test_each_setting_that_changes_a_plan_changes_the_key_of_the_memo(monkeypatch):
    keys = {settings_key()}
    for setting in (cs.backend("portable"), planned_for(2), pinned(gemm=(64, 64))):
        with setting:
            keys.add(settings_key())
            assert current_target(H100) != Target()
    assert len(keys) == 4
    monkeypatch.setenv("CUSPEAR_BACKEND", "hopper")
    assert settings_key() not in keys


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(ZeroDivisionError), replacing(path) as draft:
        draft.write_text("new")
        raise ZeroDivisionError
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["old"]
