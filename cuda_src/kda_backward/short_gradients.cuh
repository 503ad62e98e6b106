// The whole pullback of a sequence that fits one chunk, in float32.
//
// It needs neither scans nor a tape. In the terms of kda/chunk.cuh and tape.cuh,
//
//     U_t = beta r (v_t - r (Kp_t S + sum over j < t of N[t, j] U_j))
//     B_t = -beta r^2 (Kr_t X + sum over i >= t of P[i, t] Y_i + sum over i > t of N[i, t] B_i)
//
// A thread block takes one sequence and head. Each thread is a channel for N and P, a value column for U and
// B, and again a channel, to finish as channel.cuh says. The work grows with the square of the length, so the
// code is unrolled for each power of two from kFewest to kMost tokens.
//
// Options: kFewest, kMost; kResident, the blocks on an SM; those of channel.cuh; and with kHasState, without
// which S and X are 0, those of short_states.cuh.
#pragma once
#include "kda_backward/short_states.cuh"
#include "ptx/grid.cuh"

namespace cuspear::kda {

template <class C>
struct ShortArgs {
    GradientArgs<C> gradients;
    View<const typename C::T, 4> v;
};

// The sums over a block's threads that make up the entries [j][t >= j] of TokenProducts. In shared memory.
template <int kWarps>
struct TriangleSums {
    static constexpr int kGroup = kChunkTokens;  // What ChannelSums take at once.
    ChannelSums<kWarps> groups[kChunkTokens * (kChunkTokens + 1) / kGroup];

    // terms(j, t) gives this thread's Run of two terms, and is called in order of t for each j. By the whole
    // block.
    template <int kTokens, class Terms>
    INLINE void sum(TokenProducts& target, int length, bool overwrites, Terms terms) {
        PerToken group = {};
        UNROLLED_FOR (int j = kTokens - 1; j >= 0; j--) {
            if (j >= length) continue;
            UNROLLED_FOR (int t = 0; t < kTokens; t++) {
                if (t < j) continue;
                const int i = index<kTokens>(j, t);
                const Run<float, 2> pair = terms(j, t);
                group[i % kGroup] = pair.values[0], group[i % kGroup + 1] = pair.values[1];
                if ((i + 2) % kGroup == 0 || (j == 0 && t == kTokens - 1))
                    groups[i / kGroup].add(group, threadIdx.x / kWarpSize);
            }
        }
        __syncthreads();
        for (int entry = threadIdx.x; entry < kTokens * kTokens; entry += kWarps * kWarpSize) {
            const int j = entry / kTokens, t = entry % kTokens, i = index<kTokens>(j, t);
            if (t < j) continue;
            float &query = target.queries[j][t], &key = target.keys[j][t];
            query = t < length ? (overwrites ? 0.f : query) + groups[i / kGroup].total(i % kGroup) : 0.f;
            key = t < length ? (overwrites ? 0.f : key) + groups[i / kGroup].total(i % kGroup + 1) : 0.f;
        }
        __syncthreads();
    }

  private:
    template <int kTokens>
    static INLINE constexpr int index(int j, int t) {
        return (kTokens - 1 - j) * (kTokens - j) + 2 * (t - j);
    }
};

template <class C>
struct ShortShared {
    TriangleSums<Channel<C>::kWarps> triangle;
    TokenProducts scores;  // P and N, transposed, with k . k on the diagonal of N.
    TokenProducts tokens;
    TokenFactors factors[kChunkTokens];
    float strengths[kChunkTokens];  // beta r
    typename Channel<C>::Sums sums;
};

template <class C, int kTokens>
struct ShortGradients {
    using T = typename C::T;
    static constexpr int kThreads = C::kPaddedKeys;

    const GradientArgs<C>& args;
    const View<const T, 4>& v;
    ShortShared<C>& shared;
    TokenRun run;
    int sequence, head;

    // A thread's value column, on its way from memory.
    struct Column {
        T v[kTokens], dy[kTokens];
    };

    INLINE Column load_column(int column) const {
        Column loaded;
        const int length = column < args.value_dim ? run.length : 0;
        load_tokens(loaded.v, v.at(run.batch, run.token, head, column), v.stride[1], length);
        load_tokens(loaded.dy, args.dy.at(run.batch, run.token, head, column), args.dy.stride[1], length);
        return loaded;
    }

    INLINE void find_scores(const Channel<C, kTokens>& channel) const {
        const int token = threadIdx.x;
        const auto beta = token < run.length ? *args.inputs.beta.at(run.batch, run.token + token, head)
                                             : typename C::Beta{};
        float q[kTokens], k[kTokens], decay[kTokens], weight;
        PerToken squares = {};
        UNROLLED_FOR (int t = 0; t < kTokens; t++) {
            q[t] = convert<float>(channel.raw_q[t]), k[t] = convert<float>(channel.raw_k[t]);
            decay[t] = channel.decay_at(t);
            squares[t] = q[t] * q[t];
        }
        shared.sums.q.add(squares, threadIdx.x / kWarpSize);
        shared.triangle.template sum<kTokens>(shared.scores, run.length, true, [&](int j, int t) {
            weight = t == j ? k[j] : weight * decay[t];
            return Run<float, 2>{q[t] * weight, k[t] * weight};
        });
        if (token < kChunkTokens) {
            TokenFactors factors = {};
            const Activations<C>& activations = args.inputs.activations;
            const float strength = floored(activations.strength(convert<float>(beta)));
            if (token < run.length) {
                factors = args.factors(convert<float>(beta), strength,
                                       activations.norm_factor(shared.sums.q.total(token)),
                                       activations.norm_factor(shared.scores.keys[token][token]));
            }
            shared.factors[token] = factors;
            shared.strengths[token] = strength * factors.key;
        }
        __syncthreads();
    }

