// A thread block's box of [batch, token, head, channel], and moving it between global and shared memory.
//
// Global memory is accessed in aligned chunks of 16 bytes along its contiguous runs, wherever blocks and
// heads begin. In shared memory each element keeps its place within its chunk; kernels/scan_box.py lays that
// out. Finding the runs costs as much as moving them, so each array is left to a warp or two.
#pragma once
#include "common/divisor.cuh"
#include "common/pack.cuh"
#include "ptx/address.cuh"
#include "ptx/async_copy.cuh"

namespace cuspear::swr {

constexpr int kChunkBytes = 16;

struct Index {
    int batch, token, head, channel;
};

// Tokens [begin, end) of a row of the batch.
struct Tokens {
    int begin, end;
};

struct Boxes {
    Index whole, size;                         // The extents of the arrays, and of a box.
    Divisor of_tokens, of_heads, of_channels;  // The numbers of boxes along those axes.
    int overhang;                              // How far past a box its last block may end.
};

template <bool kTimeMajor>
struct Box {
    Index first, size;
    int part;  // Of the head, if that is wider than a box.

    // Consecutive thread blocks are neighbours in memory.
    INLINE explicit Box(const Boxes& boxes) {
        int rest = blockIdx.x;
        if (kTimeMajor) first.token = boxes.of_tokens.split_off(rest) * boxes.size.token;
        part = boxes.of_channels.split_off(rest);
        first.channel = part * boxes.size.channel;
        first.head = boxes.of_heads.split_off(rest) * boxes.size.head;
        if (!kTimeMajor) first.token = boxes.of_tokens.split_off(rest) * boxes.size.token;
        first.batch = rest * boxes.size.batch;
        size = {min(boxes.size.batch, boxes.whole.batch - first.batch),
                min(boxes.size.token, boxes.whole.token - first.token),
                min(boxes.size.head, boxes.whole.head - first.head),
                min(boxes.size.channel, boxes.whole.channel - first.channel)};
    }

    // The same box of an array with one value for each part of a head.
    INLINE Box of_gates() const {
        Box gates = *this;
        gates.first.channel = part, gates.size.channel = 1;
        return gates;
    }

    // The tokens of the blocks that start in it and some around them, as far as the row has any.
    INLINE Tokens tokens(const Boxes& boxes, int before, int after) const {
        return {max(first.token - before, 0),
                min(first.token + size.token + boxes.overhang + after, boxes.whole.token)};
    }
};

template <class T>
INLINE T* shared_at(int byte) {
    extern __shared__ __align__(kChunkBytes) u8 box_bytes[];
    return reinterpret_cast<T*>(box_bytes + byte);
}

// An array, and how its box lies in shared memory.
template <class Element>
struct Staging {
    View<Element, 4> array;
    Index stride;  // Each equals the array's, modulo a chunk.
    int byte;      // Of the chunk that holds the box's first element.
    // In memory order, the first `run_axes` axes are one contiguous run, and the others up to `row_axes` are
    // one axis of rows. Its stride is that of `row_axis` in the array, and `row_stride` here.
    int run_axes, row_axes, row_axis, row_stride;
    Divisor chunks;  // That a run may touch.
};

template <bool kTimeMajor, class T, class Element>
struct Staged {
    static constexpr int kChunk = kChunkBytes / sizeof(T);
    const Staging<Element>& staging;
    Box<kTimeMajor> box;
    T* shared;  // The box's first element.

    INLINE Staged(const Staging<Element>& staging, const Box<kTimeMajor>& box) : staging(staging), box(box) {
        const auto& stride = staging.array.stride;  // Only the low bits matter here.
        const u32 offset = box.first.batch * u32(stride[0]) + box.first.token * u32(stride[1]) +
                           box.first.head * u32(stride[2]) + box.first.channel * u32(stride[3]);
        shared = shared_at<T>(staging.byte) + (past_boundary(staging.array.data) + offset) % kChunk;
    }

