// A product of a few rows with packed bf16 weights, which runs at the speed of memory. It exists only where the CPU has
// AVX-512's bf16 instructions and no AMX. On the others, oneDNN is as fast or faster.

#if DTYPE == 1 && defined(__AVX512BF16__) && !defined(__AMX_BF16__)
#include <immintrin.h>
#include <stdint.h>

#define COLUMNS 32  // outputs in a block, which are two vectors
#define ROWS 8

typedef int64_t i64;
typedef uint32_t __attribute__((aligned(2), may_alias)) pair;  // two neighbouring bf16 values

// Turn [outputs, pairs] into [blocks, pairs, COLUMNS]. The last block is padded with zeros.
void pack(pair *packed, const pair *weight, i64 outputs, i64 pairs) {
#pragma omp parallel for
    for (i64 first = 0; first < outputs; first += COLUMNS) {
        for (i64 i = 0; i < pairs; i++) {
            for (i64 column = 0; column < COLUMNS; column++) {
                i64 output = first + column;
                packed[first * pairs + i * COLUMNS + column] = output < outputs ? weight[output * pairs + i] : 0;
            }
        }
    }
}

// `bias` is fp32, and is padded as the weights are.
void linear(uint16_t *out, const pair *in, const pair *packed, const float *bias, i64 rows, i64 outputs, i64 pairs) {
#pragma omp parallel for
    for (i64 first = 0; first < outputs; first += COLUMNS) {
        const pair *block = packed + first * pairs;
        __mmask32 is_output = outputs - first >= COLUMNS ? ~0u : (1u << (outputs - first)) - 1;
        for (i64 top = 0; top < rows; top += ROWS) {
            const pair *inputs[ROWS];
            __m512 left[ROWS], right[ROWS];
            for (int r = 0; r < ROWS; r++) {
                inputs[r] = in + (top + r < rows ? top + r : top) * pairs;
                left[r] = _mm512_loadu_ps(bias + first), right[r] = _mm512_loadu_ps(bias + first + 16);
            }
            // The first two passes over a block each fetch half of the next one, so that memory never idles.
            const pair *ahead = block + pairs * COLUMNS + (top ? 16 : 0);
            for (i64 i = 0; i < pairs; i++) {
                __builtin_prefetch(ahead + i * COLUMNS, 0, 2);
                if (rows <= ROWS) __builtin_prefetch(ahead + i * COLUMNS + 16, 0, 2);
                __m512bh a = (__m512bh)_mm512_loadu_si512(block + i * COLUMNS);
                __m512bh b = (__m512bh)_mm512_loadu_si512(block + i * COLUMNS + 16);
                for (int r = 0; r < ROWS; r++) {
                    __m512bh x = (__m512bh)_mm512_set1_epi32(inputs[r][i]);
                    left[r] = _mm512_dpbf16_ps(left[r], x, a), right[r] = _mm512_dpbf16_ps(right[r], x, b);
                }
            }
            for (int r = 0; r < ROWS; r++) {
                __m512i rounded = (__m512i)_mm512_cvtne2ps_pbh(right[r], left[r]);
                if (top + r < rows) _mm512_mask_storeu_epi16(out + (top + r) * outputs + first, is_output, rounded);
            }
        }
    }
}
#endif
