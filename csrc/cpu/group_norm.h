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

// The sum and the sum of squares of a few vectors of channels. They are taken in float about the
// first and merged in double, which a large mean does not disturb.
struct Sums {
  Vec pivot, first{}, second{};

  SDDM_INLINE void add(Vec x) {
    const Vec gap = x - pivot;
    first += gap;
    second += gap * gap;
  }
  // `row` has room for whole vectors, and its squares lie `apart` from its sums.
  SDDM_INLINE void merge(int64_t count, double* __restrict row, int64_t apart) const {
    using Wide = double __attribute__((vector_size(8 * kLanes), aligned(8)));
    const Wide base = __builtin_convertvector(pivot, Wide);
    const Wide gaps = __builtin_convertvector(first, Wide), sum = gaps + base * double(count);
    *reinterpret_cast<Wide*>(row) += sum;
    *reinterpret_cast<Wide*>(row + apart) +=
        __builtin_convertvector(second, Wide) + base * (sum + gaps);
  }
};

// Per image, the channels' sums and then their sums of squares.
__attribute__((noinline)) inline void channel_sums(const float* x, int64_t channels,
                                                   const Parts& parts, int64_t threads,
                                                   double* totals) {
  const int64_t apart = ceil_div(channels, kLanes) * kLanes;
  Buffer<double> table(2 * apart, parts.images * parts.count);
  table.clear();
  parts.for_each_run(threads, [&](int64_t, int64_t part, int64_t at, int64_t pixels) {
    const float* run = x + at * channels;
    for (int64_t c = 0; c < channels; c += kLanes) {
      Sums sums{load(run + c, channels - c)};
      for (int64_t p = 1; p < pixels; ++p) {
        prefetch(run, pixels * (channels + c) + p * kLanes);
        sums.add(load(run + p * channels + c, channels - c));
      }
      sums.merge(pixels, table.slice(part) + c, apart);
    }
  });
  for (int64_t row = 0; row < 2 * parts.images; ++row)
    for (int64_t c = 0; c < channels; ++c)
      totals[row * channels + c] = parts.total(table, row / 2, row % 2 * apart + c);
}

struct Source {
  const float* x;
  int64_t channels;
  const double* sums;  // null until they are known
};

// Each group's mean and 1 / sqrt(variance + epsilon), for two sources joined along the channels.
inline void group_statistics(Array<Source, 2> sources, const Parts& parts, int64_t groups,
                             double epsilon, int64_t threads, float* mean, float* inverse_std) {
  const int64_t split = sources[0].channels, channels = split + sources[1].channels;
  const int64_t members = channels / groups;
  const Buffer<double> found(2 * channels * parts.images, 2);
  for (int k = 0; k < 2; ++k) {
    if (sources[k].sums || !sources[k].channels) continue;
    channel_sums(sources[k].x, sources[k].channels, parts, threads, found.slice(k));
    sources[k].sums = found.slice(k);
  }
  for (int64_t i = 0; i < parts.images * groups; ++i) {
    double first = 0, second = 0;
    for (int64_t c = i % groups * members, end = c + members; c < end; ++c) {
      const Source& source = sources[c >= split];
      const double* sums =
          source.sums + i / groups * 2 * source.channels + (c < split ? c : c - split);
      first += sums[0];
      second += sums[source.channels];
    }
    first /= double(parts.pixels * members);
    second /= double(parts.pixels * members);
    mean[i] = float(first);
    inverse_std[i] = float(1 / sqrt(larger(0.0, second - first * first) + epsilon));
  }
}

