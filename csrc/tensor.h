// Borrowed tensors. Python validates shapes and allocates outputs before any of these is made.
#pragma once

#include <bit>
#include <cstdint>

namespace advfast {

struct Bf16 {
  uint16_t bits;
  operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

inline void put(float& to, float value) { to = value; }

inline void put(Bf16& to, float value) {
  const uint32_t wide = std::bit_cast<uint32_t>(value);
  const uint32_t nearest_even = wide + 0x7fff + ((wide >> 16) & 1);
  // Rounding would carry some NaNs over into numbers.
  to.bits = (value != value ? 0x7fc00000 : nearest_even) >> 16;
}

// One image with strides in elements. Flips and turns only change the origin and the strides.
template <class T>
struct Image {
  T* data;
  int64_t c, y, x;

  Image flipped(int64_t width) const { return {data + (width - 1) * x, c, y, -x}; }

  // Counter-clockwise, as torch.rot90. Odd turns need a square image.
  Image turned(int turns, int64_t height, int64_t width) const {
    const int64_t down = (height - 1) * y, right = (width - 1) * x;
    if (turns == 1) return {data + right, c, -x, y};
    if (turns == 2) return {data + down + right, c, -y, -x};
    if (turns == 3) return {data + down, c, x, -y};
    return *this;
  }
};

// (N, C, H, W) with strides in elements.
struct Batch {
  void* data;
  bool bf16;
  int64_t n, c, y, x;

  template <class T>
  Image<T> image(int64_t index) const {
    return {static_cast<T*>(data) + index * n, c, y, x};
  }

  Batch channel(int64_t index) const {
    return {static_cast<char*>(data) + index * c * (bf16 ? 2 : 4), bf16, n, c, y, x};
  }
};

struct Shape {
  int64_t count, channels, height, width;
};

}  // namespace advfast
