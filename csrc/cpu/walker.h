// Walks blocks with SIMD lanes; core/blocks.h describes the interface.
//
// One block is a chain of short sums, each waiting for the last. Taking G blocks side by side
// keeps the core busy, and shares the scalar work between them.
#pragma once

#include "core/blocks.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace sddm::SDDM_TARGET {

// Keeps what a block's first sweep computed, in the order of the walk. A block's rows lie so far
// apart in a plane that they push one another out of the first-level cache.
//
// Sweeps over a stash leave memory idle, and the hardware's prefetcher cannot follow a walk down a
// block. So they fetch the block's share of the next row of blocks, in N planes.
template <int N>
struct Stash {
  Vec* memory;
  std::uintptr_t ahead[N];

  template <class... Planes>
  SDDM_INLINE Stash(Vec* memory, const Block& b, Planes... planes)
      : memory(memory),
        ahead{reinterpret_cast<std::uintptr_t>(planes) +
              4 * ((b.top + b.height) * b.stride + b.left * b.height)...} {}

  template <int G>
  SDDM_INLINE void fetch(int64_t order) const {
    constexpr int kBytes = G * sizeof(Vec);
    SDDM_UNROLL for (int n = 0; n < N; ++n) {
      SDDM_UNROLL for (int line = 0; line < kBytes; line += 64) {
        __builtin_prefetch(reinterpret_cast<const void*>(ahead[n] + order * kBytes + line), 0, 2);
      }
    }
  }

  // Vector by vector: GCC copies a whole struct in narrow pieces, which stalls the wide loads.
  template <int G>
  SDDM_INLINE Pack<Vec, G> get(int64_t index) const {
    Pack<Vec, G> x;
    SDDM_UNROLL for (int i = 0; i < G; ++i) x.at[i] = memory[index * G + i];
    return x;
  }
  template <int G>
  SDDM_INLINE void put(int64_t index, const Pack<Vec, G>& x) const {
    SDDM_UNROLL for (int i = 0; i < G; ++i) memory[index * G + i] = x.at[i];
  }

  template <class Span, class F>
  SDDM_INLINE auto first(Span span, F f) const {
    const auto v = f(span);
    SDDM_UNROLL for (int n = 0; n < v.kSize; ++n) put(span.order * v.kSize + n, v[n]);
    return v;
  }
  template <class Span, class F>
  SDDM_INLINE auto again(Span span, F f) const {
    fetch<Span::kBlocks>(span.order);
    decltype(f(span)) v;
    SDDM_UNROLL for (int n = 0; n < v.kSize; ++n) v[n] =
        get<Span::kBlocks>(span.order * v.kSize + n);
    return v;
  }
};

template <class... Planes>
Stash(Vec*, const Block&, Planes...) -> Stash<sizeof...(Planes)>;

template <int G, bool kFull>
struct Span {
  static constexpr int kBlocks = G;
  int64_t at, count, apart, order;

  SDDM_INLINE Pack<Vec, G> inside(const Pack<Vec, G>& x) const {
    if (kFull) return x;
    return mapped([lanes = first_lanes(count)](Vec v) SDDM_LAMBDA { return keep(lanes, v); }, x);
  }
  template <int N>
  SDDM_INLINE Pack<Vec, G> load(const Stash<N>& stash) const {
    stash.template fetch<G>(order);
    return stash.template get<G>(order);
  }
  template <int N>
  SDDM_INLINE void store(const Stash<N>& stash, const Pack<Vec, G>& x) const {
    stash.put(order, x);
  }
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
  // So many rows, of so many vectors, are summed in float before they join a double.
  static constexpr int64_t kChunk = 32, kStrips = 4;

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
    int64_t order = left / kLanes * b.height + top;
    if (count >= kLanes) {
      for (int64_t at = first; at < end; at += stride) f(Span<G, true>{at, kLanes, apart, order++});
    } else {
      for (int64_t at = first; at < end; at += stride) f(Span<G, false>{at, count, apart, order++});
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
      for (int64_t from = 0; from < b.width; from += kStrips * kLanes) {
        Array<Vec, N> sums{};
        for (int64_t left = from; left < smaller(b.width, from + kStrips * kLanes);
             left += kLanes) {
          strip(b, left, top, [&](auto span) SDDM_LAMBDA {
            const Array<Vec, N> terms = f(span);
            SDDM_UNROLL for (int n = 0; n < N; ++n) sums[n] = sums[n] + span.inside(terms[n]);
          });
        }
        SDDM_UNROLL for (int n = 0; n < N; ++n) {
          const auto each = totals<G>(sums[n].at);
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
};

constexpr int kAbreast = 4;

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
  parallel_evenly(g.images * g.channels * g.rows, launch.threads, [&](int64_t band, int64_t) {
    const int64_t offset = band / g.rows * g.height * g.width;
    walk_band(g, band % g.rows, [&](auto walker, const Block block, int64_t column) {
      body(walker, block, offset, band * g.columns + column);
    });
  });
}

inline const float* floats(const void* p) { return static_cast<const float*>(p); }
inline float* floats(void* p) { return static_cast<float*>(p); }

}  // namespace sddm::SDDM_TARGET
