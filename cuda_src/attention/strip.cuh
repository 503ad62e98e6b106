// A warp's 16 rows of a job: all of flash attention but the two products and the loads, for every kernel.
// Scores and outputs are laid out as accumulators (see ptx/mma.cuh), so a thread has two rows.
#pragma once
#include "attention/mask_scores.cuh"
#include "attention/sam_patch_scores.cuh"
#include "attention/sam_scores.cuh"
#include "attention/softmax.cuh"
#include "ptx/address.cuh"

namespace cuspear::attention {

// Writes a row's statistics if `writes`, and returns the factor of its weighted values.
template <class C>
INLINE float finish_row(const Problem<C>& problem, const Job& job, const Query& query, float peak, float sum,
                        bool writes) {
    const float total = job.overflowed ? quiet_nan() : sum;
    if (problem.statistics && writes) {
        float* at = problem.statistics.at(query.batch, query.head, query.token, 2 * job.split);
        at[0] = C::kSplit ? peak : log_sum_exp(peak, total, problem.rate);
        if constexpr (C::kSplit) at[1] = total;
    }
    if constexpr (C::kSplit) return 1.f;
    const float inverse = kIsHalf<typename C::T> ? ptx::reciprocal(total) : 1.f / total;
    return total == 0.f ? 0.f : inverse;
}

template <class C>
struct Strip {
    using T = typename C::T;
    static constexpr int kScores = C::kKeys / 2;
    // Of shared memory, for all the strips of a tile.
    static constexpr int kScratchBytes = C::kRows / 16 * StripScores<C>::kScratchFloats * sizeof(float);

    const Problem<C>& problem;
    const Job& job;
    const int first_row;     // In the tile.
    const int stride;        // From one of this warp's tiles of keys to its next.
    const Keys seen_by_all;  // A tile within these needs no mask.
    StripScores<C> scores;
    Softmax<!kIsHalf<T>> softmax;
    float o[C::kDim / 2] = {};

    // The warp takes the job's steps `turn`, `turn + turns` and so on.
    INLINE Strip(const Problem<C>& problem, const Job& job, int first_row, void* scratch, int turn = 0,
                 int turns = 1)
        : problem(problem),
          job(job),
          first_row(first_row),
          stride(turns * Problem<C>::kStep),
          seen_by_all{problem.visible(job, first_row + 15).begin, problem.visible(job, first_row).end},
          scores(problem.score, job, {problem.query(job, row(0)), problem.query(job, row(1))},
                 static_cast<float*>(scratch) + first_row / 16 * StripScores<C>::kScratchFloats) {
        if (turn < job.steps) scores.fetch(job.first_key + turn * Problem<C>::kStep);
    }

    // Turns a tile of dot products into softmax weights. Call `rescale` before they are used.
    INLINE void weigh(float (&s)[kScores], int first_key) {
        make_scores(s, first_key, seen_by_all);
        softmax.update(s, {scores.shift(0), scores.shift(1)}, problem.rate);
    }

    INLINE void rescale() { softmax.rescale_earlier(o); }

    // Both of those for consecutive strips. Every branch comes before the first exponential, so the compiler
    // can weave the exponentials into the product that follows.
    template <int kStrips>
    static INLINE void weigh_and_rescale(Strip (&strips)[kStrips], float (&s)[kStrips][kScores],
                                         int first_key) {
        const float rate = strips[0].problem.rate;
        float shifts[kStrips][2];
        bool lags = false;
        const Keys unmasked = {strips[kStrips - 1].seen_by_all.begin, strips[0].seen_by_all.end};
        UNROLLED_FOR (int i = 0; i < kStrips; i++) strips[i].make_scores(s[i], first_key, unmasked);
        UNROLLED_FOR (int i = 0; i < kStrips; i++) {
            UNROLLED_FOR (int r = 0; r < 2; r++) shifts[i][r] = strips[i].scores.shift(r);
            lags |= strips[i].softmax.lags_behind(s[i], shifts[i], rate);
        }
        if (__any_sync(kWholeWarp, lags)) {
            UNROLLED_FOR (int i = 0; i < kStrips; i++) {
                strips[i].softmax.follow(s[i], shifts[i], rate);
                strips[i].rescale();
            }
        }
        UNROLLED_FOR (int i = 0; i < kStrips; i++) strips[i].softmax.exponentiate(s[i], rate);
    }

