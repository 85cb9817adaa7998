// Channels-last silu(gain * group_norm(x) + shift), with a gain and shift per image and channel.
#pragma once

#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace sddm::SDDM_TARGET {

// Cuts each image into parts of pixels for the threads. The cut depends on the image alone, so
// sums come out the same for any batch and thread count.
struct Parts {
  static constexpr int64_t kRun = 32;  // pixels that stay in the nearest cache
  int64_t images, pixels, size, count;

  Parts(int64_t images, int64_t pixels)
      : images(images),
        pixels(pixels),
        size(larger<int64_t>(4 * kRun, ceil_div(pixels, 64 * kRun) * kRun)),
        count(ceil_div(pixels, size)) {}

  // Calls body(image, part, first pixel in the batch, pixel count) for each run of each part.
  template <class Body>
  void for_each_run(int64_t threads, Body body) const {
    parallel_for(images * count, threads, [&](int64_t part, int64_t) {
      const int64_t image = part / count, from = part % count * size;
      const int64_t to = smaller(from + size, pixels);
      for (int64_t at = from; at < to; at += kRun)
        body(image, part, image * pixels + at, smaller(kRun, to - at));
    });
  }

  // The total, over an image's parts, of one column of a table with a row per part.
  double total(const Buffer<double>& table, int64_t image, int64_t column) const {
    double sum = 0;
    for (int64_t part = 0; part < count; ++part) sum += table.slice(image * count + part)[column];
    return sum;
  }
};

SDDM_INLINE void accumulate(double* sums, Vec x, int64_t count) {
  if (count >= kLanes) {
    for (int i = 0; i < kLanes; ++i) sums[i] += x[i];
  } else {
    for (int i = 0; i < count; ++i) sums[i] += x[i];
  }
}

// Each group's mean and 1 / sqrt(variance + epsilon). A run is summed in float about its own first
// pixel and merged in double, which a large mean does not disturb.
inline void group_statistics(const Joined& x, const Parts& parts, int64_t groups, double epsilon,
                             int64_t threads, float* mean, float* inverse_std) {
  const int64_t channels = x.first_channels + x.second_channels, members = channels / groups;
  Buffer<double> sums(2 * channels, parts.images * parts.count);
  sums.clear();
  const auto add_run = [&](const float* run, int64_t width, int64_t pixels, double* row) {
    for (int64_t c = 0; c < width; c += kLanes) {
      const Vec pivot = load(run + c, width - c);
      Vec first{}, second{};
      for (int64_t p = 1; p < pixels; ++p) {
        const float* here = run + p * width + c;
        __builtin_prefetch(reinterpret_cast<const char*>(reinterpret_cast<std::uintptr_t>(run) +
                                                         4 * (pixels * (width + c) + p * kLanes)));
        const Vec gap = load(here, width - c) - pivot;
        first += gap;
        second += gap * gap;
      }
      for (int i = 0; i < smaller<int64_t>(kLanes, width - c); ++i) {
        const double base = pivot[i], sum = first[i] + base * pixels;
        row[c + i] += sum;
        row[channels + c + i] += second[i] + base * (sum + first[i]);
      }
    }
  };
  parts.for_each_run(threads, [&](int64_t, int64_t part, int64_t at, int64_t pixels) {
    double* row = sums.slice(part);
    add_run(x.first + at * x.first_channels, x.first_channels, pixels, row);
    if (x.second)
      add_run(x.second + at * x.second_channels, x.second_channels, pixels, row + x.first_channels);
  });
  for (int64_t i = 0; i < parts.images * groups; ++i) {
    double first = 0, second = 0;
    for (int64_t c = i % groups * members; c < (i % groups + 1) * members; ++c) {
      first += parts.total(sums, i / groups, c) / double(parts.pixels * members);
      second += parts.total(sums, i / groups, channels + c) / double(parts.pixels * members);
    }
    mean[i] = float(first);
    inverse_std[i] = float(1 / sqrt(larger(0.0, second - first * first) + epsilon));
  }
}

// A value per image and group, repeated for each of the group's channels.
struct PerChannel : Buffer<float> {
  PerChannel(const float* per_group, int64_t images, int64_t channels, int64_t groups)
      : Buffer<float>(images * channels) {
    const int64_t members = channels / groups;
    for (int64_t i = 0; i < images * groups; ++i)
      for (int64_t m = 0; m < members; ++m) (*this)[i * members + m] = per_group[i];
  }
};

