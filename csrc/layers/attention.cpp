// Attention, a head of one window at a time. The backward pass computes the weights again, so it
// keeps only the queries, keys and values, and memory grows with the tokens and not their square.
#include <cmath>

#include "layers/registers.h"
#include "parallel.h"

namespace advfast {
namespace {

constexpr int64_t kRows = 6, kBlock = 8 * kRows;  // queries in a product, and in a block

// A matrix of words, or of floats. Strides count them.
struct Matrix {
  float* data;
  int64_t down, right = 1;

  float* operator[](int64_t row) const { return data + row * down; }
  Matrix from(int64_t row) const { return {(*this)[row], down, right}; }
  Matrix transposed() const { return {data, right, down}; }
};

template <class T, int N>
__attribute__((noinline)) void panel(Matrix a, Matrix b, Matrix out, int64_t rows, int64_t depth,
                                     bool add) {
  for (int64_t row = 0; row < rows; row += kRows) {
    Floats sums[kRows][N];
    ADVFAST_UNROLL
    for (int r = 0; r < kRows; ++r) {
      ADVFAST_UNROLL
      for (int v = 0; v < N; ++v) sums[r][v] = add ? load(out[row + r] + v * kLanes) : Floats{};
    }
    const float *left = a[row], *right = b.data;
    int64_t words = depth;
    do {
      rank_one<T>(sums, right, [&](int r) { return left + r * a.down; });
      left += a.right, right += b.down;
    } while (--words);
    ADVFAST_UNROLL
    for (int r = 0; r < kRows; ++r) {
      ADVFAST_UNROLL
      for (int v = 0; v < N; ++v) store(out[row + r] + v * kLanes, sums[r][v]);
    }
  }
}

// out = a b, or out += a b, over `depth` values. Rows are rounded up to whole products.
template <class T>
void product(Matrix a, Matrix b, Matrix out, int64_t rows, int64_t depth, int64_t columns,
             bool add = false) {
  for (int64_t c = 0; c < columns; c += kPanel)
    with_registers(columns - c, [&](auto registers) {
      panel<T, registers>(a, {b.data + c, b.down}, {out.data + c, out.down}, rows,
                          ceil_div(depth, kPerWord<T>), add);
    });
}

// One head's tokens in a map.
template <class T>
struct Tokens {
  char* image;
  int64_t pitch;
  const Place* places;
  int64_t count, channels;

  T* operator[](int64_t token) const {
    return reinterpret_cast<T*>(image + places[token].pixel * pitch) + places[token].channel;
  }

  // Into rows of T. Zeros follow, up to `rows`; the padding of each row stays as it is.
  void get(Matrix to, int64_t first, int64_t rows) const {
    for (int64_t row = 0; row < rows; ++row) {
      T* into = reinterpret_cast<T*>(to[row]);
      if (first + row >= count) {
        std::fill_n(into, channels, T{});
        continue;
      }
      const T* from = (*this)[first + row];
      int64_t c = 0;
      for (; c + 16 <= channels; c += 16) std::memcpy(into + c, from + c, 16 * sizeof(T));
      if (c < channels) std::memcpy(into + c, from + c, (channels - c) * sizeof(T));
    }
  }

  void put(int64_t token, const float* from, float factor = 1) const {
    T* to = (*this)[token];
    int64_t c = 0;
    for (; c + kLanes <= channels; c += kLanes) write(to + c, load(from + c) * factor);
    for (; c < channels; ++c) advfast::put(to[c], from[c] * factor);
  }
};

// From rows of T to words that run down the columns, as the right side of a product needs them.
template <class T>
Matrix down_columns(Matrix rows, Matrix room, int64_t count, int64_t columns) {
  if constexpr (kPerWord<T> == 1) return rows;
  for (int64_t row = 0; row < count; row += kPerWord<T>)
    for (int64_t c = 0; c < columns; c += kLanes) {
      Floats values[kPerWord<T>];
      for (int i = 0; i < kPerWord<T>; ++i)
        values[i] = read(reinterpret_cast<T*>(rows[row + i]) + c);
      store(room[row / kPerWord<T>] + c, words(values));
    }
  return room;
}

// Both counts are multiples of 4.
void transpose(Matrix from, Matrix to, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; row += 4)
    for (int64_t c = 0; c < columns; c += 4) {
      __m128 x[4];
      for (int i = 0; i < 4; ++i) x[i] = _mm_loadu_ps(from[row + i] + c);
      _MM_TRANSPOSE4_PS(x[0], x[1], x[2], x[3]);
      for (int i = 0; i < 4; ++i) _mm_storeu_ps(to[c + i] + row, x[i]);
    }
}

template <class T>
class Heads {
 public:
  explicit Heads(const Layer& layer) : layer_(layer) {
    const int64_t bytes = lay_out(nullptr);
    char* room = workspace(bytes);
    std::memset(room, 0, bytes);
    lay_out(room);
  }

