// The Python module. It takes raw addresses and includes no torch header, so one build serves every
// torch release. All checking is done in Python, before the call.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "core/args.h"

namespace sddm {

namespace baseline {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}
namespace cuda {
extern const Kernels kernels;
}

namespace {

namespace py = pybind11;

// The kinds of field: Address, Int, double, and these groups of them.
using Address = std::uintptr_t;
using Int = int64_t;
using GridFields = std::array<Int, 6>;
using PullFields = std::array<Address, kMaxVectors - 1>;
using LaunchFields = std::tuple<Int, Int, Address, Int>;

struct Pointer {
  Address address;
  template <class T>
  operator T*() const {
    return reinterpret_cast<T*>(address);
  }
};

Pointer field(Address address) { return {address}; }
Int field(Int value) { return value; }
double field(double value) { return value; }
Grid field(const GridFields& f) { return {f[0], f[1], f[2], f[3], f[4], f[5]}; }
Pulls field(const PullFields& addresses) {
  Pulls pulls;
  for (int k = 0; k < kMaxVectors - 1; ++k) pulls.at[k] = field(addresses[k]);
  return pulls;
}

template <class... Fields, class Args>
void bind(py::class_<Kernels>& target, const char* name, Kernel<Args> Kernels::* kernel) {
  target.def(
      name,
      [kernel](const Kernels& self, const LaunchFields& launch, Fields... fields) {
        if (!(self.*kernel)) throw std::invalid_argument("this target has no such kernel");
        const auto [threads, device, stream, type] = launch;
        (self.*kernel)(Args{field(fields)...}, Launch{threads, device, field(stream), type});
      },
      py::call_guard<py::gil_scoped_release>());
}

// The instruction sets that this processor has, best first, and CUDA if it was built.
py::dict available_targets() {
  py::dict targets;
#ifdef SDDM_WITH_X86
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
    targets["avx512"] = Kernels(avx512::kernels);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    targets["avx2"] = Kernels(avx2::kernels);
#endif
#ifndef SDDM_WITHOUT_CPU
  targets["baseline"] = Kernels(baseline::kernels);
#endif
#ifdef SDDM_WITH_CUDA
  targets["cuda"] = Kernels(cuda::kernels);
#endif
  return targets;
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  using A = Address;
  py::class_<Kernels> target(module, "Kernels", py::module_local());
  bind<GridFields, A, A, A>(target, "block_moments", &Kernels::block_moments);
  bind<GridFields, A, A, A, A>(target, "project", &Kernels::project);
  bind<GridFields, A, A, A, A>(target, "restrict", &Kernels::restrict_blocks);
  bind<Int, Int, A, A>(target, "min_norm", &Kernels::min_norm);
  bind<GridFields, A, Int, Int, A>(target, "noise", &Kernels::noise);
  bind<GridFields, Int, Int, Int, A, A, A, PullFields, A, A, A, A, A, A, A>(target, "step",
                                                                            &Kernels::step);
  bind<GridFields, Int, A, A, A, A, A, A>(target, "features", &Kernels::features);
  bind<Int, Int, Int, Int, double, A, A, A, A, A, A, A, A, A>(target, "norm_forward",
                                                              &Kernels::norm_forward);
  bind<Int, Int, Int, Int, double, A, A, A, A, A, A, A, A, A>(target, "norm_backward",
                                                              &Kernels::norm_backward);
  bind<Int, Int, Int, A, A>(target, "pack_weights", &Kernels::pack_weights);
  bind<Int, Int, Int, Int, A, A, Int, Int, Int, double, A, A, Int, Int, Int, A, A, A, Int, A>(
      target, "conv", &Kernels::conv);
  target.def("packed_size", [](const Kernels& self, Int tile, Int in_channels, Int out_channels) {
    return self.packed_size(tile, in_channels, out_channels);
  });
  target.def("checksum", [](const Kernels& self, Address words, Int count, Int threads) {
    return self.checksum(field(words), count, threads);
  });
  module.attr("targets") = available_targets();
}

}  // namespace sddm
