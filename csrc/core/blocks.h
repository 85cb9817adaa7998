// Moments, projection and restriction of one block.
//
// A `Walker` spreads a block over its hardware (SIMD lanes, or a warp), and may take equal blocks
// beside it along. Its Vec holds some pixels, and its Real one value per block. It offers
//   each(block, f)       calls f(span) until the block is covered;
//   sum<N>(block, f)     the same, and adds up the N Vecs that f returns;
//   read(p, stride)      a Real from memory, the blocks' values `stride` apart.
// A span loads and stores its own Vec of any plane.
#pragma once

#include "core/pack.h"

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
template <class Real>
struct Centre {
  Real pivot, offset;
  SDDM_INLINE Real mean() const { return pivot + offset; }
  template <class Vec>
  SDDM_INLINE Vec remove(const Vec& x) const {
    return (x - pivot) - offset;
  }
};

template <class Real>
SDDM_INLINE Real root(const Real& x) {
  return mapped([](float value) SDDM_LAMBDA { return sqrtf(value); }, x);
}

template <class Real>
SDDM_INLINE Real standard_deviation(const Real& squares, int64_t count) {
  return root(squares / float(count - 1) + kVarianceFloor);
}

// 1 / <u, u>, or 0 in a flat block, which has no radial direction to remove.
template <class Real>
SDDM_INLINE Real inverse_radius(const Real& squares, const Real& mean, float count) {
  const auto invert = [count](float squares, float mean) SDDM_LAMBDA {
    const float noise = kFlatness * larger(fabsf(mean), 1.0f);
    return squares <= count * noise * noise ? 0.0f : 1.0f / squares;
  };
  return mapped(invert, squares, mean);
}

template <class Walker, class T>
SDDM_INLINE Centre<typename Walker::Real> centre_of(const Block& block, const T* x) {
  const auto pivot = Walker::read(x + block.first(), block.width);
  const auto sums = Walker::template sum<1>(block, [&](auto span) SDDM_LAMBDA {
    return Array<typename Walker::Vec, 1>{span.load(x) - pivot};
  });
  return {pivot, sums[0] / float(block.count())};
}

template <class Walker, class Plane, class Real>
SDDM_INLINE Real std_of(const Block& block, Plane x, const Centre<Real>& centre) {
  const auto sums = Walker::template sum<1>(block, [&](auto span) SDDM_LAMBDA {
    const auto u = centre.remove(span.load(x));
    return Array<typename Walker::Vec, 1>{u * u};
  });
  return standard_deviation(sums[0], block.count());
}

// `out` may be `x`.
template <class Walker, class Plane, class T, class Real>
SDDM_INLINE void restrict_block(const Block& block, Plane x, const Centre<Real> centre,
                                bool with_std, const Real mean, const Real std, T* out) {
  const Real gain = with_std ? std / std_of<Walker>(block, x, centre) : Real{} + 1.0f;
  Walker::each(block, [&](auto span) SDDM_LAMBDA {
    span.store(out, centre.remove(span.load(x)) * gain + mean);
  });
}

// The normal parts of K vectors at x: vector k's is mean[k] + slope[k] * (x - mean(x)).
template <class Real, int K>
struct Normals {
  Centre<Real> centre;
  Real squares;  // <u, u>
  Real mean[K], slope[K];

  template <class Vec>
  SDDM_INLINE Vec tangent(int k, const Vec& v, const Vec& u) const {
    return (v - mean[k]) - u * slope[k];
  }
  SDDM_INLINE Real normal_squares(int k, int64_t count) const {
    return mean[k] * mean[k] * float(count) + squares * slope[k] * slope[k];
  }
};

// How later sweeps of a block get what its first sweep computed: here, by computing it again.
struct Recompute {
  template <class Span, class F>
  SDDM_INLINE auto first(Span span, F f) const {
    return f(span);
  }
  template <class Span, class F>
  SDDM_INLINE auto again(Span span, F f) const {
    return f(span);
  }
};

// `values(span)` gives the K vectors, and then x - pivot.
template <class Walker, int K, class Real, class Values, class Sweeps>
SDDM_INLINE auto fit_normals(const Block& block, const Real pivot, bool radial, Values values,
                             Sweeps sweeps) {
  const float count = float(block.count());
  const auto sums = Walker::template sum<K + 1>(
      block, [&](auto span) SDDM_LAMBDA { return sweeps.first(span, values); });
  Normals<Real, K> fit{{pivot, sums[K] / count}, {}, {}, {}};
  SDDM_UNROLL for (int k = 0; k < K; ++k) fit.mean[k] = sums[k] / count;
  if (!radial) return fit;

  const auto dots = Walker::template sum<K + 1>(block, [&](auto span) SDDM_LAMBDA {
    auto v = sweeps.again(span, values);
    const auto u = v[K] - fit.centre.offset;
    SDDM_UNROLL for (int k = 0; k < K; ++k) v[k] = (v[k] - fit.mean[k]) * u;
    v[K] = u * u;
    return v;
  });
  fit.squares = dots[K];
  const auto inverse = inverse_radius(fit.squares, fit.centre.mean(), count);
  SDDM_UNROLL for (int k = 0; k < K; ++k) fit.slope[k] = dots[k] * inverse;
  return fit;
}

template <class Walker, class T>
SDDM_INLINE void project_block(const Block& block, const T* x, const T* v, T* tangent, T* normal) {
  const auto pivot = Walker::read(x + block.first(), block.width);
  const auto values = [&](auto span) SDDM_LAMBDA {
    return Array<typename Walker::Vec, 2>{span.load(v), span.load(x) - pivot};
  };
  const auto fit = fit_normals<Walker, 1>(block, pivot, true, values, Recompute{});
  Walker::each(block, [&](auto span) SDDM_LAMBDA {
    const auto whole = span.load(v);
    const auto along = fit.tangent(0, whole, fit.centre.remove(span.load(x)));
    span.store(tangent, along);
    span.store(normal, whole - along);
  });
}

}  // namespace sddm::SDDM_TARGET
