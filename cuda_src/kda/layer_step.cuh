// One token of nn.KDA or nn.GatedDeltaNet between its projections: convolution, delta rule and gated norm.
//
// A thread block takes one key head of one sequence, and in turn each of the heads that share it. So it alone
// owns its channels of the convolution's state, and has every column that a norm sums over. Its first kKeyDim
// threads take q, k and the decay, and the others v and the output gate. Values are rounded to T wherever
// separate launches would round them.
//
// Options: those of StateTile and Activations; the type T; StateStrides; kGroup; kWidth; the output gate's
// Activation; kProjectsGates, to compute the two gates here from their low-rank inputs.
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
    View<const T, 3> gate_weight;      // With kProjectsGates: [g or gate, head and channel, rank], row-major.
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

    INLINE void load(const LayerStepArgs<C>& args, int sequence, int channel, const typename C::T* input) {
        x = *input;
        window.past.template load<false>(args.conv_state.at(sequence, channel), 0, args.conv_state.stride[2]);
        window.weights.template load<false>(args.conv_weight.at(channel), 0, args.conv_weight.stride[1]);
    }

    INLINE float advance(const LayerStepArgs<C>& args, int sequence, int channel) {
        const float y = Silu::value(window.advance(0, convert<float>(x), 0.f));
        window.past.template store<false>(args.conv_state.at(sequence, channel), 0,
                                          args.conv_state.stride[2]);
        return rounded<typename C::T>(y);
    }
};

// The raw g of one channel in the block's first half, and the raw output gate in its second.
template <class C>
INLINE float raw_gate(const LayerStepArgs<C>& args, int sequence, int key_head, int member) {
    using T = typename C::T;
    constexpr int kDim = C::kKeyDim, kPack = 16 / sizeof(T), kLanes = kDim / kPack;
    const int half = threadIdx.x / kDim, channel = threadIdx.x % kDim;
    const T* input = half ? args.gate.at(sequence, key_head, member) : args.g.at(sequence, key_head, member);
    if constexpr (!C::kProjectsGates) {
        return convert<float>(input[channel * (half ? args.gate.stride[3] : args.g.stride[3])]);
    } else {
        // kLanes neighbouring lanes read the weight's rows for their channels together, one row after
        // another.
        const int lane = channel % kLanes, first_row = key_head * kDim + channel - lane;
        const auto inputs = Pack<T, kPack>::load(input + lane * kPack);
        const T* rows = args.gate_weight.at(half, first_row) + lane * kPack;
        Pack<T, kPack> weights[kLanes];
        UNROLLED_FOR (int row = 0; row < kLanes; row++)
            weights[row] = Pack<T, kPack>::load(rows + row * kDim);

        float x[kPack], mine = 0.f;
        UNROLLED_FOR (int i = 0; i < kPack; i++) x[i] = inputs[i];
        UNROLLED_FOR (int row = 0; row < kLanes; row++) {
            float sum = 0.f;
            UNROLLED_FOR (int i = 0; i < kPack; i++) sum = fmaf(weights[row][i], x[i], sum);
            sum = lane_sum<kLanes>(sum);
            if (lane == row) mine = sum;
        }
        return rounded<T>(mine);
    }
}

template <class C>
__global__ void __launch_bounds__(2 * C::kKeyDim, 1)
    layer_step(const __grid_constant__ LayerStepArgs<C> args) {
    using T = typename C::T;
    using Tile = StateTile<C>;
    constexpr int kDim = C::kKeyDim, kThreads = 2 * kDim;
    static_assert(kWarpSize * C::kWarps == kThreads && Tile::kColumns == kDim && Tile::kHeldKeys == kDim);
    __shared__ typename Tile::Token token;
    __shared__ float gains[kDim];  // The norm's weight times the output gate.

    int sequence = blockIdx.x;
    const int key_head = args.key_heads.split_off(sequence), key_channels = args.key_heads.value * kDim;
    const int channel = threadIdx.x % kDim, column = Tile::column();
    const bool takes_values = threadIdx.x >= kDim;
    ptx::wait_for_previous_launch();

    Tile tile = {};
    UNROLLED_FOR (int member = 0; member < C::kGroup; member++) {
        // Every load is issued before the first is used.
        const int head = key_head * C::kGroup + member;
        const bool takes_keys = !takes_values && member == 0;
        const int stacked = (takes_values ? 2 * key_channels + head * kDim : key_head * kDim) + channel;
        ConvolvedChannel<C> q_or_v = {}, k = {};
        if (takes_values) {
            q_or_v.load(args, sequence, stacked, args.v.at(sequence, key_head, member, channel));
        } else if (takes_keys) {
            q_or_v.load(args, sequence, stacked, args.q.at(sequence, key_head, 0, channel));
            k.load(args, sequence, key_channels + stacked, args.k.at(sequence, key_head, 0, channel));
        }
        const T beta = *args.beta.at(sequence, key_head, member), norm_weight = *args.norm_weight.at(channel);
        const float bias = args.activations.bias(head, channel);
        float* state = args.state.at(sequence, head, 0, column);
        tile.template load<typename C::StateStrides>(state, args.state.stride, Tile::kRun);
        const float raw = raw_gate(args, sequence, key_head, member);
        const auto gate = args.activations.gate(head);

        if (takes_values) {
            token.v[channel] = q_or_v.advance(args, sequence, stacked);
            gains[channel] = convert<float>(norm_weight) * C::Activation::value(raw);
        } else {
            token.decay[channel] = gate.decay(raw, bias);
        }
        if (takes_keys) {
            token.q[channel] = q_or_v.advance(args, sequence, stacked);
            token.k[channel] = k.advance(args, sequence, key_channels + stacked);
        }
        if (threadIdx.x == 0) token.strength = args.activations.strength(convert<float>(beta));
        __syncthreads();

        float o[Tile::kRun], squares = 0.f;
        tile.step(o, token, args.activations);
        tile.template store<typename C::StateStrides>(state, args.state.stride, Tile::kRun);
        UNROLLED_FOR (int c = 0; c < Tile::kRun; c++) {
            o[c] = rounded<T>(o[c]);
            squares = fmaf(o[c], o[c], squares);
            o[c] *= gains[column + c];
        }
        // Its barriers also free shared memory for the next head.
        squares = group_sum<kThreads>(Tile::reports() ? squares : 0.f);
        const float norm = ptx::reciprocal_root(squares / kDim + args.eps);
        UNROLLED_FOR (int c = 0; c < Tile::kRun; c++) o[c] *= norm;
        if (Tile::reports()) store_run<Tile::kRun>(args.y.at(sequence, head, column), o);
    }
}

}  // namespace cuspear::kda
