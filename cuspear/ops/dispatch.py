"""What all ops share: choosing the CPU or the GPU, `out=`, and the memo that makes a repeated call cheap."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cuspear.dtypes import I32, Array
from cuspear.kernels.copy import plan_copy
from cuspear.ops import checks
from cuspear.ops.checks import Result
from cuspear.runtime import graphs, memory
from cuspear.runtime.devices import CPU, gpu_index, read_device
from cuspear.runtime.launcher import Executable
from cuspear.runtime.plan import Plan
from cuspear.runtime.target import Target, current_target, setting, settings_key, with_pinned_choices
from cuspear.runtime.tensor import VECTOR_BYTES, Tensor

MEMO_ENTRIES = 4096
Arrays = dict[str, Any]  # An op's array arguments by name; None for one that was not given.


class _Prepared(NamedTuple):
    executable: Executable
    # For each input, (slot, low, high): `out` overlaps it if low < out's address - its address < high.
    hazards: list[tuple[int, int, int]]


_memo: dict[tuple[Any, ...], _Prepared] = {}
_memo_lock = threading.Lock()


class _DryRun(threading.local):
    active: tuple[Target, list[Plan]] | None = None


_dry_run = _DryRun()


@contextlib.contextmanager
def dry_run(target: Target) -> Iterator[list[Plan]]:
    """Collect the plans that calls on NumPy arrays would have on `target`. Their results are not computed."""
    plans: list[Plan] = []
    with setting(_dry_run, "active", (target, plans)):
        yield plans


@dataclass(frozen=True, eq=False)
class Op:
    """An operation in three parts, each of which takes its arrays and options by keyword.

    check(...)                    raises on bad arguments; returns a Result, or a tuple of Results and Nones.
    reference(...)                computes those results from NumPy arrays, in any type.
    plan(plan, *results, ...)     adds the launches that compute them from Tensors.
    """

    name: str
    check: Callable[..., Result | tuple[Result | None, ...]]
    reference: Callable[..., Any]
    plan: Callable[..., None]
    updates: tuple[str, ...] = ()  # Arrays that are written in place.
    indices: tuple[str, ...] = ()  # Integer arrays that may come from the host, as lists too.
    takes_float64: bool = False  # On the GPU; every reference does.

    def __call__(self, arrays: Arrays, out: Array = None, **options: Any) -> Any:
        """The result, or a tuple if there are several. `out` takes the place of the first."""
        # All that a repeated call does is here and in Executable.run, where each line costs a visible share.
        gpu_array: Any = getattr(sys.modules.get("cupy"), "ndarray", ())
        facts, addresses = [self, settings_key(), *options.values()], []
        for array in (*arrays.values(), out):
            if array is None:
                addresses.append(0)
                facts.append(None)
            elif isinstance(array, gpu_array):
                data = array.data
                addresses.append(address := data.ptr)
                facts += array.shape, array.strides, array.dtype, address % VECTOR_BYTES, data.device_id
            else:
                return self._adopt_and_call(arrays, out, options)
        key = tuple(facts)
        try:
            executable, hazards = _memo[key]
        except (KeyError, TypeError):  # An option that cannot be hashed gets its proper error from `check`.
            executable, hazards = prepared = self._prepare(arrays, out, options)
            _remember(key, prepared)

        if out is None:
            results = executable.run(addresses)
            return results[0] if len(results) == 1 else tuple(results)
        for slot, low, high in hazards:
            if low < addresses[-1] - addresses[slot] < high:
                fresh = self(arrays, **options)
                copy(fresh[0] if isinstance(fresh, tuple) else fresh, out=out)
                return _starting_with(out, fresh)
        others = executable.run(addresses)
        return (out, *others) if others else out

    def _adopt_and_call(self, given: Arrays, given_out: Array, options: dict[str, Any]) -> Any:
        """For arguments that are not all CuPy arrays."""
        arrays: Arrays = {name: x if x is None else self._adopt(name, x) for name, x in given.items()}
        out = None if given_out is None else self._adopt("out", given_out)
        on_host = [name for name, x in (*arrays.items(), ("out", out)) if isinstance(x, np.ndarray)]
        if not on_host:
            results = self(arrays, out, **options)
        elif (device := self._device(arrays, out)) == CPU:
            results = self._run_on_cpu(arrays, out, options)
        else:  # Only indices are on the host. Their values can change, so their check is not remembered.
            self._validate(arrays, out, options)
            for name in on_host:
                arrays[name] = graphs.upload_indices(arrays[name].astype(I32), device, name)
            results = self(arrays, out, **options)
        return results if out is None else _starting_with(given_out, results)

    def _run_on_cpu(self, arrays: Arrays, out: Array, options: dict[str, Any]) -> Any:
        expected = self._validate(arrays, out, options)
        results = [result and np.empty(*result) for result in expected]
        if out is not None:
            results[0] = out
        if _dry_run.active:
            target, plans = _dry_run.active
            plans.append(self._plan(with_pinned_choices(target), arrays, out, options, expected)[0])
        else:
            with np.errstate(all="ignore"):  # Overflow gives inf and NaN silently, as on the GPU.
                values = self.reference(**arrays, **options)
                for result, value in zip(results, values if len(results) > 1 else [values], strict=True):
                    if result is not None:
                        result[...] = value
        return results[0] if len(results) == 1 else tuple(results)

    def _prepare(self, arrays: Arrays, out: Array, options: dict[str, Any]) -> _Prepared:
        device = self._device(arrays, out)
        expected = self._validate(arrays, out, options)
        plan, results = self._plan(current_target(read_device(device)), arrays, out, options, expected)
        if out is None:
            return _Prepared(Executable(plan, results, gpu_index(device)), [])
        *inputs, written = _describe(*arrays.values(), out)
        assert written is not None
        start, end = written.span
        hazards = [(x.slot, x.span[0] - end, x.span[1] - start) for x in inputs if x is not None]
        return _Prepared(Executable(plan, results[1:], gpu_index(device)), hazards)

    def _plan(
        self,
        target: Target,
        arrays: Arrays,
        out: Array,
        options: dict[str, Any],
        expected: list[Result | None],
    ) -> tuple[Plan, list[Tensor | None]]:
        for name, array in {**arrays, "out": out}.items():
            if array is not None:
                checks.usable_by_kernels(self.name, name, array, self.takes_float64)
        *inputs, written = _describe(*arrays.values(), out)
        plan = Plan(target, input_count=len(inputs) + 1)
        given = [written] if written else []
        results = [*given, *(result and plan.empty(*result) for result in expected[len(given) :])]
        self.plan(plan, *results, **dict(zip(arrays, inputs, strict=True)), **options)
        return plan, results

    def _validate(self, arrays: Arrays, out: Array, options: dict[str, Any]) -> list[Result | None]:
        with checks.blaming(self.name):
            expected = self.check(**arrays, **options)
            for name in self.updates:
                if arrays[name] is not None:
                    checks.writable(name, arrays[name])
            results: list[Result | None] = [expected] if isinstance(expected, Result) else list(expected)
            if out is not None and results[0]:
                checks.array("out", out, results[0].shape, [results[0].dtype])
                checks.writable("out", out)
            return results

    def _adopt(self, name: str, value: Any) -> Array:
        adopt = memory.adopt_indices if name in self.indices else memory.adopt
        return adopt(value, f"{self.name}: {name}")

    def _device(self, arrays: Arrays, out: Array) -> str:
        places = {
            name: memory.device_of(array)
            for name, array in (*arrays.items(), ("out", out))
            if array is not None and not (name in self.indices and isinstance(array, np.ndarray))
        }
        devices = set(places.values())
        if len(devices) > 1:
            listing = ", ".join(f"{name} is on {place}" for name, place in places.items())
            raise ValueError(f"{self.name}: arrays must share a device, but {listing}; see cs.asarray")
        return devices.pop() if devices else CPU


def _starting_with(out: Array, results: Any) -> Any:
    """An op's results, with the caller's own object as the first."""
    return (out, *results[1:]) if isinstance(results, tuple) else out


def _describe(*arrays: Array) -> list[Tensor | None]:
    return [None if x is None else Tensor.of(x, slot, memory.address_of(x)) for slot, x in enumerate(arrays)]


def _remember(key: tuple[Any, ...], prepared: _Prepared) -> None:
    with _memo_lock:
        if len(_memo) >= MEMO_ENTRIES:
            del _memo[next(iter(_memo))]  # The oldest.
        _memo[key] = prepared


# Here because `out=` falls back on it.
COPY = Op(
    "copy",
    check=lambda x, dtype: Result(x.shape, dtype),
    reference=lambda x, dtype: x,
    plan=lambda plan, result, x, dtype: plan_copy(plan, result, x),
    takes_float64=True,
)


def copy(x: Array, *, dtype: Any = None, out: Array = None) -> Array:
    """`x` converted to `dtype` in a new row-major array, or to the type of `out` and written there."""
    return COPY({"x": x}, out, dtype=np.dtype(dtype or x.dtype) if out is None else out.dtype)
