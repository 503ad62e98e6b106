// The sliding window recurrence over one block, in registers, forward and backward.
//
//     w_t = a_t w_{t-1} + u_t,   from 0 at the block's start
//     y_t = a_t y_{t-1} + u_t,   from the previous block's last w (from 0 if there is one pass)
//
// A block needs only its neighbours' local sums, so no block waits on a chain. Every path does these same
// multiply-adds in this order, so the bits do not depend on layout, batch or chunking.
#pragma once
#include "swr/blocks.cuh"

namespace cuspear::swr {

// Steps that hold no token have a = 1 and u = 0, which leaves the sums as they are.
struct Gates {
    float a[kSteps];
    Steps starts;  // Of the sequences in a bundle.

    template <class Gate>
    INLINE Gates(Steps steps, Gate gate, Steps starts = {}) : starts(starts) {
        UNROLLED_FOR (int t = 0; t < kSteps; t++) a[t] = steps.contains(t) ? gate(t) : 1.f;
    }

    // What passes between steps t - 1 and t. A sum is dropped, and not multiplied by 0, so no NaN crosses.
    INLINE bool parts(int t) const { return t > 0 && t < kSteps && starts.contains(t); }
    INLINE float passed(int t, float sum) const { return parts(t) ? 0.f : sum; }
    INLINE float step(int t, float sum, float u) const { return fmaf(a[t], passed(t, sum), u); }
};

// The streaming state, [sequence, y or w, head, channel]. Other thread blocks may still be reading the old
// one, so the new one goes to scratch, and commit.cuh moves it into place.
struct State {
    View<const float, 4> before;  // Optional.
    View<float, 4> after;
};

template <int kChannels>
struct ForwardScan {
    float y[kChannels] = {}, w[kChannels] = {};

    INLINE void resume(const State& state, const Block& block, int head, int channel, int passes) {
        if (!state.before || !block.opens || block.read.empty()) [[likely]]
            return;
        UNROLLED_FOR (int c = 0; c < kChannels; c++) {
            const float old_y = *state.before.at(block.sequence, 0, head, channel + c);
            const float old_w = *state.before.at(block.sequence, 1, head, channel + c);
            const bool inside_block = !block.read.contains(0);
            y[c] = inside_block ? old_y : passes == 2 ? old_w : 0.f;
            w[c] = inside_block ? old_w : 0.f;
        }
    }

    // Leaves in w what the next block starts from. A block that has a next one is alone in its bundle.
    template <class Input>
    INLINE void first_pass(const Gates& gates, Input u) {
        UNROLLED_FOR (int t = 0; t < kSteps; t++) {
            UNROLLED_FOR (int c = 0; c < kChannels; c++) w[c] = fmaf(gates.a[t], w[c], u(t, c));
        }
    }

    // `carry(c)` is the previous block's w. Calls emit(t, c, y).
    template <class Carry, class Input, class Emit>
    INLINE void second_pass(const Block& block, int passes, Carry carry, const Gates& gates, Input u,
                            Emit emit) {
        if (passes == 2 && !block.opens && !block.read.empty()) {
            UNROLLED_FOR (int c = 0; c < kChannels; c++) y[c] = carry(c);
        }
        UNROLLED_FOR (int t = 0; t < kSteps; t++) {
            UNROLLED_FOR (int c = 0; c < kChannels; c++) {
                y[c] = gates.step(t, y[c], u(t, c));
                emit(t, c, y[c]);
            }
        }
    }

    INLINE void suspend(const State& state, const Block& block, int head, int channel) const {
        if (!state.before || !block.closes || block.read.empty()) [[likely]]
            return;
        UNROLLED_FOR (int c = 0; c < kChannels; c++) {
            *state.after.at(block.sequence, 0, head, channel + c) = y[c];
            *state.after.at(block.sequence, 1, head, channel + c) = w[c];
        }
    }
};

// From the last step to the first, with p the gradient of this block's y and q that of its w:
//
//     p += dy_t;   du_t = p + q;   da_t = sum over channels of (p y_{t-1} + q w_{t-1})
//     p *= a_t;    q *= a_t
//
// p starts at 0, and q at the next block's final p. Nothing is divided by a gate, so gates may be 0.
template <int kChannels>
struct BackwardScan {
    float w[kChannels] = {}, p[kChannels] = {};  // For the next block; for the previous one.
    float da[kSteps] = {};

