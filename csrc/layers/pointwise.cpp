// The layers that memory limits rather than arithmetic: scaling, pools, padding and norms.
#include <cmath>

#include "layers/registers.h"
#include "parallel.h"

namespace advfast {
namespace {

// The CPU's own prefetcher loses track of a map that is a part of each pixel of a concatenation.
ADVFAST_INLINE void fetch_ahead(const char* pixel, int64_t stride, int64_t bytes) {
  if (!pixel || stride == bytes) return;
  for (int64_t byte = 0; byte < bytes; byte += 64) __builtin_prefetch(pixel + 32 * stride + byte);
}

// Fills `out`: row(image, y)(x)(channel) gives the values that the layer's ending starts from.
template <class T, class Row>
__attribute__((flatten)) void fill_rows(const Layer& layer, int64_t begin, int64_t end,
                                        const Row row) {
  const Ending<T> ending{layer};
  const int64_t height = layer.out.height, width = layer.out.width, channels = layer.out.channels;
  for (int64_t index = begin; index < end; ++index) {
    const auto at = row(index / height, index % height);
    auto pixel = ending.at(index / height, index % height, 0);
    for (int64_t x = 0; x < width; ++x, pixel = ending.right(pixel)) {
      const auto value = at(x);
      fetch_ahead(pixel.out, ending.out_x, channels * sizeof(T));
      int64_t c = 0;
      for (; c + 2 * kLanes <= channels; c += 2 * kLanes) {
        Floats values[2] = {value(c), value(c + kLanes)};
        ending.finish(values, pixel, c);
      }
      if (c < channels) {
        Floats values[1] = {value(c)};
        ending.finish(values, pixel, c);
      }
    }
  }
}

template <class T, class Row>
void fill(const Layer& layer, Launch launch, const Row& row) {
  parallel_for(launch.images * layer.out.height, launch.threads,
               [&](int64_t begin, int64_t end) { fill_rows<T>(layer, begin, end, row); });
}

// out = value(pixel of in, pixel of other, channel)
template <class T, class Value>
void each(const Layer& layer, Launch launch, Value value) {
  fill<T>(layer, launch, [&](int64_t image, int64_t y) {
    return
        [=, in = layer.in.at(image, y, 0), other = layer.other.at(image, y, 0), in_x = layer.in.x,
         other_x = layer.other.x, bytes = layer.out.channels * sizeof(T)](int64_t x) {
          fetch_ahead(in + x * in_x, in_x, bytes);
          return [=](int64_t c) { return value(in + x * in_x, other + x * other_x, c); };
        };
  });
}

template <class T>
void scale_and_activate(const Layer& layer, Launch launch) {
  const Map& out = layer.out;
  const float* factors = layer.weight.floats();
  parallel_for(
      launch.images * out.height * out.width, launch.threads, [&](int64_t begin, int64_t end) {
        auto* values = reinterpret_cast<float*>(workspace(4 * out.channels));
        for (Cursor at(begin, out.height, out.width); begin < end; ++begin, at.advance()) {
          const char* in = layer.in.at(at.image, at.y, at.x);
          for (int64_t c = 0; c < out.channels; c += kLanes)
            store(values + c,
                  !in ? Floats{} : read<T>(in, c) * (factors ? load(factors + c) : splat(1)));
          const Pixel pixel = Ending<T>{layer}.at(at.image, at.y, at.x);
          activate<kLevel>(layer, launch.bf16, values, &pixel, 1, 0, out.channels);
        }
      });
}

template <class T>
void scale(const Layer& layer, Launch launch) {
  if (layer.activation > Activation::relu) return scale_and_activate<T>(layer, launch);
  each<T>(layer, launch, [factors = layer.weight.floats()](const char* in, const char*, int64_t c) {
    if (!in) return Floats{};
    return factors ? read<T>(in, c) * load(factors + c) : read<T>(in, c);
  });
}

template <class T>
void multiply(const Layer& layer, Launch launch) {
  each<T>(layer, launch,
          [](const char* a, const char* b, int64_t c) { return read<T>(a, c) * read<T>(b, c); });
}

template <class T>
void total(const Layer& layer, Launch launch) {
  const Map &in = layer.in, &other = layer.other;
  const int64_t registers = in.channels / kLanes;
  parallel_for(launch.images * registers, launch.threads, [&](int64_t begin, int64_t end) {
    const Ending<T> ending{layer};
    auto* sums = reinterpret_cast<float*>(workspace(4 * in.channels));
    for (int64_t image = begin / registers; image * registers < end; ++image) {
      const int64_t first = std::max<int64_t>(begin - image * registers, 0) * kLanes;
      const int64_t last = std::min(end - image * registers, registers) * kLanes;
      std::fill(sums + first, sums + last, 0.f);
      for (int64_t y = 0; y < in.height; ++y)
        for (int64_t c = first; c < last; c += kLanes) {
          const char *a = in.at(image, y, 0), *b = other.at(image, y, 0);
          Floats sum{};
          for (int64_t x = 0; x < in.width; ++x, a += in.x, b += other.x)
            sum += b ? read<T>(a, c) * read<T>(b, c) : read<T>(a, c);
          store(sums + c, load(sums + c) + sum);
        }
      for (int64_t c = first; c < last; c += kLanes) {
        Floats values[1] = {load(sums + c) * float(layer.factor)};
        ending.finish(values, ending.at(image, 0, 0), c);
      }
    }
  });
}

template <class T>
void gather_runs(const Layer& layer, Launch launch) {
  const int64_t run = layer.inputs, runs = layer.outputs / run, channels = layer.out.channels;
  fill<T>(layer, launch, [&](int64_t image, int64_t y) {
    auto* pixel = reinterpret_cast<T*>(workspace(channels * sizeof(T)));
    const Place* row =
        reinterpret_cast<const Place*>(layer.table.data) + y * layer.out.width * runs;
    return [=, in = layer.in.at(image, 0, 0), pitch = layer.in.x](int64_t x) {
      std::fill_n(pixel, channels, T{});
      for (int64_t i = 0; i < runs; ++i) {
        const Place place = row[x * runs + i];
        if (place.pixel < 0) continue;
        const T* from = reinterpret_cast<const T*>(in + place.pixel * pitch) + place.channel;
        if (run == 1)
          pixel[i] = *from;
        else
          std::memcpy(pixel + i * run, from, run * sizeof(T));
      }
      return [=](int64_t c) { return read(pixel + c); };
    };
  });
}

// The mean of term(c) over `count` channels, which leaves out the padding.
template <class Term>
ADVFAST_INLINE float channel_mean(int64_t count, const Term& term) {
  Floats even{}, odd{};
  int64_t c = 0;
  for (; c + 2 * kLanes <= count; c += 2 * kLanes) even += term(c), odd += term(c + kLanes);
  for (; c < count; c += kLanes)
    even += keep((1 << std::min<int64_t>(count - c, kLanes)) - 1, term(c));
  return across(even + odd, kPlus) * (1.f / count);
}

// `moments` takes the mean and the inverse of the deviation.
template <class T>
void layer_norm(const Layer& layer, Launch launch) {
  fill<T>(layer, launch, [&](int64_t image, int64_t y) {
    return [&, image, y, factors = layer.weight.floats(), count = layer.outputs](int64_t x) {
      const char* in = layer.in.at(image, y, x);
      const float mean = channel_mean(count, [=](int64_t c) { return read<T>(in, c); });
      const auto centred = [=](int64_t c) { return read<T>(in, c) - mean; };
      const float variance =
          channel_mean(count, [=](int64_t c) { return centred(c) * centred(c); });
      const float inverse = 1 / std::sqrt(variance + float(layer.eps));
      if (auto* moments = reinterpret_cast<float*>(layer.moments.at(image, y, x)))
        moments[0] = mean, moments[1] = inverse;
      return [=](int64_t c) { return centred(c) * inverse * load(factors + c); };
    };
  });
}

template <class T>
void layer_denorm(const Layer& layer, Launch launch) {
  fill<T>(layer, launch, [&](int64_t image, int64_t y) {
    return [&, image, y, factors = layer.weight.floats(), count = layer.outputs](int64_t x) {
      const char *in = layer.in.at(image, y, x), *input = layer.other.at(image, y, x);
      const auto* moments = reinterpret_cast<const float*>(layer.moments.at(image, y, x));
      const float mean = moments[0], inverse = moments[1];
      const auto grad = [=](int64_t c) { return read<T>(in, c) * load(factors + c); };
      const auto centred = [=](int64_t c) { return read<T>(input, c) - mean; };
      const float shift = channel_mean(count, grad);
      const float slope =
          channel_mean(count, [=](int64_t c) { return grad(c) * centred(c); }) * inverse * inverse;
      return [=](int64_t c) { return (grad(c) - shift - slope * centred(c)) * inverse; };
    };
  });
}

struct Span {
  int64_t begin, end, first;  // `first` is the place in a pool's window that goes with `begin`
};

ADVFAST_INLINE Mask read_places(const char* from) {
#ifdef __AVX512F__
  return Mask(_mm512_maskz_cvtepu8_epi32(0xffff, _mm_loadu_si128((const __m128i*)from)));
#else
  return Mask(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from)));
#endif
}

