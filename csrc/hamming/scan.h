// Distances across a vector of codes, and the split of the work over threads.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "hamming/hamming.h"
#include "hamming/walk.h"
#include "lanes.h"
#include "parallel.h"

namespace advfast::hamming {
namespace {  // each SIMD level needs its own copy

#if defined(__AVX512VPOPCNTDQ__)
#define ADVFAST_HAMMING_AVX512
#endif

using Vec = int32_t __attribute__((vector_size(4 * kLanes)));
using Narrow = int16_t __attribute__((vector_size(4 * kLanes)));
using Unsigned = uint32_t __attribute__((vector_size(4 * kLanes)));

// A step is the run of codes whose distances are held in registers together.
constexpr int kStepVecs = 4;
constexpr int kStep = kStepVecs * kLanes;
using Step = Vec[kStepVecs];

inline Unsigned load(const uint32_t* source) {
  Unsigned words;
  std::memcpy(&words, source, sizeof words);
  return words;
}

constexpr auto lower = [](auto a, auto b) { return a < b ? a : b; };
constexpr auto higher = [](auto a, auto b) { return a > b ? a : b; };

#ifdef ADVFAST_HAMMING_AVX512
constexpr Vec kLaneNumbers = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

// The chosen lanes first. The zeroing form would wait for its destination's last value on Zen.
inline __m512i compress(uint16_t lanes, Vec x) {
  return _mm512_mask_compress_epi32(__m512i(x), lanes, __m512i(x));
}
inline __m512i compress_bytes(uint64_t lanes, __m512i x) {
  return _mm512_mask_compress_epi8(x, lanes, x);
}

// Undoes the way that a pack instruction interleaves its two sources.
inline __m512i in_order(__m512i packed) {
  return _mm512_maskz_permutexvar_epi64(0xff, _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), packed);
}
#endif

// Both vectors' lanes as 16 bits, saturated.
inline Narrow join(Vec a, Vec b) {
#if defined(ADVFAST_HAMMING_AVX512)
  return Narrow(in_order(_mm512_packs_epi32(__m512i(a), __m512i(b))));
#elif defined(__AVX2__)
  return Narrow(_mm256_permute4x64_epi64(_mm256_packs_epi32(__m256i(a), __m256i(b)), 0xd8));
#elif defined(__x86_64__)
  return Narrow(_mm_packs_epi32(__m128i(a), __m128i(b)));
#elif defined(__aarch64__)
  return Narrow(vcombine_s16(vqmovn_s32(int32x4_t(a)), vqmovn_s32(int32x4_t(b))));
#else
  Narrow both;
  for (int lane = 0; lane < 2 * kLanes; ++lane)
    both[lane] = std::clamp<int32_t>((lane < kLanes ? a : b)[lane % kLanes], INT16_MIN, INT16_MAX);
  return both;
#endif
}

// A bit count has two halves: `partial` results of up to kRun words may be added before `total`.
#if defined(ADVFAST_HAMMING_AVX512)
constexpr int kRun = kMaxBits / 32;
inline Unsigned partial(Unsigned x) { return Unsigned(_mm512_popcnt_epi32(__m512i(x))); }
inline Vec total(Unsigned x) { return Vec(x); }
inline uint64_t lanes_below(Vec x, int32_t limit) {
  return _mm512_cmplt_epi32_mask(__m512i(x), _mm512_set1_epi32(limit));
}
#else
constexpr int kRun = 31;  // partial counts are per byte

inline Unsigned partial(Unsigned x) {
#if defined(__AVX2__)
  const __m256i table =
      _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 1, 2, 1, 2, 2, 3, 1, 2, 2, 3, 2, 3, 3, 4));
  return Unsigned(_mm256_shuffle_epi8(table, __m256i(x & 0x0f0f0f0f))) +
         Unsigned(_mm256_shuffle_epi8(table, __m256i(x >> 4 & 0x0f0f0f0f)));
#elif defined(__aarch64__)
  return Unsigned(vcntq_u8(uint8x16_t(x)));
#else
  x -= x >> 1 & 0x55555555;
  x = (x & 0x33333333) + (x >> 2 & 0x33333333);
  return (x + (x >> 4)) & 0x0f0f0f0f;
#endif
}

inline Vec total(Unsigned x) {
#if defined(__AVX2__)
  return Vec(_mm256_madd_epi16(_mm256_maddubs_epi16(__m256i(x), _mm256_set1_epi8(1)),
                               _mm256_set1_epi16(1)));
#else
  x = (x & 0x00ff00ff) + (x >> 8 & 0x00ff00ff);
  return Vec((x + (x >> 16)) & 0xffff);
#endif
}

