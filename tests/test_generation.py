"""`generate`, and decoding by hand with a state."""

import numpy as np
import pytest
from array_helpers import assert_close
from language_helpers import HYBRID, VOCAB, Smoother, batch, small_model

import cuspear as cs
from cuspear.models import generation

MIXERS = {
    **{name: name for name in HYBRID},
    "window": ("attention", {"window": 5}),
    "own": (Smoother, {"width": 3}),
}
ALL = list(MIXERS.values())
PROMPTS = [[3, 1, 4, 1, 5, 9, 2, 6] * 3, [7], [2, 7, 1, 8, 2]]


def make(layers, device):
    """The model, and how far its logits may be off, over the largest. The GPU's fast kernels are 16-bit."""
    dtype, tolerance = (np.float32, 1e-4) if device == "cpu" else (cs.bfloat16, 0.04)
    return small_model(layers, device=device, dtype=dtype), tolerance


def assert_greedy(model, prompt, new, tolerance):
    """Each new token is the likeliest, up to rounding, in one prefill of that sequence alone."""
    logits = cs.asnumpy(model([prompt + new[:-1]]))[0, len(prompt) - 1 :]
    assert_close(logits[range(len(new)), new], logits.max(axis=1), tolerance)


@pytest.mark.parametrize("name", MIXERS)
def test_decoding_token_by_token_gives_the_logits_of_one_prefill(device, name):
    model, tolerance = make([MIXERS[name]] * 2, device)
    ids, _ = batch(tokens=36)
    state = model.init_state(2, 36)
    step = cs.capture(model, ids[:, :1], state=state)
    stepwise = [cs.asnumpy(step(ids[:, t : t + 1])) for t in range(36)]
    assert_close(np.concatenate(stepwise, axis=1), model(ids), tolerance)


@pytest.mark.parametrize("prompts", [PROMPTS, [[1, 2, 3], [4, 5, 6]], [[9]]], ids=["unequal", "equal", "one"])
def test_greedy_tokens_are_the_likeliest_for_each_prompt_alone(device, prompts):
    model, tolerance = make(ALL, device)
    for prompt, new in zip(prompts, model.generate(prompts, 20), strict=True):
        assert len(new) == 20
        assert_greedy(model, prompt, new, tolerance)


def test_a_finished_row_is_reset_and_reused_while_the_others_go_on(device):
    model, tolerance = make(ALL, device)
    (first, second, third), _ = batch(rows=3, tokens=24)
    state = model.init_state(2, 24)
    step = cs.capture(model, [[0], [0]], state=state)
    model(np.concatenate([first[:4], second[:20]])[None], state=state, cu_seqlens=[0, 4, 24])
    logits = [cs.asnumpy(step([[first[4 + t]], [second[20 + t]]])) for t in range(4)]  # Row 1 is now full.
    state.reset([1])
    model(third[None, :3], state=state[1:2])
    logits += [cs.asnumpy(step([[first[8 + t]], [third[3 + t]]])) for t in range(16)]
    logits = np.concatenate(logits, axis=1)
    assert_close(logits[0], model(first[None])[0, 4:], tolerance)
    assert_close(logits[1, 4:], model(third[None])[0, 3:19], tolerance)


def test_a_seed_gives_the_same_tokens_and_a_generator_advances(device):
    model, _ = make(ALL, device)
    options = {"temperature": 1.0, "top_k": 20, "top_p": 0.9}
    generator = np.random.default_rng(5)
    first, second = (model.generate([[1, 2]] * 2, 12, rng=generator, **options) for _ in range(2))
    assert first == model.generate([[1, 2]] * 2, 12, rng=5, **options)
    assert first != second
    assert first[0] != first[1]


def test_each_row_stops_at_its_first_end_token_which_is_included(device):
    model, _ = make(ALL, device)
    options = {"temperature": 1.0, "rng": 0}
    whole = model.generate(PROMPTS, 24, **options)
    for ends in whole[0][0], [whole[0][19]], {row[3] for row in whole}, []:
        stops = [ends] if isinstance(ends, int) else ends
        lengths = [next((i + 1 for i, token in enumerate(row) if token in stops), 24) for row in whole]
        wanted = [row[:length] for row, length in zip(whole, lengths, strict=True)]
        assert model.generate(PROMPTS, 24, eos_token_id=ends, **options) == wanted


def test_steps_stop_soon_after_the_last_end_token_and_seldom_wait(device, monkeypatch):
    model, _ = make(["attention"], device)
    (whole,) = model.generate([[1]], 5, temperature=1.0, rng=0)
    looks, drawn = [], generation.Generation.drawn
    monkeypatch.setattr(generation.Generation, "drawn", lambda self, n: looks.append(n) or drawn(self, n))
    (new,) = model.generate([[1]], 500, temperature=1.0, rng=0, eos_token_id=whole[-1])
    assert new == whole
    assert looks == ([1, 2, 3, 4, 5, 5] if device == "cpu" else [1, 17, 17])


def test_logits_of_nan_are_an_error_and_not_a_token(device):
    model, _ = make(["attention"], device)
    embedding = cs.asnumpy(model.model.embed_tokens.weight).copy()
    embedding[7] = np.nan
    model.load_state_dict({"model.embed_tokens.weight": embedding}, strict=False)
    with pytest.raises(FloatingPointError, match="new token 0 of prompt 1"):
        model.generate([[1, 2], [7]], 1)


def test_arrays_bytes_and_nothing_to_do():
    model = small_model(["phalanx"], context_length=5)
    wanted = model.generate([[1, 2]], 3)
    assert model.generate(np.array([[1, 2]], np.uint8), 3) == model.generate([b"\1\2"], 3) == wanted
    assert model.generate([[1, 2]], 1) == [wanted[0][:1]]
    assert model.generate([[1], [2]], 0) == [[], []]
    assert model.generate([], 3) == []


@pytest.mark.parametrize(
    "options, message",
    [
        ({"prompts": "text"}, "prompts must be a list of lists"),
        ({"prompts": [1, 2]}, r"prompts\[0\] must be a list of token ids"),
        ({"prompts": [[1], []]}, r"prompts\[1\] must have at least one token"),
        ({"prompts": [[VOCAB]]}, "must be from 0 to 49"),
        ({"prompts": [[2**70]]}, "must be from 0 to 49"),
        ({"prompts": [[-1]]}, "must be at least 0"),
        ({"prompts": [[1.5]]}, "must be an integer"),
        ({"prompts": np.ones((1, 2))}, "must hold integers"),
        ({"prompts": [[1], [1] * 7]}, r"7 tokens of prompts\[1\] .* context of 10"),
        ({"max_new_tokens": -1}, "max_new_tokens must be at least 0"),
        ({"temperature": -1}, "temperature must be 0 or more"),
        ({"temperature": np.nan}, "temperature must be finite"),
        ({"top_k": 0}, "top_k must be at least 1"),
        ({"top_p": 0}, "top_p must be above 0"),
        ({"top_p": 1.5}, "top_p must be above 0 and at most 1"),
        ({"eos_token_id": [1, VOCAB]}, "eos_token_id must be from 0 to 49"),
        ({"rng": -1}, "rng must be"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    model = small_model(["attention"], context_length=10)
    with pytest.raises((TypeError, ValueError), match=f"LanguageModel.generate: .*{message}"):
        model.generate(**{"prompts": [[1]], "max_new_tokens": 4, **options})
