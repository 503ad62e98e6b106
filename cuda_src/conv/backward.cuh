// The gradients of conv/forward.cuh. With z the state followed by x, and ds[t] = dy[t] activation'(sum[t]):
//
//     dz[i] = sum over j of weight[j] ds[i - j];    dweight[j] = sum over t of ds[t] z[t + j]
//
// The final state is the end of z, so its gradient joins dz there. A thread takes kChannels channels through
// a run of kSteps tokens and the kWidth - 1 after it, whose ds reach back into the run. Step t works the sum
// out again and completes dz[t]. A block adds up its runs' parts of dweight and dbias; sum_rows does the
// rest.
//
// Options: the types T, Weight, Bias and State; Activation; kWidth, kChannels, kSteps; kInFlight, the tokens
// loaded at a time; kHasBias, kHasState; a block is kColumns x kRows threads, with kResident on an SM.
#pragma once
#include "common/activation.cuh"
#include "conv/slot.cuh"
#include "conv/window.cuh"
#include "ptx/address.cuh"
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
    int channels;
};

template <class C>
struct Backward {
    using T = typename C::T;
    using Token = Pack<T, C::kChannels>;
    static constexpr int kChannels = C::kChannels, kWidth = C::kWidth, kPast = kWidth - 1;
    static constexpr int kSums = kWidth + C::kHasBias;
    // Each exit from the unrolled steps costs moves, which put the window back in its first registers.
    static constexpr int kStepsBetweenExits = 4;
    static_assert(C::kSteps >= kPast && C::kColumns % kWarpSize == 0);

    const BackwardArgs<C>& args;
    int channel;
    Taps<kChannels, kSums> sums = {};  // Of dweight, then dbias.
    Window<kChannels, kWidth> window = {};
    Taps<kChannels, kPast> pending = {};  // The next values of dz, as far as they are known.
    float bias[kChannels] = {};

    INLINE void step(const Token& x, const Token& dy, bool is_own, float (&dz)[kChannels]) {
        UNROLLED_FOR (int c = 0; c < kChannels; c++) {
            float z[kWidth];
            UNROLLED_FOR (int j = 0; j < kWidth; j++) z[j] = j < kPast ? window.past(c, j) : x[c];
            const float ds = dy[c] * C::Activation::slope(window.advance(c, z[kPast], bias[c]));
            UNROLLED_FOR (int j = 0; j < kWidth; j++) {
                float& target = j == 0 ? dz[c] : pending(c, j - 1);
                target = fmaf(window.weights(c, j), ds, j < kPast ? pending(c, j) : 0.f);
                if (is_own) sums(c, j) = fmaf(ds, z[j], sums(c, j));
            }
            if (C::kHasBias && is_own) sums(c, kSums - 1) += ds;
        }
    }

    INLINE void run(const Slot<C::kSteps, true>& slot) {
        const bool is_sequence = slot.sequence < args.packing.count, opens = slot.run == 0;
        if (!is_sequence && !args.packing.cu_seqlens) return;
        const Span span = args.packing.span(slot.sequence);
        if (slot.run < 0 || slot.run >= max(ceil_div(span.end - span.begin, C::kSteps), 1)) return;
        const int first = span.begin + slot.run * C::kSteps, left = max(span.end - first, 0);
        const int own = min(left, C::kSteps);
        int group = channel;
        const int inner = args.group_width.split_off(group);
        const T *x = args.x.at(span.batch, first, group, inner), *dy = args.dy.at(span.batch, first, channel);
        T* dx = args.dx.at(span.batch, first - kPast, group, inner);
        if (!is_sequence) {
            for (int t = 0; t < own; t++) Token{}.store(dx + (kPast + t) * args.dx.stride[1]);
            return;
        }

        window.weights.template load<false>(args.weight.at(channel), args.weight.stride[0],
                                            args.weight.stride[1]);
        UNROLLED_FOR (int c = 0; c < kChannels && C::kHasBias; c++)
            bias[c] = convert<float>(*args.bias.at(channel + c));
        if (!opens) {
            UNROLLED_FOR (int tap = 0; tap < kPast; tap++) {
                const Token token = Token::load(x + (tap - kPast) * args.x.stride[1]);
                UNROLLED_FOR (int c = 0; c < kChannels; c++) window.past(c, tap) = token[c];
            }
        } else if constexpr (C::kHasState) {
            window.past.template load<false>(args.state.at(slot.sequence, channel), args.state.stride[1],
                                             args.state.stride[2]);
        }

#pragma unroll 1
        for (int start = 0; start < own + kPast; start += C::kInFlight) {
            Token xs[C::kInFlight] = {}, dys[C::kInFlight] = {};
            UNROLLED_FOR (int i = 0; i < C::kInFlight; i++) {
                if (start + i < left) xs[i] = Token::load(x), dys[i] = Token::load(dy);
                x = ptx::advance(x, args.x.stride[1]);
                dy = ptx::advance(dy, args.dy.stride[1]);
            }
            UNROLLED_FOR (int i = 0; i < C::kInFlight; i++) {
                const int t = start + i;
                const bool is_needed = t < own + kPast;
                if (i % kStepsBetweenExits == 0 && !is_needed) break;
                float dz[kChannels];
                step(xs[i], dys[i], t < own, dz);
                if (C::kHasState && is_needed)
                    exchange_with_states(slot.sequence, opens ? t : kPast, t - left, dz);
                if (t >= kPast && is_needed) store_run<kChannels>(dx, dz);
                dx = ptx::advance(dx, args.dx.stride[1]);
            }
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
    const Slot<C::kSteps, true> slot(down * C::kRows + threadIdx.y, args.packing, args.runs);
    if (thread.channel < args.channels) thread.run(slot);
    thread.store_sums(down);
}

}  // namespace cuspear::conv
