#pragma once

#include "cuda/launch.cuh"

namespace sddm::SDDM_TARGET {

template <class T>
__global__ void moments_kernel(const MomentsArgs a) {
  for_each_block(a.grid, [&](const Block& block, int64_t offset, int64_t index) {
    const T* x = static_cast<const T*>(a.x) + offset;
    const auto centre = centre_of<Walker<T>>(block, x);
    const float std = std_of<Walker<T>>(block, x, centre);
    if (threadIdx.x % kWarp) return;
    a.mean[index] = centre.mean();
    a.std[index] = std;
  });
}

inline void block_moments(const MomentsArgs& a, const Launch& launch) {
  with_type(launch, [&](auto type) {
    start_per_block(moments_kernel<Element<decltype(type)>>, a, launch);
  });
}

}  // namespace sddm::SDDM_TARGET
