// Converting elements, and moving several at once between memory and registers.
#pragma once
#include "ptx/convert.cuh"

namespace cuspear {

template <class To, class From>
INLINE To convert(From value) {
    if constexpr (kSame<To, From>) {
        return value;
    } else if constexpr (kIsHalf<From>) {
        return convert<To>(ptx::unpack_half<From>(value.bits, 0));
    } else if constexpr (kIsHalf<To>) {
        return To{u16(ptx::pack_pair<To>(float(value), 0.f))};
    } else {
        return To(value);
    }
}

template <class T, int N>
struct alignas(N * sizeof(T)) Run {
    T values[N];
};

// Converts N neighbours on their way from or to an address that is aligned to their size.
template <int N, class To, class From>
INLINE void load_run(To* values, const From* source) {
    const auto run = *reinterpret_cast<const Run<From, N>*>(source);
    UNROLLED_FOR (int i = 0; i < N; i++) values[i] = convert<To>(run.values[i]);
}
template <int N, class To, class From>
INLINE void store_run(To* target, const From* values) {
    if constexpr (kIsHalf<To> && kSame<From, float> && N > 1) {
        Run<u32, N / 2> run;
        UNROLLED_FOR (int i = 0; i < N; i += 2)
            run.values[i / 2] = ptx::pack_pair<To>(values[i], values[i + 1]);
        *reinterpret_cast<Run<u32, N / 2>*>(target) = run;
    } else {
        Run<To, N> run;
        UNROLLED_FOR (int i = 0; i < N; i++) run.values[i] = convert<To>(values[i]);
        *reinterpret_cast<Run<To, N>*>(target) = run;
    }
}

// N neighbours of a 16-bit type or of float, as they lie in memory and seen as floats. Their address must
// be aligned to their size, or to 16 bytes. Indices must be compile-time constants once loops are unrolled.
template <class T, int N>
struct Pack {
    static constexpr int kBytes = N * sizeof(T), kWords = ceil_div(kBytes, 4);
    static_assert((kIsHalf<T> || kSame<T, float>) && (N & (N - 1)) == 0);
    u32 words[kWords];

    static INLINE Pack load(const T* source) {
        Pack pack;
        if constexpr (kBytes == 2) {
            pack.words[0] = source->bits;
        } else {
            UNROLLED_FOR (int i = 0; i < kAccesses; i++) {
                const Access access = reinterpret_cast<const Access*>(source)[i];
                UNROLLED_FOR (int j = 0; j < kAccessWords; j++)
                    pack.words[i * kAccessWords + j] = access.words[j];
            }
        }
        return pack;
    }

    INLINE void store(T* target) const {
        if constexpr (kBytes == 2) {
            target->bits = u16(words[0]);
        } else {
            UNROLLED_FOR (int i = 0; i < kAccesses; i++) {
                Access access;
                UNROLLED_FOR (int j = 0; j < kAccessWords; j++) access.words[j] = words[i * kAccessWords + j];
                reinterpret_cast<Access*>(target)[i] = access;
            }
        }
    }

    INLINE float operator[](int i) const {
        if constexpr (kIsHalf<T>) {
            return ptx::unpack_half<T>(words[i / 2], i % 2);
        } else {
            return __uint_as_float(words[i]);
        }
    }

    INLINE T raw(int i) const {
        if constexpr (kIsHalf<T>) {
            return T{u16(words[i / 2] >> (i % 2 * 16))};
        } else {
            return __uint_as_float(words[i]);
        }
    }

    INLINE void set_raw(int i, T value) {
        if constexpr (kIsHalf<T>) {
            words[i / 2] = __byte_perm(words[i / 2], value.bits, i % 2 ? 0x5410 : 0x3254);
        } else {
            words[i] = __float_as_uint(value);
        }
    }

    INLINE void set(int i, float value) { set_raw(i, convert<T>(value)); }

  private:
    static constexpr int kAccessWords = kWords < 4 ? kWords : 4, kAccesses = kWords / kAccessWords;
    struct alignas(4 * kAccessWords) Access {
        u32 words[kAccessWords];
    };
};

}  // namespace cuspear