// What both directions know of a vector of channels of one image.
struct NormLanes {
  Vec mean, inverse_std, gain, shift;
  SDDM_INLINE Vec normalised(Vec x) const { return (x - mean) * inverse_std; }
  SDDM_INLINE Vec affine(Vec normal) const { return normal * gain + shift; }
  SDDM_INLINE Vec through_silu(Vec normal, Vec gradient) const {
    const Vec z = affine(normal), s = Math::sigmoid(z);
    return gradient * s * (1.0f + z * (1.0f - s));
  }
};

// Calls body(lanes, index in a per-channel table, part, first element, end, lane count).
template <class Body>
void for_each_norm_strip(const NormArgs& a, const Parts& parts, int64_t threads, Body body) {
  const PerChannel mean(a.mean, a.images, a.channels, a.groups);
  const PerChannel inverse_std(a.inverse_std, a.images, a.channels, a.groups);
  parts.for_each_run(threads, [&](int64_t image, int64_t part, int64_t at, int64_t pixels) {
    for (int64_t c = 0; c < a.channels; c += kLanes) {
      const int64_t i = image * a.channels + c, n = a.channels - c;
      const NormLanes lanes{load(&mean[i], n), load(&inverse_std[i], n), load(a.gain + i, n),
                            load(a.shift + i, n)};
      body(lanes, i, part, at * a.channels + c, (at + pixels) * a.channels, n);
    }
  });
}

inline void norm_forward(const NormArgs& a, const Launch& launch) {
  const Parts parts(a.images, a.pixels);
  prefer_huge_pages(a.out, 4 * a.images * a.pixels * a.channels);
  group_statistics({a.x, nullptr, a.channels, 0}, parts, a.groups, a.epsilon, launch.threads,
                   a.mean, a.inverse_std);
  for_each_norm_strip(
      a, parts, launch.threads,
      [a](const NormLanes lanes, int64_t, int64_t, int64_t at, int64_t end, int64_t n) {
        for (; at < end; at += a.channels)
          store(a.out + at, Math::silu(lanes.affine(lanes.normalised(load(a.x + at, n)))), n);
      });
}

inline void norm_backward(const NormArgs& a, const Launch& launch) {
  const Parts parts(a.images, a.pixels);
  prefer_huge_pages(a.out, 4 * a.images * a.pixels * a.channels);
  Buffer<double> sums(2 * a.channels, a.images * parts.count);
  sums.clear();
  // The gradient before the SiLU waits in `out` for the second pass.
  for_each_norm_strip(a, parts, launch.threads,
                      [a, &sums](const NormLanes lanes, int64_t i, int64_t part, int64_t at,
                                 int64_t end, int64_t n) {
                        Vec shift{}, gain{};
                        for (; at < end; at += a.channels) {
                          const Vec normal = lanes.normalised(load(a.x + at, n));
                          const Vec gradient =
                              lanes.through_silu(normal, load(a.out_gradient + at, n));
                          store(a.out + at, gradient, n);
                          shift += gradient;
                          gain += gradient * normal;
                        }
                        accumulate(sums.slice(part) + i % a.channels, shift, n);
                        accumulate(sums.slice(part) + a.channels + i % a.channels, gain, n);
                      });

  const int64_t members = a.channels / a.groups;
  Buffer<float> group_level(a.images * a.groups), group_slope(a.images * a.groups);
  group_level.clear();
  group_slope.clear();
  for (int64_t i = 0; i < a.images * a.channels; ++i) {
    a.shift_gradient[i] = float(parts.total(sums, i / a.channels, i % a.channels));
    a.gain_gradient[i] = float(parts.total(sums, i / a.channels, a.channels + i % a.channels));
    group_level[i / members] += a.gain[i] * a.shift_gradient[i] / float(a.pixels * members);
    group_slope[i / members] += a.gain[i] * a.gain_gradient[i] / float(a.pixels * members);
  }
  const PerChannel levels(group_level.slice(), a.images, a.channels, a.groups);
  const PerChannel slopes(group_slope.slice(), a.images, a.channels, a.groups);
  for_each_norm_strip(
      a, parts, launch.threads,
      [a, &levels, &slopes](const NormLanes lanes, int64_t i, int64_t, int64_t at, int64_t end,
                            int64_t n) {
        const Vec level = load(&levels[i], n), slope = load(&slopes[i], n);
        for (; at < end; at += a.channels) {
          const Vec through_statistics = level + slope * lanes.normalised(load(a.x + at, n));
          store(a.out + at,
                (load(a.out + at, n) * lanes.gain - through_statistics) * lanes.inverse_std, n);
        }
      });
}

}  // namespace sddm::SDDM_TARGET
