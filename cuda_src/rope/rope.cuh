// y = x with rotary embedding. A thread turns kWidth neighbouring columns and their partners at a time.
// y may be x itself.
//
// Options: T; Position; kWidth, to whose size the runs of x and y must be aligned; kRuns that a thread
// loads at once, to keep enough bytes in flight where they are short.
#pragma once
#include "ptx/grid.cuh"
#include "rope/rotary.cuh"
#include "rope/tokens.cuh"

namespace cuspear::rope {

template <class C>
struct RopeArgs {
    View<typename C::T, 4> y;  // [batch, token, head, column]
    View<const typename C::T, 4> x;
    View<const typename C::Position, 2> positions;  // Optional: else a token's index in its sequence.
    Packing packing;
    Rotary rotary;
    Divisor runs;  // In half a head.
    int heads;
    int direction;  // 1, or -1 to turn back, which is also the gradient.
};

template <class C>
__global__ void rope(const __grid_constant__ RopeArgs<C> args) {
    using Run = Pack<typename C::T, C::kWidth>;
    ptx::wait_for_previous_launch();
    const Token token = token_of_this_thread(args.packing);
    const i64 position = args.positions ? i64(*args.positions.at(token.row, token.column)) : token.index;
    const int half = args.rotary.pairs, items = token.exists ? args.heads * args.runs.value : 0;
    const auto* const x = args.x.at(token.row, token.column);
    auto* const y = args.y.at(token.row, token.column);

    const auto for_each_run = [&](int start, auto visit) {
        UNROLLED_FOR (int i = 0; i < C::kRuns; i++) {
            int head = start + i * blockDim.x;
            if (head >= items) break;
            const int column = args.runs.split_off(head) * C::kWidth;
            visit(i, head, column);
        }
    };
    const auto column_stride = [](const auto& view) { return C::kWidth > 1 ? 1 : view.stride[3]; };
    Run first[C::kRuns], second[C::kRuns];
    const auto load = [&](int i, int head, int column) {
        const auto* const from = x + head * args.x.stride[2] + column * column_stride(args.x);
        first[i] = Run::load(from);
        second[i] = Run::load(from + half * column_stride(args.x));
    };

    for_each_run(threadIdx.x, load);  // These arrive while the angles are worked out.
    args.rotary.prepare_together(args.direction * position);
    __syncthreads();
    for (int start = threadIdx.x; start < items;) {
        for_each_run(start, [&](int i, int head, int column) {
            auto* const to = y + head * args.y.stride[2] + column * column_stride(args.y);
            args.rotary.turn(first[i], second[i], column);
            first[i].store(to);
            second[i].store(to + half * column_stride(args.y));
        });
        start += C::kRuns * blockDim.x;
        for_each_run(start, load);
    }
}

}  // namespace cuspear::rope
