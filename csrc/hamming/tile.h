// One query's keys over a tile of the database, and the two passes that read them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "hamming/scan.h"
#include "hamming/walk.h"

#ifdef ADVFAST_HAMMING_AVX512
#include "hamming/avx512.h"
#endif

namespace advfast::hamming {
namespace {

// It depends on the codes alone, so sums are added in one order at any thread count.
inline int64_t key_tile_size(const Pairs& pairs) {
  return std::min<int64_t>(kMaxTile, tile_size(pairs, 1 << 16));
}

class Tile {
 public:
  Tile(const Pairs& pairs, int64_t query, int64_t begin, int64_t end) : size_(end - begin) {
    if (pairs.label_words == 0)
      fill<false>(pairs, query, begin, end, kFixed<0>);
    else if (pairs.class_ids)
      fill<true>(pairs, query, begin, end, kFixed<kClassIdWords>);
    else if (pairs.label_words == 1)
      fill<false>(pairs, query, begin, end, kFixed<1>);
    else
      fill<false>(pairs, query, begin, end, pairs.label_words);
  }

  uint32_t key(int64_t item) const { return static_cast<uint16_t>(keys_[item]); }

  // Adds to counts[key].
  void count(int32_t* counts) const {
    const int distances = farthest_ - nearest_ + 1;
#ifdef ADVFAST_HAMMING_AVX512
    if (distances <= kByteDistances) {
      const auto by_planes = distances < 32 ? count_by_planes<6> : count_by_planes<8>;
      return by_planes(keys_, size_, nearest_, 2 * distances, counts + 2 * nearest_);
    }
#endif
    // Runs of one key would wait on one counter, so neighbours use different ones.
    constexpr int kCopies = 4, kSpan = 528;
    const int64_t base = 2 * nearest_, size = size_;
    int64_t item = 0;
    if (2 * distances <= kSpan && size >= 4 * kSpan) {
      int32_t copies[kCopies][kSpan] = {};
      for (; item + kCopies <= size; item += kCopies)
        for (int copy = 0; copy < kCopies; ++copy) ++copies[copy][key(item + copy) - base];
      for (const auto& copy : copies)
        for (int at = 0; at < 2 * distances; ++at) counts[base + at] += copy[at];
    }
    for (; item < size; ++item) ++counts[key(item)];
  }

  // Lists the relevant items and moves the cursors. Those past the cutoff may be left out.
  void rank(Cursor* cursors, Cutoff cutoff, Hits& out) const {
    int last = farthest_;
    while (last >= nearest_ && !inside(cursors[last].rank(), cursors[last].hits(), cutoff)) --last;
    if (last < nearest_) return;
#ifdef ADVFAST_HAMMING_AVX512
    if (const int distances = last - nearest_ + 1; distances <= kByteDistances) {
      ByteKeys bytes(keys_, size_, nearest_);
      if (last < farthest_) bytes.split(distances, nullptr);
      return rank_by_splits(bytes, distances, cursors + nearest_, out);
    }
#endif
    int64_t size = 0;
    for (int begin = 0; begin < size_; begin += kBlock) {
      const int end = std::min(size_, begin + kBlock);
      int16_t least = INT16_MAX;
      for (int item = begin; item < end; ++item) least = std::min(least, keys_[item]);
      if (least / 2 > last) continue;
      walk(
          begin, end, cursors, [&](int64_t item) { return key(item); },
          [&](int64_t, uint32_t key, Cursor cursor) {
            out.rank[size] = cursor.rank();  // always stored: a branch would be mispredicted
            out.hits[size] = cursor.hits();
            size += key & 1;
          });
    }
    out.size = size;
  }

