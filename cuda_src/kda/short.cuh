// The delta rule on sequences of a few tokens that have no state, in float32. The state is never formed: in
// the terms of chunk.cuh, and with norms left out,
//
//     u_i = beta_i (v_i - sum over j < i of N[i, j] u_j)        o_i = sum over j <= i of P[i, j] u_j
//
// kLanes neighbouring lanes take one head of one sequence. Each holds some channels of the earlier keys,
// which decay as the tokens go by, and some columns of their u.
//
// Options: kTokens, the most that a sequence has here; kLanes; kChannels, of a lane, which has as many
// columns; kColumnRun, which divides the columns and to which their rows are aligned; kThreads; and those of
// inputs.cuh.
#pragma once
#include "common/group_sum.cuh"
#include "common/packing.cuh"
#include "kda/inputs.cuh"
#include "ptx/grid.cuh"

namespace cuspear::kda {

template <class C>
struct ShortArgs {
    Inputs<C> inputs;
    View<const typename C::T, 4> v;
    View<typename C::T, 4> o;
    Packing packing;
    Divisor parts;  // Groups of lanes across a head's columns.
    Divisor heads;
    int value_dim;
    int longest;  // Longer sequences are left to another kernel.
};

template <class C>
struct ShortToken {
    Pack<typename C::T, C::kChannels> q, k;
    Pack<typename C::Gate, C::kChannelGates ? C::kChannels : 1> g;
    Pack<typename C::T, C::kColumnRun> v[C::kChannels / C::kColumnRun];
    typename C::Beta beta;
};

template <class C>
__global__ void __launch_bounds__(C::kThreads) short_sequences(const __grid_constant__ ShortArgs<C> args) {
    using T = typename C::T;
    constexpr int kChannels = C::kChannels, kColumns = C::kChannels, kRun = C::kColumnRun;
    constexpr int kGates = C::kChannelGates ? kChannels : 1;
    const Inputs<C>& inputs = args.inputs;
    const Activations<C>& activations = inputs.activations;
    int sequence = blockIdx.x * (C::kThreads / C::kLanes) + threadIdx.x / C::kLanes;
    const int lane = threadIdx.x % C::kLanes, channel = lane * kChannels;
    const int column = (args.parts.split_off(sequence) * C::kLanes + lane) * kColumns;
    const int head = args.heads.split_off(sequence), key_head = inputs.key_head(head);
    ptx::wait_for_previous_launch();

    const bool is_tail = args.packing.cu_seqlens && sequence == args.packing.count;
    const Span span = sequence < args.packing.count || is_tail ? args.packing.span(sequence) : Span{};
    const int length = is_tail || span.end - span.begin > args.longest ? 0 : span.end - span.begin;
    const auto report = [&](int token, const float (&o)[kColumns]) {
        T* row = args.o.at(span.batch, token, head) + column;
        UNROLLED_FOR (int c = 0; c < kColumns; c += kRun) {
            if (column + c < args.value_dim) store_run<kRun>(row + c, o + c);
        }
    };
    if (is_tail) {
        for (int token = span.begin; token < span.end; token++) report(token, {});
    }
    const int turns = __reduce_max_sync(kWholeWarp, length);
    if (turns <= 0) return;

    const auto load = [&](int i) {
        ShortToken<C> raw = {};
        if (i >= length) return raw;
        const int token = span.begin + i;
        raw.q =
            load_channels<kChannels, C>(inputs.q.at(span.batch, token, key_head) + channel, channel, true);
        raw.k =
            load_channels<kChannels, C>(inputs.k.at(span.batch, token, key_head) + channel, channel, true);
        const auto* g = inputs.g.at(span.batch, token, head);
        if constexpr (C::kChannelGates) {
            if (i > 0) raw.g = load_channels<kChannels, C>(g + channel, channel, true);
        } else {
            raw.g = raw.g.load(g);
        }
        UNROLLED_FOR (int c = 0; c < kColumns; c += kRun) {
            if (column + c < args.value_dim)
                raw.v[c / kRun] = Pack<T, kRun>::load(args.v.at(span.batch, token, head) + column + c);
        }
        raw.beta = *inputs.beta.at(span.batch, token, head);
        return raw;
    };
    ShortToken<C> next[2] = {load(0), load(1)};
    const auto gate = activations.gate(head);
    float biases[kGates], keys[C::kTokens][kChannels], updates[C::kTokens][kColumns];
    UNROLLED_FOR (int c = 0; c < kGates; c++) biases[c] = activations.bias(head, channel + c);

    UNROLLED_FOR (int i = 0; i < C::kTokens; i++) {
        if (i == turns) break;
        const ShortToken<C> raw = next[i % 2];
        if (i + 2 < C::kTokens) next[i % 2] = load(i + 2);
        float q[kChannels], decays[kGates], recalled[kColumns] = {}, o[kColumns] = {};
        float (&k)[kChannels] = keys[i];
        UNROLLED_FOR (int c = 0; c < kChannels; c++) q[c] = raw.q[c], k[c] = raw.k[c];
        UNROLLED_FOR (int c = 0; c < kGates; c++) decays[c] = i ? gate.decay(raw.g[c], biases[c]) : 1.f;
        const auto dot = [](const float (&a)[kChannels], const float (&b)[kChannels]) {
            float sum = 0.f;
            UNROLLED_FOR (int c = 0; c < kChannels; c++) sum = fmaf(a[c], b[c], sum);
            return lane_sum<C::kLanes>(sum);
        };
        UNROLLED_FOR (int j = 0; j < i; j++) {
            UNROLLED_FOR (int c = 0; c < kChannels; c++) keys[j][c] *= decays[c % kGates];
            const float n = dot(k, keys[j]), p = dot(q, keys[j]);
            UNROLLED_FOR (int c = 0; c < kColumns; c++) {
                recalled[c] = fmaf(n, updates[j][c], recalled[c]);
                o[c] = fmaf(p, updates[j][c], o[c]);
            }
        }
        const float r = activations.norm_factor(dot(k, k)), p = dot(q, k);
        const float s = activations.norm_factor(dot(q, q)) * activations.scale;
        const float beta_r = activations.strength(convert<float>(raw.beta)) * r;
        UNROLLED_FOR (int c = 0; c < kColumns; c++) {
            updates[i][c] = beta_r * fmaf(-r, recalled[c], raw.v[c / kRun][c % kRun]);
            o[c] = s * fmaf(p, updates[i][c], o[c]);
        }
        if (i < length) report(span.begin + i, o);
    }
}

}  // namespace cuspear::kda
