// The distance matrix, and the nearest items in index order.
#include <algorithm>
#include <bit>
#include <memory>
#include <vector>

#include "hamming.h"
#include "hamming_tile.h"

namespace advfast::hamming {
namespace {

constexpr int64_t kScanTileWords = 1 << 13;  // 32 kB, the L1 cache
constexpr int64_t kScanGroup = 32;           // queries that share one read of the database

// One query's output. Ranks past its end land in a spare slot, which is cheaper than a branch.
class Ranking {
 public:
  Ranking(const Rankings& all, int64_t query)
      : size(all.offsets[query + 1] - all.offsets[query]),
        ids_(all.ids + all.offsets[query]),
        distances_(all.distances + all.offsets[query]) {}

  void put(Cursor cursor, int64_t id) {
    int64_t* const slots[] = {&spare_, ids_ + std::min<int64_t>(cursor.rank(), size) - 1};
    *slots[cursor.rank() <= size] = id;
  }

  // The distances are runs, so they follow from the cursors before any item is placed.
  void fill_distances(const Cursor* starts, int bits) const {
    for (int distance = 0; distance <= bits && starts[distance].rank() < size; ++distance) {
      const int64_t end = distance < bits ? starts[distance + 1].rank() : size;
      std::fill(distances_ + starts[distance].rank(), distances_ + std::min(end, size), distance);
    }
  }

  const int64_t size;

 private:
  int64_t* ids_;
  int32_t* distances_;
  int64_t spare_;
};

// The items of one part of the database that may be among a query's nearest k, in index order.
// Fewer than k counted items are nearer than `limit_`, and only such items are still of use.
class alignas(64) Candidates {
 public:
  Candidates(int64_t largest_k, int bits)
      : room_(3 * largest_k + 256),
        capacity_(room_ + batch(largest_k) + 2 * kStep),
        store_(new int32_t[2 * capacity_ + bits + 2]),
        ids_(store_.get()),
        distances_(ids_ + capacity_),
        counts_(distances_ + capacity_) {}

  void reset(int64_t k, int radius) {
    k_ = k;
    limit_ = k > 0 ? radius + 1 : 0;
    size_ = counted_ = nearer_ = 0;
    std::fill_n(counts_, radius + 2, 0);
  }

  __attribute__((flatten)) void collect(const Pairs& pairs, int64_t query, int64_t begin,
                                        int64_t end) {
    int32_t limit = limit_;
    if (limit == 0) return;
    scan(pairs, query, begin, end, [&](int64_t first, const Step& step) {
      const Vec best = lower(lower(step[0], step[1]), lower(step[2], step[3]));
      if (__builtin_expect(!lanes_below(best, limit), 1)) return;
      append(first, step, step_below(step, limit, end - first));
      if (size_ - counted_ < batch(k_)) return;
      tighten();
      limit = limit_;
    });
  }

  // Counts the new items and lowers the limit to match.
  __attribute__((noinline)) void tighten() {
    for (int64_t item = counted_; item < size_; ++item) ++counts_[distances_[item]];
    nearer_ += size_ - counted_;
    while (nearer_ >= k_ && limit_ > 0) nearer_ -= counts_[--limit_];
    if (size_ > room_) drop_beaten();
    counted_ = size_;
  }

  // Leaves at most k items.
  void drop_beaten() {
    const int32_t limit = limit_;
    int64_t kept = 0, item = 0;
    const auto keep_if = [&](bool keep) {
      ids_[kept] = ids_[item];
      distances_[kept] = distances_[item];
      kept += keep;
    };
    for (int64_t ties = k_ - nearer_; item < size_ && ties > 0; ++item) {
      ties -= distances_[item] == limit;
      keep_if(distances_[item] <= limit);
    }
    for (; item < size_; ++item) keep_if(distances_[item] < limit);
    size_ = kept;
  }

  int32_t count(int distance) const { return counts_[distance]; }

  void place(Cursor* cursors, Ranking& ranking) const {
    walk(
        0, size_, cursors, [&](int64_t item) { return 2 * distances_[item]; },
        [&](int64_t item, uint32_t, Cursor cursor) { ranking.put(cursor, ids_[item]); });
  }

 private:
  static int64_t batch(int64_t k) { return k / 8 + 1; }

  void append(int64_t first, const Step& step, uint64_t mask) {
    int64_t size = size_;
#ifdef ADVFAST_HAMMING_AVX512
    Vec ids = kLaneNumbers + int32_t(first);
    for (int v = 0; v < kStepVecs; ++v, ids += kLanes) {
      const uint16_t lanes = mask >> v * kLanes;
      _mm512_storeu_si512(ids_ + size, _mm512_maskz_compress_epi32(lanes, __m512i(ids)));
      _mm512_storeu_si512(distances_ + size, _mm512_maskz_compress_epi32(lanes, __m512i(step[v])));
      size += std::popcount(lanes);
    }
#else
    int32_t distances[kStep];
    for (int v = 0; v < kStepVecs; ++v) std::memcpy(distances + v * kLanes, &step[v], sizeof(Vec));
    for (; mask; mask &= mask - 1, ++size) {
      ids_[size] = first + std::countr_zero(mask);
      distances_[size] = distances[std::countr_zero(mask)];
    }
#endif
    size_ = size;
  }

