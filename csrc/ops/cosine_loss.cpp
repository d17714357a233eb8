#include <cmath>
#include <numeric>
#include <vector>

#include "floats.h"
#include "ops/ops.h"
#include "parallel.h"

namespace advfast {
namespace {

constexpr float kMinNorm = 1e-8f;

// A row as dense floats: in place if it already is, and else in `spare`.
template <class T>
const float* dense_row(const Logits& logits, int64_t index, float* spare) {
  const T* row = static_cast<const T*>(logits.data) + index * logits.row_stride;
  if (logits.class_stride != 1) {
    for (int64_t i = 0; i < logits.classes; ++i) spare[i] = row[i * logits.class_stride];
  } else if constexpr (std::is_same_v<T, float>) {
    return row;
  } else {
    for (int64_t i = 0; i < logits.classes; ++i) spare[i] = row[i];
  }
  return spare;
}

float sum_of_squares(const float* z, int64_t count) {
  Floats sums[4] = {};  // independent chains hide the latency of the additions
  int64_t i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes)
    for (int k = 0; k < 4; ++k) sums[k] += load(z + i + k * kLanes) * load(z + i + k * kLanes);
  for (; i + kLanes <= count; i += kLanes) sums[0] += load(z + i) * load(z + i);
  float total = sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
  for (; i < count; ++i) total += z[i] * z[i];
  return total;
}

}  // namespace

template <>
void cosine_loss<kLevel>(Logits logits, const int64_t* targets, int64_t target_stride,
                         Reduction reduction, float* loss, float* grad, int threads) {
  const int64_t rows = logits.rows, classes = logits.classes;
  const float weight = reduction == Reduction::mean ? 1.f / rows : 1.f;
  std::vector<float> parts(reduction == Reduction::none ? 0 : rows);
  float* losses = reduction == Reduction::none ? loss : parts.data();
  parallel_for(rows, std::min<int64_t>(threads, 1 + rows * classes / 65536), [&](auto begin, auto end) {
    for (int64_t row = begin; row < end; ++row) {
      float* to = grad + row * classes;
      const float* z = (logits.bf16 ? dense_row<Bf16> : dense_row<float>)(logits, row, to);
      const int64_t target = targets[row * target_stride];
      const float norm = std::sqrt(sum_of_squares(z, classes));
      const float inverse = 1.f / (norm < kMinNorm ? kMinNorm : norm);
      const float cosine = z[target] * inverse;
      const float slope = norm < kMinNorm ? 0.f : weight * cosine * inverse * inverse;
#pragma omp simd
      for (int64_t i = 0; i < classes; ++i) to[i] = slope * z[i];
      to[target] -= weight * inverse;
      losses[row] = 1.f - cosine;
    }
  });
  if (reduction == Reduction::none) return;
  const double total = std::accumulate(parts.begin(), parts.end(), 0.0);
  *loss = reduction == Reduction::mean ? total / rows : total;
}

}  // namespace advfast
