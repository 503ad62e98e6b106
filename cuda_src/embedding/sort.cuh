// Sorting tokens by id, and by position among equal ids, so that each row's gradient has one order of
// summation.
//
// A radix sort: each pass orders the keys by one digit of the id, the lowest first, and keeps the order of
// those with equal digits. A block takes a tile of kItems keys for each thread, and has a thread for each
// digit. A pass is three launches, or only the last if the tiles are so few that each block can
// count them all:
//
//     count_digits   counts[digit, tile] = the tile's keys with that digit
//     add_up_tiles   counts[digit, tile] = those of the tiles before it, up to [digit, tiles], the total
//     place_keys     moves each key behind those with a lower digit, and the earlier ones with its own
//
// Options: kIsFirst, of the passes; Source, the type of the ids in that one and Key after it; kDigitBits;
// kItems.
#pragma once
#include "ptx/grid.cuh"
#include "ptx/warp.cuh"

namespace cuspear::embedding {

// id * 2^32 + position. An id that names no row becomes the number of rows.
using Key = u64;
INLINE Key make_key(int id, int position) { return u64(id) << 32 | position; }
INLINE int id_of(Key key) { return key >> 32; }
INLINE int position_of(Key key) { return int(key); }

template <class C>
struct Pass {
    static constexpr int kDigits = 1 << C::kDigitBits, kWarps = kDigits / kWarpSize,
                         kTile = C::kItems * kDigits;
    View<const typename C::Source, 1> source;
    View<int, 2> counts;  // Absent if the tiles are few.
    int tokens, count, shift;

    // The keys at first + i * stride. From `end` on the id has all bits set, which sorts such keys last.
    template <int N>
    INLINE void load(Key (&keys)[N], int first, int stride, int end) const {
        UNROLLED_FOR (int i = 0; i < N; i++)
            keys[i] = first + i * stride < end ? Key(*source.at(first + i * stride)) : 0;
        UNROLLED_FOR (int i = 0; i < N; i++) {
            if (C::kIsFirst) keys[i] = make_key(min(keys[i], u64(count)), first + i * stride);
            if (first + i * stride >= end) keys[i] = ~Key(0);
        }
    }

    INLINE int digit(Key key) const { return u32(id_of(key)) >> shift & kDigits - 1; }

