// From the tape of plain_scans.cuh to the gradients of one chunk and head, in float32.
//
// A thread takes one channel. A strip at a time, it brings its row of S from the span's entry to the chunk's,
// and its row of X from the span's exit to the chunk's, and adds to the products that channel.cuh needs.
//
// Options: those of channel.cuh.
#pragma once
#include "kda_backward/channel.cuh"
#include "ptx/grid.cuh"

namespace cuspear::kda {

template <class C>
struct PlainGradients {
    static constexpr int kThreads = Channel<C>::kWarps * kWarpSize, kSpanTokens = Tape<C>::kSpanTokens;
    using Row = float[kStripColumns];

    struct alignas(16) Shared {
        Row u[kSpanTokens], b[kSpanTokens], y[kSpanTokens];
        TokenProducts tokens;
        TokenFactors factors[kSpanTokens];
        typename Channel<C>::Sums sums;
    };

    const GradientArgs<C>& args;
    Shared& shared;
    TokenRun span;
    int slot, head;
    int first;  // The chunk's first token in the span.

    static INLINE float dot(const Row& a, const Row& b) {
        float sum = 0.f;
        UNROLLED_FOR (int c = 0; c < kStripColumns; c++) sum += a[c] * b[c];
        return sum;
    }

    // Also writes the chunk's dv.
    INLINE void stage(int strip) const {
        for (int i = threadIdx.x; i < kSpanTokens * kStripColumns; i += kThreads) {
            const int t = i / kStripColumns, c = i % kStripColumns;
            const int token = span.token + t, column = strip * kStripColumns + c;
            float u = 0.f, b = 0.f, y = 0.f;
            if (t < span.length && column < args.value_dim) {
                u = args.tape.updates.at(span.batch, head, strip, token)[c];
                b = args.tape.recalls.at(span.batch, head, strip, token)[c];
                y = convert<float>(*args.dy.at(span.batch, token, head, column));
                y *= shared.factors[t].y;
                if (t >= first && t < first + kChunkTokens) {
                    const float dv = b * shared.factors[t].dv;
                    *args.dv.at(span.batch, token, head, column) = convert<typename C::T>(dv);
                }
            }
            shared.u[t][c] = u, shared.b[t][c] = b, shared.y[t][c] = y;
        }
    }

    INLINE void add_token_products(bool overwrites) const {
        for (int i = threadIdx.x; i < kChunkTokens * kChunkTokens; i += kThreads) {
            const int j = i / kChunkTokens, t = i % kChunkTokens;
            float &query = shared.tokens.queries[j][t], &key = shared.tokens.keys[j][t];
            query = (overwrites ? 0.f : query) + dot(shared.y[first + t], shared.u[first + j]);
            key = (overwrites ? 0.f : key) + dot(shared.b[first + t], shared.u[first + j]);
        }
    }

    INLINE void add_state_products(StateProducts& products, int strip, int channel) const {
        const ChunkInputs<C>& inputs = args.inputs;
        const auto gate = inputs.activations.gate(head);
        const float bias = inputs.activations.bias(head, channel);
        const int key_head = head / inputs.group;
        const auto read = [&](const auto& view, int t, int its_head) {
            return convert<float>(*view.at(span.batch, span.token + t, its_head, channel));
        };

        Row s, x;
        UNROLLED_FOR (int c = 0; c < kStripColumns; c += 4) {
            load_run<4>(s + c, args.tape.entries.at(slot, head, strip) + channel * kStripColumns + c);
            load_run<4>(x + c, args.tape.exits.at(slot, head, strip) + channel * kStripColumns + c);
        }
        for (int t = 0; t < first; t++) {
            const float decay = gate.decay(read(inputs.g, t, head), bias), k = read(inputs.k, t, key_head);
            UNROLLED_FOR (int c = 0; c < kStripColumns; c++) s[c] = decay * s[c] + k * shared.u[t][c];
        }
        for (int t = span.length - 1; t >= first + kChunkTokens; t--) {
            const float decay = gate.decay(read(inputs.g, t, head), bias);
            const float q = read(inputs.q, t, key_head), k = read(inputs.k, t, key_head);
            UNROLLED_FOR (int c = 0; c < kStripColumns; c++)
                x[c] = decay * (x[c] + q * shared.y[t][c] + k * shared.b[t][c]);
        }
        UNROLLED_FOR (int t = 0; t < kChunkTokens; t++) {
            products.queries[t] += dot(s, shared.y[first + t]);
            products.keys[t] += dot(s, shared.b[first + t]);
            products.written[t] += dot(x, shared.u[first + t]);
        }
        products.through += dot(s, x);
    }

    INLINE GateGradients compute() const {
        for (int t = threadIdx.x; t < kSpanTokens; t += kThreads)
            shared.factors[t] = args.factors(span, t, head);
        __syncthreads();
        StateProducts products = {};
        for (int strip = 0; strip == 0 || strip * kStripColumns < args.value_dim; strip++) {
            stage(strip);
            __syncthreads();
            add_token_products(strip == 0);
            add_state_products(products, strip, min(int(threadIdx.x), C::kKeyDim - 1));
            __syncthreads();
        }
        GateGradients gate_sums = {};
        Channel<C> channel(args, span.from_chunk(first / kChunkTokens), head, threadIdx.x);
        channel.finish(products, shared.tokens, shared.factors + first, shared.sums, gate_sums);
        return gate_sums;
    }
};

template <class C>
__global__ void __launch_bounds__(PlainGradients<C>::kThreads)
    plain_gradients(const __grid_constant__ GradientArgs<C> args) {
    using Block = PlainGradients<C>;
    __shared__ typename Block::Shared shared;
    int row = blockIdx.x;
    const int head = args.heads.split_off(row);
    const int slot = row / C::kSpanChunks, first = row % C::kSpanChunks * kChunkTokens;
    ptx::wait_for_previous_launch();
    const SlotTokens tokens = SlotTokens::of<C>(args.packing, slot);
    GateGradients gate_sums = {};
    if (tokens.is_unused) {
        if (first == 0) args.write_zeros(tokens.run, head);
    } else if (first < tokens.run.length) {
        gate_sums = Block{args, shared, tokens.run, slot, head, first}.compute();
    }
    args.store_gate_sums(0, threadIdx.x, gate_sums);
}

}  // namespace cuspear::kda
