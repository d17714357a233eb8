// The kernel apart from its binding, so that it compiles by itself in a moment.
#pragma once

#include "hamming/walk.h"

namespace advfast::hamming {

constexpr int kThreads = 128;

__global__ void __launch_bounds__(kThreads) walk_kernel(const Launch launch) {
  const int64_t task = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (task < launch.tasks()) run_task(launch, task);
}

}  // namespace advfast::hamming
