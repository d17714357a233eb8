// 3×3 convolution by tiles (Lavin and Gray 2016): Y = Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A. A 2×2 tile takes 16
// products in place of 36. A 4×4 one takes 36 in place of 144, but would lose too many of bf16's
// bits.
#pragma once

#include <array>

#include "layers/registers.h"

namespace advfast {
namespace {

template <size_t N>
using Line = std::array<Floats, N>;

template <int Side>
struct Tile;

template <>
struct Tile<2> {
  static constexpr auto Bt = [](Line<4> d) {
    return Line<4>{d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]};
  };
  static constexpr auto G = [](Line<3> g) {
    return Line<4>{g[0], (g[0] + g[2] + g[1]) * .5f, (g[0] + g[2] - g[1]) * .5f, g[2]};
  };
  static constexpr auto At = [](Line<4> m) {
    return Line<2>{m[0] + m[1] + m[2], m[1] - m[2] - m[3]};
  };
  // For the weight's gradient.
  static constexpr auto A = [](Line<2> y) {
    return Line<4>{y[0], y[0] + y[1], y[0] - y[1], -y[1]};
  };
  static constexpr auto Gt = [](Line<4> u) {
    return Line<3>{u[0] + (u[1] + u[2]) * .5f, (u[1] - u[2]) * .5f, u[3] + (u[1] + u[2]) * .5f};
  };
};

// At the points 0, ±a, ±b and infinity. These lose fewer bits than the usual ±1 and ±2.
template <>
struct Tile<4> {
  static constexpr float a = .625f, b = 1.5f, aa = a * a, bb = b * b;

  static constexpr auto Bt = [](Line<6> d) {
    const Floats even_a = d[4] - bb * d[2], odd_a = d[3] - bb * d[1];
    const Floats even_b = d[4] - aa * d[2], odd_b = d[3] - aa * d[1];
    return Line<6>{aa * bb * d[0] + (d[4] - (aa + bb) * d[2]),
                   even_a + a * odd_a,
                   even_a - a * odd_a,
                   even_b + b * odd_b,
                   even_b - b * odd_b,
                   aa * bb * d[1] + (d[5] - (aa + bb) * d[3])};
  };
  static constexpr auto G = [](Line<3> g) {
    const auto at = [&](float point, float divisor) {
      return (g[0] + point * (g[1] + point * g[2])) / divisor;
    };
    constexpr float by_a = 2 * aa * (aa - bb), by_b = 2 * bb * (bb - aa);
    return Line<6>{at(0, aa * bb), at(a, by_a), at(-a, by_a), at(b, by_b), at(-b, by_b), g[2]};
  };
  static constexpr auto At = [](Line<6> m) {
    const Floats even_a = m[1] + m[2], odd_a = m[1] - m[2];
    const Floats even_b = m[3] + m[4], odd_b = m[3] - m[4];
    return Line<4>{m[0] + even_a + even_b, a * odd_a + b * odd_b, aa * even_a + bb * even_b,
                   aa * a * odd_a + (bb * b * odd_b + m[5])};
  };
};

// Applies `matrix` along both axes of the N×N square get(row, column); put(row, column, value).
template <int N, class Matrix, class Get, class Put>
__attribute__((flatten)) ADVFAST_INLINE void transform(Matrix matrix, const Get& get,
                                                       const Put& put) {
  using Result = decltype(matrix(Line<N>{}));
  constexpr int M = std::tuple_size_v<Result>;
  Result half[N];
  ADVFAST_UNROLL
  for (int column = 0; column < N; ++column) {
    Line<N> line;
    ADVFAST_UNROLL
    for (int row = 0; row < N; ++row) line[row] = get(row, column);
    half[column] = matrix(line);
  }
  ADVFAST_UNROLL
  for (int row = 0; row < M; ++row) {
    Line<N> line;
    ADVFAST_UNROLL
    for (int column = 0; column < N; ++column) line[column] = half[column][row];
    const Result result = matrix(line);
    ADVFAST_UNROLL
    for (int column = 0; column < M; ++column) put(row, column, result[column]);
  }
}

// Calls body(pixel), where pixel(row, column) is in the N×N square at (top, left), or is `zeros`.
template <int N, class Body>
ADVFAST_INLINE void with_square(const Map& map, int64_t image, int64_t top, int64_t left,
                                const char* zeros, const Body& body) {
  const char* corner = map.at(image, top, left);
  const int64_t y = map.y, x = map.x;
  if (top >= 0 && left >= 0 && top + N <= map.height && left + N <= map.width)
    return body([=](int row, int column) { return corner + row * y + column * x; });
  const char* pixels[N][N];
  for (int row = 0; row < N; ++row)
    for (int column = 0; column < N; ++column) {
      const bool inside = uint64_t(top + row) < uint64_t(map.height) &&
                          uint64_t(left + column) < uint64_t(map.width);
      pixels[row][column] = inside ? corner + row * y + column * x : zeros;
    }
  body([&](int row, int column) { return pixels[row][column]; });
}

}  // namespace
}  // namespace advfast