    // Indices count from the box's first.
    INLINE T* at(int batch, int token, int head) const {
        return shared + (batch * staging.stride.batch + token * token_stride() + head * staging.stride.head);
    }
    INLINE int token_stride() const { return kTimeMajor ? 1 : staging.stride.token; }
    INLINE int channel_stride() const { return kTimeMajor ? staging.stride.channel : 1; }

    // By the kWarps warps from `first_warp`. It takes whole chunks, which cannot leave a run's pages.
    template <int kWarps>
    INLINE void load(Tokens tokens, int first_warp) const {
        for_each_chunk<kWarps>(tokens, first_warp, [](const T* from, T* to, int, int) {
            ptx::copy_async(ptx::shared_address(to), from);
        });
        ptx::commit_copies();
        ptx::wait_for_copies<0>();
    }

    template <int kWarps>
    INLINE void store(Tokens tokens, int first_warp) const {
        for_each_chunk<kWarps>(tokens, first_warp, [](T* to, const T* from, int begin, int end) {
            const auto chunk = Pack<T, kChunk>::load(from);
            if (begin <= 0 && end >= kChunk) return chunk.store(to);
            const u32 inside = ((1u << min(end, kChunk)) - 1) & ~0u << max(begin, 0);
            UNROLLED_FOR (int i = 0; i < kChunk; i++) {
                if (inside & 1u << i) to[i] = chunk.raw(i);
            }
        });
    }

  private:
    static INLINE u32 past_boundary(const T* at) {
        return u32(reinterpret_cast<u64>(at)) / sizeof(T) % kChunk;
    }

    // Calls visit(in global memory, in shared memory, begin, end). Elements [begin, end) lie in the run.
    template <int kWarps, class Visit>
    INLINE void for_each_chunk(Tokens tokens, int first_warp, Visit visit) const {
        const int length = tokens.end - tokens.begin, skipped = tokens.begin - box.first.token;
        const int size0 = kTimeMajor ? length : box.size.channel,
                  size1 = kTimeMajor ? box.size.channel : box.size.head,
                  size2 = kTimeMajor ? box.size.head : length, size3 = box.size.batch;
        const auto count = [&](int from, int to) {  // The elements of those axes, after the first.
            const auto size = [&](int axis, int extent) { return from <= axis && axis < to ? extent : 1; };
            return size(1, size1) * size(2, size2) * size(3, size3);
        };
        const int run = size0 * count(1, staging.run_axes), rows = count(staging.run_axes, staging.row_axes);
        const int inner_sheets = count(staging.row_axes, 3),
                  sheets = length > 0 ? count(staging.row_axes, 4) : 0;
        const i64 row_stride = staging.array.stride[staging.row_axis];

#pragma unroll 1
        for (int sheet = 0, batch = 0, inner = 0; sheet < sheets; sheet++) {
            const int token = skipped + (kTimeMajor ? 0 : inner), head = kTimeMajor ? inner : 0;
            Element* const in_global = ptx::computed_now(staging.array.at(
                box.first.batch + batch, box.first.token + token, box.first.head + head, box.first.channel));
            T* const in_shared = at(batch, token, head);
#pragma unroll 2
            for (int index = threadIdx.x - first_warp * kWarpSize; index < rows * staging.chunks.value;
                 index += kWarps * kWarpSize) {
                int row = index;
                const int column = staging.chunks.split_off(row);
                Element* const row_start = in_global + u64(u32(row)) * row_stride;
                const int start = column * kChunk - past_boundary(row_start);
                if (start < run)
                    visit(row_start + start, in_shared + (row * staging.row_stride + start), -start,
                          run - start);
            }
            if (++inner == inner_sheets) inner = 0, batch++;
        }
    }
};

template <class T, bool kTimeMajor>
Staged(Staging<const T>, Box<kTimeMajor>) -> Staged<kTimeMajor, T, const T>;
template <class T, bool kTimeMajor>
Staged(Staging<T>, Box<kTimeMajor>) -> Staged<kTimeMajor, T, T>;

}  // namespace cuspear::swr
