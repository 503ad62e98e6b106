// Some value columns of one head's state, in a thread block's registers, and the delta rule's step on them.
//
// kColumnLanes neighbouring lanes lie across the columns, four to each; eight make each access to the state a
// whole cache line. The warp's other lanes, in kKeyWarps neighbouring warps, share out those columns' keys.
//
// With D the decayed state, a step needs one round of sums over the keys, since the output follows from them:
//
//     u = strength (v - D' k);    S = D + k u';    S' q = D' q + (k . q) u
#pragma once
#include "common/group_sum.cuh"
#include "common/pack.cuh"

namespace cuspear::kda {

// Options: kKeyDim; kColumnLanes, kKeyWarps and kWarps in all; kStatePitch, the distance between rows that
// are whole 16-byte runs, or 0 for any other layout. As a constant it makes each address an immediate offset.
template <class C>
struct StateTile {
    static constexpr int kRun = 4;  // Columns of a thread, and keys that it reads from shared memory at once.
    static constexpr int kColumnLanes = C::kColumnLanes, kKeyLanes = kWarpSize / kColumnLanes;
    static constexpr int kKeyThreads = kKeyLanes * C::kKeyWarps;
    static constexpr int kColumns = kRun * kColumnLanes * C::kWarps / C::kKeyWarps;
    static constexpr int kRows = kRun * ceil_div(C::kKeyDim, kRun* kKeyThreads);
    static constexpr int kPaddedKeys = kRows * kKeyThreads;

    // In shared memory. q and k are not yet normalised, and are 0 past kKeyDim.
    struct alignas(16) Token {
        float q[kPaddedKeys], k[kPaddedKeys], decay[kPaddedKeys], v[kColumns];
        float strength;
    };

    float values[kRows][kRun];
    int turn;  // Which of two buffers the next step's sums go through, so that it needs one barrier.

    // The first of this thread's columns, among those of its thread block.
    static INLINE int column() { return (warp() / C::kKeyWarps * kColumnLanes + column_lane()) * kRun; }
    // Of the threads that hold the same columns, and so the same outputs, whether this one reports them.
    static INLINE bool reports() { return key_thread() == 0; }

    // `state` is the address of this thread's first column at key 0; `columns` exist from there on.
    INLINE void load(const float* state, i64 key_stride, i64 column_stride, int columns) {
        for_each_access(state, key_stride, column_stride, columns,
                        [](float* held, const float* address) { load_run<kAccess>(held, address); });
    }
    INLINE void store(float* state, i64 key_stride, i64 column_stride, int columns) {
        for_each_access(state, key_stride, column_stride, columns,
                        [](float* held, float* address) { store_run<kAccess>(address, held); });
    }

    // By the whole thread block. The norms of q and k are applied to the sums.
    template <class Activations>
    INLINE void step(float (&o)[kRun], const Token& token, const Activations& activations) {
        float sums[kSums] = {};
        UNROLLED_FOR (int first = 0; first < kRows; first += kRun) {
            float q[kRun], k[kRun], decay[kRun];
            load_run<kRun>(q, token.q + key(first));
            load_run<kRun>(k, token.k + key(first));
            load_run<kRun>(decay, token.decay + key(first));
            UNROLLED_FOR (int i = 0; i < kRun; i++) {
                UNROLLED_FOR (int c = 0; c < kRun; c++) {
                    const float decayed = values[first + i][c] *= decay[i];
                    sums[kRecalled + c] = fmaf(k[i], decayed, sums[kRecalled + c]);
                    sums[kSeen + c] = fmaf(q[i], decayed, sums[kSeen + c]);
                }
                sums[kKK] = fmaf(k[i], k[i], sums[kKK]);
                sums[kQQ] = fmaf(q[i], q[i], sums[kQQ]);
                sums[kKQ] = fmaf(k[i], q[i], sums[kKQ]);
            }
        }
        sum_over_keys(sums);

        const float k_factor = activations.norm_factor(sums[kKK]);
        const float q_factor = activations.norm_factor(sums[kQQ]) * activations.scale;
        float update[kRun];
        load_run<kRun>(update, token.v + column());
        UNROLLED_FOR (int c = 0; c < kRun; c++) {
            update[c] = token.strength * k_factor * fmaf(-k_factor, sums[kRecalled + c], update[c]);
            o[c] = q_factor * fmaf(sums[kKQ], update[c], sums[kSeen + c]);
        }
        UNROLLED_FOR (int row = 0; row < kRows; row++) {
            const float k = token.k[key(row)];
            UNROLLED_FOR (int c = 0; c < kRun; c++) values[row][c] = fmaf(k, update[c], values[row][c]);
        }
    }

  private:
    static constexpr bool kDense = C::kStatePitch != 0;
    static constexpr int kAccess = kDense ? kRun : 1;
    // The places of D' k, D' q and the products of q and k among a step's sums, which fill whole runs.
    enum { kRecalled = 0, kSeen = kRun, kKK = 2 * kRun, kQQ, kKQ, kSums = 3 * kRun };

    static INLINE int warp() { return threadIdx.x / kWarpSize; }
    static INLINE int column_lane() { return threadIdx.x % kColumnLanes; }
    static INLINE int key_thread() { return threadIdx.x / kColumnLanes % kKeyThreads; }
    static INLINE int key_offset(int row) { return row / kRun * kKeyThreads * kRun + row % kRun; }
    static INLINE int key(int row) { return key_thread() * kRun + key_offset(row); }

    INLINE void sum_over_keys(float (&sums)[kSums]) {
        __shared__ Run<float, kRun> parts[2][C::kWarps][kSums / kRun][kColumnLanes];
        UNROLLED_FOR (int i = 0; i <= kKQ; i++) sums[i] = lane_sum<kKeyLanes, kColumnLanes>(sums[i]);
        if (threadIdx.x % kWarpSize < kColumnLanes) {
            UNROLLED_FOR (int i = 0; i < kSums; i += kRun)
                store_run<kRun>(parts[turn][warp()][i / kRun][column_lane()].values, sums + i);
        }
        __syncthreads();
        const int first_warp = warp() / C::kKeyWarps * C::kKeyWarps;
        UNROLLED_FOR (int w = 0; w < C::kKeyWarps; w++) {
            UNROLLED_FOR (int i = 0; i < kSums; i += kRun) {
                const auto part = parts[turn][first_warp + w][i / kRun][column_lane()];
                UNROLLED_FOR (int c = 0; c < kRun; c++)
                    sums[i + c] = w ? sums[i + c] + part.values[c] : part.values[c];
            }
        }
        turn ^= 1;
    }

    template <class Float, class Access>
    INLINE void for_each_access(Float* state, i64 key_stride, i64 column_stride, int columns, Access access) {
        if constexpr (kDense) key_stride = C::kStatePitch;
        state += key(0) * key_stride;
        UNROLLED_FOR (int row = 0; row < kRows; row++) {
            UNROLLED_FOR (int c = 0; c < kRun; c += kAccess) {
                if (c < columns && (kPaddedKeys == C::kKeyDim || key(row) < C::kKeyDim))
                    access(values[row] + c, state + key_offset(row) * key_stride + c * column_stride);
            }
        }
    }
};

}  // namespace cuspear::kda