ADVFAST_INLINE void write_places(char* to, Mask places) {
#ifdef __AVX512F__
  _mm_storeu_si128((__m128i*)to, _mm512_maskz_cvtepi32_epi8(0xffff, __m512i(places)));
#else
  const __m128i halves = _mm_packus_epi32(_mm256_castsi256_si128(__m256i(places)),
                                          _mm256_extracti128_si256(__m256i(places), 1));
  _mm_storel_epi64((__m128i*)to, _mm_packus_epi16(halves, halves));
#endif
}

// For each row and each column of `out`, the span of `in` that it draws on.
template <class Find>
std::array<std::vector<Span>, 2> spans(const Layer& layer, const Find& find) {
  std::array<std::vector<Span>, 2> all;
  for (int axis = 0; axis < 2; ++axis)
    for (int64_t at = 0; at < (axis ? layer.out.width : layer.out.height); ++at) {
      Span span = find(at, layer.kernel[axis], layer.stride[axis], layer.padding[axis]);
      span.end = std::min(span.end, axis ? layer.in.width : layer.in.height);
      all[axis].push_back(span);
    }
  return all;
}

// A place counts the rows of a window in sixteens, and its columns in ones.
template <class T, bool kAverage>
void pool(const Layer& layer, Launch launch) {
  const auto windows = spans(layer, [](int64_t at, int64_t kernel, int64_t stride, int64_t pad) {
    const int64_t origin = at * stride - pad;
    return Span{std::max<int64_t>(origin, 0), origin + kernel, std::max<int64_t>(-origin, 0)};
  });
  const float share = 1.f / (layer.kernel[0] * layer.kernel[1]);
  const int64_t down = layer.in.y, right = layer.in.x, places_x = layer.other.x;
  const int64_t bytes = layer.in.channels * sizeof(T);
  fill<T>(layer, launch, [&](int64_t image, int64_t y) {
    const Span rows = windows[0][y], *across = windows[1].data();
    const char* top = layer.in.at(image, rows.begin, 0);
    char* places = layer.other.at(image, y, 0);
    return [=](int64_t x) {
      const Span columns = across[x];
      for (int64_t i = 0; right != bytes && i < rows.end - rows.begin; ++i)
        for (int64_t j = columns.begin; j < columns.end; ++j)
          fetch_ahead(top + i * down + j * right, right, bytes);
      return [=](int64_t c) {
        Floats result = splat(kAverage ? 0 : -INFINITY);
        Mask first = int(16 * rows.first + columns.first) - Mask{}, best = first;
        const char* row = top + columns.begin * right;
        for (int64_t i = rows.begin; i < rows.end; ++i, row += down, first += 16) {
          Mask place = first;
          for (int64_t j = 0; j < columns.end - columns.begin; ++j, place += 1) {
            const Floats value = read<T>(row + j * right, c);
            if constexpr (kAverage) {
              result += value * share;
            } else {  // the first maximum wins, or a NaN, as in torch
              best = value > result ? place : best;
              result = value > result ? value : result;
              result = value != value ? value : result;
            }
          }
        }
        if (!kAverage && places) write_places(places + x * places_x + c, best);
        return result;
      };
    };
  });
}

