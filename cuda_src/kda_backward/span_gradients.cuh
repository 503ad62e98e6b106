// From the tape to the gradients of one span and head, on tensor cores.
//
// The block streams the span's U, B and dO through shared memory a strip at a time, writing dv on the way.
// Each warp sums the StateProducts of kSlices slices of 16 channels, and at most one matrix of TokenProducts.
// Then the threads regroup, one for each channel of 2 / kSlices chunks at a time, to finish as channel.cuh
// says.
//
// Options: kSlices, 1 or 2; kWholeStrips, if value_dim is a multiple of 16; kFromEnds, if S and X are the
// EndStates and not on the tape; kSharedBytes; and those of channel.cuh.
#pragma once
#include "common/shared_tile.cuh"
#include "kda_backward/span_products.cuh"
#include "ptx/grid.cuh"

namespace cuspear::kda {

// For a span of up to kChunks chunks.
template <class C, int kChunks>
struct SpanGradients {
    using T = typename C::T;
    static constexpr int kKeys = C::kPaddedKeys, kSlices = C::kSlices;
    static constexpr int kChunksAtOnce = 2 / kSlices, kThreads = kChunksAtOnce * kKeys;
    // Four threads stage each token, and their two warps share its chunk's TokenProducts.
    static constexpr int kStagers = 4 * kChunks * kChunkTokens;
    static_assert(kStagers <= kThreads && kChunks % kChunksAtOnce == 0);
    using Products = ChunkProducts[kSlices][kChunks];

    // The StateProducts of all channels. The padding spares bank conflicts.
    struct alignas(16) Regrouped {
        using Matrix = T[kChunkTokens][kKeys + 8];
        Matrix queries, keys, written;
        float through[kKeys];
    };
    struct Shared {
        union {
            struct {
                ChunkRows rows[kChunks];
                Parked<kChunks> parked[kSlices][kThreads];
            } summing;
            struct {
                Regrouped regrouped[kChunks];
                TokenProducts tokens[kChunks];
                typename Channel<C>::Sums sums[kChunksAtOnce];
            } finishing;
        };
        TokenFactors factors[kChunks * kChunkTokens];
    };

    // What a thread loads for one strip.
    struct Loaded {
        Pack<float, 4> u, b;
        Pack<T, 4> dy;
        Pack<Either<C::kFromEnds, float, T>, 8> entry[kSlices], exit[kSlices];
    };

    const TapedArgs<C>& taped;
    TokenRun run;
    int record, head;
    int has_entry, has_exit;
    const GradientArgs<C>& args = taped.gradients;
    Shared& shared = dynamic_shared<Shared, C::kSharedBytes>();

    static INLINE int my_warp() { return threadIdx.x / kWarpSize; }
    static INLINE int my_channels(int slice) { return (slice * kThreads + threadIdx.x) / 4 * 2; }
    static INLINE bool is_stager() { return kStagers == kThreads || threadIdx.x < kStagers; }
    static INLINE int staged_row() { return threadIdx.x / 4; }

    // This lane's four columns of a strip, as far as they exist.
    INLINE int my_columns(int strip) const {
        return args.value_dim - strip * kStripColumns - 4 * quad_lane();
    }
    template <class Element>
    INLINE Pack<Element, 4> load_columns(const Element* source, int strip) const {
        if constexpr (C::kWholeStrips) return Pack<Element, 4>::load(source);
        Pack<Element, 4> pack = {};
        UNROLLED_FOR (int c = 0; c < 4; c++) pack.set_raw(c, c < my_columns(strip) ? source[c] : Element{});
        return pack;
    }
    INLINE void store_columns(T* target, const float (&values)[4], int strip) const {
        if constexpr (C::kWholeStrips) return store_run<4>(target, values);
        UNROLLED_FOR (int c = 0; c < 4; c++) {
            if (c < my_columns(strip)) target[c] = convert<T>(values[c]);
        }
    }

