// What the layers share: registers of either precision, and the end of a layer.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

#include "floats.h"
#include "layers/layers.h"
#include "tensor.h"

#define ADVFAST_UNROLL _Pragma("GCC unroll 16")

namespace advfast {

template <>
void activate<kLevel>(const Layer&, bool, const float*, const Pixel*, int64_t, int64_t, int64_t);

namespace {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// A word is 32 bits: one float, or two bf16 that the same instruction multiplies and sums.
template <class T>
constexpr int kPerWord = 4 / sizeof(T);

ADVFAST_INLINE Floats read(const float* from) { return load(from); }
ADVFAST_INLINE void write(float* to, Floats value) { store(to, value); }
ADVFAST_INLINE Floats words(const Floats (&values)[1]) { return values[0]; }
ADVFAST_INLINE void accumulate(float, Floats& sum, Floats a, Floats b) { sum += a * b; }

#ifdef __AVX512F__

using Bits = uint16_t;  // one for each lane

ADVFAST_INLINE Bits above(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_NLE_UQ); }
ADVFAST_INLINE Floats keep(Bits bits, Floats value) { return _mm512_maskz_mov_ps(bits, value); }

ADVFAST_INLINE Floats read(const Bf16* from) {
  const __m256i narrow = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  return Floats(Mask(_mm512_maskz_cvtepu16_epi32(0xffff, narrow)) << 16);
}

// The bf16 instructions are written out, since the rest of this level must run without them.
ADVFAST_INLINE void write(Bf16* to, Floats value) {
  __m256i narrow;
  asm("vcvtneps2bf16 %1, %0" : "=v"(narrow) : "v"(value));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), narrow);
}

ADVFAST_INLINE Floats words(const Floats (&values)[2]) {
  using Halves = int16_t __attribute__((vector_size(64)));
  Halves both;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(values[0]), "v"(values[1]));
  const Halves order{0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                     8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
  return Floats(_mm512_permutexvar_epi16(__m512i(order), __m512i(both)));
}

ADVFAST_INLINE void accumulate(Bf16, Floats& sum, Floats a, Floats b) {
  Floats total = sum;
  asm("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
  sum = total;
}

#else

using Bits = uint8_t;

ADVFAST_INLINE Bits above(Floats a, Floats b) {
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_NLE_UQ));
}

ADVFAST_INLINE Floats keep(Bits bits, Floats value) {
  return (Mask{1, 2, 4, 8, 16, 32, 64, 128} & int{bits}) != 0 ? value : Floats{};
}

#endif

template <class T>
ADVFAST_INLINE Floats read(const char* pixel, int64_t channel) {
  return read(reinterpret_cast<const T*>(pixel) + channel);
}

// e^x, as exact as T is. It is zero below -80, so that its products are seldom subnormal.
template <class T>
ADVFAST_INLINE Floats exponential(Floats x) {
  constexpr float kRound = 0x1.8p23f + 127;  // adding it leaves a biased exponent in the low bits
  x = x > 80.f ? splat(80) : x;
  const Floats shifted = x * 1.44269504f + kRound, n = shifted - kRound;
  Floats r, series;
  if constexpr (sizeof(T) == 2) {
    r = x - n * .693147181f;
    series = 1.f + r * (1.00019f + r * (.50394f + r * .16567f));
  } else {
    r = x - n * .693359375f + n * 2.12194440e-4f;
    series =
        1.f +
        r * (1.f + r * (.49999994f +
                        r * (.16666521f + r * (.04166839f + r * (.00836871f + r * .00138146f)))));
  }
  return x < -80.f ? Floats{} : series * Floats(Mask(shifted) << 23);
}

// Folds the lanes in halves.
template <class Join>
ADVFAST_INLINE float across(Floats value, Join join) {
  using Four = float __attribute__((vector_size(16)));
  Four parts[kLanes / 4];
  std::memcpy(parts, &value, sizeof value);
  Four four = join(parts[0], parts[1]);
  if constexpr (kLanes == 16) four = join(four, join(parts[kLanes / 4 - 2], parts[kLanes / 4 - 1]));
  return join(join(four[0], four[2]), join(four[1], four[3]));
}

