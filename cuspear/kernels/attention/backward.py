"""Plans for the gradients of flash attention."""

from typing import Any

from cuspear.runtime.plan import Plan
from cuspear.runtime.tensor import Tensor


def plan_backward(plan: Plan, dq: Tensor, dk: Tensor, dv: Tensor, **arguments: Any) -> None:
    raise NotImplementedError("flash_attention_vjp has no GPU kernels yet")
