// dq from the key side's sweep, added to its sums in any order. For 16-bit types.
//
// The warps leave ds' in shared memory. A step later, after the barrier that the sweep has anyway, they
// multiply ds by k, each for 16 channels.
#pragma once
#include "attention/backward/gradient.cuh"
#include "common/shared_tile.cuh"
#include "ptx/reduce.cuh"

namespace cuspear::attention::backward {

// Lives in shared memory. Block is the Sweep.
template <class C, class Block>
struct QueryAdder {
    using T = typename C::T;
    static_assert(C::kDim <= 16 * C::kWarps);
    SharedTile<T, C::kRows, C::kColumns> ds[2];

    INLINE void share(const Block& block, const typename Block::Scores& strips, int stage) {
        UNROLLED_FOR (int strip = 0; strip < Block::kStrips; strip++) {
            UNROLLED_FOR (int i = 0; i < C::kColumns / 2; i += 2) {
                const int row = block.row_in_tile + strip * kStripRows + ptx::lane() / 4 + i / 2 % 2 * 8;
                store_run<2>(ds[stage].at(row, ptx::lane() % 4 * 2 + Side::column_of(i)), strips[strip] + i);
            }
        }
    }

    // After the sweep.
    INLINE void add_last(const Block& block, const Gradient<T>& dq) const {
        if (!block.job.has_steps()) return;
        const Divisor& splits = block.args.side.splits;
        const int last = splits.quotient(block.job.top_step - block.job.bottom_step);
        __syncthreads();
        add(block, dq, block.job.top_step - last * splits.value, last % 2);
    }

    // During step `number`, whose stage is `stage`.
    INLINE void add_earlier(const Block& block, const Gradient<T>& dq, int number, int stage) const {
        if (number < block.job.top_step) add(block, dq, number + block.args.side.splits.value, stage ^ 1);
    }

  private:
    INLINE void add(const Block& block, const Gradient<T>& dq, int number, int stage) const {
        constexpr int kStrips = C::kColumns / kStripRows;
        const int channel = 16 * ptx::warp();
        if (C::kDim < 16 * C::kWarps && channel >= C::kDim) return;
        float sums[kStrips][8] = {};
        UNROLLED_FOR (int slice = 0; slice < C::kRows / 16; slice++) {
            u32 a[kStrips][4], b[4];
            UNROLLED_FOR (int i = 0; i < kStrips; i++)
                ds[stage].template load_a<true>(a[i], i * kStripRows, slice);
            block.shared.rows[0].template load_b<true>(b, channel, slice);
            UNROLLED_FOR (int i = 0; i < kStrips; i++) {
                ptx::mma<T>(sums[i], a[i], b[0], b[1]);
                ptx::mma<T>(sums[i] + 4, a[i], b[2], b[3]);
            }
        }
        const Step step = block.step(number);
        float* first = dq.strip_sums(block.job, step.head, 0, step.first_column) + channel * kStripRows;
        UNROLLED_FOR (int i = 0; i < kStrips; i++) {
            if (step.first_column + i * kStripRows >= block.job.columns) break;
            float* target = first + i * C::kDim * kStripRows;
            for_each_run<8>([&](int j, int place) { ptx::add_run<kSumRun>(target + place, sums[i] + j); });
        }
    }
};

}  // namespace cuspear::attention::backward