    // The two halves of the first pass, which leave w and p.
    template <class Input>
    INLINE void sum_inputs(const Gates& gates, Input u) {
        UNROLLED_FOR (int t = 0; t < kSteps; t++) {
            UNROLLED_FOR (int c = 0; c < kChannels; c++) w[c] = fmaf(gates.a[t], w[c], u(t, c));
        }
    }
    template <class Gradient>
    INLINE void sum_gradients(const Gates& gates, Gradient dy) {
        UNROLLED_FOR (int t = kSteps - 1; t >= 0; t--) {
            UNROLLED_FOR (int c = 0; c < kChannels; c++) p[c] = step_back(p[c], gates, t, dy(t, c));
        }
        UNROLLED_FOR (int c = 0; c < kChannels; c++) p[c] = __fmul_rn(p[c], gates.a[0]);
    }

    // `previous_w(c)` and `next_p(c)` come from the neighbours. Calls emit(t, c, y, du).
    template <class Previous, class Next, class Input, class Gradient, class Emit>
    INLINE void second_pass(const Block& block, int passes, Previous previous_w, Next next_p,
                            const Gates& gates, Input u, Gradient dy, Emit emit) {
        const bool linked = passes == 2 && !block.read.empty();
        float q[kChannels];
        UNROLLED_FOR (int c = 0; c < kChannels; c++) q[c] = linked && !block.closes ? next_p(c) : 0.f;
        UNROLLED_FOR (int c = 0; c < kChannels; c++) start_da(c, q[c], gates, u);
        weigh_da(gates);
        UNROLLED_FOR (int c = 0; c < kChannels; c++)
            walk_back(c, linked && !block.opens ? previous_w(c) : 0.f, q[c], gates, u, dy, emit);
    }

    // The three stages of the second pass. The first two give the term q w_{t-1}. At step t, q is its start
    // times the later gates, and those are the same for every channel: so the sum over channels can be taken
    // on the way forward, with no w kept.
    template <class Input>
    INLINE void start_da(int c, float q, const Gates& gates, Input u) {
        float sum = 0.f;
        UNROLLED_FOR (int t = 1; t < kSteps; t++) {
            sum = gates.passed(t, fmaf(gates.a[t - 1], sum, u(t - 1, c)));
            da[t] = fmaf(q, sum, da[t]);
        }
    }
    INLINE void weigh_da(const Gates& gates) {
        float later_gates = 1.f;
        UNROLLED_FOR (int t = kSteps - 1; t >= 0; t--) {
            da[t] *= later_gates;
            later_gates = gates.parts(t) ? 1.f : later_gates * gates.a[t];
        }
    }
    template <class Input, class Gradient, class Emit>
    INLINE void walk_back(int c, float previous_w, float q, const Gates& gates, Input u, Gradient dy,
                          Emit emit) {
        float y[kSteps + 1] = {previous_w};  // Entry t + 1 is after step t.
        UNROLLED_FOR (int t = 0; t < kSteps; t++) y[t + 1] = gates.step(t, y[t], u(t, c));
        float own_p = 0.f;
        UNROLLED_FOR (int t = kSteps - 1; t >= 0; t--) {
            own_p = step_back(own_p, gates, t, dy(t, c));
            da[t] = fmaf(own_p, gates.passed(t, y[t]), da[t]);
            emit(t, c, y[t + 1], __fadd_rn(own_p, q));
            q = gates.passed(t, q * gates.a[t]);
        }
    }

    // Adds da over each kLanes neighbouring lanes, which hold channels of one head.
    template <int kLanes, int kLength = kSteps>
    INLINE void sum_da() {
        UNROLLED_FOR (int distance = 1; distance < kLanes; distance *= 2) {
            UNROLLED_FOR (int t = 0; t < kLength; t++) da[t] += __shfl_xor_sync(kWholeWarp, da[t], distance);
        }
    }

  private:
    // p at step t. Left to itself, the compiler would fuse differently in each kernel.
    static INLINE float step_back(float p, const Gates& gates, int t, float dy) {
        return t == kSteps - 1 || gates.parts(t + 1) ? __fadd_rn(dy, 0.f) : fmaf(gates.a[t + 1], p, dy);
    }
};

}  // namespace cuspear::swr
