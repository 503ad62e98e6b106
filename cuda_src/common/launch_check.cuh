// Compile-time checks that the struct which Python packs is the struct which the kernel takes.
#pragma once
#include "common/types.cuh"

namespace cuspear {

template <class Args>
Args argument_of(void (*kernel)(Args));

template <class Passed, class Declared>
constexpr bool kBinds = kSame<Passed, Declared>;
template <class T, int kRank>
constexpr bool kBinds<View<T, kRank>, View<const T, kRank>> = true;

}  // namespace cuspear

// NVRTC has no offsetof; __INTADDR__ is what its front end builds that from.
#define CUSPEAR_CHECK_FIELD(Args, field, offset, ...)                                                 \
    static_assert(kBinds<__VA_ARGS__, decltype(Args{}.field)>, #field " is passed as " #__VA_ARGS__); \
    static_assert(__INTADDR__(&((Args*)0)->field) == offset, #field " is passed out of order")
