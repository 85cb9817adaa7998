// core/ is compiled once per target (each instruction set, and CUDA), in that target's namespace.
#pragma once

#include <cmath>

#include "core/args.h"

#ifdef __CUDACC__
#define SDDM_INLINE __device__ __forceinline__
#define SDDM_OUTLINE __device__ __noinline__ static
#define SDDM_UNROLL _Pragma("unroll")
#define SDDM_LAMBDA
#else
#define SDDM_INLINE inline __attribute__((always_inline))
#define SDDM_OUTLINE inline
#define SDDM_UNROLL _Pragma("GCC unroll 64")
#define SDDM_LAMBDA __attribute__((always_inline))
#endif

namespace sddm::SDDM_TARGET {

template <class T, int N>
struct Array {
  static constexpr int kSize = N;
  T at[N];
  SDDM_INLINE T& operator[](int i) { return at[i]; }
  SDDM_INLINE const T& operator[](int i) const { return at[i]; }
};

template <class T>
SDDM_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
SDDM_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

SDDM_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace sddm::SDDM_TARGET
