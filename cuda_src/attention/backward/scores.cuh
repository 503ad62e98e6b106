// Turning a strip's dot products into the scores of attention/scores.cuh, on either side.
#pragma once
#include "attention/backward/side.cuh"
#include "ptx/address.cuh"

namespace cuspear::attention::backward {

// The exponent takes a positive scale along.
template <bool kIsKeySide, int N>
INLINE void make_scores(float (&)[N], const PositivelyScaled&, const Job&, int, Step) {}

template <bool kIsKeySide, int N>
INLINE void make_scores(float (&s)[N], const Scaled& score, const Job&, int, Step) {
    UNROLLED_FOR (int i = 0; i < N; i++) s[i] *= score.scale;
}

// Beyond the sequence's rows and columns the scores mean nothing.
template <bool kIsKeySide, int N, class T>
INLINE void make_scores(float (&s)[N], const Masked<T>& score, const Job& job, int first_row, Step step) {
    const auto apply = [&](float& dot, T entry) {
        if constexpr (kSame<T, bool>) {
            dot = entry ? dot * score.scale : -kInfinity;
        } else {
            dot = fmaf(dot, score.scale, convert<float>(entry));
        }
    };
    const int column = step.first_column + ptx::lane() % 4 * 2;
    const i64 across = score.mask.stride[kIsKeySide ? 2 : 3];
    const T* entries[2];
    UNROLLED_FOR (int r = 0; r < 2; r++) {
        const int row = min(first_row + ptx::lane() / 4 + 8 * r, job.rows - 1);
        entries[r] = score.mask.at(job.batch, step.head, job.offset + (kIsKeySide ? column : row),
                                   job.offset + (kIsKeySide ? row : column));
    }
    if (kIsKeySide && across == 0) {  // A mask of padded keys.
        const T own[] = {*entries[0], *entries[1]};
        UNROLLED_FOR (int i = 0; i < N; i++) apply(s[i], own[i / 2 % 2]);
        return;
    }
    const int columns_left = job.columns - column;
    UNROLLED_FOR (int i = 0; i < N; i++) {
        const T*& entry = entries[i / 2 % 2];
        apply(s[i], Side::column_of(i) < columns_left ? *entry : T{});
        entry = ptx::advance(entry, i % 2 ? 7 * across : across);
    }
}

}  // namespace cuspear::attention::backward
