// Walks blocks with SIMD lanes; core/blocks.h describes the interface.
//
// One block is a chain of short sums, each waiting for the last. Taking G blocks side by side
// keeps the core busy, and shares the scalar work between them.
#pragma once

#include "core/blocks.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace sddm::SDDM_TARGET {

template <int G, bool kFull>
struct Span {
  int64_t at, count, apart;

  SDDM_INLINE Pack<Vec, G> load(const float* plane) const {
    Pack<Vec, G> x;
    SDDM_UNROLL for (int i = 0; i < G; ++i) {
      x.at[i] = SDDM_TARGET::load(plane + at + i * apart, kFull ? kLanes : count);
    }
    return x;
  }
  SDDM_INLINE void store(float* plane, const Pack<Vec, G>& x) const {
    SDDM_UNROLL for (int i = 0; i < G; ++i) {
      SDDM_TARGET::store(plane + at + i * apart, x.at[i], kFull ? kLanes : count);
    }
  }
};

// A vector whose first G lanes hold the totals of G vectors' lanes.
template <int G, int kLeft = G>
SDDM_INLINE Vec totals(const Vec* x, int apart = 1) {
  Vec mixed = x[0];
  if constexpr (kLeft > 1) {
    const Vec even = totals<G, kLeft / 2>(x, 2 * apart),
              odd = totals<G, kLeft / 2>(x + apart, 2 * apart);
    mixed = zip<0>(even, odd, EachLane{}) + zip<kLanes / 2>(even, odd, EachLane{});
  }
  return kLeft == G ? fold<G>(mixed) : mixed;
}

template <int G>
struct Walker {
  using Vec = Pack<SDDM_TARGET::Vec, G>;
  using Real = Pack<float, G>;
  static constexpr int64_t kChunk = 64;  // vectors summed in float before they join a double

  static SDDM_INLINE Real read(const float* p, int64_t stride) {
    Real values;
    SDDM_UNROLL for (int i = 0; i < G; ++i) values.at[i] = p[i * stride];
    return values;
  }
  static SDDM_INLINE void write(float* p, const Real& values) {
    SDDM_UNROLL for (int i = 0; i < G; ++i) p[i] = values.at[i];
  }
  static SDDM_INLINE Vec clip(const Vec& x, float low, float high) {
    return mapped([=](auto v) SDDM_LAMBDA { return Math::clip(v, low, high); }, x);
  }
  static SDDM_INLINE Vec exp(const Vec& x) {
    return mapped([](auto v) SDDM_LAMBDA { return Math::exp(v); }, x);
  }

  template <class F>
  static SDDM_INLINE void strip(const Block& b, int64_t left, int64_t top, F f) {
    const int64_t count = b.width - left, stride = b.stride, apart = b.width;
    const int64_t first = b.first() + top * stride + left;
    const int64_t end = first + smaller(kChunk, b.height - top) * stride;
    if (count >= kLanes) {
      for (int64_t at = first; at < end; at += stride) f(Span<G, true>{at, kLanes, apart});
    } else {
      for (int64_t at = first; at < end; at += stride) f(Span<G, false>{at, count, apart});
    }
  }

  template <class F>
  static SDDM_INLINE void each(const Block& b, F f) {
    for (int64_t top = 0; top < b.height; top += kChunk)
      for (int64_t left = 0; left < b.width; left += kLanes) strip(b, left, top, f);
  }

  template <int N, class F>
  static SDDM_INLINE Array<Real, N> sum(const Block& b, F f) {
    double whole[N][G] = {};
    for (int64_t top = 0; top < b.height; top += kChunk) {
      for (int64_t left = 0; left < b.width; left += kLanes) {
        Array<Vec, N> sums{};
        strip(b, left, top, [&](auto span) SDDM_LAMBDA {
          const Array<Vec, N> terms = f(span);
          SDDM_UNROLL for (int n = 0; n < N; ++n) sums[n] = sums[n] + terms[n];
        });
        const Ints inside = first_lanes(b.width - left);
        SDDM_UNROLL for (int n = 0; n < N; ++n) {
          const Vec kept = mapped([=](auto v) SDDM_LAMBDA { return keep(inside, v); }, sums[n]);
          const auto each = totals<G>(kept.at);
          SDDM_UNROLL for (int i = 0; i < G; ++i) whole[n][i] += each[i];
        }
      }
    }
    Array<Real, N> result;
    SDDM_UNROLL for (int n = 0; n < N; ++n) {
      SDDM_UNROLL for (int i = 0; i < G; ++i) result[n].at[i] = float(whole[n][i]);
    }
    return result;
  }

  // Blocks are walked downwards, which the hardware prefetcher cannot follow. They therefore fetch
  // their share of the next row of blocks, in memory order.
  static SDDM_INLINE void prefetch_next_band(const Block& b, const float* plane) {
    const auto first = reinterpret_cast<std::uintptr_t>(plane) +
                       4 * ((b.top + b.height) * b.stride + b.left * b.height);
    for (int64_t i = 0; i < smaller<int64_t>(G * b.count(), 4096); i += 64)
      SDDM_UNROLL for (int line = 0; line < 4; ++line)
          __builtin_prefetch(reinterpret_cast<const void*>(first + 4 * i + 64 * line), 0, 2);
  }
};

constexpr int kAbreast = kRegisters / 8;

// Calls body(walker, first block, its column) along a row of blocks.
template <int G = kAbreast, class Body>
SDDM_INLINE void walk_band(const Grid& g, int64_t row, Body body) {
  int64_t column = 0;
  if (G > 1 && g.width % g.columns == 0) {
    Block block = block_at(g, row, 0);
    for (; column + G <= g.columns; column += G, block.left += G * block.width)
      body(Walker<G>{}, Block(block), column);
  }
  for (; column < g.columns; ++column) body(Walker<1>{}, block_at(g, row, column), column);
}

// Calls body(walker, first block, offset of its plane, its index among all blocks).
template <class Body>
void for_each_block(const Grid& g, const Launch& launch, Body body) {
  parallel_evenly(g.images * g.channels * g.rows, launch.threads, [&](int64_t band) {
    const int64_t offset = band / g.rows * g.height * g.width;
    walk_band(g, band % g.rows, [&](auto walker, const Block block, int64_t column) {
      body(walker, block, offset, band * g.columns + column);
    });
  });
}

inline const float* floats(const void* p) { return static_cast<const float*>(p); }
inline float* floats(void* p) { return static_cast<float*>(p); }

}  // namespace sddm::SDDM_TARGET
