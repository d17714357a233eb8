// Scratch rows with the channels apart, and their transfer from and to strided images.
#pragma once

#include <cstdlib>
#include <vector>

#include "ops/colour.h"
#include "tensor.h"

namespace advfast {
namespace {

// Rows of three channels, each padded with zeros to whole registers.
struct Planar {
  float* data;
  int64_t width, pitch;

  float* at(int64_t y, int c) const { return data + (3 * y + c) * pitch; }
  Planar from(int64_t y) const { return {at(y, 0), width, pitch}; }
  Rgb get(int64_t y, int64_t x) const {
    return each([&](int c) { return load(at(y, c) + x); });
  }
  void set(int64_t y, int64_t x, const Rgb& value) const {
    for (int c = 0; c < 3; ++c) store(at(y, c) + x, value[c]);
  }
  void clear_padding(int64_t y) const {
    for (int c = 0; c < 3; ++c) std::fill(at(y, c) + width, at(y, c) + pitch, 0.f);
  }
};

class PlanarBuffer {
 public:
  PlanarBuffer(int64_t rows, int64_t width)
      : width_(width), registers_((width + kLanes - 1) / kLanes), data_(3 * rows * registers_) {}
  Planar rows() { return {reinterpret_cast<float*>(data_.data()), width_, registers_ * kLanes}; }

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

template <class T>
void load_rows(Image<const T> image, int64_t first, int64_t rows, Planar to) {
  const int64_t width = to.width;
  if (std::abs(image.y) < std::abs(image.x)) {
    // A turned image: walk down the columns, which is the order in memory.
    for (int64_t x = 0; x < width; ++x) {
      const T* from = image.data + first * image.y + x * image.x;
      for (int64_t y = 0; y < rows; ++y)
        for (int c = 0; c < 3; ++c) to.at(y, c)[x] = from[y * image.y + c * image.c];
    }
    return;
  }
  const bool mirrored = image.x < 0;
  if (mirrored) image = image.flipped(width);
  for (int64_t y = 0; y < rows; ++y) {
    const T* from = image.data + (first + y) * image.y;
    float *red = to.at(y, 0), *green = to.at(y, 1), *blue = to.at(y, 2);
    with_strides(image, [=](auto channel, auto pixel) {
#pragma omp simd
      for (int64_t x = 0; x < width; ++x) {
        red[x] = from[x * pixel];
        green[x] = from[x * pixel + channel];
        blue[x] = from[x * pixel + 2 * channel];
      }
    });
    if (mirrored)
      for (float* row : {red, green, blue}) reverse(row, width);
  }
}

template <class T>
void store_rows(Planar from, Affine affine, Image<T> image, int64_t first, int64_t rows) {
  const int64_t width = from.width;
  const float scale0 = affine.scale[0], scale1 = affine.scale[1], scale2 = affine.scale[2];
  const float shift0 = affine.shift[0], shift1 = affine.shift[1], shift2 = affine.shift[2];
  for (int64_t y = 0; y < rows; ++y) {
    T* to = image.data + (first + y) * image.y;
    const float *red = from.at(y, 0), *green = from.at(y, 1), *blue = from.at(y, 2);
    with_strides(image, [=](auto channel, auto pixel) {
#pragma omp simd
      for (int64_t x = 0; x < width; ++x) {
        put(to[x * pixel], red[x] * scale0 + shift0);
        put(to[x * pixel + channel], green[x] * scale1 + shift1);
        put(to[x * pixel + 2 * channel], blue[x] * scale2 + shift2);
      }
    });
  }
}

}  // namespace
}  // namespace advfast
