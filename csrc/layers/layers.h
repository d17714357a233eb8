// The layers of a convolutional network on channels-last maps, in fp32 or bf16, for x86.
// advfast/engine plans them, and Python owns every buffer.
#pragma once

#include <array>
#include <cstdint>

#include "level.h"

namespace advfast {

// A batch of feature maps, with strides in bytes. Channels are adjacent, and come in sixteens.
struct Map {
  char* data = nullptr;
  int64_t height = 0, width = 0, channels = 0, n = 0, y = 0, x = 0;

  char* at(int64_t image, int64_t row, int64_t column) const {
    return data + image * n + row * y + column * x;
  }
  float* floats() const { return reinterpret_cast<float*>(data); }
};

// Up to `convolve`, kinds end alike: add `bias` and `add`; take the ReLU and note its `signs`;
// zero what `gate` does not pass; write `out`.
enum class Kind {
  scale,            // in * weight, by channel; either may be absent
  pool,             // with the place of each maximum in `other`
  unpool,           // its gradient
  reflect,          // padding
  unreflect,        // its gradient
  normalise,        // batch norm in training; by the `moments` of before if there is no `mean`
  denormalise,      // its gradient, with the norm's input in `other`
  convolve,         // with a packed `weight`
  pack,             // `weight` into `out`, for `convolve`
  weight_gradient,  // of `convolve` from `in`, given its output's gradient in `other`
  bias_gradient,    // the sum of `in`
  pad,              // `bias` into `out`, with zeros up to a multiple of 16
  widen,            // any channels to sixteens, with each stride × stride patch as one pixel
  narrow,           // the reverse
};

struct Layer {
  using Pair = std::array<int64_t, 2>;

  Kind kind;
  Map in, out, other, add, gate, signs, weight, bias;
  Map moments, mean, variance, weight_grad, bias_grad;
  Pair kernel{1, 1}, stride{1, 1}, padding{0, 0}, dilation{1, 1};
  int64_t outputs = 0, inputs = 0;          // of a weight, before any padding
  std::array<int64_t, 4> weight_strides{};  // of an unpacked one, in floats
  int64_t winograd = 0;  // the side of its tiles: 2, or 4 for `convolve` in fp32
  bool relu = false, average = false;
  double eps = 0, momentum = 0;
};

struct Launch {
  int64_t images;
  bool bf16;  // needs AVX-512 with its bf16 instructions
  int threads;
};

template <Level>
void convolve(const Layer&, Launch);
template <Level>
void pack(const Layer&, Launch);
template <Level>
void weight_gradient(const Layer&, Launch);
template <Level>
void pointwise(const Layer&, Launch);  // every other kind

}  // namespace advfast