 private:
  template <bool kClassIds, class Words>
  __attribute__((flatten, noinline)) void fill(const Pairs& pairs, int64_t query, int64_t begin,
                                               int64_t end, Words words) {
    const uint32_t *labels = pairs.labels, *ours = pairs.query_labels + query * words;
    Narrow low = Narrow{} + INT16_MAX, high = {};
    scan(pairs, query, begin, end, [&](int64_t first, const Step& distances) {
      Unsigned found[kStepVecs] = {};
      for (int word = 0; word < words; ++word)
        for (int v = 0; v < kStepVecs; ++v) {
          const Unsigned theirs = load(step_at(labels, first, words) + word * kBlock + v * kLanes);
          found[v] |= kClassIds ? theirs ^ ours[word] : theirs & ours[word];
        }
      for (int v = 0; v < kStepVecs; v += 2) {
        // Signed saturation keeps what is not 0 from becoming 0.
        const Narrow any = join(Vec(found[v]), Vec(found[v + 1]));
        Narrow keys = 2 * join(distances[v], distances[v + 1]);
        keys = (kClassIds ? any == 0 : any != 0) ? keys + 1 : keys;
        low = lower(low, keys);
        high = higher(high, keys);
        *reinterpret_cast<Narrow*>(keys_ + (first - begin) + v * kLanes) = keys;
      }
    });
    int16_t lanes[2][2 * kLanes], least = INT16_MAX, most = 0;
    const Narrow bounds[] = {low, high};
    std::memcpy(lanes, bounds, sizeof lanes);
    for (int lane = 0; lane < 2 * kLanes; ++lane) {
      least = std::min(least, lanes[0][lane]);
      most = std::max(most, lanes[1][lane]);
    }
    nearest_ = least / 2;
    farthest_ = most / 2;
  }

  alignas(64) int16_t keys_[kMaxTile];
  int size_, nearest_, farthest_;
};

// The first pass for a group of queries: counts for each part of the database, then cursors.
class Census {
 public:
  static constexpr int64_t kGroup = 16;

  Census(const Pairs& pairs, int64_t parts) : pairs_(pairs), parts_(parts), bins_(pairs.bits + 1) {}

  void take(int64_t first, int64_t last) {
    first_ = first;
    counts_.assign((last - first) * parts_ * bins_ * 2, 0);
    cursors_.resize(counts_.size() / 2);
    for_each_tile(pairs_, key_tile_size(pairs_), first, last, parts_,
                  [&](int64_t part, int64_t query, int64_t begin, int64_t end) {
                    Tile(pairs_, query, begin, end).count(&counts_[2 * slot(query, part)]);
                  });
  }

  int32_t count(int64_t query, int key) const {
    int32_t sum = 0;
    for (int64_t part = 0; part < parts_; ++part) sum += counts_[2 * slot(query, part) + key];
    return sum;
  }

  // Sets a query's cursors to where each part starts, and returns the end of its ranking.
  Cursor start_cursors(int64_t query) {
    Cursor cursor{0};
    for (int64_t bin = 0; bin < bins_; ++bin)
      for (int64_t part = 0; part < parts_; ++part) {
        const int64_t at = slot(query, part) + bin;
        cursors_[at] = cursor;
        cursor.advance(counts_[2 * at] + counts_[2 * at + 1], counts_[2 * at + 1]);
      }
    return cursor;
  }

  Cursor* cursors(int64_t query, int64_t part) { return &cursors_[slot(query, part)]; }

 private:
  int64_t slot(int64_t query, int64_t part) const {
    return ((query - first_) * parts_ + part) * bins_;
  }

  const Pairs& pairs_;
  int64_t parts_, bins_, first_ = 0;
  std::vector<int32_t> counts_;
  std::vector<Cursor> cursors_;
};

// Calls body(census, first, last, parts) on each group of queries, once it has been counted.
template <class Body>
void for_each_census(const Pairs& pairs, int64_t threads, const Body& body) {
  const int64_t cost = pairs.size * (pairs.words + 8), tile = key_tile_size(pairs);
  split_queries(pairs, tile, cost, threads, [&](int64_t from, int64_t to, int64_t parts) {
    Census census(pairs, parts);
    for (int64_t first = from; first < to; first += Census::kGroup) {
      const int64_t last = std::min(to, first + Census::kGroup);
      census.take(first, last);
      body(census, first, last, parts);
    }
  });
}

}  // namespace
}  // namespace advfast::hamming
