// The layers of a network on channels-last maps, in fp32 or bf16, for x86. A token is a pixel.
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

// A value's place in an image. A negative pixel stands for zeros.
struct Place {
  int32_t pixel, channel;
};

// Any kind with an ending takes a ReLU. Only `scale` and the convolutions take the others.
enum class Activation {
  none,
  relu,
  relu6,
  leaky_relu,
  hardsigmoid,
  hardswish,
  sigmoid,
  silu,
  gelu,
  gelu_tanh
};

// Up to `convolve`, kinds end alike: add `bias` and `add`; apply the activation and note its
// `slopes`; multiply by the slopes in `gate`; write `out`. A ReLU's slopes are bits.
enum class Kind {
  scale,            // in * weight, by channel; either may be absent
  multiply,         // in * other
  total,            // factor * the sum over the pixels of `in`, or of in * other
  gather,           // runs of `inputs` channels from the places in `table`, `outputs` in a pixel
  layer_norm,       // over `outputs` channels, noting each pixel's `moments`
  layer_denorm,     // its gradient, with the norm's input in `other`
  pool,             // with the place of each maximum in `other`
  unpool,           // its gradient
  reflect,          // padding
  unreflect,        // its gradient
  normalise,        // batch norm in training; by the `moments` of before if there is no `mean`
  denormalise,      // its gradient, with the norm's input in `other`
  depthwise,        // with a `weight` of [channel / 16][tap][16] floats
  convolve,         // with a packed `weight`
  attend,           // softmax(factor * in keyᵀ + bias) value, for each head
  unattend,         // its gradients, into `out`, `key_grad` and `value_grad`, given `other`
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
  Map in, out, other, add, gate, slopes, weight, bias, table;
  Map key, value, key_grad, value_grad;
  Map moments, mean, variance, weight_grad, bias_grad;
  Pair kernel{1, 1}, stride{1, 1}, padding{0, 0}, dilation{1, 1};
  int64_t outputs = 0, inputs = 0;          // of a weight, before any padding
  std::array<int64_t, 4> weight_strides{};  // of an unpacked one, in floats
  int64_t winograd = 0;                     // the side of its tiles: 2, or 4 for `convolve` in fp32
  int64_t group = 0;  // outputs, in sixteens, that share their `inputs`; 0 for all
  // `table` has the places of each head's queries, keys, values and results, in that order. A
  // query has `inputs` channels, and a value `outputs`. Heads take the `biases` in turn.
  int64_t heads = 0, queries = 0, keys = 0, biases = 0;
  Activation activation = Activation::none;
  bool average = false, bit_gate = false;
  double eps = 0, momentum = 0, factor = 1, leak = 0;
};

// Where a layer's ending reads and writes for one pixel.
struct Pixel {
  char *out, *add, *gate, *slopes;
};

struct Launch {
  int64_t images;
  bool bf16;  // needs AVX-512 with its bf16 instructions
  int threads;
};

template <Level>
void convolve(const Layer&, Launch);
template <Level>
void depthwise(const Layer&, Launch);
template <Level>
void attention(const Layer&, Launch);
template <Level>
void activate(const Layer&, bool bf16, const float* sums, const Pixel*, int64_t pixels,
              int64_t channel, int64_t channels);
template <Level>
void pack(const Layer&, Launch);
template <Level>
void weight_gradient(const Layer&, Launch);
template <Level>
void pointwise(const Layer&, Launch);  // every other kind

}  // namespace advfast
