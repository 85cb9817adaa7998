// A few values that are computed on side by side.
#pragma once

#include "core/common.h"

namespace sddm::SDDM_TARGET {

template <class T, int N>
struct Pack {
  T at[N];
};

template <class T, int N>
SDDM_INLINE T member(const Pack<T, N>& x, int i) {
  return x.at[i];
}
SDDM_INLINE float member(float x, int) { return x; }

#define SDDM_PACK_OPERATOR(op)                                                      \
  template <class T, int N, class Other>                                            \
  SDDM_INLINE Pack<T, N> operator op(const Pack<T, N>& a, const Other& b) {         \
    Pack<T, N> result;                                                              \
    SDDM_UNROLL for (int i = 0; i < N; ++i) result.at[i] = a.at[i] op member(b, i); \
    return result;                                                                  \
  }
SDDM_PACK_OPERATOR(+)
SDDM_PACK_OPERATOR(-)
SDDM_PACK_OPERATOR(*)
SDDM_PACK_OPERATOR(/)
#undef SDDM_PACK_OPERATOR

// f(a, rest...), member by member if a is a pack.
template <class F, class... Rest>
SDDM_INLINE float mapped(F f, float a, Rest... rest) {
  return f(a, rest...);
}
template <class F, class T, int N, class... Rest>
SDDM_INLINE Pack<T, N> mapped(F f, const Pack<T, N>& a, const Rest&... rest) {
  Pack<T, N> result;
  SDDM_UNROLL for (int i = 0; i < N; ++i) result.at[i] = f(a.at[i], member(rest, i)...);
  return result;
}

}  // namespace sddm::SDDM_TARGET
