// A mask and a score for flash attention. See attention/masks.cuh and attention/scores.cuh.
#pragma once
#include "attention/masks.cuh"
#include "attention/scores.cuh"

// A query sees its own chunk of tokens whole, and every earlier chunk.
struct ChunkCausal {
    int chunk;

    INLINE cuspear::attention::Keys visible(int position) const {
        return {0, (position / chunk + 1) * chunk};
    }
};

// Scores are squashed into (-cap, cap).
struct SoftCapped {
    float scale, cap;

    INLINE auto row(const cuspear::attention::Query&) const {
        return cuspear::attention::plain_row(
            [this](float dot, auto) { return cap * tanhf(dot * scale / cap); });
    }
};
