// y[t] = activation(bias + sum over j of weight[j] z[t + j]), where z is the state followed by x.
//
// A thread takes kChannels channels through a run of kSteps tokens, counted from its sequence's start. It
// issues all its loads first, those of the kWidth - 1 tokens before the run too. A run is at least that long
// or the only one, so only a sequence's first thread reads the state. The same thread writes the new state,
// which therefore needs neither scratch memory nor a second launch. blockIdx.y is the plane.
//
// Without a state, runs may instead cross from one packed sequence into the next (kCrosses); see starts.cuh.
//
// Options: the types T, Weight, Bias and State; Activation; kWidth, kChannels, kSteps and kPlanes;
// kHasBias; kDenseWeight and kDenseState, as in Taps; kThreads and kResident, the blocks on an SM. With
// kTiledX, x is read through a TokenTile, and with kTiledY y is written so too. For those and for kCrosses, a
// warp's threads must share their run.
#pragma once
#include "common/activation.cuh"
#include "conv/slot.cuh"
#include "conv/starts.cuh"
#include "conv/tokens.cuh"
#include "conv/window.cuh"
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
struct Forward {
    using T = typename C::T;
    static constexpr int kChannels = C::kChannels, kSteps = C::kSteps, kPast = C::kWidth - 1;
    using Token = Pack<T, kChannels>;
    using Tile = TokenTile<T>;
    static_assert(kSteps == 1 || kSteps >= kPast);

    const ForwardArgs<C>& args;
    const Plane<T>& plane;
    int channel, sequence;
    bool opens;  // The run is its sequence's first.
    int own;     // Its tokens.
    int left;    // From its first token to where the inputs end. Later ones give 0.
    const T* x;  // At the first of the kPast tokens before the run.
    T* y;
    Either<C::kCrosses, Starts<kPast, kSteps>, NoStarts> starts;

    INLINE void run() const {
        const DirectTokens<T, kChannels> direct_y = {y, plane.y.stride[1]};
        if constexpr (!C::kTiledX) {
            if (channel < plane.channels)
                convolve(DirectTokens<const T, kChannels>{x, plane.x.stride[1]}, direct_y);
        } else {
            static_assert(kChannels == 1 && kPast + kSteps <= Tile::kTokens);
            __shared__ Tile tiles[C::kThreads / kWarpSize];
            Tile& tile = tiles[threadIdx.y];
            const int channels = plane.channels - channel;
            const auto tiled_x = tile.fetch(x, plane.x.stride[3], channels, opens ? kPast : 0, kPast + own);
            tile.wait();
            if constexpr (C::kTiledY) {
                if (channels > 0) convolve(tiled_x, tile.my_row());
                tile.flush(y, plane.y.stride[2], channels, own);
            } else {
                if (channels > 0) convolve(tiled_x, direct_y);
            }
        }
    }

    template <class Reader, class Writer>
    INLINE void convolve(Reader reader, Writer writer) const {
        if (left > 0) convolve_inputs(reader, writer);
#pragma unroll 1
        for (int t = max(left, 0); t < own; t++) writer.write({});
    }

    template <class Reader, class Writer>
    INLINE void convolve_inputs(Reader& reader, Writer& writer) const {
        Token tokens[kPast + kSteps];
        UNROLLED_FOR (int t = -kPast; t < (C::kTiledX ? 0 : kSteps); t++)
            tokens[kPast + t] = reader.read(t < 0 ? !opens : t < left);

        Window<kChannels, C::kWidth> window = {};
        const int stacked = plane.first_channel + channel;
        const bool keeps_state = !C::kCrosses && opens && args.state;
        auto* state = args.state.at(sequence, stacked);
        if (keeps_state)
            window.past.template load<C::kDenseState>(state, args.state.stride[1], args.state.stride[2]);
        window.weights.template load<C::kDenseWeight>(args.weight.at(stacked), args.weight.stride[0],
                                                      args.weight.stride[1]);
        float bias[kChannels] = {};
        if constexpr (C::kHasBias) {
            // Adding 0 turns -0 into 0. That alone would tell a tap that is skipped from one that meets a 0.
            UNROLLED_FOR (int c = 0; c < kChannels; c++)
                bias[c] = convert<float>(*args.bias.at(stacked + c)) + 0.f;
        }
        if (!opens) {
            UNROLLED_FOR (int tap = 0; tap < kPast; tap++) window.remember(tap, tokens[tap]);
        }

        UNROLLED_FOR (int t = 0; t < kSteps; t++) {
            if (t >= left) break;
            const Token token = C::kTiledX ? reader.read(true) : tokens[kPast + t];
            float results[kChannels];
            UNROLLED_FOR (int c = 0; c < kChannels; c++)
                results[c] = C::Activation::value(
                    window.advance(c, token[c], bias[c], [&](int tap) { return starts.keeps(t, tap); }));
            writer.write(results);
        }

        if (!keeps_state) return;
        if (kSteps > 1 && left > kSteps) {
            UNROLLED_FOR (int tap = 0; tap < kPast; tap++)
                window.remember(tap, Token::load(x + (left + tap) * plane.x.stride[1]));
        }
        window.past.template store<C::kDenseState>(state, args.state.stride[1], args.state.stride[2]);
    }
};

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kResident)
    forward(const __grid_constant__ ForwardArgs<C> args) {
    constexpr int kSteps = C::kSteps;
    const auto& plane = args.planes[C::kPlanes > 1 ? blockIdx.y : 0];
    int down = blockIdx.x;
    const int channel = (args.across.split_off(down) * blockDim.x + threadIdx.x) * C::kChannels;
    int group = C::kTiledX ? 0 : channel;
    const int inner = C::kTiledX ? channel : plane.group_width.split_off(group);
    ptx::wait_for_previous_launch();
    if (!C::kTiledX && !C::kCrosses && channel >= plane.channels) return;

    const Packing& packing = args.packing;
    const auto run =
        slot_at<kSteps, C::kCrosses, C::kTiledX>(down * blockDim.y + threadIdx.y, packing, args.runs);
    if (run.own <= 0) return;
    const auto* x = plane.x.at(run.batch, run.first - Forward<C>::kPast, group, inner);
    Forward<C>{args,
               plane,
               channel,
               run.sequence,
               kSteps == 1 || run.opens,
               run.own,
               run.left,
               x,
               plane.y.at(run.batch, run.first, channel),
               {packing, {}, run.first}}
        .run();
}

}  // namespace cuspear::conv
