// The inner loop of every matrix product: a tile of ROWS x COLUMNS sums in fp32, which stays in registers.
// It reads `unit`s, each of which is one fp32 value or two bf16 values that are neighbours along the summed axis.

#include "common.h"

#define ROWS (LANES == 16 ? 8 : 4)
#define VECTORS 2
#define COLUMNS (VECTORS * LANES)

#if DTYPE == 1 && defined(__AVX512BF16__)
#include <immintrin.h>
#define PER_UNIT 2
typedef uint32_t __attribute__((aligned(2), may_alias)) unit;
#define ADD_PRODUCT(sums, one, many) _mm512_dpbf16_ps(sums, (__m512bh)_mm512_set1_epi32(one), (__m512bh)(many))
#elif DTYPE == 0
#define PER_UNIT 1
typedef float unit;
#define ADD_PRODUCT(sums, one, many) ((sums) + (one) * (many))
#else
#error This CPU has no instruction that multiplies in this precision.
#endif

typedef floats Tile[ROWS][VECTORS];

// Add the products of `rows` rows of `left`, whose units lie `step` apart, with a `panel` of [units, COLUMNS].
INLINE void add_products(Tile sums, const unit *left, i64 rows, i64 row_stride, i64 step, const unit *panel, i64 units) {
    const unit *starts[ROWS];
    for (int r = 0; r < ROWS; r++) starts[r] = left + (r < rows ? r : 0) * row_stride;
    for (i64 i = 0; i < units; i++) {
        floats right[VECTORS];
        for (int v = 0; v < VECTORS; v++) right[v] = *(const floats *)(panel + i * COLUMNS + v * LANES);
        for (int r = 0; r < ROWS; r++) {
            for (int v = 0; v < VECTORS; v++) sums[r][v] = ADD_PRODUCT(sums[r][v], starts[r][i * step], right[v]);
        }
    }
}

INLINE void load_tile(Tile sums, const float *source, i64 stride) {
    for (int r = 0; r < ROWS; r++) {
        for (int v = 0; v < VECTORS; v++) sums[r][v] = *(const floats *)(source + r * stride + v * LANES);
    }
}

INLINE void store_tile(float *target, i64 stride, Tile sums) {
    for (int r = 0; r < ROWS; r++) {
        for (int v = 0; v < VECTORS; v++) *(floats *)(target + r * stride + v * LANES) = sums[r][v];
    }
}

// Round the first `count` of COLUMNS values into `target`.
INLINE void store_row(scalar *target, const floats *values, i64 count) {
#if PER_UNIT == 2
    _mm512_mask_storeu_epi16(target, ~0u >> (COLUMNS - count), (__m512i)_mm512_cvtne2ps_pbh(values[1], values[0]));
#else
    memcpy(target, values, count * sizeof(float));
#endif
}

// Make a panel from `source` [depth, columns], whose rows lie `stride` apart. What it lacks is filled with zeros.
INLINE void pack_rows(unit *panel, const scalar *source, i64 stride, i64 depth, i64 columns) {
    for (i64 i = 0; i < depth; i += PER_UNIT, panel += COLUMNS) {
#if PER_UNIT == 2
        __mmask32 mask = ~0u >> (COLUMNS - columns);
        __m512i even = _mm512_maskz_loadu_epi16(mask, source + i * stride);
        __m512i odd = _mm512_maskz_loadu_epi16(i + 1 < depth ? mask : 0, source + (i + 1) * stride);
        for (uint32_t v = 0; v < VECTORS; v++) {  // A word holds the places of its halves, of which 32 and up are `odd`.
            words places = ((words){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} + v * LANES) * 0x10001;
            _mm512_storeu_si512(panel + v * LANES, _mm512_permutex2var_epi16(even, (__m512i)(places + 0x200000), odd));
        }
#else
        for (i64 c = 0; c < COLUMNS; c++) panel[c] = c < columns ? source[i * stride + c] : 0;
#endif
    }
}

// Make a panel from `source` [columns, depth], whose rows lie `stride` apart.
static void pack_columns(unit *panel, const scalar *source, i64 stride, i64 depth, i64 columns) {
    i64 done = 0;
#if LANES == 16 && PER_UNIT == 2
    for (; done < depth; done += 2 * LANES) {  // Four rounds of interleaving transpose a square of 16 units.
        const words low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
        i64 count = MIN(depth - done, 2 * LANES);
        for (i64 first = 0; first < COLUMNS; first += LANES) {
            __m512i square[LANES], next[LANES];
#pragma GCC unroll 16
            for (int c = 0; c < LANES; c++) {
                __mmask32 mask = first + c < columns ? ~0u >> (2 * LANES - count) : 0;
                square[c] = _mm512_maskz_loadu_epi16(mask, source + (first + c) * stride + done);
            }
#pragma GCC unroll 4
            for (int round = 0; round < 4; round++) {
                for (int c = 0; c < 8; c++) {
                    next[2 * c] = _mm512_permutex2var_epi32(square[c], (__m512i)low, square[c + 8]);
                    next[2 * c + 1] = _mm512_permutex2var_epi32(square[c], (__m512i)(low + 8), square[c + 8]);
                }
                for (int c = 0; c < LANES; c++) square[c] = next[c];
            }
#pragma GCC unroll 16
            for (int i = 0; i < LANES; i++) {
                if (2 * i < count) _mm512_storeu_si512(panel + (done / 2 + i) * COLUMNS + first, square[i]);
            }
        }
    }
#else
    for (; done < depth; done++) {
        for (i64 c = 0; c < COLUMNS; c++) panel[done * COLUMNS + c] = c < columns ? source[c * stride + done] : 0;
    }
#endif
}
