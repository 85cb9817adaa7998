// The fused step on one plane: measure every block, mix the tangents, advance every block.
#pragma once

#include <type_traits>

#include "core/blocks.h"
#include "core/min_norm.h"
#include "core/philox.h"

namespace sddm::SDDM_TARGET {

constexpr double kNegligibleTangent = 1e-5;

// Sums over blocks: the tangents' Gram matrix (its lower triangle), then the normals' squares.
template <int K>
constexpr int kPairs = (K + 1) * K / 2;
template <int K>
constexpr int kTotals = kPairs<K> + K;

// Turns a plane's totals into the factor of each vector's tangent in the update.
SDDM_OUTLINE void mix_tangents(const StepArgs& a, int64_t plane, const double* totals, int pairs,
                               float* factors) {
  const int size = int(a.pull_count) + 1;
  double scale[kMaxVectors], gram[kMaxVectors * kMaxVectors], weights[kMaxVectors];
  unsigned active = 1;
  scale[0] = 1;
  for (int k = 1; k < size; ++k) {
    const double tangent = totals[k * (k + 1) / 2 + k], whole = tangent + totals[pairs + k];
    const bool negligible = tangent <= kNegligibleTangent * kNegligibleTangent * whole;
    scale[k] = negligible ? 0 : a.row->ratios[k - 1] * sqrt(totals[0] / tangent);
    active |= unsigned(!negligible) << k;
  }
  for (int i = 0; i < size; ++i) {
    weights[i] = active >> i & 1;
    for (int j = 0; j <= i; ++j)
      gram[i * size + j] = gram[j * size + i] = totals[i * (i + 1) / 2 + j] * scale[i] * scale[j];
  }
  if (a.min_norm) solve_min_norm(gram, size, active, weights);

  double along_drift = 0;
  for (int k = 0; k < size; ++k) {
    factors[k] = float(a.row->step_size * weights[k] * scale[k]);
    along_drift += weights[k] * gram[k];
  }
  factors[0] -= a.row->keep_normal;
  if (!a.statistics) return;
  float* statistics = a.statistics + plane * (3 + size);
  statistics[0] = float(sqrt(totals[0]));
  statistics[1] = float(sqrt(totals[pairs]));
  statistics[2] = totals[0] > 0 ? float(along_drift / totals[0]) : 0.0f;
  for (int k = 0; k < size; ++k) statistics[3 + k] = float(weights[k]);
}

// K counts the drift and the pulls. It may exceed the real count; the spare vectors repeat x.
template <class Walker, class T, int K>
struct PlaneStep {
  using Vec = typename Walker::Vec;
  using Real = typename Walker::Real;
  using Fit = Normals<Real, K>;
  const StepArgs& a;
  const Coefficients c;
  const int64_t plane, offset;

  SDDM_INLINE PlaneStep(const StepArgs& args, int64_t index)
      : a(args), c(*args.row), plane(index), offset(index * args.grid.height * args.grid.width) {}

  SDDM_INLINE const T* in(const void* tensor) const {
    return static_cast<const T*>(tensor) + offset;
  }
  SDDM_INLINE T* out() const { return static_cast<T*>(a.out) + offset; }
  SDDM_INLINE NoiseStream stream() const {
    return {a.keys[plane / a.grid.channels], std::uint32_t(plane % a.grid.channels),
            std::uint32_t(c.timestep), kStepStream};
  }

  template <class Span>
  SDDM_INLINE Array<Vec, K> vectors(Span span, Vec x) const {
    const Vec clean = x * c.clean_x + span.load(in(a.output)) * c.clean_output;
    Array<Vec, K> v;
    v[0] = Walker::clip(clean, c.clip_low, c.clip_high) * c.drift_clean + x * c.drift_x;
    SDDM_UNROLL for (int k = 1; k < K; ++k) {
      v[k] = span.load(in(k <= a.pull_count ? a.pulls.at[k - 1] : a.x));
    }
    return v;
  }

