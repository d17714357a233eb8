// One query's keys over a tile of the database, and the two passes that read them.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

#include "hamming_scan.h"
#include "hamming_walk.h"

namespace advfast::hamming {
namespace {

constexpr int kMaxTile = 8192;

// It depends on the codes alone, so sums are added in one order at any thread count.
inline int64_t key_tile_size(const Pairs& pairs) {
  return std::min<int64_t>(kMaxTile, tile_size(pairs, 1 << 16));
}

// The ranks of a tile's relevant items, and the hits up to each.
struct Hits {
  alignas(64) int32_t rank[kMaxTile + kBlock];
  alignas(64) int32_t hits[kMaxTile + kBlock];
  int size = 0;
};

class Tile {
 public:
  Tile(const Pairs& pairs, int64_t query, int64_t begin, int64_t end) : size_(end - begin) {
    const int words = pairs.label_words;
    const uint32_t* labels = pairs.labels;
    const uint32_t* ours = pairs.query_labels + query * words;
    const auto with = [&](auto merge, auto relevant) {
      fill(pairs, query, begin, end, [=](int64_t first, Step& keys) {
        const uint32_t* theirs = labels + locate(first, words);
        Unsigned found[kStepVecs] = {};
        for (int word = 0; word < words; ++word)
          for (int v = 0; v < kStepVecs; ++v)
            found[v] |= merge(load(theirs + word * kBlock + v * kLanes), ours[word]);
        for (int v = 0; v < kStepVecs; ++v) keys[v] = relevant(found[v]) ? keys[v] + 1 : keys[v];
      });
    };
    if (words == 0)
      fill(pairs, query, begin, end, [](int64_t, Step&) {});
    else if (pairs.class_ids)
      with([](Unsigned a, uint32_t b) { return a ^ b; }, [](Unsigned x) { return x == 0; });
    else
      with([](Unsigned a, uint32_t b) { return a & b; }, [](Unsigned x) { return x != 0; });
  }

  uint32_t key(int64_t item) const { return keys_[item]; }

  // Adds to counts[key].
  void count(int32_t* counts) const {
    int item = 0;
#ifdef ADVFAST_HAMMING_AVX512
    if (farthest_ - nearest_ < kMaxSweeps) item = count_by_sweeps(counts);
#endif
    // Runs of one key would wait on one counter, so neighbours use different ones.
    constexpr int kCopies = 4, kSpan = 512;
    const int base = 2 * nearest_, span = 2 * (farthest_ + 1) - base;
    if (span <= kSpan && size_ - item >= kSpan) {
      int32_t copies[kCopies][kSpan + 16] = {};
      for (; item + kCopies <= size_; item += kCopies)
        for (int copy = 0; copy < kCopies; ++copy) ++copies[copy][keys_[item + copy] - int64_t{base}];
      for (const auto& copy : copies)
        for (int key = 0; key < span; ++key) counts[base + key] += copy[key];
    }
    for (; item < size_; ++item) ++counts[keys_[item]];
  }

  // Lists the relevant items and moves the cursors. Those past the cutoff may be left out.
  void rank(Cursor* cursors, Cutoff cutoff, Hits& out) const {
    int last = farthest_;
    while (last >= nearest_ && !inside(cursors[last].rank(), cursors[last].hits(), cutoff)) --last;
    if (last < nearest_) return;
    int begin = 0;
#ifdef ADVFAST_HAMMING_AVX512
    if (last - nearest_ < kMaxSweeps) begin = rank_by_sweeps(cursors, last, out);
#endif
    int64_t size = out.size;
    walk(
        begin, size_, cursors, [&](int64_t item) { return key(item); },
        [&](int64_t, uint32_t key, Cursor cursor) {
          out.rank[size] = cursor.rank();  // always stored: a branch on relevance is mispredicted
          out.hits[size] = cursor.hits();
          size += key & 1;
        });
    out.size = size;
  }

 private:
  template <class AddRelevance>
  void fill(const Pairs& pairs, int64_t query, int64_t begin, int64_t end, AddRelevance add) {
    Vec low = Vec{} + kMaxBits, high = {};
    scan(pairs, query, begin, end, [&](int64_t first, const Step& distances) {
      Step keys;
      for (int v = 0; v < kStepVecs; ++v) {
        low = lower(low, distances[v]);
        high = higher(high, distances[v]);
        keys[v] = distances[v] + distances[v];
      }
      add(first, keys);
      for (int v = 0; v < kStepVecs; v += 2)
        store_pair(keys[v], keys[v + 1], keys_ + (first - begin) + v * kLanes);
    });
    for (int lane = 0; lane < kLanes; ++lane) {
      nearest_ = std::min(nearest_, low[lane]);
      farthest_ = std::max(farthest_, high[lane]);
    }
  }

