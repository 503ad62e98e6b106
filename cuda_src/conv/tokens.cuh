// How a thread reaches its channels of one token after another, in either layout.
#pragma once
#include "common/pack.cuh"
#include "ptx/address.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/warp.cuh"

namespace cuspear::conv {

// In global memory, where the thread's kChannels channels are neighbours.
template <class T, int kChannels>
struct DirectTokens {
    T* next;
    i64 token_stride;

    INLINE void skip() { next = ptx::advance(next, token_stride); }
    // Zeros, unless the token `exists`.
    INLINE auto read(bool exists) {
        decltype(load(next)) token = {};
        if (exists) token = load(next);
        skip();
        return token;
    }
    INLINE void write(const float (&values)[kChannels]) {
        store_run<kChannels>(next, values);
        skip();
    }

  private:
    template <class Element>
    static INLINE auto load(const Element* source) {
        return Pack<Element, kChannels>::load(source);
    }
};

// In a row of a TokenTile.
template <class T>
struct TiledTokens {
    T* next;

    INLINE Pack<T, 1> read(bool exists) {
        const T* source = next++;
        return exists ? Pack<T, 1>::load(source) : Pack<T, 1>{};
    }
    INLINE void write(const float (&values)[1]) { *next++ = convert<T>(values[0]); }
};

// A channel for each lane of a warp, from an array whose tokens are neighbours, in shared memory. The lanes
// move it along the tokens, and then each walks through its own row. The odd pitch spares bank conflicts.
//
// `mine` is the address of token 0 of the lane's channel, and `channels` exist from that one on.
template <class T>
struct TokenTile {
    static constexpr int kPerWord = 4 / sizeof(T), kRowWords = 64 / kPerWord;
    static constexpr int kTokens = 63;  // A row of 16-bit data may start in the middle of a word.

    u32 rows[kWarpSize][kRowWords + 1];

    // Starts to copy the words that hold tokens `begin` to `end`. They can be read after `wait`.
    INLINE TiledTokens<T> fetch(const T* mine, i64 channel_stride, int channels, int begin, int end) {
        // Every second row starts at the same place in a word.
        UNROLLED_FOR (int odd = 0; odd < 2; odd++) {
            const T* row = mine + (odd - ptx::lane()) * channel_stride;
            UNROLLED_FOR (int pass = 0; pass < kRowWords; pass += kWarpSize) {
                const int word = pass + ptx::lane(), token = word * kPerWord - past_word(row);
                if (token + kPerWord <= begin || token >= end) continue;
                const T* source = row + token;
                const u32 target = ptx::shared_address(rows[0] + word);
                UNROLLED_FOR (int channel = odd; channel < kWarpSize; channel += 2) {
                    if (channel < channels + ptx::lane())
                        ptx::copy_word_async(target + channel * sizeof(rows[0]), source);
                    source = ptx::advance(source, 2 * channel_stride);
                }
            }
        }
        return {my_row().next + past_word(mine)};
    }

    static INLINE void wait() {
        ptx::commit_copies();
        ptx::wait_for_copies<0>();
        __syncwarp();
    }

    // For writing, which never overtakes the lane's reads.
    INLINE TiledTokens<T> my_row() { return {reinterpret_cast<T*>(rows[ptx::lane()])}; }

    // Copies out the first `count` tokens that were written.
    INLINE void flush(T* mine, i64 channel_stride, int channels, int count) const {
        __syncwarp();
        for (int token = ptx::lane(); token < count; token += kWarpSize) {
            T* target = mine - ptx::lane() * channel_stride + token;
            UNROLLED_FOR (int channel = 0; channel < kWarpSize; channel++) {
                const T value = reinterpret_cast<const T*>(rows[channel])[token];
                if (channel < channels + ptx::lane()) *target = value;
                target = ptx::advance(target, channel_stride);
            }
        }
    }

  private:
    static INLINE int past_word(const T* at) { return reinterpret_cast<u64>(at) / sizeof(T) % kPerWord; }
};

}  // namespace cuspear::conv
