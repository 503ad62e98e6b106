"""The sliding window recurrence, its gradients and its state."""

from collections.abc import Callable
from typing import Any, NamedTuple

from cuspear.arrays import float_type
from cuspear.dtypes import F32, I32, Array, compute_type
from cuspear.kernels.swr import plan_backward, plan_forward
from cuspear.ops import checks
from cuspear.ops.checks import Result
from cuspear.ops.dispatch import Op
from cuspear.ops.gradient import gradient_of, hold, taking_blame
from cuspear.reference import swr as reference
from cuspear.runtime import memory
from cuspear.runtime.devices import resolve_device
from cuspear.state import State

LAYOUTS = ("bthd", "bhdt")


class SwrGradients(NamedTuple):
    """Each has the shape and the type of its input."""

    a: Array
    u: Array


def swr(
    a: Array,
    u: Array,
    *,
    layout: str = "bthd",
    passes: int = 2,
    state: State | None = None,
    cu_seqlens: Array = None,
    out: Array = None,
) -> Array:
    """y_t = a_t * y_{t-1} + u_t, where each token sees its own block of 16 and the block before.

    With layout "bthd", a is [B,T,H] and u [B,T,H,D]; with "bhdt", a is [B,H,T] and u [B,H,D,T]. The gates a
    are linear, not logarithms, and have the type of u or float32. Sums are float32, rounded once to the type
    of u. With `passes=1` a token sees only its own block.

    `state`, from `swr_state`, is read and updated in place, so a sequence can arrive in any chunks.
    `cu_seqlens` [N+1] splits a batch of 1 into N independent sequences; tokens after the last give 0.
    """
    sums, position = state_arrays("swr", state)
    arrays = {"a": a, "u": u, "sums": sums, "position": position, "cu_seqlens": cu_seqlens}
    return SWR(arrays, out, layout=layout, passes=passes)


@taking_blame
def swr_vjp(
    a: Array,
    u: Array,
    *,
    layout: str = "bthd",
    passes: int = 2,
    state: None = None,
    cu_seqlens: Array = None,
    out: Array = None,
) -> tuple[Array, Callable[[Array], SwrGradients]]:
    """`swr` without a state, and a pullback from the result's gradient to those of a and u.

    The pullback may be called again. It holds the inputs by reference and saves nothing else, so `out` must
    lie apart from them.
    """
    if state is not None:
        raise ValueError("swr_vjp: state must be None, since gradients do not pass through a state")
    held = hold("swr_vjp", out, a=a, u=u)
    y = swr(**held, layout=layout, passes=passes, cu_seqlens=cu_seqlens, out=out)
    like_y = Result(held["u"].shape, held["u"].dtype)

    def pullback(dy: Array) -> SwrGradients:
        arrays = {**held, "dy": gradient_of(like_y, "swr_vjp: dy", dy), "cu_seqlens": cu_seqlens}
        return SwrGradients(*SWR_BACKWARD(arrays, layout=layout, passes=passes))

    return y, pullback


def swr_state(batch: int, heads: int, dim: int = 16, *, dtype: Any = F32, device: str | None = None) -> State:
    """The state of `batch` sequences that have not started, for data of type `dtype`.

    `sums` [batch,2,heads,dim] holds the last output and the sum over the current block alone; it is float32
    unless the data is float64. `position` [batch] counts tokens modulo 16.
    """
    with checks.blaming("swr_state"):
        batch = checks.count("batch", batch, minimum=0)
        shape = batch, 2, checks.count("heads", heads), checks.count("dim", dim)
        wide = compute_type(float_type(dtype))
    device = resolve_device(device)
    return State(sums=memory.zeros(shape, wide, device), position=memory.zeros((batch,), I32, device))


def state_arrays(caller: str, state: State | None) -> tuple[Array, Array]:
    """The `sums` and `position` of an optional state."""
    if state is None:
        return None, None
    try:
        return state.sums, state.position
    except AttributeError:
        got = repr(state) if isinstance(state, State) else type(state).__name__
        raise TypeError(
            f"{caller}: state must come from swr_state or Phalanx.init_state, got {got}"
        ) from None


def check_passes(passes: int) -> None:
    checks.choice("passes", checks.count("passes", passes), (1, 2))


def check_state(sums: Array, position: Array, sequences: int, heads: int, dim: int, data: Array) -> None:
    if sums is not None or position is not None:
        checks.array("state.sums", sums, [sequences, 2, heads, dim], checks.state_types(data))
        checks.array("state.position", position, [sequences], [I32])


def _check(
    a: Array, u: Array, sums: Array, position: Array, cu_seqlens: Array, layout: str, passes: int
) -> Result:
    checks.choice("layout", layout, LAYOUTS)
    check_passes(passes)
    checks.array("u", u, list(layout.upper()))
    size = dict(zip(layout, u.shape, strict=True))
    checks.array("a", a, [size[axis] for axis in layout if axis != "d"], checks.beside(u))
    sequences = checks.sequence_count(cu_seqlens, size["b"], size["t"])
    check_state(sums, position, sequences, size["h"], size["d"], u)
    return Result(u.shape, u.dtype)


def _check_backward(
    a: Array, u: Array, dy: Array, cu_seqlens: Array, layout: str, passes: int
) -> tuple[Result, Result]:
    du = _check(a, u, None, None, cu_seqlens, layout, passes)
    return Result(a.shape, a.dtype), du


SWR = Op("swr", _check, reference.swr, plan_forward, updates=("sums", "position"), indices=("cu_seqlens",))
SWR_BACKWARD = Op("swr_vjp", _check_backward, reference.swr_backward, plan_backward, indices=("cu_seqlens",))
