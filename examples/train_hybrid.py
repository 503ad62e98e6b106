"""Train byte-level language models on TEXT, one for each mix of layers, and compare them.

TEXT is any file; without one, it is Python's own documentation. Its last tenth is held out. The defaults are
small on the CPU and larger on a GPU. The plot needs the extra `plot`.
"""

import math
from pathlib import Path
from pydoc_data.topics import topics

import click
import numpy as np
from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import Progress

import cuspear as cs

MIXES = ["attention,attention", "phalanx,attention", "kda,attention"]
SIZES = {
    "cpu": {"steps": 200, "dim": 64, "repeat": 1, "batch": 8, "length": 64},
    "cuda": {"steps": 600, "dim": 256, "repeat": 2, "batch": 16, "length": 256},
}
EVALUATIONS, HELD_OUT_BATCHES = 10, 4
PROMPT_BYTES, SAMPLE_BYTES = 32, 200
COUNT = click.IntRange(1)


def draw_batch(text, batch, length, rng):
    """Inputs [batch, length] from random places, and the byte that follows each."""
    starts = rng.integers(len(text) - length, size=(batch, 1))
    windows = text[starts + np.arange(length + 1)].astype(np.int32)
    return windows[:, :-1], windows[:, 1:]


def train(model, text, held_out, *, steps, batch, length, lr, progress, name):
    """Returns the held-out loss in bits per byte, by step. Every mix sees the same batches."""
    optimizer, rng = cs.optim.AdamW(model, lr, max_grad_norm=1.0), np.random.default_rng(0)
    tests = [draw_batch(held_out, batch, length, rng) for _ in range(HELD_OUT_BATCHES)]

    def one_step(ids, targets):
        _, grads = model.loss_and_grads(ids, targets)
        optimizer.step(grads)

    # On a GPU the whole step is then a single launch.
    graph = cs.capture(one_step, *(cs.asarray(part, device=model.device) for part in tests[0]))
    curve, task = {}, progress.add_task(name, total=steps)
    for step in range(1, steps + 1):
        optimizer.lr = lr * min(10 * step / steps, 0.55 + 0.45 * math.cos(math.pi * step / steps))
        graph(*draw_batch(text, batch, length, rng))
        if step % math.ceil(steps / EVALUATIONS) == 0 or step == steps:
            curve[step] = np.mean([float(model.loss(*test)) for test in tests]) / math.log(2)
            progress.update(task, description=f"{name}: {curve[step]:.3f} bits/byte")
        progress.advance(task)
    return curve


def plot(curves, title, path):
    axes = Figure(figsize=(7, 4.5), layout="constrained").subplots()
    for label, curve in curves.items():
        axes.plot(list(curve), list(curve.values()), marker="o", markersize=3, label=label)
    axes.set(xlabel="training step", ylabel="held-out loss (bits per byte)", xlim=0)
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend()
    axes.figure.savefig(path, dpi=130)


@click.command(help=__doc__, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.argument("text", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--mix", "mixes", multiple=True, default=MIXES, help="Mixers with commas between. Repeatable.")
@click.option("--repeat", type=COUNT, help="How many times a mix is stacked.")
@click.option("--dim", type=COUNT, help="The width of the model.")
@click.option("--steps", type=COUNT)
@click.option("--batch", type=COUNT, help="Sequences in a step.")
@click.option("--length", type=COUNT, help="Bytes in a sequence.")
@click.option("--lr", type=click.FloatRange(0), default=5e-3, help="The peak learning rate.")
@click.option(
    "--out", type=click.Path(file_okay=False, path_type=Path), default="hybrid", help="For results."
)
def main(text, mixes, lr, out, **given):
    device = "cpu" if isinstance(cs.zeros(1), np.ndarray) else "cuda"
    sizes = SIZES[device] | {name: value for name, value in given.items() if value is not None}
    dim, repeat = sizes.pop("dim"), sizes.pop("repeat")
    data = np.frombuffer(text.read_bytes() if text else "\n".join(topics.values()).encode(), np.uint8)
    if len(data) < (least := 10 * (sizes["length"] + 1)):
        raise click.UsageError(f"--length {sizes['length']} needs {least} bytes of text, got {len(data)}")
    training, held_out = np.split(data, [len(data) - len(data) // 10])
    try:  # All are built first, so that a misspelt mix is refused before any training.
        models = {
            mix: cs.models.LanguageModel(256, dim, mix.replace(",", " ").split() * repeat, rng=0)
            for mix in mixes
        }
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    out.mkdir(parents=True, exist_ok=True)

    with Progress(console=Console(stderr=True)) as progress:
        curves = {
            mix: train(model, training, held_out, **sizes, lr=lr, progress=progress, name=mix)
            for mix, model in models.items()
        }
    final, labelled = {mix: curve[sizes["steps"]] for mix, curve in curves.items()}, {}
    for mix, model in models.items():
        count = sum(weight.size for weight in model.state_dict().values())
        labelled[label := f"{mix} ({count / 1e6:.2f}M parameters)"] = curves[mix]
        print(f"{label}: {final[mix]:.3f} bits per held-out byte")
    plot(labelled, f"Layer mixes on {text.name if text else 'the Python documentation'}", out / "mixes.png")

    best = min(final, key=lambda mix: np.nan_to_num(final[mix], nan=np.inf))
    models[best].save_pretrained(out / "best")
    print(f"The plot is {out / 'mixes.png'}, and {best} is saved in {out / 'best'}. It goes on like this:\n")
    prompt = held_out[:PROMPT_BYTES].tolist()
    (sample,) = models[best].generate([prompt], SAMPLE_BYTES, temperature=0.7, rng=0)
    print(bytes(prompt + sample).decode(errors="replace"))


if __name__ == "__main__":
    main()
