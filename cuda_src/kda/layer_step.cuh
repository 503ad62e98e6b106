// One token of nn.KDA or nn.GatedDeltaNet between its projections: convolution, delta rule and gated norm.
//
// A thread block takes one key head of one sequence, and in turn each of the heads that share it. So it alone
// owns its channels of the convolution's state, and has every column that a norm sums over. Its first kKeyDim
// threads convolve q and k, and the others take v and the gates. Values are rounded to T wherever separate
// launches would round them.
//
// Options: those of StateTile and Activations; the type T; kGroup; kWidth; the output gate's Activation;
// kProjectsGates, to compute the two gates here from their low-rank inputs.
#pragma once
#include "common/divisor.cuh"
#include "conv/window.cuh"
#include "kda/activations.cuh"
#include "kda/state_tile.cuh"
#include "ptx/grid.cuh"

namespace cuspear::kda {

template <class C>
struct LayerStepArgs {
    using T = typename C::T;
    View<const T, 4> q, k, v;  // [sequence, key head, head of its group, channel]
    View<const T, 4> g, gate;  // With kProjectsGates, their low-rank inputs, the same for every head.
    View<const T, 3> beta;
    View<const T, 3> gate_weight;      // With kProjectsGates: [g or gate, head and channel, rank].
    View<const float, 2> conv_weight;  // [all q, all k and all v channels, tap]
    View<const T, 1> norm_weight;
    View<float, 3> conv_state;  // [sequence, channel, tap]
    View<float, 4> state;       // [sequence, head, key, column]
    View<T, 3> y;               // [sequence, head, channel]
    Activations<C> activations;
    Divisor key_heads;
    float eps;
};

template <class T>
INLINE float rounded(float value) {
    return convert<float>(convert<T>(value));
}

// One channel of the convolution, whose loads are issued before it is needed.
template <class C>
struct ConvolvedChannel {
    conv::Window<1, C::kWidth> window;
    typename C::T x;
    float* state;
    i64 tap_stride;

    INLINE ConvolvedChannel(const LayerStepArgs<C>& args, int sequence, int channel,
                            const typename C::T* input)
        : x(*input), state(args.conv_state.at(sequence, channel)), tap_stride(args.conv_state.stride[2]) {
        window.past.template load<false>(state, 0, tap_stride);
        window.weights.template load<false>(args.conv_weight.at(channel), 0, args.conv_weight.stride[1]);
    }