    // This thread's part of a strip of one of the EndStates, in the order of a recorded one.
    INLINE Pack<float, 8> load_end(const View<const float, 4>& state, int slice, int strip) const {
        Pack<float, 8> pack = {};
        UNROLLED_FOR (int odd = 0; odd < 2; odd++) {
            const int channel = my_channels(slice) + odd;
            if (!state || channel >= C::kKeyDim) continue;
            const float* source = state.at(record, head, channel) + strip * kStripColumns + 4 * quad_lane();
            const Pack<float, 4> columns = load_columns(source, strip);
            UNROLLED_FOR (int c = 0; c < 4; c++) pack.set_raw(c % 2 * 4 + c / 2 * 2 + odd, columns[c]);
        }
        return pack;
    }

    INLINE void park_weights(int slice) const {
        const Inputs<C>& inputs = args.inputs;
        const int channel = my_channels(slice);
        const RawRows<C, T, 2, kChunks> q(inputs.q, run, inputs.key_head(head), channel);
        const RawRows<C, T, 2, kChunks> k(inputs.k, run, inputs.key_head(head), channel);
        const RawRows<C, typename C::Gate, C::kChannelGates ? 2 : 1, kChunks> g(inputs.g, run, head, channel);
        const float bias[2] = {inputs.activations.bias(head, channel),
                               inputs.activations.bias(head, channel + 1)};
        const auto gate = inputs.activations.gate(head);
        if (slice == 0 && is_stager() && quad_lane() == 0)
            shared.factors[staged_row()] = taped.factors(run, staged_row(), head);
        Parked<kChunks>& parked = shared.summing.parked[slice][threadIdx.x];
        UNROLLED_FOR (int n = 0; n < kChunks; n++) {
            const ChunkWeights weights(q.chunks[n], k.chunks[n], g.chunks[n], gate, bias,
                                       run.from_chunk(n).length);
            store_run<2>(parked.decays[n], weights.decay);
            if (n < kChunks - 1) parked.written[n] = weights.written;
            if (n > 0) parked.later_queries[n - 1] = weights.queries, parked.later_keys[n - 1] = weights.keys;
        }
    }

    INLINE void sum_strips(Products& products, ProductTile& token_products) const {
        const Tape<C>& tape = taped.tape;
        const int token = run.token + staged_row(), strips = ceil_div(args.value_dim, kStripColumns);
        const bool has_token = staged_row() < run.length;
        // The two tensors of each pair lie alike.
        i64 in_rows = tape.updates.at(run.batch, head, 0, token) - tape.updates.data + 4 * quad_lane();
        i64 in_states = tape.entries.at(record, head) - tape.entries.data + 8 * threadIdx.x;
        const T* dy = args.dy.at(run.batch, token, head) + 4 * quad_lane();
        const auto load_next = [&](int strip) {
            Loaded loaded = {};
            if (has_token) {
                loaded.u = Pack<float, 4>::load(tape.updates.data + in_rows);
                loaded.b = Pack<float, 4>::load(tape.recalls.data + in_rows);
                loaded.dy = load_columns(dy, strip);
            }
            UNROLLED_FOR (int slice = 0; slice < kSlices; slice++) {
                if constexpr (C::kFromEnds) {
                    loaded.entry[slice] = load_end(args.states.entry, slice, strip);
                    loaded.exit[slice] = load_end(args.states.dfinal, slice, strip);
                } else {
                    const i64 at = in_states + 8 * kThreads * slice;
                    if (has_entry) loaded.entry[slice] = Pack<T, 8>::load(tape.entries.data + at);
                    if (has_exit) loaded.exit[slice] = Pack<T, 8>::load(tape.exits.data + at);
                }
            }
            in_rows += tape.updates.stride[2], in_states += tape.entries.stride[2], dy += kStripColumns;
            return loaded;
        };

        Loaded loaded = load_next(0);
        UNROLLED_FOR (int slice = 0; slice < kSlices; slice++) park_weights(slice);
        __syncwarp();

        auto& rows = shared.summing.rows;
#pragma unroll 1
        for (int strip = 0; strip < strips; strip++) {
            if (is_stager()) stage(rows[staged_row() / kChunkTokens], loaded);
            if (has_token) {
                const float factor = shared.factors[staged_row()].dv;
                const float dvs[4] = {factor * loaded.b[0], factor * loaded.b[2], factor * loaded.b[1],
                                      factor * loaded.b[3]};
                store_columns(args.dv.at(run.batch, token, head) + 4 * quad_lane() + strip * kStripColumns,
                              dvs, strip);
            }
            const Loaded current = loaded;
            if (strip + 1 < strips) loaded = load_next(strip + 1);
            __syncthreads();
            UNROLLED_FOR (int slice = 0; slice < kSlices; slice++) {
                add_strip<T>(products[slice], shared.summing.parked[slice][threadIdx.x], rows,
                             current.entry[slice], current.exit[slice]);
            }
            if (is_stager()) {
                const ChunkRows& mine = rows[my_warp() / 2];
                StripTile::of_rows(my_warp() % 2 ? mine.b : mine.y)
                    .template add_products_to<T>(token_products, mine.u);
            }
            __syncthreads();
        }
    }

