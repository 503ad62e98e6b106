// The delta rule over whole sequences, a chunk at a time.
//
// Options: those of scan_block.cuh.
#pragma once
#include "kda/scan_block.cuh"

namespace cuspear::kda {

template <class C>
struct ChunkScanArgs {
    Scans<C> scans;
    View<const typename C::T, 4> v;
    View<typename C::T, 4> out;
    View<float, 4> state;  // Optional.
};

// Writes a strip of the outputs of `run`, from one chunk to the next.
template <class C>
struct StripWriter {
    TokenRun run;
    typename C::T* even_row;
    i64 stride;

    INLINE void write_next(const TokenStrip& strip) {
        StripRow rows[2];
        strip.to_rows<typename C::T>(rows);
        UNROLLED_FOR (int odd = 0; odd < 2; odd++) {
            if (run.has_mine(odd)) *reinterpret_cast<StripRow*>(even_row + odd * stride) = rows[odd];
        }
        run = run.from_chunk(1);
        even_row = ptx::advance(even_row, kChunkTokens * stride);
    }
};

template <class C>
INLINE void scan_sequences(ScanBlock<C>& block, const ChunkScanArgs<C>& args) {
    const Packing& packing = args.scans.packing;
    const auto writer_of = [&](TokenRun run) {
        return StripWriter<C>{run, block.my_row(args.out, run), args.out.stride[1]};
    };
    int sequence = block.first_sequence;
    for (; sequence < packing.count; sequence += args.scans.stride) {
        const TokenRun run = TokenRun::of(packing, sequence);
        if (run.length == 0) continue;
        StateStrip<C> state = block.load_state(args.state, sequence);
        StripWriter<C> writer = writer_of(run);
        block.template scan<false>(
            run, args.v,
            [&](const auto& chunk, TokenStrip v) { return state.template take_in<true>(chunk, v); },
            [&](const TokenStrip& out, int) { writer.write_next(out); });
        block.store_state(args.state, sequence, state);
    }
    if (packing.cu_seqlens && sequence == packing.count) {  // The tokens past the last sequence.
        for (auto writer = writer_of(TokenRun::of(packing, sequence)); writer.run.length > 0;)
            writer.write_next({});
    }
}

template <class C>
__global__ void __launch_bounds__(C::kWarps* kWarpSize, 1)
    chunk_scan(const __grid_constant__ ChunkScanArgs<C> args) {
    ScanBlock<C>::run(args.scans, [&](ScanBlock<C>& block) { scan_sequences(block, args); }, [](auto&...) {});
}

}  // namespace cuspear::kda