  // keep_x * x + keep_normal * drift + sigma * z. `draw(span)` gives Philox's normals.
  template <class Span, class Draw>
  SDDM_INLINE Vec unguided(Span span, Vec x, Vec drift, Draw draw) const {
    const Vec mean = x * c.keep_x + drift * c.keep_normal;
    if (!a.noise && !a.keys) return mean;
    Vec z = a.noise ? span.load(in(a.noise)) : draw(span);
    if (a.variance) z = z * Walker::exp(span.load(in(a.variance)) * c.sigma_slope);
    return mean + z * c.sigma;
  }

  template <class Draw>
  SDDM_INLINE void advance_plainly(const Block& block, Draw draw) const {
    Walker::each(block, [&](auto span) SDDM_LAMBDA {
      const Vec x = span.load(in(a.x));
      span.store(out(), unguided(span, x, vectors(span, x)[0], draw));
    });
  }

  SDDM_INLINE Fit fit(const Block& block) const {
    return fit_normals<Walker, K>(block, in(a.x), a.form == kMoments,
                                  [&](auto span, Vec x) SDDM_LAMBDA { return vectors(span, x); });
  }

  // Inner products are taken after projecting: the shortcut through raw sums cancels badly.
  SDDM_INLINE Array<Real, kTotals<K>> measure(const Block& block, const Fit& n) const {
    const auto gram = Walker::template sum<kPairs<K>>(block, [&](auto span) SDDM_LAMBDA {
      const Vec x = span.load(in(a.x)), u = n.centre.remove(x);
      auto v = vectors(span, x);
      Array<Vec, kPairs<K>> products;
      SDDM_UNROLL for (int i = 0; i < K; ++i) {
        v[i] = n.tangent(i, v[i], u);
        SDDM_UNROLL for (int j = 0; j <= i; ++j) products[i * (i + 1) / 2 + j] = v[i] * v[j];
      }
      return products;
    });
    Array<Real, kTotals<K>> totals;
    SDDM_UNROLL for (int i = 0; i < kPairs<K>; ++i) totals[i] = gram[i];
    SDDM_UNROLL for (int k = 0; k < K; ++k) {
      totals[kPairs<K> + k] = n.normal_squares(k, block.count());
    }
    return totals;
  }

  // The restriction discards the block's mean, so the update is parked in `out` without it.
  template <class Draw>
  SDDM_INLINE void advance(const Block& block, int64_t index, const Fit& n,
                           const Array<float, K>& factors, Draw draw) const {
    const auto sums = Walker::template sum<1>(block, [&](auto span) SDDM_LAMBDA {
      const Vec x = span.load(in(a.x)), u = n.centre.remove(x);
      const auto v = vectors(span, x);
      Vec y = unguided(span, u, v[0] - n.mean[0], draw);
      SDDM_UNROLL for (int k = 0; k < K; ++k) y = y + n.tangent(k, v[k], u) * factors[k];
      span.store(out(), y);
      return Array<Vec, 1>{y};
    });
    const int64_t at = plane * a.grid.rows * a.grid.columns + index;
    const Real mean = Walker::read(a.source_mean + at, 1), std = Walker::read(a.source_std + at, 1);
    restrict_block<Walker>(block, out(), Centre<Real>{{}, sums[0] / float(block.count())},
                           a.form == kMoments, mean * c.mean_scale,
                           root(std * std * c.variance_scale + c.variance_floor), out());
  }
};

// Calls f with the smallest compiled K that holds the drift and the pulls.
template <class F>
void with_vector_count(int64_t pull_count, F f) {
  if (pull_count == 0) return f(std::integral_constant<int, 1>{});
  if (pull_count == 1) return f(std::integral_constant<int, 2>{});
  if (pull_count <= 3) return f(std::integral_constant<int, 4>{});
  f(std::integral_constant<int, kMaxVectors>{});
}

}  // namespace sddm::SDDM_TARGET
