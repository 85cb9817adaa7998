// Moments, projection and restriction of one block.
//
// A `Walker` spreads a block over its hardware (SIMD lanes, or a warp) and offers
//   each(block, f)     calls f(span) until the block is covered;
//   sum<N>(block, f)   the same, and adds up the N vectors that f returns.
// A span loads and stores its own few pixels of any plane.
#pragma once

#include "core/common.h"

namespace sddm::SDDM_TARGET {

constexpr float kVarianceFloor = 1e-5f;
constexpr float kFlatness = 1e-6f;

struct Block {
  int64_t top, left, height, width, stride;
  SDDM_INLINE int64_t first() const { return top * stride + left; }
  SDDM_INLINE int64_t count() const { return height * width; }
};

// floor(index * size / count), in 32 bits where they do: a 64-bit division is slow.
SDDM_INLINE int edge(int64_t index, int64_t size, int64_t count) {
  const int64_t product = index * size;
  return product >> 32 ? int(product / count) : int(std::uint32_t(product) / std::uint32_t(count));
}

SDDM_INLINE Block block_at(const Grid& g, int64_t row, int64_t column) {
  const int top = edge(row, g.height, g.rows), left = edge(column, g.width, g.columns);
  return {top, left, edge(row + 1, g.height, g.rows) - top,
          edge(column + 1, g.width, g.columns) - left, g.width};
}

// A mean kept as a pixel's value plus an offset: exact in a flat block, and precise far from zero.
struct Centre {
  float pivot, offset;
  SDDM_INLINE float mean() const { return pivot + offset; }
  template <class Vec>
  SDDM_INLINE Vec remove(Vec x) const {
    return (x - pivot) - offset;
  }
};

SDDM_INLINE float standard_deviation(float squares, int64_t count) {
  return sqrtf(squares / float(count - 1) + kVarianceFloor);
}

// 1 / <u, u>, or 0 in a flat block, which has no radial direction to remove.
SDDM_INLINE float inverse_radius(float squares, float mean, int64_t count) {
  const float noise = kFlatness * larger(fabsf(mean), 1.0f);
  return squares <= float(count) * noise * noise ? 0.0f : 1.0f / squares;
}

template <class Walker, class T>
SDDM_INLINE Centre centre_of(const Block& block, const T* x) {
  const float pivot = float(x[block.first()]);
  const auto sums = Walker::template sum<1>(block, [&](auto span) SDDM_LAMBDA {
    return Array<typename Walker::Vec, 1>{span.load(x) - pivot};
  });
  return {pivot, sums[0] / float(block.count())};
}

template <class Walker, class T>
SDDM_INLINE float std_of(const Block& block, const T* x, Centre centre) {
  const auto sums = Walker::template sum<1>(block, [&](auto span) SDDM_LAMBDA {
    const auto u = centre.remove(span.load(x));
    return Array<typename Walker::Vec, 1>{u * u};
  });
  return standard_deviation(sums[0], block.count());
}

// `out` may be `x`.
template <class Walker, class T>
SDDM_INLINE void restrict_block(const Block& block, const T* x, Centre centre, bool with_std,
                                float mean, float std, T* out) {
  const float gain = with_std ? std / std_of<Walker>(block, x, centre) : 1.0f;
  Walker::each(block, [&](auto span) SDDM_LAMBDA {
    span.store(out, centre.remove(span.load(x)) * gain + mean);
  });
}

// The normal parts of K vectors at x: vector k's is mean[k] + slope[k] * (x - mean(x)).
template <int K>
struct Normals {
  Centre centre;
  float squares;  // <u, u>
  float mean[K], slope[K];

  template <class Vec>
  SDDM_INLINE Vec tangent(int k, Vec v, Vec u) const {
    return (v - mean[k]) - u * slope[k];
  }
  SDDM_INLINE float normal_squares(int k, int64_t count) const {
    return float(count) * mean[k] * mean[k] + squares * slope[k] * slope[k];
  }
};

// `vectors(span, x)` gives the K vectors' values at a span.
template <class Walker, int K, class T, class Vectors>
SDDM_INLINE Normals<K> fit_normals(const Block& block, const T* x, bool radial, Vectors vectors) {
  using Terms = Array<typename Walker::Vec, K + 1>;
  const float pivot = float(x[block.first()]), count = float(block.count());
  const auto sums = Walker::template sum<K + 1>(block, [&](auto span) SDDM_LAMBDA {
    const auto here = span.load(x);
    const auto v = vectors(span, here);
    Terms terms;
    SDDM_UNROLL for (int k = 0; k < K; ++k) terms[k] = v[k];
    terms[K] = here - pivot;
    return terms;
  });
  Normals<K> fit{{pivot, sums[K] / count}, 0.0f, {}, {}};
  SDDM_UNROLL for (int k = 0; k < K; ++k) fit.mean[k] = sums[k] / count;
  if (!radial) return fit;

  const auto dots = Walker::template sum<K + 1>(block, [&](auto span) SDDM_LAMBDA {
    const auto here = span.load(x);
    const auto v = vectors(span, here);
    const auto u = fit.centre.remove(here);
    Terms terms;
    SDDM_UNROLL for (int k = 0; k < K; ++k) terms[k] = (v[k] - fit.mean[k]) * u;
    terms[K] = u * u;
    return terms;
  });
  fit.squares = dots[K];
  const float inverse = inverse_radius(fit.squares, fit.centre.mean(), block.count());
  SDDM_UNROLL for (int k = 0; k < K; ++k) fit.slope[k] = dots[k] * inverse;
  return fit;
}

template <class Walker, class T>
SDDM_INLINE void project_block(const Block& block, const T* x, const T* v, T* tangent, T* normal) {
  const auto fit = fit_normals<Walker, 1>(block, x, true, [&](auto span, auto) SDDM_LAMBDA {
    return Array<typename Walker::Vec, 1>{span.load(v)};
  });
  Walker::each(block, [&](auto span) SDDM_LAMBDA {
    const auto whole = span.load(v);
    const auto along = fit.tangent(0, whole, fit.centre.remove(span.load(x)));
    span.store(tangent, along);
    span.store(normal, whole - along);
  });
}

}  // namespace sddm::SDDM_TARGET
