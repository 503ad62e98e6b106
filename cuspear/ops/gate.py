"""The private ops with which nn.GatedMLP trains: the gate on its own, so that its input can be kept."""

from collections.abc import Callable

from cuspear.dtypes import Array
from cuspear.kernels.linear import plan_gate, plan_gate_backward
from cuspear.ops.checks import Result
from cuspear.ops.dispatch import Op
from cuspear.ops.gradient import gradient_of
from cuspear.reference import linear as reference


def gate_vjp(sums: Array, activation: str) -> tuple[Array, Callable[[Array], Array]]:
    """activation(gate) * up from a row-major [..., (gate, up)], and a pullback to the gradient of that."""
    y = GATE({"sums": sums}, activation=activation)
    like_y = Result(y.shape, y.dtype)

    def pullback(dy: Array) -> Array:
        return GATE_BACKWARD(
            {"sums": sums, "dy": gradient_of(like_y, "GatedMLP: dy", dy)}, activation=activation
        )

    return y, pullback


GATE = Op(
    "GatedMLP",
    lambda sums, activation: Result((*sums.shape[:-1], sums.shape[-1] // 2), sums.dtype),
    reference.gate,
    plan_gate,
)
GATE_BACKWARD = Op(
    "GatedMLP",
    lambda sums, dy, activation: Result(sums.shape, sums.dtype),
    reference.gate_backward,
    plan_gate_backward,
)
