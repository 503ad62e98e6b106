"""The pullback of cuspear's attention beside the backward passes of cuDNN and FlashAttention-2.

Sizes are batch x heads x tokens x head dim. Errors are the largest difference from float64 over the largest
value. PyTorch's deterministic backward pass is FlashAttention-2's under `torch.use_deterministic_algorithms`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.utils.deterministic
from attention import CUDNN, FLASH_2, exact, sdpa
from harness import Mean, Row, main
from torch import Tensor

from cuspear.testing.families.attention import Size
from cuspear.testing.families.attention_backward import BACKWARD, benchmark

ORDERED_FLASH_2 = f"{FLASH_2}, deterministic"
HEADS_AT_ONCE = 8  # In the float64 reference, which keeps all their weights.


def pullback(
    attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, dout: Tensor
) -> Callable[[], Sequence[Tensor]]:
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    return partial(torch.autograd.grad, attend(*leaves), leaves, dout, retain_graph=True)


def peer_pullback(peer: str, is_causal: bool, **inputs: Tensor) -> Callable[[], Sequence[Tensor]]:
    if peer != ORDERED_FLASH_2:
        return pullback(partial(sdpa, peer, is_causal=is_causal), **inputs)
    call = peer_pullback(FLASH_2, is_causal, **inputs)

    def ordered_call() -> Sequence[Tensor]:
        torch.use_deterministic_algorithms(True)
        try:
            return call()
        finally:
            torch.use_deterministic_algorithms(False)

    return ordered_call


def exact_gradients(q: Tensor, k: Tensor, v: Tensor, dout: Tensor, is_causal: bool) -> Sequence[Tensor]:
    pieces = zip(*(x.flatten(0, 1)[None].split(HEADS_AT_ONCE, 1) for x in (q, k, v, dout)), strict=True)
    gradients = [pullback(partial(exact, is_causal=is_causal), *piece)() for piece in pieces]
    return [torch.cat(parts, 1).view(q.shape) for parts in zip(*gradients, strict=True)]


def backward(size: Size, is_causal: bool, *peers: str, deterministic: bool = False, **fields: Any) -> Row:
    return Row(
        benchmark(size, is_causal=is_causal, deterministic=deterministic),
        {peer: partial(peer_pullback, peer, is_causal) for peer in peers},
        partial(exact_gradients, is_causal=is_causal),
        **fields,
    )


ROWS = [
    *(backward(*work, CUDNN, mean=Mean("backward", 0.92)) for work in BACKWARD),
    *(backward(*work, CUDNN, ORDERED_FLASH_2, deterministic=True) for work in BACKWARD),
    *(backward(*work, FLASH_2, backend="portable") for work in BACKWARD),
    *(backward(*work, ORDERED_FLASH_2, deterministic=True, backend="portable") for work in BACKWARD),
]

if __name__ == "__main__":
    torch.utils.deterministic.fill_uninitialized_memory = False  # It would slow the deterministic peer.
    main(ROWS, __doc__)
