#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>

namespace advfast {

// Calls body(begin, end) on up to `threads` even, disjoint parts of [0, count).
// An exception, such as a failed allocation, is rethrown in the caller.
template <class Body>
void parallel_for(int64_t count, int64_t threads, const Body& body) {
  const int parts = static_cast<int>(std::min(count, threads));
  if (parts <= 1) {
    if (count > 0) body(int64_t{0}, count);
    return;
  }
  std::exception_ptr failure;
#pragma omp parallel for num_threads(parts) schedule(static)
  for (int part = 0; part < parts; ++part) {
    try {
      body(count * part / parts, count * (part + 1) / parts);
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace advfast
