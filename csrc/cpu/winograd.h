// Winograd's transforms along one axis (Lavin and Gray 2016), for M outputs from kSize inputs, and
// the weights in the order that the convolution reads them.
#pragma once

#include <type_traits>

#include "cpu/gemm.h"
#include "cpu/parallel.h"

namespace sddm::SDDM_TARGET {

template <int M>
struct Winograd;

// The points are 0, +-sqrt(1/2), +-sqrt(2) and infinity; they round less than +-1 and +-2 do.
template <>
struct Winograd<4> {
  static constexpr int kSize = 6, kTaps = 3;
  static constexpr float kNear = 0.707106781f, kFar = 1.414213562f;

  static SDDM_INLINE Array<Vec, 6> input(const Array<Vec, 6>& d) {
    const Vec near_even = d[4] - 2.0f * d[2], near_odd = d[3] - 2.0f * d[1];
    const Vec far_even = d[4] - 0.5f * d[2], far_odd = d[3] - 0.5f * d[1];
    return {d[0] + d[4] - 2.5f * d[2], near_even + kNear * near_odd, near_even - kNear * near_odd,
            far_even + kFar * far_odd, far_even - kFar * far_odd,    d[1] + d[5] - 2.5f * d[3]};
  }
  static SDDM_INLINE Array<Vec, 6> weight(const Array<Vec, 3>& g) {
    const Vec near = g[0] + 0.5f * g[2], far = g[0] + 2.0f * g[2];
    return {g[0],
            (near + kNear * g[1]) * (-2 / 3.f),
            (near - kNear * g[1]) * (-2 / 3.f),
            (far + kFar * g[1]) * (1 / 6.f),
            (far - kFar * g[1]) * (1 / 6.f),
            g[2]};
  }
  static SDDM_INLINE Array<Vec, 4> output(const Array<Vec, 6>& m) {
    const Vec near_even = m[1] + m[2], near_odd = (m[1] - m[2]) * kNear;
    const Vec far_even = m[3] + m[4], far_odd = (m[3] - m[4]) * kFar;
    return {m[0] + near_even + far_even, near_odd + far_odd, 0.5f * near_even + 2.0f * far_even,
            m[5] + 0.5f * near_odd + 2.0f * far_odd};
  }
};

// For small maps, where reading the weights costs more than multiplying by them.
template <>
struct Winograd<2> {
  static constexpr int kSize = 4, kTaps = 3;

  static SDDM_INLINE Array<Vec, 4> input(const Array<Vec, 4>& d) {
    return {d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]};
  }
  static SDDM_INLINE Array<Vec, 4> weight(const Array<Vec, 3>& g) {
    return {g[0], (g[0] + g[2] + g[1]) * 0.5f, (g[0] + g[2] - g[1]) * 0.5f, g[2]};
  }
  static SDDM_INLINE Array<Vec, 2> output(const Array<Vec, 4>& m) {
    return {m[0] + m[1] + m[2], m[1] - m[2] + m[3]};
  }
};

// A 1x1 convolution is the same machinery with nothing to transform.
template <>
struct Winograd<1> {
  static constexpr int kSize = 1, kTaps = 1;
  static SDDM_INLINE Array<Vec, 1> input(const Array<Vec, 1>& d) { return d; }
  static SDDM_INLINE Array<Vec, 1> weight(const Array<Vec, 1>& g) { return g; }
  static SDDM_INLINE Array<Vec, 1> output(const Array<Vec, 1>& m) { return m; }
};

template <class F>
auto with_tile(int64_t tile, F f) {
  if (tile == 4) return f(std::integral_constant<int, 4>{});
  if (tile == 2) return f(std::integral_constant<int, 2>{});
  return f(std::integral_constant<int, 1>{});
}

inline int64_t whole_lanes(int64_t channels) { return ceil_div(channels, kLanes) * kLanes; }

// Packed weights are [out channel / kPanel][position][in channel][out channel % kPanel].
inline int64_t packed_size(int64_t tile, int64_t in_channels, int64_t out_channels) {
  const int64_t size = with_tile(tile, [](auto m) { return Winograd<m()>::kSize; });
  return size * size * whole_lanes(in_channels) * ceil_div(out_channels, kPanel) * kPanel;
}

template <int M>
void pack_panel(const PackArgs& a, int64_t panel) {
  using W = Winograd<M>;
  constexpr int N = W::kSize, kTaps = W::kTaps;
  const int64_t depth = whole_lanes(a.in_channels);
  for (int64_t k = 0; k < depth; ++k) {
    for (int64_t lane = 0; lane < kPanel; lane += kLanes) {
      const int64_t first = panel * kPanel + lane;
      float taps[kTaps][kTaps][kLanes] = {};
      for (int i = 0; k < a.in_channels && i < smaller<int64_t>(kLanes, a.out_channels - first);
           ++i) {
        const float* filter = a.weight + ((first + i) * a.in_channels + k) * kTaps * kTaps;
        for (int t = 0; t < kTaps * kTaps; ++t) taps[t / kTaps][t % kTaps][i] = filter[t];
      }
      Array<Vec, N> rows[kTaps];
      Array<Vec, kTaps> line;
      for (int y = 0; y < kTaps; ++y) {
        for (int x = 0; x < kTaps; ++x) line[x] = load(taps[y][x]);
        rows[y] = W::weight(line);
      }
      for (int x = 0; x < N; ++x) {
        for (int y = 0; y < kTaps; ++y) line[y] = rows[y][x];
        const auto column = W::weight(line);
        for (int y = 0; y < N; ++y)
          store(a.packed + (((panel * N + y) * N + x) * depth + k) * kPanel + lane, column[y]);
      }
    }
  }
}

inline void pack_weights(const PackArgs& a, const Launch& launch) {
  prefer_huge_pages(a.packed, 4 * packed_size(a.tile, a.in_channels, a.out_channels));
  parallel_for(ceil_div(a.out_channels, kPanel), launch.threads, [&](int64_t panel, int64_t) {
    with_tile(a.tile, [&](auto m) { pack_panel<m()>(a, panel); });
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
