// A KV cache: token t of a sequence lies in slot t % capacity. Only a ring may wrap. See ops/kv_cache.py.
#pragma once
#include "common/types.cuh"

namespace cuspear::rope {

template <class T>
struct Cache {
    View<T, 4> keys, values;  // [sequence, head, slot, column]
    View<T, 5> recent;        // Optional: [keys or values, sequence, head, token in order, column]
};

struct Lengths {
    static constexpr int kMost = 0x7fffffff;

    View<int, 1> length;      // The tokens that each sequence has had.
    View<int, 1> kv_lengths;  // The keys that attention will read.
    int capacity, is_ring;

    INLINE int earlier(int sequence) const { return max(*length.at(sequence), 0); }

    // How many of the earlier tokens a new one can still see.
    INLINE int kept(int earlier) const { return is_ring ? min(earlier, capacity - 1) : earlier; }

    INLINE bool has_room(int earlier, int count) const {
        return count <= (is_ring ? kMost : capacity) - earlier;
    }

    // Call this once for each sequence, when no other thread will read its length any more.
    INLINE void advance(int sequence, int count) const {
        const int before = earlier(sequence);
        const bool fits = has_room(before, count);
        *kv_lengths.at(sequence) = fits ? kept(before) + count : kMost;
        if (fits) *length.at(sequence) = before + count;
    }
};

}  // namespace cuspear::rope
