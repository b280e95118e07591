// Matrix products in bf16, for a CPU that has AVX-512's bf16 instructions and no AMX. With AMX, oneDNN is faster.

#include "tile.h"

#define DEPTH 3072  // A panel of so many values stays in the cache.
#define BLOCK 1800000  // The right matrix is packed once for each block of the left one with so many.

typedef struct { const scalar *data; i64 stride, step; } Factor;  // `step` goes along the summed axis.

typedef struct {
    char *data;
    const float *bias;
    i64 stride, is_wide, adds;
    float scale;
} Output;

static void pack(unit *panel, Factor f, i64 first, i64 depth, i64 count) {
    if (f.stride == 1) pack_rows(panel, f.data + first, f.step, depth, MIN(count, COLUMNS));
    else pack_columns(panel, f.data + first * f.stride, f.stride, depth, MIN(count, COLUMNS));
}

INLINE void write_tile(Output out, char *target, Tile sums, i64 rows, i64 column, i64 width) {
#pragma GCC unroll 8
    for (int r = 0; r < ROWS; r++, target += out.stride) {
        if (r >= rows) break;
        floats values[VECTORS];
        for (int v = 0; v < VECTORS; v++) {
            __mmask16 mask = ~0u >> (COLUMNS - width) >> v * LANES;
            values[v] = sums[r][v] * out.scale;
            if (out.bias) values[v] += _mm512_maskz_loadu_ps(mask, out.bias + column + v * LANES);
            if (out.adds && out.is_wide) values[v] += _mm512_maskz_loadu_ps(mask, (float *)target + v * LANES);
            if (out.adds && !out.is_wide) {
                scalars old = (scalars)_mm256_maskz_loadu_epi16(mask, (scalar *)target + v * LANES);
                values[v] += LOAD(&old);
            }
            if (out.is_wide) _mm512_mask_storeu_ps((float *)target + v * LANES, mask, values[v]);
        }
        if (!out.is_wide) store_row((scalar *)target, values, width);
    }
}

// Compute the rows from `top` to `bottom` and the columns from `start` to `stop`, in one thread.
static void multiply_block(Output out, Factor left, Factor right, i64 depth, i64 top, i64 bottom, i64 start, i64 stop) {
    static _Thread_local char memory[(BLOCK + 3 * COLUMNS * DEPTH) * sizeof(scalar) + 64];
    unit *panel = (unit *)(memory + -(uintptr_t)memory % 64), *block = panel + COLUMNS * DEPTH / 2;
    int is_paired = left.step == 1 && (depth | left.stride) % 2 == 0;  // Its rows are units as they are.
    i64 units = (depth + 1) / 2, size = out.is_wide ? 4 : 2, lines_per_tile = depth * ROWS / (bottom - top) + 1;
    for (i64 row = top; !is_paired && row < bottom; row += COLUMNS) {
        pack(panel, left, row, depth, bottom - row);
        for (i64 i = 0; i < units; i++) {  // Each tile gets its rows' units in one run of memory.
            for (int r = 0; r < COLUMNS; r += ROWS) {
                memcpy(block + (row - top + r) * units + i * ROWS, panel + i * COLUMNS + r, ROWS * sizeof(unit));
            }
        }
    }
    for (i64 column = start; column < stop; column += COLUMNS) {
        pack(panel, right, column, depth, stop - column);
        // Weights in a file are not aligned, so the next panel begins in a line that this one has read.
        const scalar *next = right.data + (column + COLUMNS) * right.stride + (right.stride == 1) * (COLUMNS - 1);
        for (i64 row = top, line = 0; row < bottom; row += ROWS) {
            // Each tile fetches some lines of the next panel and its own output, which would both wait for memory.
            for (i64 end = MIN(line + lines_per_tile, depth); line < end; line++) {
                i64 offset = right.stride == 1 ? line * right.step : line % COLUMNS * right.stride + line / 32 * 32;
                __builtin_prefetch(next + offset, 0, 2);
            }
            char *target = out.data + row * out.stride + column * size;
            for (int r = 0; r < ROWS; r++) {
                __builtin_prefetch(target + r * out.stride, 1);
                __builtin_prefetch(target + r * out.stride + COLUMNS * size - 1, 1);
            }
            Tile sums = {0};
            const unit *in_place = (const unit *)(left.data + row * left.stride);
            if (is_paired) add_products(sums, in_place, bottom - row, left.stride / 2, 1, panel, units);
            else add_products(sums, block + (row - top) * units, ROWS, 1, ROWS, panel, units);
            write_tile(out, target, sums, bottom - row, column, MIN(stop - column, COLUMNS));
        }
    }
}

// Return where part `index` of `parts` nearly equal ones begins, which is at a multiple of `step`.
INLINE i64 bound(i64 size, i64 index, i64 parts, i64 step) { return MIN(round_up(size * index / parts, step), size); }

// `out` [rows, columns] becomes `scale` times left [rows, depth] @ right [depth, columns], plus `bias`, plus its old
// values if `adds`. It is fp32 if `is_wide`, which it must be for more than DEPTH. One stride of each factor is 1.
// No sum is split among threads, so the result does not depend on their number.
void matmul(void *out, const scalar *left, const scalar *right, const float *bias,
            i64 rows, i64 depth, i64 columns, i64 left_stride, i64 left_step, i64 right_step, i64 right_stride,
            i64 is_wide, i64 adds, double scale) {
#pragma omp parallel if (rows * depth * columns > 64 * MANY)
    {
        // The threads form the grid in which the largest part takes the least time, with its packing.
        i64 threads = omp_get_num_threads(), thread = omp_get_thread_num(), down = 1, least = INT64_MAX;
        for (i64 parts = 1; parts <= threads; parts++) {
            i64 height = bound(rows, 1, parts, ROWS), width = round_up(bound(columns, 1, threads / parts, 1), COLUMNS);
            i64 cost = height * width + 12 * width + 6 * height;
            if (cost < least) least = cost, down = parts;
        }
        i64 across = threads / down, top = bound(rows, thread / across, down, ROWS);
        i64 height = bound(rows, thread / across + 1, down, ROWS) - top;
        i64 start = bound(columns, thread % across, across, COLUMNS);
        i64 stop = bound(columns, thread % across + 1, across, COLUMNS);
        for (i64 begin = 0; begin < depth && start < stop; begin += DEPTH) {
            i64 length = MIN(depth - begin, DEPTH), blocks = (height * round_up(length, 2) + BLOCK - 1) / BLOCK;
            Output part = {out, begin ? NULL : bias, columns * (is_wide ? 4 : 2), is_wide, adds || begin, scale};
            Factor a = {left + begin * left_step, left_stride, left_step};
            Factor b = {right + begin * right_step, right_stride, right_step};
            for (i64 i = 0; i < blocks; i++) {
                i64 first = top + bound(height, i, blocks, ROWS), last = top + bound(height, i + 1, blocks, ROWS);
                if (first < last) multiply_block(part, a, b, length, first, last, start, stop);
            }
        }
    }
}

// Turn `weight` [outputs, width] into panels, for `packed_linear`.
void pack_weight(unit *packed, const scalar *weight, i64 outputs, i64 width) {
#pragma omp parallel for
    for (i64 first = 0; first < outputs; first += COLUMNS) {
        pack(packed + first * width / 2, (Factor){weight, width, 1}, first, width, outputs - first);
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
