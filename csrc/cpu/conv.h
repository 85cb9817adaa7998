// conv(resample(silu(norm(x)))) + bias + residual, channels-last, with no tensor in between.
//
// A task takes a cache-sized chunk of tiles. It activates and transforms their inputs, and then for
// each panel of output channels multiplies by the packed weights and transforms back.
#pragma once

#include "cpu/group_norm.h"
#include "cpu/winograd.h"

namespace sddm::SDDM_TARGET {

template <int M>
class Convolution {
  using W = Winograd<M>;
  static constexpr int N = W::kSize, kPad = W::kTaps / 2;
  static constexpr int64_t kMostTiles = M == 1 ? 96 : 48;

 public:
  Convolution(const ConvArgs& args, int64_t threads)
      : a(args),
        threads(threads),
        channels(a.first_channels + a.second_channels),
        depth(whole_lanes(channels)),
        height(resampled(a.height)),
        width(resampled(a.width)),
        tile_rows(ceil_div(height, M)),
        tile_columns(ceil_div(width, M)),
        tiles(a.images * tile_rows * tile_columns),
        chunk(chunk_size()),
        // The odd line keeps the positions out of one another's cache sets.
        input_stride(ceil_div(chunk, kRows) * kRows * depth + 16),
        product_stride(ceil_div(chunk, kRows) * kRows * kPanel + 16),
        affine(3 * depth, a.images),
        columns(N * N * depth, threads),
        inputs(N * N * input_stride, threads),
        products(N * N * product_stride, threads) {
    fold_norm();
  }

  void run() const {
    prefer_huge_pages(a.out, 4 * a.images * height * width * a.out_channels);
    const int64_t chunks = ceil_div(tiles, chunk), panels = ceil_div(a.out_channels, kPanel);
    // With too few chunks to go round, threads share a chunk's panels.
    const int64_t shares = smaller(panels, ceil_div(threads, chunks));
    parallel_for(chunks * shares, threads, [&](int64_t task, int64_t worker) {
      const int64_t first = task / shares * chunk, count = smaller(chunk, tiles - first);
      const int64_t share = task % shares;
      float *input = inputs.slice(worker), *product = products.slice(worker);
      transform_inputs(first, count, columns.slice(worker), input);
      for (int64_t panel = share * panels / shares; panel < (share + 1) * panels / shares;
           ++panel) {
        for (int position = 0; position < N * N; ++position)
          multiply_panel<kLanes>(input + position * input_stride, count,
                                 a.packed + (panel * N * N + position) * depth * kPanel, depth,
                                 product + position * product_stride, kPanel);
        write_outputs(first, count, panel, product);
      }
    });
  }

 private:
  struct Tile {
    int64_t image, top, left;
  };

  int64_t resampled(int64_t size) const {
    return a.resample == kDouble ? 2 * size : a.resample == kHalve ? size / 2 : size;
  }

  int64_t chunk_size() const {
    int64_t chunks = ceil_div(tiles, kMostTiles);
    if (chunks > 1) chunks = ceil_div(chunks, threads) * threads;
    return ceil_div(ceil_div(tiles, chunks), kRowStep) * kRowStep;
  }

  Tile tile_at(int64_t index) const {
    const int64_t row = index / tile_columns;
    return {row / tile_rows, row % tile_rows * M, index % tile_columns * M};
  }

  SDDM_INLINE void next(Tile& tile) const {
    if ((tile.left += M) < width) return;
    tile.left = 0;
    if ((tile.top += M) < height) return;
    tile.top = 0;
    ++tile.image;
  }

  // Per image, three rows of channels: the input becomes (x - mean) * gain + shift.
  void fold_norm() {
    affine.clear();
    const Buffer<float> mean(a.images * a.groups), inverse_std(a.images * a.groups);
    if (a.groups)
      group_statistics({a.first, a.second, a.first_channels, a.second_channels},
                       Parts(a.images, a.height * a.width), a.groups, a.epsilon, threads,
                       mean.slice(), inverse_std.slice());
    for (int64_t image = 0; image < a.images; ++image) {
      float* row = affine.slice(image);
      for (int64_t c = 0, i = image * channels; c < channels; ++c, ++i) {
        const int64_t group = a.groups ? i / (channels / a.groups) : 0;
        row[c] = a.groups ? mean[group] : 0;
        row[depth + c] = (a.groups ? inverse_std[group] : 1) * (a.gain ? a.gain[i] : 1);
        row[2 * depth + c] = a.shift ? a.shift[i] : 0;
      }
    }
  }

