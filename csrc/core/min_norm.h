// The point of least norm in the convex hull of up to eight vectors, from their Gram matrix.
//
// The optimum is the least-norm point of the affine hull of some affinely independent subset, so
// every subset is tried. Each candidate is forced onto the simplex: a subset that is singular or
// infeasible then gives a valid but worse point, and needs no test of its own.
#pragma once

#include "core/common.h"

namespace sddm::SDDM_TARGET {

// Solves (G + shift * 1 1^T) w = 1 on the members. The shift makes the matrix definite exactly
// when they are affinely independent, and does not turn the solution.
SDDM_OUTLINE void affine_weights(const double* gram, int size, const int* members, int count,
                                 double shift, double* w) {
  double a[kMaxVectors][kMaxVectors];
  for (int i = 0; i < count; ++i) {
    w[i] = 1;
    for (int j = 0; j < count; ++j) a[i][j] = gram[members[i] * size + members[j]] + shift;
  }
  for (int p = 0; p < count; ++p) {
    if (!(a[p][p] > 0)) a[p][p] = 1;
    for (int i = 0; i < count; ++i) {
      if (i == p) continue;
      const double factor = a[i][p] / a[p][p];
      for (int j = p + 1; j < count; ++j) a[i][j] -= factor * a[p][j];
      w[i] -= factor * w[p];
    }
  }
  for (int i = 0; i < count; ++i) w[i] = larger(w[i] / a[i][i], 0.0);
}

// Only the vectors whose bit is set in `active` take part; the first always does.
SDDM_OUTLINE void solve_min_norm(const double* gram, int size, unsigned active, double* weights) {
  double shift = gram[0], best = INFINITY;
  for (int i = 0; i < size; ++i) {
    weights[i] = NAN;
    if (active >> i & 1) shift = smaller(shift, gram[i * size + i]);
  }
  for (unsigned subset = 1; subset <= active; ++subset) {
    if (subset & ~active) continue;
    int members[kMaxVectors], count = 0;
    for (int i = 0; i < size; ++i)
      if (subset >> i & 1) members[count++] = i;
    double w[kMaxVectors], total = 0, norm = 0;
    affine_weights(gram, size, members, count, shift, w);
    for (int i = 0; i < count; ++i) total += w[i];
    for (int i = 0; i < count; ++i) w[i] /= total;
    for (int i = 0; i < count; ++i)
      for (int j = 0; j < count; ++j) norm += w[i] * w[j] * gram[members[i] * size + members[j]];
    if (!(norm < best)) continue;
    best = norm;
    for (int i = 0; i < size; ++i) weights[i] = 0;
    for (int i = 0; i < count; ++i) weights[members[i]] = w[i];
  }
}

}  // namespace sddm::SDDM_TARGET
