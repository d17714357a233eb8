// The advfast._cuda module: the pass that depends on order, one thread per query and chunk.
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "bind/hamming_launch.h"
#include "hamming/cuda.cuh"

namespace advfast::hamming {
namespace {

void run_on_device(const Launch& launch, uintptr_t stream) {
  if (launch.tasks() == 0) return;
  const auto blocks = static_cast<unsigned>((launch.tasks() - 1) / kThreads + 1);
  walk_kernel<<<blocks, kThreads, 0, reinterpret_cast<cudaStream_t>(stream)>>>(launch);
  if (const cudaError_t error = cudaGetLastError())
    throw std::runtime_error(std::string("Hamming kernel: ") + cudaGetErrorString(error));
}

// False where the driver is too old for this build, or the build has no code for the device.
bool usable() {
  cudaFuncAttributes attributes;
  const bool found = cudaFuncGetAttributes(&attributes, walk_kernel) == cudaSuccess;
  cudaGetLastError();
  return found;
}

}  // namespace
}  // namespace advfast::hamming

PYBIND11_MODULE(_cuda, module) {
  module.def("usable", &advfast::hamming::usable);
  advfast::hamming::bind_launch(module, &advfast::hamming::run_on_device);
}
