// A warp's 16 rows of a job: all of flash attention but the two products and the loads, for every kernel.
// Scores and outputs are laid out as accumulators (see ptx/mma.cuh), so a thread has two rows.
#pragma once
#include "attention/problem.cuh"
#include "attention/softmax.cuh"

namespace cuspear::attention {

template <class C>
struct Strip {
    using T = typename C::T;
    using ScoreRow = decltype(typename C::Score().row(Query()));
    static constexpr int kScores = C::kKeys / 2;

    const Problem<C>& problem;
    const Job& job;
    const int first_row;  // In the tile.
    const Keys seen_by_all;
    ScoreRow score_rows[2];
    Softmax<!kIsHalf<T>, C::kLag> softmax;
    float o[C::kDim / 2] = {};

    INLINE Strip(const Problem<C>& problem, const Job& job, int first_row)
        : problem(problem),
          job(job),
          first_row(first_row),
          seen_by_all{problem.visible(job, first_row + 15).begin, problem.visible(job, first_row).end},
          score_rows{problem.score.row(problem.query(job, row(0))),
                     problem.score.row(problem.query(job, row(1)))} {}

    INLINE void start_tile(int first_key) {
        UNROLLED_FOR (ScoreRow& score : score_rows) score.start_tile(first_key);
    }

    // Turns a tile of dot products into softmax weights. Call `rescale` before they are used.
    INLINE void weigh(float (&s)[kScores], int first_key) {
        const int my_first_key = first_key + ptx::lane() % 4 * 2;
        if constexpr (!kSame<typename C::Score, PositivelyScaled>) {
            UNROLLED_FOR (int i = 0; i < kScores; i++) {
                s[i] =
                    score_rows[i / 2 % 2](s[i], Key{min(my_first_key + column(i), job.keys - 1), column(i)});
            }
        }
        if (first_key < seen_by_all.begin || first_key + C::kKeys > seen_by_all.end) {
            UNROLLED_FOR (int r = 0; r < 2; r++) {
                const Keys keys = problem.visible(job, row(r));
                const int begin = keys.begin - my_first_key, end = keys.end - my_first_key;
                UNROLLED_FOR (int i = 0; i < kScores; i++) {
                    if (i / 2 % 2 == r && (column(i) < begin || column(i) >= end)) s[i] = -kInfinity;
                }
            }
        }
        softmax.update(s, {score_rows[0].shift(), score_rows[1].shift()}, problem.rate);
    }

    INLINE void rescale() { softmax.rescale_earlier(o); }

    INLINE void store() const {
        UNROLLED_FOR (int r = 0; r < 2; r++) {
            const Query query = problem.query(job, row(r));
            const bool exists = row(r) < job.rows;
            const float total = job.overflowed ? __int_as_float(0x7fc00000) : softmax.total(r);
            if (exists && problem.statistics && ptx::lane() % 4 == 0) {
                float* at = problem.statistics.at(query.batch, query.head, query.token, 2 * job.split);
                at[0] = C::kSplit ? softmax.peak[r] : log_sum_exp(softmax.peak[r], total, problem.rate);
                if constexpr (C::kSplit) at[1] = total;
            }
            const float factor = C::kSplit ? 1.f : total == 0.f ? 0.f : 1.f / total;
            store_row(problem.out.at(query.batch, query.head, query.token) + job.split * C::kDim, r, factor,
                      exists ? problem.dim : 0);
        }
    }

  private:
    INLINE int row(int r) const { return first_row + ptx::lane() / 4 + 8 * r; }
    static INLINE constexpr int column(int i) { return i / 4 * 8 + i % 2; }

    // The row must have room for `columns` rounded up to 4.
    template <class Out>
    INLINE void store_row(Out* target, int r, float factor, int columns) const {
        const int quarter = ptx::lane() % 4;
        UNROLLED_FOR (int first = 0; first < C::kDim; first += 16) {
            const float* d = o + first / 2 + 2 * r;
            const float low[] = {d[0] * factor, d[1] * factor}, high[] = {d[4] * factor, d[5] * factor};
            if constexpr (kIsHalf<Out>) {
                // Neighbouring lanes swap a pair, so that a quad writes a whole sector of 32 bytes.
                const u32 pairs[] = {ptx::pack_pair<Out>(low[0], low[1]),
                                     ptx::pack_pair<Out>(high[0], high[1])};
                const bool is_odd = quarter % 2;
                const u32 received = __shfl_xor_sync(kWholeWarp, is_odd ? pairs[0] : pairs[1], 1);
                const Pack<Out, 4> four = {{is_odd ? received : pairs[0], is_odd ? pairs[1] : received}};
                const int at = first + is_odd * 8 + quarter / 2 * 4;
                if (at < columns) four.store(target + at);
            } else {
                const int at = first + 2 * quarter;
                if (at < columns) store_run<2>(target + at, low);
                if (at + 8 < columns) store_run<2>(target + at + 8, high);
            }
        }
    }
};

}  // namespace cuspear::attention
