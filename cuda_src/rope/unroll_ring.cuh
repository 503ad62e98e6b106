// Copies the keys and values of a ring that new tokens can still see to the start of `recent`, oldest first.
//
// Options: T; kWidth, to whose size all runs must be aligned.
#pragma once
#include "common/divisor.cuh"
#include "common/pack.cuh"
#include "ptx/grid.cuh"
#include "rope/cache.cuh"

namespace cuspear::rope {

template <class C>
struct UnrollRingArgs {
    Cache<typename C::T> cache;
    Lengths lengths;
    int kv_heads, dim, sequences;
};

template <class C>
__global__ void unroll_ring(const __grid_constant__ UnrollRingArgs<C> args) {
    using Run = Pack<typename C::T, C::kWidth>;
    const auto& [keys, values, recent] = args.cache;
    u64 index = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    const int column = split_off(index, args.dim / C::kWidth) * C::kWidth;
    const int place = split_off(index, args.lengths.capacity - 1), head = split_off(index, args.kv_heads);
    const int sequence = index;
    ptx::wait_for_previous_launch();
    if (sequence >= args.sequences) return;

    const int earlier = args.lengths.earlier(sequence), kept = args.lengths.kept(earlier);
    if (place >= kept) return;
    const int slot = (earlier - kept + place) % args.lengths.capacity;
    const Run key = Run::load(keys.at(sequence, head, slot, column));
    const Run value = Run::load(values.at(sequence, head, slot, column));
    key.store(recent.at(0, sequence, head, place, column));
    value.store(recent.at(1, sequence, head, place, column));
}

}  // namespace cuspear::rope
