// out[b, y, x] = source[b, y, x] + the table of positions, resized to the grid with Pillow's bicubic filter.
//
// Options: T; kWidth, the channels of one thread, to whose size the runs of all arrays must be aligned.
#pragma once
#include "common/divisor.cuh"
#include "common/pack.cuh"
#include "ptx/grid.cuh"

namespace cuspear::grid {

template <class C>
struct PositionArgs {
    View<typename C::T, 4> out;
    View<const typename C::T, 4> source;
    View<const typename C::T, 3> table;
    int batch, height, width, channels, table_height, table_width;
};

// The samples that make number `index` of `to`, along an axis that has `from`. Shrinking widens the filter.
struct CubicFilter {
    i64 centre;  // In steps of 1 / (2 to) samples, which keeps distances exact.
    int to, begin, end;
    float step;

    INLINE CubicFilter(int index, int from, int to)
        : centre((2LL * index + 1) * from), to(to), step(0.5f / max(from, to)) {
        const float middle = centre * 0.5f / to, reach = 2.f * max(from, to) / to;
        begin = max(int(middle - reach + 0.5f), 0);
        end = min(int(middle + reach + 0.5f), from);
    }

    INLINE float weight(int sample) const {
        const float t = fabsf(((2LL * sample + 1) * to - centre) * step);
        if (t < 1.f) return (1.5f * t - 2.5f) * t * t + 1.f;
        return t < 2.f ? ((-0.5f * t + 2.5f) * t - 4.f) * t + 2.f : 0.f;
    }
};

template <class C>
__global__ void add_positions(const __grid_constant__ PositionArgs<C> args) {
    u64 index = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    const i64 channel = split_off(index, args.channels / C::kWidth) * C::kWidth;
    const int x = split_off(index, args.width), y = split_off(index, args.height);
    ptx::wait_for_previous_launch();
    if (index > 0) return;

    const CubicFilter down(y, args.table_height, args.height), across(x, args.table_width, args.width);
    float sums[C::kWidth] = {}, values[C::kWidth], total = 0.f;
    for (int row = down.begin; row < down.end; row++) {
        for (int column = across.begin; column < across.end; column++) {
            const float weight = down.weight(row) * across.weight(column);
            load_run<C::kWidth>(values, args.table.at(row, column, channel));
            UNROLLED_FOR (int i = 0; i < C::kWidth; i++) sums[i] = fmaf(weight, values[i], sums[i]);
            total += weight;
        }
    }
    const float factor = 1.f / total;
    for (int image = 0; image < args.batch; image++) {
        load_run<C::kWidth>(values, args.source.at(image, y, x, channel));
        UNROLLED_FOR (int i = 0; i < C::kWidth; i++) values[i] = fmaf(sums[i], factor, values[i]);
        store_run<C::kWidth>(args.out.at(image, y, x, channel), values);
    }
}

}  // namespace cuspear::grid
