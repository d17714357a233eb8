// The width of a SIMD register at the level being compiled.
#pragma once

// State stays in registers only if the loop that uses it is inlined.
#define ADVFAST_INLINE inline __attribute__((always_inline))

namespace advfast {

// In 32-bit values. A constant has internal linkage, so each level has its own.
#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

}  // namespace advfast
