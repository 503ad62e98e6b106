"""SAM's ViT-B encoder on one 1024 x 1024 image in bfloat16, in a graph, beside transformers.

All contestants have the same random weights. Errors are the largest difference from transformers in float64
over the largest value. With --compile, transformers also runs under torch.compile, which takes a minute.
"""

import sys
from collections.abc import Callable
from functools import partial

import torch
from harness import Row, main
from torch import Tensor
from transformers import SamVisionConfig, SamVisionModel

import cuspear as cs
from cuspear.dtypes import BF16, Array
from cuspear.nn.parameters import drawing, nothing_drawn
from cuspear.runtime.memory import device_of
from cuspear.testing.case import Benchmark, Case, Draw, Inputs, Outputs
from cuspear.testing.encoder_runs import sam_flops

SIDE = 1024
TOLERANCE = 2.0**-5  # The residual stream is rounded 25 times.


def blank_encoder(device: str) -> cs.models.SamEncoder:
    with drawing(nothing_drawn):
        return cs.models.SamEncoder(device=device)


BLANK = blank_encoder("cpu")


def inputs(draw: Draw) -> Inputs:
    def parameter(name: str, shape: tuple[int, ...]) -> Array:
        if "norm" in name and name.endswith("weight"):
            return draw.uniform(shape, BF16, 0.5, 1.5)
        return draw.normal(shape, BF16, 0.02)

    weights = {name: parameter(name, blank.shape) for name, blank in BLANK.state_dict().items()}
    return {"pixels": draw.normal((1, 3, SIDE, SIDE), BF16), **weights}


def in_a_graph(pixels: Array, **weights: Array) -> Callable[[], Outputs]:
    model = blank_encoder(device_of(pixels))
    model.load_state_dict(weights)
    graph = cs.capture(model, pixels)
    return lambda: {"out": graph(pixels)}


def transformers(pixels: Tensor, compiled: bool = False, **weights: Tensor) -> Callable[[], Tensor]:
    with torch.device("meta"):
        encoder = SamVisionModel(SamVisionConfig()).vision_encoder.eval()
    encoder.load_state_dict(weights, assign=True)
    forward = torch.compile(encoder) if compiled else encoder
    return torch.no_grad()(lambda: forward(pixels)[0])


def row(compiled: bool) -> Row:
    case = Case("SAM ViT-B bfloat16 1x3x1024x1024", inputs, lambda **x: in_a_graph(**x)(), TOLERANCE)
    benchmark = Benchmark(case, lambda *whole: whole, flops=sam_flops(BLANK), timed=in_a_graph)
    peers = {"transformers, eager": transformers}
    if compiled:
        peers["transformers, compiled"] = partial(transformers, compiled=True)
    return Row(benchmark, peers, lambda **x: transformers(**x)(), least_ratio=2, most_us=2800)


if __name__ == "__main__":
    compiled = "--compile" in sys.argv
    if compiled:
        sys.argv.remove("--compile")
    main([row(compiled)], __doc__)
