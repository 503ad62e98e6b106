"""What nn.KDA and nn.GatedDeltaNet do between their projections, in stages whose inputs training can keep."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from cuspear.delta_layout import Layout
from cuspear.dtypes import Array, compute_type
from cuspear.kernels.conv import plan_conv
from cuspear.ops import checks
from cuspear.ops.checks import Result
from cuspear.ops.conv_backward import CONV_BACKWARD
from cuspear.ops.dispatch import Op, copy
from cuspear.ops.kda_backward import kda_vjp
from cuspear.ops.linear import linear_vjp
from cuspear.ops.norm_backward import rms_norm_vjp
from cuspear.reference.conv import causal_conv1d_planes
from cuspear.runtime import memory
from cuspear.runtime.plan import Plan
from cuspear.runtime.tensor import Tensor


class MixGradients(NamedTuple):
    projected: Array
    conv_weight: Array
    gate_weights: list[Array]  # Of each half of gate_weight, if there is one.
    A_log: Array
    dt_bias: Array
    norm_weight: Array


def mix_vjp(
    projected: Array,
    conv_weight: Array,
    gate_weight: Array,
    A_log: Array,
    dt_bias: Array,
    norm_weight: Array,
    cu_seqlens: Array,
    layout: Layout,
    lower_bound: float | None,
    eps: float,
) -> tuple[Array, Callable[[Array], MixGradients]]:
    """The op of ops/delta_layer.py without a state. `projected` is row-major."""
    rows, heads, dim = projected.shape[:2], layout.heads, layout.dim
    parts, taps = layout.split(projected), conv_weight[:, 0]
    convolve = KDA_CONVOLVE if layout.low_rank_gates else GATED_DELTANET_CONVOLVE
    q, k, v = convolve({"projected": projected, "weight": taps, "cu_seqlens": cu_seqlens}, layout=layout)
    beta, *head_gate = copy(parts.scalars.transpose(3, 0, 1, 2, 4)).reshape(
        parts.scalars.shape[3], *rows, heads
    )
    if layout.low_rank_gates:
        halves = gate_weight.reshape(2, heads * dim, dim)
        products = [linear_vjp(parts.low_rank[:, :, i], halves[i]) for i in (0, 1)]
        g, gate = (y.reshape(v.shape) for y, _ in products)
    else:
        products, g, gate = [], head_gate[0], _by_token(parts.gate)
    gates: dict[str, Any] = {
        "A_log": A_log,
        "dt_bias": dt_bias.reshape(g.shape[2:]),
        "lower_bound": lower_bound,
    }
    o, pull_kda = kda_vjp(
        q, k, v, g, beta, normalize_qk=True, beta_sigmoid=True, cu_seqlens=cu_seqlens, **gates
    )
    z, pull_norm = rms_norm_vjp(
        o.reshape(gate.shape), norm_weight, eps=eps, gate=gate, gate_activation=layout.gate_activation
    )

    def pullback(dz: Array) -> MixGradients:
        dprojected = _with_zero_padding(projected, layout)
        dparts = layout.split(dprojected)
        dgate = None if layout.low_rank_gates else _by_token(dparts.gate)
        dnorm = pull_norm._fused(dz.reshape(gate.shape), dgate=dgate)
        d = pull_kda(dnorm.x.reshape(v.shape))
        for index, gradient in enumerate((d.beta, d.g)[: dparts.scalars.shape[3]]):
            target = dparts.scalars[..., index, :]
            copy(gradient.reshape(target.shape), out=target)
        dhalves = []
        for index, (y, pull) in enumerate(products):
            dproduct = pull((d.g, dnorm.gate)[index].reshape(y.shape))
            copy(dproduct.x, out=dparts.low_rank[:, :, index])
            dhalves.append(dproduct.weight)
        dtaps = _convolve_backward(projected, taps, cu_seqlens, layout, (d.q, d.k, d.v), dprojected)
        return MixGradients(dprojected, dtaps[:, None], dhalves, d.A_log, d.dt_bias.ravel(), dnorm.weight)

    return z.reshape(*rows, heads * dim), pullback


def _by_token(x: Array) -> Array:
    return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])


def _with_zero_padding(projected: Array, layout: Layout) -> Array:
    """Room for the gradient of `projected`, of which only the unused columns are written."""
    device = memory.device_of(projected)
    dprojected = memory.empty(projected.shape, projected.dtype, device)
    if (padding := dprojected[..., layout.scalar_columns.stop :]).size:
        copy(memory.zeros(padding.shape, padding.dtype, device), out=padding)
    return dprojected


def _planes(projected: Any, layout: Layout) -> list[Any]:
    """Views of q, k and v as [B, T, key head, channel]."""
    q, k, v = layout.split(projected)[:3]
    return [q, k, v.reshape(*v.shape[:3], layout.group * layout.dim)]


def _convolve_backward(
    projected: Array,
    taps: Array,
    cu_seqlens: Array,
    layout: Layout,
    dys: tuple[Array, ...],
    dprojected: Array,
) -> Array:
    """Write the gradients of q, k and v into `dprojected`, and return that of the taps."""
    dtaps, end = memory.empty(taps.shape, compute_type(projected.dtype), memory.device_of(taps)), 0
    for x, dx, dy in zip(_planes(projected, layout), _planes(dprojected, layout), dys, strict=True):
        start, end = end, end + x.shape[2] * x.shape[3]
        arrays = {"x": x, "weight": taps[start:end], "dy": dy.reshape(*x.shape[:2], end - start), "dx": dx}
        arrays |= {"cu_seqlens": cu_seqlens, "bias": None, "state": None, "dfinal": None}
        CONV_BACKWARD(arrays, dtaps[start:end], activation="silu")
    return dtaps


def _check(projected: Array, weight: Array, cu_seqlens: Array, layout: Layout) -> tuple[Result, ...]:
    checks.array("conv_weight", weight, [layout.conv_channels, "W"], [compute_type(projected.dtype)])
    rows = projected.shape[:2]
    checks.sequence_count(cu_seqlens, *rows)
    counts = layout.key_heads, layout.key_heads, layout.heads
    return tuple(Result((*rows, count, layout.dim), projected.dtype) for count in counts)


def _reference(projected: Array, weight: Array, cu_seqlens: Array, layout: Layout) -> list[Array]:
    xs = [x.reshape(*x.shape[:2], x.shape[2] * x.shape[3]) for x in _planes(projected, layout)]
    ys = causal_conv1d_planes(xs, weight, None, None, cu_seqlens, "silu")
    return [y.reshape(*y.shape[:2], y.shape[2] // layout.dim, layout.dim) for y in ys]


def _plan(plan: Plan, *ys: Tensor, projected: Tensor, layout: Layout, **others: Any) -> None:
    flat = [y.reshape(*y.shape[:2], y.shape[2] * y.shape[3]) for y in ys]
    plan_conv(plan, flat, _planes(projected, layout), bias=None, state=None, activation="silu", **others)


KDA_CONVOLVE = Op("KDA", _check, _reference, _plan, indices=("cu_seqlens",))
GATED_DELTANET_CONVOLVE = replace(KDA_CONVOLVE, name="GatedDeltaNet")
