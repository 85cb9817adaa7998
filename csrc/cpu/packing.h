// The weights, transformed and in the order that the convolution reads them:
// [panel of output channels][position][input channel][output channel in the panel].
#pragma once

#include "cpu/gemm.h"
#include "cpu/parallel.h"
#include "cpu/winograd.h"

namespace sddm::SDDM_TARGET {

inline int64_t packed_size(int64_t tile, int64_t resample, int64_t inputs, int64_t outputs) {
  return with_scheme(tile, resample, [](auto s) { return s.kPositions; }) * inputs *
         whole_lanes(outputs);
}

// Packs the panel that starts at output channel `first`.
template <class S>
__attribute__((noinline)) void pack_panel(const PackArgs& a, int64_t first, float* panel) {
  constexpr int kTaps = S::kTaps, kArea = kTaps * kTaps, kBlock = 16;
  const int64_t depth = a.in_channels, width = panel_width(first, a.out_channels);
  const int64_t in_stride = a.turned ? a.out_channels : 1, out_stride = a.turned ? 1 : depth;
  // A block of input channels is gathered first, so that each position gets a run of whole lines.
  float taps[kBlock][kArea][kPanel] = {};
  for (int64_t from = 0; from < depth; from += kBlock) {
    const int64_t block = smaller<int64_t>(kBlock, depth - from);
    for (int64_t c = 0; c < smaller(width, a.out_channels - first); ++c)
      for (int64_t k = 0; k < block; ++k) {
        const float* filter =
            a.weight + ((first + c) * out_stride + (from + k) * in_stride) * kArea;
        SDDM_UNROLL for (int t = 0; t < kArea; ++t) taps[k][t][c] = filter[t];
      }
    for (int64_t k = 0; k < block; ++k)
      for (int64_t c = 0; c < width; c += kLanes)
        both_axes<kTaps>(
            S::weight,
            [&](int i, int j) SDDM_LAMBDA {
              return load(taps[k][a.turned ? kArea - 1 - i * kTaps - j : i * kTaps + j] + c);
            },
            [&](int i, const Line<S::kPoints>& line) SDDM_LAMBDA {
              SDDM_UNROLL for (int j = 0; j < S::kPoints; ++j)
                  store(panel + ((i * S::kPoints + j) * depth + from + k) * width + c, line[j]);
            });
  }
}

inline void pack_weights(const PackArgs& a, const Launch& launch) {
  prefer_huge_pages(a.packed, 4 * packed_size(a.tile, a.resample, a.in_channels, a.out_channels));
  with_scheme(a.tile, a.resample, [&](auto s) {
    parallel_evenly(ceil_div(a.out_channels, kPanel), launch.threads, [&](int64_t panel, int64_t) {
      const int64_t first = panel * kPanel;
      pack_panel<decltype(s)>(a, first, a.packed + first * s.kPositions * a.in_channels);
    });
  });
}

// Tells whether weights have changed since they were packed. Each word is scrambled with its
// position, so changes do not cancel and the parts can be summed in any order.
inline std::uint64_t checksum(const std::uint32_t* words, int64_t count, int64_t threads) {
  constexpr int64_t kPart = 1 << 16;
  std::uint64_t result = 0;
  parallel_for(ceil_div(count, kPart), threads, [&](int64_t part, int64_t) {
    std::uint32_t low = 0, high = 0;
    for (int64_t i = part * kPart; i < smaller(count, (part + 1) * kPart); ++i) {
      std::uint32_t mixed = words[i] + std::uint32_t(i) * 0x9E3779B9u;
      mixed = (mixed ^ mixed >> 16) * 0x85EBCA6Bu;
      low += mixed ^ mixed >> 13;
      high ^= mixed;
    }
    __atomic_fetch_add(&result, std::uint64_t(high) << 32 | low, __ATOMIC_RELAXED);
  });
  return result;
}

}  // namespace sddm::SDDM_TARGET
