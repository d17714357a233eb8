// SIMD levels. Each csrc/*.cpp is compiled once per level and instantiates its entry points,
// `template <Level> void kernel(...)`, for kLevel alone. Bindings pick one with ADVFAST_DISPATCH.
#pragma once

namespace advfast {

enum class Level { portable, avx2, avx512 };

// The best level that the CPU has, or the cap if that is lower.
Level active_level();

#ifdef ADVFAST_LEVEL
constexpr Level kLevel = Level::ADVFAST_LEVEL;
#endif

}  // namespace advfast

#ifdef __x86_64__
#define ADVFAST_DISPATCH(kernel)                             \
  (active_level() == Level::avx512 ? &kernel<Level::avx512> \
   : active_level() == Level::avx2 ? &kernel<Level::avx2>   \
                                   : &kernel<Level::portable>)
#else
#define ADVFAST_DISPATCH(kernel) (&kernel<Level::portable>)
#endif
