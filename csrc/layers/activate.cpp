// The ending of a layer whose activation is no plain ReLU. Its slope is noted while the terms that
// the two share are at hand, so the backward pass only multiplies.
#include "layers/registers.h"

namespace advfast {
namespace {

struct Point {
  Floats value, slope;
};

template <class T>
ADVFAST_INLINE Floats logistic(Floats x) {
  return 1.f / (1.f + exponential<T>(-x));
}

// Keeps a NaN.
ADVFAST_INLINE Floats clamp(Floats x, float high) {
  x = x < 0.f ? Floats{} : x;
  return x > high ? splat(high) : x;
}

ADVFAST_INLINE Floats within(Floats x, float low, float high, Floats value) {
  return keep(above(x, splat(low)) & above(splat(high), x), value);
}

// The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun, within 7.5e-8.
template <class T>
ADVFAST_INLINE Point gelu(Floats x) {
  const Floats density = .39894228f * exponential<T>(-.5f * x * x);
  const Floats t = 1.f / (1.f + .2316419f * Floats(Mask(x) & 0x7fffffff));
  const Floats tail =
      density * t *
      (.31938153f +
       t * (-.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
  const Floats below = x < 0.f ? tail : 1.f - tail;
  return {x * below, below + x * density};
}

template <class T, class Body>
ADVFAST_INLINE void with_curve(const Layer& layer, const Body& body) {
  switch (layer.activation) {
    case Activation::relu6:
      return body([](Floats x) { return Point{clamp(x, 6), within(x, 0, 6, splat(1))}; });
    case Activation::leaky_relu:
      return body([leak = splat(layer.leak)](Floats x) {
        const Floats slope = x > 0.f ? splat(1) : leak;
        return Point{x * slope, slope};
      });
    case Activation::hardsigmoid:
      return body([](Floats x) {
        return Point{clamp(x * (1.f / 6) + .5f, 1), within(x, -3, 3, splat(1.f / 6))};
      });
    case Activation::hardswish:
      return body([](Floats x) {
        const Floats gate = clamp(x * (1.f / 6) + .5f, 1);
        return Point{x * gate, gate + within(x, -3, 3, x * (1.f / 6))};
      });
    case Activation::sigmoid:
      return body([](Floats x) {
        const Floats gate = logistic<T>(x);
        return Point{gate, gate * (1.f - gate)};
      });
    case Activation::silu:
      return body([](Floats x) {
        const Floats gate = logistic<T>(x), value = x * gate;
        return Point{value, gate + value * (1.f - gate)};
      });
    case Activation::gelu_tanh:
      return body([](Floats x) {
        constexpr float a = 1.59576912f, b = a * .044715f;
        const Floats gate = logistic<T>(x * (a + b * x * x)), value = x * gate;
        return Point{value, gate + value * (1.f - gate) * (a + 3 * b * x * x)};
      });
    default: return body([](Floats x) { return gelu<T>(x); });
  }
}

}  // namespace

template <>
void activate<kLevel>(const Layer& layer, bool bf16, const float* sums, const Pixel* pixels,
                      int64_t count, int64_t channel, int64_t channels) {
  const float* bias = layer.bias.floats();
  with_type({0, bf16, 0}, [&]<class T>(T) {
    with_curve<T>(layer, [&](auto curve) {
      const float* next = sums;
      const int64_t begin = channel, end = channel + channels;
      for (const Pixel *at = pixels, *last = pixels + count; at < last; ++at) {
        const Pixel pixel = *at;
        for (int64_t c = begin; c < end; c += kLanes, next += kLanes) {
          Floats x = load(next);
          if (bias) x += load(bias + c);
          if (pixel.add) x += read<T>(pixel.add, c);
          const Point point = curve(x);
          // Always computed, or the compiler would round the value another way without it.
          asm volatile("" : : "v"(point.slope));
          write(reinterpret_cast<T*>(pixel.out) + c, point.value);
          if (pixel.slopes) write(reinterpret_cast<T*>(pixel.slopes) + c, point.slope);
        }
      }
    });
  });
}

}  // namespace advfast
