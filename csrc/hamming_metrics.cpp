// Counts per distance and sums of precisions, without a sort.
#include <vector>

#include "hamming.h"
#include "hamming_tile.h"

namespace advfast::hamming {
namespace {

struct Tally {
  double sum = 0;
  int32_t terms = 0;
};

Tally tally(const Hits& found, Cutoff cutoff) {
  double sum = 0;
  int32_t terms = 0;
#pragma omp simd reduction(+ : sum, terms)
  for (int hit = 0; hit < found.size; ++hit) {
    sum += precision(found.rank[hit], found.hits[hit], cutoff);
    terms += inside(found.rank[hit], found.hits[hit], cutoff);
  }
  return {sum, terms};
}

}  // namespace

template <>
void count<kLevel>(const Pairs& pairs, int32_t* out, int64_t threads) {
  const int keys = 2 * (pairs.bits + 1);
  for_each_census(pairs, threads, [&](Census& census, int64_t first, int64_t last, int64_t) {
    for (int64_t query = first; query < last; ++query)
      for (int key = 0; key < keys; ++key) out[query * keys + key] = census.count(query, key);
  });
}

template <>
void sum_precisions<kLevel>(const Pairs& pairs, Cutoff cutoff, double* out, int64_t threads) {
  const int64_t tile = key_tile_size(pairs), tiles = tile_count(pairs, tile);
  for_each_census(pairs, threads, [&](Census& census, int64_t first, int64_t last, int64_t parts) {
    for (int64_t query = first; query < last; ++query)
      out[3 * query + 2] = census.start_cursors(query).hits();

    std::vector<Tally> tallies((last - first) * tiles);
    for_each_tile(pairs, tile, first, last, parts,
                  [&](int64_t part, int64_t query, int64_t begin, int64_t end) {
                    Hits found;
                    Tile(pairs, query, begin, end).rank(census.cursors(query, part), cutoff, found);
                    tallies[(query - first) * tiles + begin / tile] = tally(found, cutoff);
                  });

    for (int64_t query = first; query < last; ++query) {
      out[3 * query] = out[3 * query + 1] = 0;
      for (int64_t index = 0; index < tiles; ++index) {
        out[3 * query] += tallies[(query - first) * tiles + index].sum;
        out[3 * query + 1] += tallies[(query - first) * tiles + index].terms;
      }
    }
  });
}

}  // namespace advfast::hamming
