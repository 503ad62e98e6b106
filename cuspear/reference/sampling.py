"""Drawing tokens: the largest of logit / temperature + Gumbel noise is a draw from the softmax."""

import numpy as np

from cuspear.dtypes import F64, Array

NO_TOKEN = -1  # What the history gets for a row whose logits are all NaN or -inf.


def draw_tokens(
    logits: Array, seeds: Array, counts: Array, history: Array, temperature: float, top_k: int, top_p: float
) -> Array:
    """A token for each row, which also goes to history[row, counts[row]] if that exists. Advances counts."""
    scores = np.fmax(np.asarray(logits, F64), -np.inf)
    if temperature:
        kept = scores >= cutoffs(scores, temperature, top_k, top_p)
        scores = np.where(kept, scores + temperature * gumbel_noise(seeds, counts, scores.shape[1]), -np.inf)
    ids = np.where(scores.max(axis=1) > -np.inf, scores.argmax(axis=1), NO_TOKEN)
    has_room = (counts >= 0) & (counts < history.shape[1])
    history[has_room, counts[has_room]] = ids[has_room]
    counts += 1
    return np.maximum(ids, 0)


def cutoffs(logits: Array, temperature: float, top_k: int, top_p: float) -> Array:
    """[B,1]: the lowest logit that top-k, and then top-p, keep. Every token that ties with it is kept."""
    ordered = np.sort(logits, axis=1)[:, ::-1]
    peak, lowest = ordered[:, :1], ordered[:, top_k - 1 : top_k]
    if top_p == 1:
        return lowest
    weights = np.where(ordered == peak, 1.0, np.exp((ordered - peak) / temperature))
    sums = np.cumsum(weights * (ordered >= lowest), axis=1)
    return np.take_along_axis(ordered, (sums >= top_p * sums[:, -1:]).argmax(axis=1, keepdims=True), axis=1)


def gumbel_noise(seeds: Array, counts: Array, vocab_size: int) -> Array:
    """[B,vocab_size], a function of each row's seed and count and of the token's id."""
    bits = split_mix(split_mix(seeds, counts)[:, None], np.arange(vocab_size)) >> 32
    uniform = np.minimum((bits + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -np.log(-np.log1p(-uniform))


def split_mix(seeds: Array, indices: Array) -> Array:
    """Those outputs of the generator SplitMix64 (Steele, Lea and Flood, 2014)."""
    z = seeds.astype(np.uint64) + (indices.astype(np.uint32).astype(np.uint64) + 1) * 0x9E3779B97F4A7C15
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
    z = (z ^ z >> 27) * 0x94D049BB133111EB
    return z ^ z >> 31
