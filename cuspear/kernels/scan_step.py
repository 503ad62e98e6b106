"""The plan for decoding with the recurrence or with Phalanx. Tensors are [batch, token, head, channel]."""

import math

from cuspear.kernels.divisor import divisor
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, round_up
from cuspear.runtime.tensor import Tensor

MAX_TOKENS = 4  # They wait in registers.
MAX_CHANNELS = 16384  # Of all heads together, since one thread block takes them.
MAX_THREADS = 512


def is_step(u: Tensor, sums: Tensor | None, cu_seqlens: Tensor | None) -> bool:
    """Whether `plan_step` suits this call."""
    _, tokens, heads, dim = u.shape
    return sums is not None and cu_seqlens is None and tokens <= MAX_TOKENS and heads * dim <= MAX_CHANNELS


def plan_step(
    plan: Plan,
    y: Tensor,
    *,
    a: Tensor,
    u: Tensor,
    b: Tensor | None = None,
    c: Tensor | None = None,
    sums: Tensor | None,
    position: Tensor | None,
    passes: int,
) -> None:
    """With `b` and `c` this is Phalanx's mix, and `u` is its v."""
    batch, tokens, heads, dim = u.shape
    channels = math.gcd(dim, *(x.vector_width() for x in (y, u, b, c, sums) if x))
    columns = heads * dim // channels
    kernel = Kernel(
        "swr/step.cuh",
        "swr::step",
        T=u.dtype,
        Gate=a.dtype,
        kMixes=b is not None,
        kChannels=channels,
        kTokens=1 if tokens == 1 else MAX_TOKENS,
        kMostThreads=MAX_THREADS,
    )
    plan.launch(
        kernel,
        grid=batch,
        block=min(round_up(columns, 32), MAX_THREADS),
        a=a,
        u=u,
        b=b or Tensor.absent(4, u.dtype),
        c=c or Tensor.absent(4, u.dtype),
        y=y,
        sums=sums,
        position=position,
        columns_per_head=divisor(dim // channels),
        heads_per_group=divisor(heads // (b or u).shape[2]),
        columns=columns,
        tokens=tokens,
        passes=passes,
    )
