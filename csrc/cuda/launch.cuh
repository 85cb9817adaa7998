// Launches on the caller's device and stream, and turns every error into an exception.
#pragma once

#include <stdexcept>
#include <string>

#include "cuda/walker.cuh"

namespace sddm::SDDM_TARGET {

constexpr int kThreads = 128;  // a 256-px RGB image then has a thread block for every SM

inline void check(cudaError_t error) {
  if (error != cudaSuccess)
    throw std::runtime_error(std::string("sddm_fast CUDA kernel: ") + cudaGetErrorString(error));
}

class OnDevice {
 public:
  explicit OnDevice(int device) {
    check(cudaGetDevice(&before_));
    check(cudaSetDevice(device));
  }
  ~OnDevice() { cudaSetDevice(before_); }

 private:
  int before_;
};

// Kernels loop over their work, so the grid may be smaller than `groups`.
template <class Args>
void start(void (*kernel)(Args), int64_t groups, int threads, const Args& args, const Launch& l) {
  const OnDevice device(int(l.device));
  cudaLaunchConfig_t config{};
  config.gridDim.x = unsigned(groups < (1 << 20) ? groups : 1 << 20);
  config.blockDim.x = threads;
  config.gridDim.y = config.gridDim.z = config.blockDim.y = config.blockDim.z = 1;
  config.stream = static_cast<cudaStream_t>(l.stream);
  check(cudaLaunchKernelEx(&config, kernel, args));
}

template <class Args>
void start_per_block(void (*kernel)(Args), const Args& args, const Launch& launch) {
  const Grid& g = args.grid;
  const int64_t blocks = g.images * g.channels * g.rows * g.columns, warps = kThreads / kWarp;
  start(kernel, (blocks + warps - 1) / warps, kThreads, args, launch);
}

// Calls f with a null pointer to the launch's element type.
template <class F>
void with_type(const Launch& launch, F f) {
  if (launch.type == kFloat16) return f(static_cast<__half*>(nullptr));
  if (launch.type == kBFloat16) return f(static_cast<__nv_bfloat16*>(nullptr));
  f(static_cast<float*>(nullptr));
}

template <class Pointer>
using Element = std::remove_pointer_t<Pointer>;

}  // namespace sddm::SDDM_TARGET