  int64_t room_, capacity_;
  std::unique_ptr<int32_t[]> store_;
  int32_t *ids_, *distances_, *counts_;
  int64_t k_ = 0, size_ = 0, counted_ = 0, nearer_ = 0;
  int32_t limit_ = 0;
};

// A counting sort of the parts' candidates. The counts are exact up to the k-th distance.
void merge(Candidates* found, int64_t parts, int radius, Cursor* cursors, Ranking ranking) {
  if (ranking.size == 0) return;
  for (int64_t part = 0; part < parts; ++part) found[part].tighten();
  Cursor cursor{0};
  for (int distance = 0; distance <= radius; ++distance) {
    cursors[distance] = cursor;
    for (int64_t part = 0; part < parts; ++part) cursor.advance(found[part].count(distance), 0);
  }
  ranking.fill_distances(cursors, radius);
  for (int64_t part = 0; part < parts; ++part) {
    found[part].drop_beaten();
    found[part].place(cursors, ranking);
  }
}

// One vector pass against a falling limit.
void nearest_few(const Pairs& pairs, int radius, int64_t largest_k, const Rankings& out,
                 int64_t threads) {
  const int64_t tile = tile_size(pairs, kScanTileWords);
  const int64_t group = std::clamp<int64_t>((1 << 16) / largest_k, 1, kScanGroup);
  split_queries(pairs, tile, threads, [&](int64_t from, int64_t to, int64_t parts) {
    std::vector<Cursor> cursors(radius + 1);
    std::vector<Candidates> found;
    for (int64_t slot = 0; slot < std::min(group, to - from) * parts; ++slot)
      found.emplace_back(largest_k, radius);

    for (int64_t first = from; first < to; first += group) {
      const int64_t last = std::min(to, first + group);
      for (int64_t slot = 0; slot < (last - first) * parts; ++slot)
        found[slot].reset(Ranking(out, first + slot / parts).size, radius);
      for_each_tile(pairs, tile, first, last, parts,
                    [&](int64_t part, int64_t query, int64_t begin, int64_t end) {
                      found[(query - first) * parts + part].collect(pairs, query, begin, end);
                    });
      for (int64_t query = first; query < last; ++query)
        merge(&found[(query - first) * parts], parts, radius, cursors.data(), Ranking(out, query));
    }
  });
}

// Two passes, with no memory that grows with k.
void nearest_many(const Pairs& pairs, const Rankings& out, int64_t threads) {
  for_each_census(pairs, threads, [&](Census& census, int64_t first, int64_t last, int64_t parts) {
    for (int64_t query = first; query < last; ++query) {
      if (Ranking(out, query).size == 0) continue;
      census.start_cursors(query);
      Ranking(out, query).fill_distances(census.cursors(query, 0), pairs.bits);
      // One query at a time: its scattered writes need the cache more than the codes do.
      for_each_tile(pairs, key_tile_size(pairs), query, query + 1, parts,
                    [&](int64_t part, int64_t, int64_t begin, int64_t end) {
                      const Tile tile(pairs, query, begin, end);
                      Ranking ranking(out, query);
                      walk(
                          begin, end, census.cursors(query, part),
                          [&](int64_t item) { return tile.key(item - begin); },
                          [&](int64_t item, uint32_t, Cursor at) { ranking.put(at, item); });
                    });
    }
  });
}

// Calls body(part, query, begin, end) for every query on every tile.
template <class Body>
void for_each_pair(const Pairs& pairs, int64_t threads, const Body& body) {
  const int64_t tile = tile_size(pairs, kScanTileWords);
  split_queries(pairs, tile, threads, [&](int64_t from, int64_t to, int64_t parts) {
    for (int64_t first = from; first < to; first += kScanGroup)
      for_each_tile(pairs, tile, first, std::min(to, first + kScanGroup), parts, body);
  });
}

}  // namespace

template <>
void distances<kLevel>(const Pairs& pairs, int32_t* out, int64_t threads) {
  for_each_pair(pairs, threads, [&](int64_t, int64_t query, int64_t begin, int64_t end) {
    int32_t* row = out + query * pairs.size;
    scan(pairs, query, begin, end, [&](int64_t first, const Step& step) {
      if (end - first >= kStep)
        std::memcpy(row + first, step, sizeof step);
      else
        std::memcpy(row + first, step, (end - first) * sizeof *row);
    });
  });
}

template <>
void count_within<kLevel>(const Pairs& pairs, int radius, int64_t* out, int64_t threads) {
  std::fill_n(out, pairs.query_count, 0);
  for_each_pair(pairs, threads, [&](int64_t, int64_t query, int64_t begin, int64_t end) {
    int64_t found = 0;
    scan(pairs, query, begin, end, [&](int64_t first, const Step& step) {
      found += std::popcount(step_below(step, radius + 1, end - first));
    });
    if (found) __atomic_fetch_add(out + query, found, __ATOMIC_RELAXED);
  });
}

template <>
void nearest<kLevel>(const Pairs& pairs, int radius, const Rankings& out, int64_t threads) {
  int64_t largest_k = 0;
  for (int64_t query = 0; query < pairs.query_count; ++query)
    largest_k = std::max(largest_k, Ranking(out, query).size);
  if (largest_k == 0) return;
  // Candidates take 25 bytes per k on each thread, and pay only while most items are skipped.
  if (largest_k <= std::min((int64_t{1} << 21) / std::max<int64_t>(threads, 8), pairs.size / 8))
    nearest_few(pairs, radius, largest_k, out, threads);
  else
    nearest_many(pairs, out, threads);
}

}  // namespace advfast::hamming
