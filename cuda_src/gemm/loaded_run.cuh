// 16 bytes of a row on their way to registers, from any address unless kAligned.
#pragma once
#include "common/realign.cuh"
#include "ptx/address.cuh"

namespace cuspear::gemm {

// kOnce: no other load wants these bytes, so they should take no room in L1.
template <class T, bool kAligned, bool kOnce>
class LoadedRun {
    using Window = AlignedRuns<T, kAligned ? 1 : 2>;
    Window window;

  public:
    static constexpr int kLength = Window::kRunLength;

    static INLINE int shift_of(const T* start) { return kAligned ? 0 : Window::past_boundary(start); }

    // `shift` is shift_of(start). Only the aligned runs that hold one of the first `count` elements are read.
    INLINE void load(const T* start, int shift, int count) {
        const uint4* runs = reinterpret_cast<const uint4*>(start - shift);
        window = {};  // Or the compiler would keep the last step's.
        if constexpr (kAligned && kOnce) {
            if (count > 0) ptx::load_once(window.words, runs);
        } else {
            if (count > 0) window.set_run(0, runs[0]);
        }
        if constexpr (!kAligned) {
            if (shift + min(count, kLength) > kLength) window.set_run(1, runs[1]);
        }
    }

    // What lies beyond the first `count` elements is arbitrary.
    INLINE void get(u32 (&words)[4], int shift) const {
        Window shifted = window;
        if constexpr (!kAligned) shifted.drop(shift);
        UNROLLED_FOR (int i = 0; i < 4; i++) words[i] = shifted.words[i];
    }

    // The bits of a word that belong to the first `count` elements.
    static INLINE u32 mask(int word, int count) {
        const int bits = 8 * int(sizeof(T)) * min(count, kLength) - 32 * word;
        return __funnelshift_lc(~0u, 0, max(bits, 0));
    }
};

}  // namespace cuspear::gemm
