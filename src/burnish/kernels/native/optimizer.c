// AdamW on fp32 master weights, which clips the gradient and rounds the result into bf16 in the same pass over memory.

#include "common.h"

#define DITHER_STEP 40503u  // as in rounding.py

INLINE scalar dithered(float x, uint32_t index) { return ((word){.value = x}.bits + (index * DITHER_STEP & 0xFFFF)) >> 16; }

void round_with_dither(scalar *out, const float *values, i64 size) {
#pragma omp parallel for simd if (parallel : size > MANY)
    for (i64 i = 0; i < size; i++) out[i] = dithered(values[i], i);
}

// `weight` may be NULL. The gradient is multiplied by `factor`, but stays as it is in memory.
void adamw(float *master, const float *gradient, float *exp_avg, float *exp_avg_sq, scalar *weight, i64 size, i64 dithers,
           double factor, double rate, double beta1, double beta2, double epsilon, double weight_decay, double step) {
    float scale = factor, kept = 1 - rate * weight_decay, first = 1 - beta1, old = beta2, second = 1 - beta2;
    float step_size = rate / (1 - pow(beta1, step)), correction = sqrt(1 - pow(beta2, step)), floor = epsilon;
#pragma omp parallel for if (size > MANY)
    for (i64 start = 0; start < size; start += 1024) {
        int count = MIN(size - start, 1024);
        float *p = master + start, *m = exp_avg + start, *v = exp_avg_sq + start;
#pragma omp simd
        for (int i = 0; i < count; i++) {
            float g = gradient[start + i] * scale;
            m[i] += first * (g - m[i]);
            v[i] = v[i] * old + second * g * g;
            p[i] = p[i] * kept - step_size * m[i] / (sqrtf(v[i]) / correction + floor);
        }
        if (weight && dithers) for (int i = 0; i < count; i++) weight[start + i] = dithered(p[i], start + i);
        else if (weight) for (int i = 0; i < count; i++) weight[start + i] = narrow(p[i]);
    }
}
