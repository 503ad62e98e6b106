"""The gradients of the delta rule."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from cuspear.dtypes import Array, compute_type
from cuspear.kernels.kda.backward import plan_kda_backward
from cuspear.ops import checks
from cuspear.ops.checks import Result
from cuspear.ops.dispatch import Op, copy
from cuspear.ops.gradient import final_gradient, gradient_of, hold, taking_blame
from cuspear.ops.kda import KDA
from cuspear.reference.kda_backward import kda_backward

PER_TOKEN = ("q", "k", "v", "g", "beta")
TARGETS = tuple(f"d{name}" for name in PER_TOKEN)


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
        return self._into({}, dy, dstate)

    def _into(self, targets: Mapping[str, Array], dy: Array, dstate: Array = None) -> KdaGradients:
        """For layers: any of the gradients of q, k, v, g and beta go to `targets`, by those names.

        A target has the shape and the type of its input, and lies apart from dy, the inputs and the others.
        """
        v = self._arrays["v"]
        dy = gradient_of(Result(v.shape, v.dtype), "kda_vjp: dy", dy)
        arrays = {
            **self._arrays,
            "dy": dy,
            "dstate": final_gradient("kda_vjp", self._arrays["state"], v, dstate),
        }
        arrays |= {f"d{name}": targets.get(name) for name in PER_TOKEN}
        return KdaGradients(*KDA_BACKWARD(arrays, **self._options))._replace(**targets)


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
    targets = [arguments.pop(name) for name in TARGETS]
    output = KDA.check(**arguments)
    assert isinstance(output, Result)
    state = arguments["state"]

    results: list[Result | None] = []
    for name, target in zip(PER_TOKEN, targets, strict=True):
        x = arguments[name]
        if target is not None:
            checks.array(f"d{name}", target, x.shape, [x.dtype])
        results.append(Result(x.shape, x.dtype) if target is None else None)
    for x in arguments["A_log"], arguments["dt_bias"]:
        results.append(None if x is None else Result(x.shape, compute_type(output.dtype)))
    return *results, None if state is None else Result(state.shape, state.dtype)


def _reference(**arguments: Any) -> tuple[Array, ...]:
    targets = [arguments.pop(name) for name in TARGETS]
    gradients = kda_backward(**arguments)
    for target, gradient in zip(targets, gradients, strict=False):
        if target is not None:
            target[...] = gradient
    return gradients


KDA_BACKWARD = Op("kda_vjp", _check, _reference, plan_kda_backward, updates=TARGETS, indices=("cu_seqlens",))
