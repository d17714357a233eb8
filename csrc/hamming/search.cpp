// The distance matrix, and the nearest items in index order.
#include <algorithm>
#include <bit>
#include <memory>
#include <numeric>
#include <utility>
#include <vector>

#include "hamming/hamming.h"
#include "hamming/tile.h"

namespace advfast::hamming {
namespace {

constexpr int64_t kScanTileWords = 1 << 13;  // 32 kB, the L1 cache
constexpr int64_t kScanGroup = 32;           // queries that share one read of the database

// Items with their distances, in index order. A store may run a vector past `size`.
struct Found {
  int32_t *ids, *distances;
  int64_t size = 0;

  // Adds the items of a step that `mask` picks.
  ADVFAST_INLINE void append(int64_t first, const Step& step, uint64_t mask) {
    int64_t end = size;
#ifdef ADVFAST_HAMMING_AVX512
    Vec items = kLaneNumbers + int32_t(first);
    for (int v = 0; v < kStepVecs; ++v, items += kLanes) {
      const uint16_t lanes = mask >> v * kLanes;
      _mm512_storeu_si512(ids + end, compress(lanes, items));
      _mm512_storeu_si512(distances + end, compress(lanes, step[v]));
      end += std::popcount(lanes);
    }
#else
    if (mask == (uint64_t{1} << kStep) - 1) {  // as in every step of a whole ranking
      std::iota(ids + end, ids + end + kStep, int32_t(first));
      std::memcpy(distances + end, step, sizeof step);
      size += kStep;
      return;
    }
    int32_t lanes[kStep];
    for (int v = 0; v < kStepVecs; ++v) std::memcpy(lanes + v * kLanes, &step[v], sizeof(Vec));
    for (; mask; mask &= mask - 1, ++end) {
      ids[end] = first + std::countr_zero(mask);
      distances[end] = lanes[std::countr_zero(mask)];
    }
#endif
    size = end;
  }
};

// One query's output.
class Ranking {
 public:
  Ranking(const Rankings& all, int64_t query)
      : size(all.offsets[query + 1] - all.offsets[query]),
        ids_(all.ids + all.offsets[query]),
        distances_(all.distances + all.offsets[query]) {}

  void place(Found found, Cursor* cursors) const {
    walk(
        0, found.size, cursors, [&](int64_t item) { return 2 * uint32_t(found.distances[item]); },
        [&, ids = ids_, size = size](int64_t item, uint32_t, Cursor cursor) {
          if (cursor.rank() <= size) ids[cursor.rank() - 1] = found.ids[item];
        });
  }

  // For a ranking of the whole tile. Each distance's run fills from both of its ends, so that
  // fewer items wait for the one before them to move a shared counter.
  void place(const Tile& tile, int32_t* starts, int32_t* ends) const {
    int64_t *ids = ids_, front = 0;
    for (int64_t back = size - 1; front < back; ++front, --back) {
      ids[starts[tile.key(front)]++] = front;
      ids[--ends[tile.key(back)]] = back;
    }
    if (size % 2) ids[starts[tile.key(front)]] = front;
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
};

// The items of one part of the database that may be among a query's nearest k, in index order.
// Fewer than k counted items are nearer than `limit_`, and only such items are still of use.
class alignas(64) Candidates {
 public:
  Candidates(int64_t largest_k, int bits) : room_(3 * largest_k + 256) {
    const int64_t capacity = room_ + batch(largest_k) + 2 * kStep;
    store_.reset(new int32_t[2 * capacity + bits + 2]);
    found_ = {store_.get(), store_.get() + capacity};
    counts_ = store_.get() + 2 * capacity;
  }

  void reset(int64_t k, int radius) {
    k_ = k;
    limit_ = k > 0 ? radius + 1 : 0;
    found_.size = counted_ = nearer_ = 0;
    std::fill_n(counts_, radius + 2, 0);
  }

  __attribute__((flatten)) void collect(const Pairs& pairs, int64_t query, int64_t begin,
                                        int64_t end) {
    int32_t limit = limit_;
    if (limit == 0) return;
    scan(pairs, query, begin, end, [&](int64_t first, const Step& step) {
      const Vec best = lower(lower(step[0], step[1]), lower(step[2], step[3]));
      if (__builtin_expect(!lanes_below(best, limit), 1)) return;
      found_.append(first, step, step_below(step, limit, end - first));
      if (found_.size - counted_ < batch(k_)) return;
      tighten();
      limit = limit_;
    });
  }

  // Counts the new items and lowers the limit to match.
  __attribute__((noinline)) void tighten() {
    for (int64_t item = counted_; item < found_.size; ++item) ++counts_[found_.distances[item]];
    nearer_ += found_.size - counted_;
    while (nearer_ >= k_ && limit_ > 0) nearer_ -= counts_[--limit_];
    if (found_.size > room_) drop_beaten();
    counted_ = found_.size;
  }