    INLINE void store() const {
        if (first_row >= job.rows) return;
        UNROLLED_FOR (int r = 0; r < 2; r++) {
            if (C::kRows == 16 && r == 1 && job.rows <= 8) break;
            const Query query = problem.query(job, row(r));
            const bool exists = row(r) < job.rows;
            const float factor = finish_row(problem, job, query, softmax.peak[r], softmax.total(r),
                                            exists && ptx::lane() % 4 == 0);
            store_row(problem.out.at(query.batch, query.head, query.token) + job.split * C::kDim, r, factor,
                      exists ? problem.dim : 0);
        }
    }

  private:
    INLINE int row(int r) const { return first_row + ptx::lane() / 4 + 8 * r; }

    INLINE void make_scores(float (&s)[kScores], int first_key, Keys unmasked) {
        scores.apply(s, first_key);
        scores.fetch(first_key + stride);
        if (first_key >= unmasked.begin && first_key + C::kKeys <= unmasked.end) return;
        UNROLLED_FOR (int r = 0; r < 2; r++) {
            const Keys keys = problem.visible(job, row(r));
            const auto visible =
                my_keys_before(keys.end - first_key) & ~my_keys_before(keys.begin - first_key);
            UNROLLED_FOR (int j = 0; j < kScores / 2; j++) {
                if (!(visible >> j & 1)) s[j / 2 * 4 + 2 * r + j % 2] = -kInfinity;
            }
        }
    }

    // A bit for each of a row's scores in this lane, set if it lies before the tile's column `end`. One
    // instruction turns several such bits into predicates, which is cheaper than comparing each column.
    static INLINE auto my_keys_before(int end) {
        const int columns = clamp(end - lanes_first_column(), 0, C::kKeys);
        const u64 bits = (1ull << (columns / 8 * 2 + min(columns % 8, 2))) - 1;
        return Either<(C::kKeys > 128), u64, u32>(bits);
    }

    // The row must have room for `columns` rounded up to 4.
    template <class Out>
    INLINE void store_row(Out* target, int r, float factor, int columns) const {
        const int quarter = ptx::lane() % 4;
        const bool is_odd = quarter % 2;
        const int mine = kIsHalf<Out> ? is_odd * 8 + quarter / 2 * 4 : 2 * quarter;
        target = ptx::advance(target, mine), columns -= mine;
        UNROLLED_FOR (int first = 0; first < C::kDim; first += 16) {
            const float* d = o + first / 2 + 2 * r;
            const float low[] = {d[0] * factor, d[1] * factor}, high[] = {d[4] * factor, d[5] * factor};
            if constexpr (kIsHalf<Out>) {
                // Neighbouring lanes swap a pair, so that a quad writes a whole sector of 32 bytes.
                const u32 pairs[] = {ptx::pack_pair<Out>(low[0], low[1]),
                                     ptx::pack_pair<Out>(high[0], high[1])};
                const u32 received = __shfl_xor_sync(kWholeWarp, is_odd ? pairs[0] : pairs[1], 1);
                const Pack<Out, 4> four = {{is_odd ? received : pairs[0], is_odd ? pairs[1] : received}};
                if (first < columns) four.store(target + first);
            } else {
                if (first < columns) store_run<2>(target + first, low);
                if (first + 8 < columns) store_run<2>(target + first + 8, high);
            }
        }
    }
};

}  // namespace cuspear::attention
