// The types that all kernels share. DTYPE is 0 for fp32, 1 for bf16 and 2 for fp16.

#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>

#define MANY 32768  // With fewer values, a second thread costs more than it saves.
#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

// GCC makes slow code of a vector that is wider than the CPU's.
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif

typedef int64_t i64;
typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#if DTYPE == 1
typedef uint16_t scalar;
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
#elif DTYPE == 2
typedef _Float16 scalar;
#else
typedef float scalar;
#endif
typedef scalar scalars __attribute__((vector_size(sizeof(scalar) * LANES), aligned(sizeof(scalar)), may_alias));
typedef union { float value; uint32_t bits; } word;

#if DTYPE == 1
#define LOAD(pointer) ((floats)(__builtin_convertvector(*(const scalars *)(pointer), words) << 16))
INLINE float widen(scalar x) { return (word){.bits = (uint32_t)x << 16}.value; }
INLINE uint32_t rounded_bits(float x) {
    uint32_t bits = (word){.value = x}.bits;
    return x != x ? 0x7FC00000 : bits + 0x7FFF + (bits >> 16 & 1);
}
INLINE scalar narrow(float x) { return rounded_bits(x) >> 16; }
INLINE float rounded(float x) { return (word){.bits = rounded_bits(x) & 0xFFFF0000}.value; }
#else
#define LOAD(pointer) __builtin_convertvector(*(const scalars *)(pointer), floats)
INLINE float widen(scalar x) { return x; }
INLINE scalar narrow(float x) { return x; }
INLINE float rounded(float x) { return widen(narrow(x)); }
#endif

// Unlike libm's, a compiler can vectorize this one. It is a power of 2 times a Taylor series.
INLINE float exponential(float x) {
    x = fabsf(x) > 70 ? copysignf(70, x) : x;  // With a constant for each sign, GCC would repeat all that follows.
    word shifted = {.value = x * 1.44269504f + 12582912};  // The sum's last bits are the nearest whole number.
    float power = shifted.value - 12582912, r = x - power * 0.693359375f + power * 2.12194440e-4f;
    float tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
    return (1 + r * (1 + r * (0.5f + r * (1.f / 6 + r * tail)))) * (word){.bits = (shifted.bits + 127) << 23}.value;
}

// A probability from its logarithm. One that is too small to count is 0, since subnormal numbers are slow.
INLINE float probability(float x) { return x < -60 ? 0 : exponential(x); }

// Near 0, the quotient would lose its digits.
INLINE float hyperbolic_tangent(float x) {
    float square = x * x, series = 1 + square * (-1.f / 3 + square * (2.f / 15 + square * (-17.f / 315)));
    return square < 0.04f ? x * series : 1 - 2 / (1 + exponential(2 * x));
}

INLINE i64 round_up(i64 count, i64 step) { return (count + step - 1) / step * step; }