    // Counts the digits of some tiles into shared memory, with the loads of kAtOnce tiles in flight.
    template <int kAtOnce>
    INLINE void tally(int first_tile, int end_tile, int* tallies) const {
        const int end = min(end_tile * kTile, tokens);
        for (int first = first_tile * kTile + threadIdx.x; first < end; first += kAtOnce * kTile) {
            Key keys[kAtOnce * C::kItems];
            load(keys, first, kDigits, end);
            UNROLLED_FOR (Key key : keys) {
                if (id_of(key) >= 0) atomicAdd(tallies + digit(key), 1);
            }
        }
    }
};

// The sum of `value` over this lane and those below it.
INLINE int sum_through_lane(int value) {
    UNROLLED_FOR (int distance = 1; distance < kWarpSize; distance *= 2) {
        const int below = __shfl_up_sync(kWholeWarp, value, distance);
        if (ptx::lane() >= distance) value += below;
    }
    return value;
}

// The sum of `value` over the block's threads before this one.
template <int kWarps>
INLINE int sum_before_thread(int value) {
    __shared__ int totals[kWarps];
    const int through = sum_through_lane(value), warp = threadIdx.x / kWarpSize;
    __syncthreads();  // Earlier totals may still be being read.
    if (ptx::lane() == kWarpSize - 1) totals[warp] = through;
    __syncthreads();
    return through - value + __reduce_add_sync(kWholeWarp, ptx::lane() < warp ? totals[ptx::lane()] : 0);
}

template <class C>
__global__ void __launch_bounds__(Pass<C>::kDigits) count_digits(const __grid_constant__ Pass<C> pass) {
    __shared__ int counts[Pass<C>::kDigits];
    counts[threadIdx.x] = 0;
    __syncthreads();
    ptx::wait_for_previous_launch();
    pass.template tally<1>(blockIdx.x, blockIdx.x + 1, counts);
    __syncthreads();
    *pass.counts.at(threadIdx.x, blockIdx.x) = counts[threadIdx.x];
}

struct AddUpTilesArgs {
    View<int, 2> counts;
    int tiles;
};

// A block takes one digit. Options: kThreads.
template <class C>
__global__ void __launch_bounds__(C::kThreads) add_up_tiles(const __grid_constant__ AddUpTilesArgs args) {
    int* counts = args.counts.at(blockIdx.x);
    const int share = ceil_div(args.tiles, C::kThreads);
    const int begin = threadIdx.x * share, end = min(begin + share, args.tiles);
    ptx::wait_for_previous_launch();
    int own = 0;
    for (int tile = begin; tile < end; tile++) own += counts[tile];
    int before = sum_before_thread<C::kThreads / kWarpSize>(own);
    for (int tile = begin; tile < end; tile++) {
        const int count = counts[tile];
        counts[tile] = before;
        before += count;
    }
    if (threadIdx.x == C::kThreads - 1) counts[args.tiles] = before;
}

// The lanes whose `digit` equals this one's. The match instruction would take a step for each different
// value.
template <int kBits>
INLINE u32 lanes_with(int digit) {
    u32 lanes = kWholeWarp;
    UNROLLED_FOR (int bit = 0; bit < kBits; bit++) {
        const bool is_set = digit >> bit & 1;
        lanes &= __ballot_sync(kWholeWarp, is_set) ^ (is_set ? 0 : kWholeWarp);
    }
    return lanes;
}

template <class C>
struct PlaceKeysArgs {
    Pass<C> this_pass;
    View<Key, 1> placed;
};

template <class C>
__global__ void __launch_bounds__(Pass<C>::kDigits)
    place_keys(const __grid_constant__ PlaceKeysArgs<C> args) {
    constexpr int kDigits = Pass<C>::kDigits, kWarps = Pass<C>::kWarps;
    __shared__ union {
        u16 of_warp[kWarps]
                   [kDigits];  // How many keys have each digit, and then where in the tile they start.
        Key in_order[Pass<C>::kTile];
    } tile;
    __shared__ int moves[kDigits];      // From a place in the tile to one among all keys.
    __shared__ int beside[2][kDigits];  // The keys of the earlier tiles and of the later, if they are few.
    const Pass<C>& pass = args.this_pass;
    UNROLLED_FOR (auto& counts : tile.of_warp) counts[threadIdx.x] = 0;
    UNROLLED_FOR (auto& tallies : beside) tallies[threadIdx.x] = 0;
    __syncthreads();
    ptx::wait_for_previous_launch();
    int in_earlier_tiles = pass.counts ? *pass.counts.at(threadIdx.x, blockIdx.x) : 0;
    int in_all_tiles = pass.counts ? *pass.counts.at(threadIdx.x, gridDim.x) : 0;
    if (!pass.counts) {
        pass.template tally<2>(0, blockIdx.x, beside[0]);
        pass.template tally<2>(blockIdx.x + 1, gridDim.x, beside[1]);
    }

    // A warp's items are neighbours, so the keys are in the order of (tile, warp, item, lane).
    Key keys[C::kItems];
    const int warp = blockIdx.x * kWarps + threadIdx.x / kWarpSize;
    pass.load(keys, warp * C::kItems * kWarpSize + ptx::lane(), kWarpSize, pass.tokens);
    u16* of_warp = tile.of_warp[threadIdx.x / kWarpSize];
    int places[C::kItems];
    UNROLLED_FOR (int item = 0; item < C::kItems; item++) {
        const int digit = pass.digit(keys[item]);
        const u32 lanes = lanes_with<C::kDigitBits>(digit);
        places[item] = of_warp[digit] + __popc(lanes & (1u << ptx::lane()) - 1);
        __syncwarp();
        if (lanes >> ptx::lane() == 1) of_warp[digit] = places[item] + 1;
        __syncwarp();
    }
    __syncthreads();

    int in_tile = 0;
    UNROLLED_FOR (const auto& counts : tile.of_warp) in_tile += counts[threadIdx.x];
    int start = sum_before_thread<kWarps>(in_tile);
    if (!pass.counts) {
        in_earlier_tiles = beside[0][threadIdx.x];
        in_all_tiles = in_earlier_tiles + in_tile + beside[1][threadIdx.x];
    }
    moves[threadIdx.x] = sum_before_thread<kWarps>(in_all_tiles) + in_earlier_tiles - start;
    UNROLLED_FOR (auto& counts : tile.of_warp) {
        const int count = counts[threadIdx.x];
        counts[threadIdx.x] = start;
        start += count;
    }
    __syncthreads();
    UNROLLED_FOR (int item = 0; item < C::kItems; item++) places[item] += of_warp[pass.digit(keys[item])];
    __syncthreads();

    // Sorting the tile first makes neighbouring lanes write neighbouring keys.
    UNROLLED_FOR (int item = 0; item < C::kItems; item++) tile.in_order[places[item]] = keys[item];
    __syncthreads();
    UNROLLED_FOR (int item = 0; item < C::kItems; item++) {
        const int place = item * kDigits + threadIdx.x;
        const Key key = tile.in_order[place];
        if (id_of(key) >= 0) args.placed.data[place + moves[pass.digit(key)]] = key;
    }
}

struct FindStartsArgs {
    View<int, 1> starts;  // [count + 1]: the keys of id i are starts[i] to starts[i + 1].
    View<const Key, 1> keys;
    int tokens, count;
};

// A search that is bound by the latency of its steps, so each tries kProbes places at once.
template <class C>
__global__ void find_starts(const __grid_constant__ FindStartsArgs args) {
    constexpr int kBitsInStep = 2, kProbes = (1 << kBitsInStep) - 1;
    const int id = blockIdx.x * blockDim.x + threadIdx.x;
    ptx::wait_for_previous_launch();
    if (id > args.count) return;
    u32 below = 0;
    for (u32 step = 1 << (31 - __clz(args.tokens | 1)) / kBitsInStep * kBitsInStep; step;
         step >>= kBitsInStep) {
        int ids[kProbes];
        UNROLLED_FOR (int i = 0; i < kProbes; i++) {
            const u32 index = below + (i + 1) * step - 1;
            ids[i] = index < args.tokens ? id_of(args.keys.data[index]) : id;
        }
        UNROLLED_FOR (int found : ids) below += found < id ? step : 0;
    }
    args.starts.data[id] = below;
}

}  // namespace cuspear::embedding
