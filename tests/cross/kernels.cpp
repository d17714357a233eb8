// Calls each portable kernel on the arrays in the current folder, and writes its outputs there.
// It stands in for the bindings on an emulated CPU, where Python and torch would be too slow.
#include <filesystem>
#include <fstream>
#include <vector>

#include "hamming/hamming.h"
#include "ops/ops.h"

using namespace advfast;

constexpr Level kPortable = Level::portable;
constexpr int kThreads = 3;

template <class T>
std::vector<T> read(const char* name) {
  std::vector<T> values(std::filesystem::file_size(name) / sizeof(T));
  std::ifstream(name).read(reinterpret_cast<char*>(values.data()), values.size() * sizeof(T));
  return values;
}

template <class T>
void write(const char* name, const std::vector<T>& values) {
  std::ofstream(name).write(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T));
}

void ops() {
  const auto sizes = read<int64_t>("sizes");
  const int64_t count = sizes[0], side = sizes[1], plane = side * side;
  const Shape shape{count, 3, side, side};
  const auto batch = [&](std::vector<float>& x) {
    return Batch{x.data(), false, 3 * plane, plane, side, 1};
  };
  const auto channels_last = [&](std::vector<float>& x) {
    return Batch{x.data(), false, 3 * plane, 1, 3 * side, 3};
  };
  auto images = read<float>("images"), clean = read<float>("clean"), grad = read<float>("grad");
  std::vector<float> out(images.size()), views(grad.size()), means(count), losses(count);

  const Smoothing taps{0.25f, 0.5f, false};
  std::vector<uint8_t> held(images.size());
  smooth_project<kPortable>(shape, taps, batch(images), batch(clean), 0.25f, false, out.data(),
                            held.data(), kThreads);
  write("projected", out);
  smooth_project_backward<kPortable>(shape, taps, batch(clean), held.data(), out.data(), kThreads);
  write("projected_grad", out);

  const auto params = read<ViewParams>("params");
  const float scale[] = {1, 2, 3}, shift[] = {0, -1, 1};
  const Affine affine{scale, shift};
  sic_views<kPortable>(shape, batch(images), params.data(), affine, channels_last(views),
                       means.data(), kThreads);
  write("views", views);
  sic_views_backward<kPortable>(shape, channels_last(grad), batch(images), params.data(),
                                means.data(), affine, batch(out), kThreads);
  write("views_grad", out);

  const int64_t target = 5;
  cosine_loss<kPortable>({images.data(), false, count, 3 * plane, 3 * plane, 1}, &target, 0,
                         Reduction::none, losses.data(), out.data(), kThreads);
  write("losses", losses);
  write("losses_grad", out);

  const std::vector<float> step(count, 0.125f), momentum(count, 0.25f);
  const Ascent ascent{images.data(), clean.data(),    grad.data(), clean.data(),
                      step.data(),   momentum.data(), out.data()};
  for (const bool l2 : {false, true}) {
    projected_step<kPortable>(ascent, count, 3 * plane, 0.25f, l2, kThreads);
    write(l2 ? "l2" : "linf", out);
  }
}

void search() {
  using namespace hamming;
  const auto sizes = read<int64_t>("sizes");
  const int64_t size = sizes[0], queries = sizes[1], k = sizes[3];
  const int bits = sizes[2], radius = sizes[4];
  const auto codes = read<uint32_t>("codes"), query_codes = read<uint32_t>("query_codes");
  const auto labels = read<uint32_t>("labels"), query_labels = read<uint32_t>("query_labels");
  Pairs pairs{codes.data(), query_codes.data(), nullptr, nullptr, size, queries, bits,
              (bits + 31) / 32};

  std::vector<int32_t> matrix(queries * size), top(queries * k), counts(queries * (bits + 1) * 2);
  std::vector<int64_t> within(queries), ids(queries * k), offsets;
  std::vector<double> sums(queries * 3);
  for (int64_t query = 0; query <= queries; ++query) offsets.push_back(query * k);
  distances<kPortable>(pairs, matrix.data(), kThreads);
  count_within<kPortable>(pairs, radius, within.data(), kThreads);
  nearest<kPortable>(pairs, bits, {offsets.data(), top.data(), ids.data()}, kThreads);

  pairs.labels = labels.data(), pairs.query_labels = query_labels.data();
  pairs.label_words = query_labels.size() / queries, pairs.class_ids = sizes[5];
  count<kPortable>(pairs, counts.data(), kThreads);
  sum_precisions<kPortable>(pairs, {int32_t(size), int32_t(size)}, sums.data(), kThreads);

  write("distances", matrix), write("within", within), write("top", top), write("ids", ids);
  write("counts", counts), write("sums", sums);
}

int main(int, char** arguments) { arguments[1] == std::string("ops") ? ops() : search(); }
