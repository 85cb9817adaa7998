// The register-blocked matrix product under the convolutions, attention and the feature energy.
#pragma once

#include <type_traits>
#include <vector>

#include "cpu/simd.h"

namespace sddm::SDDM_TARGET {

constexpr int kRows = 6;                   // rows of A at a time
constexpr int kVectors = kRegisters / 8;   // accumulators a row
constexpr int kPanel = kVectors * kLanes;  // the most columns of B and C at a time

SDDM_INLINE int64_t whole_lanes(int64_t count) { return ceil_div(count, kLanes) * kLanes; }

// How wide the panel is that starts at this column.
SDDM_INLINE int64_t panel_width(int64_t first, int64_t columns) {
  return smaller<int64_t>(kPanel, whole_lanes(columns - first));
}

// A stride of at least `count` floats that keeps successive rows out of one another's cache sets.
SDDM_INLINE int64_t odd_lines(int64_t count) { return (ceil_div(count, 16) | 1) * 16; }

// A prefetch of `step` bytes for each step of a product's inner loop.
struct Stream {
  std::uintptr_t at;
  int64_t step;
};

// Memory that will be needed soon. Products have time to wait for it, and transforms have not.
class Lookahead {
 public:
  void clear() { ranges_.clear(), next_ = 0, bytes_ = 0; }

  void add(const float* from, int64_t floats) {
    const auto start = reinterpret_cast<std::uintptr_t>(from);
    if (floats <= 0) return;
    ranges_.push_back({start, start + 4 * floats});
    bytes_ += 4 * floats;
  }

  // Spreads the ranges over this many steps, with some to spare for the ranges' ends.
  void pace(int64_t steps) { step_ = smaller<int64_t>(64, ceil_div(bytes_ + bytes_ / 8, steps)); }

  SDDM_INLINE Stream take(int64_t steps) {
    if (next_ == ranges_.size()) return {reinterpret_cast<std::uintptr_t>(this), 0};
    Range& range = ranges_[next_];
    const Stream stream{range.from, step_};
    if ((range.from += step_ * steps) >= range.to) ++next_;
    return stream;
  }

 private:
  struct Range {
    std::uintptr_t from, to;
  };
  std::vector<Range> ranges_;
  size_t next_ = 0;
  int64_t bytes_ = 0, step_ = 0;
};

// C = A B. B is depth x width, contiguous, and the width is whole vectors, up to kPanel.
struct Product {
  const float* a;
  int64_t row_stride, depth_stride;  // of A
  int64_t rows, depth;
  const float* b;
  int64_t width;
  float* c;
  int64_t c_stride;
  bool adds = false;  // to C
};

template <int kCount, int kWide>
SDDM_INLINE void multiply_rows(const Product& p, int64_t first, Stream one, Stream other) {
  float* c = p.c + first * p.c_stride;
  const int64_t c_stride = p.c_stride;
  Vec sums[kCount][kWide] = {};
  if (p.adds) {
    SDDM_UNROLL for (int row = 0; row < kCount; ++row) SDDM_UNROLL for (int v = 0; v < kWide; ++v)
        sums[row][v] = load(c + row * c_stride + v * kLanes);
  }
  // Three pointers and one stride reach all the rows, which leaves registers for the streams.
  const int64_t apart = p.row_stride, along = p.depth_stride;
  const float* pairs[(kCount + 1) / 2];
  SDDM_UNROLL for (int row = 0; row < kCount; row += 2) pairs[row / 2] =
      p.a + (first + row) * apart;
  const float *b = p.b, *const end = b + p.depth * kWide * kLanes;
  do {
    __builtin_prefetch(reinterpret_cast<const void*>(one.at += one.step), 0, 2);
    __builtin_prefetch(reinterpret_cast<const void*>(other.at += other.step), 0, 2);
    Vec line[kWide];
    SDDM_UNROLL for (int v = 0; v < kWide; ++v) line[v] = load(b + v * kLanes);
    SDDM_UNROLL for (int row = 0; row < kCount; ++row) {
      const float factor = pairs[row / 2][row % 2 * apart];
      SDDM_UNROLL for (int v = 0; v < kWide; ++v) sums[row][v] += line[v] * factor;
    }
    SDDM_UNROLL for (auto& pair : pairs) pair += along;
  } while ((b += kWide * kLanes) != end);
  SDDM_UNROLL for (int row = 0; row < kCount; ++row) SDDM_UNROLL for (int v = 0; v < kWide; ++v)
      store(c + row * c_stride + v * kLanes, sums[row][v]);
}

// Calls f with the count, 1 to kMost, as a constant.
template <int kMost, class F>
SDDM_INLINE void with_count(int64_t count, F f) {
  if constexpr (kMost > 1)
    if (count < kMost) return with_count<kMost - 1>(count, f);
  f(std::integral_constant<int, kMost>{});
}

// What follows B in memory, the next panel, is prefetched at an even pace on the way.
__attribute__((noinline)) inline void multiply(const Product& p, Lookahead& ahead) {
  Stream next{reinterpret_cast<std::uintptr_t>(p.b + p.depth * p.width),
              smaller<int64_t>(64, ceil_div(4 * p.width, ceil_div(p.rows, kRows)))};
  with_count<kVectors>(p.width / kLanes, [&](auto wide) SDDM_LAMBDA {
    for (int64_t row = 0; row < p.rows; row += kRows, next.at += next.step * p.depth)
      with_count<kRows>(p.rows - row, [&](auto count) SDDM_LAMBDA {
        multiply_rows<decltype(count)::value, decltype(wide)::value>(p, row, next,
                                                                     ahead.take(p.depth));
      });
  });
}

inline void multiply(const Product& p) {
  Lookahead nothing;
  multiply(p, nothing);
}

}  // namespace sddm::SDDM_TARGET
