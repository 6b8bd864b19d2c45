// Arithmetic on one vector register. Each lane has 32 bits, and a 16-bit dtype takes the upper half.
// Nothing here is approximate or contracted, so every instruction set gives the same bits.

#pragma once

#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float F __attribute__((vector_size(4 * kLanes)));
typedef int32_t I __attribute__((vector_size(4 * kLanes)));
typedef uint32_t U __attribute__((vector_size(4 * kLanes)));  // a cast among these keeps the bits
typedef int16_t Shorts __attribute__((vector_size(2 * kLanes)));
typedef int8_t Bytes __attribute__((vector_size(kLanes)));

#define INLINE static inline __attribute__((always_inline))

template <typename V>
INLINE V read(const void* from) {
  V x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

template <typename V>
INLINE void write(void* to, V x) {
  std::memcpy(to, &x, sizeof x);
}

#if defined(__AVX2__) && !defined(__AVX512F__)  // where compilers widen and narrow poorly
INLINE I widen(Shorts x) { return I(_mm256_cvtepi16_epi32(__m128i(x))); }
INLINE I widen(Bytes x) { return I(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(int64_t(x)))); }
INLINE __m128i halved(I x) {
  return _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1));
}
INLINE void narrow(I x, Shorts* to) { write(to, halved(x)); }
INLINE void narrow(I x, Bytes* to) { write(to, _mm_cvtsi128_si64(_mm_packs_epi16(halved(x), halved(x)))); }
#else
template <typename V>
INLINE I widen(V x) {
  return __builtin_convertvector(x, I);
}
template <typename V>
INLINE void narrow(I x, V* to) {
  write(to, __builtin_convertvector(x, V));
}
#endif

INLINE F to_float(I x) { return __builtin_convertvector(x, F); }
INLINE I to_integer(F x) { return __builtin_convertvector(x, I); }
template <typename V>
INLINE V least(V x, V y) {
  return x < y ? x : y;
}
INLINE I greatest(I x, I y) { return x > y ? x : y; }
INLINE F magnitude(F x) { return F(I(x) & INT32_MAX); }
INLINE F with_sign_of(F x, F size) { return F((I(x) & INT32_MIN) | I(size)); }

// These two keep a NaN, and take -0 to be less than 0.
INLINE F maximum(F x, F y) { return F((I(x > y ? x : y) & I(y > x ? y : x)) | (x != x) | (y != y)); }
INLINE F minimum(F x, F y) { return F(I(x < y ? x : y) | I(y < x ? y : x)); }

INLINE F root(F x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xFFFF, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  for (int i = 0; i < kLanes; i++) x[i] = __builtin_sqrtf(x[i]);
  return x;
#endif
}

INLINE F sign(F x) { return x != x ? x : with_sign_of(x, F((x != 0) & 0x3F800000)); }

INLINE F nearest(F x) {
  const F size = magnitude(x);
  return size < 0x1p23f ? with_sign_of(x, (size + 0x1p23f) - 0x1p23f) : x;
}

INLINE F below(F x) {
  const F near = nearest(x);
  return near > x ? near - 1 : near;
}

INLINE I to_short(F x) {
  return to_integer(x != x ? F{} : minimum(maximum(x, F{} - 32768), F{} + 32767));
}

INLINE U to_bfloat16(F x) {
  return (x != x ? U(x) | 0x400000 : U(x) + 0x7FFF + (U(x) >> 16 & 1)) & 0xFFFF0000;
}

INLINE U to_float16(F x) {
  const U size = U(magnitude(x));
  const U normal = (size + 0xC8000FFF + (size >> 13 & 1)) >> 13;
  const U subnormal = U(F(size) + 0.5f) - 0x3F000000;
  const U huge = 0x7C00 | (U(x != x) & 0x200);
  return (U(x) >> 16 & 0x8000) | (size >= 0x47800000 ? huge : size < 0x38800000 ? subnormal : normal);
}

INLINE F from_float16(U x) {
  const U exponent = x & 0x7C00, size = ((x & 0x7FFF) << 13) + 0x38000000;
  const F small = F(size + 0x800000) - 0x1p-14f, huge = F(size + 0x38000000);
  return with_sign_of(F(x << 16), exponent == 0 ? small : exponent == 0x7C00 ? huge : F(size));
}

// The rest have twins in _math, and tests hold each pair together.

