"""Drawn tokens follow the distribution that temperature, top-k and top-p describe."""

import numpy as np
import pytest

import cuspear as cs
from cuspear.ops.sampling import Sampler, draw_tokens
from cuspear.reference.sampling import split_mix

PROBABILITIES = np.array([0.05, 0.4, 0.1, 0.25, 0.0, 0.2])
DRAWS = 20000


def draw(logits, device, *, seeds, counts, **options):
    rows = len(seeds)
    tokens = draw_tokens(
        cs.asarray(np.tile(logits, (rows, 1)), dtype=np.float32, device=device),
        Sampler.checked(len(logits), **options),
        seeds=cs.asarray(seeds, dtype=np.int64, device=device),
        counts=cs.asarray(counts, dtype=np.int32, device=device),
        history=cs.zeros((rows, 1), dtype=np.int32, device=device),
    )
    return cs.asnumpy(tokens)


def test_the_generator_is_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert split_mix(np.array([1234567]), np.arange(3)).tolist() == published


@pytest.mark.parametrize("varied", ["seeds", "counts"])
@pytest.mark.parametrize(
    "options, kept",
    [
        ({"temperature": 1.0}, [0, 1, 2, 3, 5]),
        ({"temperature": 0.5}, [0, 1, 2, 3, 5]),
        ({"temperature": 3.0, "top_k": 99, "top_p": 1}, [0, 1, 2, 3, 5]),
        ({"temperature": 1.0, "top_k": 3}, [1, 3, 5]),
        ({"temperature": 1.0, "top_p": 0.7}, [1, 3, 5]),
        ({"temperature": 0.5, "top_p": 0.7}, [1, 3]),  # Top-p sees the temperature,
        ({"temperature": 1.0, "top_k": 3, "top_p": 0.7}, [1, 3]),  # and only what top-k has left.
        ({"temperature": 1.0, "top_p": 1e-9}, [1]),
        ({"temperature": 1.0, "top_k": 1}, [1]),
    ],
)
def test_frequencies(device, options, kept, varied):
    with np.errstate(divide="ignore"):
        logits = np.log(PROBABILITIES)
    counters = {"seeds": np.zeros(DRAWS), "counts": np.zeros(DRAWS), varied: np.arange(DRAWS)}
    found = np.bincount(draw(logits, device, **counters, **options), minlength=len(logits)) / DRAWS
    wanted = PROBABILITIES ** (1 / options["temperature"]) * np.isin(range(len(logits)), kept)
    wanted /= wanted.sum()
    assert (np.abs(found - wanted) <= 4 * np.sqrt(wanted * (1 - wanted) / DRAWS)).all()


def test_ties_are_kept_by_a_cut_and_go_to_the_lowest_id_when_greedy(device):
    logits, counters = [-1.0, -0.0, 0.0, 0.0], {"seeds": np.arange(200), "counts": np.zeros(200)}
    assert set(draw(logits, device, **counters)) == {1}
    assert set(draw(logits, device, **counters, temperature=1.0, top_k=2)) == {1, 2, 3}
    assert set(draw(logits, device, **counters, temperature=1.0, top_p=0.1)) == {1, 2, 3}