  void forward(int64_t image, int64_t head) {
    select(image, head);
    const Matrix values = down_columns<T>(v_, v_down_, keys_, outputs_);
    const Tokens<T> out = tokens(layer_.out, 3);
    for (int64_t first = 0; first < queries_; first += kBlock) {
      const int64_t rows = score(first);
      for (int64_t row = 0; row < rows; ++row)
        for (int64_t c = 0; c < span_; c += kLanes)
          write(reinterpret_cast<T*>(weights_[row]) + c, load(scores_[row] + c));
      product<T>(weights_, values, result_, rows, keys_, outputs_);
      for (int64_t row = 0; row < rows; ++row) out.put(first + row, result_[row], shares_[row]);
    }
  }

  void backward(int64_t image, int64_t head) {
    select(image, head);
    transpose(v_, v_across_, span_, outputs_ / P);
    const Matrix keys = down_columns<T>(k_, k_down_, keys_, inputs_);
    const Tokens<T> given = tokens(layer_.other, 3), query_grad = tokens(layer_.out, 0);
    const float factor = layer_.factor;
    for (int64_t first = 0; first < queries_; first += kBlock) {
      const int64_t rows = score(first), even = round_up(rows, P);
      given.get(g_, first, even);
      product<T>(g_, v_across_, slopes_, even, layer_.outputs, span_);
      if (rows < even) std::fill_n(scores_[rows], span_, 0.f), shares_[rows] = 0;
      for (int64_t row = 0; row < even; row += P) differentiate(row);
      product<T>(weights_, keys, result_, rows, keys_, inputs_);
      for (int64_t row = 0; row < rows; ++row) query_grad.put(first + row, result_[row], factor);
      product<T>(weights_down_.transposed(), down_columns<T>(g_, block_down_, rows, outputs_),
                 v_grad_, keys_, rows, outputs_, first);
      product<T>(slopes_down_.transposed(), down_columns<T>(q_, block_down_, rows, inputs_),
                 k_grad_, keys_, rows, inputs_, first);
    }
    const Tokens<T> key_grad = tokens(layer_.key_grad, 1),
                    value_grad = tokens(layer_.value_grad, 2);
    for (int64_t key = 0; key < keys_; ++key)
      key_grad.put(key, k_grad_[key], factor), value_grad.put(key, v_grad_[key]);
  }

 private:
  static constexpr int P = kPerWord<T>;

  // Returns the bytes that it takes. A matrix that is read transposed has spare words at its end.
  int64_t lay_out(char* room) {
    int64_t used = 0;
    const auto take = [&](int64_t rows, int64_t columns) {
      const Matrix matrix{room ? reinterpret_cast<float*>(room + used) : nullptr, columns};
      used += round_up(4 * (rows * columns + kRows), 64);
      return matrix;
    };
    const int64_t wider = std::max(inputs_, outputs_);
    q_ = take(kBlock, inputs_ / P), k_ = take(span_, inputs_ / P), v_ = take(span_, outputs_ / P);
    k_across_ = take(inputs_ / P, span_), scores_ = take(kBlock, span_);
    weights_ = take(kBlock, span_ / P), result_ = take(kBlock, wider);
    if (layer_.kind == Kind::attend) return v_down_ = take(span_ / P, outputs_), used;
    g_ = take(kBlock, outputs_ / P), block_down_ = take(kBlock / P, wider);
    k_down_ = take(span_ / P, inputs_), v_across_ = take(outputs_ / P, span_);
    slopes_ = take(kBlock, span_);
    weights_down_ = take(kBlock / P, span_), slopes_down_ = take(kBlock / P, span_);
    k_grad_ = take(keys_ + kRows, inputs_), v_grad_ = take(keys_ + kRows, outputs_);
    return used;
  }

