// Both scans of tape.cuh, on tensor cores. A block takes some value columns of one sequence and head in one
// direction, with the roles of kda/chunk_scan.cuh: producers prepare chunks, and scanners carry strips.
//
// Options: kScanners, kProducers, kStages, kSharedBytes, and those of tape.cuh and kda/chunk_prepare.cuh.
#pragma once
#include "common/ring.cuh"
#include "common/shared_tile.cuh"
#include "kda/chunk_prepare.cuh"
#include "kda_backward/strip_steps.cuh"
#include "kda_backward/tape.cuh"
#include "ptx/grid.cuh"

namespace cuspear::kda {

template <class C>
struct ChunkScansArgs {
    ChunkInputs<C> inputs;  // With the tape's strengths as beta, and a scale of 1.
    View<const typename C::T, 4> v, dy;
    StateEnds states;
    Tape<C> tape;
    Packing packing;
    float scale;
    int heads, parts;
};

template <class C>
struct ChunkScans {
    using T = typename C::T;
    using Ring = ThreadRing<C::kStages>;
    static constexpr int kRowsAhead = 4;  // Chunks of v or dy that a scanner has asked for.
    static_assert(C::kProducers <= C::kStages);

    struct Shared {
        PreparedChunk<C::kKeyDim> stages[C::kStages];
        StripRow rows[C::kScanners][kRowsAhead][2][kWarpSize];  // Each lane reads only what it copied.
        HeadBias<C> bias;
        Ring ring;
    };

    const ChunkScansArgs<C>& args;
    Shared& shared;
    ScanJob job;
    TokenRun run;

    INLINE int index_at(int step) const { return job.goes_back ? run.chunks() - 1 - step : step; }

    // What starts with the chunk of this step; nothing, after the last.
    INLINE TokenRun tokens_at(int step) const {
        return run.from_chunk(step < run.chunks() ? index_at(step) : run.chunks());
    }

    INLINE void produce(int producer) const {
        const Preparer<C> preparer(args.inputs, shared.bias, job.head);
        preparer.prefetch(tokens_at(producer));
        typename Ring::Cursor at;
        at.skip(producer);
        for (int step = producer; step < run.chunks(); step += C::kProducers, at.skip(C::kProducers)) {
            auto& chunk = shared.stages[at.stage];
            preparer.prefetch(tokens_at(step + C::kProducers));
            shared.ring.wait_until_empty(at);
            preparer.prepare(chunk, chunk.solve, tokens_at(step));
            __syncwarp();
            if (job.goes_back) {
                turn_around(chunk);
            } else if (job.part == 0) {
                record_factors(chunk, tokens_at(step));
            }
            __syncwarp();
            shared.ring.publish(at);
        }
    }

    INLINE void record_factors(const PreparedChunk<C::kKeyDim>& chunk, TokenRun tokens) const {
        const int row = ptx::lane(), token = tokens.token + row;
        if (row >= min(tokens.length, kChunkTokens)) return;
        *args.tape.key_factors.at(run.batch, token, job.head) = chunk.key_factors[row / 4].values[row % 4];
        *args.tape.query_factors.at(run.batch, token, job.head) =
            chunk.query_factors[row / 4].values[row % 4];
    }

    template <bool kBack>
    INLINE void scan(int scanner) const {
        const int strip = job.part * C::kScanners + scanner, first_column = strip * kStripColumns;
        const auto& source = kBack ? args.dy : args.v;
        const T* even_row = source.at(run.batch, tokens_at(0).my_token(0), job.head) + first_column;
        even_row += 4 * quad_lane();
        auto& landing = shared.rows[scanner];
        const auto request_rows = [&](int step) {
            UNROLLED_FOR (int odd = 0; odd < 2; odd++) {
                const u32 target = ptx::shared_address(&landing[u32(step) % kRowsAhead][odd][ptx::lane()]);
                const int bytes = tokens_at(step).has_mine(odd) ? sizeof(StripRow) : 0;
                ptx::copy_async<sizeof(StripRow)>(target, even_row + odd * source.stride[1], bytes);
            }
            ptx::commit_copies();
            even_row = ptx::advance(even_row, (kBack ? -kChunkTokens : kChunkTokens) * source.stride[1]);
        };
        UNROLLED_FOR (int step = 0; step < kRowsAhead; step++) request_rows(step);

        StateStrip<T, C::kKeyDim> state;
        if (const auto& start = args.states.start(kBack)) {
            state.for_each([&](float& x, int channel, int column) {
                x = *start.at(job.sequence, job.head, channel, first_column + column);
            });
        }

        const auto& kept = kBack ? args.tape.exits : args.tape.entries;
        const int first_slot = Tape<C>::first_slot(args.packing, job.sequence);
        float* recorded =
            (kBack ? args.tape.recalls : args.tape.updates).at(run.batch, job.head, strip, run.token);
        typename Ring::Cursor at;
#pragma unroll 1
        for (int step = 0; step < run.chunks(); step++, at.next()) {
            const u32 index = kBack ? run.chunks() - 1 - step : step;
            if (step == 0 || (index + kBack) % C::kSpanChunks == 0)
                record(kept.at(first_slot + index / C::kSpanChunks, job.head, strip), state);
            shared.ring.wait_until_full(at);
            ptx::wait_for_copies<kRowsAhead - 1>();
            const auto& landed = landing[u32(step) % kRowsAhead];
            const StripRow rows[2] = {landed[0][ptx::lane()], landed[1][ptx::lane()]};
            const auto& chunk = shared.stages[at.stage];
            const TokenStrip given = TokenStrip::from_rows<T>(rows);
            const TokenStrip result =
                kBack ? step_back(state, chunk, given, args.scale) : step_on(state, chunk, given);
            __syncwarp();
            shared.ring.release(at.stage);
            request_rows(step + kRowsAhead);
            record(recorded + i64(index) * kChunkTokens * kStripColumns, result,
                   run.from_chunk(index).length);
        }
        ptx::wait_for_copies<0>();
        if (kBack && args.states.dentry) {
            state.for_each([&](float x, int channel, int column) {
                *args.states.dentry.at(job.sequence, job.head, channel, first_column + column) = x;
            });
        }
    }
};

template <class C>
__global__ void __launch_bounds__((C::kScanners + C::kProducers) * kWarpSize, 1)
    chunk_scans(const __grid_constant__ ChunkScansArgs<C> args) {
    auto& shared = dynamic_shared<typename ChunkScans<C>::Shared, C::kSharedBytes>();
    const int warp = ptx::warp();
    if (warp == 0) shared.ring.init(C::kScanners);
    const ScanJob job = ScanJob::of_block(args.heads, args.parts);
    ptx::wait_for_previous_launch();
    const ChunkScans<C> block = {args, shared, job, TokenRun::of(args.packing, job.sequence)};
    if (warp == 0) shared.bias.load(args.inputs.activations, job.head);
    __syncthreads();

    if (warp >= C::kScanners) {
        block.produce(warp - C::kScanners);
    } else if (job.goes_back) {
        block.template scan<true>(warp);
    } else {
        block.template scan<false>(warp);
    }
}

}  // namespace cuspear::kda