template <class T, bool kAverage>
void unpool(const Layer& layer, Launch launch) {
  const auto windows = spans(layer, [](int64_t at, int64_t kernel, int64_t stride, int64_t pad) {
    const int64_t begin = ceil_div(std::max<int64_t>(at + pad - kernel + 1, 0), stride);
    return Span{begin, (at + pad) / stride + 1, at + pad - begin * stride};
  });
  const float share = 1.f / (layer.kernel[0] * layer.kernel[1]);
  const int64_t down = layer.in.y, right = layer.in.x;
  const int64_t places_y = layer.other.y, places_x = layer.other.x;
  const int stride_y = layer.stride[0], stride_x = layer.stride[1];
  fill<T>(layer, launch, [&](int64_t image, int64_t y) {
    const Span rows = windows[0][y], *across = windows[1].data();
    const char *grads = layer.in.at(image, 0, 0), *places = layer.other.at(image, 0, 0);
    return [=](int64_t x) {
      const Span columns = across[x];
      return [=](int64_t c) {
        Floats total{};
        int first = 16 * rows.first + columns.first;
        for (int64_t i = rows.begin; i < rows.end; ++i, first -= 16 * stride_y) {
          int place = first;
          for (int64_t j = columns.begin; j < columns.end; ++j, place -= stride_x) {
            const Floats value = read<T>(grads + i * down + j * right, c);
            if constexpr (kAverage)
              total += value * share;
            else
              total = read_places(places + i * places_y + j * places_x + c) == place ? total + value
                                                                                     : total;
          }
        }
        return total;
      };
    };
  });
}

