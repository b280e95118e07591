// Matrix products in bf16, for a CPU that has AVX-512's bf16 instructions and no AMX. With AMX, oneDNN is faster.

#include "tile.h"

#define DEPTH 2048  // A panel of so many values stays in the cache, and so does a block of the left matrix.
#define BLOCK 1024  // rows

static void pack(unit *panel, const scalar *source, i64 depth_stride, i64 column_stride, i64 depth, i64 columns) {
    if (column_stride == 1) pack_rows(panel, source, depth_stride, depth, MIN(columns, COLUMNS));
    else pack_columns(panel, source, column_stride, depth, MIN(columns, COLUMNS));
}

// `out` [rows, columns] becomes `scale` times left [rows, depth] @ right [depth, columns], plus `bias`, plus its old
// values if `adds`. It is fp32 if `is_wide`, which it must be for more than DEPTH. One stride of each factor is 1.
// `scratch` is NULL if the rows of `left` are contiguous and of even length, and else has room for a block of it.
void matmul(void *out, const scalar *left, const scalar *right, const float *bias, unit *scratch,
            i64 rows, i64 depth, i64 columns, i64 out_stride, i64 left_stride, i64 left_step, i64 right_step,
            i64 right_stride, i64 is_wide, i64 adds, double scale) {
    i64 block = round_up((rows - 1) / ((rows - 1) / BLOCK + 1) + 1, COLUMNS), size = is_wide ? 4 : 2;
#pragma omp parallel if (rows * depth * columns > 64 * MANY)
    for (i64 top = 0; top < rows; top += block) {
        for (i64 begin = 0; begin < depth; begin += DEPTH) {
            i64 height = MIN(rows - top, block), length = MIN(depth - begin, DEPTH), units = (length + 1) / 2;
            const scalar *corner = left + top * left_stride + begin * left_step;
            if (scratch) {
#pragma omp for
                for (i64 row = 0; row < height; row += COLUMNS) {
                    pack(scratch + row * units, corner + row * left_stride, left_step, left_stride, length, height - row);
                }
            }
            unit panel[DEPTH / 2 * COLUMNS] __attribute__((aligned(64)));
            i64 tiles = (height - 1) / ROWS + 1, total = tiles * ((columns - 1) / COLUMNS + 1);
            i64 thread = omp_get_thread_num(), threads = omp_get_num_threads();
            for (i64 task = total * thread / threads, stop = total * (thread + 1) / threads; task < stop;) {
                i64 first = task / tiles * COLUMNS, width = MIN(columns - first, COLUMNS);
                const scalar *source = right + begin * right_step + first * right_stride;
                pack(panel, source, right_step, right_stride, length, width);
                // Each tile fetches some lines of the next panel, which would otherwise wait for memory.
                i64 line = 0, lines_per_tile = length / tiles + 1;
                for (i64 row = task % tiles * ROWS; row < height && task < stop; row += ROWS, task++) {
                    for (i64 end = MIN(line + lines_per_tile, length); line < end; line++) {
                        i64 offset = right_stride == 1 ? line * right_step : line % 32 * right_stride + line / 32 * 32;
                        __builtin_prefetch(source + COLUMNS * right_stride + offset, 0, 2);
                    }
                    char *target = (char *)out + ((top + row) * out_stride + first) * size;
                    for (int r = 0; r < ROWS; r++) {
                        __builtin_prefetch(target + r * out_stride * size, 1, 3);
                        __builtin_prefetch(target + (r * out_stride + COLUMNS) * size - 1, 1, 3);
                    }
                    Tile sums = {0};
                    const unit *packed = scratch + row / COLUMNS * COLUMNS * units + row % COLUMNS;
                    if (scratch) add_products(sums, packed, ROWS, 1, COLUMNS, panel, units);
                    else add_products(sums, (const unit *)(corner + row * left_stride), height - row, left_stride / 2, 1, panel, units);
#pragma GCC unroll 8
                    for (int r = 0; r < ROWS; r++, target += out_stride * size) {
                        if (row + r >= height) break;
                        floats values[VECTORS];
                        for (int v = 0; v < VECTORS; v++) {
                            __mmask16 mask = ~0u >> (COLUMNS - width) >> v * LANES;
                            values[v] = sums[r][v] * (float)scale;
                            if (bias && !begin) values[v] += _mm512_maskz_loadu_ps(mask, bias + first + v * LANES);
                            if (is_wide && (adds || begin)) values[v] += _mm512_maskz_loadu_ps(mask, target + 64 * v);
                            if (is_wide) _mm512_mask_storeu_ps(target + 64 * v, mask, values[v]);
                            else if (adds) values[v] += (floats)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(mask, target + 32 * v)), 16);
                        }
                        if (!is_wide) store_row((scalar *)target, values, width);
                    }
                }
            }
#pragma omp barrier
        }
    }
}

// Turn `weight` [outputs, width] into panels, for `packed_linear`.
void pack_weight(unit *packed, const scalar *weight, i64 outputs, i64 width) {
#pragma omp parallel for
    for (i64 first = 0; first < outputs; first += COLUMNS) {
        pack(packed + first * width / 2, weight + first * width, 1, width, width, outputs - first);
    }
}

// A product of a few rows, which runs at the speed of memory. `bias` is padded as the weights are.
void packed_linear(scalar *out, const unit *in, const unit *packed, const float *bias, i64 rows, i64 outputs, i64 units) {
#pragma omp parallel for
    for (i64 first = 0; first < outputs; first += COLUMNS) {
        const unit *panel = packed + first * units;
        for (i64 top = 0; top < rows; top += ROWS) {
            Tile sums;
            load_tile(sums, bias + first, 0);
            // The first two passes over a panel each fetch half of the next one, so that memory never idles.
            const unit *ahead = panel + units * COLUMNS + (top ? LANES : 0);
            for (i64 i = 0; i < units; i++) {
                __builtin_prefetch(ahead + i * COLUMNS, 0, 2);
                if (rows <= ROWS) __builtin_prefetch(ahead + i * COLUMNS + LANES, 0, 2);
                add_products(sums, in + top * units + i, rows - top, units, 1, panel + i * COLUMNS, 1);
            }
#pragma GCC unroll 8
            for (int r = 0; r < ROWS; r++) {
                if (top + r < rows) store_row(out + (top + r) * outputs + first, sums[r], MIN(outputs - first, COLUMNS));
            }
        }
    }
}
