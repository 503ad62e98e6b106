// Sorting tokens by id, and by position among equal ids, so that each row's gradient has one order of
// summation.
//
// A key is id * 2^32 + position. No two are equal, so a key's place is the number of keys below it: counted
// within a block at first, and then found by binary search in kWays sorted runs at a time.
#pragma once
#include "ptx/grid.cuh"

namespace cuspear::embedding {

INLINE u64 make_key(int id, int position) { return u64(id) << 32 | position; }
INLINE int id_of(u64 key) { return key >> 32; }
INLINE int position_of(u64 key) { return int(key); }

// How many of `length` sorted keys are below `key`, for kRuns runs at once so that their loads overlap. Run r
// starts at first + r * length, and all stop at `end`.
template <int kRuns>
INLINE int count_below(u64 key, const u64* keys, i64 first, int length, int end) {
    int counts[kRuns] = {}, total = 0;
    for (int step = length ? 1 << (31 - __clz(length)) : 0; step > 0; step /= 2) {
        u64 probes[kRuns];
        UNROLLED_FOR (int run = 0; run < kRuns; run++) {
            const i64 index = first + i64(run) * length + counts[run] + step - 1;
            probes[run] = step <= length - counts[run] && index < end ? keys[index] : key;
        }
        UNROLLED_FOR (int run = 0; run < kRuns; run++) counts[run] += probes[run] < key ? step : 0;
    }
    UNROLLED_FOR (int count : counts) total += count;
    return total;
}

template <class C>
struct SortRunsArgs {
    View<u64, 1> sorted;
    View<const typename C::Id, 1> ids;
    int tokens, count;
};

// Each block sorts kThreads tokens. An id that names no row becomes `count`. Options: Id, kThreads.
template <class C>
__global__ void __launch_bounds__(C::kThreads) sort_runs(const __grid_constant__ SortRunsArgs<C> args) {
    __shared__ u64 keys[C::kThreads];
    const int first = blockIdx.x * C::kThreads, token = first + threadIdx.x;
    ptx::wait_for_previous_launch();
    const i64 id = token < args.tokens ? i64(*args.ids.at(token)) : -1;
    const u64 key = keys[threadIdx.x] = make_key(id >= 0 && id < args.count ? id : args.count, token);
    __syncthreads();
    int place = first;
#pragma unroll 16
    for (u64 other : keys) place += other < key;
    if (token < args.tokens) args.sorted.data[place] = key;
}

struct MergeRunsArgs {
    View<u64, 1> merged;
    View<const u64, 1> keys;
    int tokens, run_length;
};

// Options: kWays.
template <class C>
__global__ void merge_runs(const __grid_constant__ MergeRunsArgs args) {
    const int index = blockIdx.x * blockDim.x + threadIdx.x;
    const int first = index / args.run_length / C::kWays * C::kWays * args.run_length;
    ptx::wait_for_previous_launch();
    if (index >= args.tokens) return;
    const u64 key = args.keys.data[index];
    const int place = first + count_below<C::kWays>(key, args.keys.data, first, args.run_length, args.tokens);
    args.merged.data[place] = key;
}

struct FindStartsArgs {
    View<int, 1> starts;  // [count + 1]: the keys of id i are starts[i] to starts[i + 1].
    View<const u64, 1> keys;
    int tokens, count;
};

template <class C>
__global__ void find_starts(const __grid_constant__ FindStartsArgs args) {
    const int id = blockIdx.x * blockDim.x + threadIdx.x;
    ptx::wait_for_previous_launch();
    if (id > args.count) return;
    args.starts.data[id] = count_below<1>(make_key(id, 0), args.keys.data, 0, args.tokens, args.tokens);
}

}  // namespace cuspear::embedding