  // Calls emit(channel, column) with the activated and transformed column of N pixels at x.
  template <class Emit>
  SDDM_INLINE void read_column(const Tile& tile, int64_t x, Emit emit) const {
    const int shift = a.resample == kDouble, step = a.resample == kHalve ? 2 : 1;
    const bool silu = a.silu;
    int64_t pixel[N];  // negative in the padding
    for (int i = 0; i < N; ++i) {
      const int64_t y = tile.top - kPad + i;
      const bool inside = y >= 0 && y < height && x >= 0 && x < width;
      pixel[i] = inside
                     ? (tile.image * a.height + (y >> shift) * step) * a.width + (x >> shift) * step
                     : -1;
    }
    const float* fold = affine.slice(tile.image);
    const auto read_source = [&](const float* source, int64_t count, int64_t from) SDDM_LAMBDA {
      for (int64_t c = 0; c < count; c += kLanes) {
        const Vec mean = load(fold + from + c), gain = load(fold + depth + from + c);
        const Vec offset = load(fold + 2 * depth + from + c);
        const auto activated = [&](int64_t at) SDDM_LAMBDA {
          const float* here = source + at * count + c;
          __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(here) +
                                                           8 * step * count));
          const Vec z = (load(here, count - c) - mean) * gain + offset;
          return silu ? Math::silu(z) : z;
        };
        Array<Vec, N> d;
        SDDM_UNROLL for (int i = 0; i < N; ++i) {
          const int64_t at = pixel[i];
          if (at < 0)
            d[i] = Vec{};
          else if (step == 1)
            d[i] = activated(at);
          else
            d[i] = 0.25f * (activated(at) + activated(at + 1) + activated(at + a.width) +
                            activated(at + a.width + 1));
        }
        emit(from + c, W::input(d));
      }
    };
    // Python joins the sources itself unless the first fills whole vectors.
    read_source(a.first, a.first_channels, 0);
    read_source(a.second, a.second_channels, a.first_channels);
  }

  // Neighbouring tiles share two columns, which wait in `ring`: [channel / kLanes][x % N][y].
  void transform_inputs(int64_t first, int64_t count, float* ring, float* input) const {
    const int64_t stride = input_stride;
    Tile tile = tile_at(first);
    for (int64_t t = 0; t < count; ++t, next(tile)) {
      float* row = input + packed_index<kLanes>(t, 0, depth);
      if constexpr (M == 1) {
        read_column(tile, tile.left, [&](int64_t c, const Array<Vec, 1>& d) SDDM_LAMBDA {
          store(row + c * kRows, d[0]);
        });
        continue;
      }
      int64_t slot[N];
      for (int j = 0; j < N; ++j) slot[j] = (tile.left + j) % N * N * kLanes;
      for (int j = t == 0 || tile.left == 0 ? 0 : N - M; j < N; ++j) {
        read_column(tile, tile.left - kPad + j, [&](int64_t c, const Array<Vec, N>& d) SDDM_LAMBDA {
          SDDM_UNROLL for (int i = 0; i < N; ++i)
              store(ring + c * N * N + slot[j] + i * kLanes, d[i]);
        });
      }
      for (int64_t c = 0; c < depth; c += kLanes) {
        SDDM_UNROLL for (int i = 0; i < N; ++i) {
          Array<Vec, N> d;
          SDDM_UNROLL for (int j = 0; j < N; ++j) d[j] =
              load(ring + c * N * N + slot[j] + i * kLanes);
          d = W::input(d);
          SDDM_UNROLL for (int j = 0; j < N; ++j)
              store(row + (i * N + j) * stride + c * kRows, d[j]);
        }
      }
    }
    // The product runs over whole kRowSteps; stale bits there could be slow denormals.
    for (int64_t t = count; t % kRowStep; ++t)
      for (int position = 0; position < N * N; ++position)
        for (int64_t c = 0; c < depth; c += kLanes)
          store(input + position * stride + packed_index<kLanes>(t, c, depth), Vec{});
  }

  void write_outputs(int64_t first, int64_t count, int64_t panel, const float* product) const {
    const int64_t stride = product_stride, pitch = a.out_channels;
    const int zoom = int(a.double_residual);
    Tile tile = tile_at(first);
    for (int64_t t = 0; t < count; ++t, next(tile)) {
      const int64_t rows = height - tile.top, across = width - tile.left;
      const int64_t corner = ((tile.image * height + tile.top) * width + tile.left) * pitch;
      const int64_t coarse = width >> zoom;
      const int64_t origin =
          ((tile.image * height + tile.top) >> zoom) * coarse + (tile.left >> zoom);
      for (int64_t c = panel * kPanel; c < smaller((panel + 1) * kPanel, pitch); c += kLanes) {
        const float* m = product + t * kPanel + c % kPanel;
        Array<Vec, N> half[M];
        SDDM_UNROLL for (int j = 0; j < N; ++j) {
          Array<Vec, N> column;
          SDDM_UNROLL for (int i = 0; i < N; ++i) column[i] = load(m + (i * N + j) * stride);
          const auto reduced = W::output(column);
          SDDM_UNROLL for (int i = 0; i < M; ++i) half[i][j] = reduced[i];
        }
        const Vec bias = load(a.bias + tile.image * pitch + c, pitch - c);
        SDDM_UNROLL for (int i = 0; i < M; ++i) {
          const auto line = W::output(half[i]);
          SDDM_UNROLL for (int j = 0; j < M; ++j) {
            if (i >= rows || j >= across) continue;
            const int64_t at = corner + (i * width + j) * pitch + c;
            const int64_t from = (origin + (i >> zoom) * coarse + (j >> zoom)) * pitch + c;
            const Vec base = a.residual ? bias + load(a.residual + from, pitch - c) : bias;
            store(a.out + at, line[j] + base, pitch - c);
          }
        }
      }
    }
  }

  const ConvArgs a;
  const int64_t threads, channels, depth, height, width, tile_rows, tile_columns, tiles, chunk;
  const int64_t input_stride, product_stride;
  Buffer<float> affine, columns, inputs, products;
};

inline void conv(const ConvArgs& a, const Launch& launch) {
  with_tile(a.tile, [&](auto m) { Convolution<m()>(a, launch.threads).run(); });
}

}  // namespace sddm::SDDM_TARGET
