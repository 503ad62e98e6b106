// The delta rule a token at a time, in float32: for decode, and other steps of a few tokens.
//
// A thread block takes some value columns of one head of one sequence, and holds that part of the state in
// registers from the first token to the last.
//
// Options: StateStrides, a KnownStrides; kPrefetches; and those of token_stream.cuh.
#pragma once
#include "kda/token_stream.cuh"
#include "ptx/grid.cuh"

namespace cuspear::kda {

template <class C>
struct RecurrentArgs {
    Inputs<C> inputs;
    View<const typename C::T, 4> v;  // [batch, token, head, column]
    View<typename C::T, 4> o;
    View<float, 4> state;  // Optional: [sequence, head, key, column].
    Packing packing;
    Divisor parts;  // Thread blocks across a head's columns.
    Divisor heads;
    int value_dim;
    int longest;  // Longer sequences are left to another kernel.
    // If the states are one dense array and memory is the limit: each block's share of it, in floats, and how
    // many blocks ahead it is prefetched. That keeps reads flowing while blocks compute and write.
    int share, lead;
};

// With the state's values first, ptxas would spill to fit three blocks on an SM unless told that one will do.
template <class C>
__global__ void __launch_bounds__(kWarpSize* C::kWarps, C::StateStrides::kKey == 1 && C::kTokens > 1)
    recurrent(const __grid_constant__ RecurrentArgs<C> args) {
    using T = typename C::T;
    using Tile = StateTile<C>;

    // A decode step is short, so its addresses are worked out while the launch before it still runs.
    int sequence = blockIdx.x;
    const int first_column = args.parts.split_off(sequence) * Tile::kColumns;
    const int head = args.heads.split_off(sequence), batch = args.packing.cu_seqlens ? 0 : sequence;
    const int column = first_column + Tile::column(), columns = args.state ? args.value_dim - column : 0;
    const int outputs = Tile::reports() ? args.value_dim - column : 0;
    float* state = ptx::computed_now(args.state.at(sequence, head, 0, column));
    T* o = ptx::computed_now(args.o.at(batch, 0, head, column));
    TokenStream<C> stream(args.inputs, args.v, batch, head, first_column, args.value_dim - first_column);
    // Never taken. Without a branch here, ptxas moves the wait above that arithmetic.
    if (sequence > args.packing.count) return;
    ptx::wait_for_previous_launch();

    const auto report = [&](int token, const float (&results)[Tile::kRun]) {
        T* target = o + token * args.o.stride[1];
        UNROLLED_FOR (int c = 0; c < Tile::kRun; c++) {
            if (c < outputs) target[c * args.o.stride[3]] = convert<T>(results[c]);
        }
    };
    const Span span = C::kTokens == 1 ? Span{sequence, 0, 1} : args.packing.span(sequence);
    if (span.end <= span.begin) return;
    if (C::kTokens > 1 && sequence == args.packing.count) {
        for (int token = span.begin; token < span.end; token++) report(token, {});
        return;
    }
    if (C::kTokens > 1 && span.end - span.begin > args.longest) return;

    // The small loads go first, so that the gates are ready when the state arrives.
    stream.start(span);
    Tile tile = {};
    tile.template load<typename C::StateStrides>(state, args.state.stride, columns);
    if (const u32 later = blockIdx.x + args.lead; C::kPrefetches && threadIdx.x == 0 && later < gridDim.x)
        ptx::prefetch_range_to_l2(args.state.data + i64(later) * args.share, args.share * sizeof(float));
    stream.for_each([&](const auto& staged, int token) {
        float results[Tile::kRun];
        tile.step(results, staged, args.inputs.activations);
        report(token, results);
    });
    tile.template store<typename C::StateStrides>(state, args.state.stride, columns);
}

}  // namespace cuspear::kda
