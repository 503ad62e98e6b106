// A score (see scores.cuh) as a warp applies it to its strip's dot products, which are laid out as
// accumulators.
//
// Any score works, row by row. One that gains from seeing whole tiles specialises StripScores.
#pragma once
#include "attention/problem.cuh"

namespace cuspear::attention {

// Accumulator i's column in the tile, less this lane's first.
INLINE constexpr int accumulator_column(int i) { return i / 4 * 8 + i % 2; }
INLINE int lanes_first_column() { return ptx::lane() % 4 * 2; }

// What a specialisation may replace.
struct PlainStripScores {
    static constexpr int kScratchFloats = 0;     // Of shared memory, for each strip.
    static constexpr bool kPresetsDots = false;  // Whether q . k is added to what `start_tile` leaves in s.

    // Starts to load what the warp's next tile needs, a whole step ahead. That tile may lie beyond the keys.
    INLINE void fetch(int) {}
    INLINE void start_tile(float*, int) {}
    INLINE void apply(float*, int) {}
    INLINE float shift(int) const { return -0.f; }
};

template <class C, class Score = typename C::Score>
struct StripScores : PlainStripScores {
    decltype(Score().row(Query())) rows[2];
    const int last_key;

    INLINE StripScores(const Score& score, const Job& job, const Query (&queries)[2], float*)
        : rows{score.row(queries[0]), score.row(queries[1])}, last_key(job.keys - 1) {}

    INLINE void start_tile(float*, int first_key) {
        UNROLLED_FOR (auto& row : rows) row.start_tile(first_key);
    }
    INLINE void apply(float* s, int first_key) {
        if constexpr (!kSame<Score, PositivelyScaled>) {
            const int mine = first_key + lanes_first_column();
            UNROLLED_FOR (int i = 0; i < C::kKeys / 2; i++) {
                const int column = accumulator_column(i);
                s[i] = rows[i / 2 % 2](s[i], Key{min(mine + column, last_key), column});
            }
        }
    }
    INLINE float shift(int r) const { return rows[r].shift(); }
};

}  // namespace cuspear::attention
