// Numbering the tokens that a mask [sequence, column] keeps, in row-major order. A warp takes a sequence.
//
// `count_tokens` runs first. Then `place_tokens` fills:
//
//     rows[sequence, column]   the token's number, or -1 if it is not kept
//     sources[number]          sequence * columns + column, or -1 after the last token
//     cu_seqlens[sequence]     the number of the sequence's first token
//
// Options: Mask, the type of its entries.
#pragma once
#include "common/pack.cuh"
#include "ptx/grid.cuh"
#include "ptx/warp.cuh"

namespace cuspear::text {

template <class C>
struct Kept {
    View<const typename C::Mask, 2> mask;
    int sequences, columns;

    static INLINE int sequence() { return blockIdx.x * (blockDim.x / kWarpSize) + threadIdx.x / kWarpSize; }

    // A bit for each of the 32 columns from `first`.
    INLINE u32 bits(int first) const {
        const int column = first + ptx::lane();
        return __ballot_sync(kWholeWarp,
                             column < columns && convert<float>(*mask.at(sequence(), column)) != 0.f);
    }
};

template <class C>
struct CountArgs {
    View<int, 1> counts;
    Kept<C> kept;
};

template <class C>
__global__ void count_tokens(const __grid_constant__ CountArgs<C> args) {
    const int sequence = args.kept.sequence();
    ptx::wait_for_previous_launch();
    if (sequence >= args.kept.sequences) return;
    int count = 0;
    for (int first = 0; first < args.kept.columns; first += kWarpSize) count += __popc(args.kept.bits(first));
    if (ptx::lane() == 0) *args.counts.at(sequence) = count;
}

template <class C>
struct PlaceArgs {
    View<int, 2> rows;
    View<int, 1> sources, cu_seqlens;
    View<const int, 1> counts;
    Kept<C> kept;
};

template <class C>
__global__ void place_tokens(const __grid_constant__ PlaceArgs<C> args) {
    const int sequence = args.kept.sequence(), columns = args.kept.columns, lane = ptx::lane();
    ptx::wait_for_previous_launch();
    if (sequence >= args.kept.sequences) return;
    int next = 0;
    for (int earlier = lane; earlier < sequence; earlier += kWarpSize) next += *args.counts.at(earlier);
    UNROLLED_FOR (int distance = 1; distance < kWarpSize; distance *= 2)
        next += __shfl_xor_sync(kWholeWarp, next, distance);

    for (int first = 0; first < columns; first += kWarpSize) {
        const u32 bits = args.kept.bits(first);
        const int column = first + lane, number = next + __popc(bits & ((1u << lane) - 1));
        next += __popc(bits);
        if (column >= columns) continue;
        // What is not kept fills `sources` from its far end.
        const int source = sequence * columns + column, last = args.kept.sequences * columns - 1;
        const bool is_kept = bits >> lane & 1;
        *args.rows.at(sequence, column) = is_kept ? number : -1;
        *args.sources.at(is_kept ? number : last - (source - number)) = is_kept ? source : -1;
    }
    if (lane == 0) *args.cu_seqlens.at(sequence + 1) = next;
    if (lane == 0 && sequence == 0) *args.cu_seqlens.at(0) = 0;
}

}  // namespace cuspear::text
