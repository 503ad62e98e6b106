// out[b, y, x, 9 c + 3 i + j] = source[b, stride y + i - 1, stride x + j - 1, c], or 0 beyond an edge.
// That is the order of a 3 x 3 convolution's weights, so one product with them finishes it.
//
// A thread interleaves the nine taps of kWidth channels in registers.
//
// Options: T; kWidth, to whose size the runs of both arrays must be aligned.
#pragma once
#include "common/divisor.cuh"
#include "common/pack.cuh"
#include "ptx/grid.cuh"

namespace cuspear::grid {

template <class C>
struct NeighbourhoodArgs {
    View<typename C::T, 4> out;
    View<const typename C::T, 4> source;
    int batch, out_height, out_width, height, width, channels, stride;
};

template <class C>
__global__ void neighbourhoods(const __grid_constant__ NeighbourhoodArgs<C> args) {
    using Channels = Pack<typename C::T, C::kWidth>;
    constexpr int kTaps = 9;
    u64 index = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    const i64 channel = split_off(index, args.channels / C::kWidth) * C::kWidth;
    const int x = split_off(index, args.out_width), y = split_off(index, args.out_height);
    const i64 image = index;
    ptx::wait_for_previous_launch();
    if (image >= args.batch) return;

    Channels taps[kTaps] = {};
    UNROLLED_FOR (int tap = 0; tap < kTaps; tap++) {
        const int from_y = args.stride * y + tap / 3 - 1, from_x = args.stride * x + tap % 3 - 1;
        if (u32(from_y) < args.height && u32(from_x) < args.width)
            taps[tap] = Channels::load(args.source.at(image, from_y, from_x, channel));
    }
    UNROLLED_FOR (int first = 0; first < kTaps * C::kWidth; first += C::kWidth) {
        Channels run = {};
        UNROLLED_FOR (int i = 0; i < C::kWidth; i++)
            run.set_raw(i, taps[(first + i) % kTaps].raw((first + i) / kTaps));
        run.store(args.out.at(image, y, x, kTaps * channel + first));
    }
}

}  // namespace cuspear::grid
