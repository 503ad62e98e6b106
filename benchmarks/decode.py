"""Time the step that `generate` replays: batch 1, the shape of Llama 3 8B, random weights, context 1024.

A step must read every weight but the embedding, so its speed is given beside that of a device copy. Then
the timed tokens, and the last step's logits, are checked against one prefill of the whole sequence.
"""

import functools
import time

import click
import numpy as np

import cuspear as cs
from cuspear.cli import output
from cuspear.cli.bench import required_gpu
from cuspear.models.generation import Generation
from cuspear.nn.parameters import drawing, independent_draws
from cuspear.ops.sampling import Sampler
from cuspear.profiler import ceilings
from cuspear.profiler.tracing import by_kernel
from cuspear.runtime import raw
from cuspear.runtime.streams import Stopwatch

VOCAB, DIM, MLP_DIM, LAYERS = 128256, 4096, 14336, 32
ATTENTION = {"heads": 32, "kv_heads": 8, "rope_theta": 500000.0}
CONTEXT, WARM_UP_STEPS = 1024, 4
TARGET_SHARE_OF_COPY = 0.78
# In standard deviations of the logits; the best is about 4.4 above their mean. Both sides round to bfloat16.
RMS_TOLERANCE, SHORTFALL_TOLERANCE = 0.05, 0.25


def device_draws(device):
    """Each weight repeats a run of random values, from a start of its own, and is filled on the device."""

    @functools.cache
    def values(fan_in):
        run = independent_draws((raw.PATTERN_LENGTH,), fan_in, np.random.default_rng(fan_in))
        return run.astype(cs.bfloat16)

    def draw(shape, fan_in, generator):
        return raw.tiled(np.roll(values(fan_in), generator.integers(raw.PATTERN_LENGTH)), shape, device)

    return drawing(draw)


def show_split(model, prompt):
    """Launches are timed one at a time, so they add up to more than a replay, in which they overlap."""
    state = model.init_state(1, CONTEXT + 1)
    model(prompt[None], state=state, last_only=True)
    with cs.profiler.trace() as launches:
        model(prompt[None, :1], state=state)
    output.show(output.kernel_table(by_kernel(launches)))


def check(model, prompt, tokens, last_logits):
    """What is wrong with the greedy `tokens` that followed `prompt`."""
    sequence = np.concatenate([prompt, tokens[:-1]])
    logits = cs.asnumpy(model(sequence[None])[0, len(prompt) - 1 :])
    shortfall = (logits.max(axis=1) - logits[np.arange(len(tokens)), tokens]).max() / logits.std()
    error = np.sqrt(np.mean((cs.asnumpy(last_logits[0]) - logits[-1]) ** 2)) / logits.std()
    print(
        f"Against one prefill, in standard deviations of the logits: the last step's are off by {error:.2g} "
        f"(RMS), and no token is more than {shortfall:.2g} below the best"
    )
    problems = [] if error <= RMS_TOLERANCE else ["the logits differ from a prefill's"]
    return problems + ([] if shortfall <= SHORTFALL_TOLERANCE else ["a token is not the likeliest"])


@click.command(help=__doc__, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.option("--steps", type=click.IntRange(1, 4096), default=64, help="How many to time.")
@click.option("--split", is_flag=True, help="Also show the time of each kernel of the model.")
def main(steps, split):
    device, start = required_gpu(), time.perf_counter()
    with device_draws(device):
        layers = [("attention", ATTENTION)] * LAYERS
        model = cs.models.LanguageModel(VOCAB, DIM, layers, mlp_dim=MLP_DIM, device=device, rng=0)
    print(f"{cs.device_info(device).name}; building the model took {time.perf_counter() - start:.1f} s")

    generator = np.random.default_rng(0)
    prompt, count = generator.integers(VOCAB, size=CONTEXT, dtype=np.int32), 1 + WARM_UP_STEPS + steps
    generation = Generation(model, [prompt], count, Sampler.checked(VOCAB), generator)
    for _ in range(WARM_UP_STEPS):
        generation.step()
    with Stopwatch() as stopwatch:
        for _ in range(steps):
            logits = generation.step()
    ms = stopwatch.ms / steps

    nbytes = sum(weight.nbytes for name, weight in model.state_dict().items() if "embed" not in name)
    speed, copy_speed = 1e3 * nbytes / ms, ceilings.bytes_per_second(device)
    verdict = "meets" if speed >= TARGET_SHARE_OF_COPY * copy_speed else "misses"
    print(
        f"A token takes {ms:.2f} ms ({1e3 / ms:.0f} a second): {nbytes / 1e9:.2f} GB of weights at "
        f"{speed / 1e12:.2f} TB/s.\nThat is {speed / copy_speed:.1%} of a copy's "
        f"{copy_speed / 1e12:.2f} TB/s, which {verdict} the target of {TARGET_SHARE_OF_COPY:.0%}"
    )
    if problems := check(model, prompt, generation.drawn(count)[0], logits):
        raise click.ClickException("; ".join(problems))
    if split:
        show_split(model, prompt)


if __name__ == "__main__":
    main()
