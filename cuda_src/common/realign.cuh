// Reaching elements at any alignment through aligned accesses of 16 bytes, with a shift in registers.
//
// A load may take up to 15 bytes beside the wanted elements. They lie in the same page, and are never used.
#pragma once
#include "common/types.cuh"

namespace cuspear {

template <class T, int kRuns>
struct AlignedRuns {
    static constexpr int kRunLength = 16 / sizeof(T), kWords = 4 * kRuns;
    static_assert(sizeof(T) <= 4 && kRuns * kRunLength <= 32);
    u32 words[kWords] = {};

    // The elements between the previous 16-byte boundary and `at`.
    static INLINE int past_boundary(const T* at) {
        return reinterpret_cast<u64>(at) / sizeof(T) % kRunLength;
    }

    // Loads each run that holds an element start[i] whose bit i is in `wanted`. After
    // `drop(past_boundary(start))` that is element i. The last run is only room for this shift.
    INLINE void load(const T* start, u32 wanted) {
        const uint4* runs = reinterpret_cast<const uint4*>(start - past_boundary(start));
        UNROLLED_FOR (int run = 0; run < kRuns; run++) {
            if (of_run(wanted << past_boundary(start), run)) set_run(run, runs[run]);
        }
    }

    // Writes each element i whose bit is in `wanted` to the aligned `start` + i.
    INLINE void store(T* start, u32 wanted) const {
        UNROLLED_FOR (int run = 0; run < kRuns; run++) {
            if (of_run(wanted, run) == kWholeRun) {
                reinterpret_cast<uint4*>(start)[run] = get_run(run);
            } else if (of_run(wanted, run)) {
                UNROLLED_FOR (int i = run * kRunLength; i < (run + 1) * kRunLength; i++) {
                    const int byte = i * sizeof(T);
                    if (wanted & 1u << i) reinterpret_cast<Bits*>(start)[i] = words[byte / 4] >> byte % 4 * 8;
                }
            }
        }
    }

    // Moves everything `count` < kRunLength elements towards the start. Registers have no run-time index, so
    // the whole words go in a pass for each bit of their number.
    INLINE void drop(int count) {
        const int bytes = count * sizeof(T);
        UNROLLED_FOR (int distance = 2; distance > 0; distance--) {
            UNROLLED_FOR (int i = 0; i + distance < kWords; i++)
                words[i] = bytes & 4 * distance ? words[i + distance] : words[i];
        }
        UNROLLED_FOR (int i = 0; sizeof(T) < 4 && i < kWords; i++)
            words[i] = __funnelshift_r(words[i], words[min(i + 1, kWords - 1)], 8 * bytes);
    }

    INLINE uint4 get_run(int run) const {
        return {words[4 * run], words[4 * run + 1], words[4 * run + 2], words[4 * run + 3]};
    }
    INLINE void set_run(int run, uint4 value) {
        words[4 * run] = value.x, words[4 * run + 1] = value.y;
        words[4 * run + 2] = value.z, words[4 * run + 3] = value.w;
    }

  private:
    using Bits = Either<sizeof(T) == 1, u8, Either<sizeof(T) == 2, u16, u32>>;
    static constexpr u32 kWholeRun = (1u << kRunLength) - 1;

    static INLINE u32 of_run(u32 elements, int run) { return elements >> run * kRunLength & kWholeRun; }
};

}  // namespace cuspear
