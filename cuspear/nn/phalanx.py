"""The Phalanx layer: a gated sliding window recurrence, to stand in for sliding window attention."""

from typing import Any

from cuspear.arrays import Seed, asarray
from cuspear.dtypes import BF16, Array
from cuspear.nn.inputs import checked_sequences
from cuspear.nn.layer import Layer
from cuspear.nn.linear import Linear
from cuspear.nn.parameters import Packed, Pullback, Tensors, checked_placement, drawn, prefixed, uniform
from cuspear.ops import checks
from cuspear.ops.checks import Result
from cuspear.ops.gradient import gradient_of
from cuspear.ops.linear import linear_vjp
from cuspear.ops.phalanx import mix_vjp, project_and_mix
from cuspear.ops.swr import check_passes, swr_state
from cuspear.phalanx_layout import Widths
from cuspear.runtime import memory
from cuspear.state import State


class Phalanx(Layer):
    """A sequence mixer for x [B,T,dim], with dim / head_dim heads:

        a = sigmoid(proj_a(x));  b = sigmoid(proj_b(x));  c = proj_c(x);  v = proj_v(x)
        out = proj_out(c * swr(a, b * v) + v)

    a is one gate per head. Neighbouring heads share b and c in `kv_heads` groups. The tensors have SPEAR's
    names, and SPEAR's `length` is accepted and not needed: any number of tokens works.
    """

    def __init__(
        self,
        dim: int,
        *,
        kv_heads: int | None = None,
        head_dim: int = 16,
        passes: int = 2,
        length: int | None = None,
        dtype: Any = BF16,
        device: str | None = None,
        rng: Seed = None,
    ) -> None:
        with checks.blaming("Phalanx"):
            self._widths = widths = _checked_widths(dim, kv_heads, head_dim)
            check_passes(passes)
            placement = checked_placement(dtype, device, rng)
        self.dim = dim = int(dim)
        self.kv_heads, self.head_dim, self.passes = widths.kv_heads, widths.head_dim, int(passes)

        # The four input projections are one matrix. proj_v has no bias, so those rows stay zero and unnamed.
        columns = widths.columns
        weight = drawn((widths.total, dim), dim, **placement)
        bias = uniform((widths.total,), dim, placement["rng"])
        bias[columns["v"]] = 0
        bias = asarray(bias, dtype=placement["dtype"], device=placement["device"])
        self.weight = Packed(weight, {f"param.proj_{name}.weight": columns[name] for name in "abcv"})
        self.bias = Packed(bias, {f"param.proj_{name}.bias": columns[name] for name in "abc"})
        self.proj_out = Linear(dim, dim, bias=False, **placement)

    @property
    def heads(self) -> int:
        """The number of heads, each with one gate."""
        return self._widths.heads

    def __call__(self, x: Array, *, state: State | None = None, cu_seqlens: Array = None) -> Array:
        """`state`, from `init_state`, is updated in place. `cu_seqlens` packs sequences in a batch of 1."""
        weight, bias, widths = self.weight.array, self.bias.array, self._widths
        z = project_and_mix(x, weight, bias, widths, passes=self.passes, state=state, cu_seqlens=cu_seqlens)
        return self.proj_out(z)

    def vjp(self, x: Array, *, cu_seqlens: Array = None) -> tuple[Array, Pullback]:
        """The result, and a pullback from its gradient to `(dx, grads)`, keyed like `state_dict()`."""
        x = checked_sequences("Phalanx", x, self.weight.array)
        projected, pull_projection = linear_vjp(x, self.weight.array, self.bias.array)
        z, pull_mix = mix_vjp(projected, self._widths, passes=self.passes, cu_seqlens=cu_seqlens)
        y, pull_out = self.proj_out.vjp(z)
        like_y = Result(y.shape, y.dtype)

        def pullback(dy: Array) -> tuple[Array, Tensors]:
            dz, out_grads = pull_out(gradient_of(like_y, "Phalanx: dy", dy))
            d = pull_projection(pull_mix(dz))
            grads = self.weight.split(d.weight) | self.bias.split(d.bias)
            return d.x, grads | prefixed("proj_out", out_grads)

        return y, pullback

    def init_state(self, batch: int, max_length: int | None = None) -> State:
        """The state of `batch` sequences that have not started. Its size does not depend on `max_length`."""
        weight, batch = self.weight.array, checks.count("Phalanx.init_state: batch", batch, minimum=0)
        return swr_state(
            batch, self.heads, self.head_dim, dtype=weight.dtype, device=memory.device_of(weight)
        )


def _checked_widths(dim: int, kv_heads: int | None, head_dim: int) -> Widths:
    dim, head_dim = checks.count("dim", dim), checks.count("head_dim", head_dim)
    if dim % head_dim:
        raise ValueError(f"dim must be a multiple of head_dim, {head_dim}, got {dim}")
    heads = dim // head_dim
    kv_heads = heads if kv_heads is None else checks.count("kv_heads", kv_heads)
    if heads % kv_heads:
        raise ValueError(f"kv_heads must divide the {heads} heads, got {kv_heads}")
    return Widths(heads, kv_heads, head_dim)
