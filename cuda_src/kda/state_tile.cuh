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
#include "kda/activations.cuh"

namespace cuspear::kda {

// A state's strides as constants, which make each address an immediate offset; 0 for one that is not known.
// A stride of 1 promises whole, aligned runs of 16 bytes along its axis.
template <int kKeyStride, int kColumnStride>
struct KnownStrides {
    static constexpr int kKey = kKeyStride, kColumn = kColumnStride;
};

// Options: kKeyDim; kColumnLanes, kKeyWarps and kWarps in all.
template <class C>
struct StateTile {
    static constexpr int kRun = 4;  // Columns of a thread, and keys that it reads from shared memory at once.
    static constexpr int kColumnLanes = C::kColumnLanes, kKeyLanes = kWarpSize / kColumnLanes;
    static constexpr int kKeyThreads = kKeyLanes * C::kKeyWarps;
    static constexpr int kColumns = kRun * kColumnLanes * C::kWarps / C::kKeyWarps;
    static constexpr int kRows = kRun * ceil_div(C::kKeyDim, kRun* kKeyThreads);
    static constexpr int kHeldKeys = kRows * kKeyThreads;

    // In shared memory. q and k are not yet normalised, and are 0 past kKeyDim.
    struct alignas(16) Token {
        float q[kHeldKeys], k[kHeldKeys], decay[kHeldKeys], v[kColumns];
        float strength;
    };

    // What a step needs of the keys, with D the state as it then is.
    struct Sums {
        float recalled[kRun], seen[kRun];  // D' k, D' q
        float kq;
        float k_factor, q_factor;  // Those of the norms, and for q the scale. The sums lack them.
    };

    float values[kRows][kRun];
    int turn;  // Which of two buffers the next step's sums go through, so that it needs one barrier.

    // The first of this thread's columns, among those of its thread block.
    static INLINE int column() { return (warp() / C::kKeyWarps * kColumnLanes + column_lane()) * kRun; }
    // Of the threads that hold the same columns, and so the same outputs, whether this one reports them.
    static INLINE bool reports() { return key_thread() == 0; }

    // `state` is the address of this thread's first column at key 0; `columns` exist from there on. `stride`
    // is that of [sequence, head, key, column], and is read only where Strides does not know it.
    template <class Strides>
    INLINE void load(const float* state, const i64 (&stride)[4], int columns) {
        move<Strides>(state, stride, columns);
    }
    template <class Strides>
    INLINE void store(float* state, const i64 (&stride)[4], int columns) {
        move<Strides>(state, stride, columns);
    }

    // Takes in a token and gives its output. By the whole thread block.
    INLINE void step(float (&o)[kRun], const Token& token, const Activations<C>& activations) {
        scale_rows(token.decay);
        const Sums sums = sum_over_keys(token, activations);
        float update[kRun];  // u times the norm's factor for k.
        load_run<kRun>(update, token.v + column());
        UNROLLED_FOR (int c = 0; c < kRun; c++)
            update[c] = token.strength * sums.k_factor * fmaf(-sums.k_factor, sums.recalled[c], update[c]);
        add_outer(token.k, update);
        UNROLLED_FOR (int c = 0; c < kRun; c++) o[c] = sums.q_factor * fmaf(sums.kq, update[c], sums.seen[c]);
    }

