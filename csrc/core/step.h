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

  SDDM_INLINE const T* pull(int k) const { return in(k <= a.pull_count ? a.pulls.at[k - 1] : a.x); }

  template <class Span>
  SDDM_INLINE Vec drift(Span span, const Vec& x) const {
    const Vec clean = x * c.clean_x + span.load(in(a.output)) * c.clean_output;
    return Walker::clip(clean, c.clip_low, c.clip_high) * c.drift_clean + x * c.drift_x;
  }

  // y + sigma * z. `normals(span)` gives the caller's noise, or Philox's.
  template <class Span, class Noise>
  SDDM_INLINE Vec noised(Span span, const Vec& y, Noise normals) const {
    if (!a.noise && !a.keys) return y;
    Vec z = normals(span);
    if (a.variance) z = z * Walker::exp(span.load(in(a.variance)) * c.sigma_slope);
    return y + z * c.sigma;
  }

  template <class Noise>
  SDDM_INLINE void advance_plainly(const Block& block, Noise normals) const {
    Walker::each(block, [&](auto span) SDDM_LAMBDA {
      const Vec x = span.load(in(a.x));
      span.store(out(), noised(span, x * c.keep_x + drift(span, x) * c.keep_normal, normals));
    });
  }

  SDDM_INLINE auto values(const Real& pivot) const {
    return [this, pivot](auto span) SDDM_LAMBDA {
      const Vec x = span.load(in(a.x));
      Array<Vec, K + 1> v;
      v[0] = drift(span, x);
      SDDM_UNROLL for (int k = 1; k < K; ++k) v[k] = span.load(pull(k));
      v[K] = x - pivot;
      return v;
    };
  }

  template <class Sweeps>
  SDDM_INLINE Fit fit(const Block& block, Sweeps sweeps) const {
    const Real pivot = Walker::read(in(a.x) + block.first(), block.width);
    return fit_normals<Walker, K>(block, pivot, a.form == kMoments, values(pivot), sweeps);
  }

  // Inner products are taken after projecting: the shortcut through raw sums cancels badly.
  template <class Sweeps>
  SDDM_INLINE Array<Real, kTotals<K>> measure(const Block& block, const Fit& n,
                                              Sweeps sweeps) const {
    const auto gram = Walker::template sum<kPairs<K>>(block, [&](auto span) SDDM_LAMBDA {
      auto v = sweeps.again(span, values(n.centre.pivot));
      const Vec u = v[K] - n.centre.offset;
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

  // The restriction discards the block's mean, so the update waits in `parking` without it. All the
  // tangents' radial parts are taken off in one go.
  template <class Noise, class Parking>
  SDDM_INLINE void advance(const Block& block, int64_t index, const Fit& n, Array<float, K> factors,
                           Noise normals, Parking parking) const {
    Real radial = Real{} + c.keep_x;
    SDDM_UNROLL for (int k = 0; k < K; ++k) radial = radial - n.slope[k] * factors[k];
    factors[0] += c.keep_normal;
    const auto sums = Walker::template sum<1>(block, [&](auto span) SDDM_LAMBDA {
      const auto v = values(n.centre.mean())(span);
      Vec y = v[K] * radial;
      SDDM_UNROLL for (int k = 0; k < K; ++k) y = y + (v[k] - n.mean[k]) * factors[k];
      y = noised(span, y, normals);
      span.store(parking, y);
      return Array<Vec, 1>{y};
    });
    const int64_t at = plane * a.grid.rows * a.grid.columns + index;
    const Real mean = Walker::read(a.source_mean + at, 1), std = Walker::read(a.source_std + at, 1);
    restrict_block<Walker>(block, parking, Centre<Real>{{}, sums[0] / float(block.count())},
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
