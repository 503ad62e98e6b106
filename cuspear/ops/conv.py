"""The short causal convolution, of one input or of several in one launch."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from cuspear.dtypes import Array
from cuspear.kernels.conv import plan_conv
from cuspear.kernels.copy import staged_output
from cuspear.ops import checks
from cuspear.ops.checks import Result
from cuspear.ops.dispatch import Op
from cuspear.reference import conv as reference
from cuspear.runtime import memory
from cuspear.runtime.plan import Plan
from cuspear.runtime.tensor import Tensor

MAX_WIDTH = 9
MAX_PLANES = 8
ACTIVATIONS = (None, "silu")

# An Op takes its arrays by name, so each plane gets one.
_INPUTS = tuple(f"xs[{index}]" for index in range(MAX_PLANES))
_OUTPUTS = tuple(f"out[{index}]" for index in range(MAX_PLANES))


def causal_conv1d(
    x: Array,
    weight: Array,
    bias: Array = None,
    *,
    activation: str | None = None,
    state: Array = None,
    cu_seqlens: Array = None,
    out: Array = None,
) -> Array:
    """y[t] = activation(bias + sum over j of weight[:, j] * x[t + j - (W - 1)]), for each channel alone.

    x is [B,T,C], weight [C,W] with W from 1 to 9, and bias [C]. `activation` is None or "silu". Sums are
    float32, rounded once to the type of x.

    `state` [B,C,W-1], in float32 or the type of x, holds the last W - 1 inputs, oldest first. It is read and
    updated in place, so a sequence can arrive in any chunks and gives the same bits.
    `cu_seqlens` [N+1] splits a batch of 1 into N independent sequences; tokens after the last give 0.
    """
    arrays = {"x": x, "weight": weight, "bias": bias, "state": state, "cu_seqlens": cu_seqlens}
    return CONV(arrays, out, activation=activation)


def causal_conv1d_planes(
    xs: Sequence[Array],
    weight: Array,
    bias: Array = None,
    *,
    activation: str | None = None,
    state: Array = None,
    cu_seqlens: Array = None,
    out: Sequence[Array] | None = None,
) -> tuple[Array, ...]:
    """`causal_conv1d` of up to 8 inputs [B,T,C_i] in one launch, with the same bits as separate calls.

    `weight`, `bias` and `state` stack the channels of all planes in order. `out` has an array for each plane.
    """
    if not isinstance(xs, list | tuple):
        raise TypeError(
            f"causal_conv1d_planes: xs must be a list or tuple of arrays, got {type(xs).__name__}"
        )
    if not 1 <= len(xs) <= MAX_PLANES:
        raise ValueError(f"causal_conv1d_planes: xs must hold 1 to {MAX_PLANES} arrays, got {len(xs)}")
    arrays = dict(
        zip(_INPUTS, xs, strict=False), weight=weight, bias=bias, state=state, cu_seqlens=cu_seqlens
    )
    if out is None:
        ys = _planes_op(len(xs))(arrays, activation=activation)
        return ys if len(xs) > 1 else (ys,)

    if not isinstance(out, list | tuple) or len(out) != len(xs):
        got = len(out) if isinstance(out, list | tuple) else type(out).__name__
        raise ValueError(f"causal_conv1d_planes: out must be a list or tuple of {len(xs)} arrays, got {got}")
    targets = {name: _adopt(name, y) for name, y in zip(_OUTPUTS, out, strict=False)}
    sources = [_adopt(name, x) for name, x in arrays.items() if x is not None and name != "cu_seqlens"]
    overlaps = any(
        type(x) is type(y) and np.may_share_memory(x, y) for x in sources for y in targets.values()
    )
    _planes_into_op(len(xs))(arrays | targets, activation=activation, overlaps=overlaps)
    return tuple(out)


def check_width(name: str, width: int) -> None:
    if not 1 <= width <= MAX_WIDTH:
        raise ValueError(f"{name} must be from 1 to {MAX_WIDTH}, got {width}")


def _adopt(name: str, value: Any) -> Array:
    return memory.adopt(value, f"causal_conv1d_planes: {name}")


def _check_planes(
    xs: dict[str, Array], weight: Array, bias: Array, state: Array, cu_seqlens: Array, activation: str | None
) -> tuple[Result, ...]:
    (name, first), *others = xs.items()
    checks.array(name, first, ["B", "T", "C"])
    batch, tokens, _ = first.shape
    for name, x in others:
        checks.array(name, x, [batch, tokens, "C"], [first.dtype])
    channels = sum(x.shape[-1] for x in xs.values())
    checks.array("weight", weight, [channels, "W"], checks.beside(first))
    check_width("weight's width W", weight.shape[1])
    if bias is not None:
        checks.array("bias", bias, [channels], checks.beside(first))
    checks.choice("activation", activation, ACTIVATIONS)
    sequences = checks.sequence_count(cu_seqlens, batch, tokens)
    if state is not None:
        checks.array("state", state, [sequences, channels, weight.shape[1] - 1], checks.beside(first))
    return tuple(Result(x.shape, x.dtype) for x in xs.values())


def _taken(names: Sequence[str], arguments: dict[str, Any]) -> dict[str, Any]:
    """Remove `names` from `arguments` and return them."""
    return {name: arguments.pop(name) for name in names}


@functools.cache
def _planes_op(count: int) -> Op:
    """The Op that returns `count` new planes."""
    inputs = _INPUTS[:count]

    def check(**arguments: Any) -> tuple[Result, ...]:
        return _check_planes(_taken(inputs, arguments), **arguments)

    def compute(**arguments: Any) -> Any:
        ys = reference.causal_conv1d_planes([*_taken(inputs, arguments).values()], **arguments)
        return ys if count > 1 else ys[0]

    def plan(plan: Plan, *ys: Tensor, **arguments: Any) -> None:
        plan_conv(plan, ys, [*_taken(inputs, arguments).values()], **arguments)

    return Op("causal_conv1d_planes", check, compute, plan, updates=("state",), indices=("cu_seqlens",))


@functools.cache
def _planes_into_op(count: int) -> Op:
    """The Op that writes `count` given planes, through scratch if one `overlaps` an input."""
    fresh, inputs, outputs = _planes_op(count), _INPUTS[:count], _OUTPUTS[:count]

    def check(overlaps: bool, **arguments: Any) -> tuple[None]:
        targets = _taken(outputs, arguments)
        results = _check_planes(_taken(inputs, arguments), **arguments)
        for (name, y), result in zip(targets.items(), results, strict=True):
            checks.array(name, y, result.shape, [result.dtype])
        return (None,)

    def compute(overlaps: bool, **arguments: Any) -> None:
        targets = _taken(outputs, arguments)
        ys = reference.causal_conv1d_planes([*_taken(inputs, arguments).values()], **arguments)
        for target, y in zip(targets.values(), ys, strict=True):
            target[...] = y

    def plan(plan: Plan, _: None, overlaps: bool, **arguments: Any) -> None:
        with contextlib.ExitStack() as stack:
            targets = _taken(outputs, arguments).values()
            ys = [stack.enter_context(staged_output(plan, y, lambda _: not overlaps)) for y in targets]
            fresh.plan(plan, *ys, **arguments)

    return Op(fresh.name, check, compute, plan, updates=("state", *outputs), indices=fresh.indices)


CONV = Op(
    "causal_conv1d",
    check=lambda x, **others: _check_planes({"x": x}, **others),
    reference=reference.causal_conv1d,
    plan=lambda plan, y, x, **others: plan_conv(plan, [y], [x], **others),
    updates=("state",),
    indices=("cu_seqlens",),
)