    // The columns of dO take the order of the tape's; see strip_steps.cuh.
    INLINE void stage(ChunkRows& rows, const Loaded& loaded) const {
        const float y_factor = as_operand<T>(shared.factors[staged_row()].y);
        const int row = staged_row() % kChunkTokens;
        UNROLLED_FOR (int c = 0; c < 4; c++) {
            rows.u.set(row, c, as_operand<T>(loaded.u[c]));
            rows.b.set(row, c, as_operand<T>(loaded.b[c]));
            rows.y.set(row, c, y_factor * loaded.dy[c % 2 * 2 + c / 2]);
        }
    }

    // Hands this warp's sums to the threads that will finish them.
    INLINE void scatter(const Products& products, const ProductTile& token_products) const {
        UNROLLED_FOR (int slice = 0; slice < kSlices; slice++) {
            const int first = my_channels(slice) / kSliceChannels * kSliceChannels;
            UNROLLED_FOR (int n = 0; n < kChunks; n++) {
                const ChunkProducts& source = products[slice][n];
                Regrouped& target = shared.finishing.regrouped[n];
                source.queries.store(target.queries, first);
                source.keys.store(target.keys, first);
                source.written.store(target.written, first);
                const float through[2] = {quad_sum(source.through[0]), quad_sum(source.through[1])};
                if (quad_lane() == 0) store_run<2>(target.through + my_channels(slice), through);
            }
        }
        if (!is_stager()) return;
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
        Products products = {};
        ProductTile token_products = {};
        sum_strips(products, token_products);
        scatter(products, token_products);

        const int half = my_warp() / Channel<C>::kWarps;
        GateGradients gate_sums = {};
#pragma unroll 1
        for (int first = 0; first * kChunkTokens < run.length; first += kChunksAtOnce) {
            const int n = first + half;
            Channel<C> channel(args, run.from_chunk(n), head, threadIdx.x % kKeys);
            __syncthreads();
            channel.finish(gather(shared.finishing.regrouped[n], channel.channel), shared.finishing.tokens[n],
                           shared.factors + n * kChunkTokens, shared.finishing.sums[half], gate_sums);
        }
        return gate_sums;
    }
};

template <class C>
__global__ void __launch_bounds__(SpanGradients<C, C::kSpanChunks>::kThreads)
    span_gradients(const __grid_constant__ TapedArgs<C> taped) {
    const GradientArgs<C>& args = taped.gradients;
    using Block = SpanGradients<C, C::kSpanChunks>;
    using HalfBlock = SpanGradients<C, C::kSpanChunks == 4 ? 2 : C::kSpanChunks>;  // For a sequence's end.
    int slot = blockIdx.x;
    const int head = args.heads.split_off(slot);
    ptx::wait_for_previous_launch();
    const auto tokens = taped.tape.span_at(args.packing, slot);
    GateGradients gate_sums = {};
    if (tokens.is_unused || args.value_dim == 0) {
        args.write_zeros(tokens.run, head);
    } else if (!kSame<Block, HalfBlock> && tokens.run.length > Tape<C>::kSpanTokens / 2) {
        gate_sums =
            Block{taped, tokens.run, tokens.record, head, tokens.has_entry, tokens.has_exit}.compute();
    } else if (tokens.run.length > 0) {
        gate_sums =
            HalfBlock{taped, tokens.run, tokens.record, head, tokens.has_entry, tokens.has_exit}.compute();
    }
    args.store_gate_sums(threadIdx.x / Block::kKeys, threadIdx.x % Block::kKeys, gate_sums);
}

}  // namespace cuspear::kda
