"""Plans for what nn.KDA and nn.GatedDeltaNet do between their projections. A decode step is one launch."""

from dataclasses import dataclass
from typing import Any

from cuspear.delta_layout import Layout, Parts
from cuspear.kernels.conv import plan_conv
from cuspear.kernels.copy import plan_copy, staged_input
from cuspear.kernels.divisor import divisor
from cuspear.kernels.gemm import Product, plan_product
from cuspear.kernels.gemm.product import ACTIVATION_TYPES
from cuspear.kernels.kda import plan_kda
from cuspear.kernels.kda.inputs import Inputs
from cuspear.kernels.kda.recurrent import Tile, known_strides
from cuspear.kernels.norm import plan_rms_norm
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan
from cuspear.runtime.tensor import Tensor

STEP_DIMS = (64, 128)


@dataclass(frozen=True)
class _Call:
    conv_weight: Tensor
    gate_weight: Tensor | None
    A_log: Tensor
    dt_bias: Tensor
    norm_weight: Tensor
    conv_state: Tensor | None
    state: Tensor | None
    cu_seqlens: Tensor | None
    layout: Layout
    lower_bound: float | None
    eps: float

    def gate_arguments(self) -> dict[str, Any]:
        """The arguments of `plan_kda` that turn raw projections into decays and strengths."""
        layout = self.layout
        return {
            "A_log": self.A_log,
            "dt_bias": self.dt_bias.reshape(layout.heads, layout.dim)
            if layout.low_rank_gates
            else self.dt_bias,
            "state": self.state,
            "cu_seqlens": self.cu_seqlens,
            "scale": layout.dim**-0.5,
            "normalize_qk": True,
            "beta_sigmoid": True,
            "lower_bound": self.lower_bound,
        }

    def gate_weights(self) -> Tensor:
        """[g or gate, head and channel, rank]"""
        assert self.gate_weight is not None
        return self.gate_weight.reshape(2, -1, self.layout.dim)


def plan_mix(plan: Plan, z: Tensor, *, projected: Tensor, **arguments: Any) -> None:
    if z.size == 0:
        return
    call = _Call(**arguments)
    parts = call.layout.split(projected)
    is_step = z.shape[1] == 1 and call.state is not None and call.cu_seqlens is None
    if is_step and call.layout.dim in STEP_DIMS:
        _plan_step(plan, z, parts, call)
    else:
        _plan_in_stages(plan, z, parts, call)


def _plan_in_stages(plan: Plan, z: Tensor, parts: Parts, call: _Call) -> None:
    layout, rows = call.layout, z.shape[:2]
    xs = [parts.q, parts.k, parts.v.reshape(*rows, layout.key_heads, -1)]
    ys = [plan.empty((*rows, x.shape[2] * x.shape[3]), z.dtype) for x in xs]
    carried = {"state": call.conv_state, "cu_seqlens": call.cu_seqlens}
    plan_conv(plan, ys, xs, weight=call.conv_weight[:, 0], bias=None, activation="silu", **carried)
    q, k, v = (y.reshape(*rows, -1, layout.dim) for y in ys)

    scalars = parts.scalars.transpose(3, 0, 1, 2, 4)
    if not scalars.can_reshape(-1, *rows, layout.heads):
        scalars, interleaved = plan.empty(scalars.shape, z.dtype), scalars
        plan_copy(plan, scalars, interleaved)
    scalars = scalars.reshape(-1, *rows, layout.heads)
    if layout.low_rank_gates:
        g, gate = _projected_gates(plan, parts, call)
        g = g.reshape(*v.shape)
    else:
        g, gate = scalars[1], parts.gate

    o = plan.empty(v.shape, z.dtype)
    plan_kda(plan, o, q=q, k=k, v=v, g=g, beta=scalars[0], **call.gate_arguments())
    z, o = z.reshape(*gate.shape), o.reshape(*gate.shape)
    activation = layout.gate_activation
    plan_rms_norm(plan, z, x=o, weight=call.norm_weight, gate=gate, eps=call.eps, gate_activation=activation)


def _projected_gates(plan: Plan, parts: Parts, call: _Call) -> tuple[Tensor, Tensor]:
    """g and gate, shaped like `parts.v`, from one batched product."""
    inputs, weights = parts.low_rank.reshape(-1, 2, call.layout.dim).swapaxes(0, 1), call.gate_weights()
    gates = plan.empty((2, inputs.shape[1], weights.shape[1]), inputs.dtype)
    plan_product(plan, Product(gates, inputs, weights))
    return gates[0].reshape(*parts.v.shape), gates[1].reshape(*parts.v.shape)


def _plan_step(plan: Plan, z: Tensor, parts: Parts, call: _Call) -> None:
    layout, batch = call.layout, z.shape[0]
    is_busy = batch * layout.heads > 6 * plan.target.sm_count
    # Both have every column, in 2 x dim threads. In the first, as in `streaming_tile`, warps take whole rows.
    tile = Tile(layout.dim // 16, 1, layout.dim // 4) if is_busy else Tile(2, layout.dim // 32)
    # For a few waves of blocks, reading each head's weights from L2 costs less than a launch.
    projects_gates = layout.low_rank_gates and not is_busy
    gate_weight = Tensor.absent(3, z.dtype)
    if projects_gates:
        gate_weight = staged_input(plan, call.gate_weights(), _is_row_major)
        low_rank = staged_input(plan, parts.low_rank, Tensor.is_vectorized)
        g, gate = (low_rank[:, :, None, None, index] for index in (0, 1))
    elif layout.low_rank_gates:
        g, gate = _projected_gates(plan, parts, call)
    else:
        g, gate = parts.scalars[..., 1, :, None], parts.gate

    tensors = {"q": parts.q[..., None, :], "k": parts.k[..., None, :], "v": parts.v, "g": g}
    tensors = {name: tensor[:, 0] for name, tensor in tensors.items()}
    beta = parts.scalars[:, 0, :, 0]
    inputs = Inputs(**tensors, beta=beta, **call.gate_arguments())
    kernel = Kernel(
        "kda/layer_step.cuh",
        "kda::layer_step",
        **inputs.options(),
        **tile.options(),
        StateStrides=known_strides(call.state),
        kGroup=layout.group,
        kWidth=call.conv_weight.shape[-1],
        Activation=ACTIVATION_TYPES[layout.gate_activation],
        kProjectsGates=projects_gates,
    )
    plan.launch(
        kernel,
        grid=batch * layout.key_heads,
        block=tile.threads,
        **tensors,
        gate=gate[:, 0],
        beta=beta,
        gate_weight=gate_weight,
        conv_weight=call.conv_weight[:, 0],
        norm_weight=call.norm_weight,
        conv_state=call.conv_state,
        state=call.state,
        y=z.reshape(batch, layout.heads, layout.dim),
        activations=inputs.activations(),
        key_heads=divisor(layout.key_heads),
        eps=float(call.eps),
    )


def _is_row_major(weights: Tensor) -> bool:
    return weights.is_vectorized() and weights.strides[-2] == weights.shape[-1]