    INLINE float advance() {
        const float y = Silu::value(window.advance(0, convert<float>(x), 0.f));
        window.past.template store<false>(state, 0, tap_stride);
        return rounded<typename C::T>(y);
    }
};

// gates[0] = g and gates[1] = gate for one head. Neighbouring lanes share a row of the weight.
template <class C>
INLINE void project_gates(float (*gates)[C::kKeyDim], const LayerStepArgs<C>& args, int sequence, int head) {
    using T = typename C::T;
    constexpr int kDim = C::kKeyDim, kPack = 16 / sizeof(T), kLanes = kDim / kPack;
    const int which = threadIdx.x / kDim, lane = threadIdx.x % kLanes,
              first_row = threadIdx.x % kDim / kLanes;
    const auto input = Pack<T, kPack>::load((which ? args.gate : args.g).at(sequence) + lane * kPack);
    Pack<T, kPack> weights[kLanes];
    UNROLLED_FOR (int i = 0; i < kLanes; i++)
        weights[i] =
            input.load(args.gate_weight.at(which, head * kDim + i * kPack + first_row) + lane * kPack);

    float x[kPack], mine = 0.f;
    UNROLLED_FOR (int j = 0; j < kPack; j++) x[j] = input[j];
    UNROLLED_FOR (int i = 0; i < kLanes; i++) {
        float sum = 0.f;
        UNROLLED_FOR (int j = 0; j < kPack; j++) sum = fmaf(weights[i][j], x[j], sum);
        sum = lane_sum<kLanes>(sum);
        if (lane == i) mine = sum;
    }
    gates[which][lane * kPack + first_row] = rounded<T>(mine);
}

template <class C>
__global__ void __launch_bounds__(2 * C::kKeyDim, C::kProjectsGates ? 1 : 2)
    layer_step(const __grid_constant__ LayerStepArgs<C> args) {
    using T = typename C::T;
    using Tile = StateTile<C>;
    constexpr int kDim = C::kKeyDim, kThreads = 2 * kDim;
    static_assert(Tile::kWarpColumns * kThreads / kWarpSize == kDim && Tile::kPaddedKeys == kDim);
    __shared__ typename Tile::Keys keys;
    __shared__ float values[kDim], gates[2][kDim];

    int sequence = blockIdx.x;
    const int key_head = args.key_heads.split_off(sequence), key_channels = args.key_heads.value * kDim;
    const int channel = threadIdx.x % kDim, column = Tile::column();
    ptx::wait_for_previous_launch();

    UNROLLED_FOR (int member = 0; member < C::kGroup; member++) {
        const int head = key_head * C::kGroup + member;
        float* state = args.state.at(sequence, head, 0, column);
        Tile tile;
        tile.load(state, args.state.stride[2], args.state.stride[3], Tile::kRun);
        const T beta = *args.beta.at(sequence, key_head, member);
        T norm_weights[Tile::kRun];
        UNROLLED_FOR (int c = 0; c < Tile::kRun; c++) norm_weights[c] = *args.norm_weight.at(column + c);
        if constexpr (C::kProjectsGates) {
            project_gates(gates, args, sequence, head);
            __syncthreads();
        }

        if (threadIdx.x >= kDim) {
            ConvolvedChannel<C> v(args, sequence, 2 * key_channels + head * kDim + channel,
                                  args.v.at(sequence, key_head, member, channel));
            if constexpr (!C::kProjectsGates) {
                const T g = *args.g.at(sequence, key_head, member, channel);
                const T gate = *args.gate.at(sequence, key_head, member, channel);
                gates[0][channel] = convert<float>(g);
                gates[1][channel] = convert<float>(gate);
            }
            const float bias = args.activations.bias(head, channel);
            keys.decay[channel] = args.activations.gate(head).decay(gates[0][channel], bias);
            values[channel] = v.advance();
        } else if (member == 0) {
            const int stacked = key_head * kDim + channel;
            ConvolvedChannel<C> q(args, sequence, stacked, args.q.at(sequence, key_head, 0, channel));
            ConvolvedChannel<C> k(args, sequence, key_channels + stacked,
                                  args.k.at(sequence, key_head, 0, channel));
            keys.q[channel] = q.advance();
            keys.k[channel] = k.advance();
        }
        __syncthreads();

        float o[Tile::kRun], factors[Tile::kRun], squares = 0.f;
        tile.write(keys, values + column, args.activations.strength(convert<float>(beta)), args.activations);
        tile.store(state, args.state.stride[2], args.state.stride[3], Tile::kRun);
        tile.read(o, keys, args.activations);
        UNROLLED_FOR (int c = 0; c < Tile::kRun; c++) {
            o[c] = rounded<T>(o[c]);
            squares = fmaf(o[c], o[c], squares);
            factors[c] = convert<float>(norm_weights[c]) * C::Activation::value(gates[1][column + c]);
        }
        // Its barriers also free shared memory for the next head.
        squares = group_sum<kThreads>(Tile::reports() ? squares : 0.f);
        const float norm = ptx::reciprocal_root(squares / kDim + args.eps);
        UNROLLED_FOR (int c = 0; c < Tile::kRun; c++) o[c] *= norm * factors[c];
        if (Tile::reports()) store_run<Tile::kRun>(args.y.at(sequence, head, column), o);
    }
}

}  // namespace cuspear::kda