    // Writes dv too. U must start as Kp S, and B as Kr X.
    INLINE void solve(ColumnTerms<kTokens>& terms, const Column& loaded, int column) const {
        const TokenProducts& scores = shared.scores;
        auto& [u, y, b] = terms;
        float dv[kTokens] = {};
        UNROLLED_FOR (int j = 0; j < kTokens; j++) {
            if (j >= run.length) continue;
            u[j] = shared.strengths[j] * fmaf(-shared.factors[j].key, u[j], convert<float>(loaded.v[j]));
            UNROLLED_FOR (int t = 0; t < kTokens; t++) {
                if (t > j) u[t] += scores.keys[j][t] * u[j];
            }
        }
        UNROLLED_FOR (int j = kTokens - 1; j >= 0; j--) {
            if (j >= run.length) continue;
            y[j] = shared.factors[j].y * convert<float>(loaded.dy[j]);
            float sum = fmaf(scores.queries[j][j], y[j], b[j]);
            UNROLLED_FOR (int t = kTokens - 1; t >= 0; t--) {
                if (t > j) sum = fmaf(scores.keys[j][t], b[t], fmaf(scores.queries[j][t], y[t], sum));
            }
            b[j] = -shared.strengths[j] * shared.factors[j].key * sum;
            dv[j] = shared.factors[j].dv * b[j];
        }
        store_tokens<kTokens>(args.dv.at(run.batch, run.token, head, column), args.dv.stride[1], dv,
                              column < args.value_dim ? run.length : 0);
    }

    // Both of these write dv and leave the TokenProducts.
    INLINE NoStateProducts take_columns() const {
        Column loaded = load_column(threadIdx.x);
        find_scores(Channel<C, kTokens>(args, run, head, threadIdx.x));
#pragma unroll 1
        for (int first = 0;;) {
            ColumnTerms<kTokens> terms;
            solve(terms, loaded, first + threadIdx.x);
            shared.triangle.template sum<kTokens>(shared.tokens, run.length, first == 0, [&](int j, int t) {
                return Run<float, 2>{terms.y[t] * terms.u[j], terms.b[t] * terms.u[j]};
            });
            if ((first += kThreads) >= args.value_dim) break;
            loaded = load_column(first + threadIdx.x);
        }
        return {};
    }

    INLINE StateProducts take_strips() const {
        StateStrips<C, kTokens> strips = {args, sequence, head, run.length};
        strips.request(0);
        const Channel<C, kTokens> channel(args, run, head, threadIdx.x);
        find_scores(channel);
        strips.weigh(channel);
        int first = 0;
#pragma unroll 1
        do {
            const int column = first + ptx::lane();
            const Column loaded = strips.solves(first) ? load_column(column) : Column{};
            strips.take(first, shared.tokens, [&](auto& terms) { solve(terms, loaded, column); });
        } while ((first += kWarpSize) < args.value_dim);
        __syncthreads();
        return strips.products;
    }

    INLINE GateGradients compute() const {
        Either<C::kHasState, StateProducts, NoStateProducts> products;
        if constexpr (C::kHasState) {
            products = take_strips();
        } else {
            products = take_columns();
        }
        GateGradients gate_sums = {};
        Channel<C, kTokens> channel(args, run, head, threadIdx.x);  // Loaded again, to spare registers.
        channel.finish(products, shared.tokens, shared.factors, shared.sums, gate_sums);
        return gate_sums;
    }
};

template <int kTokens, class C>
INLINE GateGradients compute_unrolled(const ShortArgs<C>& args, ShortShared<C>& shared, TokenRun run,
                                      int sequence, int head) {
    if constexpr (kTokens < C::kMost) {
        if (run.length > kTokens) return compute_unrolled<2 * kTokens>(args, shared, run, sequence, head);
    }
    // The branches on the length keep later work from being done early and spilled. The shuffle hides from
    // the compiler that it could drop some.
    run.length = __shfl_sync(kWholeWarp, run.length, 0);
    return ShortGradients<C, kTokens>{args.gradients, args.v, shared, run, sequence, head}.compute();
}

template <class C>
__global__ void __launch_bounds__(C::kPaddedKeys, C::kResident)
    short_gradients(const __grid_constant__ ShortArgs<C> args) {
    __shared__ ShortShared<C> shared;
    const GradientArgs<C>& gradients = args.gradients;
    int sequence = blockIdx.x;
    const int head = gradients.heads.split_off(sequence);
    ptx::wait_for_previous_launch();
    TokenRun run = TokenRun::of(gradients.packing, sequence);
    run.length = __shfl_sync(kWholeWarp, run.length, 0);  // So the compiler knows that warps stay together.
    GateGradients gate_sums = {};
    // Even an empty sequence hands on its state's gradient.
    if ((C::kHasState || run.length > 0) && run.length <= C::kMost) {
        if (sequence == gradients.packing.count) {
            gradients.write_zeros(run, head);
        } else {
            gate_sums = compute_unrolled<C::kFewest>(args, shared, run, sequence, head);
        }
    }
    gradients.store_gate_sums(0, threadIdx.x, gate_sums);
}

}  // namespace cuspear::kda
