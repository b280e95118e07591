// The largest values of each row, in one pass. Those found so far are a heap, whose first is the smallest.

#include "common.h"

#define GROUP 16  // Most groups of so many values hold none that enters the heap.

INLINE void replace_smallest(float *values, i64 *indices, i64 k, float value, i64 index) {
    i64 place = 0;
    for (i64 child; (child = 2 * place + 1) < k; place = child) {
        child += child + 1 < k && values[child + 1] < values[child];
        if (values[child] >= value) break;
        values[place] = values[child], indices[place] = indices[child];
    }
    values[place] = value, indices[place] = index;
}

// `all_values` and `all_indices` are [rows, k]. `width` is a multiple of GROUP. NaN counts as infinity.
void topk(float *all_values, i64 *all_indices, const scalar *matrix, i64 rows, i64 width, i64 k) {
#pragma omp parallel for if (rows * width > MANY)
    for (i64 row = 0; row < rows; row++) {
        const scalar *x = matrix + row * width;
        float *values = all_values + row * k;
        i64 *indices = all_indices + row * k;
        for (i64 i = 0; i < k; i++) values[i] = -INFINITY, indices[i] = -1;
        for (i64 start = 0; start < width; start += GROUP) {
            float smallest = values[0];
            uint32_t larger = 0;
#pragma omp simd reduction(| : larger) simdlen(GROUP)
            for (int i = 0; i < GROUP; i++) larger |= (uint32_t) !(widen(x[start + i]) <= smallest) << i;
            for (; larger; larger &= larger - 1) {
                i64 index = start + __builtin_ctz(larger);
                float value = isnan(widen(x[index])) ? INFINITY : widen(x[index]);
                if (value > values[0]) replace_smallest(values, indices, k, value, index);
            }
        }
        for (i64 i = 0, next = 0; i < k; i++) {  // Places are left if the row has few values above minus infinity.
            if (indices[i] >= 0) continue;
            while (widen(x[next]) != -INFINITY) next++;
            indices[i] = next++;
        }
    }
}
