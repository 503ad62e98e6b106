"""The gradients of the delta rule."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from cuspear.dtypes import Array, compute_type
from cuspear.kernels.kda.backward import plan_kda_backward
from cuspear.ops.checks import Result
from cuspear.ops.dispatch import Op, copy
from cuspear.ops.gradient import final_gradient, gradient_of, hold, taking_blame
from cuspear.ops.kda import KDA
from cuspear.reference.kda_backward import kda_backward

PER_TOKEN = ("q", "k", "v", "g", "beta")


class KdaGradients(NamedTuple):
    """Each has the shape and the type of its input, but those of A_log and dt_bias are float32."""

    q: Array
    k: Array
    v: Array
    g: Array
    beta: Array
    A_log: Array
    dt_bias: Array
    state: Array


@dataclass(frozen=True)
class KdaPullback:
    """The inputs of one call of `kda`, with a copy of its state on entry."""

    _arrays: dict[str, Array]
    _options: dict[str, Any]

    def __call__(self, dy: Array, dstate: Array = None) -> KdaGradients:
        v = self._arrays["v"]
        dy = gradient_of(Result(v.shape, v.dtype), "kda_vjp: dy", dy)
        dstate = final_gradient("kda_vjp", self._arrays["state"], v, dstate)
        return KdaGradients(*KDA_BACKWARD({**self._arrays, "dy": dy, "dstate": dstate}, **self._options))


@taking_blame
def kda_vjp(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    beta_sigmoid: bool = False,
    A_log: Array = None,
    dt_bias: Array = None,
    lower_bound: float | None = None,
    state: Array = None,
    cu_seqlens: Array = None,
    out: Array = None,
) -> tuple[Array, KdaPullback]:
    """`kda`, and a pullback to the gradients of q, k, v, g, beta, A_log, dt_bias and the state on entry.

    `pullback(dy)` takes the result's gradient, and `pullback(dy, dstate)` also that of the final state. It
    may be called again. It holds the inputs by reference and saves only a copy of the state, so `out` must
    lie apart from them.
    """
    held = hold("kda_vjp", out, q=q, k=k, v=v, g=g, beta=beta, A_log=A_log, dt_bias=dt_bias, state=state)
    options = {
        "scale": scale,
        "normalize_qk": normalize_qk,
        "beta_sigmoid": beta_sigmoid,
        "lower_bound": lower_bound,
    }
    held["cu_seqlens"] = cu_seqlens
    entry = None if state is None else copy(held["state"])
    return KDA(held, out, **options), KdaPullback({**held, "state": entry}, options)


def _check(dy: Array, dstate: Array, **arguments: Any) -> tuple[Result | None, ...]:
    output = KDA.check(**arguments)
    assert isinstance(output, Result)
    state = arguments["state"]

    results: list[Result | None] = [
        Result(arguments[name].shape, arguments[name].dtype) for name in PER_TOKEN
    ]
    for x in arguments["A_log"], arguments["dt_bias"]:
        results.append(None if x is None else Result(x.shape, compute_type(output.dtype)))
    return *results, None if state is None else Result(state.shape, state.dtype)


KDA_BACKWARD = Op("kda_vjp", _check, kda_backward, plan_kda_backward, indices=("cu_seqlens",))
