// SIMD levels. A kernel's source is compiled once per level and instantiates its entry points,
// `template <Level> void kernel(...)`, for kLevel alone. Bindings pick one with ADVFAST_DISPATCH.
#pragma once

namespace advfast {

enum class Level { portable, avx2, avx512 };

// The best level that the CPU has, or the cap if that is lower.
Level active_level();

#ifdef ADVFAST_LEVEL
constexpr Level kLevel = Level::ADVFAST_LEVEL;
#endif

#ifdef ADVFAST_TOP_LEVEL
// `level`, or the highest that this build has if that is lower.
constexpr Level built(Level level) {
  return level < Level::ADVFAST_TOP_LEVEL ? level : Level::ADVFAST_TOP_LEVEL;
}
#endif

}  // namespace advfast

#define ADVFAST_DISPATCH(kernel)                                    \
  (active_level() == Level::avx512 ? &kernel<built(Level::avx512)> \
   : active_level() == Level::avx2 ? &kernel<built(Level::avx2)>   \
                                   : &kernel<Level::portable>)