inline uint64_t lanes_below(Vec x, int32_t limit) {
#if defined(__AVX2__)
  return _mm256_movemask_ps(__m256(x < limit));
#elif defined(__x86_64__)
  return _mm_movemask_ps(__m128(x < limit));
#else
  const Vec bits = (x < limit) & Vec{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}
#endif

// A bit for each of the step's first `valid` codes that is nearer than `limit`.
inline uint64_t step_below(const Step& step, int32_t limit, int64_t valid) {
  uint64_t mask = 0;
  for (int v = 0; v < kStepVecs; ++v) mask |= lanes_below(step[v], limit) << v * kLanes;
  return valid < kStep ? mask & ((uint64_t{1} << valid) - 1) : mask;
}

template <int kValue>
constexpr std::integral_constant<int, kValue> kFixed;

// Where the step that starts at item `first` lies in codes or labels.
template <class Words>
ADVFAST_INLINE const uint32_t* step_at(const uint32_t* blocks, int64_t first, Words words) {
  return blocks + (kStep == kBlock ? first * words : locate(first, words));
}

template <class Words, class Visit>
ADVFAST_INLINE void scan_words(const Pairs& pairs, int64_t query, Words words, int64_t begin,
                               int64_t end, Visit& visit) {
  const uint32_t *codes = pairs.codes, *ours = pairs.queries + query * words;
  for (int64_t first = begin; first < end; first += kStep) {
    const uint32_t* theirs = step_at(codes, first, words);
    Step step = {};
    for (int run = 0; run < words; run += kRun) {
      Unsigned sums[kStepVecs] = {};
      const int stop = std::min<int>(words, run + kRun);
      for (int word = run; word < stop; ++word)
        for (int v = 0; v < kStepVecs; ++v)
          sums[v] += partial(load(theirs + word * kBlock + v * kLanes) ^ ours[word]);
      for (int v = 0; v < kStepVecs; ++v) step[v] += total(sums[v]);
    }
    visit(first, step);
  }
}

// Calls visit(first, distances) for each step of [begin, end), which starts on a block.
// The last step may run into the padding.
template <class Visit>
ADVFAST_INLINE void scan(const Pairs& pairs, int64_t query, int64_t begin, int64_t end,
                         Visit visit) {
  switch (pairs.words) {
    case 1: return scan_words(pairs, query, kFixed<1>, begin, end, visit);
    case 2: return scan_words(pairs, query, kFixed<2>, begin, end, visit);
    case 4: return scan_words(pairs, query, kFixed<4>, begin, end, visit);
    default: return scan_words(pairs, query, pairs.words, begin, end, visit);
  }
}

constexpr int kMaxTile = 8192;

// The ranks of a tile's relevant items, and the hits up to each.
struct Hits {
  alignas(64) int32_t rank[kMaxTile + kBlock];
  alignas(64) int32_t hits[kMaxTile + kBlock];
  int size = 0;
};

// The codes in a tile of about `words` words, which stays in cache while queries pass over it.
inline int64_t tile_size(const Pairs& pairs, int64_t words) {
  return std::max<int64_t>(1, words / pairs.words / kBlock) * kBlock;
}

inline int64_t tile_count(const Pairs& pairs, int64_t tile) { return (pairs.size - 1) / tile + 1; }

// Calls body(first, last, parts) on ranges of queries. Many queries are split over the threads.
// With few, the body is to split the database into `parts`, through for_each_tile.
// `cost` is a query's rough time, in words scanned.
template <class Body>
void split_queries(const Pairs& pairs, int64_t tile, int64_t cost, int64_t threads,
                   const Body& body) {
  constexpr int64_t kCostPerThread = 1 << 17;  // less is done before another thread starts
  threads = std::clamp<int64_t>(pairs.query_count * cost / kCostPerThread, 1, threads);
  const int64_t tiles = tile_count(pairs, tile), queries = pairs.query_count;
  if (queries < 4 * threads && tiles > queries)
    body(int64_t{0}, queries, std::min(threads, tiles));
  else
    parallel_for(queries, threads,
                 [&](int64_t first, int64_t last) { body(first, last, int64_t{1}); });
}

// Calls body(part, query, begin, end) for queries [first, last) on every tile. Each part is a
// run of tiles in index order, on a thread of its own.
template <class Body>
void for_each_tile(const Pairs& pairs, int64_t tile, int64_t first, int64_t last, int64_t parts,
                   const Body& body) {
  const int64_t tiles = tile_count(pairs, tile);
  parallel_for(parts, parts, [&](int64_t part, int64_t) {
    for (int64_t index = tiles * part / parts; index < tiles * (part + 1) / parts; ++index)
      for (int64_t query = first; query < last; ++query)
        body(part, query, index * tile, std::min(pairs.size, (index + 1) * tile));
  });
}

}  // namespace
}  // namespace advfast::hamming