// A value per image and group, repeated for each of the group's channels.
struct PerChannel : Buffer<float> {
  PerChannel(const float* per_group, int64_t images, int64_t channels, int64_t groups,
             float otherwise = 0)
      : Buffer<float>(images * channels) {
    const int64_t members = groups ? channels / groups : channels;
    for (int64_t i = 0; i < images * channels / members; ++i)
      for (int64_t m = 0; m < members; ++m)
        (*this)[i * members + m] = groups ? per_group[i] : otherwise;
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

// One vector of channels, through a run of pixels.
struct Strip {
  NormLanes lanes;
  int64_t index, part;           // in a table per image and channel; of the Parts
  int64_t pixels, count, pitch;  // `count` lanes or more; the pitch is that of x and out
  const float* x;
  float* out;
  int64_t joined;  // where it starts in a tensor of all the channels
};

template <class Body>
void for_each_strip(const NormArgs& a, const Parts& parts, int64_t threads, Body body) {
  const PerChannel mean(a.mean, a.images, a.channels, a.groups);
  const PerChannel inverse_std(a.inverse_std, a.images, a.channels, a.groups, 1);
  const int64_t split = a.channels - a.second_channels;  // at a whole vector, if there are two
  parts.for_each_run(threads, [&](int64_t image, int64_t part, int64_t at, int64_t pixels) {
    for (int64_t c = 0; c < a.channels; c += kLanes) {
      const int64_t i = image * a.channels + c, n = a.channels - c;
      const NormLanes lanes{load(&mean[i], n), load(&inverse_std[i], n), load(a.gain + i, n),
                            load(a.shift + i, n)};
      const bool first = c < split;
      const int64_t pitch = first ? split : a.second_channels,
                    from = at * pitch + (first ? c : c - split);
      body(Strip{lanes, i, part, pixels, n, pitch, (first ? a.x : a.second) + from,
                 (first ? a.out : a.second_gradient) + from, at * a.channels + c});
    }
  });
}

inline void norm_forward(const NormArgs& a, const Launch& launch) {
  const Parts parts(a.images, a.pixels);
  prefer_huge_pages(a.out, 4 * a.images * a.pixels * a.channels);
  group_statistics({{{a.x, a.channels}}}, parts, a.groups, a.epsilon, launch.threads, a.mean,
                   a.inverse_std);
  for_each_strip(a, parts, launch.threads, [](const Strip s) {
    for (int64_t at = 0; at < s.pixels * s.pitch; at += s.pitch)
      store(s.out + at, Math::silu(s.lanes.affine(s.lanes.normalised(load(s.x + at, s.count)))),
            s.count);
  });
}

inline void norm_backward(const NormArgs& a, const Launch& launch) {
  const Parts parts(a.images, a.pixels);
  prefer_huge_pages(a.out, 4 * a.images * a.pixels * (a.channels - a.second_channels));
  prefer_huge_pages(a.second_gradient, 4 * a.images * a.pixels * a.second_channels);
  Buffer<double> sums(2 * a.channels, a.images * parts.count);
  sums.clear();
  // With a norm, what comes through the statistics is taken off `out` in a second pass.
  for_each_strip(a, parts, launch.threads, [a, &sums](const Strip s) {
    const Vec scale = s.lanes.gain * s.lanes.inverse_std;
    const int64_t c = s.index % a.channels;
    Vec shift{}, gain{};
    for (int64_t p = 0; p < s.pixels; ++p) {
      const Vec normal = s.lanes.normalised(load(s.x + p * s.pitch, s.count));
      const Vec gradient =
          s.lanes.through_silu(normal, load(a.out_gradient + s.joined + p * a.channels, s.count));
      store(s.out + p * s.pitch, gradient * scale, s.count);
      shift += gradient;
      gain += gradient * normal;
    }
    accumulate(sums.slice(s.part) + c, shift, s.count);
    accumulate(sums.slice(s.part) + a.channels + c, gain, s.count);
  });
  for (int64_t i = 0; i < a.images * a.channels; ++i) {
    a.shift_gradient[i] = float(parts.total(sums, i / a.channels, i % a.channels));
    a.gain_gradient[i] = float(parts.total(sums, i / a.channels, a.channels + i % a.channels));
  }
  if (!a.groups) return;

  const int64_t members = a.channels / a.groups;
  Buffer<float> group_level(a.images * a.groups), group_slope(a.images * a.groups);
  group_level.clear();
  group_slope.clear();
  for (int64_t i = 0; i < a.images * a.channels; ++i) {
    group_level[i / members] += a.gain[i] * a.shift_gradient[i] / float(a.pixels * members);
    group_slope[i / members] += a.gain[i] * a.gain_gradient[i] / float(a.pixels * members);
  }
  const PerChannel levels(group_level.slice(), a.images, a.channels, a.groups);
  const PerChannel slopes(group_slope.slice(), a.images, a.channels, a.groups);
  for_each_strip(a, parts, launch.threads, [&levels, &slopes](const Strip s) {
    const Vec level = load(&levels[s.index], s.count), slope = load(&slopes[s.index], s.count);
    for (int64_t at = 0; at < s.pixels * s.pitch; at += s.pitch) {
      const Vec through = level + slope * s.lanes.normalised(load(s.x + at, s.count));
      store(s.out + at, load(s.out + at, s.count) - through * s.lanes.inverse_std, s.count);
    }
  });
}

}  // namespace sddm::SDDM_TARGET
