// The delta rule over whole sequences or their segments, a chunk at a time.
//
// Options: those of scan_block.cuh.
#pragma once
#include "kda/scan_block.cuh"
#include "kda/segments.cuh"

namespace cuspear::kda {

template <class C>
struct ChunkScanArgs {
    Scans<C> scans;
    View<const typename C::T, 4> v;
    View<typename C::T, 4> out;  // Its rows have room for whole fours of columns.
    View<float, 4> state;        // Optional.
    SegmentResults<C> results;   // If the schedule may have segments.
};

template <class C>
INLINE void scan_stint(ScanBlock<C>& block, const ChunkScanArgs<C>& args) {
    using T = typename C::T;
    const Stint& stint = block.stint;
    const View<T, 4>& out = stint.kind == Piece::kTransition ? args.results.responses : args.out;
    TokenRun left = stint.run.from_chunk(stint.begin);
    T* even_row = block.my_row(out, left);
    const i64 stride = out.stride[1];
    if (4 * quad_lane() >= block.columns()) left.length = 0;

    StateStrip<C> state = block.load_state(args.state);
    block.template scan<false>(
        args.v, [&](const auto& chunk, TokenStrip v) { return state.template take_in<true>(chunk, v); },
        [&](const TokenStrip& strip, int) {
            strip.store(even_row, stride, left);
            left = left.from_chunk(1);
            even_row = ptx::advance(even_row, kChunkTokens * stride);
        });

    if (block.hand_over(state)) return;
    const bool is_transition = stint.kind == Piece::kTransition;
    if (stint.segment >= 0 && !is_transition) {
        state.store_by_columns(args.results.exits.at(stint.segment, stint.head, block.strip()));
    } else {
        block.store_state(is_transition ? args.results.transitions : args.state,
                          is_transition ? stint.segment : stint.sequence, state,
                          is_transition ? kStripColumns : block.columns());
    }
}

template <class C>
__global__ void __launch_bounds__(C::kWarps* kWarpSize, 1)
    chunk_scan(const __grid_constant__ ChunkScanArgs<C> args) {
    ScanBlock<C>::run(
        args.scans, [&](ScanBlock<C>& block) { scan_stint(block, args); }, [](const auto&...) {});
}

}  // namespace cuspear::kda
