// RMSNorm, rotary embeddings and gated activations. A forward pass rounds where transformers' own code does.

#include "common.h"

#define NORM_ROWS 64  // as in layers.py

INLINE float inverse_rms(const scalar *x, i64 width, float epsilon) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (i64 i = 0; i < width; i++) sum += widen(x[i]) * widen(x[i]);
    return 1 / sqrtf(sum / width + epsilon);
}

void rms_norm(scalar *out, const scalar *in, const scalar *weight, i64 rows, i64 width, double epsilon, double offset) {
#pragma omp parallel for if (rows * width > MANY)
    for (i64 row = 0; row < rows; row++) {
        const scalar *x = in + row * width;
        float scale = inverse_rms(x, width, epsilon), shift = offset;
#pragma omp simd
        for (i64 i = 0; i < width; i++) {
            float normalized = widen(x[i]) * scale;
            out[row * width + i] = narrow((shift ? normalized : rounded(normalized)) * (shift + widen(weight[i])));
        }
    }
}

// `sums` is zeroed, and gets the weight's gradient from each NORM_ROWS rows.
void rms_norm_backward(scalar *out, float *sums, const scalar *grad, const scalar *in, const scalar *weight,
                       i64 rows, i64 width, double epsilon, double offset) {
#pragma omp parallel for if (rows * width > MANY)
    for (i64 first = 0; first < rows; first += NORM_ROWS) {
        for (i64 row = first; row < MIN(first + NORM_ROWS, rows); row++) {
            const scalar *x = in + row * width, *g = grad + row * width;
            float scale = inverse_rms(x, width, epsilon), shift = offset, along = 0, *sum = sums + first / NORM_ROWS * width;
#pragma omp simd reduction(+ : along)
            for (i64 i = 0; i < width; i++) along += widen(g[i]) * (shift + widen(weight[i])) * (widen(x[i]) * scale);
            along /= width;
#pragma omp simd
            for (i64 i = 0; i < width; i++) {
                float normalized = widen(x[i]) * scale;
                out[row * width + i] = narrow((widen(g[i]) * (shift + widen(weight[i])) - normalized * along) * scale);
                sum[i] += widen(g[i]) * normalized;
            }
        }
    }
}

// `in` is [batch, tokens, heads, width] with these strides. Its first `size` values are rotated by the angles, which
// are [angles, size] and repeat for each sequence if there are only `tokens` of them. Backward, they are transposed.
void rotate(scalar *out, const scalar *in, const scalar *cos, const scalar *sin, i64 batch_stride, i64 head_stride,
            i64 token_stride, i64 batch, i64 heads, i64 tokens, i64 width, i64 angles, i64 size, i64 is_backward) {
    i64 half = size / 2;
    float sign = is_backward ? -1 : 1;
#pragma omp parallel for if (batch * tokens * heads * width > MANY)
    for (i64 row = 0; row < batch * tokens; row++) {
        const scalar *c = cos + row % angles * size, *s = sin + row % angles * size;
        const scalar *first_sin = is_backward ? s + half : s, *second_sin = is_backward ? s : s + half;
        const scalar *x = in + row / tokens * batch_stride + row % tokens * token_stride;
        for (scalar *y = out + row * heads * width; y < out + (row + 1) * heads * width; y += width, x += head_stride) {
#pragma omp simd
            for (i64 i = 0; i < half; i++) {
                float first = widen(x[i]), second = widen(x[half + i]);
                y[i] = narrow(rounded(first * widen(c[i])) - sign * rounded(second * widen(first_sin[i])));
                y[half + i] = narrow(rounded(second * widen(c[half + i])) + sign * rounded(first * widen(second_sin[i])));
            }
            if (width > size) memcpy(y + size, x + size, (width - size) * sizeof(scalar));
        }
    }
}

// Both activations are x * sigmoid(x * (LINEAR + CUBIC * x * x)).
#define LINEAR (is_gelu ? 1.59576912f : 1)
#define CUBIC (is_gelu ? 0.0713548163f : 0)

void gated(scalar *out, const scalar *gate, const scalar *up, i64 gate_stride, i64 up_stride, i64 rows, i64 width,
           i64 is_gelu) {
    float linear = LINEAR, cubic = CUBIC;
#pragma omp parallel for if (rows * width > MANY / 4)
    for (i64 row = 0; row < rows; row++) {
#pragma omp simd
        for (i64 i = 0; i < width; i++) {
            float x = widen(gate[row * gate_stride + i]);
            float activated = x / (1 + exponential(-x * (linear + cubic * x * x)));
            out[row * width + i] = narrow(rounded(activated) * widen(up[row * up_stride + i]));
        }
    }
}

// `product` gets the forward pass's result again. It may be the memory of `grad`.
void gated_backward(scalar *grad_gate, scalar *grad_up, scalar *product, const scalar *grad, const scalar *gate,
                    const scalar *up, i64 gate_stride, i64 up_stride, i64 rows, i64 width, i64 is_gelu) {
    float linear = LINEAR, cubic = CUBIC;
#pragma omp parallel for if (rows * width > MANY / 4)
    for (i64 row = 0; row < rows; row++) {
#pragma omp simd
        for (i64 i = 0; i < width; i++) {
            float x = widen(gate[row * gate_stride + i]), y = widen(up[row * up_stride + i]), g = widen(grad[row * width + i]);
            float sigmoid = 1 / (1 + exponential(-x * (linear + cubic * x * x))), activated = x * sigmoid;
            product[row * width + i] = narrow(rounded(activated) * y);
            grad_up[row * width + i] = narrow(g * activated);
            grad_gate[row * width + i] = narrow(g * y * (sigmoid + activated * (1 - sigmoid) * (linear + 3 * cubic * x * x)));
        }
    }
}