template <class T>
void reflect(const Layer& layer, Launch launch) {
  const Map& in = layer.in;
  const auto source = [&](int axis, int64_t at, int64_t size) {
    return size - 1 - std::abs(size - 1 - std::abs(at - layer.padding[axis]));
  };
  fill<T>(layer, launch, [&](int64_t image, int64_t y) {
    return [&, row = in.at(image, source(0, y, in.height), 0)](int64_t x) {
      return [from = row + source(1, x, in.width) * in.x](int64_t c) { return read<T>(from, c); };
    };
  });
}

template <class T>
void unreflect(const Layer& layer, Launch launch) {
  struct Copies {
    int64_t count, at[3];
  };
  const auto copies = [&](int axis, int64_t at, int64_t size) {
    const int64_t pad = layer.padding[axis], back = size - 1 - at;
    Copies found{1, {at + pad}};
    if (at > 0 && at <= pad) found.at[found.count++] = pad - at;
    if (back > 0 && back <= pad) found.at[found.count++] = pad + size - 1 + back;
    return found;
  };
  fill<T>(layer, launch, [&](int64_t image, int64_t y) {
    return [&, image, rows = copies(0, y, layer.out.height)](int64_t x) {
      return [&, columns = copies(1, x, layer.out.width)](int64_t c) {
        Floats total{};
        for (int64_t i = 0; i < rows.count; ++i)
          for (int64_t j = 0; j < columns.count; ++j)
            total += read<T>(layer.in.at(image, rows.at[i], columns.at[j]), c);
        return total;
      };
    };
  });
}

