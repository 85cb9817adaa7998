// Walks a block with SIMD lanes; core/blocks.h describes the interface.
#pragma once

#include "core/blocks.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace sddm::SDDM_TARGET {

template <bool kFull>
struct Span {
  int64_t at, count;
  SDDM_INLINE Vec load(const float* plane) const {
    return SDDM_TARGET::load(plane + at, kFull ? kLanes : count);
  }
  SDDM_INLINE void store(float* plane, Vec x) const {
    SDDM_TARGET::store(plane + at, x, kFull ? kLanes : count);
  }
  SDDM_INLINE Vec mask(Vec x) const { return kFull ? x : keep(first_lanes(count), x); }
};

struct Walker : Math {
  using Vec = SDDM_TARGET::Vec;
  static constexpr int64_t kChunk = 64;  // vectors summed in float before they join a double

  template <class F>
  static SDDM_INLINE void strip(const Block& b, int64_t left, int64_t top, int64_t rows, F f) {
    const int64_t count = b.width - left, first = b.first() + top * b.stride + left;
    if (count >= kLanes) {
      for (int64_t y = 0; y < rows; ++y) f(Span<true>{first + y * b.stride, kLanes});
    } else {
      for (int64_t y = 0; y < rows; ++y) f(Span<false>{first + y * b.stride, count});
    }
  }

  template <class F>
  static SDDM_INLINE void each(const Block& b, F f) {
    for (int64_t top = 0; top < b.height; top += kChunk)
      for (int64_t left = 0; left < b.width; left += kLanes)
        strip(b, left, top, smaller(kChunk, b.height - top), f);
  }

  template <int N, class F>
  static SDDM_INLINE Array<float, N> sum(const Block& b, F f) {
    Array<double, N> totals{};
    for (int64_t top = 0; top < b.height; top += kChunk) {
      for (int64_t left = 0; left < b.width; left += kLanes) {
        Array<Vec, N> sums{};
        strip(b, left, top, smaller(kChunk, b.height - top), [&](auto span) SDDM_LAMBDA {
          const Array<Vec, N> terms = f(span);
          SDDM_UNROLL for (int i = 0; i < N; ++i) sums[i] += span.mask(terms[i]);
        });
        SDDM_UNROLL for (int i = 0; i < N; ++i) totals[i] += total(sums[i]);
      }
    }
    Array<float, N> result;
    SDDM_UNROLL for (int i = 0; i < N; ++i) result[i] = float(totals[i]);
    return result;
  }
};

// Blocks are walked downwards, which the hardware prefetcher cannot follow. Each block therefore
// fetches its share of the next row of blocks, in memory order.
SDDM_INLINE void prefetch_next_band(const Block& b, const float* plane) {
  const auto first = reinterpret_cast<std::uintptr_t>(plane) +
                     4 * ((b.top + b.height) * b.stride + b.left * b.height);
  for (int64_t i = 0; i < smaller<int64_t>(b.count(), 4096); i += 16)
    __builtin_prefetch(reinterpret_cast<const void*>(first + 4 * i), 0, 2);
}

// Calls body(block, offset of its plane, its index among all blocks).
template <class Body>
void for_each_block(const Grid& g, const Launch& launch, Body body) {
  parallel_for(g.images * g.channels * g.rows, launch.threads, [&](int64_t band, int64_t) {
    const int64_t offset = band / g.rows * g.height * g.width;
    for (int64_t column = 0; column < g.columns; ++column)
      body(block_at(g, band % g.rows, column), offset, band * g.columns + column);
  });
}

inline const float* floats(const void* p) { return static_cast<const float*>(p); }
inline float* floats(void* p) { return static_cast<float*>(p); }

}  // namespace sddm::SDDM_TARGET
