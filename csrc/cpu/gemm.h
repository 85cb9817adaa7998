// The register-blocked matrix product under the convolutions and the feature energy.
#pragma once

#include "cpu/simd.h"

namespace sddm::SDDM_TARGET {

constexpr int kPanel = 2 * kLanes;                // columns of B and C at a time
constexpr int kRows = kRegisters == 32 ? 12 : 6;  // rows of A at a time: two accumulators each
constexpr int kRowStep = kRows / 3;

// A is stored as [row / kRows][k / kInner][row % kRows][k % kInner].
template <int kInner>
SDDM_INLINE int64_t packed_index(int64_t row, int64_t k, int64_t depth) {
  return row / kRows * kRows * depth + (k / kInner * kRows + row % kRows) * kInner + k % kInner;
}

template <int kCount, int kInner>
SDDM_INLINE void multiply_rows(const float* a, const float* b, int64_t depth, float* c,
                               int64_t c_stride, std::uintptr_t upcoming, int64_t upcoming_step) {
  Vec sums[kCount][2] = {};
  for (int64_t k = 0; k < depth; k += kInner, a += kRows * kInner) {
    _Pragma("GCC unroll 2") for (int inner = 0; inner < kInner; ++inner, b += kPanel) {
      const Vec left = load(b), right = load(b + kLanes);
      __builtin_prefetch(reinterpret_cast<const void*>(upcoming), 0, 2);
      upcoming += upcoming_step;
      SDDM_UNROLL for (int row = 0; row < kCount; ++row) {
        const float factor = a[row * kInner + inner];
        sums[row][0] += left * factor;
        sums[row][1] += right * factor;
      }
    }
  }
  SDDM_UNROLL for (int row = 0; row < kCount; ++row) {
    store(c + row * c_stride, sums[row][0]);
    store(c + row * c_stride + kLanes, sums[row][1]);
  }
}

// C = A B, for B of depth x kPanel. Rows are computed in whole kRowSteps, so A and C need room for
// those. What follows B in memory, the next panel, is prefetched at an even pace on the way.
template <int kInner>
__attribute__((noinline)) void multiply_panel(const float* a, int64_t rows, const float* b,
                                              int64_t depth, float* c, int64_t c_stride) {
  const int64_t pace = smaller<int64_t>(64, ceil_div(4 * kPanel, ceil_div(rows, kRows)));
  auto next = reinterpret_cast<std::uintptr_t>(b + depth * kPanel);
  for (; rows > 0; rows -= kRows, a += kRows * depth, next += pace * depth) {
    if (rows > 2 * kRowStep)
      multiply_rows<kRows, kInner>(a, b, depth, c, c_stride, next, pace);
    else if (rows > kRowStep)
      multiply_rows<2 * kRowStep, kInner>(a, b, depth, c, c_stride, next, pace);
    else
      multiply_rows<kRowStep, kInner>(a, b, depth, c, c_stride, next, pace);
    if (rows > kRows) c += kRows * c_stride;
  }
}

}  // namespace sddm::SDDM_TARGET
