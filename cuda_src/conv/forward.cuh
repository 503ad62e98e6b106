// y[t] = activation(bias + sum over j of weight[j] z[t + j]), where z is the state followed by x.
//
// A thread takes kChannels channels through a run of kSteps tokens, counted from its sequence's start. It
// issues all its loads first, those of the kWidth - 1 tokens before the run too. A run is at least that long
// or the only one, so only a sequence's first thread reads the state. The same thread writes the new state,
// which therefore needs neither scratch memory nor a second launch. blockIdx.y is the plane.
//
// Options: the types T, Weight, Bias and State; Activation; kWidth, kChannels, kSteps and kPlanes;
// kHasBias; kDenseWeight and kDenseState, as in Taps; kThreads and kResident, the blocks on an SM.
#pragma once
#include "common/activation.cuh"
#include "conv/slot.cuh"
#include "conv/window.cuh"
#include "ptx/address.cuh"
#include "ptx/grid.cuh"

namespace cuspear::conv {

template <class T>
struct Plane {
    View<const T, 4> x;  // [batch, token, group, channel of the group]
    View<T, 3> y;        // [batch, token, channel]
    Divisor group_width;
    int channels;
    int first_channel;  // In the stacked weight, bias and state.
};

template <class C>
struct ForwardArgs {
    Plane<typename C::T> planes[C::kPlanes];
    View<const typename C::Weight, 2> weight;  // [channel, tap]
    View<const typename C::Bias, 1> bias;      // Optional.
    View<typename C::State, 3> state;          // Optional: [sequence, channel, tap].
    Packing packing;
    Divisor runs;    // Of a batch row, if not packed.
    Divisor across;  // Thread blocks that cover a plane's channels.
};

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kResident)
    forward(const __grid_constant__ ForwardArgs<C> args) {
    using T = typename C::T;
    using Token = Pack<T, C::kChannels>;
    constexpr int kChannels = C::kChannels, kSteps = C::kSteps, kPast = C::kWidth - 1;
    constexpr bool kOneRun = kSteps == 1;
    static_assert(kOneRun || kSteps >= kPast);

    const Plane<T>& plane = args.planes[C::kPlanes > 1 ? blockIdx.y : 0];
    int down = blockIdx.x;
    const int channel = (args.across.split_off(down) * blockDim.x + threadIdx.x) * kChannels;
    const int stacked = plane.first_channel + channel;
    int group = channel;
    const int inner = plane.group_width.split_off(group);
    ptx::wait_for_previous_launch();
    if (channel >= plane.channels) return;

    const Slot<kSteps> slot(down * blockDim.y + threadIdx.y, args.packing, args.runs);
    const bool is_sequence = slot.sequence < args.packing.count;
    const Span span = args.packing.span(slot.sequence);
    if (slot.run < 0 || slot.run >= ceil_div(span.end - span.begin, kSteps)) return;
    const int first = span.begin + slot.run * kSteps, left = span.end - first;
    const i64 x_step = plane.x.stride[1], y_step = plane.y.stride[1];
    const T* x = plane.x.at(span.batch, first, group, inner);
    T* y = plane.y.at(span.batch, first, channel);
    if (!is_sequence) {
        for (int t = 0; args.packing.cu_seqlens && t < min(left, kSteps); t++) Token{}.store(y + t * y_step);
        return;
    }

    const bool opens = kOneRun || slot.run == 0;
    Token tokens[kPast + kSteps] = {};
    const T* next = x - kPast * x_step;
    UNROLLED_FOR (int t = -kPast; t < kSteps; t++) {
        if (t < 0 ? !opens : t < left) tokens[kPast + t] = Token::load(next);
        next = ptx::advance(next, x_step);
    }

    Window<kChannels, C::kWidth> window = {};
    const auto remember = [&](int tap, const Token& token) {
        UNROLLED_FOR (int c = 0; c < kChannels; c++) window.past(c, tap) = token[c];
    };
    const bool keeps_state = opens && args.state;
    auto* state = args.state.at(slot.sequence, stacked);
    if (keeps_state)
        window.past.template load<C::kDenseState>(state, args.state.stride[1], args.state.stride[2]);
    window.weights.template load<C::kDenseWeight>(args.weight.at(stacked), args.weight.stride[0],
                                                  args.weight.stride[1]);
    float bias[kChannels] = {};
    if constexpr (C::kHasBias) {
        UNROLLED_FOR (int c = 0; c < kChannels; c++) bias[c] = convert<float>(*args.bias.at(stacked + c));
    }
    if (!opens) {
        UNROLLED_FOR (int tap = 0; tap < kPast; tap++) remember(tap, tokens[tap]);
    }

    UNROLLED_FOR (int t = 0; t < kSteps; t++) {
        if (t >= left) break;
        float results[kChannels];
        UNROLLED_FOR (int c = 0; c < kChannels; c++)
            results[c] = C::Activation::value(window.advance(c, tokens[kPast + t][c], bias[c]));
        store_run<kChannels>(y, results);
        y = ptx::advance(y, y_step);
    }

    if (!keeps_state) return;
    if (!kOneRun && left > kSteps) {
        UNROLLED_FOR (int tap = 0; tap < kPast; tap++)
            remember(tap, Token::load(x + (left - kPast + tap) * x_step));
    }
    window.past.template store<C::kDenseState>(state, args.state.stride[1], args.state.stride[2]);
}

}  // namespace cuspear::conv
