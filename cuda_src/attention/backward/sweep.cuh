// A block's walk along the columns of its job, for sm_80 and newer. cp.async keeps one step ahead.
//
// Options: T; kDim, the head dim rounded up to 16; Score; kIsKeySide; kRows and kColumns, the tile; kWarps;
// kUsesWgmma, on Hopper; kIsPaired, if two warps have each row.
#pragma once
#include "attention/backward/scores.cuh"
#include "attention/backward/warpgroup_products.cuh"
#include "attention/split_products.cuh"
#include "attention/warp_products.cuh"

namespace cuspear::attention {

// The options under which the forward pass's products multiply rows by columns, and what they add to.
template <class C, bool kHoldsRows = false>
struct SweepProducts {
    using T = typename C::T;
    static constexpr int kDim = C::kDim, kKeys = C::kColumns;
    static constexpr bool kHoldsQueries = kHoldsRows;
};
template <class C, bool kHoldsRows>
struct Strip<SweepProducts<C, kHoldsRows>> {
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
    Divisor sharing;  // The heads of rows that meet the same head of columns.
    int dim;
    float rate;  // See softmax.cuh.

    INLINE Job job() const { return side.job<C::kRows, C::kColumns>(blockIdx.x); }
};

// Operand 0 is the scored one and operand 1 the valued. Shared memory has the first kRowOperands of the rows,
// and the first kColumnOperands of the columns.
template <class C, int kRowOperands, int kColumnOperands>
struct Sweep {
    using T = typename C::T;
    static constexpr int kThreads = C::kWarps * kWarpSize, kRowWarps = C::kWarps / (C::kIsPaired ? 2 : 1);
    static constexpr int kStrips = C::kRows / (kStripRows * kRowWarps);
    static constexpr int kPanel = 128 / sizeof(T), kChannels = ceil_div(C::kDim, kPanel) * kPanel;
    using WarpProducts = Either<kIsHalf<T>, TensorCoreProducts<SweepProducts<C>, kStrips>,
                                SplitProducts<SweepProducts<C>, kStrips, C::kIsKeySide>>;
    using Products = Either<C::kUsesWgmma, WarpgroupProducts<SweepProducts<C>>, WarpProducts>;
    using Scores = typename Products::Scores;
    using Sums = Strip<SweepProducts<C>>[kStrips];
    using RowTile = SharedTile<T, C::kRows, kChannels>;
    using ColumnTile = SharedTile<T, C::kColumns, kChannels>;
    struct Shared {
        RowTile rows[kRowOperands];
        ColumnTile columns[2][kColumnOperands];
        Statistics statistics[2][C::kColumns];  // On the key side.
    };

    const SweepArgs<C>& args;
    Shared& shared;
    const Job& job;
    const int row_in_tile = ptx::warp() % kRowWarps * kStrips * kStripRows;

    INLINE int first_row(int strip) const { return job.first_row + row_in_tile + strip * kStripRows; }
    // Row r of this thread's two in a strip, or the sequence's last if there are fewer.
    INLINE int row(int strip, int r) const {
        return min(first_row(strip) + ptx::lane() / 4 + 8 * r, job.rows - 1);
    }
    INLINE Step step(int number) const { return args.side.template step<C::kColumns>(job, number); }

    // Before the steps: a warp takes its rows of one operand into the registers of `products`. The scored
    // rows stay in shared memory, and the valued ones pass through the columns' place.
    template <class Holding>
    INLINE void hold_rows(Holding& products, int operand) const {
        static_assert(kRowOperands == 1 && sizeof(RowTile) <= sizeof(shared.columns));
        RowTile& valued = *reinterpret_cast<RowTile*>(shared.columns);
        load(shared.rows[0], args.rows.scored, job.head, job.first_row, job.rows);
        load(valued, args.rows.valued, job.head, job.first_row, job.rows);
        ptx::commit_copies();
        ptx::wait_for_copies<0>();
        __syncthreads();
        products.begin(operand ? valued : shared.rows[0], row_in_tile);
        __syncthreads();
    }

