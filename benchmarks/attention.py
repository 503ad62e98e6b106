"""cuspear's attention beside cuDNN and FlashAttention-2, through PyTorch.

Sizes are batch x heads x tokens x head dim; with a slash, those of q and then those of k and v. Errors are
the largest difference from float64 over the largest value.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from harness import Mean, Row, main
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import cuspear as cs
from cuspear.cli.bench_attention import show_growth
from cuspear.runtime.target import current_target
from cuspear.testing.families import sam
from cuspear.testing.families.attention import DECODE, FORWARD, WINDOWED, Size, benchmark

CUDNN, FLASH_2 = "cuDNN", "FlashAttention-2"
BACKENDS = {CUDNN: SDPBackend.CUDNN_ATTENTION, FLASH_2: SDPBackend.FLASH_ATTENTION}
BLOCK_QUERIES = 512  # Of the float64 reference, which cannot hold all the scores.
SAM_GRID = (64, 64)


def sdpa(peer: str, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    with sdpa_kernel(BACKENDS[peer]):
        return scaled_dot_product_attention(q, k, v, enable_gqa=q.shape[1] != k.shape[1], **options)


def on_inputs(function: Callable[..., Tensor], *args: Any, **options: Any) -> Callable[..., Any]:
    """A peer of a Row."""
    return lambda **inputs: partial(function, *args, **inputs, **options)


def exact(
    q: Tensor, k: Tensor, v: Tensor, is_causal: bool = False, window: tuple[int, int] | None = None
) -> Tensor:
    """The formula, in the type of the inputs. A window must be causal."""
    batch, kv_heads, keys, dim = k.shape
    positions = torch.arange(keys, device=q.device)
    blocks = []
    for block, own in zip(
        q.split(BLOCK_QUERIES, 2), positions[-q.shape[2] :].split(BLOCK_QUERIES), strict=True
    ):
        seen = slice(
            max(int(own[0]) - window[0], 0) if window else 0, int(own[-1]) + 1 if is_causal else keys
        )
        scores = (dim**-0.5 * block.reshape(batch, kv_heads, -1, dim)) @ k[:, :, seen].mT
        if is_causal:
            behind = own[:, None] - positions[seen]
            hidden = (behind < 0) | (behind > (window[0] if window else keys))
            scores.view(*block.shape[:3], -1).masked_fill_(hidden, -torch.inf)
        blocks.append((scores.softmax(3) @ v[:, :, seen]).view(block.shape))
    return torch.cat(blocks, 2)


def attention(size: Size, options: dict[str, Any], peers: list[str], **fields: Any) -> Row:
    calls = {peer: on_inputs(sdpa, peer, **options) for peer in peers}
    return Row(benchmark(size, **options), calls, partial(exact, **options), **fields)


def windowed() -> Row:
    size, options = WINDOWED

    def flash_2(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """SDPA has no window, but the operator beneath it has."""
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        reach = dict(zip(("window_size_left", "window_size_right"), options["window"], strict=True))
        results = torch.ops.aten._flash_attention_forward(
            q, k, v, None, None, size.queries, size.keys, 0.0, True, False, **reach
        )
        return results[0].transpose(1, 2)

    return Row(
        benchmark(size, **options), {FLASH_2: on_inputs(flash_2)}, partial(exact, **options), most_us=150
    )


def sam_bias(q: Tensor, rel_pos_h: Tensor, rel_pos_w: Tensor) -> Tensor:
    """[B,H,n,n], built as SAM's own code builds it."""

    def by_pair(table: Tensor, side: int) -> Tensor:
        places = torch.arange(side, device=q.device)
        return table[places[:, None] - places + side - 1]

    on_grid = q.unflatten(2, SAM_GRID)
    rows = torch.einsum("bhyxd,ykd->bhyxk", on_grid, by_pair(rel_pos_h, SAM_GRID[0])).contiguous()
    columns = torch.einsum("bhyxd,xkd->bhyxk", on_grid, by_pair(rel_pos_w, SAM_GRID[1])).contiguous()
    return (rows[..., :, None] + columns[..., None, :]).reshape(*q.shape[:3], -1)


def sam_global() -> Row:
    def dense(q: Tensor, k: Tensor, v: Tensor, **tables: Tensor) -> Tensor:
        return ((q.shape[3] ** -0.5 * q) @ k.mT + sam_bias(q, **tables)).softmax(3) @ v

    def cudnn(q: Tensor, k: Tensor, v: Tensor, **tables: Tensor) -> Tensor:
        return sdpa(CUDNN, q, k, v, attn_mask=sam_bias(q, **tables))

    peers = {"dense": on_inputs(dense), "cuDNN, built bias": on_inputs(cudnn)}
    return Row(sam.benchmark("flash", SAM_GRID, 1, 12), peers, dense, least_ratio=9, most_us=160)


ROWS = [
    *(attention(*work, [CUDNN, FLASH_2], least_ratio=0.9, mean=Mean("forward", 1.0)) for work in FORWARD),
    *(attention(*work, [FLASH_2], backend="portable", mean=Mean("portable", 0.9)) for work in FORWARD),
    *(
        attention(*work, [CUDNN, FLASH_2], least_ratio=ratio)
        for work, ratio in zip(DECODE, (1.08, 0.98), strict=True)
    ),
    windowed(),
    sam_global(),
]

if __name__ == "__main__":
    main(ROWS, __doc__, lambda device: show_growth(current_target(cs.device_info(device))))
