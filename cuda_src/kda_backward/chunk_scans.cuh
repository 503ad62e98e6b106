// Both scans of tape.cuh, on tensor cores. Each thread block goes in one direction.
//
// Options: those of tape.cuh and kda/scan_block.cuh.
#pragma once
#include "kda/scan_block.cuh"
#include "kda_backward/strip_steps.cuh"
#include "kda_backward/tape.cuh"

namespace cuspear::kda {

template <class C>
struct ChunkScansArgs {
    Scans<C> scans;
    Recording<C> recording;
};

template <bool kBack, class C>
INLINE void record_stint(ScanBlock<C>& block, const Recording<C>& recording) {
    const Packing& packing = block.scans.packing;
    const Tape<C>& tape = recording.tape;
    const TokenRun run = block.stint.run;
    const int sequence = block.stint.sequence, head = block.stint.head;
    const int first_record = tape.first_record(packing, sequence);
    StateStrip<C> state = block.load_state(recording.start(kBack));
    const auto record_state_before = [&](u32 index) {
        record(tape.states(kBack).at(first_record + index / C::kSpanChunks, head, block.strip()), state);
    };
    if (recording.start(kBack) && tape.entries && run.length > 0 && block.stint.begin == 0)
        record_state_before(kBack ? run.chunks() - 1 : 0);

    float* rows = tape.rows(kBack).at(run.batch, head, block.strip(), run.token);
    block.template scan<kBack>(
        recording.given(kBack),
        [&](const auto& chunk, TokenStrip given) {
            return kBack ? step_back(state, chunk, given, recording.scale)
                         : state.template take_in<false>(chunk, given);
        },
        [&](const TokenStrip& result, u32 index) {
            record(rows + i64(index) * kChunkTokens * kStripColumns, result, run.from_chunk(index).length);
            const u32 next = kBack ? index - 1 : index + 1;
            if ((next + kBack) % C::kSpanChunks == 0 && next < run.chunks()) record_state_before(next);
        });
    if (!block.hand_over(state) && kBack)
        block.store_state(recording.states.dentry, sequence, state, block.columns());
}

template <class C, class Chunk>
INLINE void record_factors(const Tape<C>& tape, const Chunk& chunk, TokenRun tokens, int head) {
    const int row = ptx::lane(), token = tokens.token + row;
    if (row >= min(tokens.length, kChunkTokens)) return;
    *tape.key_factors.at(tokens.batch, token, head) = chunk.key_factors[row / 4].values[row % 4];
    *tape.query_factors.at(tokens.batch, token, head) = chunk.query_factors[row / 4].values[row % 4];
}

template <class C>
__global__ void __launch_bounds__(C::kWarps* kWarpSize, 1)
    chunk_scans(const __grid_constant__ ChunkScansArgs<C> args) {
    const auto scan = [&](ScanBlock<C>& block) {
        if (block.stint.goes_back) {
            record_stint<true>(block, args.recording);
        } else {
            record_stint<false>(block, args.recording);
        }
    };
    const auto finish = [&](const Stint& stint, auto& chunk, TokenRun tokens) {
        if (stint.goes_back) {
            turn_around(chunk);
        } else if (stint.part == 0) {
            record_factors(args.recording.tape, chunk, tokens, stint.head);
        }
        __syncwarp();
    };
    ScanBlock<C>::run(args.scans, scan, finish);
}

}  // namespace cuspear::kda
