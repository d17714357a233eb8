// A convolution's weight gradient: for each tap, or each of Winograd's positions, a sum over
// items (pixels or tiles) of the output's gradient times the input.
#include "layers/winograd.h"
#include "parallel.h"

namespace advfast {
namespace {

constexpr int64_t kSide = 128;  // a task has at most this many outputs, and as many inputs

// sums[row] += Σ over words of grads[word][row] * inputs[word], for one panel of inputs.
template <class T, int N>
__attribute__((noinline)) void multiply(const float* grads, int64_t rows, const float* inputs,
                                        int64_t depth, float* out) {
  constexpr int R = kLanes == 8 || N > 2 ? 4 : 16 / N;
  for (int64_t row = 0; row < rows; row += R, out += R * N * kLanes) {
    Floats sums[R][N];
    ADVFAST_UNROLL
    for (int i = 0; i < R * N; ++i) {
      sums[i / N][i % N] = Floats{};
      __builtin_prefetch(out + i * kLanes);
    }
    const float *from = grads + row, *columns = inputs, *end = inputs + depth * N * kLanes;
    do {
      rank_one<T>(sums, columns, [&](int r) { return from + r; });
      from += rows;
    } while ((columns += N * kLanes) < end);
    ADVFAST_UNROLL
    for (int i = 0; i < R * N; ++i)
      store(out + i * kLanes, load(out + i * kLanes) + sums[i / N][i % N]);
  }
}

template <class T>
struct Gradient {
  static constexpr int P = kPerWord<T>;

  const Layer& layer;
  const Launch launch;
  const Map &in = layer.in, &grad = layer.other;
  const int64_t tile = layer.winograd ? 2 : 1;
  const int64_t down = ceil_div(grad.height, tile), across = ceil_div(grad.width, tile);
  const int64_t items = launch.images * down * across;
  const int64_t positions = layer.winograd ? 16 : layer.kernel[0] * layer.kernel[1];
  const std::vector<char> zeros = std::vector<char>(4 * std::max(in.channels, grad.channels));

  struct Task {
    int64_t output, outputs, input, inputs;
    int64_t size() const { return outputs * inputs; }
  };

  // Where a channel of an item's word goes, in rows that are cut into panels of `panel`.
  struct Plane {
    float* data;
    int64_t channels, panel, depth;
    int64_t pitch() const { return channels * depth + 16; }
    float* at(int64_t word, int64_t channel) const {
      const int64_t start = channel & -panel;
      return data + start * depth + word * std::min(panel, channels - start) + channel - start;
    }
  };

  // One word of tiles, transformed.
  template <int N, class Matrix>
  void spread(const Map& map, Matrix matrix, const Cursor* at, Layer::Pair padding, int64_t first,
              const Plane plane, int64_t word) const {
    alignas(64) float earlier[16 * kSide];  // the first tile of a word of two
    const int64_t pitch = plane.pitch();
    ADVFAST_UNROLL
    for (int part = 0; part < P; ++part) {
      const int64_t top = at[part].image < launch.images ? 2 * at[part].y - padding[0] : -N;
      with_square<N>(map, at[part].image, top, 2 * at[part].x - padding[1], zeros.data(),
                     [&](auto pixel) __attribute__((always_inline)) {
                       for (int64_t c = 0; c < plane.channels; c += kLanes)
                         transform<N>(
                             matrix, [&](int y, int x) { return read<T>(pixel(y, x), first + c); },
                             [&, to = plane.at(word, c)](int y, int x, Floats value) {
                               float* kept = earlier + 16 * c + (4 * y + x) * kLanes;
                               if (part < P - 1) return store(kept, value);
                               Floats values[P] = {load(kept)};
                               values[P - 1] = value;
                               store(to + (4 * y + x) * pitch, words(values));
                             });
                     });
    }
  }

  // One word of pixels, as they are.
  void copy(const Map& map, const Cursor* at, Layer::Pair stride, Layer::Pair shift, int64_t first,
            const Plane plane, int64_t word, int64_t position) const {
    const char* pixels[P];
    for (int part = 0; part < P; ++part) {
      const uint64_t y = at[part].y * stride[0] + shift[0], x = at[part].x * stride[1] + shift[1];
      const bool inside =
          at[part].image < launch.images && y < uint64_t(map.height) && x < uint64_t(map.width);
      pixels[part] = inside ? map.at(at[part].image, y, x) : zeros.data();
    }
    for (int64_t c = 0; c < plane.channels; c += kLanes) {
      Floats values[P];
      for (int part = 0; part < P; ++part) values[part] = read<T>(pixels[part], first + c);
      store(plane.at(word, c) + position * plane.pitch(), words(values));
    }
  }

