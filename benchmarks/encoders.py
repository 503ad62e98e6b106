"""cuspear's GLM vision tower and text encoder beside transformers, in float16 on the same random weights.

transformers runs eagerly with PyTorch's fused attention, and in float32 gives the expected outputs.

The tower's patches are on the device. The text encoder has the sizes of all-MiniLM-L6-v2, and takes the mean
of each of 1024 sentences whose lengths are uniform from 8 to 128 tokens. cuspear packs them, from ids on the
host. transformers gets its batches ready made on the device: all the sentences padded to the longest, or
sorted by length, as sentence-transformers does, with each batch padded to its own longest.
"""

import copy
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from harness import Row, main
from torch import Tensor
from transformers import BertConfig, BertModel, GlmOcrVisionConfig, GlmOcrVisionModel

import cuspear as cs
from cuspear.cli.bench import required_gpu
from cuspear.dtypes import F16, Array
from cuspear.models import GlmVisionTower, Model, TextEncoder
from cuspear.testing.case import ROUNDED_ONCE, Benchmark, Case, Outputs
from cuspear.testing.encoder_runs import ROUNDINGS, TOWER_GRIDS, tower_flops

TOLERANCE = ROUNDINGS * ROUNDED_ONCE[F16]
MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}

LENGTHS = np.random.default_rng(0).integers(8, 129, 1024)
MASK = np.arange(LENGTHS.max()) < LENGTHS[:, None]
IDS = np.random.default_rng(1).integers(1000, 30000, MASK.shape) * MASK


def twins(ours: Model, make_peer: Callable[[], Any]) -> tuple[Any, Any, Any]:
    """Our model, and transformers' with its weights in float16 and in float32."""
    with torch.device(ours.device):
        peer = make_peer().eval().requires_grad_(False)
    peer.load_state_dict({name: torch.from_dlpack(x) for name, x in ours.state_dict().items()})
    half = copy.deepcopy(peer)
    for parameter in half.parameters():  # As from_pretrained does, which leaves the rotary rates in float32.
        parameter.data = parameter.data.half()
    return ours, half, peer


def random_model(kind: type[Model]) -> Model:
    return kind.with_random_weights(dtype=cs.float16, device=required_gpu(), rng=0)


@cache
def towers() -> tuple[Any, Any, Any]:
    config = GlmOcrVisionConfig(attn_implementation="sdpa")
    return twins(random_model(GlmVisionTower), partial(GlmOcrVisionModel, config))


@cache
def text_encoders() -> tuple[Any, Any, Any]:
    config = BertConfig(**MINILM, attn_implementation="sdpa")
    return twins(random_model(TextEncoder), partial(BertModel, config, add_pooling_layer=False))


def tower_row(rows: int, columns: int, most_ms: float) -> Row:
    grid, ours, half, wide = [[1, rows, columns]], *towers()

    def peer(model: Any, patches: Tensor) -> Callable[[], Tensor]:
        grid_thw = torch.tensor(grid, device=patches.device)
        return lambda: model(patches, grid_thw).pooler_output

    def run(patches: Array) -> Outputs:
        return {"out": ours(patches, grid)}

    case = Case(
        f"GLM tower {rows}x{columns}",
        lambda draw: {"patches": draw.normal((rows * columns, ours.patch_dim), F16)},
        run,
        tolerance=TOLERANCE,
    )
    return Row(
        Benchmark(case, lambda *whole: whole, flops=tower_flops(ours, rows * columns)),
        {"transformers": partial(peer, half)},
        lambda patches: peer(wide, patches.float())(),
        most_us=1e3 * most_ms,
        is_model=True,
    )


def sentence_means(model: Any, batch: int) -> Callable[[], Tensor]:
    order = np.argsort(-LENGTHS, kind="stable")
    batches = [
        [torch.tensor(x[rows, : LENGTHS[rows].max()], device=model.device) for x in (IDS, MASK)]
        for rows in order.reshape(-1, batch)
    ]
    unsorting = torch.tensor(np.argsort(order), device=model.device)

    def means(ids: Tensor, mask: Tensor) -> Tensor:
        states = model(ids, mask).last_hidden_state
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    return lambda: torch.cat([means(*batch) for batch in batches])[unsorting]


def text_row() -> Row:
    ours, half, wide = text_encoders()
    per_token = ours.depth * ours.dim * (4 * ours.dim + 2 * ours.mlp_dim + 2 * LENGTHS)
    case = Case(
        "MiniLM-L6, 1024 sentences", lambda _: {}, lambda: {"out": ours.embed_ids(IDS, MASK)}, TOLERANCE
    )
    batchings = {"one padded batch": 1024, "sorted batches of 512": 512, "sorted batches of 256": 256}
    return Row(
        Benchmark(case, lambda *whole: whole, flops=2 * int(per_token @ LENGTHS)),
        {name: partial(sentence_means, half, batch) for name, batch in batchings.items()},
        lambda: sentence_means(wide, 256)(),
        least_ratio=2.5,
        is_model=True,
    )


if __name__ == "__main__":
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    main(
        [text_row(), *(tower_row(*grid, ms) for grid, ms in zip(TOWER_GRIDS, (9.5, 38), strict=True))],
        __doc__,
    )
