// From the tape to the gradients of one span and head, on tensor cores.
//
// The block streams the span's U, B and dO through shared memory a strip at a time, writing dv on the way.
// Each warp sums the StateProducts of 16 channels and one matrix of TokenProducts. Then the threads regroup,
// one for each channel of two chunks at a time, to finish as channel.cuh says.
//
// Options: kSharedBytes, and those of channel.cuh.
#pragma once
#include "common/shared_tile.cuh"
#include "kda_backward/span_products.cuh"
#include "ptx/grid.cuh"

namespace cuspear::kda {

template <class C>
struct SpanGradients {
    using T = typename C::T;
    static constexpr int kKeyDim = C::kKeyDim, kChunks = C::kSpanChunks, kThreads = 2 * kKeyDim;
    // Four threads stage each token, and two warps share each chunk's TokenProducts.
    static_assert(4 * kChunks * kChunkTokens == kThreads && kChunks % 2 == 0);

    // The StateProducts of all channels. The padding spares bank conflicts.
    struct alignas(16) Regrouped {
        using Matrix = T[kChunkTokens][kKeyDim + 8];
        Matrix queries, keys, written;
        float through[kKeyDim];
    };
    struct Shared {
        union {
            struct {
                ChunkRows rows[kChunks];
                Parked<kChunks> parked[kThreads];
            } summing;
            struct {
                Regrouped regrouped[kChunks];
                TokenProducts tokens[kChunks];
                typename Channel<C>::Sums sums[2];
            } finishing;
        };
        TokenFactors factors[kChunks * kChunkTokens];
    };

    // What a thread loads for one strip.
    struct Loaded {
        Pack<float, 4> u, b;
        Pack<T, 4> dy;
        Pack<T, 8> entry, exit;
    };

    const GradientArgs<C>& args;
    Shared& shared;
    TokenRun run;
    int slot, head;

    static INLINE int my_warp() { return threadIdx.x / kWarpSize; }
    static INLINE int my_channels() { return threadIdx.x / 4 * 2; }
    static INLINE int staged_row() { return threadIdx.x / 4; }

    INLINE void park_weights() const {
        const auto& activations = args.inputs.activations;
        const RawRows<T, 2, kChunks> q(args.inputs.q, run, head / args.inputs.group, my_channels());
        const RawRows<T, 2, kChunks> k(args.inputs.k, run, head / args.inputs.group, my_channels());
        const RawRows<typename C::Gate, C::kChannelGates ? 2 : 1, kChunks> g(args.inputs.g, run, head,
                                                                             my_channels());
        const float bias[2] = {activations.bias(head, my_channels()),
                               activations.bias(head, my_channels() + 1)};
        const auto gate = activations.gate(head);
        if (quad_lane() == 0) shared.factors[staged_row()] = args.factors(run, staged_row(), head);
        Parked<kChunks>& parked = shared.summing.parked[threadIdx.x];
        UNROLLED_FOR (int n = 0; n < kChunks; n++) {
            const ChunkWeights weights(q.chunks[n], k.chunks[n], g.chunks[n], gate, bias,
                                       run.from_chunk(n).length);
            store_run<2>(parked.decays[n], weights.decay);
            if (n < kChunks - 1) parked.written[n] = weights.written;
            if (n > 0) parked.later_queries[n - 1] = weights.queries, parked.later_keys[n - 1] = weights.keys;
        }
    }

    INLINE void sum_strips(ChunkProducts (&products)[kChunks], ProductTile& token_products) const {
        const Tape<C>& tape = args.tape;
        const int token = run.token + staged_row(), strips = args.value_dim / kStripColumns;
        const bool has_token = staged_row() < run.length;
        // The two tensors of each pair lie alike.
        i64 in_rows = tape.updates.at(run.batch, head, 0, token) - tape.updates.data + 4 * quad_lane();
        i64 in_states = tape.entries.at(slot, head) - tape.entries.data + 8 * threadIdx.x;
        const T* dy = args.dy.at(run.batch, token, head) + 4 * quad_lane();
        T* dv = args.dv.at(run.batch, token, head) + 4 * quad_lane();
        const auto load_next = [&] {
            Loaded loaded = {};
            if (has_token) {
                loaded.u = Pack<float, 4>::load(tape.updates.data + in_rows);
                loaded.b = Pack<float, 4>::load(tape.recalls.data + in_rows);
                loaded.dy = Pack<T, 4>::load(dy);
            }
            loaded.entry = Pack<T, 8>::load(tape.entries.data + in_states);
            loaded.exit = Pack<T, 8>::load(tape.exits.data + in_states);
            in_rows += tape.updates.stride[2], in_states += tape.entries.stride[2], dy += kStripColumns;
            return loaded;
        };

        Loaded loaded = load_next();
        park_weights();
        __syncwarp();

        auto& rows = shared.summing.rows;
#pragma unroll 1
        for (int strip = 0; strip < strips; strip++, dv += kStripColumns) {
            stage(rows[staged_row() / kChunkTokens], loaded);
            const float dv_factor = shared.factors[staged_row()].dv;
            const float dvs[4] = {dv_factor * loaded.b[0], dv_factor * loaded.b[2], dv_factor * loaded.b[1],
                                  dv_factor * loaded.b[3]};
            if (has_token) store_run<4>(dv, dvs);
            const Pack<T, 8> entry = loaded.entry, exit = loaded.exit;
            if (strip + 1 < strips) loaded = load_next();
            __syncthreads();
            add_strip(products, shared.summing.parked[threadIdx.x], rows, entry, exit);
            const ChunkRows& mine = rows[my_warp() / 2];
            StripTile::of_rows(my_warp() % 2 ? mine.b : mine.y).add_products_to(token_products, mine.u);
            __syncthreads();
        }
    }

