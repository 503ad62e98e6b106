// The gradients of conv/forward.cuh. With z the state followed by x, and ds[t] = dy[t] activation'(sum[t]):
//
//     dz[i] = sum over j of weight[j] ds[i - j];    dweight[j] = sum over t of ds[t] z[t + j]
//
// The final state is the end of z, so its gradient joins dz there. A thread takes kChannels channels through
// a run of kSteps tokens and the kWidth - 1 after it, whose ds reach back into the run. Step t works the sum
// out again and completes dz[t]. A block adds up its runs' parts of dweight and dbias; sum_rows does the
// rest.
//
// Without states, runs may cross from one sequence into the next (kCrosses); see starts.cuh.
//
// Options: the types T, Weight, Bias and State; Activation; kWidth, kChannels, kSteps; kInFlight, the tokens
// loaded at a time; kHasBias, kHasState; a block is kColumns x kRows threads, with kResident on an SM;
// kCrosses; kTiledX and kTiledDy, for those that go through a TokenTile, in kSharedBytes.
#pragma once
#include "common/activation.cuh"
#include "common/shared_tile.cuh"
#include "conv/slot.cuh"
#include "conv/starts.cuh"
#include "conv/tokens.cuh"
#include "conv/window.cuh"
#include "ptx/grid.cuh"

namespace cuspear::conv {

template <class C>
struct BackwardArgs {
    View<const typename C::T, 4> x;  // [batch, token, group, channel of the group]
    View<typename C::T, 4> dx;
    View<const typename C::T, 3> dy;           // [batch, token, channel]
    View<const typename C::Weight, 2> weight;  // [channel, tap]
    View<const typename C::Bias, 1> bias;      // If kHasBias.
    View<const typename C::State, 3> state;    // If kHasState: [sequence, channel, tap], on entry.
    View<typename C::State, 3> dstate;
    View<const float, 3> dfinal;  // Optional.
    View<float, 3> weight_sums;   // [row of blocks, channel, tap]
    View<float, 2> bias_sums;
    Packing packing;
    Divisor runs, across, group_width;
    Divisor length;  // Of sequences that are not packed. With kCrosses they lie in one row.
    int channels;
};

template <class C>
struct Backward {
    using T = typename C::T;
    using Token = Pack<T, C::kChannels>;
    using Tile = TokenTile<T>;
    static constexpr int kChannels = C::kChannels, kWidth = C::kWidth, kPast = kWidth - 1;
    static constexpr int kSums = kWidth + C::kHasBias;
    // Each exit from the unrolled steps costs moves, which put the window back in its first registers.
    static constexpr int kStepsBetweenExits = 4;
    static_assert(C::kSteps >= kPast);
    static constexpr bool kByWarp = C::kColumns == kWarpSize;  // A warp's threads share their run.
    static_assert(kByWarp || !(C::kCrosses || C::kTiledX || C::kTiledDy));

    const BackwardArgs<C>& args;
    int channel;
    Taps<kChannels, kSums> sums = {};  // Of dweight, then dbias.
    Window<kChannels, kWidth> window = {};
    Taps<kChannels, kPast> pending = {};  // The next values of dz, as far as they are known.
    float bias[kChannels] = {};

    template <class Counts>
    INLINE void step(const Token& x, const Token& dy, Counts counts, bool is_own, float (&dz)[kChannels]) {
        UNROLLED_FOR (int c = 0; c < kChannels; c++) {
            float z[kWidth];
            UNROLLED_FOR (int j = 0; j < kWidth; j++) z[j] = j < kPast ? window.past(c, j) : x[c];
            const float ds = dy[c] * C::Activation::slope(window.advance(c, z[kPast], bias[c], counts));
            UNROLLED_FOR (int j = 0; j < kWidth; j++) {
                float& target = j == 0 ? dz[c] : pending(c, j - 1);
                target = j < kPast ? pending(c, j) : 0.f;
                if (counts(j)) target = fmaf(window.weights(c, j), ds, target);
                if (counts(j) && is_own) sums(c, j) = fmaf(ds, z[j], sums(c, j));
            }
            if (C::kHasBias && is_own) sums(c, kSums - 1) += ds;
        }
    }

