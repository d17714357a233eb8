// The crop and flip that start the appearance view, and their adjoint.
#pragma once

#include <algorithm>

#include "ops/planar.h"

namespace advfast {
namespace {

// Bilinear enlargement of a span of one axis to the whole of it.
struct Axis {
  int64_t start, span;
  std::vector<int32_t> low, high;
  std::vector<float> weight;  // of `high`

  Axis(float position, float fraction, int64_t size) {
    // fmin and fmax drop NaNs, so no parameter can leave the image.
    span = std::fmin(std::fmax(std::floor(double{fraction} * size + 0.5), 1), size);
    start = std::fmin(std::fmax(std::floor(double{position} * (size - span) + 0.5), 0), size - span);
  }

  void tabulate(int64_t size, bool mirrored) {
    for (int64_t i = 0; i < size; ++i) {
      const int64_t place = mirrored ? size - 1 - i : i;
      const int64_t scaled = std::max<int64_t>((2 * place + 1) * span - size, 0);
      low.push_back(start + scaled / (2 * size));
      high.push_back(std::min<int64_t>(low.back() + 1, start + span - 1));
      weight.push_back(float(scaled % (2 * size)) / (2 * size));
    }
  }
};

class Crop {
 public:
  Crop(const ViewParams& p, Shape shape)
      : down_(p.top, p.height, shape.height),
        across_(p.left, p.width, shape.width),
        whole_(down_.span == shape.height && across_.span == shape.width),
        flip_(p.flip != 0) {
    if (whole_) return;
    down_.tabulate(shape.height, false);
    across_.tabulate(shape.width, flip_);
  }

  // `spare` holds at least rows + 2 rows.
  template <int K>
  void read(Image<const float> image, int64_t first, int64_t rows, Planar<K> to,
            Planar<K> spare) const {
    if (whole_) return load_rows(flip_ ? image.flipped(to.width) : image, first, rows, to);
    const int64_t top = down_.low[first];
    load_rows(image, top, down_.high[first + rows - 1] - top + 1, spare.from(1));
    const int32_t *low = across_.low.data(), *high = across_.high.data();
    const float* weight = across_.weight.data();
    for (int64_t y = 0; y < rows; ++y) {
      for (int c = 0; c < K; ++c) {
        const float* above = spare.at(1 + down_.low[first + y] - top, c);
        const float* below = spare.at(1 + down_.high[first + y] - top, c);
        float *mixed = spare.at(0, c), *row = to.at(y, c);
        const float part = down_.weight[first + y];
#pragma omp simd
        for (int64_t x = 0; x < to.pitch; ++x) mixed[x] = above[x] + part * (below[x] - above[x]);
#pragma omp simd
        for (int64_t x = 0; x < to.width; ++x)
          row[x] = mixed[low[x]] + weight[x] * (mixed[high[x]] - mixed[low[x]]);
      }
    }
  }

  // Adds row y of the adjoint to the first row of `to`. grad(y, x) is a register of the gradient.
  template <int K, class Grad>
  void add_adjoint(Grad grad, int64_t y, Planar<K> to, Planar<K> spare) const {
    if (whole_) {
      for (int64_t x = 0; x < to.pitch; x += kLanes) spare.set(0, x, grad(y, x));
      for (int c = 0; c < K; ++c) {
        float *row = to.at(0, c), *part = spare.at(0, c);
        if (flip_) reverse(part, to.width);
#pragma omp simd
        for (int64_t x = 0; x < to.width; ++x) row[x] += part[x];
      }
      return;
    }
    const int64_t begin = std::ranges::lower_bound(down_.high, y) - down_.high.begin();
    const int64_t end = std::ranges::upper_bound(down_.low, y) - down_.low.begin();
    if (begin >= end) return;
    std::fill_n(spare.data, K * spare.pitch, 0.f);
    for (int64_t source = begin; source < end; ++source) {
      const float part = (down_.low[source] == y) * (1 - down_.weight[source]) +
                         (down_.high[source] == y) * down_.weight[source];
      for (int64_t x = 0; x < to.pitch; x += kLanes) {
        const auto total = spare.get(0, x), value = grad(source, x);
        spare.set(0, x, each<K>([&](int c) { return total[c] + part * value[c]; }));
      }
    }
    for (int64_t x = 0; x < to.width; ++x) {
      for (int c = 0; c < K; ++c) {
        const float value = spare.at(0, c)[x], upper = across_.weight[x] * value;
        to.at(0, c)[across_.low[x]] += value - upper;
        to.at(0, c)[across_.high[x]] += upper;
      }
    }
  }

 private:
  Axis down_, across_;
  bool whole_, flip_;
};

}  // namespace
}  // namespace advfast
