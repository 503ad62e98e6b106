"""Checking a sequence mixer's gradients, streaming and packing against its own plain call in float64."""

import contextlib
import copy
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from cuspear.arrays import Seed, asarray, asnumpy, random_generator
from cuspear.dtypes import BF16, F16, F32, F64, FLOATS, Array, compute_type
from cuspear.nn.layer import Layer
from cuspear.nn.parameters import Tensors
from cuspear.ops import checks
from cuspear.testing.oracle import explain

# The RMS error over the RMS value, after all the roundings of a layer.
TOLERANCES = {BF16: 0.05, F16: 0.01, F32: 1e-3, F64: 1e-9}
SLOPE_TOLERANCE = 1e-5
STEPS = (1e-6, 1e-8)  # The second is for when the first crosses a kink.
FEW_VALUES, MORE_DRAWS = 32, 4
BATCH, MIN_TOKENS = 2, 8
Y, DX = "the result", "the gradient of x"


def check_layer(
    layer: Layer, *, dim: int | None = None, tokens: int = 83, tolerance: float | None = None, rng: Seed = 0
) -> None:
    """Raise an AssertionError that says what is wrong, unless `layer` keeps the contract of a sequence mixer.

    On a float64 copy on the CPU, the gradients must agree with finite differences. The layer itself, in its
    own type and on its own device, must agree with that copy. Both must give the same result in chunks
    through a state, and the same results and gradients for packed sequences as for separate ones.

    The input is random, [2, tokens, dim], and `dim` defaults to `layer.dim`. `tolerance` is the layer's
    largest RMS error over the RMS value, and by default follows its type. The layer is not changed.
    """
    with checks.blaming("check_layer"):
        if not isinstance(layer, Layer):
            raise TypeError(f"layer must be a cs.nn.Layer, got {type(layer).__name__}")
        dim = checks.count(
            "dim, which defaults to layer.dim,", getattr(layer, "dim", None) if dim is None else dim
        )
        tokens, generator = checks.count("tokens", tokens, MIN_TOKENS), random_generator(rng)
        tolerance = (
            TOLERANCES[np.dtype(layer.dtype)] if tolerance is None else checks.scalar("tolerance", tolerance)
        )
    x, dy = generator.standard_normal((2, BATCH, tokens, dim)).astype(layer.dtype).astype(F64)

    exact = _Subject(_float64_copy(layer), TOLERANCES[F64], {})
    with exact.checking("gradients"):
        wanted = exact.train(x, dy)
        exact.compare({Y: wanted[Y]}, {Y: exact.call(x)}, "vjp's differs from the call's")
        _check_slopes(exact, x, dy, wanted, generator)
        usual_sizes = _usual_sizes(exact, x, generator)
    own = _Subject(layer, tolerance, usual_sizes)
    with own.checking("precision"):
        own.compare({Y: own.call(x)}, {Y: wanted[Y]}, "the call differs from float64")
        own.compare(own.train(x, dy), wanted, "vjp differs from float64")
    for subject in exact, own:
        with subject.checking("streaming"):
            _check_streaming(subject, x, wanted[Y])
    _check_packing(exact, own, x[:1], dy[:1])


class _Subject:
    """A layer that takes and gives float64 NumPy arrays, whatever its own type and device."""

    def __init__(self, layer: Any, tolerance: float, usual_sizes: dict[str, float]) -> None:
        self.layer, self.tolerance, self.usual_sizes = layer, tolerance, usual_sizes

    @contextlib.contextmanager
    def checking(self, what: str) -> Iterator[None]:
        layer = self.layer
        place = (
            f"{type(layer).__name__} fails the check of {what}, in {np.dtype(layer.dtype)} on {layer.device}"
        )
        try:
            yield
        except Exception as error:
            raise AssertionError(
                f"{place}: {error if isinstance(error, _Fault) else explain(error)}"
            ) from error

    def call(self, x: Array, **options: Any) -> Array:
        return _fetched(Y, self.layer(self._placed(x), **options), x.shape, self.layer.dtype)

    def train(self, x: Array, dy: Array, **options: Any) -> Tensors:
        """The result, and the gradients from a second call of the pullback, which must allow that."""
        dtype, parameters, inputs = (
            self.layer.dtype,
            self.layer.state_dict(),
            (self._placed(x), self._placed(dy)),
        )
        y, pullback = self.layer.vjp(inputs[0], **options)
        pullback(inputs[1])
        if not np.array_equal([asnumpy(array) for array in inputs], [x, dy]):
            raise _Fault("vjp or its pullback overwrites its argument")
        dx, grads = pullback(inputs[1])
        if names := sorted(grads.keys() ^ parameters.keys()):
            raise _Fault(
                f"grads must be keyed like state_dict(), but only one of them has {', '.join(names)}"
            )
        fetched = {Y: _fetched(Y, y, x.shape, dtype), DX: _fetched(DX, dx, x.shape, dtype)}
        for name, parameter in parameters.items():
            label = _gradient_label(name)
            fetched[label] = _fetched(label, grads[name], parameter.shape, compute_type(dtype))
        return fetched

    def compare(self, got: Tensors, wanted: Tensors, fault: str) -> None:
        sizes = {name: max(_rms(x), self.usual_sizes.get(name, 0.0)) for name, x in wanted.items()}
        largest, reports = max(sizes.values()), []
        for name, size in sizes.items():
            # What is zero but for rounding, such as the gradient of a bias on attention's keys, has no scale.
            scale = size if size > TOLERANCES[F64] * largest else largest
            if (error := _rms(got[name] - wanted[name])) > self.tolerance * scale:
                reports.append(f"{name} by {error / (scale or 1):.2g}")
        if reports:
            raise _Fault(f"{fault}: {', '.join(reports)} of its RMS value, over {self.tolerance:.2g}")

    def _placed(self, x: Array) -> Array:
        return asarray(x.copy(), dtype=self.layer.dtype, device=self.layer.device)


