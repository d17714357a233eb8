#include <vector>

#include "ops/ops.h"
#include "parallel.h"

namespace advfast {
namespace {

enum Held : uint8_t { kFree, kByBudget, kByRange };

// A line is worked on in several short loops, each on other arrays, which the CPU's own prefetcher
// does not follow. So ask for what lies some way past it.
template <class T>
void prefetch_past(const T* line, int64_t length) {
  constexpr int64_t kAhead = 1024;  // values
  const uintptr_t start = reinterpret_cast<uintptr_t>(line) + kAhead * sizeof(T);
  for (size_t byte = 0; byte < length * sizeof(T); byte += 64)
    __builtin_prefetch(reinterpret_cast<const void*>(start + byte));
}

// The batch as a stack of dense lines: rows of one channel, or rows of whole pixels.
struct Lines {
  Shape shape;
  bool channels_last;

  int64_t step() const { return channels_last ? 3 : 1; }
  int64_t length() const { return shape.width * step(); }
  int64_t count() const { return shape.count * shape.height * (channels_last ? 1 : shape.channels); }

  // The line in place where the layouts agree, and else gathered into `spare`.
  const float* read(const Batch& batch, int64_t line, float* __restrict spare) const {
    const int64_t plane = line / shape.height, y = line % shape.height, width = shape.width;
    const auto image = batch.image<const float>(channels_last ? plane : plane / shape.channels);
    const int64_t channel = channels_last ? 0 : plane % shape.channels;
    const float* row = image.data + y * image.y + channel * image.c;
    if (image.x == step() && (!channels_last || image.c == 1)) {
      prefetch_past(row, length());
      return row;
    }
    const auto gather = [&](int64_t stride) {
      if (channels_last) {
        for (int64_t x = 0; x < width; ++x)
          for (int c = 0; c < 3; ++c) spare[3 * x + c] = row[x * stride + c * image.c];
      } else {
        for (int64_t x = 0; x < width; ++x) spare[x] = row[x * stride];
      }
    };
    // Constant strides let the two usual mismatches vectorise.
    image.x == 1 ? gather(1) : image.x == 3 ? gather(3) : gather(image.x);
    return spare;
  }
};

// Streams lines through the 3×3 kernel. load(line, to, spare) returns a line of the input, where it
// lies or in `to`. finish(line, smoothed, spare) consumes one of the result, as a function of the
// position.
template <class Load, class Finish>
void smooth_lines(Lines lines, Smoothing taps, int threads, Load load, Finish finish) {
  const int64_t length = lines.length(), step = lines.step(), height = lines.shape.height;
  const int64_t pitch = (length + 31) / 16 * 16;
  const int64_t useful_threads = 1 + lines.count() * length / 32768;
  parallel_for(lines.count(), std::min<int64_t>(threads, useful_threads), [&](auto begin, auto end) {
    std::vector<float> scratch(6 * pitch + 16);
    float* ring = scratch.data() + (-reinterpret_cast<uintptr_t>(scratch.data()) & 63) / 4;
    const float* zeros = ring + 3 * pitch;
    float* __restrict column = ring + 4 * pitch;  // zeros lie on both sides of it
    float* spare = ring + 5 * pitch;
    const float* rows[3];
    const float side = taps.side, centre = taps.centre;

    int64_t loaded = std::max<int64_t>(begin - 1, 0);
    for (int64_t line = begin; line < end; ++line) {
      const int64_t y = line % height;
      for (; loaded <= line + (y + 1 < height); ++loaded)
        rows[loaded % 3] = load(loaded, ring + loaded % 3 * pitch, spare);
      const float* middle = rows[line % 3];
      if (side == 0) {
        finish(line, [=](int64_t i) { return middle[i]; }, spare);
        continue;
      }
      const float* above = y > 0 ? rows[(line - 1) % 3] : zeros;
      const float* below = y + 1 < height ? rows[(line + 1) % 3] : zeros;
#pragma omp simd
      for (int64_t i = 0; i < length; ++i)
        column[i] = side * (above[i] + below[i]) + centre * middle[i];
      const float *left = column - step, *mid = column, *right = column + step;
      finish(line, [=](int64_t i) { return side * (left[i] + right[i]) + centre * mid[i]; }, spare);
    }
  });
}

template <bool kDelta>
void project(Lines lines, Smoothing taps, Batch candidate, Batch clean, float eps, float* out,
             uint8_t* held, int threads) {
  const auto load = [=](int64_t line, float* to, float* spare) -> const float* {
    const int64_t length = lines.length();
    const float* from = lines.read(candidate, line, to);
    if (!kDelta) return from;
    const float* origin = lines.read(clean, line, spare);
#pragma omp simd
    for (int64_t i = 0; i < length; ++i) to[i] = from[i] - origin[i];
    return to;
  };
  const auto finish = [=](int64_t line, auto smoothed, float* spare) {
    const int64_t length = lines.length();
    const float* origin = lines.read(clean, line, spare);
    float* __restrict pixels = out + line * length;
    uint8_t* __restrict state = held + line * length;
    prefetch_past(pixels, length), prefetch_past(state, length);
    const float budget = eps;
#pragma omp simd
    for (int64_t i = 0; i < length; ++i) {
      const float x = origin[i], wanted = kDelta ? x + smoothed(i) : smoothed(i);
      // Every comparison with a NaN is false, so these selects hand it on.
      float near = wanted < x - budget ? x - budget : wanted;
      near = near > x + budget ? x + budget : near;
      near = x != x ? x : near;
      float pixel = near < 0.f ? 0.f : near;
      pixel = pixel > 1.f ? 1.f : pixel;
      pixels[i] = pixel;
      const int by_budget = near != wanted ? kByBudget : kFree;
      state[i] = pixel != near ? kByRange : by_budget;
    }
  };
  smooth_lines(lines, taps, threads, load, finish);
}

}  // namespace

template <>
void smooth_project<kLevel>(Shape shape, Smoothing taps, Batch candidate, Batch clean, float eps,
                            bool delta, float* out, uint8_t* held, int threads) {
  (delta ? project<true> : project<false>)({shape, taps.channels_last}, taps, candidate, clean,
                                           eps, out, held, threads);
}

// The kernel is symmetric and zero-padded, so it is its own adjoint.
template <>
void smooth_project_backward<kLevel>(Shape shape, Smoothing taps, Batch grad, const uint8_t* held,
                                     float* out, int threads) {
  const Lines lines{shape, taps.channels_last};
  const auto load = [=](int64_t line, float* to, float* spare) {
    const int64_t length = lines.length();
    const float* from = lines.read(grad, line, spare);
    const uint8_t* state = held + line * length;
    prefetch_past(state, length);
#pragma omp simd
    for (int64_t i = 0; i < length; ++i) {
      const float value = from[i];
      to[i] = state[i] == kFree ? value : 0.f;
    }
    return to;
  };
  const auto finish = [=](int64_t line, auto smoothed, float*) {
    const int64_t length = lines.length();
    float* to = out + line * length;
    prefetch_past(to, length);
#pragma omp simd
    for (int64_t i = 0; i < length; ++i) to[i] = smoothed(i);
  };
  smooth_lines(lines, taps, threads, load, finish);
}

}  // namespace advfast