// Each channel's sums of two terms, which add(pixel of in, pixel of other, channel, a, b) adds.
// Rows are summed in floats and then in doubles, in an order that the threads do not change.
template <class Add>
std::vector<double> channel_sums(const Layer& layer, Launch launch, const Add add) {
  const Map &in = layer.in, &other = layer.other;
  const int64_t channels = in.channels, rows = launch.images * in.height;
  const int64_t size = launch.bf16 ? 2 : 4;
  const int64_t parts = std::clamp<int64_t>(rows * in.width / 1024, 1, 64);
  std::vector<double> sums(parts * 2 * channels);
  parallel_for(parts, launch.threads, [&](int64_t begin, int64_t end) {
    auto* row_sums = reinterpret_cast<float*>(workspace(8 * channels));
    for (int64_t part = begin; part < end; ++part)
      for (int64_t row = rows * part / parts; row < rows * (part + 1) / parts; ++row) {
        const char* first = in.at(row / in.height, row % in.height, 0);
        const char* second = other.at(row / in.height, row % in.height, 0);
        std::fill_n(row_sums, 2 * channels, 0.f);
        for (int64_t x = 0; x < in.width; x += 8) {
          for (int64_t i = x; i < x + 8; ++i) fetch_ahead(first + i * in.x, in.x, channels * size);
          for (int64_t c = 0; c < channels; c += kLanes) {
            Floats a{}, b{};
            for (int64_t i = x; i < std::min(x + 8, in.width); ++i)
              add(first + i * in.x, second + i * other.x, c, a, b);
            store(row_sums + c, load(row_sums + c) + a);
            store(row_sums + channels + c, load(row_sums + channels + c) + b);
          }
        }
        for (int64_t c = 0; c < 2 * channels; ++c) sums[part * 2 * channels + c] += row_sums[c];
      }
  });
  for (int64_t part = 1; part < parts; ++part)
    for (int64_t c = 0; c < 2 * channels; ++c) sums[c] += sums[part * 2 * channels + c];
  return sums;
}

// `moments` takes each channel's mean, and then the inverses of the deviations.
template <class T>
void measure(const Layer& layer, Launch launch) {
  const Map& in = layer.in;
  const int64_t channels = in.channels;
  const double count = launch.images * in.height * in.width;
  // Measured from a typical pixel, so that a large mean does not cancel the variance.
  const char* origin = in.at(0, in.height / 2, in.width / 2);
  const auto sums = channel_sums(
      layer, launch, [=](const char* pixel, const char*, int64_t c, Floats& a, Floats& b) {
        const Floats value = read<T>(pixel, c) - read<T>(origin, c);
        a += value, b += value * value;
      });
  float *means = layer.moments.floats(), *inverses = means + channels;
  std::fill_n(means, 2 * channels, 0.f);
  for (int64_t c = 0; c < layer.outputs; ++c) {
    const double offset = sums[c] / count;
    const double variance = std::max(sums[channels + c] / count - offset * offset, 0.);
    means[c] = offset + float(reinterpret_cast<const T*>(origin)[c]);
    inverses[c] = 1 / std::sqrt(variance + layer.eps);
    float &running_mean = layer.mean.floats()[c], &running_variance = layer.variance.floats()[c];
    running_mean += layer.momentum * (means[c] - running_mean);
    running_variance += layer.momentum * (variance * count / (count - 1) - running_variance);
  }
}

template <class T>
void normalise(const Layer& layer, Launch launch) {
  if (layer.mean.data) measure<T>(layer, launch);
  const int64_t channels = layer.in.channels;
  const float* means = layer.moments.floats();
  std::vector<float> factors(channels), shifts(channels);
  for (int64_t c = 0; c < layer.outputs; ++c) {
    factors[c] = layer.weight.floats()[c] * means[channels + c];
    shifts[c] = layer.bias.floats()[c];
  }
  Layer padded = layer;
  padded.bias.data = reinterpret_cast<char*>(shifts.data());
  each<T>(padded, launch, [=, factors = factors.data()](const char* pixel, const char*, int64_t c) {
    return (read<T>(pixel, c) - load(means + c)) * load(factors + c);
  });
}