constexpr auto kPlus = [](auto a, auto b) { return a + b; };
constexpr auto kLarger = [](auto a, auto b) { return a > b ? a : b; };

// `count` floats that lie `stride` apart, then zeros.
ADVFAST_INLINE Floats gather(const float* from, int64_t stride, int64_t count) {
  if (stride == 1 && count >= kLanes) return load(from);
  Floats value{};
  if (count >= kLanes) {
    return [&]<size_t... I>(std::index_sequence<I...>) {
      return Floats{from[int64_t{I} * stride]...};
    }(std::make_index_sequence<kLanes>{});
  }
  for (int lane = 0; lane < count; ++lane) value[lane] = from[lane * stride];
  return value;
}

// Calls body with a value of the launch's element type.
template <class Body>
void with_type([[maybe_unused]] Launch launch, const Body& body) {
#ifdef __AVX512F__
  if (launch.bf16) return body(Bf16{});
#endif
  body(float{});
}

// This thread's own memory, aligned to a cache line and valid until it next asks.
inline char* workspace(int64_t bytes) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> lines;
  if (std::ssize(lines) * 64 < bytes) lines.resize(ceil_div(bytes, 64));
  return lines.data()->bytes;
}

// A pixel or tile, counted through a batch in reading order.
struct Cursor {
  int64_t height, width, image, y, x;

  Cursor(int64_t index, int64_t height, int64_t width)
      : height(height),
        width(width),
        image(index / (height * width)),
        y(index / width % height),
        x(index % width) {}

  // By at most the rest of the row.
  void advance(int64_t count = 1) {
    if ((x += count) < width) return;
    x = 0;
    if (++y == height) y = 0, ++image;
  }
};

// Starts to fetch `bytes` from `offset` on, of each pixel of a rectangle that is soon needed.
// The CPU's own prefetcher only runs ahead of loads, so it would rest during the products.
ADVFAST_INLINE void fetch(const Map& map, int64_t image, int64_t top, int64_t left, int64_t rows,
                          int64_t columns, int64_t offset, int64_t bytes) {
  for (int64_t y = 0; y < rows; ++y) {
    const char* pixel = map.at(image, top + y, left) + offset;
    for (int64_t x = 0; x < columns; ++x, pixel += map.x)
      for (int64_t byte = 0; byte < bytes; byte += 64) __builtin_prefetch(pixel + byte, 0, 2);
  }
}

// The steps that end a layer, done while its values are still in registers.
template <class T>
struct Ending {
  const Layer& layer;
  const float* const bias = layer.bias.floats();
  const bool relu = layer.activation == Activation::relu, bit_gate = layer.bit_gate;
  const bool curved = layer.activation > Activation::relu;
  const int64_t out_x = layer.out.x, add_x = layer.add.x, gate_x = layer.gate.x,
                slopes_x = layer.slopes.x;

  // An absent map has no strides, so its pointer stays null.
  ADVFAST_INLINE Pixel at(int64_t image, int64_t y, int64_t x) const {
    return {layer.out.at(image, y, x), layer.add.at(image, y, x), layer.gate.at(image, y, x),
            layer.slopes.at(image, y, x)};
  }

  ADVFAST_INLINE Pixel right(const Pixel& pixel) const {
    return {pixel.out + out_x, pixel.add + add_x, pixel.gate + gate_x, pixel.slopes + slopes_x};
  }

