// One row of logits, shared by kRowThreads neighbouring threads.
//
// A row may start anywhere, as with a vocabulary of 50257: its middle is read in aligned packs, and the few
// values on either side one at a time. Those would be much of a short row, so with kShort the packs are
// narrow enough to tile every row, and one batch holds them all. If rows are few, gridDim.y blocks share
// each, and take its batches in turn.
//
// Options: T; Target, an integer type; kWidth, the values in a pack; kPacks, in a thread's batch; kShort;
// kRowThreads, which are the kThreads of a block or fit in a warp.
#pragma once
#include "common/activation.cuh"
#include "common/divisor.cuh"
#include "common/pack.cuh"

namespace cuspear::loss {

template <class C>
struct Problem {
    View<const typename C::T, 3> logits;  // [outer, inner, class]
    View<const typename C::Target, 2> targets;
    Divisor inner;
    int rows, classes, ignore_index;
};

template <class C>
struct Row {
    using T = typename C::T;
    using Values = Pack<T, C::kWidth>;
    static constexpr int kStride = C::kRowThreads * C::kWidth;

    int index, outer, inner;
    bool exists;  // Past the last row, threads stay for the sums, and see an ignored row of no classes.
    const T* logits;
    int classes;
    int begin, end;  // Of the packs.
    bool is_ignored;
    int target;  // -1 if it names no class.

    static INLINE int thread() { return threadIdx.x % C::kRowThreads; }

    INLINE explicit Row(const Problem<C>& problem) {
        outer = index = blockIdx.x * (C::kThreads / C::kRowThreads) + threadIdx.x / C::kRowThreads;
        exists = index < problem.rows;
        classes = exists ? problem.classes : 0;
        inner = problem.inner.split_off(outer);
        logits = problem.logits.at(outer, inner);
        begin = C::kShort ? 0 : min(int(-(u64(logits) / sizeof(T)) % C::kWidth), classes);
        end = C::kShort ? classes : classes - (classes - begin) % C::kWidth;
        const i64 given = exists ? i64(*problem.targets.at(outer, inner)) : problem.ignore_index;
        is_ignored = given == problem.ignore_index;
        target = given >= 0 && given < classes ? int(given) : -1;
    }

    // Whether pack `i` of the batch at `column` starts before `limit`. In a short row, only the last may not.
    static INLINE bool has(int i, int column, int limit) {
        return (C::kShort && i < C::kPacks - 1) || column + i * kStride < limit;
    }

    // Calls visit(column) for each class outside the packs that falls to this thread.
    template <class Visit>
    INLINE void for_each_edge(Visit visit) const {
        if (C::kShort || blockIdx.y > 0) return;
#pragma unroll 1
        for (int i = thread(); i < begin + classes - end; i += C::kRowThreads)
            visit(i < begin ? i : end + i - begin);
    }

    // Calls visit(packs, column) for each batch of this thread's packs, which lie kStride apart from
    // `column`. Those past the end hold -inf, and so do all of a long row that is ignored, which is then not
    // read. A short row's loads do not wait for its target.
    template <class Visit>
    INLINE void for_each_batch(Visit visit) const {
        Values nothing = {};
        UNROLLED_FOR (int i = 0; i < C::kWidth; i++) nothing.set(i, __uint_as_float(0xff800000));
        const int readable = is_ignored && !C::kShort ? 0 : end;
        constexpr int kBatch = C::kPacks * kStride;
        for (u32 first = begin + blockIdx.y * kBatch + thread() * C::kWidth; first < end;
             first += gridDim.y * kBatch) {
            const int column = first;
            Values packs[C::kPacks];
            UNROLLED_FOR (int i = 0; i < C::kPacks; i++) {
                packs[i] = nothing;
                if (has(i, column, readable)) packs[i] = Values::load(logits + column + i * kStride);
            }
            visit(packs, column);
            if (C::kShort) break;
        }
    }
};

// The difference comes first: it is exact near the peak, however large the logits are.
INLINE float exp_below(float peak, float logit) { return ptx::exp2((logit - peak) * kLog2E); }

}  // namespace cuspear::loss
