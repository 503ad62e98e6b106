"""Plans for the gradients of the delta rule."""

from typing import Any

from cuspear.runtime.plan import Plan
from cuspear.runtime.tensor import Tensor


def plan_kda_backward(plan: Plan, *results: Tensor | None, **arguments: Any) -> None:
    raise NotImplementedError("kda_vjp runs on the CPU only")
