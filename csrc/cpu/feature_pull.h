// The feature energy, a piece of a block at a time: the feature map never leaves the cache.
//
// With a piece's 3x3 patches as the columns of P, the features are relu(W P + b). The energy's
// gradient in a feature is affine in it, with two factors that the block's moments give, and
// W^T takes that back to the patches.
#pragma once

#include "cpu/gemm.h"
#include "cpu/walker.h"

namespace sddm::SDDM_TARGET {

class FeatureEnergy {
 public:
  FeatureEnergy(const FeatureArgs& args, int64_t workers)
      : a(args),
        taps(9 * a.grid.channels),
        weights(a.filter_count * taps),
        patches(taps * kPiece, workers),
        features(a.filter_count * kPiece, workers),
        moments(a.filter_count, workers) {
    patches.clear();
    for (int64_t f = 0; f < a.filter_count; ++f) {
      for (int64_t t = 0; t < taps; ++t) {
        // Taps run over the kernel's rows, its columns, then the channels.
        const float weight = a.filters[f * taps + t % a.grid.channels * 9 + t / a.grid.channels];
        weights[f * taps + t] = weight;
      }
    }
  }

  void run_block(int64_t image, int64_t row, int64_t column, int64_t worker) const {
    const Grid& g = a.grid;
    const Block block = block_at(g, row, column);
    const int64_t offset = image * g.channels * g.height * g.width;
    const Piece s{patches.slice(worker), features.slice(worker), moments.slice(worker)};
    for (int64_t f = 0; f < a.filter_count; ++f) s.moments[f] = {};
    for (int64_t first = 0; first < block.count(); first += kPiece) {
      activate(s, a.x + offset, block, first);
      add_moments(s, first, smaller(kPiece, block.count() - first));
    }
    for (int64_t f = 0; f < a.filter_count; ++f) {
      Moments& m = s.moments[f];
      const int64_t at = ((image * a.filter_count + f) * g.rows + row) * g.columns + column;
      const float std = standard_deviation(float(m.squares), block.count());
      if (!a.pull) {
        a.mean[at] = float(m.mean);
        a.std[at] = std;
        continue;
      }
      const float ratio = a.std[at] / std;
      const float variance = float(m.squares) / float(block.count() - 1);
      m.slope = -2 * (1 - ratio) * (1 - ratio + ratio * variance / (std * std));
      m.level = -2 * float(m.mean - a.mean[at]);
    }
    if (!a.pull) return;
    for (int64_t first = 0; first < block.count(); first += kPiece) {
      if (block.count() > kPiece) activate(s, a.x + offset, block, first);
      pull_back(s, a.pull + offset, block, first);
    }
  }

 private:
  static constexpr int64_t kPiece = 512;  // pixels

  struct Moments {
    double mean, squares;
    float slope, level;  // the pull on an active feature is slope * (feature - mean) + level
  };

  // Patches and features are stored as [pixel / kPanel][row][pixel % kPanel].
  struct Piece {
    float *patches, *features;
    Moments* moments;
  };

  static SDDM_INLINE float* cell(float* matrix, int64_t rows, int64_t row, int64_t pixel) {
    return matrix + ((pixel & -kPanel) * rows + row * kPanel) + (pixel & (kPanel - 1));
  }

  static SDDM_INLINE int64_t reflect(int64_t i, int64_t size) {
    return i < 0 ? 1 : i < size ? i : size - 2;
  }

  // Calls f(cells of the patch matrix, offset of their pixels in the image, count <= kLanes).
  template <class F>
  SDDM_INLINE void for_each_run(float* matrix, const Block& b, int64_t first, F f) const {
    const int64_t height = a.grid.height, width = a.grid.width, channels = a.grid.channels;
    const int64_t pixels = smaller(kPiece, b.count() - first), plane = height * width;
    int64_t y = b.top + first / b.width, x = b.left + first % b.width;
    for (int64_t pixel = 0; pixel < pixels;) {
      const int64_t count =
          smaller(smaller(b.left + b.width - x, pixels - pixel), kLanes - pixel % kLanes);
      float* cells = cell(matrix, taps, 0, pixel);
      for (int dy = -1; dy <= 1; ++dy) {
        const int64_t line = reflect(y + dy, height) * width;
        for (int dx = -1; dx <= 1; ++dx) {
          const bool inside = x + dx >= 0 && x + dx + count <= width;
          for (int64_t c = 0; c < channels; ++c, cells += kPanel) {
            if (inside)
              f(cells, c * plane + line + x + dx, count);
            else
              for (int i = 0; i < count; ++i)
                f(cells + i, c * plane + line + reflect(x + dx + i, width), 1);
          }
        }
      }
      pixel += count;
      x += count;
      if (x == b.left + b.width) x = b.left, ++y;
    }
  }

