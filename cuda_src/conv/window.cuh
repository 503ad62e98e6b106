// The causal depthwise convolution of a few channels, a token at a time, in one thread's registers.
//
// Every kernel that convolves goes through Window::advance, so they all give the same bits.
#pragma once
#include "common/pack.cuh"

namespace cuspear::conv {

// kTaps values for each of kChannels channels. Dense means that they are neighbours in memory, channel
// after channel, and start on a multiple of the largest power of two up to 16 that divides their size.
template <int kChannels, int kTaps>
struct Taps {
    float values[kChannels * kTaps > 0 ? kChannels * kTaps : 1];

    INLINE float& operator()(int channel, int tap) { return values[channel * kTaps + tap]; }
    INLINE float operator()(int channel, int tap) const { return values[channel * kTaps + tap]; }

    template <bool kDense, class T>
    INLINE void load(const T* source, i64 channel_stride, i64 tap_stride) {
        constexpr int kRun = run_length<kDense, T>();
        UNROLLED_FOR (int i = 0; i < kChannels * kTaps; i += kRun)
            load_run<kRun>(values + i, source + offset<kDense>(i, channel_stride, tap_stride));
    }

    template <bool kDense, class T>
    INLINE void store(T* target, i64 channel_stride, i64 tap_stride) const {
        constexpr int kRun = run_length<kDense, T>();
        UNROLLED_FOR (int i = 0; i < kChannels * kTaps; i += kRun)
            store_run<kRun>(target + offset<kDense>(i, channel_stride, tap_stride), values + i);
    }

  private:
    template <bool kDense, class T>
    static constexpr int run_length() {
        int length = kDense ? 16 / sizeof(T) : 1;
        while (kChannels * kTaps % length) length /= 2;
        return length;
    }

    template <bool kDense>
    static INLINE i64 offset(int i, i64 channel_stride, i64 tap_stride) {
        return kDense ? i : i / kTaps * channel_stride + i % kTaps * tap_stride;
    }
};

struct EveryTap {
    INLINE bool operator()(int) const { return true; }
};

template <int kChannels, int kWidth>
struct Window {
    Taps<kChannels, kWidth - 1> past;  // The latest inputs, oldest first.
    Taps<kChannels, kWidth> weights;

    template <class T>
    INLINE void remember(int tap, const Pack<T, kChannels>& token) {
        UNROLLED_FOR (int c = 0; c < kChannels; c++) past(c, tap) = token[c];
    }

    // Takes a channel's next input, and returns bias + weights . (past, x), summed from the oldest tap.
    // Taps for which `counts(tap)` is false are left out.
    template <class Counts = EveryTap>
    INLINE float advance(int channel, float x, float bias, Counts counts = {}) {
        float sum = bias;
        UNROLLED_FOR (int tap = 0; tap < kWidth - 1; tap++) {
            if (counts(tap)) sum = fmaf(weights(channel, tap), past(channel, tap), sum);
            past(channel, tap) = tap + 2 < kWidth ? past(channel, tap + 1) : x;
        }
        return fmaf(weights(channel, kWidth - 1), x, sum);
    }
};

}  // namespace cuspear::conv
