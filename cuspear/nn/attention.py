"""Causal self-attention with grouped heads, rotary embedding and a KV cache."""

from typing import Any

from cuspear.arrays import Seed
from cuspear.dtypes import BF16, Array
from cuspear.nn.inputs import checked_sequences
from cuspear.nn.layer import Layer
from cuspear.nn.linear import Linear
from cuspear.nn.parameters import (
    Packed,
    Pullback,
    Tensors,
    checked_placement,
    drawn,
    prefixed,
    stacked_rows,
)
from cuspear.ops import checks
from cuspear.ops.attention import MAX_HEAD_DIM, MAX_REACH
from cuspear.ops.checks import Result
from cuspear.ops.gradient import gradient_of
from cuspear.ops.kv_cache import Heads, empty_cache, self_attention, self_attention_vjp
from cuspear.ops.linear import linear, linear_vjp
from cuspear.ops.rope import checked_theta
from cuspear.runtime import memory
from cuspear.state import State


class Attention(Layer):
    """A sequence mixer for x [B,T,dim], with Llama's tensor names:

        out = o_proj(causal_attention(rope(q_proj(x)), rope(k_proj(x)), v_proj(x)))

    Neighbouring heads share keys and values in `kv_heads` groups. `head_dim` defaults to dim / heads. With
    `window=w` a token sees w keys, its own included. `rope_theta=None` leaves the rotary embedding out.
    `deterministic=False` lets `vjp` sum the gradient of q in any order, which is faster.
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        *,
        kv_heads: int | None = None,
        head_dim: int | None = None,
        window: int | None = None,
        rope_theta: float | None = 10000.0,
        deterministic: bool = True,
        dtype: Any = BF16,
        device: str | None = None,
        rng: Seed = None,
    ) -> None:
        with checks.blaming("Attention"):
            self.dim = dim = checks.count("dim", dim)
            self._heads = _checked_heads(dim, heads, kv_heads, head_dim, window, rope_theta)
            checks.choice("deterministic", deterministic, (True, False))
            self._deterministic = bool(deterministic)
            placement = checked_placement(dtype, device, rng)
        self.heads, self.kv_heads, self.head_dim, self.window, self.rope_theta = self._heads

        # The three input projections are one matrix.
        q_rows, kv_rows = self.heads * self.head_dim, self.kv_heads * self.head_dim
        rows = stacked_rows({"q_proj.weight": q_rows, "k_proj.weight": kv_rows, "v_proj.weight": kv_rows})
        self.weight = Packed(drawn((q_rows + 2 * kv_rows, dim), dim, **placement), rows)
        self.o_proj = Linear(q_rows, dim, bias=False, **placement)

    def __call__(self, x: Array, *, state: State | None = None, cu_seqlens: Array = None) -> Array:
        """`state`, from `init_state`, is updated in place. `cu_seqlens` packs sequences in a batch of 1."""
        heads, weight = self._heads, self.weight.array
        x = checked_sequences("Attention", x, weight)
        batch, tokens, _ = x.shape
        qkv = linear(x, weight).reshape(batch, tokens, heads.q_count + 2 * heads.kv_count, heads.dim)
        mixed = self_attention(qkv, heads, state=state, cu_seqlens=cu_seqlens)
        return self.o_proj(mixed.reshape(batch, tokens, heads.q_count * heads.dim))

    def vjp(self, x: Array, *, cu_seqlens: Array = None) -> tuple[Array, Pullback]:
        """The result, and a pullback from its gradient to `(dx, grads)`, keyed like `state_dict()`."""
        heads, x = self._heads, checked_sequences("Attention", x, self.weight.array)
        batch, tokens, _ = x.shape
        projected, pull_projection = linear_vjp(x, self.weight.array)
        qkv = projected.reshape(batch, tokens, heads.q_count + 2 * heads.kv_count, heads.dim)
        mixed, pull_mix = self_attention_vjp(
            qkv, heads, cu_seqlens=cu_seqlens, deterministic=self._deterministic
        )
        y, pull_out = self.o_proj.vjp(mixed.reshape(batch, tokens, heads.q_count * heads.dim))
        like_y = Result(y.shape, y.dtype)

        def pullback(dy: Array) -> tuple[Array, Tensors]:
            dmixed, out_grads = pull_out(gradient_of(like_y, "Attention: dy", dy))
            d = pull_projection(pull_mix(dmixed.reshape(mixed.shape)).reshape(projected.shape))
            return d.x, self.weight.split(d.weight) | prefixed("o_proj", out_grads)

        return y, pullback

    def init_state(self, batch: int, max_length: int | None = None) -> State:
        """The KV cache of `batch` sequences that have not started.

        A call that would take a sequence past `max_length` tokens leaves its row alone and gives it NaN. A
        layer with a window can do without `max_length`, and then keeps only the keys that it can still see.
        """
        weight = self.weight.array
        with checks.blaming("Attention.init_state"):
            return empty_cache(self._heads, batch, max_length, weight.dtype, memory.device_of(weight))


def _checked_heads(
    dim: int, heads: int, kv_heads: int | None, head_dim: int | None, window: int | None, theta: float | None
) -> Heads:
    heads = checks.count("heads", heads)
    kv_heads = heads if kv_heads is None else checks.count("kv_heads", kv_heads)
    if heads % kv_heads:
        raise ValueError(f"kv_heads must divide the {heads} heads, got {kv_heads}")
    if head_dim is None and dim % heads:
        raise ValueError(f"heads must divide dim, {dim}, unless head_dim is given, got {heads}")
    head_dim = dim // heads if head_dim is None else checks.count("head_dim", head_dim)
    if head_dim > MAX_HEAD_DIM:
        raise ValueError(f"head_dim must be at most {MAX_HEAD_DIM}, got {head_dim}")
    if theta is not None:
        theta = checked_theta("rope_theta", theta)
        if head_dim % 2:
            raise ValueError(f"head_dim must be even unless rope_theta is None, got {head_dim}")
    if window is not None and (window := checks.count("window", window)) > MAX_REACH:
        raise ValueError(f"window must be at most {MAX_REACH}, or None for no limit, got {window}")
    return Heads(heads, kv_heads, head_dim, window, theta)