  // Leaves W P in the features; their readers add the bias and take the ReLU.
  void activate(const Piece& s, const float* x, const Block& block, int64_t first) const {
    for_each_run(s.patches, block, first, [&](float* cells, int64_t at, int64_t count) SDDM_LAMBDA {
      if (count == 1)
        *cells = x[at];
      else
        store(cells, load(x + at, count), count);
    });
    for (int64_t pixel = 0; pixel < smaller(kPiece, block.count() - first); pixel += kPanel)
      multiply({weights.slice(), taps, 1, a.filter_count, taps, cell(s.patches, taps, 0, pixel),
                kPanel, cell(s.features, a.filter_count, 0, pixel), kPanel});
  }

  // Merges a piece into the moments of the `seen` pixels before it (Chan et al.).
  void add_moments(const Piece& s, int64_t seen, int64_t pixels) const {
    const int64_t rows = a.filter_count, whole = pixels & -kLanes;
    const double share = double(pixels) / double(seen + pixels);
    for (int64_t f = 0; f < a.filter_count; ++f) {
      const float bias = a.bias[f];
      const auto sum_of = [&](auto term) SDDM_LAMBDA {
        const auto at = [&](int64_t pixel) SDDM_LAMBDA {
          const Vec sum = load(cell(s.features, rows, f, pixel)) + bias;
          return term(keep(~(sum < 0.0f), sum));
        };
        Vec sum = whole < pixels ? keep(first_lanes(pixels - whole), at(whole)) : Vec{};
        for (int64_t pixel = 0; pixel < whole; pixel += kLanes) sum += at(pixel);
        return total(sum);
      };
      const float mean = sum_of([](Vec v) { return v; }) / float(pixels);
      const float squares = sum_of([mean](Vec v) { return (v - mean) * (v - mean); });
      Moments& m = s.moments[f];
      const double gap = mean - m.mean;
      m.mean += gap * share;
      m.squares += squares + gap * gap * share * double(seen);
    }
  }

  void pull_back(const Piece& s, float* pull, const Block& block, int64_t first) const {
    for (int64_t pixel = 0; pixel < smaller(kPiece, block.count() - first); pixel += kPanel) {
      float* panel = cell(s.features, a.filter_count, 0, pixel);
      for (int64_t f = 0; f < a.filter_count; ++f) {
        const Moments m = s.moments[f];
        const float bias = a.bias[f];
        for (float* p = panel + f * kPanel; p < panel + (f + 1) * kPanel; p += kLanes) {
          const Vec feature = load(p) + bias;
          store(p, keep(~(feature <= 0.0f), (feature - float(m.mean)) * m.slope + m.level));
        }
      }
      multiply({weights.slice(), 1, taps, taps, a.filter_count, panel, kPanel,
                cell(s.patches, taps, 0, pixel), kPanel});
    }
    for_each_run(s.patches, block, first, [&](float* cells, int64_t at, int64_t count) SDDM_LAMBDA {
      if (count == 1)
        pull[at] += *cells;
      else
        store(pull + at, load(pull + at, count) + load(cells, count), count);
    });
  }

  const FeatureArgs a;
  const int64_t taps;
  Buffer<float> weights, patches, features;
  Buffer<Moments> moments;
};

inline void features(const FeatureArgs& a, const Launch& launch) {
  const Grid& g = a.grid;
  const FeatureEnergy energy(a, launch.threads);
  const int64_t plane = g.height * g.width;
  if (a.pull) {
    parallel_for(g.images * g.channels, launch.threads,
                 [&](int64_t i, int64_t) { std::memset(a.pull + i * plane, 0, 4 * plane); });
  }
  // A band adds to a row of each neighbour, so bands that run together are three apart.
  for (int64_t phase = 0; phase < smaller<int64_t>(3, g.rows); ++phase) {
    const int64_t bands = ceil_div(g.rows - phase, 3);
    parallel_for(g.images * bands, launch.threads, [&](int64_t task, int64_t worker) {
      for (int64_t column = 0; column < g.columns; ++column)
        energy.run_block(task / bands, task % bands * 3 + phase, column, worker);
    });
  }
}

}  // namespace sddm::SDDM_TARGET