  static void store_pair(Vec a, Vec b, uint16_t* out) {
#if defined(ADVFAST_HAMMING_AVX512)
    const auto keys = in_order(_mm512_packs_epi32(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
    const auto keys = _mm256_permute4x64_epi64(_mm256_packs_epi32(__m256i(a), __m256i(b)), 0xd8);
#else
    using Narrow = uint16_t __attribute__((vector_size(2 * kLanes)));
    const Narrow keys[] = {__builtin_convertvector(a, Narrow), __builtin_convertvector(b, Narrow)};
#endif
    std::memcpy(out, &keys, sizeof keys);
  }

#ifdef ADVFAST_HAMMING_AVX512
  // A tile holds few distinct distances, so one vector sweep for each beats a scalar pass.
  // Sweeps cover whole blocks, and return the number of items that they covered.
  static constexpr int kMaxSweeps = 80;
  static constexpr int kMaxBlocks = kMaxTile / kBlock;
  static_assert(kMaxBlocks < 256 && 2 * kMaxSweeps + 8 < 255, "counters and keys are bytes");

  // Undoes the way that a pack instruction interleaves its two sources.
  static __m512i in_order(__m512i packed) {
    return _mm512_maskz_permutexvar_epi64(0xff, _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), packed);
  }

  // A block's keys as bytes that count from the nearest distance and saturate.
  __m512i narrow(int block) const {
    const __m512i base = _mm512_set1_epi16(2 * nearest_);
    const uint16_t* keys = keys_ + block * kBlock;
    return in_order(_mm512_packus_epi16(_mm512_sub_epi16(_mm512_load_si512(keys), base),
                                        _mm512_sub_epi16(_mm512_load_si512(keys + 32), base)));
  }

  int count_by_sweeps(int32_t* counts) const {
    const int blocks = size_ / kBlock, span = 2 * (farthest_ - nearest_ + 1);
    __m512i bytes[kMaxBlocks];
    for (int block = 0; block < blocks; ++block) bytes[block] = narrow(block);
    constexpr int kKeys = 8;
    using Bytes = uint8_t __attribute__((vector_size(64)));
    using Sums = int64_t __attribute__((vector_size(64)));
    for (int first = 0; first < span; first += kKeys) {
      Bytes found[kKeys] = {};
      for (int block = 0; block < blocks; ++block)
        for (int key = 0; key < kKeys; ++key)
          found[key] = Bytes(bytes[block]) == uint8_t(first + key) ? found[key] + 1 : found[key];
      for (int key = 0; key < kKeys; ++key) {
        const Sums sums = Sums(_mm512_sad_epu8(__m512i(found[key]), __m512i{}));
        int64_t sum = 0;
        for (int lane = 0; lane < 8; ++lane) sum += sums[lane];
        if (first + key < span) counts[2 * nearest_ + first + key] += sum;
      }
    }
    return blocks * kBlock;
  }

  int rank_by_sweeps(Cursor* cursors, int last, Hits& out) const {
    const int blocks = size_ / kBlock;
    const __m512i one = _mm512_set1_epi8(1);
    __m512i bytes[kMaxBlocks];
    uint64_t relevant[kMaxBlocks];
    for (int block = 0; block < blocks; ++block) {
      const __m512i keys = narrow(block);
      relevant[block] = _mm512_test_epi8_mask(keys, one);
      bytes[block] = _mm512_or_si512(keys, one);
    }
    for (int distance = nearest_; distance <= last; ++distance) {
      // The relevance of the items at this distance, in index order, as a string of bits.
      const __m512i wanted = _mm512_set1_epi8(2 * (distance - nearest_) + 1);
      uint64_t string[kMaxBlocks + 1], open = 0, length = 0;
      for (int block = 0; block < blocks; ++block) {
        const uint64_t here = _mm512_cmpeq_epi8_mask(bytes[block], wanted);
        const uint64_t bits = _pext_u64(relevant[block], here);
        const uint64_t word = length / 64, spill = bits >> 1 >> (~length & 63);
        string[word] = open |= bits << (length & 63);
        length += std::popcount(here);
        open = length / 64 == word ? open : spill;
      }
      string[length / 64] = open;
      list_hits(string, length, cursors[distance], out);
    }
    return blocks * kBlock;
  }

  static void list_hits(const uint64_t* string, int length, Cursor& cursor, Hits& out) {
    const Unsigned from_one = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16};
    Unsigned ranks = from_one + cursor.rank(), hits = from_one + cursor.hits();
    int size = out.size;
    for (int word = 0; word * 64 < length; ++word)
      for (int shift = 0; shift < 64; shift += kLanes, ranks += kLanes) {
        const uint16_t mask = string[word] >> shift;
        _mm512_storeu_si512(out.rank + size, _mm512_maskz_compress_epi32(mask, __m512i(ranks)));
        size += std::popcount(mask);
      }
    for (int hit = out.size; hit < size; hit += kLanes, hits += kLanes)
      _mm512_storeu_si512(out.hits + hit, __m512i(hits));
    cursor.advance(length, size - out.size);
    out.size = size;
  }
#endif

  alignas(64) uint16_t keys_[kMaxTile];
  int size_;
  int32_t nearest_ = kMaxBits, farthest_ = 0;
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
  split_queries(pairs, key_tile_size(pairs), threads, [&](int64_t from, int64_t to, int64_t parts) {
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
