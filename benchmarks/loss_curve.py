"""Train one small hybrid with cuspear in bfloat16 and with plain PyTorch in float32, and compare the losses.

Both start from the same weights and see the same batches of Python's own documentation, byte by byte. The run
fails if the two losses of any step are more than 2% apart.
"""

import math
from pydoc_data.topics import topics

import click
import numpy as np
import plain_torch
import torch

import cuspear as cs
from cuspear.runtime.devices import resolve_device

LAYERS = ["phalanx", "kda", "attention"]
PEAK_LR, WARMUP_STEPS, MAX_GRAD_NORM = 2e-3, 30, 1.0
TOLERANCE = 0.02
ROWS_SHOWN = 10


def draw_batches(steps, batch, length):
    """[steps, batch, length + 1] bytes."""
    text = np.frombuffer("\n".join(topics.values()).encode(), np.uint8)
    starts = np.random.default_rng(0).integers(len(text) - length, size=(steps, batch, 1))
    return text[starts + np.arange(length + 1)].astype(np.int64)


def learning_rate(step, steps):
    return PEAK_LR * min((step + 1) / WARMUP_STEPS, 0.55 + 0.45 * math.cos(math.pi * step / steps))


def train_with_cuspear(model, batches):
    optimizer, losses = cs.optim.AdamW(model, PEAK_LR, max_grad_norm=MAX_GRAD_NORM), []
    for step, tokens in enumerate(batches):
        loss, grads = model.loss_and_grads(tokens[:, :-1], tokens[:, 1:])
        optimizer.step(grads, lr=learning_rate(step, len(batches)))
        losses.append(loss)
    return np.array([float(loss) for loss in losses])


def train_with_torch(model, parameters, batches, device):
    optimizer, losses = plain_torch.optimizer_of(parameters, PEAK_LR, fused=True), []
    for step, tokens in enumerate(torch.tensor(batches, device=device)):
        optimizer.zero_grad()
        loss = plain_torch.loss(model, parameters, tokens[:, :-1], tokens[:, 1:])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters.values(), MAX_GRAD_NORM)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(step, len(batches))
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).cpu().numpy()


@click.command(help=__doc__, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.option("--steps", type=click.IntRange(1), default=300)
@click.option("--dim", type=click.IntRange(1), default=256)
@click.option("--batch", type=click.IntRange(1), default=32)
@click.option("--length", type=click.IntRange(16), default=128, help="A multiple of 16.")
def main(steps, dim, batch, length):
    if length % 16:
        raise click.BadParameter("must be a multiple of 16", param_hint="--length")
    device, batches = resolve_device(None), draw_batches(steps, batch, length)
    model = cs.models.LanguageModel(256, dim, LAYERS, device=device, rng=0)
    parameters = plain_torch.parameters_of(model, device)
    print(f"{', '.join(LAYERS)}; width {dim}; {steps} steps of {batch} x {length} bytes; on {device}")

    theirs = train_with_torch(model, parameters, batches, device)
    ours = train_with_cuspear(model, batches)

    gaps = np.abs(ours / theirs - 1)
    print("step  cuspear  PyTorch    gap")
    for step in np.unique(np.linspace(0, steps - 1, ROWS_SHOWN + 1).astype(int)):
        print(f"{step + 1:4}  {ours[step]:7.4f}  {theirs[step]:7.4f}  {gaps[step]:5.2%}")
    print(f"The largest gap is {gaps.max():.2%}, at step {gaps.argmax() + 1}; the mean is {gaps.mean():.2%}.")
    if not gaps.max() <= TOLERANCE:
        raise click.ClickException(f"the curves are more than {TOLERANCE:.0%} apart")


if __name__ == "__main__":
    main()
