"""Generating text: one prefill, then the same graph for every token."""

import itertools
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import numpy as np

from cuspear.arrays import asarray, asnumpy
from cuspear.dtypes import I32, Array
from cuspear.graph import capture
from cuspear.ops import checks
from cuspear.ops.sampling import NO_TOKEN, SEED_TYPE, Sampler, draw_tokens
from cuspear.runtime import memory
from cuspear.runtime.devices import CPU
from cuspear.state import State

if TYPE_CHECKING:
    from cuspear.models.language import LanguageModel

MAX_LENGTH = 1 << 30  # Of a prompt with its new tokens. Positions are 32-bit.
STEPS_BETWEEN_LOOKS = 16  # On a GPU, where looking for end tokens means waiting for it.


class Generation:
    """Sequences that grow together. Making one reads the prompts and draws the first token of each.

    `step()` draws one more and returns the logits that it came from. It never waits for the device.
    """

    def __init__(
        self,
        model: "LanguageModel",
        prompts: list[Array],
        max_new_tokens: int,
        sampler: Sampler,
        generator: "np.random.Generator",
    ) -> None:
        rows, device = len(prompts), model.device
        lengths = [len(prompt) for prompt in prompts]
        # The last token is drawn but never read.
        state = model.init_state(rows, max(lengths) + max_new_tokens - 1)
        self._history = history = memory.zeros((rows, max_new_tokens), I32, device)
        tokens, counts = (memory.zeros((rows,), I32, device) for _ in range(2))
        seeds = asarray(generator.integers(2**63, size=rows, dtype=SEED_TYPE), device=device)

        def advance(ids: Array, state: State, cu_seqlens: Array = None) -> Array:
            logits = model(ids, state=state, cu_seqlens=cu_seqlens, last_only=True)[:, 0]
            draw_tokens(logits, sampler, seeds=seeds, counts=counts, history=history, out=tokens)
            return logits

        ids = asarray(np.concatenate(prompts), device=device)
        if len(set(lengths)) == 1:
            advance(ids.reshape(rows, -1), state)
        else:
            advance(ids[None], state, asarray([0, *itertools.accumulate(lengths)], dtype=I32, device=device))
        self.step = capture(advance, ids=tokens[:, None], state=state)

    def drawn(self, count: int) -> Array:
        """The first `count` new tokens of each sequence, on the host."""
        return asnumpy(self._history[:, :count])

    def finish(self, end_tokens: Collection[int]) -> list[list[int]]:
        """Step until every sequence has drawn an end token or is full. Returns each up to its first."""
        capacity, stops = self._history.shape[1], [*end_tokens, NO_TOKEN]
        stride = 1 if memory.device_of(self._history) == CPU else STEPS_BETWEEN_LOOKS
        count = 1
        while count < capacity:
            if end_tokens and (count - 1) % stride == 0 and np.isin(self.drawn(count), stops).any(1).all():
                break
            self.step()
            count += 1

        results = []
        for row, ids in enumerate(self.drawn(count)):
            ends = np.flatnonzero(np.isin(ids, stops))
            results.append(ids[: ends[0] + 1 if ends.size else count].tolist())
            if results[-1][-1] == NO_TOKEN:
                raise FloatingPointError(
                    f"LanguageModel.generate: all logits are NaN or -inf "
                    f"for new token {ends[0]} of prompt {row}"
                )
        return results


def checked_prompts(prompts: Any, vocab_size: int) -> list[Array]:
    """Each as an int32 vector on the host."""
    if not isinstance(prompts, list | tuple) and not (memory.is_array(prompts) and prompts.ndim):
        raise TypeError(f"prompts must be a list of lists of token ids, got {prompts!r:.80}")
    checked = [_checked_ids(f"prompts[{row}]", ids, vocab_size) for row, ids in enumerate(prompts)]
    for row, ids in enumerate(checked):
        if ids.size == 0:
            raise ValueError(f"prompts[{row}] must have at least one token, got none")
    return checked


def checked_end_tokens(eos_token_id: Any, vocab_size: int) -> list[int]:
    if eos_token_id is None:
        return []
    ids = list(eos_token_id) if np.iterable(eos_token_id) else [eos_token_id]
    return _checked_ids("eos_token_id", ids, vocab_size).tolist()


def check_room(prompts: list[Array], max_new_tokens: int, context_length: int | None) -> None:
    limit = min(context_length or MAX_LENGTH, MAX_LENGTH)
    for row, ids in enumerate(prompts):
        if len(ids) + max_new_tokens > limit:
            raise ValueError(
                f"the {len(ids)} tokens of prompts[{row}] and max_new_tokens = {max_new_tokens} do not fit "
                f"in the model's context of {limit}"
            )


def _checked_ids(name: str, value: Any, vocab_size: int) -> Array:
    if memory.is_array(value):
        ids = asnumpy(value)
    elif isinstance(value, list | tuple | range | bytes):
        ids = np.array(
            [checks.count(f"each of {name}", token, minimum=0) for token in value] or np.zeros(0, I32)
        )
    else:
        raise TypeError(f"{name} must be a list of token ids, got {value!r:.80}")
    checks.below(name, ids, vocab_size)
    checks.indices(name, ids, ["T"])
    return ids.astype(I32)
