"""`cuspear bench vision`."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from cuspear.cli import options, output
from cuspear.cli.bench import required_gpu
from cuspear.dtypes import BF16, F16
from cuspear.models import GlmVisionTower, Model, SamEncoder
from cuspear.models.checkpoint import Checkpoint
from cuspear.testing import encoder_runs
from cuspear.testing.encoder_runs import EncoderReport, Forward

DTYPES = {"bf16": BF16, "fp16": F16}
USUAL_DTYPES = {SamEncoder: "bf16", GlmVisionTower: "fp16"}
MODEL_TYPES = {
    **dict.fromkeys(["sam", "sam_vision_model"], SamEncoder),
    **dict.fromkeys(["glm_ocr", "glm_ocr_vision", "glm5_next", "glm5_next_vision"], GlmVisionTower),
}
WORKS: dict[str, tuple[Any, Callable[[Any], Forward]]] = {
    "SAM encoder": (SamEncoder, encoder_runs.sam_forward),
    **{
        f"GLM tower {rows}x{columns}": (
            GlmVisionTower,
            functools.partial(encoder_runs.tower_forward, rows=rows, columns=columns),
        )
        for rows, columns in encoder_runs.TOWER_GRIDS
    },
}


@click.command()
@click.option(
    "--checkpoint", metavar="DIR", help="Time this SAM encoder or GLM tower. Default: random weights."
)
@click.option("--dtype", type=click.Choice(list(DTYPES)), help="Default: bf16 for SAM, fp16 for the tower.")
@click.option(
    "--sweep",
    "sweeps",
    multiple=True,
    type=click.Choice(["gemm", "attention"]),
    help="Also time each GEMM tile, or each count of query rows in the tower's attention.",
)
@options.filter_option
@options.backend_option
@options.json_option
def vision_command(
    checkpoint: str | None,
    dtype: str | None,
    sweeps: Sequence[str],
    text: str,
    backend: str | None,
    json_path: Path | None,
) -> None:
    """Time the SAM encoder and the GLM tower, split by kernel.

    A time is the median of a graph's replays, with the pixels on the device. "From host" is the wall-clock
    time of a plain call on float32 pixels in host memory. The error is the RMS error of what was timed,
    beside the same weights in float32.
    """
    kinds: Any = USUAL_DTYPES
    if checkpoint is not None:
        with _refusing_bad_files():
            kinds = [MODEL_TYPES[Checkpoint(checkpoint).config.choice("model_type", *MODEL_TYPES)]]
    offered = [name for name, (kind, _) in WORKS.items() if kind in kinds]
    if not (chosen := [name for name in offered if text.lower() in name.lower()]):
        raise click.ClickException(f"none of {', '.join(offered)} has {text!r} in its name")
    device = required_gpu()

    @functools.cache
    def load(kind: Any) -> Model:
        placement = {"dtype": DTYPES[dtype or USUAL_DTYPES[kind]], "device": device}
        if checkpoint is None:
            return kind.with_random_weights(**placement, rng=0)
        with _refusing_bad_files():
            return kind.from_pretrained(checkpoint, **placement)

    records = []
    with options.using_backend(backend, device) as target:
        for name in chosen:
            kind, make_forward = WORKS[name]
            forward = make_forward(load(kind))
            pins: dict[str, Any] = {}
            if "gemm" in sweeps:
                pins |= encoder_runs.gemm_pins(target)
            if "attention" in sweeps and kind is GlmVisionTower:
                pins |= encoder_runs.attention_pins(forward.model.dim // forward.model.heads, target)
            records.append(_record(name, forward, encoder_runs.run_encoder(forward, pins)))
            _show(records[-1])
    output.show_card(device, target.backend, checkpoint or "random weights")
    passed = all(variant["passed"] for record in records for variant in record["variants"])
    output.finish(
        passed, json_path, device, {"backend": target.backend, "checkpoint": checkpoint, "encoders": records}
    )


@contextmanager
def _refusing_bad_files() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        raise click.ClickException(str(error)) from error


def _record(name: str, forward: Forward, report: EncoderReport) -> dict[str, Any]:
    variants = [
        {
            **vars(variant),
            "error": variant.error if math.isfinite(variant.error) else None,
            "tflops": forward.flops / variant.ms / 1e9,
        }
        for variant in report.variants
    ]
    return {
        "name": name,
        "dtype": forward.model.dtype.name,
        "from_host_ms": report.from_host_ms,
        "variants": variants,
        "kernels": [{"name": name, "launches": n, "ms": ms} for name, (n, ms) in report.kernels.items()],
    }


def _show(record: Mapping[str, Any]) -> None:
    times = output.table([f"{record['name']}, {record['dtype']}"], ["ms", "TFLOP/s", "error"])
    for variant in record["variants"]:
        error = f"{variant['error']:.1e}" if variant["passed"] else "FAILED"
        times.add_row(variant["name"], f"{variant['ms']:.3f}", f"{variant['tflops']:.4g}", error)
    times.add_row("from host", f"{record['from_host_ms']:.3f}")
    kernels = output.kernel_table({k["name"]: (k["launches"], k["ms"]) for k in record["kernels"]})
    for item in (times, "", kernels, ""):
        output.show(item)
