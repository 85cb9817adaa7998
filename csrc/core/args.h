// What Python hands to a kernel: addresses and sizes that it has checked already.
// sddm_fast/ops/native.py passes the fields of each struct in the order declared here.
#pragma once

#include <cstdint>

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
};

struct ProjectArgs {
  Grid grid;
  const void *x, *v;
  void *tangent, *normal;
};

struct RestrictArgs {
  Grid grid;
  const void* x;
  const float *mean, *std;
  void* out;
};

struct MinNormArgs {
  int64_t problems, vectors;
  const double* gram;
  double* weights;
};

struct NoiseArgs {
  Grid grid;
  const std::uint64_t* keys;
  int64_t timestep, stream;
  float* out;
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
};

struct FeatureArgs {
  Grid grid;
  int64_t filter_count;
  const float *x, *filters, *bias;
  float *mean, *std;  // read when there is a pull to compute, written otherwise
  float* pull;        // or null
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
};

struct PackArgs {
  int64_t tile, in_channels, out_channels;
  const float* weight;
  float* packed;
};

struct ConvArgs {
  int64_t tile;                   // 4 or 2 for Winograd's 3x3, 1 for a 1x1 convolution
  int64_t images, height, width;  // of the input
  Joined x;
  int64_t groups;  // 0 for no norm
  double epsilon;
  const float *gain, *shift;  // per image and channel, or null
  int64_t silu, resample, out_channels;
  const float *packed, *bias;  // the bias is per image and channel
  const float* residual;       // or null; it may be `out` itself
  int64_t double_residual;     // the residual is half the size, and each pixel serves four
  float* out;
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