class _Fault(Exception):
    """A broken promise, as opposed to an exception from within the layer."""


def _float64_copy(layer: Layer) -> Layer:
    arrays = [parameter.array for parameter in layer._parameters()]
    copies = {id(x): asnumpy(x, dtype=F64 if x.dtype in FLOATS else None).copy() for x in arrays}
    return copy.deepcopy(layer, copies).to("cpu", F64)


def _check_slopes(
    exact: _Subject, x: Array, dy: Array, gradients: Tensors, generator: "np.random.Generator"
) -> None:
    """Move each tensor along a random direction: sum(y * dy) must change as its gradient says."""
    x, reports = x.copy(), []
    tensors = {DX: x} | {_gradient_label(name): view for name, view in exact.layer.state_dict().items()}

    def slope(tensor: Array, direction: Array, step: float) -> float:
        kept = tensor.copy()
        tensor[...] = kept + step * direction
        above = exact.call(x)
        tensor[...] = kept - step * direction
        below = exact.call(x)
        tensor[...] = kept
        return float(np.vdot(above - below, dy)) / (2 * step)

    rounding = 1e-8 * float(np.linalg.norm(gradients[Y]))
    for label, tensor in tensors.items():
        direction = generator.standard_normal(tensor.shape)
        claimed = float(np.vdot(gradients[label], direction))
        allowed = SLOPE_TOLERANCE * float(np.linalg.norm(gradients[label])) + rounding
        if all(abs((measured := slope(tensor, direction, step)) - claimed) > allowed for step in STEPS):
            reports.append(f"{label} gives a slope of {claimed:.6g}, and finite differences {measured:.6g}")
    if reports:
        raise _Fault("; ".join(reports))


def _usual_sizes(exact: _Subject, x: Array, generator: "np.random.Generator") -> dict[str, float]:
    """The RMS value over several dy of each gradient with few values, such as one for each head.

    For any one dy, those values may all lie near 0 by chance, and their rounding errors are no smaller.
    """
    names = [name for name, parameter in exact.layer.state_dict().items() if parameter.size < FEW_VALUES]
    if not names:
        return {}
    pullback = exact.layer.vjp(x)[1]
    draws = [pullback(generator.standard_normal(x.shape))[1] for _ in range(MORE_DRAWS)]
    return {_gradient_label(name): _rms(np.array([grads[name] for grads in draws])) for name in names}


def _check_streaming(subject: _Subject, x: Array, wanted: Array) -> None:
    batch, tokens, _ = x.shape
    state = subject.layer.init_state(batch, tokens)
    edges = [0, 1, 2, 4, tokens // 2 + 1, tokens // 2 + 2, tokens]
    for start, end in pairwise(edges):
        fault = (
            f"tokens {start} to {end - 1}, given after the earlier ones through a state, differ from one call"
        )
        subject.compare({Y: subject.call(x[:, start:end], state=state)}, {Y: wanted[:, start:end]}, fault)
    state.reset([1])
    fault = "a row of a state that was reset, and passed as a view, does not start afresh and go on"
    for part in np.s_[1:, :3], np.s_[1:, 3:]:
        subject.compare({Y: subject.call(x[part], state=state[1:])}, {Y: wanted[part]}, fault)


def _check_packing(exact: _Subject, own: _Subject, x: Array, dy: Array) -> None:
    tokens = x.shape[1]
    edges = [0, 1, 1, tokens // 4 + 1, tokens]
    parts = [np.s_[:, start:end] for start, end in pairwise(edges) if start < end]
    with exact.checking("packing"):
        alone = [exact.train(x[part], dy[part]) for part in parts]
        wanted = {
            name: np.hstack([one[name] for one in alone])
            if name in (Y, DX)
            else sum(one[name] for one in alone)
            for name in alone[0]
        }
        # Each sequence goes on with its own tokens once more.
        resumed = np.hstack([np.hsplit(exact.call(np.hstack([x[part]] * 2)), 2)[1] for part in parts])

    fault = f"sequences packed by cu_seqlens={edges} differ from separate ones"
    for subject in exact, own:
        with subject.checking("packing"):
            subject.compare({Y: subject.call(x, cu_seqlens=edges)}, {Y: wanted[Y]}, fault)
            subject.compare(subject.train(x, dy, cu_seqlens=edges), wanted, f"in vjp, {fault}")
            state = subject.layer.init_state(len(edges) - 1, 2 * tokens)
            for y in wanted[Y], resumed:
                got = subject.call(x, state=state, cu_seqlens=edges)
                subject.compare({Y: got}, {Y: y}, f"with a state, {fault}")


def _gradient_label(name: str) -> str:
    return f'grads["{name}"]'


def _fetched(label: str, array: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    if (array.shape, array.dtype) != (shape, dtype):
        raise _Fault(
            f"{label} must be {np.dtype(dtype)} {list(shape)}, got {array.dtype} {list(array.shape)}"
        )
    values = asnumpy(array, dtype=F64).copy()
    if not np.isfinite(values).all():
        raise _Fault(f"{label} holds NaN or infinity")
    return values


def _rms(x: Array) -> float:
    return float(np.linalg.norm(x)) / max(x.size, 1) ** 0.5
