// F(2×2, 3×3) of Lavin and Gray 2016: 16 products in place of 36 for each 2×2 tile of outputs,
// Y = Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A. Larger tiles would lose too many of bf16's bits.
#pragma once

#include <array>

#include "layer_lanes.h"

namespace advfast {
namespace {

template <size_t N>
using Line = std::array<Floats, N>;

constexpr auto kBt = [](Line<4> d) {
  return Line<4>{d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]};
};
constexpr auto kAt = [](Line<4> m) { return Line<2>{m[0] + m[1] + m[2], m[1] - m[2] - m[3]}; };
constexpr auto kA = [](Line<2> y) { return Line<4>{y[0], y[0] + y[1], y[0] - y[1], -y[1]}; };
constexpr auto kG = [](Line<3> g) {
  return Line<4>{g[0], (g[0] + g[2] + g[1]) * .5f, (g[0] + g[2] - g[1]) * .5f, g[2]};
};
constexpr auto kGt = [](Line<4> u) {
  return Line<3>{u[0] + (u[1] + u[2]) * .5f, (u[1] - u[2]) * .5f, u[3] + (u[1] + u[2]) * .5f};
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
