"""The plan that walks the delta rule a token at a time."""

from cuspear.kernels.kda.inputs import Inputs
from cuspear.runtime.plan import Plan
from cuspear.runtime.tensor import Tensor


def plan_recurrent(plan: Plan, out: Tensor, inputs: Inputs) -> None:
    raise NotImplementedError
