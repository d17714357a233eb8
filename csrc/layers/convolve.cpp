// Convolution as products of rows, one for each pixel or tile, with panels of packed weights.
// A sum is always taken in the same order, whatever the batch and the threads.
#include "layers/winograd.h"
#include "parallel.h"

namespace advfast {
namespace {

constexpr int kUnit = 12;  // rows come in twelves, which every panel's height divides

template <int N>
constexpr int kRows = kLanes == 16 && N <= 2 ? 12 : 6;

int64_t positions(const Layer& layer) {
  return layer.winograd ? (layer.winograd + 2) * (layer.winograd + 2)
                        : layer.kernel[0] * layer.kernel[1];
}

// Weights that are needed next, fetched a little at each step of a product.
struct Ahead {
  const char* address;
  int64_t step;
};

// out[r] = Σ over taps and words of rows[tap * pitch + r][first + word] * weights[tap][word].
template <class T, int N>
__attribute__((noinline)) void multiply(const char* const* rows, int64_t taps, int64_t pitch,
                                        int64_t first, int64_t depth, const float* weights,
                                        Ahead& ahead, float* out) {
  constexpr int R = kRows<N>;
  Floats sums[R][N];
  ADVFAST_UNROLL
  for (int r = 0; r < R; ++r) {
    ADVFAST_UNROLL
    for (int v = 0; v < N; ++v) sums[r][v] = Floats{};
  }
  auto [next, step] = ahead;
  do {
    int64_t word = first;
    do {
      if constexpr (R == 6) __builtin_prefetch(next += step, 0, 2);
      rank_one<T>(sums, weights, [&](int r) { return rows[r] + 4 * word; });
      weights += N * kLanes;
    } while (++word < first + depth);
    rows += pitch;
  } while (--taps);
  ADVFAST_UNROLL
  for (int r = 0; r < R; ++r) {
    ADVFAST_UNROLL
    for (int v = 0; v < N; ++v) store(out + (r * N + v) * kLanes, sums[r][v]);
  }
  ahead.address = next;
}

// The next panel, at `address`, spread over the products of `count` rows with this one.
template <int N>
Ahead spread(const float* address, int64_t count) {
  return {reinterpret_cast<const char*>(address),
          std::min<int64_t>(64, ceil_div(4 * N * kLanes, ceil_div(count, kRows<N>)))};
}

// The output channels of the panel that starts at `channel`. No panel spans two groups.
int64_t panel_width(const Layer& layer, int64_t channel, int64_t channels) {
  const int64_t rest = layer.group ? layer.group - channel % layer.group : kPanel;
  return std::min({int64_t{kPanel}, rest, channels - channel});
}

// The first word of a pixel that the panel at `channel` reads.
int64_t first_word(const Layer& layer, int64_t channel, int64_t depth) {
  return layer.group ? channel / layer.group * depth : 0;
}

struct Block {
  int64_t first, count, begin, end;  // rows, and output channels
};

// Shares out blocks of at most `most` rows. Where they are too few, threads share the panels too.
// `start()` runs once in each thread, and returns the function that it calls on each block.
template <class Start>
void for_blocks(const Layer& layer, int64_t rows, int64_t most, int threads, const Start& start) {
  const int64_t channels = layer.out.channels, panel = layer.group ? layer.group : kPanel;
  const int64_t units = ceil_div(rows, kUnit), panels = ceil_div(channels, panel);
  int64_t blocks = ceil_div(rows, most), parts = 1;
  if (blocks < 2 * threads && panels >= 2 * threads) {
    parts = threads / std::gcd<int64_t>(blocks, threads);
  } else {
    blocks = std::min(units, round_up(blocks, threads));
  }
  parallel_for(blocks * parts, threads, [&](int64_t begin, int64_t end) {
    const auto work = start();
    for (int64_t task = begin; task < end; ++task) {
      const int64_t block = task / parts, part = task % parts;
      const int64_t first = units * block / blocks * kUnit;
      work(Block{first, std::min(rows, units * (block + 1) / blocks * kUnit) - first,
                 panels * part / parts * panel,
                 std::min(channels, panels * (part + 1) / parts * panel)});
    }
  });
}

// Weights that stay in the L2 cache need few rows at a time; others must serve many at each visit.
int64_t block_rows(int64_t weight_bytes, int64_t row_bytes, int64_t least, int64_t most) {
  if (weight_bytes <= 300'000) return least;
  return std::clamp<int64_t>(500'000 / row_bytes / kUnit * kUnit, 4 * kUnit, most);
}

template <class T>
void direct(const Layer& layer, Launch launch) {
  const Map &in = layer.in, &out = layer.out;
  const int64_t taps = positions(layer), depth = ceil_div(layer.inputs, kPerWord<T>);
  const int64_t column = taps * depth;
  const int64_t most = block_rows(4 * column * out.channels, 4 * column, 2 * kUnit, 20 * kUnit);
  // With few weights, and each input read once, the wait for the next block's inputs would show.
  const bool streams = most == 2 * kUnit && taps <= layer.stride[0] * layer.stride[1];
  const int64_t block_bytes = most * layer.stride[1] * in.x;
  const std::vector<float> blank(in.channels);
  const char* zeros = reinterpret_cast<const char*>(blank.data());

  for_blocks(layer, launch.images * out.height * out.width, most, launch.threads, [&] {
    auto* pixels = reinterpret_cast<Pixel*>(workspace(most * (sizeof(Pixel) + 8 * taps)));
    auto* rows = reinterpret_cast<const char**>(pixels + most);
    return [=, &layer, &in, &out](const Block block) {
      const Ending<T> ending{layer};
      Cursor at(block.first, out.height, out.width);
      for (int64_t done = 0, run; done < block.count; done += run, at.advance(run)) {
        run = std::min(block.count - done, out.width - at.x);
        Pixel pixel = ending.at(at.image, at.y, at.x);
        for (int64_t i = 0; i < run; ++i, pixel = ending.right(pixel)) pixels[done + i] = pixel;
        const char** to = rows + done;
        for (int64_t ky = 0; ky < layer.kernel[0]; ++ky) {
          const int64_t y = at.y * layer.stride[0] - layer.padding[0] + ky * layer.dilation[0];
          const uint64_t width = uint64_t(y) < uint64_t(in.height) ? in.width : 0;
          const int64_t stride = layer.stride[1], step = stride * in.x;
          for (int64_t kx = 0; kx < layer.kernel[1]; ++kx, to += most) {
            int64_t x = at.x * stride - layer.padding[1] + kx * layer.dilation[1];
            const char* from = in.at(at.image, y, x);
            for (int64_t i = 0; i < run; ++i, x += stride, from += step)
              to[i] = uint64_t(x) < width ? from : zeros;
          }
        }
      }
      for (int64_t i = block.count; i % kUnit; ++i)
        for (int64_t tap = 0; tap < taps; ++tap) rows[tap * most + i] = zeros;

      for (int64_t channel = block.begin, width; channel < block.end; channel += width)
        with_registers(width = panel_width(layer, channel, block.end), [&](auto registers) {
          constexpr int N = registers, R = kRows<N>;
          const int64_t first = first_word(layer, channel, depth);
          const float* weights = layer.weight.floats() + channel * column;
          Ahead ahead = spread<N>(weights + width * column, block.count);
          alignas(64) float sums[R * N * kLanes];
          for (int64_t row = 0; row < block.count; row += R) {
            const int64_t count = std::min<int64_t>(R, block.count - row);
            for (int64_t r = 0; r < count; ++r) ending.template fetch<N>(pixels[row + r], channel);
            for (int64_t tap = 0; streams && channel == block.begin && tap < taps; ++tap)
              for (int64_t r = 0; r < count; ++r)
                for (int64_t byte = 0; byte < 4 * depth; byte += 64)
                  __builtin_prefetch(rows[tap * most + row + r] + byte + block_bytes, 0, 2);
            multiply<T, N>(rows + row, taps, most, first, depth, weights, ahead, sums);
            ending.template finish<N>(sums, pixels + row, count, channel);
          }
        });
    };
  });
}

template <class T, int S>
void winograd(const Layer& layer, Launch launch) {
  static constexpr int D = S + 2, P = D * D;  // the side of a tile's inputs, and its positions
  const Map &in = layer.in, &out = layer.out;
  const int64_t down = ceil_div(out.height, S), across = ceil_div(out.width, S);
  const int64_t depth = ceil_div(layer.inputs, kPerWord<T>), row_bytes = in.channels * sizeof(T);
  const int64_t most =
      block_rows(4 * P * depth * out.channels, P * (row_bytes + 4 * kPanel), kUnit, 8 * kUnit);
  // The odd line keeps the planes out of each other's cache sets.
  const int64_t plane = round_up(most * row_bytes, 128) + 64;
  const int64_t sum_plane = most * std::min<int64_t>(kPanel, out.channels) + 16;
  const std::vector<char> zeros(row_bytes);

  for_blocks(layer, launch.images * down * across, most, launch.threads, [&] {
    char* tiles = workspace(P * (plane + 4 * sum_plane + 8 * most));
    auto* sums = reinterpret_cast<float*>(tiles + P * plane);
    auto* rows = reinterpret_cast<const char**>(sums + P * sum_plane);
    for (int64_t i = 0; i < P * most; ++i)
      rows[i] = tiles + i / most * plane + i % most * row_bytes;
    return [=, &layer, &in, &out, &zeros](const Block block) {
      const Ending<T> ending{layer};
      const Cursor start(block.first, down, across);
      Cursor next = start;
      for (int64_t tile = 0; tile < block.count; ++tile, next.advance())
        with_square<D>(in, next.image, S * next.y - layer.padding[0], S * next.x - layer.padding[1],
                       zeros.data(),
                       [to = tiles + tile * row_bytes, channels = in.channels, plane](auto pixel) {
                         for (int64_t c = 0; c < channels; c += kLanes)
                           transform<D>(
                               Tile<S>::Bt, [&](int y, int x) { return read<T>(pixel(y, x), c); },
                               [&](int y, int x, Floats value) {
                                 write(reinterpret_cast<T*>(to + (D * y + x) * plane) + c, value);
                               });
                       });

      for (int64_t channel = block.begin, width; channel < block.end; channel += width)
        with_registers(width = panel_width(layer, channel, block.end), [&](auto registers) {
          constexpr int N = registers, R = kRows<N>, W = N * kLanes;
          const int64_t first = first_word(layer, channel, depth);
          const float* weights = layer.weight.floats() + channel * P * depth;
          Cursor at = start;
          for (int64_t position = 0, tile = 0; position < P; ++position, weights += depth * W) {
            for (; tile * P < block.count * (position + 1); ++tile, at.advance()) {
              fetch(out, at.image, S * at.y, S * at.x, S, S, channel * sizeof(T), W * sizeof(T));
              if (channel + W < block.end) continue;
              fetch(in, next.image, S * next.y + 1, S * next.x + 1, S, S, 0, row_bytes);
              next.advance();
            }
            Ahead ahead = spread<N>(weights + depth * W, block.count);
            for (int64_t row = 0; row < block.count; row += R)
              multiply<T, N>(rows + position * most + row, 1, 0, first, depth, weights, ahead,
                             sums + position * sum_plane + row * W);
          }
          at = start;
          for (int64_t tile = 0; tile < block.count; ++tile, at.advance()) {
            Floats values[S][S][N];
            for (int v = 0; v < N; ++v)
              transform<D>(
                  Tile<S>::At,
                  [&, from = sums + tile * W + v * kLanes, sum_plane = sum_plane](int y, int x) {
                    return load(from + (D * y + x) * sum_plane);
                  },
                  [&](int y, int x, Floats value) { values[y][x][v] = value; });
            for (int64_t y = 0; y < std::min<int64_t>(S, out.height - S * at.y); ++y) {
              Pixel pixels[S] = {ending.at(at.image, S * at.y + y, S * at.x)};
              for (int x = 1; x < S; ++x) pixels[x] = ending.right(pixels[x - 1]);
              ending.template finish<N>(reinterpret_cast<const float*>(values[y]), pixels,
                                        std::min<int64_t>(S, out.width - S * at.x), channel);
            }
          }
        });
    };
  });
}

// Into [panel][position][word][channel of the panel], with zeros for the padding.
template <class T>
void pack_weights(const Layer& layer, int threads) {
  constexpr int P = kPerWord<T>;
  const int64_t channels = round_up(layer.outputs, 16), depth = ceil_div(layer.inputs, P);
  const int64_t count = positions(layer);
  const auto strides = layer.weight_strides;
  parallel_for(channels / kLanes, threads, [&](int64_t begin, int64_t end) {
    for (int64_t channel = begin * kLanes; channel < end * kLanes; channel += kLanes) {
      const int64_t panel = channel - (layer.group ? channel % layer.group : channel) % kPanel;
      const int64_t width = panel_width(layer, panel, channels), lanes = layer.outputs - channel;
      const auto get = [&](int64_t input, int64_t y, int64_t x) {
        if (input >= layer.inputs) return Floats{};
        return gather(layer.weight.floats() + channel * strides[0] + input * strides[1] +
                          y * strides[2] + x * strides[3],
                      strides[0], lanes);
      };
      for (int64_t word = 0; word < depth; ++word) {
        float* to = layer.out.floats() + panel * count * depth + word * width + channel - panel;
        Floats values[36][P];
        for (int part = 0; layer.winograd && part < P; ++part) {
          const auto tap = [&](int y, int x) { return get(word * P + part, y, x); };
          const auto put = [&](int y, int x, Floats value) {
            values[(layer.winograd + 2) * y + x][part] = value;
          };
          if (layer.winograd == 2)
            transform<3>(Tile<2>::G, tap, put);
          else
            transform<3>(Tile<4>::G, tap, put);
        }
        for (int64_t position = 0; position < count; ++position) {
          for (int part = 0; !layer.winograd && part < P; ++part)
            values[0][part] =
                get(word * P + part, position / layer.kernel[1], position % layer.kernel[1]);
          store(to + position * depth * width, words(values[layer.winograd ? position : 0]));
        }
      }
    }
  });
}

}  // namespace

template <>
void convolve<kLevel>(const Layer& layer, Launch launch) {
  if (layer.winograd == 4) return winograd<float, 4>(layer, launch);
  with_type(launch,
            [&]<class T>(T) { (layer.winograd ? winograd<T, 2> : direct<T>)(layer, launch); });
}

template <>
void pack<kLevel>(const Layer& layer, Launch launch) {
  with_type(launch, [&]<class T>(T) { pack_weights<T>(layer, launch.threads); });
}

}  // namespace advfast
