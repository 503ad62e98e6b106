// A block's walk along the columns of its job, for sm_80 and newer. cp.async keeps one step ahead.
//
// Options: T; kDim, the head dim rounded up to 16; Score; kIsKeySide; kRows and kColumns, the tile; kWarps.
#pragma once
#include "attention/backward/side.cuh"
#include "attention/warp_products.cuh"

namespace cuspear::attention {

// The options under which the forward pass's products multiply rows by columns, and what they add to.
template <class C>
struct SweepProducts {
    using T = typename C::T;
    static constexpr int kDim = C::kDim, kKeys = C::kColumns;
    static constexpr bool kHoldsQueries = false;
};
template <class C>
struct Strip<SweepProducts<C>> {
    float o[C::kDim / 2] = {};
};

namespace backward {

// [batch, head, token, channel], with 16-byte aligned rows.
template <class T>
struct Operands {
    View<const T, 4> scored;  // q or k.
    View<const T, 4> valued;  // dout or v.
};

template <class C>
struct SweepArgs {
    Operands<typename C::T> rows, columns;
    View<float, 4> statistics;  // [batch, head, token], a Statistics each.
    Side side;
    typename C::Score score;
    Divisor tiles, group;  // A group's query heads share a key head.
    int dim;
    float rate;  // See softmax.cuh.

    // Under a causal mask, the longest jobs come first.
    INLINE Job job() const {
        int rest = blockIdx.x;
        const int tile = tiles.split_off(rest);
        return side.job<C::kRows, C::kColumns>(C::kIsKeySide ? tile : tiles.value - 1 - tile, rest);
    }
};

// With kOperands = 1, only what the scores need is loaded.
template <class C, int kOperands>
struct Sweep {
    using T = typename C::T;
    static constexpr int kThreads = C::kWarps * kWarpSize, kStrips = C::kRows / (kStripRows * C::kWarps);
    static constexpr int kPanel = 128 / sizeof(T), kChannels = ceil_div(C::kDim, kPanel) * kPanel;
    using Products =
        Either<kIsHalf<T>, TensorCoreProducts<SweepProducts<C>, kStrips>, FloatProducts<SweepProducts<C>>>;
    using Scores = typename Products::Scores;
    using Sums = Strip<SweepProducts<C>>[kStrips];
    struct Shared {
        SharedTile<T, C::kRows, kChannels> rows[kOperands];
        SharedTile<T, C::kColumns, kChannels> columns[2][kOperands];
        Statistics statistics[2][C::kColumns];  // On the key side.
    };
    struct Step {
        int head, first_column, stage;
    };

    const SweepArgs<C>& args;
    Shared& shared;
    const Job& job;
    const int row_in_tile = ptx::warp() * kStrips * kStripRows;

    INLINE int first_row(int strip) const { return job.first_row + row_in_tile + strip * kStripRows; }
    // Row r of this thread's two in a strip, or the sequence's last if there are fewer.
    INLINE int row(int strip, int r) const {
        return min(first_row(strip) + ptx::lane() / 4 + 8 * r, job.rows - 1);
    }

    // On the key side, the steps cover one query head of the group after another.
    template <class Visit>
    INLINE void for_each_step(Visit visit) const {
        if (job.steps == 0) return;
        const int first_head = C::kIsKeySide ? job.head * args.group.value : args.group.quotient(job.head);
        const int end_head = first_head + (C::kIsKeySide ? args.group.value : 1);
        const int end_column = job.first_column + job.steps * C::kColumns;
        Step next = {first_head, job.first_column, 0};
        load(shared.rows, args.rows, job.head, job.first_row, job.rows);
        load_columns(next);
        while (next.head < end_head) {
            const Step step = next;
            next.stage ^= 1;
            next.first_column += C::kColumns;
            if (next.first_column == end_column) next.first_column = job.first_column, next.head++;
            ptx::wait_for_copies<0>();
            __syncthreads();  // This step's tiles have landed, and every warp has finished with the last's.
            if (next.head < end_head) load_columns(next);
            visit(step);
        }
    }

    // Adds the dot products of rows and columns for operand 0 (scored) or 1 (valued).
    INLINE void add_dots(Scores& s, int operand, const Step& step) const {
        Products().scores(s, shared.rows[operand], row_in_tile, shared.columns[step.stage][operand]);
    }

    // sums += weights times the columns' operand.
    INLINE void add_weighted(Sums& sums, const Scores& weights, int operand, const Step& step) const {
        Products().add_values(sums, weights, shared.columns[step.stage][operand]);
    }

    // `s` starts as zeros. Hidden pairs get -infinity.
    INLINE void find_scores(Scores& s, const Step& step) const {
        add_dots(s, 0, step);
        UNROLLED_FOR (int strip = 0; strip < kStrips; strip++) {
            if constexpr (!kSame<typename C::Score, PositivelyScaled>) {
                UNROLLED_FOR (int i = 0; i < C::kColumns / 2; i++) {
                    const int column = step.first_column + ptx::lane() % 4 * 2 + Side::column_of(i);
                    s[strip][i] =
                        score(s[strip][i], step, row(strip, i / 2 % 2), min(column, job.columns - 1));
                }
            }
            const Keys shown = args.side.visible_to_strip(job, first_row(strip));
            if (step.first_column < shown.begin || step.first_column + C::kColumns > shown.end)
                args.side.hide(s[strip], job, first_row(strip), step.first_column, -kInfinity);
        }
    }

  private:
    INLINE float score(float dot, const Step& step, int row, int column) const {
        const int query = C::kIsKeySide ? column : row, key = C::kIsKeySide ? row : column;
        const int position = query + (C::kIsKeySide ? job.rows - job.columns : job.columns - job.rows);
        const int head = C::kIsKeySide ? step.head : job.head;
        return args.score.row({job.batch, head, job.offset + query, position, job.offset})(dot, {key, 0});
    }

    // Tokens past the sequence's end become zeros.
    template <int kCount>
    INLINE void load(SharedTile<T, kCount, kChannels> (&tiles)[kOperands], const Operands<T>& from, int head,
                     int first, int end) const {
        UNROLLED_FOR (int operand = 0; operand < kOperands; operand++) {
            const View<const T, 4>& view = operand ? from.valued : from.scored;
            const T* source = view.at(job.batch, head, job.offset + first);
            if (end - first >= kCount && args.dim == kChannels) {
                tiles[operand].template copy_async<kThreads, true>(source, view.stride[2], kCount, kChannels);
            } else {
                tiles[operand].template copy_async<kThreads>(source, view.stride[2], end - first, args.dim);
            }
        }
    }

    INLINE void load_columns(const Step& step) const {
        static_assert(C::kColumns <= kThreads);
        load(shared.columns[step.stage], args.columns, step.head, step.first_column, job.columns);
        if (C::kIsKeySide && threadIdx.x < C::kColumns) {
            const int column = step.first_column + threadIdx.x;
            ptx::copy_async<16>(ptx::shared_address(&shared.statistics[step.stage][threadIdx.x]),
                                args.statistics.at(job.batch, step.head, job.offset + column),
                                column < job.columns ? sizeof(Statistics) : 0);
        }
        ptx::commit_copies();
    }
};

}  // namespace backward
}  // namespace cuspear::attention