    // The columns of dO take the order of the tape's; see strip_steps.cuh.
    INLINE void stage(ChunkRows& rows, const Loaded& loaded) const {
        const float y_factor = before_tf32(shared.factors[staged_row()].y);
        const int row = staged_row() % kChunkTokens;
        UNROLLED_FOR (int c = 0; c < 4; c++) {
            rows.u.set(row, c, before_tf32(loaded.u[c]));
            rows.b.set(row, c, before_tf32(loaded.b[c]));
            rows.y.set(row, c, y_factor * loaded.dy[c % 2 * 2 + c / 2]);
        }
    }

    // Hands this warp's sums to the threads that will finish them.
    INLINE void scatter(const ChunkProducts (&products)[kChunks], const ProductTile& token_products) const {
        UNROLLED_FOR (int n = 0; n < kChunks; n++) {
            Regrouped& target = shared.finishing.regrouped[n];
            products[n].queries.store(target.queries, my_warp() * kSliceChannels);
            products[n].keys.store(target.keys, my_warp() * kSliceChannels);
            products[n].written.store(target.written, my_warp() * kSliceChannels);
            const float through[2] = {quad_sum(products[n].through[0]), quad_sum(products[n].through[1])};
            if (quad_lane() == 0) store_run<2>(target.through + my_channels(), through);
        }
        TokenProducts& tokens = shared.finishing.tokens[my_warp() / 2];
        token_products.store(my_warp() % 2 ? tokens.keys : tokens.queries, 0);
    }

    static INLINE StateProducts gather(const Regrouped& source, int channel) {
        StateProducts products;
        UNROLLED_FOR (int t = 0; t < kChunkTokens; t++) {
            products.queries[t] = convert<float>(source.queries[t][channel]);
            products.keys[t] = convert<float>(source.keys[t][channel]);
            products.written[t] = convert<float>(source.written[t][channel]);
        }
        products.through = source.through[channel];
        return products;
    }

    INLINE GateGradients compute() const {
        ChunkProducts products[kChunks] = {};
        ProductTile token_products = {};
        sum_strips(products, token_products);
        scatter(products, token_products);

        const int half = my_warp() / Channel<C>::kWarps;
        GateGradients gate_sums = {};
#pragma unroll 1
        for (int first = 0; first * kChunkTokens < run.length; first += 2) {
            const int n = first + half;
            Channel<C> channel(args, run.from_chunk(n), head, threadIdx.x % kKeyDim);
            __syncthreads();
            channel.finish(gather(shared.finishing.regrouped[n], channel.channel), shared.finishing.tokens[n],
                           shared.factors + n * kChunkTokens, shared.finishing.sums[half], gate_sums);
        }
        return gate_sums;
    }
};

template <class C>
__global__ void __launch_bounds__(2 * C::kKeyDim)
    span_gradients(const __grid_constant__ GradientArgs<C> args) {
    using Block = SpanGradients<C>;
    auto& shared = dynamic_shared<typename Block::Shared, C::kSharedBytes>();
    int slot = blockIdx.x;
    const int head = args.heads.split_off(slot);
    ptx::wait_for_previous_launch();
    const SlotTokens tokens = SlotTokens::of<C>(args.packing, slot);
    GateGradients gate_sums = {};
    if (tokens.is_unused) {
        args.write_zeros(tokens.run, head);
    } else if (tokens.run.length > 0) {
        gate_sums = Block{args, shared, tokens.run, slot, head}.compute();
    }
    args.store_gate_sums(threadIdx.x / C::kKeyDim, threadIdx.x % C::kKeyDim, gate_sums);
}

}  // namespace cuspear::kda
