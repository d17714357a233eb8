// Convolution of each channel by itself, a strip of neighbouring pixels at a time.
#include "layers/registers.h"
#include "parallel.h"

namespace advfast {
namespace {

constexpr int kStrip = 7;  // divides the sides of most maps

// One register of channels. A line holds the inputs of K taps for the strip, each loaded once.
template <class T, int K, int Stride>
void sum_lines(const char* const* inputs, int64_t lines, int64_t channel, const float* weights,
               float* out, int64_t pitch) {
  constexpr int kLength = (kStrip - 1) * Stride + K;
  Floats sums[kStrip] = {};
  for (; lines; --lines, inputs += kLength, weights += 16 * K) {
    _Pragma("GCC unroll 32") for (int i = 0; i < kLength; ++i) {
      const Floats value = read<T>(inputs[i], channel);
      ADVFAST_UNROLL
      for (int tap = 0; tap < K; ++tap)
        if (i >= tap && (i - tap) % Stride == 0 && (i - tap) / Stride < kStrip)
          sums[(i - tap) / Stride] += value * load(weights + 16 * tap);
    }
  }
  ADVFAST_UNROLL
  for (int x = 0; x < kStrip; ++x) store(out + x * pitch, sums[x]);
}

struct Lines {
  decltype(&sum_lines<float, 1, 1>) sum;
  int64_t taps, length, step;  // of a line; `step` is in columns, from one input to the next
};

// A row of a common kernel is one line. Any other takes a line for each tap.
template <class T>
Lines lines_of(const Layer& layer) {
  const int64_t taps = layer.kernel[1], stride = layer.stride[1];
  const auto whole = [&](auto sum) { return Lines{sum, taps, (kStrip - 1) * stride + taps, 1}; };
  if (layer.dilation[1] == 1 && stride == 1) {
    if (taps == 2) return whole(sum_lines<T, 2, 1>);
    if (taps == 3) return whole(sum_lines<T, 3, 1>);
    if (taps == 5) return whole(sum_lines<T, 5, 1>);
    if (taps == 7) return whole(sum_lines<T, 7, 1>);
  } else if (layer.dilation[1] == 1 && stride == 2) {
    if (taps == 3) return whole(sum_lines<T, 3, 2>);
    if (taps == 5) return whole(sum_lines<T, 5, 2>);
  }
  return {sum_lines<T, 1, 1>, 1, kStrip, stride};
}

template <class T>
void convolve_rows(const Layer& layer, int64_t begin, int64_t end) {
  const Map &in = layer.in, &out = layer.out;
  const Ending<T> ending{layer};
  const Lines lines = lines_of<T>(layer);
  const int64_t taps = layer.kernel[0] * layer.kernel[1], bytes = in.channels * sizeof(T);
  char* zeros = workspace(bytes + 8 * taps * lines.length);
  std::memset(zeros, 0, bytes);
  const auto inputs = reinterpret_cast<const char**>(zeros + bytes);

  for (int64_t row = begin; row < end; ++row) {
    const int64_t image = row / out.height, y = row % out.height;
    const int64_t top = y * layer.stride[0] - layer.padding[0], gap = layer.dilation[0];
    const int64_t first = top < 0 ? std::min(ceil_div(-top, gap), layer.kernel[0]) : 0;
    for (int64_t x = 0; x < out.width; x += kStrip) {
      const int64_t left = x * layer.stride[1] - layer.padding[1];
      int64_t count = 0;
      for (int64_t ky = first; ky < layer.kernel[0] && top + ky * gap < in.height; ++ky)
        for (int64_t kx = 0; kx < layer.kernel[1]; kx += lines.taps, ++count) {
          int64_t column = left + kx * layer.dilation[1];
          const char* from = in.at(image, top + ky * gap, column);
          const int64_t step = lines.step * in.x, width = in.width;
          for (int64_t i = 0; i < lines.length; ++i, column += lines.step, from += step)
            inputs[count * lines.length + i] = uint64_t(column) < uint64_t(width) ? from : zeros;
        }
      const int64_t strip = std::min<int64_t>(kStrip, out.width - x);
      Pixel pixels[kStrip] = {ending.at(image, y, x)};
      for (int i = 1; i < kStrip; ++i) pixels[i] = ending.right(pixels[i - 1]);
      for (int64_t channel = 0; channel < out.channels; channel += kPanel)
        with_registers(out.channels - channel, [&](auto registers) {
          constexpr int N = registers;
          alignas(64) float sums[kStrip * N * kLanes];
          for (int64_t i = 0; i < strip; ++i) ending.template fetch<N>(pixels[i], channel);
          for (int64_t c = channel; c < channel + N * kLanes; c += kLanes) {
            const int64_t tap = c / 16 * taps + first * layer.kernel[1];
            lines.sum(inputs, count, c, layer.weight.floats() + 16 * tap + c % 16,
                      sums + c - channel, N * kLanes);
          }
          ending.template finish<N>(sums, pixels, strip, channel);
        });
    }
  }
}

}  // namespace

template <>
void depthwise<kLevel>(const Layer& layer, Launch launch) {
  with_type(launch, [&]<class T>(T) {
    parallel_for(launch.images * layer.out.height, launch.threads,
                 [&](int64_t begin, int64_t end) { convolve_rows<T>(layer, begin, end); });
  });
}

}  // namespace advfast