    // Calls visit(number, stage) for each step, where `stage` holds its columns.
    template <bool kLoadsRows = true, class Visit>
    INLINE void for_each_step(Visit visit) const {
        if (!job.has_steps()) return;
        UNROLLED_FOR (int i = 0; i < kRowOperands && kLoadsRows; i++)
            load(shared.rows[i], i ? args.rows.valued : args.rows.scored, job.head, job.first_row, job.rows);
        load_columns(step(job.top_step), 0);
        for (int number = job.top_step, stage = 0; number >= job.bottom_step; stage ^= 1) {
            const int next = number - args.side.splits.value;
            ptx::wait_for_copies<0>();
            if constexpr (C::kUsesWgmma) ptx::fence_shared_for_async();
            __syncthreads();  // This step's tiles have landed, and every warp has finished with the last's.
            if (next >= job.bottom_step) load_columns(step(next), stage ^ 1);
            visit(number, stage);
            number = next;
        }
    }

    // Adds the dot products of an operand's rows and columns.
    INLINE void add_dots(Scores& s, int operand, int stage) const {
        Products().scores(s, shared.rows[operand], row_in_tile, shared.columns[stage][operand]);
    }

    // sums += weights times the columns' operand.
    INLINE void add_weighted(Sums& sums, Scores& weights, int operand, int stage) const {
        if constexpr (kIsHalf<T>) {
            Products().add_values(sums, weights, shared.columns[stage][operand]);
        } else {
            Products().add_values(sums, weights, shared.columns[stage][operand], args.dim);
        }
    }

    // Turns the dot products of operand 0 into scores. Hidden pairs get -infinity.
    INLINE void score(Scores& s, int number) const {
        const Step step = this->step(number);
        UNROLLED_FOR (int strip = 0; strip < kStrips; strip++) {
            make_scores<C::kIsKeySide>(s[strip], args.score, job, first_row(strip), step);
            const Keys shown = args.side.visible_to_strip(job, first_row(strip));
            if (step.first_column < shown.begin || step.first_column + C::kColumns > shown.end)
                args.side.hide(s[strip], job, first_row(strip), step.first_column, -kInfinity);
        }
    }

    // On the key side: whether any of the step's queries has one, which is rare.
    INLINE bool columns_have_peaks(int stage) const {
        bool has = false;
        UNROLLED_FOR (int first = 0; first < C::kColumns; first += kWarpSize)
            has |= shared.statistics[stage][min(first + ptx::lane(), C::kColumns - 1)].peak != 0.f;
        return __any_sync(kWholeWarp, has);
    }

  private:
    // Tokens past the sequence's end become zeros.
    template <int kCount>
    INLINE void load(SharedTile<T, kCount, kChannels>& tile, const View<const T, 4>& view, int head,
                     int first, int end) const {
        const T* source = view.at(job.batch, head, job.offset + first);
        if (end - first >= kCount && args.dim == kChannels) {
            tile.template copy_async<kThreads, true>(source, view.stride[2], kCount, kChannels);
        } else {
            tile.template copy_async<kThreads>(source, view.stride[2], end - first, args.dim);
        }
    }

    INLINE void load_columns(Step step, int stage) const {
        static_assert(C::kColumns <= kThreads);
        const int head = C::kIsKeySide ? step.head : args.sharing.quotient(job.head);
        UNROLLED_FOR (int i = 0; i < kColumnOperands; i++) {
            load(shared.columns[stage][i], i ? args.columns.valued : args.columns.scored, head,
                 step.first_column, job.columns);
        }
        if (C::kIsKeySide && threadIdx.x < C::kColumns) {
            const int column = step.first_column + threadIdx.x;
            ptx::copy_async<16>(ptx::shared_address(&shared.statistics[stage][threadIdx.x]),
                                args.statistics.at(job.batch, head, job.offset + column),
                                column < job.columns ? sizeof(Statistics) : 0);
        }
        ptx::commit_copies();
    }
};

}  // namespace backward
}  // namespace cuspear::attention
