#include <cstring>
#include <vector>

#include "ops/ops.h"
#include "parallel.h"

namespace advfast {
namespace {

using Four = float __attribute__((vector_size(16)));

// Row i of a matrix is zero but for `taps` weights from column first[i] on.
struct Band {
  int64_t taps = 1;
  std::vector<int64_t> first;
  std::vector<float> weights;

  Band(const float* matrix, int64_t rows, int64_t columns) : first(rows) {
    for (int64_t i = 0; i < rows; ++i) {
      int64_t begin = 0, end = columns;
      while (begin < end && matrix[i * columns + begin] == 0) ++begin;
      while (begin < end && matrix[i * columns + end - 1] == 0) --end;
      first[i] = begin, taps = std::max(taps, end - begin);
    }
    for (int64_t i = 0; i < rows; ++i) {
      const float* from = matrix + i * columns + (first[i] = std::min(first[i], columns - taps));
      weights.insert(weights.end(), from, from + taps);
    }
  }
};

}  // namespace

template <>
void resample<kLevel>(Shape shape, Batch images, Resampling to, float* out, int threads) {
  const Band down(to.rows, to.height, shape.height), across(to.columns, to.width, shape.width);
  const int64_t channels = shape.channels, before = shape.width * channels;
  const int64_t after = to.width * channels;
  parallel_for(shape.count * to.height, threads, [&](int64_t begin, int64_t end) {
    // A pixel goes in fours of channels. What runs over its end, the next pixel overwrites.
    std::vector<float> lines(before + after + 6);
    float *const line = lines.data(), *const result = line + before + 3;
    const int64_t taps = across.taps, pixels = to.width, step = channels;
    for (int64_t row = begin; row < end; ++row) {
      const int64_t y = row % to.height;
      const float* from = images.image<float>(row / to.height).data + down.first[y] * images.y;
      std::fill_n(line, before, 0.f);
      for (int64_t tap = 0; tap < down.taps; ++tap) {
        const float weight = down.weights[y * down.taps + tap], *source = from + tap * images.y;
#pragma omp simd
        for (int64_t i = 0; i < before; ++i) line[i] += weight * source[i];
      }
      const int64_t* first = across.first.data();
      const float* weights = across.weights.data();
      for (int64_t x = 0; x < pixels; ++x, weights += taps)
        for (int64_t c = 0; c < step; c += 4) {
          Four sum{}, value;
          for (int64_t tap = 0; tap < taps; ++tap) {
            std::memcpy(&value, line + (first[x] + tap) * step + c, sizeof value);
            sum += weights[tap] * value;
          }
          std::memcpy(result + x * step + c, &sum, sizeof sum);
        }
      std::copy_n(result, after, out + row * after);
    }
  });
}

}  // namespace advfast
