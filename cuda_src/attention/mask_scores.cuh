// A bool or an additive mask with contiguous rows, as a warp applies it (see strip_scores.cuh).
//
// A lane's scores come in pairs, and it loads their entries as aligned pairs, a tile ahead. Where a row of
// the tile starts at an odd address, a lane so has the entry before its own two, and takes its second from
// its neighbour. The entries just outside a row may be loaded, but are dropped.
#pragma once
#include "attention/strip_scores.cuh"
#include "ptx/address.cuh"

namespace cuspear::attention {

template <class T>
struct PairedMask : Masked<T> {};

template <class T>
constexpr int kKeyAlignment<PairedMask<T>> = 2;

template <class C, class T>
struct StripScores<C, PairedMask<T>> : PlainStripScores {
    static constexpr bool kIsBool = kSame<T, bool>;
    static constexpr int kPairs = C::kKeys / 8;      // Of a lane, in each row.
    using Pair = Pack<Either<kIsBool, bf16, T>, 2>;  // Two bools take the low half of its word.

    const float scale;
    const int keys;
    const T* rows[2];
    bool is_odd[2], any_is_odd;
    Pair pairs[2][kPairs + 1] = {};  // The last is for an odd row's last entry.

    INLINE StripScores(const PairedMask<T>& score, const Job& job, const Query (&queries)[2], float*)
        : scale(score.scale), keys(job.keys) {
        UNROLLED_FOR (int r = 0; r < 2; r++) {
            const T* row = score.mask.at(queries[r].batch, queries[r].head, queries[r].token, job.key_offset);
            is_odd[r] = (u64(row) / sizeof(T) + job.first_key) % 2;
            rows[r] = row + lanes_first_column() - is_odd[r];
        }
        any_is_odd = __any_sync(kWholeWarp, is_odd[0] || is_odd[1]);
    }

    // Pairs beyond the last key stay as they were, since their scores are dropped.
    INLINE void fetch(int first_key) {
        const T* entries[] = {ptx::advance(rows[0], first_key), ptx::advance(rows[1], first_key)};
        const int left = keys - first_key;
        if (left >= C::kKeys) {
            UNROLLED_FOR (int i = 0; i < 2 * kPairs; i++) load(entries, i % 2, i / 2);
            UNROLLED_FOR (int r = 0; r < 2; r++)
                if (is_odd[r] && lanes_first_column() == 0) load(entries, r, kPairs);
        } else if (left > 0) {
            UNROLLED_FOR (int i = 0; i < 2 * kPairs; i++)
                if (i / 2 * 8 < left - lanes_first_column() + is_odd[i % 2]) load(entries, i % 2, i / 2);
        }
    }

    INLINE void apply(float* s, int) {
        if (any_is_odd) realign();
        UNROLLED_FOR (int i = 0; i < C::kKeys / 2; i++) {
            const Pair& pair = pairs[i / 2 % 2][i / 4];
            if constexpr (kIsBool) {
                s[i] = pair.words[0] & 0xff << i % 2 * 8 ? s[i] * scale : -kInfinity;
            } else {
                s[i] = fmaf(s[i], scale, pair[i % 2]);
            }
        }
    }

  private:
    INLINE void load(const T* const (&entries)[2], int r, int j) {
        if constexpr (kIsBool) {
            pairs[r][j].words[0] = *reinterpret_cast<const u16*>(entries[r] + 8 * j);
        } else {
            pairs[r][j] = Pair::load(entries[r] + 8 * j);
        }
    }

    INLINE void realign() {
        UNROLLED_FOR (int i = 0; i < 2 * kPairs; i++) {
            const int r = i % 2, j = i / 2;
            auto& words = pairs[r][j].words;
            const u32 sent = lanes_first_column() == 0 ? pairs[r][j + 1].words[0] : words[0];
            const u32 next = __shfl_sync(kWholeWarp, sent, ptx::lane() + 1, 4);
            if constexpr (Pair::kWords == 2) {
                if (is_odd[r]) words[0] = words[1], words[1] = next;
            } else {
                words[0] = __byte_perm(words[0], next, !is_odd[r] ? 0x3210 : kIsBool ? 0x41 : 0x5432);
            }
        }
    }
};

}  // namespace cuspear::attention
