// What Python hands to a kernel: addresses and sizes that it has checked already.
#pragma once

#include <cstdint>

// Lists the fields that Python may set, by these names.
#define SDDM_FIELDS(...)                \
  template <class Visitor>              \
  void visit(Visitor visitor) {         \
    visitor(#__VA_ARGS__, __VA_ARGS__); \
  }

namespace sddm {

using std::int64_t;

constexpr int kMaxVectors = 8;  // the drift and seven pulls

enum DataType : int64_t { kFloat32, kFloat16, kBFloat16 };
enum Form : int64_t { kNoManifold, kMeans, kMoments };
enum Resample : int64_t { kKeepSize, kDouble, kHalve };

struct Launch {
  int64_t threads;  // CPU
  int64_t device;   // CUDA
  void* stream;     // CUDA
  int64_t type;     // a DataType; the CPU takes float32 alone
};

// Contiguous planes, each cut into rows x columns blocks.
struct Grid {
  int64_t images, channels, height, width, rows, columns;
};

struct MomentsArgs {
  Grid grid;
  const void* x;
  float *mean, *std;
  SDDM_FIELDS(grid, x, mean, std)
};

struct ProjectArgs {
  Grid grid;
  const void *x, *v;
  void *tangent, *normal;
  SDDM_FIELDS(grid, x, v, tangent, normal)
};

struct RestrictArgs {
  Grid grid;
  const void* x;
  const float *mean, *std;
  void* out;
  SDDM_FIELDS(grid, x, mean, std, out)
};

struct MinNormArgs {
  int64_t problems, vectors;
  const double* gram;
  double* weights;
  SDDM_FIELDS(problems, vectors, gram, weights)
};

struct NoiseArgs {
  Grid grid;
  const std::uint64_t* keys;
  int64_t timestep, stream;
  float* out;
  SDDM_FIELDS(grid, keys, timestep, stream, out)
};

// One row of the coefficient table; sddm_fast/ops/coefficients.py explains the columns.
struct Coefficients {
  float clean_x, clean_output, clip_low, clip_high, drift_clean, drift_x;
  float keep_x, keep_normal, step_size, sigma, sigma_slope;
  float mean_scale, variance_scale, variance_floor, timestep;
  float ratios[kMaxVectors - 1];
};

struct Pulls {
  const void* at[kMaxVectors - 1];
};

struct StepArgs {
  Grid grid;
  int64_t form, min_norm, pull_count;
  const Coefficients* row;
  const void *x, *output;
  Pulls pulls;
  const float *source_mean, *source_std;
  const void* noise;          // or null
  const std::uint64_t* keys;  // or null; with neither, there is no noise
  const void* variance;       // or null
  void* out;
  float* statistics;  // per plane: tangent norm, normal norm, alignment, then the weights
  float* workspace;   // CUDA's
  SDDM_FIELDS(grid, form, min_norm, pull_count, row, x, output, pulls, source_mean, source_std,
              noise, keys, variance, out, statistics, workspace)
};

struct FeatureArgs {
  Grid grid;
  int64_t filter_count;
  const float *x, *filters, *bias;
  float *mean, *std;  // read when there is a pull to compute, written otherwise
  float* pull;        // or null
  SDDM_FIELDS(grid, filter_count, x, filters, bias, mean, std, pull)
};

// Channels-last activations, joined along the channels.
struct Joined {
  const float *first, *second;
  int64_t first_channels, second_channels;
};

struct NormArgs {
  int64_t images, pixels, channels, groups;
  double epsilon;
  const float *x, *gain, *shift;
  float *mean, *inverse_std;  // per image and group: written forward, read backward
  const float* out_gradient;  // backward only
  float* out;                 // backward: the gradient of x
  float *gain_gradient, *shift_gradient;
  SDDM_FIELDS(images, pixels, channels, groups, epsilon, x, gain, shift, mean, inverse_std,
              out_gradient, out, gain_gradient, shift_gradient)
};

struct PackArgs {
  int64_t tile, in_channels, out_channels;
  const float* weight;
  float* packed;
  SDDM_FIELDS(tile, in_channels, out_channels, weight, packed)
};

struct ConvArgs {
  int64_t tile;                   // 4 or 2 for Winograd's 3x3, 1 for a 1x1 convolution
  int64_t images, height, width;  // of the input
  const float *first, *second;    // joined along the channels
  int64_t first_channels, second_channels;
  int64_t groups;  // 0 for no norm
  double epsilon;
  const float *gain, *shift;  // per image and channel, or null
  int64_t silu, resample, out_channels;
  const float *packed, *bias;  // the bias is per image and channel
  const float* residual;       // or null; it may be `out` itself
  int64_t double_residual;     // the residual is half the size, and each pixel serves four
  float* out;
  SDDM_FIELDS(tile, images, height, width, first, second, first_channels, second_channels, groups,
              epsilon, gain, shift, silu, resample, out_channels, packed, bias, residual,
              double_residual, out)
};

template <class Args>
using Kernel = void (*)(const Args&, const Launch&);

// One target's kernels. Those that it lacks are null.
struct Kernels {
  Kernel<MomentsArgs> block_moments;
  Kernel<ProjectArgs> project;
  Kernel<RestrictArgs> restrict_blocks;
  Kernel<MinNormArgs> min_norm;
  Kernel<NoiseArgs> noise;
  Kernel<StepArgs> step;
  Kernel<FeatureArgs> features;
  Kernel<NormArgs> norm_forward, norm_backward;
  Kernel<PackArgs> pack_weights;
  Kernel<ConvArgs> conv;
  int64_t (*packed_size)(int64_t tile, int64_t in_channels, int64_t out_channels);
  std::uint64_t (*checksum)(const std::uint32_t* words, int64_t count, int64_t threads);
};

}  // namespace sddm
