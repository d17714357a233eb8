// Scratch rows with the channels apart, and their transfer from and to strided images.
#pragma once

#include <cstdlib>
#include <vector>

#include "ops/colour.h"
#include "tensor.h"

namespace advfast {
namespace {

// Rows of K channels, each padded with zeros to whole registers.
template <int K>
struct Planar {
  float* data;
  int64_t width, pitch;

  float* at(int64_t y, int c) const { return data + (K * y + c) * pitch; }
  Planar from(int64_t y) const { return {at(y, 0), width, pitch}; }
  Pixels<K> get(int64_t y, int64_t x) const {
    return each<K>([&](int c) { return load(at(y, c) + x); });
  }
  void set(int64_t y, int64_t x, const Pixels<K>& value) const {
    for (int c = 0; c < K; ++c) store(at(y, c) + x, value[c]);
  }
  void clear_padding(int64_t y) const {
    for (int c = 0; c < K; ++c) std::fill(at(y, c) + width, at(y, c) + pitch, 0.f);
  }
};

template <int K>
class PlanarBuffer {
 public:
  PlanarBuffer(int64_t rows, int64_t width)
      : width_(width), registers_((width + kLanes - 1) / kLanes), data_(K * rows * registers_) {}
  Planar<K> rows() { return {reinterpret_cast<float*>(data_.data()), width_, registers_ * kLanes}; }

 private:
  int64_t width_, registers_;
  std::vector<Floats> data_;
};

// Calls body(channel stride, pixel stride), with constants for the layouts that vectorise.
template <class T, class Body>
[[gnu::always_inline]] inline void with_strides(const Image<T>& image, Body body) {
  using One = std::integral_constant<int64_t, 1>;
  if (image.x == 3 && image.c == 1) return body(One{}, std::integral_constant<int64_t, 3>{});
  if (image.x == 1) return body(image.c, One{});
  body(image.c, image.x);
}

inline void reverse(float* __restrict row, int64_t width) {
  float* __restrict last = row + width - 1;
#pragma omp simd
  for (int64_t x = 0; x < width / 2; ++x) {
    const float left = row[x];
    row[x] = last[-x];
    last[-x] = left;
  }
}

template <class T, int K>
void load_rows(Image<const T> image, int64_t first, int64_t rows, Planar<K> to) {
  const int64_t width = to.width;
  if (std::abs(image.y) < std::abs(image.x)) {
    // A turned image: walk down the columns, which is the order in memory.
    for (int64_t x = 0; x < width; ++x) {
      const T* from = image.data + first * image.y + x * image.x;
      for (int64_t y = 0; y < rows; ++y)
        for (int c = 0; c < K; ++c) to.at(y, c)[x] = from[y * image.y + c * image.c];
    }
    return;
  }
  const bool mirrored = image.x < 0;
  if (mirrored) image = image.flipped(width);
  for (int64_t y = 0; y < rows; ++y) {
    const T* from = image.data + (first + y) * image.y;
    float *red = to.at(y, 0), *green = to.at(y, 1 % K), *blue = to.at(y, 2 % K);
    with_strides(image, [=](auto channel, auto pixel) {
#pragma omp simd
      for (int64_t x = 0; x < width; ++x) {
        red[x] = from[x * pixel];
        if constexpr (K == 1) continue;
        green[x] = from[x * pixel + channel];
        blue[x] = from[x * pixel + 2 * channel];
      }
    });
    if (mirrored)
      for (int c = 0; c < K; ++c) reverse(to.at(y, c), width);
  }
}

template <class T, int K>
void store_rows(Planar<K> from, Affine affine, Image<T> image, int64_t first, int64_t rows) {
  const int64_t width = from.width;
  const float scale0 = affine.scale[0], scale1 = affine.scale[1 % K], scale2 = affine.scale[2 % K];
  const float shift0 = affine.shift[0], shift1 = affine.shift[1 % K], shift2 = affine.shift[2 % K];
  for (int64_t y = 0; y < rows; ++y) {
    T* to = image.data + (first + y) * image.y;
    const float *red = from.at(y, 0), *green = from.at(y, 1 % K), *blue = from.at(y, 2 % K);
    with_strides(image, [=](auto channel, auto pixel) {
#pragma omp simd
      for (int64_t x = 0; x < width; ++x) {
        put(to[x * pixel], red[x] * scale0 + shift0);
        if constexpr (K == 1) continue;
        put(to[x * pixel + channel], green[x] * scale1 + shift1);
        put(to[x * pixel + 2 * channel], blue[x] * scale2 + shift2);
      }
    });
  }
}

}  // namespace
}  // namespace advfast
