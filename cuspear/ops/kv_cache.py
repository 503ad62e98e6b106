"""The private ops of nn.Attention: its KV cache, and causal attention on its packed projection.

A cache is a State of `keys` and `values` [N,Hkv,capacity,D] and a count of each sequence's tokens. If the
count is called `length`, token t lies in slot t. If it is called `position`, the cache is a ring of one
window, and token t lies in slot t % capacity. Keys are stored turned, so their order does not matter to a
query that sees them all: a single step attends to the ring as it lies.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from cuspear.dtypes import I32, Array, DType
from cuspear.kernels.kv_cache import plan_append
from cuspear.ops import checks
from cuspear.ops.attention import FLASH_ANY_LENGTHS
from cuspear.ops.attention_vjp import joined_attention_vjp
from cuspear.ops.checks import Result
from cuspear.ops.dispatch import Op
from cuspear.ops.rope import rope_from_start, rope_in_place
from cuspear.reference import kv_cache as reference
from cuspear.runtime import memory
from cuspear.state import State


class Heads(NamedTuple):
    """What is fixed about a layer's attention."""

    q_count: int
    kv_count: int
    dim: int
    window: int | None  # The keys that a query sees, its own included.
    theta: float | None

    @property
    def reach(self) -> tuple[int | None, int]:
        """The `window` of `flash_attention`."""
        return None if self.window is None else self.window - 1, 0


def empty_cache(heads: Heads, batch: int, max_length: int | None, dtype: DType, device: str) -> State:
    """Room for `max_length` tokens of each of `batch` sequences; without that, a ring."""
    batch = checks.count("batch", batch, minimum=0)
    if max_length is None and heads.window is None:
        raise ValueError("max_length is needed to size the cache, unless the layer has a window")
    capacity = checks.count("max_length", heads.window if max_length is None else max_length)
    keys, values = (memory.zeros((batch, heads.kv_count, capacity, heads.dim), dtype, device) for _ in "kv")
    count = {"position" if max_length is None else "length": memory.zeros((batch,), I32, device)}
    return State(keys=keys, values=values, **count)


def self_attention(
    qkv: Array, heads: Heads, *, state: State | None = None, cu_seqlens: Array = None
) -> Array:
    """[B,T,H,D] from qkv [B,T,H + 2 Hkv,D], whose keys and values also join the cache, if there is one."""
    if state is None:
        first_v, kv_lengths = heads.q_count + heads.kv_count, None
        qk = qkv[:, :, :first_v]
        if heads.theta is not None:
            qk = rope_from_start(qk, theta=heads.theta, cu_seqlens=cu_seqlens)
        q, k, v = qk[:, :, : heads.q_count], qk[:, :, heads.q_count :], qkv[:, :, first_v:]
    else:
        q, kv_lengths, recent = append(qkv, heads, state, cu_seqlens)
        k, v = (x.swapaxes(1, 2) for x in ((state.keys, state.values) if recent is None else recent))
    arrays = {"q": q, "k": k, "v": v, "mask": None, "cu_seqlens": cu_seqlens, "kv_lengths": kv_lengths}
    return ATTEND(arrays, scale=None, window=heads.reach, layout="bthd", return_lse=False)[0]


def self_attention_vjp(
    qkv: Array, heads: Heads, *, cu_seqlens: Array, deterministic: bool
) -> tuple[Array, Callable[[Array], Array]]:
    """`self_attention` without a cache, and a pullback to the gradient of qkv. It turns q and k in place."""
    first_k, first_v = heads.q_count, heads.q_count + heads.kv_count

    def turn(joined: Array, direction: int) -> Array:
        if heads.theta is not None:
            rope_in_place(
                joined[:, :, :first_v], theta=heads.theta, cu_seqlens=cu_seqlens, direction=direction
            )
        return joined

    if cu_seqlens is not None:
        with checks.blaming("Attention"):
            checks.sequence_count(memory.adopt_indices(cu_seqlens, "cu_seqlens"), *qkv.shape[:2])
    turn(qkv, 1)
    mixed, pull = joined_attention_vjp(
        qkv[:, :, :first_k],
        qkv[:, :, first_k:first_v],
        qkv[:, :, first_v:],
        window=heads.reach,
        cu_seqlens=cu_seqlens,
        deterministic=deterministic,
    )
    return mixed, lambda dmixed: turn(pull(dmixed), -1)


def append(qkv: Array, heads: Heads, state: State, cu_seqlens: Array = None) -> tuple[Array, Array, Array]:
    """Turn q and k by their positions, add k and v to the cache, and advance it: (q, kv_lengths, recent).

    `recent` is None if the cache itself can be attended to. After more than a single step a ring cannot, and
    `recent` [2,N,Hkv,window - 1 + T,D] holds its earlier keys and values, in order, followed by the new ones.

    A sequence that does not fit is left as it was, and gets a kv_length beyond any capacity.
    """
    fields = vars(state) if isinstance(state, State) else {}
    length = fields.get("length", fields.get("position"))
    if length is None or "keys" not in fields or "values" not in fields:
        got = repr(state) if fields else type(state).__name__
        raise TypeError(f"Attention: state must come from Attention.init_state, got {got}")
    arrays = {"qkv": qkv, "keys": state.keys, "values": state.values, "length": length}
    return APPEND(arrays | {"cu_seqlens": cu_seqlens}, heads=heads, is_ring="length" not in fields)


def _check_append(
    qkv: Array, keys: Array, values: Array, length: Array, cu_seqlens: Array, heads: Heads, is_ring: bool
) -> tuple[Result, Result, Result | None]:
    checks.array("qkv", qkv, ["B", "T", heads.q_count + 2 * heads.kv_count, heads.dim])
    batch, tokens = qkv.shape[:2]
    sequences = checks.sequence_count(cu_seqlens, batch, tokens)
    checks.array("state.keys", keys, [sequences, heads.kv_count, "capacity", heads.dim], [qkv.dtype])
    checks.array("state.values", values, keys.shape, [qkv.dtype])
    checks.array(f"state.{'position' if is_ring else 'length'}", length, [sequences], [I32])
    capacity = checks.count("the capacity of state.keys", keys.shape[2])
    if is_ring and capacity != heads.window:
        raise ValueError(f"state keeps a window of {capacity} keys, but the layer's window is {heads.window}")
    recent = None
    if is_ring and (tokens != 1 or cu_seqlens is not None):
        recent = Result((2, sequences, heads.kv_count, capacity - 1 + tokens, heads.dim), qkv.dtype)
    return Result((batch, tokens, heads.q_count, heads.dim), qkv.dtype), Result((sequences,), I32), recent


APPEND = Op(
    "Attention",
    _check_append,
    lambda heads, **others: reference.append(theta=heads.theta, **others),
    lambda *buffers, heads, **others: plan_append(*buffers, theta=heads.theta, **others),
    updates=("keys", "values", "length"),
    indices=("cu_seqlens",),
)
ATTEND = replace(FLASH_ANY_LENGTHS, name="Attention")
