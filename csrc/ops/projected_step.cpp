#include <cfloat>
#include <cmath>

#include "ops/ops.h"
#include "parallel.h"

namespace advfast {
namespace {

// A NaN stays one.
inline float clip(float value, float low, float high) {
  value = value < low ? low : value;
  return value > high ? high : value;
}

inline float finite(float value) { return std::fabs(value) <= FLT_MAX ? value : 0.f; }

// `a` points at one image.
void linf_step(const Ascent a, int64_t count, float eps) {
  const float step = *a.step, momentum = *a.momentum;
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const float x = a.images[i], low = a.clean[i] - eps, high = a.clean[i] + eps;
    const float move = a.grad[i] > 0 ? step : a.grad[i] < 0 ? -step : 0.f;
    const float z = clip(clip(x + move, low, high), 0, 1);
    a.out[i] = clip(clip(z + momentum * (2 * x - a.previous[i] - z), low, high), 0, 1);
  }
}

// In double, where the squares of a faint gradient survive.
template <class Value>
double length(int64_t count, const Value& value) {
  double squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int64_t i = 0; i < count; ++i) {
    const double v = value(i);
    squares += v * v;
  }
  return std::sqrt(squares);
}

float shrink(double norm, float eps) { return norm > eps ? eps / norm : 1.f; }

// `out` holds the change from the clean image between the passes.
void l2_step(const Ascent a, int64_t count, float eps) {
  const double norm = length(count, [&](int64_t i) { return finite(a.grad[i]); });
  const double rate = norm > 0 ? *a.step / norm : 0;
  const float momentum = *a.momentum;
  const float first = shrink(length(count, [&](int64_t i) {
    return a.out[i] = a.images[i] + float(rate * finite(a.grad[i])) - a.clean[i];
  }), eps);
  const float second = shrink(length(count, [&](int64_t i) {
    const float z = clip(a.clean[i] + first * a.out[i], 0, 1);
    return a.out[i] = z + momentum * (2 * a.images[i] - a.previous[i] - z) - a.clean[i];
  }), eps);
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) a.out[i] = clip(a.clean[i] + second * a.out[i], 0, 1);
}

}  // namespace

template <>
void projected_step<kLevel>(Ascent a, int64_t rows, int64_t values, float eps, bool l2,
                            int threads) {
  parallel_for(rows, std::min<int64_t>(threads, 1 + rows * values / 65536), [&](auto begin, auto end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t at = row * values;
      (l2 ? l2_step : linf_step)({a.images + at, a.previous + at, a.grad + at, a.clean + at,
                                  a.step + row, a.momentum + row, a.out + at},
                                 values, eps);
    }
  });
}

}  // namespace advfast
