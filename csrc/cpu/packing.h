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

// One panel's weights, for some of the input channels.
struct Slab {
  int64_t first_output, first_input, inputs;
};

// To [position][input channel][output channel].
template <class S>
__attribute__((noinline)) void pack_slab(const PackArgs& a, Slab slab, float* to, int64_t stride) {
  constexpr int kTaps = S::kTaps, kArea = kTaps * kTaps, kBlock = 16;
  const int64_t width = panel_width(slab.first_output, a.out_channels);
  const bool turned = a.turned;
  alignas(64) float taps[kBlock][kArea][kLanes];
  for (int64_t c = 0; c < width; c += kLanes) {
    const int64_t output = slab.first_output + c,
                  lanes = smaller<int64_t>(kLanes, a.out_channels - output);
    if (lanes < kLanes) std::memset(taps, 0, sizeof(taps));
    for (int64_t from = 0; from < slab.inputs; from += kBlock) {
      const int64_t input = slab.first_input + from,
                    block = smaller<int64_t>(kBlock, slab.inputs - from);
      if (!turned)
        transpose(a.weight + (output * a.in_channels + input) * kArea, a.in_channels * kArea, lanes,
                  block * kArea, &taps[0][0][0], kLanes);
      for (int64_t k = 0; turned && k < block; ++k) {
        const float* filters = a.weight + ((input + k) * a.out_channels + output) * kArea;
        if constexpr (kArea == 1)
          store(taps[k][0], load(filters, lanes));
        else
          transpose(filters, kArea, lanes, kArea, &taps[k][0][0], kLanes);
      }
      for (int64_t k = 0; k < block; ++k)
        both_axes<kTaps>(
            S::weight,
            [&](int i, int j) SDDM_LAMBDA {
              return load(taps[k][turned ? kArea - 1 - i * kTaps - j : i * kTaps + j]);
            },
            [&](int i, const Line<S::kPoints>& line) SDDM_LAMBDA {
              SDDM_UNROLL for (int j = 0; j < S::kPoints; ++j)
                  store(to + (i * S::kPoints + j) * stride + (from + k) * width + c, line[j]);
            });
    }
  }
}

inline void foresee_slab(const PackArgs& a, Slab slab, int64_t area, Lookahead& ahead) {
  const int64_t outputs = smaller<int64_t>(kPanel, a.out_channels - slab.first_output);
  for (int64_t i = 0; i < (a.turned ? slab.inputs : outputs); ++i) {
    if (a.turned)
      ahead.add(a.weight + ((slab.first_input + i) * a.out_channels + slab.first_output) * area,
                outputs * area);
    else
      ahead.add(a.weight + ((slab.first_output + i) * a.in_channels + slab.first_input) * area,
                slab.inputs * area);
  }
}

inline void pack_weights(const PackArgs& a, const Launch& launch) {
  prefer_huge_pages(a.packed, 4 * packed_size(a.tile, a.resample, a.in_channels, a.out_channels));
  const int64_t depth = a.in_channels, slabs = ceil_div(depth, 16);
  with_scheme(a.tile, a.resample, [&](auto s) {
    parallel_evenly(ceil_div(a.out_channels, kPanel) * slabs, launch.threads,
                    [&](int64_t task, int64_t) {
                      const int64_t first = task / slabs * kPanel, from = task % slabs * 16;
                      const int64_t width = panel_width(first, a.out_channels);
                      pack_slab<decltype(s)>(a, {first, from, smaller<int64_t>(16, depth - from)},
                                             a.packed + first * s.kPositions * depth + from * width,
                                             depth * width);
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