template <class T>
void denormalise(const Layer& layer, Launch launch) {
  const int64_t channels = layer.in.channels;
  const double count = launch.images * layer.in.height * layer.in.width;
  const float *means = layer.moments.floats(), *inverses = means + channels;
  const auto sums = channel_sums(
      layer, launch, [=](const char* grad, const char* input, int64_t c, Floats& a, Floats& b) {
        const Floats value = read<T>(grad, c);
        a += value, b += value * (read<T>(input, c) - load(means + c));
      });
  std::vector<float> terms(3 * channels);
  float *factors = terms.data(), *slopes = factors + channels, *shifts = slopes + channels;
  for (int64_t c = 0; c < layer.outputs; ++c) {
    layer.bias_grad.floats()[c] = sums[c];
    layer.weight_grad.floats()[c] = sums[channels + c] * inverses[c];
    factors[c] = layer.weight.floats()[c] * inverses[c];
    slopes[c] = -factors[c] * sums[channels + c] * inverses[c] * inverses[c] / count;
    shifts[c] = -factors[c] * sums[c] / count;
  }
  each<T>(layer, launch, [=](const char* grad, const char* input, int64_t c) {
    return read<T>(grad, c) * load(factors + c) +
           ((read<T>(input, c) - load(means + c)) * load(slopes + c) + load(shifts + c));
  });
}

template <class T>
void bias_gradient(const Layer& layer, Launch launch) {
  const auto sums = channel_sums(
      layer, launch,
      [](const char* grad, const char*, int64_t c, Floats& a, Floats&) { a += read<T>(grad, c); });
  std::copy_n(sums.begin(), layer.outputs, layer.bias_grad.floats());
}

void pad(const Layer& layer) {
  std::fill_n(layer.out.floats(), round_up(layer.outputs, 16), 0.f);
  std::copy_n(layer.bias.floats(), layer.outputs, layer.out.floats());
}

ADVFAST_INLINE void copy_few(char* to, const char* from, int64_t bytes) {
#ifdef __AVX512F__
  if (bytes <= 32) {
    const uint32_t mask = _bzhi_u32(~0u, bytes);
    return _mm256_mask_storeu_epi8(to, mask, _mm256_maskz_loadu_epi8(mask, from));
  }
#endif
  std::memcpy(to, from, bytes);
}

// Both maps are dense.
void rearrange(const Layer& layer, Launch launch) {
  const bool widen = layer.kind == Kind::widen;
  const Map thin = widen ? layer.in : layer.out, wide = widen ? layer.out : layer.in;
  const int64_t side = layer.stride[0];
  parallel_for(launch.images * wide.height, launch.threads, [=](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t image = row / wide.height, y = row % wide.height;
      if (widen) std::memset(wide.at(image, y, 0), 0, wide.y);
      for (int64_t i = 0; i < std::min(side, thin.height - y * side); ++i) {
        char *few = thin.at(image, y * side + i, 0),
             *many = wide.at(image, y, 0) + i * side * thin.x;
        for (int64_t left = thin.y, run = side * thin.x; left > 0; left -= run) {
          copy_few(widen ? many : few, widen ? few : many, std::min(run, left));
          few += run, many += wide.x;
        }
      }
    }
  });
}

}  // namespace

template <>
void pointwise<kLevel>(const Layer& layer, Launch launch) {
  with_type(launch, [&]<class T>(T) {
    switch (layer.kind) {
      case Kind::scale: return scale<T>(layer, launch);
      case Kind::multiply: return multiply<T>(layer, launch);
      case Kind::total: return total<T>(layer, launch);
      case Kind::gather: return gather_runs<T>(layer, launch);
      case Kind::layer_norm: return layer_norm<T>(layer, launch);
      case Kind::layer_denorm: return layer_denorm<T>(layer, launch);
      case Kind::pool: return (layer.average ? pool<T, true> : pool<T, false>)(layer, launch);
      case Kind::unpool: return (layer.average ? unpool<T, true> : unpool<T, false>)(layer, launch);
      case Kind::reflect: return reflect<T>(layer, launch);
      case Kind::unreflect: return unreflect<T>(layer, launch);
      case Kind::normalise: return normalise<T>(layer, launch);
      case Kind::denormalise: return denormalise<T>(layer, launch);
      case Kind::bias_gradient: return bias_gradient<T>(layer, launch);
      case Kind::pad: return pad(layer);
      default: return rearrange(layer, launch);
    }
  });
}

}  // namespace advfast
