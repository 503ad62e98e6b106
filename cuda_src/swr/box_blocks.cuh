// The blocks that start in a box, and how threads share them. Unlike slots, they are listed: none is empty,
// and a short one takes less work.
//
// Options: T, Gate; kTimeMajor; kLanes threads of kChannels channels, which take a head or a part of one;
// kInterleaved, if a lane's channels are kLanes apart and not neighbours; kThreads; kResident on an SM.
#pragma once
#include "swr/blocks.cuh"
#include "swr/box.cuh"

namespace cuspear::swr {

struct alignas(16) ListedBlock {
    int sequence;
    int start;       // Its step 0, which lies before `begin` if the sequence resumes inside it.
    int begin, end;  // The sequence's tokens.
};

struct Listing {
    Packing packing;
    View<const int, 1> position;  // Optional: each sequence's earlier tokens, modulo 16.
    Divisor columns;              // The threads that a block needs.
    int byte, capacity;           // Of the list, in shared memory.
};

// A thread's share of a block.
template <class C>
struct Share {
    int sequence;
    int batch, token, head;  // Counted from the box's first. `token` is the block's first.
    int lane;
    int channels;       // Of the box.
    int length;         // The block's tokens; 0 for a thread with nothing to do.
    int before, after;  // Those of its neighbours in the sequence.
    bool is_tail;       // Whether it lies past the last packed sequence, so that its results are 0.

    INLINE int channel(int i) const {
        return C::kInterleaved ? lane + i * C::kLanes : lane * C::kChannels + i;
    }
    INLINE bool has_channel(int i) const { return !C::kInterleaved || channel(i) < channels; }
};

template <class C>
struct BlockList {
    using Box = swr::Box<C::kTimeMajor>;
    int count;
    Tokens tokens;  // That the blocks cover, and so that this box writes.

    // By one warp. The order of the list changes no result.
    INLINE void fill(const Listing& listing, const Box& box) {
        const Packing& packing = listing.packing;
        const int low = box.first.token, high = low + box.size.token, lane = threadIdx.x % kWarpSize;
        if (lane == 0) count = 0, tokens = {low, high};
        __syncwarp();
        int first = box.first.batch, last = first + box.size.batch - 1;
        if (packing.cu_seqlens) {
            first = packing.find_by_warp(low, [&](int n) { return packing.boundary(n); });
            last = packing.count;
        }
        for (int sequence = first + lane; sequence <= last; sequence += kWarpSize) {
            const auto [batch, begin, end] = packing.span(sequence);
            if (sequence == first && begin > low) tokens.begin = begin;  // Only if the offsets are malformed.
            if (begin >= high) break;
            if (end <= max(begin, low)) continue;
            const bool has_position = listing.position && sequence < packing.count;
            const int origin = begin - (has_position ? *listing.position.at(sequence) & (kSteps - 1) : 0);
            const auto start_from = [&](int token) {  // Of the first block that starts there or later.
                return token <= begin ? origin : token + ((origin - token) & (kSteps - 1));
            };
            const int from = start_from(low), to = start_from(min(high, end));
            if (begin < low) tokens.begin = min(from, end);
            if (end > high) tokens.end = min(to, end);
            int index = atomicAdd(&count, (to - from) / kSteps);
#pragma unroll 1
            for (int start = from; start < to && index < listing.capacity; start += kSteps, index++)
                shared_at<ListedBlock>(listing.byte)[index] = {sequence, start, begin, end};
        }
    }

    // Calls visit(share) by whole warps.
    template <class Visit>
    INLINE void for_each_share(const Listing& listing, const Box& box, Visit visit) const {
        const int listed = min(count, listing.capacity), items = listed * listing.columns.value;
#pragma unroll 1
        for (int item = threadIdx.x; item / kWarpSize * kWarpSize < items; item += C::kThreads) {
            int index = item;
            const u32 column = listing.columns.split_off(index);
            const ListedBlock block = shared_at<ListedBlock>(listing.byte)[min(index, listed - 1)];
            Share<C> share = {block.sequence,
                              listing.packing.cu_seqlens ? 0 : block.sequence - box.first.batch,
                              max(block.start, block.begin) - box.first.token,
                              int(column / C::kLanes),
                              int(column % C::kLanes),
                              box.size.channel};
            if (index < listed && share.head < box.size.head && share.channel(0) < box.size.channel) {
                share.length = min(block.start + kSteps, block.end) - max(block.start, block.begin);
                share.before = clamp(block.start - block.begin, 0, kSteps);
                share.after = clamp(block.end - block.start - kSteps, 0, kSteps);
                share.is_tail = block.sequence == listing.packing.count;
            }
            visit(share);
        }
    }
};

// A share's elements of one array, with step 0 at its block's first token.
template <class C>
struct BoxTile {
    using T = typename C::T;
    const Share<C>& share;
    T* origin;
    int step, channel_stride;

    template <class Staged>
    INLINE BoxTile(const Staged& staged, const Share<C>& share)
        : share(share),
          origin(staged.at(share.batch, share.token, share.head)),
          step(staged.token_stride()),
          channel_stride(staged.channel_stride()) {}
    INLINE float operator()(int t, int i) const { return convert<float>(channel(i)[t * step]); }
    INLINE void set(int t, int i, float value) const { channel(i)[t * step] = convert<T>(value); }

  private:
    // One that the head lacks repeats the lane's first.
    INLINE T* channel(int i) const {
        return origin + share.channel(share.has_channel(i) ? i : 0) * channel_stride;
    }
};

// The same for gates, or their gradients.
template <class T>
struct BoxGates {
    T* origin;
    int step;

    template <class Staged, class C>
    INLINE BoxGates(const Staged& staged, const Share<C>& share)
        : origin(staged.at(share.batch, share.token, share.head)), step(staged.token_stride()) {}
    INLINE float operator()(int t) const { return convert<float>(origin[t * step]); }
    INLINE void set(int t, float value) const { origin[t * step] = convert<T>(value); }
};

// Calls visit(t) for `count` steps from `first`, or with kBack from the last of them to the first.
template <bool kBack = false, class Visit>
INLINE void for_steps(int first, int count, Visit visit) {
    if (count == kSteps) {
        UNROLLED_FOR (int t = 0; t < kSteps; t++) visit(first + (kBack ? kSteps - 1 - t : t));
    } else {
#pragma unroll 1
        for (int t = 0; t < count; t++) visit(first + (kBack ? count - 1 - t : t));
    }
}

}  // namespace cuspear::swr