  private:
    INLINE Sums sum_over_keys(const Token& token, const Activations<C>& activations) {
        enum { kRecalled = 0, kKK = kRun, kQQ, kKQ, kUnused, kSeen };  // Places in whole runs.
        float sums[kSeen + kRun] = {};
        UNROLLED_FOR (int first = 0; first < kRows; first += kRun) {
            float q[kRun], k[kRun];
            load_run<kRun>(q, token.q + key(first));
            load_run<kRun>(k, token.k + key(first));
            UNROLLED_FOR (int i = 0; i < kRun; i++) {
                UNROLLED_FOR (int c = 0; c < kRun; c++) {
                    sums[kRecalled + c] = fmaf(k[i], values[first + i][c], sums[kRecalled + c]);
                    sums[kSeen + c] = fmaf(q[i], values[first + i][c], sums[kSeen + c]);
                }
                sums[kKK] = fmaf(k[i], k[i], sums[kKK]);
                sums[kQQ] = fmaf(q[i], q[i], sums[kQQ]);
                sums[kKQ] = fmaf(k[i], q[i], sums[kKQ]);
            }
        }
        UNROLLED_FOR (int i = 0; i < kSeen + kRun; i++) {
            if (i != kUnused) sums[i] = lane_sum<kKeyLanes, kColumnLanes>(sums[i]);
        }
        sum_over_warps(sums);

        Sums result = {{},
                       {},
                       sums[kKQ],
                       activations.norm_factor(sums[kKK]),
                       activations.norm_factor(sums[kQQ]) * activations.scale};
        UNROLLED_FOR (int c = 0; c < kRun; c++) {
            result.recalled[c] = sums[kRecalled + c];
            result.seen[c] = sums[kSeen + c];
        }
        return result;
    }

    // These two take a staged token's k or decay.
    INLINE void add_outer(const float (&by_key)[kHeldKeys], const float (&by_column)[kRun]) {
        UNROLLED_FOR (int row = 0; row < kRows; row++) {
            UNROLLED_FOR (int c = 0; c < kRun; c++)
                values[row][c] = fmaf(by_key[key(row)], by_column[c], values[row][c]);
        }
    }
    INLINE void scale_rows(const float (&by_key)[kHeldKeys]) {
        UNROLLED_FOR (int row = 0; row < kRows; row++) {
            UNROLLED_FOR (int c = 0; c < kRun; c++) values[row][c] *= by_key[key(row)];
        }
    }

    static INLINE int warp() { return threadIdx.x / kWarpSize; }
    static INLINE int column_lane() { return threadIdx.x % kColumnLanes; }
    static INLINE int key_thread() { return threadIdx.x / kColumnLanes % kKeyThreads; }
    static INLINE int key_offset(int row) { return row / kRun * kKeyThreads * kRun + row % kRun; }
    static INLINE int key(int row) { return key_thread() * kRun + key_offset(row); }

    template <int kSums>
    INLINE void sum_over_warps(float (&sums)[kSums]) {
        __shared__ Run<float, kRun> parts[2][C::kWarps][kSums / kRun][kColumnLanes];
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

    template <class Strides, class Float>
    INLINE void move(Float* state, const i64 (&stride)[4], int columns) {
        constexpr int kDown = Strides::kKey == 1 ? kRun : 1, kAcross = Strides::kColumn == 1 ? kRun : 1;
        constexpr int kAccess = kDown * kAcross;
        const i64 key_stride = Strides::kKey ? Strides::kKey : stride[2];
        const i64 column_stride = Strides::kColumn ? Strides::kColumn : stride[3];
        state += key(0) * key_stride;
        UNROLLED_FOR (int row = 0; row < kRows; row += kDown) {
            UNROLLED_FOR (int c = 0; c < kRun; c += kAcross) {
                if (c >= columns || (kHeldKeys != C::kKeyDim && key(row) >= C::kKeyDim)) continue;
                Float* address = state + key_offset(row) * key_stride + c * column_stride;
                const auto held = [&](int i) -> float& { return values[row + i / kAcross][c + i % kAcross]; };
                float run[kAccess];
                if constexpr (kSame<Float, const float>) {
                    load_run<kAccess>(run, address);
                    UNROLLED_FOR (int i = 0; i < kAccess; i++) held(i) = run[i];
                } else {
                    UNROLLED_FOR (int i = 0; i < kAccess; i++) run[i] = held(i);
                    store_run<kAccess>(address, run);
                }
            }
        }
    }
};

}  // namespace cuspear::kda
