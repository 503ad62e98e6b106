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

    // How a channel's rows get from the span's ends to the chunk. With m < its index, chunk m adds its U to S
    // with the weights keys[m]; otherwise chunk m + 1 adds its B and Y to X with keys[m] and queries[m].
    struct Weights {
        PerToken keys[C::kSpanChunks - 1], queries[C::kSpanChunks - 1];
        float entry = 1.f, exit = 1.f;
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
        constexpr int kRun = 4;
#pragma unroll 1
        for (int i = threadIdx.x * kRun; i < kSpanTokens * kStripColumns; i += kThreads * kRun) {
            const int t = i / kStripColumns, offset = i % kStripColumns;
            const int token = span.token + t, column = strip * kStripColumns + offset;
            const int columns = t < span.length ? args.value_dim - column : 0;
            float u[kRun] = {}, b[kRun] = {}, y[kRun];
            if (columns > 0) {
                load_run<kRun>(u, args.tape.updates.at(span.batch, head, strip, token) + offset);
                load_run<kRun>(b, args.tape.recalls.at(span.batch, head, strip, token) + offset);
            }
            const auto* dy = args.dy.at(span.batch, token, head, column);
            UNROLLED_FOR (int c = 0; c < kRun; c++)
                y[c] = c < columns ? shared.factors[t].y * convert<float>(dy[c * args.dy.stride[3]]) : 0.f;
            store_run<kRun>(shared.u[t] + offset, u);
            store_run<kRun>(shared.b[t] + offset, b);
            store_run<kRun>(shared.y[t] + offset, y);
            if (t < first || t >= first + kChunkTokens) continue;
            auto* dv = args.dv.at(span.batch, token, head, column);
            UNROLLED_FOR (int c = 0; c < kRun; c++) {
                if (c < columns)
                    dv[c * args.dv.stride[3]] = convert<typename C::T>(b[c] * shared.factors[t].dv);
            }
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

    INLINE bool is_earlier(int m) const { return m * kChunkTokens < first; }
    INLINE bool is_later(int m) const { return !is_earlier(m) && (m + 1) * kChunkTokens < span.length; }

    INLINE Weights weigh_other_chunks() const {
        Weights weights;
        UNROLLED_FOR (int m = C::kSpanChunks - 2; m >= 0; m--) {
            if (!is_earlier(m)) continue;
            const Channel<C> chunk(args, span.from_chunk(m), head, threadIdx.x);
            UNROLLED_FOR (int t = kChunkTokens - 1; t >= 0; t--) {
                weights.keys[m][t] = weights.entry * convert<float>(chunk.raw_k[t]);
                weights.entry *= chunk.decay_at(t);
            }
        }
        UNROLLED_FOR (int m = 0; m < C::kSpanChunks - 1; m++) {
            if (!is_later(m)) continue;
            const Channel<C> chunk(args, span.from_chunk(m + 1), head, threadIdx.x);
            UNROLLED_FOR (int t = 0; t < kChunkTokens; t++) {
                weights.exit *= chunk.decay_at(t);
                weights.keys[m][t] = weights.exit * convert<float>(chunk.raw_k[t]);
                weights.queries[m][t] = weights.exit * convert<float>(chunk.raw_q[t]);
            }
        }
        return weights;
    }

    static INLINE void add_rows(Row& sum, const PerToken& weights, const Row* rows) {
        UNROLLED_FOR (int t = 0; t < kChunkTokens; t++) {
            UNROLLED_FOR (int c = 0; c < kStripColumns; c++) sum[c] += weights[t] * rows[t][c];
        }
    }

    // This thread's row of a recorded state, times `weight`.
    INLINE void load_row(Row& row, const View<float, 3>& states, int strip, float weight) const {
        const float* source = states.at(slot, head, strip) + min(threadIdx.x, C::kKeyDim - 1) * kStripColumns;
        UNROLLED_FOR (int c = 0; c < kStripColumns; c += 4) load_run<4>(row + c, source + c);
        UNROLLED_FOR (float& value : row) value *= weight;
    }

    INLINE void add_state_products(StateProducts& products, const Weights& weights, int strip) const {
        Row s, x;
        load_row(s, args.tape.entries, strip, weights.entry);
        load_row(x, args.tape.exits, strip, weights.exit);
        UNROLLED_FOR (int m = 0; m < C::kSpanChunks - 1; m++) {
            if (is_earlier(m)) {
                add_rows(s, weights.keys[m], shared.u + m * kChunkTokens);
            } else if (is_later(m)) {
                add_rows(x, weights.keys[m], shared.b + (m + 1) * kChunkTokens);
                add_rows(x, weights.queries[m], shared.y + (m + 1) * kChunkTokens);
            }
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
        const Weights weights = weigh_other_chunks();
        StateProducts products = {};
        for (int strip = 0; strip == 0 || strip * kStripColumns < args.value_dim; strip++) {
            stage(strip);
            __syncthreads();
            add_token_products(strip == 0);
            if (args.value_dim > 0) add_state_products(products, weights, strip);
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
    const auto tokens = Tape<C>::Span::at(args.packing, slot);
    GateGradients gate_sums = {};
    if (tokens.is_unused) {
        if (first == 0) args.write_zeros(tokens.run, head);
    } else if (first < tokens.run.length) {
        gate_sums = Block{args, shared, tokens.run, slot, head, first}.compute();
    }
    args.store_gate_sums(0, threadIdx.x, gate_sums);
}

}  // namespace cuspear::kda