INLINE F squarable(F x) {
  const I size = I(magnitude(x));
  return F(I(x) - ((size < 0x7F800000) & greatest(size - 0x5B800000, I{})));  // 2**56
}

// The random bits of the entries from `index` on. The lower half has yet to be `finished`.
INLINE U noise(uint32_t index, U salt) {
  U x;
  for (int i = 0; i < kLanes; i++) x[i] = i * 0x9E3779B9u;
  x += index * 0x9E3779B9u + salt;
  x = (x ^ x >> 16) * 0x85EBCA6B;
  return (x ^ x >> 13) * 0xC2B2AE35;
}

INLINE U finished(U bits) { return bits ^ bits >> 16; }

INLINE U dither(F x, U bits) {
  return (U(x) + ((bits ^ U(I(x) >= 0)) >> 16 & U(x == x))) & 0xFFFF0000;
}

struct Grid {
  int32_t low, high, top;
  float bend;

  explicit Grid(int32_t scale) : low(scale & 0xFFFF), top(scale < 0 ? 126 : 254) {
    const int32_t span = (scale >> 16 & 0x7FFF) - low, excess = span > top ? span - top : 0;
    high = low + top + excess;
    bend = float(excess) * (scale < 0 ? float(2. / (126 * 126)) : float(2. / (254 * 254)));
  }

  F size(I level) const {
    const I k = least(level, top - level);
    const F steps = to_float(k);
    const I distance = k + to_integer(bend * (steps * steps));
    return F(U(k == level ? low + distance : high - distance) << 16);
  }

  I level_below(I height) const {
    const I above = height - low, under = high - height;
    const F distance = to_float(greatest(least(above, under), I{}));
    const I k = to_integer(2 * distance / (1 + root(1 + 4 * bend * distance)));
    return above > under ? top - 1 - k : k;
  }
};

// Covers a block of at least one vector. The last vector may overlap the one before.
#define FOR_BLOCK(i, n) \
  for (int next = 0, i = 0; next < n; next += kLanes, i = next + kLanes > n ? n - kLanes : next)

INLINE void dequantize(const char* codes, int32_t scale, int n, float* to) {
  const Grid grid(scale);
  FOR_BLOCK(i, n) {
    const I code = widen(read<Bytes>(codes + i));
    const I level = scale < 0 ? (code < 0 ? -code : code) : code + 128;
    write(to + i, (I(grid.size(level - 1)) & (level > 0)) ^ (code & scale & INT32_MIN));
  }
}

// Gives the block's scale. `notes` has room for a block.
INLINE int32_t quantize(const float* from, int n, uint32_t index, uint32_t salt, char* codes,
                        float* notes) {
  I highest{}, signs{};
  U lowest = ~U{};  // less one, so that zeros come last
  FOR_BLOCK(i, n) {
    const I x = read<I>(from + i), size = x & INT32_MAX;
    const U bits = finished(noise(index + i, U{} + salt));
    I height = least(I((U(size) + (bits >> 16)) >> 16), I{} + 0x7F7F) & (size > 0x7FFFFF);
    height = size > 0x7F7FFFFF ? I{} + 0x7F80 : height;
    const I negative = F(x) < 0;
    highest = greatest(highest, height);
    lowest = least(lowest, U(height - 1));
    signs |= negative;
    write(notes + i, U(height | (negative & INT32_MIN)) | (bits << 8 & 0xFFF0000));
  }
  int32_t high = 0, any = 0;
  uint32_t low = UINT32_MAX;
  for (int i = 0; i < kLanes; i++) {
    high = highest[i] > high ? highest[i] : high;
    low = lowest[i] < low ? lowest[i] : low;
    any |= signs[i];
  }
  const int32_t scale = (any & INT32_MIN) | high << 16 | int32_t(low + 1);
  const Grid grid(scale);
  FOR_BLOCK(i, n) {
    const I note = read<I>(notes + i), height = note & 0xFFFF;
    I level = grid.level_below(height);
    const F size = F(height << 16), under = grid.size(level), over = grid.size(level + 1);
    const F chance = to_float(note & 0xFFF0000) * 0x1p-28f;
    const I is_up = (size - under > chance * (over - under)) | (size == over);
    level = (level - is_up + 1) & (height > 0);
    narrow(any ? (level ^ note >> 31) - (note >> 31) : level - 128,
           reinterpret_cast<Bytes*>(codes + i));
  }
  return scale;
}
