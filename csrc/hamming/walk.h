// The pass that depends on database order, shared by the CPU kernels and the CUDA kernel.
//
// Counts per distance and a prefix sum tell each chunk of the database where its items at each
// distance start in the ranking. A walk over the chunk then gives every item its rank.
#pragma once

#include <cstdint>

#include "hamming/hamming.h"

#ifdef __CUDACC__
#define ADVFAST_SHARED __host__ __device__ __forceinline__
#else
#define ADVFAST_SHARED inline __attribute__((always_inline))
#endif

namespace advfast::hamming {

// The items ranked so far, and the relevant ones among them: one word, so one add moves both.
struct Cursor {
  uint64_t word;

  ADVFAST_SHARED int32_t rank() const { return static_cast<int32_t>(word); }
  ADVFAST_SHARED int32_t hits() const { return static_cast<int32_t>(word >> 32); }
  ADVFAST_SHARED void advance(uint64_t items, uint64_t relevant) { word += items | relevant << 32; }
};

// An item's key is 2 * distance + relevant. Calls visit(item, key, cursor) in index order; the
// cursor includes the item, so ranks count from 1.
template <class KeyOf, class Visit>
ADVFAST_SHARED void walk(int64_t begin, int64_t end, Cursor* cursors, KeyOf key_of, Visit visit) {
  for (int64_t item = begin; item < end; ++item) {
    const uint32_t key = key_of(item);
    Cursor cursor = cursors[key >> 1];
    cursor.advance(1, key & 1);
    cursors[key >> 1] = cursor;
    visit(item, key, cursor);
  }
}

ADVFAST_SHARED bool inside(int32_t rank, int32_t hits, Cutoff cutoff) {
  return (rank <= cutoff.rank) & (hits <= cutoff.hits);
}

ADVFAST_SHARED uint32_t count_bits(uint32_t word) {
#ifdef __CUDA_ARCH__
  return __popc(word);
#else
  return __builtin_popcount(word);
#endif
}

// Where an item's first word lies; the others follow kBlock apart.
ADVFAST_SHARED int64_t locate(int64_t item, int words) {
  return (item & -int64_t{kBlock}) * words + (item & (kBlock - 1));
}

ADVFAST_SHARED uint32_t pair_key(const Pairs& pairs, int64_t query, int64_t item) {
  const uint32_t* code = pairs.codes + locate(item, pairs.words);
  uint32_t distance = 0;
  for (int word = 0; word < pairs.words; ++word)
    distance += count_bits(code[word * kBlock] ^ pairs.queries[query * pairs.words + word]);
  uint32_t found = 0;
  for (int word = 0; word < pairs.label_words; ++word) {
    const uint32_t theirs = pairs.labels[locate(item, pairs.label_words) + word * kBlock];
    const uint32_t ours = pairs.query_labels[query * pairs.label_words + word];
    found |= pairs.class_ids ? theirs ^ ours : theirs & ours;
  }
  return 2 * distance + (pairs.label_words > 0 && (found == 0) == pairs.class_ids);
}

// One launch of the CUDA kernel. It fills `rankings` without labels, and `sums` with them.
struct Launch {
  Pairs pairs;
  int64_t chunk, chunks;
  Cursor* cursors;  // (queries, chunks, bits + 1)
  Rankings rankings;
  Cutoff cutoff;
  double* sums;  // (queries, chunks, 2): the precisions and their number

  ADVFAST_SHARED int64_t tasks() const { return pairs.query_count * chunks; }
};

// One CUDA thread's work. Neighbours take the same chunk, so a warp loads each code once.
ADVFAST_SHARED void run_task(const Launch& launch, int64_t task) {
  const Pairs& pairs = launch.pairs;
  const int64_t query = task % pairs.query_count, chunk = task / pairs.query_count;
  const int64_t begin = chunk * launch.chunk, slot = query * launch.chunks + chunk;
  const int64_t end = begin + launch.chunk < pairs.size ? begin + launch.chunk : pairs.size;
  Cursor* cursors = launch.cursors + slot * (pairs.bits + 1);
  const auto key_of = [&](int64_t item) { return pair_key(pairs, query, item); };

  if (pairs.label_words == 0) {
    const Rankings& out = launch.rankings;
    const int64_t first = out.offsets[query], wanted = out.offsets[query + 1] - first;
    walk(begin, end, cursors, key_of, [&](int64_t item, uint32_t key, Cursor cursor) {
      if (cursor.rank() > wanted) return;
      out.ids[first + cursor.rank() - 1] = item;
      out.distances[first + cursor.rank() - 1] = static_cast<int32_t>(key >> 1);
    });
    return;
  }
  double sum = 0;
  int32_t terms = 0;
  walk(begin, end, cursors, key_of, [&](int64_t, uint32_t key, Cursor cursor) {
    if (!(key & 1) || !inside(cursor.rank(), cursor.hits(), launch.cutoff)) return;
    sum += static_cast<double>(cursor.hits()) / cursor.rank();
    ++terms;
  });
  launch.sums[2 * slot] = sum;
  launch.sums[2 * slot + 1] = terms;
}

}  // namespace advfast::hamming
