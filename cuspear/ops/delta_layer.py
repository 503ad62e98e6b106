"""The private op of nn.KDA and nn.GatedDeltaNet: all that lies between their projections.

Its errors carry the layer's name, since that is what the user called.
"""

from cuspear.delta_layout import Layout
from cuspear.dtypes import Array
from cuspear.kernels.kda.layer import plan_mix
from cuspear.ops import checks
from cuspear.ops.checks import Result
from cuspear.ops.dispatch import Op
from cuspear.ops.kda import check_lower_bound
from cuspear.ops.norm import check_eps
from cuspear.reference import delta_layer as reference


def _check(
    projected: Array,
    conv_weight: Array,
    gate_weight: Array,
    A_log: Array,
    dt_bias: Array,
    norm_weight: Array,
    conv_state: Array,
    state: Array,
    cu_seqlens: Array,
    layout: Layout,
    lower_bound: float | None,
    eps: float,
) -> Result:
    checks.array("projected", projected, ["B", "T", layout.total])
    (batch, tokens, _), heads, dim = projected.shape, layout.heads, layout.dim
    wide = checks.state_types(projected)
    checks.array("conv_weight", conv_weight, [layout.conv_channels, 1, "W"], wide)
    if layout.low_rank_gates:
        checks.array("gate_weight", gate_weight, [2 * heads * dim, dim], [projected.dtype])
    checks.array("A_log", A_log, [heads], wide)
    checks.array("dt_bias", dt_bias, [heads * dim if layout.low_rank_gates else heads], wide)
    checks.array("norm_weight", norm_weight, [dim], [projected.dtype])
    check_lower_bound(lower_bound)
    check_eps(eps)
    sequences = checks.sequence_count(cu_seqlens, batch, tokens)
    if conv_state is not None or state is not None:
        checks.array(
            "state.conv", conv_state, [sequences, layout.conv_channels, conv_weight.shape[2] - 1], wide
        )
        checks.array("state.recurrent", state, [sequences, heads, dim, dim], wide)
    return Result((batch, tokens, heads * dim), projected.dtype)


def _op(name: str) -> Op:
    return Op(name, _check, reference.mix, plan_mix, updates=("conv_state", "state"), indices=("cu_seqlens",))


KDA_MIX, GATED_DELTANET_MIX = _op("KDA"), _op("GatedDeltaNet")
