// One SIMD register of floats at the level being compiled.
#pragma once

#include <cstdint>
#include <cstring>

#include "lanes.h"

namespace advfast {
namespace {

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Mask = int32_t __attribute__((vector_size(4 * kLanes)));

inline Floats splat(float value) { return value - Floats{}; }

inline Floats load(const float* from) {
  Floats value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

inline void store(float* to, Floats value) { std::memcpy(to, &value, sizeof value); }

inline float sum(Floats value) {
  float total = 0;
#pragma omp simd reduction(+ : total)
  for (int lane = 0; lane < kLanes; ++lane) total += value[lane];
  return total;
}

}  // namespace
}  // namespace advfast
