// Just enough of CUDA to run the real kernels on host threads. Every CUDA thread is a thread of its
// own, so a missing barrier is a real race; thread blocks run in turn.
#pragma once

#include <barrier>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <thread>
#include <vector>

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

struct dim3 {
  unsigned x, y, z;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
using cudaStream_t = struct Stream*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

struct HostWarp {
  std::barrier<> barrier{32};
  float slots[2][32];
};

inline thread_local dim3 threadIdx, blockIdx;
inline dim3 blockDim, gridDim;
inline thread_local HostWarp* this_warp;
inline thread_local int shuffles;
inline std::barrier<>* this_block;

inline void __syncthreads() { this_block->arrive_and_wait(); }

inline float __shfl_xor_sync(unsigned, float value, int distance) {
  float* slots = this_warp->slots[shuffles++ % 2];
  slots[threadIdx.x % 32] = value;
  this_warp->barrier.arrive_and_wait();
  return slots[threadIdx.x % 32 ^ distance];
}

inline unsigned __umulhi(unsigned a, unsigned b) { return std::uint64_t(a) * b >> 32; }

inline void sincospif(float x, float* sine, float* cosine) {
  *sine = std::sin(M_PI * x);
  *cosine = std::cos(M_PI * x);
}

inline cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration"; }

template <class Args>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Args),
                               const Args& args) {
  gridDim = config->gridDim;
  blockDim = config->blockDim;
  if (!gridDim.x || blockDim.x > 1024 || blockDim.x % 32) return cudaErrorInvalidConfiguration;
  std::barrier<> block(blockDim.x);
  std::deque<HostWarp> warps(blockDim.x / 32);
  this_block = &block;
  std::vector<std::jthread> threads;
  for (unsigned thread = 0; thread < blockDim.x; ++thread) {
    threads.emplace_back([&, thread] {
      threadIdx.x = thread;
      this_warp = &warps[thread / 32];
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
        kernel(args);
        block.arrive_and_wait();
      }
    });
  }
  return cudaSuccess;
}
