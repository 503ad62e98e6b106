"""Time a whole training step of a 1B hybrid, optimiser included, and split it by kernel.

Work is counted as 6 x matrix parameters x tokens, plus causal attention at 3.5 times its forward pass. The
embedding is a lookup and does not count. Afterwards one more step is checked against plain PyTorch: its loss,
every gradient, and every updated weight.
"""

import functools
import math
import time

import click
import numpy as np

import cuspear as cs
from cuspear.cli import output
from cuspear.cli.bench import required_gpu
from cuspear.nn.parameters import drawing, repeated_draws
from cuspear.profiler.tracing import by_kernel
from cuspear.runtime.streams import Stopwatch

VOCAB, DIM, MLP_DIM, HEADS, PAIRS = 32768, 2048, 5632, 16, 8
BATCH, LENGTH = 2, 8192
LR, MAX_GRAD_NORM = 3e-5, 1.0
TARGET_TFLOPS = 445
# Relative errors. Both sides round their activations to bfloat16; the update is float32 on both.
LOSS_TOLERANCE, GRAD_TOLERANCE, UPDATE_TOLERANCE = 1e-3, 0.1, 1e-2


def quick_draws():
    """Weights as windows on one run of bfloat16 values for each scale, so that the host makes no copies."""
    spare = 1 << 16

    @functools.cache
    def values(fan_in):
        run = repeated_draws((spare + 1,), fan_in, np.random.default_rng(fan_in)).astype(cs.bfloat16)
        return np.resize(run, max(VOCAB, 2 * MLP_DIM) * DIM + spare)

    def draw(shape, fan_in, generator):
        window = values(fan_in)[generator.integers(spare) :][: math.prod(shape)].reshape(shape)
        return window if len(shape) > 1 else window.copy()  # Phalanx writes to its bias.

    return drawing(draw)


def count_flops(model):
    matrices = sum(w.size for name, w in model.state_dict().items() if w.ndim == 2 and "embed" not in name)
    causal_forward = 2 * BATCH * LENGTH**2 * DIM
    return 6 * matrices * BATCH * LENGTH + 3.5 * PAIRS * causal_forward


def show_split(step):
    with cs.profiler.trace() as launches:
        step()
    output.show(output.kernel_table(by_kernel(launches)))


def check_step(model, optimizer, ids, targets):
    """What is wrong with one more step. PyTorch is imported late, so that the timings come first."""
    import cupy
    import plain_torch
    import torch

    def error(got, want):
        return float((got - want).norm() / want.norm())

    loss, grads = model.loss_and_grads(ids, targets)
    cupy.get_default_memory_pool().free_all_blocks()
    grads = {name: torch.from_dlpack(grad) for name, grad in grads.items()}
    weights = {name: torch.from_dlpack(weight) for name, weight in model.state_dict().items()}
    state = {name: torch.from_dlpack(array) for name, array in optimizer.state_dict().items()}

    peer = {name: weight.to(torch.float32, copy=True).requires_grad_() for name, weight in weights.items()}
    with torch.autocast("cuda", torch.bfloat16):
        tokens = (torch.from_dlpack(array).long() for array in (ids, targets))
        peer_loss = plain_torch.loss(model, peer, *tokens, recompute=True)
    peer_loss.backward()
    grad_errors = {name: error(grads[name], peer[name].grad) for name in grads}

    # The optimisers get the same gradients and the same state.
    peer_optimizer = plain_torch.optimizer_of(peer, LR, fused=True)
    for name, parameter in peer.items():
        parameter.data.copy_(state[f"master.{name}"])
        parameter.grad.copy_(grads[name])
        moments = {"exp_avg": state[f"first_moment.{name}"], "exp_avg_sq": state[f"second_moment.{name}"]}
        peer_optimizer.state[parameter] = {"step": state["step"].float()} | {
            key: moment.clone() for key, moment in moments.items()
        }
    torch.nn.utils.clip_grad_norm_(peer.values(), MAX_GRAD_NORM)
    peer_optimizer.step()
    peer_updates = {name: peer[name].grad.copy_(peer[name].data - state[f"master.{name}"]) for name in peer}
    optimizer.step(grads)
    update_errors = {
        name: float((state[f"master.{name}"] - peer[name].data).norm() / update.norm())
        for name, update in peer_updates.items()
    }

    problems = [
        f"{n} is not its master" for n, w in weights.items() if not w.equal(state[f"master.{n}"].to(w))
    ]
    for title, errors, tolerance in (
        ("loss", {f"{float(loss):.4f}": abs(float(loss) / peer_loss.item() - 1)}, LOSS_TOLERANCE),
        ("gradient", grad_errors, GRAD_TOLERANCE),
        ("update", update_errors, UPDATE_TOLERANCE),
    ):
        worst = max(errors, key=errors.get)
        print(f"Against PyTorch, the worst {title} is off by {errors[worst]:.2g} ({worst})")
        problems += [
            f"the {title} {name} is off by {e:.2g}" for name, e in errors.items() if not e <= tolerance
        ]
    return problems


@click.command(help=__doc__, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.option("--steps", type=click.IntRange(1), default=10, help="How many to time, after two to warm up.")
@click.option("--deterministic/--unordered", default=True, help="How attention sums the gradient of q.")
def main(steps, deterministic):
    device, start = required_gpu(), time.perf_counter()
    layers = ["phalanx", ("attention", {"deterministic": deterministic})] * PAIRS
    with quick_draws():
        model = cs.models.LanguageModel(
            VOCAB, DIM, layers, heads=HEADS, mlp_dim=MLP_DIM, device=device, rng=0
        )
    optimizer = cs.optim.AdamW(model, LR, max_grad_norm=MAX_GRAD_NORM)
    tokens = np.random.default_rng(0).integers(VOCAB, size=(BATCH, LENGTH + 1), dtype=np.int32)
    ids, targets = (cs.asarray(part, device=device) for part in (tokens[:, :-1], tokens[:, 1:]))
    print(f"{cs.device_info(device).name}; building the model took {time.perf_counter() - start:.1f} s")

    def step():
        loss, grads = model.loss_and_grads(ids, targets)
        optimizer.step(grads)
        return loss

    losses = [float(step()), step()]
    with Stopwatch() as stopwatch:
        losses += [step() for _ in range(steps)]
    ms = stopwatch.ms / steps
    tflops = count_flops(model) / ms / 1e9
    verdict = "meets" if tflops >= TARGET_TFLOPS else "misses"
    print(f"A step takes {ms:.1f} ms: {tflops:.0f} TFLOP/s, which {verdict} the target of {TARGET_TFLOPS}")
    print(f"On one batch, the loss went from {losses[0]:.4f} to {float(losses[-1]):.4f}")
    show_split(step)
    if problems := check_step(model, optimizer, ids, targets):
        raise click.ClickException("; ".join(problems[:8]))


if __name__ == "__main__":
    main()