    INLINE void run(const Slot& slot) {
        const auto [sequence, batch, first, own, left, opens] = slot;
        if (sequence == args.packing.count && !C::kCrosses) {
            auto dx = direct(args.dx, batch, first);
            for (int t = 0; t < own && channel < args.channels; t++) dx.write({});
            return;
        }
        const int reach = min(left, own + kPast);
        auto x = reader<C::kTiledX>(args.x, batch, first - kPast, opens ? kPast : 0, kPast + reach, 0);
        auto dy = reader<C::kTiledDy>(args.dy, batch, first, 0, reach, C::kTiledX);
        auto dx = direct(args.dx, batch, first - kPast);
        Either<C::kCrosses, Starts<kPast, C::kSteps + kPast>, NoStarts> starts(args.packing, args.length,
                                                                               first);
        if constexpr (C::kTiledX || C::kTiledDy) Tile::wait();
        if (channel >= args.channels) return;

        window.weights.template load<false>(args.weight.at(channel), args.weight.stride[0],
                                            args.weight.stride[1]);
        UNROLLED_FOR (int c = 0; c < kChannels && C::kHasBias; c++)
            bias[c] = convert<float>(*args.bias.at(channel + c));
        UNROLLED_FOR (int tap = 0; tap < kPast; tap++)
            window.remember(tap, x.read(!opens && (!C::kCrosses || left > 0)));
        if (C::kHasState && opens) {
            window.past.template load<false>(args.state.at(sequence, channel), args.state.stride[1],
                                             args.state.stride[2]);
        }

#pragma unroll 1
        for (int start = 0; start < own + kPast; start += C::kInFlight) {
            Token xs[C::kInFlight], dys[C::kInFlight];
            UNROLLED_FOR (int i = 0; i < C::kInFlight; i++)
                xs[i] = x.read(start + i < reach), dys[i] = dy.read(start + i < reach);
            UNROLLED_FOR (int i = 0; i < C::kInFlight; i++) {
                const int t = start + i;
                const bool is_needed = t < own + kPast;
                if (i % kStepsBetweenExits == 0 && !is_needed) break;
                float dz[kChannels];
                step(xs[i], dys[i], [&](int tap) { return starts.keeps(i, tap); }, t < own, dz);
                if (C::kHasState && is_needed)
                    exchange_with_states(sequence, opens ? t : kPast, t - left, dz);
                if (t >= kPast && is_needed) store_run<kChannels>(dx.next, dz);
                dx.skip();
            }
            starts.template skip<C::kInFlight>();
        }
    }

    template <class Element, int kRank>
    INLINE DirectTokens<Element, kChannels> direct(const View<Element, kRank>& view, int batch,
                                                   int token) const {
        if constexpr (kRank == 3) {
            return {view.at(batch, token, channel), view.stride[1]};
        } else {
            int group = channel;
            const int inner = args.group_width.split_off(group);
            return {view.at(batch, token, group, inner), view.stride[1]};
        }
    }

    // Of the tokens from `token` on, those from `begin` to `end` will be read.
    template <bool kTiled, int kRank>
    INLINE auto reader(const View<const T, kRank>& view, int batch, int token, int begin, int end,
                       int tile) const {
        if constexpr (kTiled) {
            static_assert(kChannels == 1 && C::kSteps + 2 * kPast <= Tile::kTokens);
            auto& tiles = dynamic_shared<Tile[C::kRows][C::kTiledX + C::kTiledDy], C::kSharedBytes>();
            const i64 stride = view.stride[kRank - 1];
            return tiles[threadIdx.y][tile].fetch(view.at(batch, token) + channel * stride, stride,
                                                  args.channels - channel, begin, end);
        } else {
            return direct(view, batch, token);
        }
    }

    // dz may be a tap of the final state, of the state on entry, or of both.
    INLINE void exchange_with_states(int sequence, int entry_tap, int final_tap,
                                     float (&dz)[kChannels]) const {
        UNROLLED_FOR (int c = 0; c < kChannels; c++) {
            if (args.dfinal && final_tap >= 0) dz[c] += *args.dfinal.at(sequence, channel + c, final_tap);
            if (entry_tap < kPast)
                *args.dstate.at(sequence, channel + c, entry_tap) = convert<typename C::State>(dz[c]);
        }
    }

    // The whole block must call this. `down` is its row in the grid.
    INLINE void store_sums(int down) const {
        __shared__ float parts[C::kRows][kChannels * kSums][C::kColumns];
        UNROLLED_FOR (int i = 0; i < kChannels * kSums; i++)
            parts[threadIdx.y][i][threadIdx.x] = sums.values[i];
        __syncthreads();
        if (channel >= args.channels) return;
        for (int i = threadIdx.y; i < kChannels * kSums; i += C::kRows) {
            float total = 0.f;
            UNROLLED_FOR (int row = 0; row < C::kRows; row++) total += parts[row][i][threadIdx.x];
            const int c = channel + i / kSums, tap = i % kSums;
            *(tap < kWidth ? args.weight_sums.at(down, c, tap) : args.bias_sums.at(down, c)) = total;
        }
    }
};

template <class C>
__global__ void __launch_bounds__(C::kColumns* C::kRows, C::kResident)
    backward(const __grid_constant__ BackwardArgs<C> args) {
    int down = blockIdx.x;
    Backward<C> thread = {args, int(args.across.split_off(down) * C::kColumns + threadIdx.x) * C::kChannels};
    ptx::wait_for_previous_launch();
    const Slot slot = slot_at<C::kSteps, C::kCrosses, Backward<C>::kByWarp>(down * C::kRows + threadIdx.y,
                                                                            args.packing, args.runs);
    if (slot.own >= 0) thread.run(slot);
    thread.store_sums(down);
}

}  // namespace cuspear::conv
