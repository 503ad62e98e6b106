// Slots for short sequences. A bundle is as many consecutive blocks as fit into 16 steps, and the scan starts
// afresh wherever a sequence does. A block that its sequence goes on from fills a bundle, so neighbours pass
// the same sums as in blocks.cuh. A launch of its own lists the bundles, which also spares each patch a
// search.
//
// The tokens are cut into stretches, and each has kStretchSlots slots for the blocks that begin in it: first
// the block before them, then their bundles, then the next one, and then empty slots. The two outer ones are
// only read.
#pragma once
#include "ptx/grid.cuh"
#include "swr/blocks.cuh"

namespace cuspear::swr {

// A thread for each token of a stretch, of the block before it and of the two after it.
constexpr int kBundleThreads = 1024, kStretchTokens = kBundleThreads - 3 * kSteps;
// A bundle and the next have more than 16 tokens together.
constexpr int kStretchSlots = 2 * ((kStretchTokens + kSteps - 1) / (kSteps + 1)) + 3;

struct alignas(16) Bundle {
    int token;
    Steps read, written;
    Steps starts;  // Where sequences do, from step 0 to step 16.
};

// It stands in for Sequences.
struct Bundles {
    View<const int, 2> table;  // [slot], then a Bundle.
    int count;

    INLINE Block block_at(int slot) const {
        if (slot < 0 || slot >= count) return {};
        const Bundle bundle = *reinterpret_cast<const Bundle*>(table.at(slot));
        Block block = {};
        block.token = bundle.token;
        block.read = bundle.read, block.written = bundle.written, block.starts = bundle.starts;
        block.opens = bundle.starts.contains(0);
        block.closes = !bundle.read.whole() || bundle.starts.contains(kSteps);
        return block;
    }
};

// A bit for each thread's token, in shared memory.
struct TokenBits {
    u32 words[kBundleThreads / kWarpSize + 1];

    INLINE void set(bool mine) {
        const u32 word = __ballot_sync(kWholeWarp, mine);
        if (threadIdx.x % kWarpSize == 0) words[threadIdx.x / kWarpSize] = word;
        if (threadIdx.x == 0) words[kBundleThreads / kWarpSize] = 0;
    }
    // Those of thread `first` and the 31 after it.
    INLINE u32 from(int first) const {
        return __funnelshift_r(words[first / 32], words[first / 32 + 1], first);
    }
};

// By a whole warp, for consecutive tokens. They span over 32 sequences only if some are empty.
INLINE int sequence_of(const Packing& packing, int token) {
    const auto boundary = [&](int n) { return packing.boundary(n); };
    const auto has_begun = [&](int n) { return n <= packing.count && boundary(n) <= token; };
    int sequence = packing.find_by_warp(__shfl_sync(kWholeWarp, token, 0), boundary);
    UNROLLED_FOR (int step = kWarpSize / 2; step > 0; step /= 2)
        sequence += has_begun(sequence + step) ? step : 0;
    return has_begun(sequence + 1) ? packing.find(token, boundary) : sequence;
}

struct BundleArgs {
    View<int, 2> table;
    Packing packing;
    int tokens;  // Of all rows of the batch, which must follow each other in memory.
};

template <class>
__global__ void __launch_bounds__(kBundleThreads) list_bundles(const __grid_constant__ BundleArgs args) {
    __shared__ TokenBits sequence_starts, block_starts, in_sequences;
    __shared__ int bundle_ends[kBundleThreads];  // Of one that would start at each thread's token.
    __shared__ int edges[kStretchSlots + 1];     // Slot i has the threads' tokens from edge i to edge i + 1.
    __shared__ int filled;                       // Slots.
    const Packing& packing = args.packing;
    const int origin = blockIdx.x * kStretchTokens - kSteps, token = origin + threadIdx.x;
    ptx::wait_for_previous_launch();

    // Each token outside the data counts as a sequence, and so does the unused tail.
    const bool exists = token >= 0 && token < args.tokens;
    bool is_real = exists;
    int position;
    if (packing.cu_seqlens) {
        const int sequence = sequence_of(packing, clamp(token, 0, args.tokens - 1));
        position = token - packing.boundary(sequence), is_real &= sequence < packing.count;
    } else {
        position = token % packing.tokens;
    }
    if (!exists) position = 0;
    sequence_starts.set(position == 0), block_starts.set(position % kSteps == 0), in_sequences.set(is_real);
    __syncthreads();

    // Only malformed offsets can leave 16 tokens in which no block starts.
    const u32 ends = block_starts.from(threadIdx.x) >> 1 & ((1u << kSteps) - 1);
    bundle_ends[threadIdx.x] = threadIdx.x + (ends ? 32 - __clz(ends) : kSteps);
    __syncthreads();

    if (threadIdx.x == 0) {
        const auto block_from = [&](int i) {
            return i + __ffs(block_starts.from(i) | 1u << (kSteps - 1)) - 1;
        };
        const int last = args.tokens - origin, end = min(block_from(kSteps + kStretchTokens), last);
        int edge = block_from(kSteps), slot = 0;
        edges[slot++] = max(edge - kSteps, -origin);
        for (; edge < end; edge = bundle_ends[edge]) edges[slot++] = edge;
        edges[slot++] = end;
        edges[slot] = min(bundle_ends[end], last);
        filled = slot;
    }
    __syncthreads();

    const int slot = threadIdx.x;
    if (slot >= kStretchSlots) return;
    Bundle bundle = {};
    if (slot < filled) {
        const int first = edges[slot];
        const Steps steps = Steps::between(0, edges[slot + 1] - first);
        bundle = {origin + first,
                  {steps.mask & in_sequences.from(first)},
                  steps.only_if(slot > 0 && slot < filled - 1),
                  {sequence_starts.from(first)}};
    }
    *reinterpret_cast<Bundle*>(args.table.at(blockIdx.x * kStretchSlots + slot)) = bundle;
}

}  // namespace cuspear::swr
