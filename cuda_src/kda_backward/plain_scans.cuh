// Both scans of tape.cuh a token at a time, in float32, for whatever the chunked kernels do not take.
//
// A block takes one strip of one sequence and head in one direction, and each of its warps four columns,
// with the channels spread over its lanes. A recorded strip of a state is [channel, column].
//
// Options: those of tape.cuh and kda/chunk_prepare.cuh.
#pragma once
#include "common/group_sum.cuh"
#include "kda/chunk_prepare.cuh"
#include "kda_backward/tape.cuh"
#include "ptx/grid.cuh"

namespace cuspear::kda {

template <class C>
struct PlainScansArgs {
    ChunkInputs<C> inputs;
    View<const typename C::T, 4> v, dy;
    StateEnds states;
    Tape<C> tape;
    Packing packing;
    int heads, strips, value_dim;
};

template <class C>
struct PlainScan {
    static constexpr int kColumns = 4, kRows = ceil_div(C::kKeyDim, kWarpSize);
    using Columns = float[kColumns];
    using Rows = float[kRows];

    struct Token {
        Rows q = {}, k = {}, g = {};
        Columns given = {};  // v or dO.
        float beta;
    };

    const PlainScansArgs<C>& args;
    ScanJob job;
    TokenRun run;
    int offset;  // Of this warp's columns in the strip.
    Columns state[kRows] = {};

    INLINE int column(int c) const { return job.part * kStripColumns + offset + c; }

    // Calls visit(row of `state`, channel).
    template <class Visit>
    static INLINE void for_channels(Visit visit) {
        UNROLLED_FOR (int row = 0; row < kRows; row++) {
            if (const int channel = row * kWarpSize + ptx::lane(); channel < C::kKeyDim) visit(row, channel);
        }
    }
    // Calls visit(element of `state`, its place in `states`).
    template <class States, class Visit>
    INLINE void for_elements(const States& states, Visit visit) {
        if (!states) return;
        for_channels([&](int row, int channel) {
            UNROLLED_FOR (int c = 0; c < kColumns; c++) {
                if (column(c) < args.value_dim)
                    visit(state[row][c], *states.at(job.sequence, job.head, channel, column(c)));
            }
        });
    }

    INLINE int index_at(int step) const { return job.goes_back ? run.length - 1 - step : step; }

    INLINE Token load(int step) const {
        const ChunkInputs<C>& inputs = args.inputs;
        const int at = run.token + index_at(step), key_head = job.head / inputs.group;
        Token token;
        for_channels([&](int row, int channel) {
            token.q[row] = convert<float>(*inputs.q.at(run.batch, at, key_head, channel));
            token.k[row] = convert<float>(*inputs.k.at(run.batch, at, key_head, channel));
            token.g[row] = convert<float>(*inputs.g.at(run.batch, at, job.head, channel));
        });
        const auto& given = job.goes_back ? args.dy : args.v;
        UNROLLED_FOR (int c = 0; c < kColumns; c++) {
            if (column(c) < args.value_dim)
                token.given[c] = convert<float>(*given.at(run.batch, at, job.head, column(c)));
        }
        token.beta = *args.tape.strengths.at(run.batch, at, job.head);
        return token;
    }

    INLINE float norm_factor(const Rows& x) const {
        float squares = 0.f;
        UNROLLED_FOR (float value : x) squares += value * value;
        return args.inputs.activations.norm_factor(lane_sum<kWarpSize>(squares));
    }
    INLINE float recall(const Rows& k, int c) const {
        float sum = 0.f;
        for_channels([&](int row, int) { sum += k[row] * state[row][c]; });
        return lane_sum<kWarpSize>(sum);
    }

    INLINE void scan() {
        const Activations<C>& activations = args.inputs.activations;
        const Tape<C>& tape = args.tape;
        const auto gate = activations.gate(job.head);
        const int first_slot = Tape<C>::first_slot(args.packing, job.sequence);
        Rows bias = {};
        for_channels([&](int row, int channel) { bias[row] = activations.bias(job.head, channel); });

        Token next = load(0);
        for (int step = 0; step < run.length; step++) {
            const int index = index_at(step), at = run.token + index;
            const Token token = next;
            next = load(min(step + 1, run.length - 1));
            if (step == 0 || (index + job.goes_back) % tape.kSpanTokens == 0) {
                const auto& kept = job.goes_back ? tape.exits : tape.entries;
                float* strip = kept.at(first_slot + index / tape.kSpanTokens, job.head, job.part) + offset;
                for_channels([&](int row, int channel) {
                    store_run<kColumns>(strip + channel * kStripColumns, state[row]);
                });
            }

            const float r = norm_factor(token.k), s = norm_factor(token.q);
            Rows decay;
            UNROLLED_FOR (int row = 0; row < kRows; row++) decay[row] = gate.decay(token.g[row], bias[row]);
            Columns result;
            UNROLLED_FOR (int c = 0; c < kColumns; c++) {
                if (job.goes_back) {
                    const float y = activations.scale * s * token.given[c];
                    for_channels([&](int row, int) { state[row][c] += token.q[row] * y; });
                    result[c] = -token.beta * r * r * recall(token.k, c);
                    for_channels([&](int row, int) {
                        state[row][c] = decay[row] * (state[row][c] + token.k[row] * result[c]);
                    });
                } else {
                    for_channels([&](int row, int) { state[row][c] *= decay[row]; });
                    result[c] = token.beta * r * (token.given[c] - r * recall(token.k, c));
                    for_channels([&](int row, int) { state[row][c] += token.k[row] * result[c]; });
                }
            }
            if (ptx::lane() > 0) continue;
            const auto& rows = job.goes_back ? tape.recalls : tape.updates;
            store_run<kColumns>(rows.at(run.batch, job.head, job.part, at) + offset, result);
            if (!job.goes_back && column(0) == 0) {
                *tape.key_factors.at(run.batch, at, job.head) = r;
                *tape.query_factors.at(run.batch, at, job.head) = s;
            }
        }
    }
};

template <class C>
__global__ void __launch_bounds__(kStripColumns / PlainScan<C>::kColumns * kWarpSize)
    plain_scans(const __grid_constant__ PlainScansArgs<C> args) {
    const ScanJob job = ScanJob::of_block(args.heads, args.strips);
    ptx::wait_for_previous_launch();
    PlainScan<C> warp = {args, job, TokenRun::of(args.packing, job.sequence),
                         ptx::warp() * PlainScan<C>::kColumns};
    warp.for_elements(args.states.start(job.goes_back), [](float& x, float stored) { x = stored; });
    if (warp.run.length > 0) warp.scan();
    if (job.goes_back) warp.for_elements(args.states.dentry, [](float x, float& stored) { stored = x; });
}

}  // namespace cuspear::kda
