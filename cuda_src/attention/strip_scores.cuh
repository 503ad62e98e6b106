// A score (see scores.cuh) as a warp applies it to its strip's dot products, which are laid out as
// accumulators.
//
// Any score works, row by row. One that gains from seeing whole tiles specialises StripScores.
#pragma once
#include "attention/problem.cuh"
#include "ptx/address.cuh"

namespace cuspear::attention {

// Accumulator i's column in the tile, less this lane's first.
INLINE constexpr int accumulator_column(int i) { return i / 4 * 8 + i % 2; }
INLINE int lanes_first_column() { return ptx::lane() % 4 * 2; }

// What a specialisation may replace.
struct PlainStripScores {
    static constexpr int kScratchFloats = 0;     // Of shared memory, for each strip.
    static constexpr bool kPresetsDots = false;  // Whether q . k is added to what `start_tile` leaves in s.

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

// A mask whose entries can be read in pairs: its rows are contiguous, and every tile starts at an even entry.
template <class T>
struct PairedMask : Masked<T> {};

// The next tile's entries are on their way to registers during this one's softmax and products.
template <class C, class T>
struct StripScores<C, PairedMask<T>> : PlainStripScores {
    using Pair = Either<kSame<T, bool>, u32, Pack<Either<kSame<T, bool>, float, T>, 2>>;
    const float scale;
    const int keys;
    const T* rows[2];
    Pair pairs[C::kKeys / 4] = {};

    INLINE StripScores(const PairedMask<T>& score, const Job& job, const Query (&queries)[2], float*)
        : scale(score.scale), keys(job.keys) {
        UNROLLED_FOR (int r = 0; r < 2; r++)
            rows[r] =
                score.mask.at(queries[r].batch, queries[r].head, queries[r].token) + lanes_first_column();
        if (job.steps > 0) fetch(job.first_key);
    }

    INLINE void apply(float* s, int first_key) {
        UNROLLED_FOR (int i = 0; i < C::kKeys / 2; i++) {
            if constexpr (kSame<T, bool>) {
                s[i] = pairs[i / 2] & 0xff << i % 2 * 8 ? s[i] * scale : -kInfinity;
            } else {
                s[i] = fmaf(s[i], scale, pairs[i / 2][i % 2]);
            }
        }
        fetch(first_key + C::kKeys);
    }

  private:
    // Pairs beyond the last key stay as they were, since their scores are dropped.
    INLINE void fetch(int first_key) {
        const int left = keys - first_key - lanes_first_column();
        const T* entries[] = {ptx::advance(rows[0], first_key), ptx::advance(rows[1], first_key)};
        UNROLLED_FOR (int i = 0; i < C::kKeys / 4; i++) {
            const T* pair = entries[i % 2] + i / 2 * 8;
            if (i / 2 * 8 >= left) continue;
            if constexpr (kSame<T, bool>) {
                pairs[i] = *reinterpret_cast<const u16*>(pair);
            } else {
                pairs[i] = Pair::load(pair);
            }
        }
    }
};

}  // namespace cuspear::attention
