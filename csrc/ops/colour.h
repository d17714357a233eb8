// The colour jitters on one register of pixels, with their gradients.
#pragma once

#include <cmath>

#include "floats.h"
#include "ops/ops.h"

namespace advfast {
namespace {

// Here and in the views, K is 3 for RGB, or 1 for one channel of any other image.
template <int K>
constexpr float kLuma[3] = {K == 1 ? 1 : 0.2989f, 0.587f, 0.114f};

template <int K>
struct Pixels {
  Floats channel[K];
  Floats& operator[](int c) { return channel[c]; }
  const Floats& operator[](int c) const { return channel[c]; }
};

using Rgb = Pixels<3>;
using Grey = Pixels<1>;

template <int K = 3, class F>
inline Pixels<K> each(F f) {
  if constexpr (K == 1)
    return {{f(0)}};
  else
    return {{f(0), f(1), f(2)}};
}

inline Floats luma(const Grey& x) { return x[0]; }
inline Floats luma(const Rgb& x) {
  return kLuma<3>[0] * x[0] + kLuma<3>[1] * x[1] + kLuma<3>[2] * x[2];
}

inline Floats added(const Grey& x) { return x[0]; }
inline Floats added(const Rgb& x) { return x[0] + x[1] + x[2]; }

// Written as selects, so that a NaN stays one.
inline Floats clamp01(Floats x) {
  x = x < 0.f ? Floats{} : x;
  return x > 1.f ? splat(1) : x;
}

inline Mask unclamped(Floats x) { return clamp01(x) == x; }

// A hue shift keeps a pixel's top and spread: channel c becomes top − spread · ramp(phase(c)).
struct Hue {
  Mask red_top, green_top;
  Floats top, spread, offset, sextant;

  Hue(const Rgb& x, float shift) {
    const Floats upper = x[1] > x[2] ? x[1] : x[2], lower = x[1] < x[2] ? x[1] : x[2];
    red_top = x[0] >= upper;
    green_top = x[1] >= x[2];
    top = red_top ? x[0] : upper;
    spread = top - (x[0] < lower ? x[0] : lower);
    const Floats rise = red_top ? x[1] - x[2] : (green_top ? x[2] - x[0] : x[0] - x[1]);
    offset = rise / (spread > 0.f ? spread : splat(1));
    sextant = offset + (red_top ? Floats{} : (green_top ? splat(2) : splat(4))) + shift;
    sextant = wrap(sextant);
  }

  static Floats wrap(Floats k) { return k >= 6.f ? k - 6.f : k; }
  Floats phase(int c) const { return wrap(sextant + (5.f - 2 * c)); }
  static Floats ramp(Floats k) { return clamp01(k < 2.f ? k : 4.f - k); }

  Rgb shifted() const {
    return each([&](int c) { return top - spread * ramp(phase(c)); });
  }

  // Ties for the top and the bottom go to the first channel, as in torchvision.
  Rgb backward(const Rgb& x, const Rgb& grad) const {
    Floats by_spread{}, by_rise{};
    for (int c = 0; c < 3; ++c) {
      const Floats k = phase(c);
      by_spread -= grad[c] * ramp(k);
      by_rise += k < 1.f ? -grad[c] : (k < 3.f ? Floats{} : (k < 4.f ? grad[c] : Floats{}));
    }
    by_rise = spread > 0.f ? by_rise : Floats{};
    by_spread -= by_rise * offset;
    const Floats by_top = grad[0] + grad[1] + grad[2] + by_spread;
    const Mask green_bottom = x[1] <= x[2];
    const Mask red_bottom = x[0] <= (green_bottom ? x[1] : x[2]);
    const Floats other = red_bottom ? Floats{} : by_spread;
    return {{(red_top ? by_top : (green_top ? -by_rise : by_rise)) -
                 (red_bottom ? by_spread : Floats{}),
             (red_top ? by_rise : (green_top ? by_top : -by_rise)) -
                 (green_bottom ? other : Floats{}),
             (red_top ? -by_rise : (green_top ? by_rise : by_top)) -
                 (green_bottom ? Floats{} : other)}};
  }
};

// Everything after brightness, for one image.
struct Colour {
  float contrast, pedestal, saturation, shift;
  bool hue, grey;

  Colour(const ViewParams& p, float grey_mean)
      : contrast(p.contrast),
        pedestal((1 - p.contrast) * grey_mean),
        saturation(p.saturation),
        shift(6 * (p.hue - std::floor(p.hue))),
        hue(p.hue != 0),
        grey(p.grey != 0) {}

  template <int K>
  Pixels<K> contrasted(const Pixels<K>& x) const {
    return each<K>([&](int c) { return contrast * x[c] + pedestal; });
  }

  Rgb saturated(const Rgb& x) const {
    const Floats base = (1 - saturation) * luma(x);
    return each([&](int c) { return saturation * x[c] + base; });
  }

  template <int K>
  static Pixels<K> clamped(const Pixels<K>& x) {
    return each<K>([&](int c) { return clamp01(x[c]); });
  }

  Grey forward(const Grey& bright) const { return clamped(contrasted(bright)); }

  Grey backward(const Grey& bright, Grey grad) const {
    return {{unclamped(contrasted(bright)[0]) ? grad[0] : Floats{}}};
  }

  [[gnu::always_inline]] Rgb forward(const Rgb& bright) const {
    Rgb x = clamped(saturated(clamped(contrasted(bright))));
    if (hue) x = Hue(x, shift).shifted();
    return grey ? each([level = luma(x)](int) { return level; }) : x;
  }

  // The gradient at the result of the contrast blend, before its clamp.
  [[gnu::always_inline]] Rgb backward(const Rgb& bright, Rgb grad) const {
    const Rgb first = contrasted(bright), second = saturated(clamped(first));
    if (grey) grad = each([all = added(grad)](int c) { return kLuma<3>[c] * all; });
    if (hue) grad = Hue(clamped(second), shift).backward(clamped(second), grad);
    grad = each([&](int c) { return unclamped(second[c]) ? grad[c] : Floats{}; });
    const Floats by_luma = (1 - saturation) * (grad[0] + grad[1] + grad[2]);
    return each([&](int c) {
      return unclamped(first[c]) ? saturation * grad[c] + kLuma<3>[c] * by_luma : Floats{};
    });
  }
};

}  // namespace
}  // namespace advfast
