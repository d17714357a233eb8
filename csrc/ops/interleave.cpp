#include "ops/ops.h"
#include "parallel.h"

namespace advfast {
namespace {

template <class T>
void interleave_one(uintptr_t image, int64_t pixels, void* batch, int64_t index) {
  const T* __restrict from = reinterpret_cast<const T*>(image);
  T* __restrict to = static_cast<T*>(batch) + 3 * pixels * index;
#pragma omp simd
  for (int64_t i = 0; i < pixels; ++i) {
    to[3 * i] = from[i];
    to[3 * i + 1] = from[pixels + i];
    to[3 * i + 2] = from[2 * pixels + i];
  }
}

}  // namespace

template <>
void interleave<kLevel>(const uintptr_t* images, int64_t count, int64_t pixels, bool floats,
                        void* out, int threads) {
  const auto one = floats ? interleave_one<float> : interleave_one<uint8_t>;
  threads = std::min<int64_t>(threads, 1 + count * pixels / 65536);
  parallel_for(count, threads, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) one(images[index], pixels, out, index);
  });
}

}  // namespace advfast
