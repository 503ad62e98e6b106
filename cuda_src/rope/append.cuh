// From the packed projection [q, k, v]: turns q and k by their positions, writes q out, and adds k and v to
// the cache. A sequence that would outgrow the cache writes nothing to it.
//
// In a decode step one block has all of a sequence, and so can also advance its length. Otherwise the next
// launch does that (advance.cuh), since other blocks may not have read it yet.
//
// Options: T; kWidth, to whose size all runs must be aligned; kTurns, false for no rotary embedding.
#pragma once
#include "ptx/grid.cuh"
#include "rope/cache.cuh"
#include "rope/rotary.cuh"
#include "rope/tokens.cuh"

namespace cuspear::rope {

template <class C>
struct AppendArgs {
    View<typename C::T, 4> q;  // [batch, token, head, column]
    View<const typename C::T, 4> qkv;
    Packing packing;
    Rotary rotary;
    Cache<typename C::T> cache;
    Lengths lengths;
    int kv_heads, dim, heads;
    int advances;
};

template <class C>
__global__ void append(const __grid_constant__ AppendArgs<C> args) {
    using Run = Pack<typename C::T, C::kWidth>;
    constexpr int kParts = C::kTurns ? 2 : 1;  // A run, and its partner in the second half of the head.
    const auto& [keys, values, recent] = args.cache;
    const Lengths& lengths = args.lengths;
    ptx::wait_for_previous_launch();

    const Token token = token_of_this_thread(args.packing);
    const int sequence = token.sequence;
    const bool has_sequence = sequence < args.packing.count;
    const int earlier = has_sequence ? lengths.earlier(sequence) : 0;
    const int count = has_sequence ? args.packing.length(sequence) : 0;
    if constexpr (C::kTurns) args.rotary.prepare(i64(earlier) + token.index);
    __syncthreads();
    if (!token.exists) return;

    const bool is_appended = has_sequence && lengths.has_room(earlier, count);
    const bool stays = count - token.index <= lengths.capacity;  // Else a later token takes its slot.
    const int slot = (u32(earlier) + token.index) % lengths.capacity,
              place = lengths.kept(earlier) + token.index;
    const int span = args.dim / kParts, runs = span / C::kWidth;
    const int heads = args.heads + (is_appended ? 2 * args.kv_heads : 0);
    for (int item = threadIdx.x; item < heads * runs; item += blockDim.x) {
        const int head = item / runs, first_column = item % runs * C::kWidth;
        const bool is_value = head >= args.heads + args.kv_heads;
        const int kv_head = head - args.heads - (is_value ? args.kv_heads : 0);
        Run parts[kParts];
        UNROLLED_FOR (int i = 0; i < kParts; i++)
            parts[i] = Run::load(args.qkv.at(token.row, token.column, head, first_column + i * span));
        if constexpr (C::kTurns) {
            if (!is_value) args.rotary.turn(parts[0], parts[1], first_column);
        }
        UNROLLED_FOR (int i = 0; i < kParts; i++) {
            const int column = first_column + i * span;
            if (head < args.heads) {
                parts[i].store(args.q.at(token.row, token.column, head, column));
                continue;
            }
            if (stays) parts[i].store((is_value ? values : keys).at(sequence, kv_head, slot, column));
            if (recent) parts[i].store(recent.at(int(is_value), sequence, kv_head, place, column));
        }
    }
    if (args.advances && threadIdx.x == 0) lengths.advance(sequence, count);
}

}  // namespace cuspear::rope
