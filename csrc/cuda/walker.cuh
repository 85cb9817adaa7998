// Walks a block with a warp, 16 bytes a lane; core/blocks.h describes the interface.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "core/blocks.h"

namespace sddm::SDDM_TARGET {

constexpr int kWarp = 32;

template <class T>
struct Span {
  static constexpr int N = 16 / sizeof(T);
  int at, count;  // a plane has at most 2^30 pixels

  SDDM_INLINE bool is_wide(const T* p) const {
    return count == N && reinterpret_cast<std::uintptr_t>(p) % 16 == 0;
  }
  SDDM_INLINE Pack<float, N> load(const T* plane) const {
    const T* p = plane + at;
    Pack<float, N> x;
    if (is_wide(p)) {
      const uint4 bits = *reinterpret_cast<const uint4*>(p);
      T values[N];
      memcpy(values, &bits, 16);
      SDDM_UNROLL for (int i = 0; i < N; ++i) x.at[i] = float(values[i]);
    } else {
      SDDM_UNROLL for (int i = 0; i < N; ++i) x.at[i] = i < count ? float(p[i]) : 0.0f;
    }
    return x;
  }
  SDDM_INLINE void store(T* plane, const Pack<float, N>& x) const {
    T *p = plane + at, values[N];
    SDDM_UNROLL for (int i = 0; i < N; ++i) values[i] = T(x.at[i]);
    if (is_wide(p)) {
      uint4 bits;
      memcpy(&bits, values, 16);
      *reinterpret_cast<uint4*>(p) = bits;
    } else {
      SDDM_UNROLL for (int i = 0; i < N; ++i) if (i < count) p[i] = values[i];
    }
  }
};

template <class T>
struct Walker {
  static constexpr int N = Span<T>::N;
  using Vec = Pack<float, N>;
  using Real = float;

  template <class U>
  static SDDM_INLINE float read(const U* p, int64_t) {
    return float(*p);
  }

  // A lane always gets the same pixels of a block, so it may read back what it stored.
  template <class F>
  static SDDM_INLINE void each(const Block& b, F f) {
    const int width = int(b.width), across = (width + N - 1) / N, spans = int(b.height) * across;
    const int first = int(b.first()), stride = int(b.stride);
    for (int i = threadIdx.x % kWarp; i < spans; i += kWarp) {
      const int y = i / across, x = (i - y * across) * N;
      f(Span<T>{first + y * stride + x, smaller(int(N), width - x)});
    }
  }

  // Every lane gets the same totals, bit for bit.
  template <int M, class F>
  static SDDM_INLINE Array<float, M> sum(const Block& b, F f) {
    Array<float, M> sums{};
    each(b, [&](const Span<T> span) {
      const Array<Vec, M> terms = f(span);
      SDDM_UNROLL for (int m = 0; m < M; ++m) {
        float own = 0;
        SDDM_UNROLL for (int i = 0; i < N; ++i) own += i < span.count ? terms[m].at[i] : 0.0f;
        sums[m] += own;
      }
    });
    SDDM_UNROLL for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      SDDM_UNROLL for (int m = 0; m < M; ++m) sums[m] += __shfl_xor_sync(~0u, sums[m], distance);
    }
    return sums;
  }

  static SDDM_INLINE Vec clip(Vec x, float low, float high) {
    SDDM_UNROLL for (int i = 0; i < N; ++i) {
      x.at[i] = x.at[i] < low ? low : x.at[i] > high ? high : x.at[i];
    }
    return x;
  }
  static SDDM_INLINE Vec exp(Vec x) {
    SDDM_UNROLL for (int i = 0; i < N; ++i) x.at[i] = expf(x.at[i]);
    return x;
  }
};

// Calls body(block, offset of its plane, its index among all blocks), a warp per block.
template <class Body>
SDDM_INLINE void for_each_block(const Grid& g, Body body) {
  const int64_t per_plane = g.rows * g.columns, warps = blockDim.x / kWarp;
  for (int64_t i = blockIdx.x * warps + threadIdx.x / kWarp; i < g.images * g.channels * per_plane;
       i += gridDim.x * warps) {
    const int64_t inside = i % per_plane;
    body(block_at(g, inside / g.columns, inside % g.columns), i / per_plane * g.height * g.width,
         i);
  }
}

}  // namespace sddm::SDDM_TARGET