  int64_t depth(Task task) const {
    return std::clamp<int64_t>(100'000 / (positions * (task.outputs + task.inputs)), 16, 32);
  }

  int64_t scratch_floats(Task task) const {
    return positions * (depth(task) * (task.outputs + task.inputs) + 32);
  }

  // Sums the words from `begin` to `end` into [position][panel][output][input of the panel].
  void sum(Task task, int64_t begin, int64_t end, float* scratch, float* sums) const {
    const Plane grads{scratch, task.outputs, kSide, depth(task)};
    const Plane inputs{scratch + positions * grads.pitch(), task.inputs, kPanel, grads.depth};
    std::fill_n(sums, positions * task.size(), 0.f);
    Cursor next(begin * P, down, across);
    for (; begin < end; begin += grads.depth) {
      const int64_t count = std::min(grads.depth, end - begin);
      for (int64_t word = 0; word < count; ++word) {
        Cursor at[2] = {next, next};
        for (int part = 0; part < P; ++part, next.advance()) at[part] = next;
        if (layer.winograd) {
          spread<2>(grad, Tile<2>::A, at, {0, 0}, task.output, grads, word);
          spread<4>(in, Tile<2>::Bt, at, layer.padding, task.input, inputs, word);
          continue;
        }
        copy(grad, at, {1, 1}, {0, 0}, task.output, grads, word, 0);
        for (int64_t y = 0; y < layer.kernel[0]; ++y)
          for (int64_t x = 0; x < layer.kernel[1]; ++x)
            copy(in, at, layer.stride,
                 {y * layer.dilation[0] - layer.padding[0],
                  x * layer.dilation[1] - layer.padding[1]},
                 task.input, inputs, word, y * layer.kernel[1] + x);
      }
      Cursor soon = next;
      for (int64_t position = 0, item = 0; position < positions; ++position) {
        for (; item * positions < count * P * (position + 1); ++item, soon.advance()) {
          const int64_t rows = tile * layer.stride[0], columns = tile * layer.stride[1];
          fetch(grad, soon.image, tile * soon.y, tile * soon.x, tile, tile, task.output * sizeof(T),
                task.outputs * sizeof(T));
          fetch(in, soon.image, rows * soon.y + tile - 1, columns * soon.x + tile - 1, rows,
                columns, task.input * sizeof(T), task.inputs * sizeof(T));
        }
        for (int64_t c = 0; c < task.inputs; c += kPanel)
          with_registers(task.inputs - c, [&](auto registers) {
            multiply<T, registers>(grads.data + (layer.winograd ? position * grads.pitch() : 0),
                                   task.outputs, inputs.at(0, c) + position * inputs.pitch(), count,
                                   sums + position * task.size() + c * task.outputs);
          });
      }
    }
  }

  // Writes the total of `parts` sums, which lie `pitch` apart, as the weight's gradient.
  void deliver(Task task, float* sums, int64_t parts, int64_t pitch) const {
    for (int64_t part = 1; part < parts; ++part)
      for (int64_t i = 0; i < positions * task.size(); ++i) sums[i] += sums[part * pitch + i];
    const Plane plane{sums, task.inputs, kPanel, task.outputs};
    const auto strides = layer.weight_strides;
    for (int64_t row = 0; row < std::min(task.outputs, layer.outputs - task.output); ++row)
      for (int64_t c = 0; c < task.inputs; c += kLanes) {
        const int64_t lanes = std::min<int64_t>(kLanes, layer.inputs - task.input - c);
        float* first = layer.weight_grad.floats() + (task.output + row) * strides[0] +
                       (task.input + c) * strides[1];
        const auto get = [&](int64_t at) { return load(plane.at(row, c) + at * task.size()); };
        const auto put = [&](int64_t y, int64_t x, Floats value) {
          float* to = first + y * strides[2] + x * strides[3];
          if (strides[1] == 1 && lanes == kLanes) return store(to, value);
          for (int lane = 0; lane < lanes; ++lane) to[lane * strides[1]] = value[lane];
        };
        if (layer.winograd) {
          transform<4>(Tile<2>::Gt, [&](int y, int x) { return get(4 * y + x); }, put);
        } else {
          for (int64_t at = 0; at < positions; ++at)
            put(at / layer.kernel[1], at % layer.kernel[1], get(at));
        }
      }
  }

  void run() const {
    std::vector<Task> tasks;
    for (int64_t output = 0; output < grad.channels; output += kSide)
      for (int64_t input = 0; input < in.channels; input += kSide)
        tasks.push_back({output, std::min(kSide, grad.channels - output), input,
                         std::min(kSide, in.channels - input)});
    const int64_t count = std::ssize(tasks), total = ceil_div(items, P);
    const int64_t pitch = positions * tasks[0].size();
    int64_t scratch = 0;
    for (const Task& task : tasks) scratch = std::max(scratch, scratch_floats(task));

    if (count >= launch.threads) {
      parallel_for(count, launch.threads, [&](int64_t begin, int64_t end) {
        auto* own = reinterpret_cast<float*>(workspace(4 * (scratch + pitch)));
        for (int64_t i = begin; i < end; ++i) {
          sum(tasks[i], 0, total, own, own + scratch);
          deliver(tasks[i], own + scratch, 1, 0);
        }
      });
      return;
    }
    // Too few tasks for the threads, which therefore share each one's items.
    const int64_t parts = launch.threads / count, each = scratch + pitch;
    auto* all = reinterpret_cast<float*>(workspace(4 * count * parts * each));
    parallel_for(count * parts, launch.threads, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i)
        sum(tasks[i / parts], total * (i % parts) / parts, total * (i % parts + 1) / parts,
            all + i * each, all + i * each + scratch);
    });
    parallel_for(count, launch.threads, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i)
        deliver(tasks[i], all + i * parts * each + scratch, parts, each);
    });
  }
};

}  // namespace

template <>
void weight_gradient<kLevel>(const Layer& layer, Launch launch) {
  with_type(launch, [&]<class T>(T) { Gradient<T>{layer, launch}.run(); });
}

}  // namespace advfast