  // `role` counts queries, keys, values and results.
  Tokens<T> tokens(const Map& map, int role) const {
    const int64_t starts[] = {0, queries_, queries_ + keys_, queries_ + 2 * keys_};
    const auto* table = reinterpret_cast<const Place*>(layer_.table.data);
    return {map.at(image_, 0, 0), map.x, table + head_ * 2 * (queries_ + keys_) + starts[role],
            role % 3 ? keys_ : queries_, role < 2 ? layer_.inputs : layer_.outputs};
  }

  void select(int64_t image, int64_t head) {
    image_ = image, head_ = head;
    tokens(layer_.key, 1).get(k_, 0, keys_);
    tokens(layer_.value, 2).get(v_, 0, keys_);
    transpose(k_, k_across_, span_, inputs_ / P);
  }

  // The softmax of a block of queries: `scores_` times the `shares_` of their rows, whose number it
  // returns. The bias shuts out the keys that only pad a row.
  int64_t score(int64_t first) {
    const int64_t rows = std::min(kBlock, queries_ - first), span = span_;
    tokens(layer_.in, 0).get(q_, first, round_up(rows, P));
    product<T>(q_, k_across_, scores_, rows, layer_.inputs, span);
    const float factor = layer_.factor;
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t line = layer_.biases ? head_ % layer_.biases * queries_ + first + row : 0;
      const float* bias = layer_.bias.floats() + line * span;
      float* scores = scores_[row];
      Floats most = splat(-INFINITY);
      for (int64_t c = 0; c < span; c += kLanes) {
        const Floats value = load(scores + c) * factor + load(bias + c);
        most = kLarger(most, value);
        store(scores + c, value);
      }
      shares_[row] = across(most, kLarger);
    }
    for (int64_t row = 0; row < rows; ++row) {
      float* scores = scores_[row];
      const float most = shares_[row];
      Floats total{};
      for (int64_t c = 0; c < span; c += kLanes) {
        const Floats value = exponential<T>(load(scores + c) - most);
        total += value;
        store(scores + c, value);
      }
      shares_[row] = 1 / across(total, kPlus);
    }
    return rows;
  }

  // Through the softmax, for the rows of one word. The result goes to `weights_` and
  // `slopes_down_`.
  ADVFAST_INLINE void differentiate(int64_t row) {
    const int64_t span = span_;
    const Matrix scores = scores_.from(row), slopes = slopes_.from(row), out = weights_.from(row);
    float *weights_down = weights_down_[row / P], *slopes_down = slopes_down_[row / P];
    float means[P], shares[P];
    for (int i = 0; i < P; ++i) {
      Floats total{};
      for (int64_t c = 0; c < span; c += kLanes) total += load(scores[i] + c) * load(slopes[i] + c);
      shares[i] = shares_[row + i], means[i] = across(total, kPlus) * shares[i];
    }
    for (int64_t c = 0; c < span; c += kLanes) {
      Floats weights[P], grads[P];
      for (int i = 0; i < P; ++i) {
        weights[i] = load(scores[i] + c) * shares[i];
        grads[i] = weights[i] * (load(slopes[i] + c) - means[i]);
        write(reinterpret_cast<T*>(out[i]) + c, grads[i]);
      }
      store(weights_down + c, words(weights));
      store(slopes_down + c, words(grads));
    }
  }

  const Layer& layer_;
  const int64_t queries_ = layer_.queries, keys_ = layer_.keys, span_ = round_up(keys_, 16);
  const int64_t inputs_ = round_up(layer_.inputs, 16), outputs_ = round_up(layer_.outputs, 16);
  int64_t image_ = 0, head_ = 0;
  // Rows of T: a block's queries, weights and given gradient, and all keys and values.
  Matrix q_{}, weights_{}, g_{}, k_{}, v_{};
  // The right sides of products: transposed, or with words that run down the columns.
  Matrix k_across_{}, v_across_{}, k_down_{}, v_down_{}, block_down_{}, weights_down_{},
      slopes_down_{};
  Matrix scores_{}, slopes_{}, result_{}, k_grad_{}, v_grad_{};  // floats
  float shares_[kBlock];
};

}  // namespace

template <>
void attention<kLevel>(const Layer& layer, Launch launch) {
  with_type(launch, [&]<class T>(T) {
    parallel_for(launch.images * layer.heads, launch.threads, [&](int64_t begin, int64_t end) {
      Heads<T> heads(layer);
      for (int64_t task = begin; task < end; ++task) {
        if (layer.kind == Kind::attend)
          heads.forward(task / layer.heads, task % layer.heads);
        else
          heads.backward(task / layer.heads, task % layer.heads);
      }
    });
  });
}

}  // namespace advfast
