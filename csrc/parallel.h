// The kernels' threads, which are torch's own: both use the process's one OpenMP pool.
#pragma once

#include <algorithm>
#include <cstdint>

namespace advfast {

// OpenMP's count, for callers that have none from torch.
int default_threads();

// Whether this process may have been forked with a pool, whose threads it would wait for in vain.
bool may_have_lost_threads();

// Calls run(context, part) for each of `parts`, on as many threads.
// An exception, such as a failed allocation, is rethrown in the caller.
void run_parts(int parts, void (*run)(const void*, int), const void* context);

// Calls body(begin, end) on up to `threads` even, disjoint parts of [0, count).
template <class Body>
void parallel_for(int64_t count, int64_t threads, const Body& body) {
  const int parts = static_cast<int>(std::min(count, threads));
  if (parts <= 1) {
    if (count > 0) body(int64_t{0}, count);
    return;
  }
  const struct Work {
    const Body& body;
    int64_t count, parts;
  } work{body, count, parts};
  const auto run = [](const void* context, int part) {
    const Work work = *static_cast<const Work*>(context);
    work.body(work.count * part / work.parts, work.count * (part + 1) / work.parts);
  };
  run_parts(parts, run, &work);
}

}  // namespace advfast
