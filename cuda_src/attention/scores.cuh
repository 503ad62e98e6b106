// Scores: what a dot product q . k becomes before the softmax.
//
// A score is a struct of launch arguments with `row(query)`, which returns a thread's view of one query:
//
//     void start_tile(int first_key);
//         Optional work for a tile of keys, done while q . k is pending.
//
//     float operator()(float dot, Key key) const;
//
//     float shift() const;
//         A term for the whole tile, which costs nothing for each score.
//
// `plain_row` makes such a view from the middle function alone.
#pragma once
#include "common/pack.cuh"
#include "ptx/warp.cuh"

namespace cuspear::attention {

constexpr float kInfinity = __builtin_bit_cast(float, 0x7f800000);

// Always inside the arrays: rows and keys beyond an edge repeat the last one, and their scores are dropped.
struct Query {
    int batch, head, token;  // In q.
    int position;            // Among its sequence's keys.
    int key_offset;          // The token in k of its sequence's key 0.
};
struct Key {
    int index;   // In the sequence.
    int column;  // In the tile, less this lane's 2 (lane % 4): a compile-time constant.
};

// How far one tile of kKeys is from the next. A score that wants less must hide the rest of each tile.
template <class Score, int kKeys>
constexpr int kKeysPerStep = kKeys;

// A job's first key is rounded down to a multiple of this.
template <class Score>
constexpr int kKeyAlignment = 1;

template <class Function>
struct PlainRow : Function {
    INLINE void start_tile(int) {}
    INLINE float shift() const { return -0.f; }  // Adding this zero, unlike +0, compiles to nothing.
};
template <class Function>
INLINE PlainRow<Function> plain_row(Function function) {
    return {function};
}

struct Scaled {
    float scale;

    INLINE auto row(const Query&) const {
        return plain_row([this](float dot, Key) { return dot * scale; });
    }
};

// The same for scale > 0. That keeps the order of the scores, so the softmax folds it into its exponent.
struct PositivelyScaled : Scaled {};

// A bool or an additive mask, [batch, head, token of q, token of k].
template <class T>
struct Masked {
    View<const T, 4> mask;
    float scale;

    INLINE auto row(const Query& query) const {
        const T* entries = mask.at(query.batch, query.head, query.token, query.key_offset);
        return plain_row([this, entries](float dot, Key key) {
            const T entry = entries[key.index * mask.stride[3]];
            if constexpr (kSame<T, bool>) {
                return entry ? dot * scale : -kInfinity;
            } else {
                return fmaf(dot, scale, convert<float>(entry));
            }
        });
    }
};

// A bias by how far the key's place lies beyond the query's. Distances past `reach` share the table's ends.
template <class T>
struct RelativelyBiased {
    View<const T, 2> table;     // [reach + distance, head]
    View<const int, 1> places;  // By token, of q and k alike.
    int reach;
    float scale;

    INLINE auto row(const Query& query) const {
        const T* at_zero = table.at(reach, query.head);
        const int own = *places.at(query.token), key_offset = query.key_offset;
        return plain_row([this, at_zero, own, key_offset](float dot, Key key) {
            const int distance = clamp(*places.at(key_offset + key.index) - own, -reach, reach);
            return fmaf(dot, scale, convert<float>(at_zero[distance * table.stride[0]]));
        });
    }
};

}  // namespace cuspear::attention
