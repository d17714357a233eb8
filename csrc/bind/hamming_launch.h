// The binding of the CUDA kernel, and of its stand-in that runs the same tasks on the CPU.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>

#include "hamming/walk.h"

namespace advfast::hamming {

// Arrays arrive as addresses, since they may be on a device. The caller answers for their shapes.
inline void bind_launch(pybind11::module_& module, void (*run)(const Launch&, uintptr_t stream)) {
  using namespace pybind11::literals;
  using Address = uintptr_t;
  module.def(
      "hamming_walk",
      [run](Address codes, Address queries, int64_t size, int64_t query_count, int bits,
            int64_t chunk, Address cursors, Address stream, Address labels, Address query_labels,
            int label_words, bool class_ids, int32_t max_rank, int32_t max_hits, Address sums,
            Address offsets, Address distances, Address ids) {
        const auto words = [](Address at) { return reinterpret_cast<const uint32_t*>(at); };
        run({{words(codes), words(queries), words(labels), words(query_labels), size, query_count,
              bits, (bits + 31) / 32, label_words, class_ids},
             chunk,
             (size - 1) / chunk + 1,
             reinterpret_cast<Cursor*>(cursors),
             {reinterpret_cast<const int64_t*>(offsets), reinterpret_cast<int32_t*>(distances),
              reinterpret_cast<int64_t*>(ids)},
             {max_rank, max_hits},
             reinterpret_cast<double*>(sums)},
            stream);
      },
      pybind11::call_guard<pybind11::gil_scoped_release>(), pybind11::kw_only(), "codes"_a,
      "queries"_a, "size"_a, "query_count"_a, "bits"_a, "chunk"_a, "cursors"_a, "stream"_a,
      "labels"_a = 0, "query_labels"_a = 0, "label_words"_a = 0, "class_ids"_a = false,
      "max_rank"_a = 0, "max_hits"_a = 0, "sums"_a = 0, "offsets"_a = 0, "distances"_a = 0,
      "ids"_a = 0);
}

}  // namespace advfast::hamming
