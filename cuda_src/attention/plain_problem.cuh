// The arguments of the naive and the tiled kernels.
#pragma once
#include "common/types.cuh"

namespace cuspear::attention {

template <class T>
struct PlainProblem {
    View<const T, 4> q, k, v;  // [batch, head, token, column]
    View<T, 4> out;
    int batch, heads, queries, dim, keys;
    int group;  // Heads of q that share a head of k and v.
    int is_causal;
    float scale;

    // A query sees the keys before this one. The last query is at the position of the last key.
    INLINE int key_end(int query) const {
        return is_causal ? clamp(query + keys - queries + 1, 0, keys) : keys;
    }
};

}  // namespace cuspear::attention
