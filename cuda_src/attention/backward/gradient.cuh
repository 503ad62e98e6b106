// Where a gradient goes: straight to its array, or first to float sums if several jobs each find a part.
#pragma once
#include "attention/backward/side.cuh"
#include "ptx/address.cuh"

namespace cuspear::attention::backward {

// The sums of a strip lie in the order of a warp's accumulators, a run from each lane at a time. Before
// sm_90 an atomic addition takes a single float.
constexpr int kSumRun = __CUDA_ARCH__ >= 900 ? 4 : 1;

// Calls visit(i, place) for each run of this lane's N accumulators.
template <int N, class Visit>
INLINE void for_each_run(Visit visit) {
    UNROLLED_FOR (int i = 0; i < N; i += kSumRun) visit(i, i * kWarpSize + ptx::lane() * kSumRun);
}

template <int N>
INLINE void add_sums(float (&strip)[N], const float* sums) {
    for_each_run<N>([&](int i, int place) {
        float run[kSumRun];
        load_run<kSumRun>(run, sums + place);
        UNROLLED_FOR (int j = 0; j < kSumRun; j++) strip[i + j] += run[j];
    });
}

template <class T>
struct Gradient {
    View<T, 4> result;    // [batch, head, token, channel]. `dim` and the rows' alignment are multiples of 4.
    View<float, 5> sums;  // Optional: [batch, head, copy, strip, 16 * channel].
    int dim;
    float factor;

    INLINE float* strip_sums(const Job& job, int head, int copy, int first_token) const {
        return sums.at(job.batch, head, copy, job.first_strip + first_token / kStripRows);
    }

    // A warp's strip of the job's own rows.
    template <int N>
    INLINE void store_rows(const Job& job, int first_row, const float (&strip)[N]) const {
        if (!sums) {
            store_result(job, job.head, first_row, job.rows, 0, strip);
        } else if (first_row < job.rows) {
            float* target = strip_sums(job, job.head, job.split, first_row);
            for_each_run<N>([&](int i, int place) { store_run<kSumRun>(target + place, strip + i); });
        }
    }

    // Scales and rounds a warp's strip. Its sequence has `tokens`.
    template <int N>
    INLINE void store_result(const Job& job, int head, int first_token, int tokens, int first_channel,
                             const float (&strip)[N]) const {
        UNROLLED_FOR (int r = 0; r < 2; r++) {
            const int token = first_token + ptx::fresh_lane() / 4 + 8 * r;
            store_row(result.at(job.batch, head, job.offset + token), token < tokens, first_channel, strip,
                      r);
        }
    }

    // The same for row r of each thread's two, by the whole warp.
    template <int N>
    INLINE void store_row(T* row, bool exists, int first_channel, const float (&strip)[N], int r) const {
        const int quarter = ptx::fresh_lane() % 4;
        const bool is_odd = quarter % 2;
        const int own =
            kIsHalf<T> ? is_odd * 8 + quarter / 2 * 4 : 2 * quarter;  // Of 16 channels, the first.
        const int channels = exists ? dim - first_channel - own : 0;
        T* target = ptx::computed_now(row + first_channel + own);
        UNROLLED_FOR (int first = 0; first < 2 * N; first += 16) {
            const float* d = strip + first / 2 + 2 * r;
            const float low[] = {d[0] * factor, d[1] * factor}, high[] = {d[4] * factor, d[5] * factor};
            if constexpr (kIsHalf<T>) {
                // Neighbouring lanes swap a pair, so that a quad writes a whole sector of 32 bytes.
                const u32 pairs[] = {ptx::pack_pair<T>(low[0], low[1]), ptx::pack_pair<T>(high[0], high[1])};
                const u32 received = __shfl_xor_sync(kWholeWarp, is_odd ? pairs[0] : pairs[1], 1);
                const Pack<T, 4> four = {{is_odd ? received : pairs[0], is_odd ? pairs[1] : received}};
                if (first < channels) four.store(target + first);
            } else {
                if (first < channels) store_run<2>(target + first, low);
                if (first + 8 < channels) store_run<2>(target + first + 8, high);
            }
        }
    }
};

}  // namespace cuspear::attention::backward