  // Starts to fetch what `finish` will touch.
  template <int N>
  ADVFAST_INLINE void fetch(const Pixel& pixel, int64_t channel) const {
    ADVFAST_UNROLL
    for (size_t byte = 0; byte < N * kLanes * sizeof(T); byte += 64) {
      __builtin_prefetch(pixel.out + channel * sizeof(T) + byte);
      if (pixel.add) __builtin_prefetch(pixel.add + channel * sizeof(T) + byte);
      if (curved && pixel.slopes) __builtin_prefetch(pixel.slopes + channel * sizeof(T) + byte);
      if (!bit_gate && pixel.gate) __builtin_prefetch(pixel.gate + channel * sizeof(T) + byte);
    }
  }

  // For `count` pixels, with N registers of `sums` each.
  template <int N>
  ADVFAST_INLINE void finish(const float* sums, const Pixel* pixels, int64_t count,
                             int64_t channel) const {
    if (curved)
      return activate<kLevel>(layer, sizeof(T) == 2, sums, pixels, count, channel, N * kLanes);
    for (int64_t r = 0; r < count; ++r) {
      Floats values[N];
      ADVFAST_UNROLL
      for (int v = 0; v < N; ++v) values[v] = load(sums + (r * N + v) * kLanes);
      finish(values, pixels[r], channel);
    }
  }

  // Unless `curved`.
  template <int N>
  ADVFAST_INLINE void finish(Floats (&values)[N], const Pixel pixel, int64_t channel) const {
    if (bias) {
      ADVFAST_UNROLL
      for (int v = 0; v < N; ++v) values[v] += load(bias + channel + v * kLanes);
    }
    if (pixel.add) {
      ADVFAST_UNROLL
      for (int v = 0; v < N; ++v) values[v] += read<T>(pixel.add, channel + v * kLanes);
    }
    if (relu) {
      ADVFAST_UNROLL
      for (int v = 0; v < N; ++v) {
        const Bits positive = above(values[v], Floats{});  // or NaN, which stays
        if (pixel.slopes) reinterpret_cast<Bits*>(pixel.slopes + (channel >> 3))[v] = positive;
        values[v] = keep(positive, values[v]);
      }
    }
    if (bit_gate) {
      ADVFAST_UNROLL
      for (int v = 0; v < N; ++v)
        values[v] = keep(reinterpret_cast<const Bits*>(pixel.gate + (channel >> 3))[v], values[v]);
    } else if (pixel.gate) {
      ADVFAST_UNROLL
      for (int v = 0; v < N; ++v) values[v] *= read<T>(pixel.gate, channel + v * kLanes);
    }
    ADVFAST_UNROLL
    for (int v = 0; v < N; ++v)
      write(reinterpret_cast<T*>(pixel.out) + channel + v * kLanes, values[v]);
  }
};

// Output channels are worked in panels, as many at once as the registers hold.
constexpr int kPanel = kLanes == 16 ? 64 : 16;

// Calls body with the registers that a panel of `width` channels takes, as a constant.
template <class Body>
ADVFAST_INLINE void with_registers([[maybe_unused]] int64_t width, const Body& body) {
  if constexpr (kLanes == 16) {
    if (width >= 64) return body(std::integral_constant<int, 4>{});
    if (width == 48) return body(std::integral_constant<int, 3>{});
    if (width == 16) return body(std::integral_constant<int, 1>{});
  }
  body(std::integral_constant<int, 2>{});
}

// sums[r] += word(r) * columns, the innermost step of every product.
template <class T, int R, int N, class Word>
ADVFAST_INLINE void rank_one(Floats (&sums)[R][N], const float* columns, const Word& word) {
  Floats loaded[N];
  ADVFAST_UNROLL
  for (int v = 0; v < N; ++v) loaded[v] = load(columns + v * kLanes);
  ADVFAST_UNROLL
  for (int r = 0; r < R; ++r) {
    int32_t bits;
    std::memcpy(&bits, word(r), 4);
    const Floats spread = Floats(bits - Mask{});
    ADVFAST_UNROLL
    for (int v = 0; v < N; ++v) accumulate(T{}, sums[r][v], spread, loaded[v]);
  }
}

}  // namespace
}  // namespace advfast
