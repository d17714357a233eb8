// The advfast._C module, and what it knows about the CPU.
#include <pybind11/pybind11.h>

#include <algorithm>
#include <atomic>

#include "build_notes.h"
#include "level.h"
#include "parallel.h"

namespace advfast {

namespace hamming {
void bind_hamming(pybind11::module_&);
}
void bind_layers(pybind11::module_&);
void bind_ops(pybind11::module_&);

namespace {

#ifdef __clang__
constexpr const char* kCompiler = "clang " __clang_version__;
#else
constexpr const char* kCompiler = "GCC " __VERSION__;
#endif

Level best_level() {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (!(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
        __builtin_cpu_supports("bmi2")))
    return Level::portable;
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                 __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vbmi2") &&
                 __builtin_cpu_supports("avx512vpopcntdq")
             ? Level::avx512
             : Level::avx2;
#else
  return Level::portable;
#endif
}

bool has_bf16() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

std::atomic<Level> level{built(best_level())};

}  // namespace

Level active_level() { return level.load(std::memory_order_relaxed); }

}  // namespace advfast

PYBIND11_MODULE(_C, module) {
  using namespace advfast;
  module.def("level", [] { return static_cast<int>(active_level()); });
  module.def("cap_level", [](int cap) {
    level = static_cast<Level>(std::clamp(cap, 0, static_cast<int>(built(best_level()))));
  });
  module.def("has_bf16", &has_bf16);
  module.def("may_have_lost_threads", &may_have_lost_threads);
  module.def("compiler", [] { return kCompiler; });
  module.def("why_no_cuda", [] { return kWhyNoCuda; });

  hamming::bind_hamming(module);
  bind_layers(module);
  bind_ops(module);
}
