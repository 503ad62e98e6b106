"""The private ops of nn.Phalanx: its three gates, its recurrence and its skip, on the packed projection.

Their errors carry the layer's name, since that is what the user called.
"""

from collections.abc import Callable

from cuspear.dtypes import Array
from cuspear.kernels.phalanx import plan_mix, plan_mix_backward, plan_project_and_mix
from cuspear.ops import checks
from cuspear.ops.checks import Result
from cuspear.ops.dispatch import Op
from cuspear.ops.gradient import gradient_of
from cuspear.ops.swr import check_passes, check_state, state_arrays
from cuspear.phalanx_layout import Widths
from cuspear.reference import phalanx as reference
from cuspear.state import State

__all__ = ["Widths", "mix", "mix_vjp", "project_and_mix"]


def mix(
    projected: Array, widths: Widths, *, passes: int = 2, state: State | None = None, cu_seqlens: Array = None
) -> Array:
    """z = c * swr(sigmoid(a), sigmoid(b) * v) + v, from the column ranges of `projected` [B,T,total]."""
    sums, position = state_arrays("Phalanx", state)
    arrays = {"projected": projected, "sums": sums, "position": position, "cu_seqlens": cu_seqlens}
    return MIX(arrays, widths=widths, passes=passes)


def mix_vjp(
    projected: Array, widths: Widths, *, passes: int = 2, cu_seqlens: Array = None
) -> tuple[Array, Callable[[Array], Array]]:
    """`mix` without a state, and a pullback from the gradient of z to that of `projected`."""
    z = mix(projected, widths, passes=passes, cu_seqlens=cu_seqlens)
    like_z = Result(z.shape, z.dtype)

    def pullback(dz: Array) -> Array:
        dz = gradient_of(like_z, "Phalanx: dz", dz)
        arrays = {"projected": projected, "dz": dz, "cu_seqlens": cu_seqlens}
        return MIX_BACKWARD(arrays, widths=widths, passes=passes)

    return z, pullback


def project_and_mix(
    x: Array,
    weight: Array,
    bias: Array,
    widths: Widths,
    *,
    passes: int = 2,
    state: State | None = None,
    cu_seqlens: Array = None,
) -> Array:
    """mix(linear(x, weight, bias)), for when no pullback will need the projection."""
    sums, position = state_arrays("Phalanx", state)
    return PROJECT_AND_MIX(
        {
            "x": x,
            "weight": weight,
            "bias": bias,
            "sums": sums,
            "position": position,
            "cu_seqlens": cu_seqlens,
        },
        widths=widths,
        passes=passes,
    )


def _check_mix(
    projected: Array, sums: Array, position: Array, cu_seqlens: Array, widths: Widths, passes: int
) -> Result:
    checks.array("projected", projected, ["B", "T", widths.total])
    return _check_sequences(projected, sums, position, cu_seqlens, widths, passes)


def _check_mix_backward(
    projected: Array, dz: Array, cu_seqlens: Array, widths: Widths, passes: int
) -> Result:
    _check_mix(projected, None, None, cu_seqlens, widths, passes)
    return Result(projected.shape, projected.dtype)


def _check_project_and_mix(
    x: Array,
    weight: Array,
    bias: Array,
    sums: Array,
    position: Array,
    cu_seqlens: Array,
    widths: Widths,
    passes: int,
) -> Result:
    checks.array("weight", weight, [widths.total, "dim"])
    checks.array("bias", bias, [widths.total], checks.beside(weight))
    checks.array("x", x, ["B", "T", weight.shape[1]], [weight.dtype])
    return _check_sequences(x, sums, position, cu_seqlens, widths, passes)


def _check_sequences(
    data: Array, sums: Array, position: Array, cu_seqlens: Array, widths: Widths, passes: int
) -> Result:
    check_passes(passes)
    batch, tokens, _ = data.shape
    sequences = checks.sequence_count(cu_seqlens, batch, tokens)
    check_state(sums, position, sequences, widths.heads, widths.head_dim, data)
    return Result((batch, tokens, widths.heads * widths.head_dim), data.dtype)


_STATE, _INDICES = ("sums", "position"), ("cu_seqlens",)
MIX = Op("Phalanx", _check_mix, reference.mix, plan_mix, updates=_STATE, indices=_INDICES)
MIX_BACKWARD = Op("Phalanx", _check_mix_backward, reference.mix_backward, plan_mix_backward, indices=_INDICES)
PROJECT_AND_MIX = Op(
    "Phalanx",
    _check_project_and_mix,
    reference.project_and_mix,
    plan_project_and_mix,
    updates=_STATE,
    indices=_INDICES,
)
