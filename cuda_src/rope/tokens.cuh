// Where a token stands in its sequence, packed or not.
#pragma once
#include "common/divisor.cuh"

namespace cuspear::rope {

struct Token {
    bool exists;
    int row, column;  // In the data.
    int sequence;     // `Tokens::sequences` for a token that lies in none.
    int index;        // Among the tokens that its sequence has in this call.
};

struct Tokens {
    View<const int, 1> cu_seqlens;  // Optional.
    int sequences, batch, per_row;

    // Clamped, so that malformed offsets cannot lead out of bounds.
    INLINE int boundary(int n) const { return clamp(*cu_seqlens.at(n), 0, per_row); }
    INLINE int count(int n) const { return cu_seqlens ? max(boundary(n + 1) - boundary(n), 0) : per_row; }

    // Each row of a block's threads has one token. Whatever the offsets, index < count(sequence).
    INLINE Token of_this_thread() const {
        u64 row = u64(blockIdx.x) * blockDim.y + threadIdx.y;
        const int column = split_off(row, per_row);
        if (row >= batch) return {false, 0, 0, sequences, 0};
        if (!cu_seqlens) return {true, int(row), column, int(row), column};

        int n = 0;
        for (int last = sequences; n < last;) {
            const int middle = last - (last - n) / 2;
            if (boundary(middle) <= column) {
                n = middle;
            } else {
                last = middle - 1;
            }
        }
        const int index = column - boundary(n);
        return {true, 0, column, index < 0 ? sequences : n, index};
    }
};

}  // namespace cuspear::rope
