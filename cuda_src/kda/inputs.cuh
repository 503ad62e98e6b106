// What every kernel of the delta rule reads, but the values. See kernels/kda/inputs.py.
//
// Options: the types T, Gate and Beta; kChannelGates; for load_channels, kPaddedKeys; and those of
// activations.cuh.
#pragma once
#include "common/divisor.cuh"
#include "kda/activations.cuh"

namespace cuspear::kda {

template <class C>
struct Inputs {
    View<const typename C::T, 4> q, k;  // [batch, token, key head, channel]
    View<const typename C::Gate, 4> g;  // With a channel stride of 0, unless kChannelGates.
    View<const typename C::Beta, 3> beta;
    Activations<C> activations;
    Divisor group;  // Heads that share their q and k.

    INLINE int key_head(int head) const { return group.quotient(head); }
};

// N channels of q, k or g from `first` on, or zeros for those that do not exist. Rows must be aligned to the
// largest power of two, up to N or 16 bytes, that divides kKeyDim, and at least to a word.
template <int N, class C, class T>
INLINE Pack<T, N> load_channels(const T* source, int first, bool exists) {
    constexpr bool kEndsInWord = kIsHalf<T> && C::kKeyDim % 2;
    constexpr int kRun = kEndsInWord ? 2 : C::kKeyDim % N ? C::kKeyDim & -C::kKeyDim : N;
    using Piece = Pack<T, kRun>;
    Pack<T, N> pack;
    UNROLLED_FOR (int i = 0; i < N; i += kRun) {
        const bool is_there = exists && (C::kKeyDim == C::kPaddedKeys || first + i < C::kKeyDim);
        Piece piece = is_there ? Piece::load(source + i) : Piece{};
        if (kEndsInWord && first + i + 1 == C::kKeyDim) piece.words[0] &= 0xffff;
        UNROLLED_FOR (int w = 0; w < Piece::kWords; w++)
            pack.words[i / kRun * Piece::kWords + w] = piece.words[w];
    }
    return pack;
}

}  // namespace cuspear::kda
