// Bindings of the Hamming kernels. Shapes are checked here, so that the kernels need not.
#include "hamming/hamming.h"

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstring>
#include <initializer_list>
#include <limits>
#include <stdexcept>

#include "bind/hamming_launch.h"
#include "parallel.h"

namespace py = pybind11;

namespace advfast::hamming {
namespace {

void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

// Never converts, since writes to a copy would be lost.
template <class T>
const T* input(const py::array& array, std::initializer_list<int64_t> shape) {
  require(py::isinstance<py::array_t<T, py::array::c_style>>(array), "wrong dtype or strides");
  require(std::equal(shape.begin(), shape.end(), array.shape(), array.shape() + array.ndim()),
          "wrong shape");
  return static_cast<const T*>(array.data());
}

template <class T>
T* output(py::array& array, std::initializer_list<int64_t> shape) {
  input<T>(array, shape);
  return static_cast<T*>(array.mutable_data());
}

const uint32_t* words(const py::array& array, std::initializer_list<int64_t> shape) {
  return reinterpret_cast<const uint32_t*>(input<int32_t>(array, shape));
}

Pairs without_queries(const py::array& codes, int64_t size, int bits, int64_t query_count) {
  require(size > 0 && size <= std::numeric_limits<int32_t>::max() - kBlock, "size out of range");
  require(bits > 0 && bits <= kMaxBits, "bits out of range");
  Pairs pairs{.size = size, .query_count = query_count, .bits = bits, .words = (bits + 31) / 32};
  pairs.codes = words(codes, {(size - 1) / kBlock + 1, pairs.words, kBlock});
  return pairs;
}

Pairs make_pairs(const py::array& codes, int64_t size, int bits, const py::array& queries) {
  Pairs pairs = without_queries(codes, size, bits, queries.shape(0));
  pairs.queries = words(queries, {pairs.query_count, pairs.words});
  return pairs;
}

Pairs with_labels(Pairs pairs, const py::array& labels, const py::array& query_labels,
                  bool class_ids) {
  pairs.label_words = static_cast<int>(labels.shape(1));
  require(class_ids ? pairs.label_words == kClassIdWords : pairs.label_words > 0, "wrong labels");
  pairs.labels = words(labels, {(pairs.size - 1) / kBlock + 1, pairs.label_words, kBlock});
  pairs.query_labels = words(query_labels, {pairs.query_count, pairs.label_words});
  pairs.class_ids = class_ids;
  return pairs;
}

// Runs a kernel without the GIL. With no thread count, OpenMP's default applies.
template <class Kernel, class... Arguments>
void run(Kernel kernel, int64_t threads, const Arguments&... arguments) {
  if (threads < 1) threads = default_threads();
  py::gil_scoped_release release;
  kernel(arguments..., threads);
}

// A whole search for a few packed queries, where Python's steps would outweigh the kernel.
// Returns None for any other queries, which the general path then converts or refuses.
py::object search_few(const py::array& codes, int64_t size, int bits, py::handle given, int64_t k,
                      int64_t threads) {
  constexpr int64_t kFew = 16;
  if (!py::isinstance<py::array_t<uint8_t, py::array::c_style>>(given)) return py::none();
  const auto bytes = py::reinterpret_borrow<py::array>(given);
  if (bytes.ndim() != 2 || bytes.shape(0) > kFew || 8 * bytes.shape(1) != bits) return py::none();
  require(k > 0 && k <= size, "k out of range");

  Pairs pairs = without_queries(codes, size, bits, bytes.shape(0));
  uint32_t queries[kFew * kMaxBits / 32];
  int64_t offsets[kFew + 1] = {};
  for (int64_t query = 0; query < pairs.query_count; ++query) {
    queries[(query + 1) * pairs.words - 1] = 0;
    std::memcpy(queries + query * pairs.words, bytes.data(query), bits / 8);
    offsets[query + 1] = (query + 1) * k;
  }
  pairs.queries = queries;
  py::array_t<int32_t> distances({pairs.query_count, k});
  py::array_t<int64_t> ids({pairs.query_count, k});
  run(ADVFAST_DISPATCH(nearest), threads, pairs, bits,
      Rankings{offsets, distances.mutable_data(), ids.mutable_data()});
  return py::make_tuple(distances, ids);
}

void run_on_host(const Launch& launch, uintptr_t) {
  for (int64_t task = 0; task < launch.tasks(); ++task) run_task(launch, task);
}

}  // namespace

void bind_hamming(py::module_& module) {
  using Array = const py::array&;

  module.def("hamming_distances", [](Array codes, int64_t size, int bits, Array queries,
                                     py::array out, int64_t threads) {
    const Pairs pairs = make_pairs(codes, size, bits, queries);
    run(ADVFAST_DISPATCH(distances), threads, pairs,
        output<int32_t>(out, {pairs.query_count, size}));
  });

  module.def("hamming_count_within", [](Array codes, int64_t size, int bits, Array queries,
                                        int radius, py::array out, int64_t threads) {
    const Pairs pairs = make_pairs(codes, size, bits, queries);
    require(radius >= 0 && radius <= bits, "radius out of range");
    run(ADVFAST_DISPATCH(count_within), threads, pairs, radius,
        output<int64_t>(out, {pairs.query_count}));
  });

  module.def("hamming_nearest", [](Array codes, int64_t size, int bits, Array queries, int radius,
                                   Array offsets, py::array distances, py::array ids,
                                   int64_t threads) {
    const Pairs pairs = make_pairs(codes, size, bits, queries);
    const Rankings out{input<int64_t>(offsets, {pairs.query_count + 1}),
                       output<int32_t>(distances, {ids.size()}),
                       output<int64_t>(ids, {ids.size()})};
    require(radius >= 0 && radius <= bits, "radius out of range");
    require(out.offsets[0] >= 0 && out.offsets[pairs.query_count] <= ids.size() &&
                std::is_sorted(out.offsets, out.offsets + offsets.size()),
            "offsets out of range");
    run(ADVFAST_DISPATCH(nearest), threads, pairs, radius, out);
  });

  module.def("hamming_count", [](Array codes, int64_t size, int bits, Array queries, Array labels,
                                 Array query_labels, bool class_ids, py::array out,
                                 int64_t threads) {
    const Pairs pairs =
        with_labels(make_pairs(codes, size, bits, queries), labels, query_labels, class_ids);
    run(ADVFAST_DISPATCH(count), threads, pairs,
        output<int32_t>(out, {pairs.query_count, bits + 1, 2}));
  });

  module.def("hamming_sum_precisions",
             [](Array codes, int64_t size, int bits, Array queries, Array labels,
                Array query_labels, bool class_ids, int32_t max_rank, int32_t max_hits,
                py::array out, int64_t threads) {
               const Pairs pairs = with_labels(make_pairs(codes, size, bits, queries), labels,
                                               query_labels, class_ids);
               run(ADVFAST_DISPATCH(sum_precisions), threads, pairs, Cutoff{max_rank, max_hits},
                   output<double>(out, {pairs.query_count, 3}));
             });

  module.def("hamming_search_few", &search_few);
  bind_launch(module, &run_on_host);
}

}  // namespace advfast::hamming
