// Counts per distance and sums of precisions, without a sort.
#include <vector>

#include "hamming/hamming.h"
#include "hamming/tile.h"

namespace advfast::hamming {
namespace {

struct Tally {
  double sum = 0;
  int32_t terms = 0;
};

// Division is the slow step, so two fractions share one: a/b + c/d = (ad + cb) / bd.
Tally tally(const Hits& found, Cutoff cutoff) {
  const int half = found.size / 32 * 16;
  double sum = 0;
  int32_t terms = 0;
  const auto counted = [&](int hit) {
    return found.hits[hit] & -int32_t{inside(found.rank[hit], found.hits[hit], cutoff)};
  };
#pragma omp simd reduction(+ : sum, terms)
  for (int hit = 0; hit < half; ++hit) {
    const int32_t a = counted(hit), c = counted(half + hit);
    const double b = found.rank[hit], d = found.rank[half + hit];
    sum += (a * d + c * b) / (b * d);
    terms += (a > 0) + (c > 0);
  }
  for (int hit = 2 * half; hit < found.size; ++hit) {
    sum += static_cast<double>(counted(hit)) / found.rank[hit];
    terms += counted(hit) > 0;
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
