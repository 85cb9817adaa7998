#define SDDM_TARGET cuda

#include "cuda/min_norm.cuh"
#include "cuda/moments.cuh"
#include "cuda/noise.cuh"
#include "cuda/project.cuh"
#include "cuda/restrict.cuh"
#include "cuda/step.cuh"

namespace sddm::cuda {

extern const Kernels kernels = {block_moments, project, restrict_blocks, min_norm, noise, step};

}  // namespace sddm::cuda
