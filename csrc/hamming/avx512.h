// AVX-512 counting and ranking of a tile's keys, several times faster than one key at a time.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <bit>
#include <cstdint>

#include "hamming/scan.h"

namespace advfast::hamming {
namespace {

// 64 keys as bytes that count from the tile's nearest distance. Past kByteDistances they saturate.
constexpr int kByteDistances = 127;

inline __m512i to_bytes(const int16_t* keys, int nearest) {
  const __m512i base = _mm512_set1_epi16(2 * nearest);
  return in_order(_mm512_packus_epi16(_mm512_sub_epi16(_mm512_load_si512(keys), base),
                                      _mm512_sub_epi16(_mm512_load_si512(keys + 32), base)));
}

// A store may run a vector past `size`.
struct ByteKeys {
  alignas(64) uint8_t bytes[kMaxTile + 64];
  int size = 0;

  ByteKeys() {}

  ByteKeys(const int16_t* keys, int count, int nearest) : size(count) {
    for (int at = 0; at < count; at += 64)
      _mm512_store_si512(bytes + at, to_bytes(keys + at, nearest));
  }

  // Calls visit(vector, mask of its lanes that hold keys).
  template <class Visit>
  ADVFAST_INLINE void for_each_vector(Visit visit) const {
    const int count = size;
    int at = 0;
    for (; at + 64 <= count; at += 64) visit(_mm512_load_si512(bytes + at), ~uint64_t{0});
    visit(_mm512_load_si512(bytes + at), _bzhi_u64(~uint64_t{0}, count - at));
  }

  // Keeps the keys nearer than `distance`, and moves the others to `rest` unless that is null.
  ADVFAST_INLINE void split(int distance, ByteKeys* rest) {
    const __m512i bound = _mm512_set1_epi8(2 * distance);
    int64_t kept = 0, moved = 0;
    for_each_vector([&](__m512i keys, uint64_t valid) {
      const uint64_t near = _mm512_cmplt_epu8_mask(keys, bound) & valid;
      const int64_t count = std::popcount(near);
      _mm512_storeu_si512(bytes + kept, compress_bytes(near, keys));
      kept += count;
      if (!rest) return;
      _mm512_storeu_si512(rest->bytes + moved, compress_bytes(~near, keys));
      moved += 64 - count;
    });
    if (rest) rest->size = size - kept;
    size = kept;
  }
};

// Adds keys[0, size) to counts[key - 2 * nearest]. With each bit of the keys in a plane of its
// own, one AND and one bit count cover 512 keys.
template <int kPlanes>
void count_by_planes(const int16_t* keys, int size, int nearest, int span, int32_t* counts) {
  using Words = uint64_t __attribute__((vector_size(64)));
  alignas(64) uint64_t planes[kPlanes][kMaxTile / 64];
  const int vectors = (size + 511) / 512;
  for (int block = 0; block < 8 * vectors; ++block) {
    __m512i bytes = _mm512_set1_epi8(-1);  // a key that is not counted
    const int16_t* source = keys + 64 * block;
    if (const int left = size - 64 * block; left >= 64)
      bytes = to_bytes(source, nearest);
    else if (left > 0)
      bytes = _mm512_mask_mov_epi8(bytes, _bzhi_u64(-1, left), to_bytes(source, nearest));
    for (int bit = 0; bit < kPlanes; ++bit)
      planes[bit][block] = _mm512_test_epi8_mask(bytes, _mm512_set1_epi8(1 << bit));
  }
  for (int first = 0; first < span; first += 8) {
    Words found[8] = {};
    for (int vector = 0; vector < vectors; ++vector) {
      const auto has = [&](int bit, int key) {
        return Words(_mm512_load_si512(&planes[bit][8 * vector])) ^ (uint64_t(key >> bit & 1) - 1);
      };
      Words group = has(3, first);
      for (int bit = 4; bit < kPlanes; ++bit) group &= has(bit, first);
      for (int key = 0; key < 8; ++key)
        found[key] +=
            Words(_mm512_popcnt_epi64(__m512i(group & has(2, key) & has(1, key) & has(0, key))));
    }
    // Four 16-bit sums share a lane, so that one reduction serves them all.
    for (int at = 0; at < 8; at += 4) {
      const Words sums =
          found[at] | found[at + 1] << 16 | found[at + 2] << 32 | found[at + 3] << 48;
      uint64_t sum = 0;
      for (int lane = 0; lane < 8; ++lane) sum += sums[lane];
      for (int key = first + at; key < std::min(span, first + at + 4); ++key, sum >>= 16)
        counts[key] += sum & 0xffff;
    }
  }
}

// Calls visit(keys, distance) for each distance from `begin` up to `end`, farthest first.
// Splits fall at the median that the cursors suggest, which moves the fewest keys.
template <class Visit>
void for_each_run(ByteKeys& keys, int begin, int end, const Cursor* cursors, const Visit& visit) {
  while (keys.size > 0 && end - begin > 1) {
    const int64_t twice_median = int64_t{cursors[begin].rank()} + cursors[end - 1].rank();
    const int margin = std::max(1, (end - begin) / 4);  // bounds the depth
    int middle = begin + margin;
    while (middle < end - margin && 2 * int64_t{cursors[middle].rank()} < twice_median) ++middle;
    ByteKeys farther;
    keys.split(middle, &farther);
    for_each_run(farther, middle, end, cursors, visit);
    end = middle;
  }
  if (keys.size > 0) visit(keys, begin);
}

// Lists the relevant items of distances [0, end), and moves their cursors. Splits keep index
// order, so in a run of one distance an item's place gives its rank.
inline void rank_by_splits(ByteKeys& all, int end, Cursor* cursors, Hits& out) {
  for_each_run(all, 0, end, cursors, [&](const ByteKeys& run, int distance) {
    Cursor& cursor = cursors[distance];
    Unsigned ranks = Unsigned(kLaneNumbers + 1) + cursor.rank();
    Unsigned hits = Unsigned(kLaneNumbers + 1) + cursor.hits();
    const int64_t first = out.size;
    int64_t size = first;
    run.for_each_vector([&](__m512i keys, uint64_t valid) {
      const uint64_t relevant = _mm512_test_epi8_mask(keys, _mm512_set1_epi8(1)) & valid;
      for (int shift = 0; shift < 64; shift += kLanes, ranks += kLanes) {
        const uint32_t mask = relevant >> shift & 0xffff;
        _mm512_storeu_si512(out.rank + size, compress(mask, Vec(ranks)));
        size += std::popcount(mask);
      }
    });
    for (int64_t hit = first; hit < size; hit += kLanes, hits += kLanes)
      _mm512_storeu_si512(out.hits + hit, __m512i(hits));
    cursor.advance(run.size, size - first);
    out.size = size;
  });
}

}  // namespace
}  // namespace advfast::hamming
