// y = x with rotary embedding. A thread turns kWidth neighbouring columns and their partners at a time.
// y may be x itself.
//
// Options: T; Position; kWidth, to whose size the runs of x and y must be aligned.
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
    int heads;
    int direction;  // 1, or -1 to turn back, which is also the gradient.
};

template <class C>
__global__ void rope(const __grid_constant__ RopeArgs<C> args) {
    using Run = Pack<typename C::T, C::kWidth>;
    ptx::wait_for_previous_launch();
    const Token token = token_of_this_thread(args.packing);
    const i64 position = args.positions ? i64(*args.positions.at(token.row, token.column)) : token.index;
    args.rotary.prepare(args.direction * position);
    __syncthreads();
    if (!token.exists) return;

    const int half = args.rotary.pairs, runs = half / C::kWidth;
    for (int item = threadIdx.x; item < args.heads * runs; item += blockDim.x) {
        const int head = item / runs, column = item % runs * C::kWidth;
        Run first = Run::load(args.x.at(token.row, token.column, head, column));
        Run second = Run::load(args.x.at(token.row, token.column, head, column + half));
        args.rotary.turn(first, second, column);
        first.store(args.y.at(token.row, token.column, head, column));
        second.store(args.y.at(token.row, token.column, head, column + half));
    }
}

}  // namespace cuspear::rope
