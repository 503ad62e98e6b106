"""The pullback of cuspear's attention beside the backward passes of cuDNN and FlashAttention-2.

Sizes are batch x heads x tokens x head dim. Errors are the largest difference from float64 over the largest
value.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from attention import CUDNN, FLASH_2, exact, sdpa
from harness import Mean, Row, main
from torch import Tensor

from cuspear.testing.families.attention import Size
from cuspear.testing.families.attention_backward import BACKWARD, benchmark

HEADS_AT_ONCE = 8  # In the float64 reference, which keeps all their weights.


def pullback(
    attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, dout: Tensor
) -> Callable[[], Sequence[Tensor]]:
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    return partial(torch.autograd.grad, attend(*leaves), leaves, dout, retain_graph=True)


def exact_gradients(q: Tensor, k: Tensor, v: Tensor, dout: Tensor, is_causal: bool) -> Sequence[Tensor]:
    pieces = zip(*(x.flatten(0, 1)[None].split(HEADS_AT_ONCE, 1) for x in (q, k, v, dout)), strict=True)
    gradients = [pullback(partial(exact, is_causal=is_causal), *piece)() for piece in pieces]
    return [torch.cat(parts, 1).view(q.shape) for parts in zip(*gradients, strict=True)]


def backward(size: Size, is_causal: bool, peer: str, deterministic: bool = False, **fields: Any) -> Row:
    return Row(
        benchmark(size, is_causal=is_causal, deterministic=deterministic),
        {peer: partial(pullback, partial(sdpa, peer, is_causal=is_causal))},
        partial(exact_gradients, is_causal=is_causal),
        **fields,
    )


ROWS = [
    *(backward(*work, CUDNN, mean=Mean("backward", 0.92)) for work in BACKWARD),
    *(backward(*work, CUDNN, deterministic=True) for work in BACKWARD),
    *(backward(*work, FLASH_2, backend="portable") for work in BACKWARD),
]

if __name__ == "__main__":
    main(ROWS, __doc__)
