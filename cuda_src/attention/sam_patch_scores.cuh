// SAM's position bias (see sam_scores.cuh) for any grid, from terms in global memory.
//
// The order of the keys is free, so sam_patches.cuh lists them in bands of kWidth columns of the grid. A tile
// is then a patch of it, and its scores share few terms: 128 keys need 8 of by_row and 16 of by_column.
#pragma once
#include "attention/strip_scores.cuh"

namespace cuspear::attention {

// The terms are [batch, head, query, row or column], padded to whole patches with -infinity.
template <int kWidth>
struct PatchedSamBias {
    View<const float, 4> by_row, by_column;
    Divisor band_keys;  // A whole number of tiles.
    float scale;
};

template <class C, int kWidth>
struct StripScores<C, PatchedSamBias<kWidth>> : PlainStripScores {
    // A lane has a pair in every 8 keys, and so meets every kRowStep-th row of a patch.
    static constexpr int kPairsAcross = ceil_div(kWidth, 8), kRowStep = ceil_div(8, kWidth);
    static constexpr int kRows = C::kKeys / 8 / kPairsAcross;
    static constexpr int kRun = kRowStep > 1 || kRows % 2 ? 1 : kRows % 4 ? 2 : 4;
    static_assert(kWidth >= 2 && C::kKeys % kWidth == 0);

    const PatchedSamBias<kWidth>& bias;
    const int keys;
    const float *by_row[2], *by_column[2];
    int band = -1;
    float row_terms[2][kRows], column_terms[2][2 * kPairsAcross];

    INLINE StripScores(const PatchedSamBias<kWidth>& bias, const Job& job, const Query (&queries)[2], float*)
        : bias(bias), keys(job.keys) {
        UNROLLED_FOR (int r = 0; r < 2; r++) {
            const Query& query = queries[r];
            by_row[r] = bias.by_row.at(query.batch, query.head, query.token) + lanes_first_column() / kWidth;
            by_column[r] =
                bias.by_column.at(query.batch, query.head, query.token) + lanes_first_column() % kWidth;
        }
    }

    INLINE void fetch(int first_key) {
        if (first_key >= keys) return;
        int its_band = first_key;
        const u32 first_row = u32(bias.band_keys.split_off(its_band)) / kWidth;
        UNROLLED_FOR (int r = 0; r < 2; r++) {
            UNROLLED_FOR (int y = 0; y < kRows; y += kRun)
                load_run<kRun>(row_terms[r] + y, by_row[r] + first_row + y * kRowStep);
        }
        if (its_band == band) return;
        band = its_band;
        UNROLLED_FOR (int r = 0; r < 2; r++) {
            UNROLLED_FOR (int j = 0; j < kPairsAcross; j++)
                load_run<2>(column_terms[r] + 2 * j, by_column[r] + band * kWidth + 8 * j);
        }
    }

    INLINE void apply(float* s, int) {
        UNROLLED_FOR (int i = 0; i < C::kKeys / 2; i++) {
            const int r = i / 2 % 2, pair = i / 4;
            s[i] = fmaf(s[i], bias.scale, column_terms[r][pair % kPairsAcross * 2 + i % 2]) +
                   row_terms[r][pair / kPairsAcross];
        }
    }
};

}  // namespace cuspear::attention
