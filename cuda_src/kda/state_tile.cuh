// Some value columns of one head's state, in a warp's registers, and the delta rule's step on them.
//
// Columns never mix, so a warp that holds every key of its columns needs only shuffles. kColumnLanes
// neighbouring lanes lie across the columns, four to each, and the warp's other lanes share out the keys.
#pragma once
#include "common/group_sum.cuh"
#include "common/pack.cuh"

namespace cuspear::kda {

// Options: kKeyDim, kColumnLanes; kStatePitch, the distance between rows that are whole 16-byte runs, or 0
// for any other layout. As a constant it makes every address one register plus an immediate offset.
template <class C>
struct StateTile {
    static constexpr int kRun = 4;  // Columns of a thread, and keys that it reads from shared memory at once.
    static constexpr int kColumnLanes = C::kColumnLanes, kKeyLanes = kWarpSize / kColumnLanes;
    static constexpr int kWarpColumns = kRun * kColumnLanes;
    static constexpr int kRows = kRun * ceil_div(C::kKeyDim, kRun* kKeyLanes),
                         kPaddedKeys = kRows * kKeyLanes;

    // What a step needs of a token for each key. q and k are not yet normalised, and are 0 past kKeyDim.
    struct alignas(16) Keys {
        float q[kPaddedKeys], k[kPaddedKeys], decay[kPaddedKeys];
    };

    float values[kRows][kRun];

    // The first of this thread's columns, among those of its thread block.
    static INLINE int column() {
        return threadIdx.x / kWarpSize * kWarpColumns + threadIdx.x % kColumnLanes * kRun;
    }
    // Of the lanes that hold the same columns, and so the same outputs, whether this one reports them.
    static INLINE bool reports() { return key_lane() == 0; }

    // `state` is the address of this thread's first column at key 0; `columns` exist from there on.
    INLINE void load(const float* state, i64 key_stride, i64 column_stride, int columns) {
        for_each_access(state, key_stride, column_stride, columns,
                        [](float* held, const float* address) { load_run<kAccess>(held, address); });
    }
    INLINE void store(float* state, i64 key_stride, i64 column_stride, int columns) {
        for_each_access(state, key_stride, column_stride, columns,
                        [](float* held, float* address) { store_run<kAccess>(address, held); });
    }

    // S <- diag(decay) S;  S <- S + strength k (v - S' k)'. The norm of k is applied to the sums.
    template <class Activations>
    INLINE void write(const Keys& keys, const float* v, float strength, const Activations& activations) {
        float k[kRows], decay[kRows], recalled[kRun];
        gather(k, keys.k);
        gather(decay, keys.decay);
        UNROLLED_FOR (int row = 0; row < kRows; row++) {
            UNROLLED_FOR (int c = 0; c < kRun; c++) values[row][c] *= decay[row];
        }
        const float factor = activations.norm_factor(project(recalled, k));
        UNROLLED_FOR (int c = 0; c < kRun; c++) {
            const float update = strength * factor * fmaf(-factor, recalled[c], v[c]);
            UNROLLED_FOR (int row = 0; row < kRows; row++)
                values[row][c] = fmaf(k[row], update, values[row][c]);
        }
    }

    // o = scale S' q
    template <class Activations>
    INLINE void read(float (&o)[kRun], const Keys& keys, const Activations& activations) const {
        float q[kRows];
        gather(q, keys.q);
        const float factor = activations.scale * activations.norm_factor(project(o, q));
        UNROLLED_FOR (int c = 0; c < kRun; c++) o[c] *= factor;
    }

  private:
    static constexpr bool kDense = C::kStatePitch != 0;
    static constexpr int kAccess = kDense ? kRun : 1;

    static INLINE int key_lane() { return threadIdx.x % kWarpSize / kColumnLanes; }
    static INLINE int key_offset(int row) { return row / kRun * kKeyLanes * kRun + row % kRun; }
    static INLINE int key(int row) { return key_lane() * kRun + key_offset(row); }

    static INLINE void gather(float (&mine)[kRows], const float* by_key) {
        UNROLLED_FOR (int row = 0; row < kRows; row += kRun) load_run<kRun>(mine + row, by_key + key(row));
    }

    // sums = S' x. Returns x . x.
    INLINE float project(float (&sums)[kRun], const float (&x)[kRows]) const {
        float squares = 0.f;
        UNROLLED_FOR (int c = 0; c < kRun; c++) sums[c] = 0.f;
        UNROLLED_FOR (int row = 0; row < kRows; row++) {
            squares = fmaf(x[row], x[row], squares);
            UNROLLED_FOR (int c = 0; c < kRun; c++) sums[c] = fmaf(x[row], values[row][c], sums[c]);
        }
        UNROLLED_FOR (int c = 0; c < kRun; c++) sums[c] = lane_sum<kKeyLanes, kColumnLanes>(sums[c]);
        return lane_sum<kKeyLanes, kColumnLanes>(squares);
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