  // Leaves at most k items.
  Found drop_beaten() {
    const auto [ids, distances, size] = found_;
    const int32_t limit = limit_;
    int64_t kept = 0;
    for (int64_t item = 0, ties = k_ - nearer_; item < size; ++item) {
      const int32_t distance = distances[kept] = distances[item];
      ids[kept] = ids[item];
      ties -= distance == limit;
      kept += distance < limit + (ties >= 0);
    }
    found_.size = kept;
    return found_;
  }

  int32_t count(int distance) const { return counts_[distance]; }

 private:
  static int64_t batch(int64_t k) { return k / 8 + 1; }

  int64_t room_, k_ = 0, counted_ = 0, nearer_ = 0;
  std::unique_ptr<int32_t[]> store_;
  Found found_;
  int32_t* counts_;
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
  for (int64_t part = 0; part < parts; ++part) ranking.place(found[part].drop_beaten(), cursors);
}

// One vector pass against a falling limit.
void nearest_few(const Pairs& pairs, int radius, int64_t largest_k, const Rankings& out,
                 int64_t threads) {
  const int64_t tile = tile_size(pairs, kScanTileWords);
  const int64_t group = std::clamp<int64_t>((1 << 16) / largest_k, 1, kScanGroup);
  const int64_t cost = pairs.size * pairs.words + 4096 + 128 * largest_k;
  split_queries(pairs, tile, cost, threads, [&](int64_t from, int64_t to, int64_t parts) {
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

// Places the items of a tile whose distance still has room in the ranking.
__attribute__((flatten)) void place_tile(const Pairs& pairs, int64_t query, int64_t begin,
                                         int64_t end, Cursor* cursors, Ranking ranking) {
  const auto has_room = [&](Cursor cursor) { return cursor.rank() < ranking.size; };
  const int limit = std::partition_point(cursors, cursors + pairs.bits + 1, has_room) - cursors;
  if (limit == 0) return;
  int32_t ids[kMaxTile + kStep], distances[kMaxTile + kStep];
  Found found{ids, distances};
  scan(pairs, query, begin, end, [&](int64_t first, const Step& step) {
    found.append(first, step, step_below(step, limit, end - first));
  });
  ranking.place(found, cursors);
}

// Two passes, with no memory that grows with k.
void nearest_many(const Pairs& pairs, const Rankings& out, int64_t threads) {
  for_each_census(pairs, threads, [&](Census& census, int64_t first, int64_t last, int64_t parts) {
    // One query at a time: its scattered writes need the cache more than the codes do.
    for (int64_t query = first; query < last; ++query) {
      const Ranking ranking(out, query);
      census.start_cursors(query);
      ranking.fill_distances(census.cursors(query, 0), pairs.bits);
      for_each_tile(pairs, key_tile_size(pairs), query, query + 1, parts,
                    [&](int64_t part, int64_t, int64_t begin, int64_t end) {
                      place_tile(pairs, query, begin, end, census.cursors(query, part), ranking);
                    });
    }
  });
}

// Whole rankings of a database that is one tile, whose keys serve both passes.
void rank_one_tile(const Pairs& pairs, const Rankings& out, int64_t threads) {
  const int64_t cost = pairs.size * (pairs.words + 16);
  split_queries(pairs, pairs.size, cost, threads, [&](int64_t from, int64_t to, int64_t) {
    std::vector<int32_t> counts(2 * (pairs.bits + 1)), starts(counts), ends(counts);  // by key
    std::vector<Cursor> cursors(pairs.bits + 1);
    for (int64_t query = from; query < to; ++query) {
      const Tile tile(pairs, query, 0, pairs.size);
      tile.count(counts.data());
      Cursor cursor{0};
      for (int distance = 0; distance <= pairs.bits; ++distance) {
        cursors[distance] = cursor;
        starts[2 * distance] = cursor.rank();
        cursor.advance(std::exchange(counts[2 * distance], 0), 0);
        ends[2 * distance] = cursor.rank();
      }
      const Ranking ranking(out, query);
      ranking.fill_distances(cursors.data(), pairs.bits);
      ranking.place(tile, starts.data(), ends.data());
    }
  });
}

// Calls body(part, query, begin, end) for every query on every tile.
template <class Body>
void for_each_pair(const Pairs& pairs, int64_t threads, const Body& body) {
  const int64_t tile = tile_size(pairs, kScanTileWords);
  const int64_t cost = pairs.size * (pairs.words + 1);
  split_queries(pairs, tile, cost, threads, [&](int64_t from, int64_t to, int64_t parts) {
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
  bool whole = true;
  for (int64_t query = 0; query < pairs.query_count; ++query) {
    largest_k = std::max(largest_k, Ranking(out, query).size);
    whole &= Ranking(out, query).size == pairs.size;
  }
  if (largest_k == 0) return;
  // Candidates take 25 bytes per k on each thread, and pay only while most items are skipped.
  if (largest_k <= std::min((int64_t{1} << 21) / std::max<int64_t>(threads, 8), pairs.size / 8))
    nearest_few(pairs, radius, largest_k, out, threads);
  else if (whole && pairs.size <= key_tile_size(pairs))
    rank_one_tile(pairs, out, threads);
  else
    nearest_many(pairs, out, threads);
}

}  // namespace advfast::hamming
