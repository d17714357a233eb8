// Hamming search and retrieval metrics: the data layout and the CPU entry points.
#pragma once

#include <cstdint>

#include "level.h"

namespace advfast::hamming {

// The database is stored as (blocks, words, kBlock) 32-bit words, so that a vector or a warp
// loads the same word of consecutive codes. The last block is padded.
constexpr int kBlock = 64;
constexpr int kMaxBits = 4096;
constexpr int kClassIdWords = 2;

// Queries against a database. Queries are plain (count, words) rows. Labels, where there are any,
// are laid out like the codes: multi-hot bits, or with `class_ids` the words of an integer.
struct Pairs {
  const uint32_t* codes = nullptr;
  const uint32_t* queries = nullptr;
  const uint32_t* labels = nullptr;
  const uint32_t* query_labels = nullptr;
  int64_t size = 0;
  int64_t query_count = 0;
  int bits = 0;
  int words = 0;
  int label_words = 0;
  bool class_ids = false;
};

// Average precision looks at the first `rank` items and the first `hits` relevant ones.
struct Cutoff {
  int32_t rank, hits;
};

// Query q's first offsets[q + 1] - offsets[q] items go to ids and distances from offsets[q] on.
struct Rankings {
  const int64_t* offsets;
  int32_t* distances;
  int64_t* ids;
};

// out: (queries, size).
template <Level>
void distances(const Pairs&, int32_t* out, int64_t threads);

// out: (queries), the items at `radius` or nearer.
template <Level>
void count_within(const Pairs&, int radius, int64_t* out, int64_t threads);

// No query may ask for more items than it has within `radius`.
template <Level>
void nearest(const Pairs&, int radius, const Rankings&, int64_t threads);

// out: (queries, bits + 1, 2), the irrelevant and the relevant items at each distance.
template <Level>
void count(const Pairs&, int32_t* out, int64_t threads);

// out: (queries, 3), the sum of the precisions at the hits inside the cutoff, the number of
// those hits, and the number of relevant items.
template <Level>
void sum_precisions(const Pairs&, Cutoff, double* out, int64_t threads);

}  // namespace advfast::hamming
