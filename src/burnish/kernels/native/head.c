// The two passes of an LM head over one tile of logits. The arguments are those of `LMHead.kernel_arguments`.

#include "common.h"

#define MIN_LOGIT -1e30f

// Write a row's logits. If there is a soft cap, they are `outer` times a tanh.
INLINE void logits_of(float *logits, const scalar *x, const float *bias, i64 width, float inner, float outer, i64 cap) {
#pragma omp simd
    for (i64 i = 0; i < width; i++) {
        float sum = widen(x[i]) + bias[i];
        logits[i] = (sum < MIN_LOGIT ? MIN_LOGIT : sum) * inner;
    }
    if (cap) {
#pragma omp simd
        for (i64 i = 0; i < width; i++) logits[i] = hyperbolic_tangent(logits[i]);
    }
#pragma omp simd
    for (i64 i = 0; i < width; i++) logits[i] = bias[i] == -INFINITY ? MIN_LOGIT : logits[i] * outer;
}

// `out` is [6, rows], as in `tiles.statistics`. `scratch` has a row of the tile for each thread.
void statistics(float *out, float *scratch, const i64 *targets, i64 rows, i64 start, i64 width,
                const scalar *x, i64 stride, const float *bias, double inner, double outer, i64 cap, i64 threads) {
#pragma omp parallel for num_threads(threads)
    for (i64 row = 0; row < rows; row++) {
        float *logits = scratch + omp_get_thread_num() * width, maximum = -INFINITY, sum = 0, moment = 0, total = 0;
        logits_of(logits, x + row * stride, bias, width, inner, outer, cap);
#pragma omp simd reduction(max : maximum) reduction(+ : total)
        for (i64 i = 0; i < width; i++) maximum = MAX(logits[i], maximum), total += logits[i];
#pragma omp simd reduction(+ : sum, moment)
        for (i64 i = 0; i < width; i++) {
            float weight = probability(logits[i] - maximum);
            sum += weight, moment += weight * (logits[i] - maximum);
        }
        i64 target = targets[row] - start, is_inside = 0 <= target && target < width;
        int hit = is_inside && logits[target] == maximum;
        for (i64 i = 0; hit && i < target; i++) hit = logits[i] != maximum;  // As in argmax, the first wins a tie.
        float results[] = {maximum, sum, moment, total, is_inside ? logits[target] : 0, hit};
        for (int i = 0; i < 6; i++) out[i * rows + row] = results[i];
    }
}

// `values` is [7, rows]: both parts of the log-sum-exp, the entropy, three gradients, and the last of them per token.
void score_gradient(scalar *out, float *scratch, const i64 *targets, const float *values, i64 rows, i64 start, i64 width,
                    const scalar *x, i64 stride, const float *bias, double inner, double outer, i64 cap, i64 threads) {
#pragma omp parallel for num_threads(threads)
    for (i64 row = 0; row < rows; row++) {
        float *logits = scratch + omp_get_thread_num() * width, linear = inner * outer, to_tanh = cap ? 1 / outer : 0;
        const float *v = values + row;
        float maximum = v[0], remainder = v[rows], entropy = v[2 * rows], grad_logprob = v[3 * rows];
        float grad_entropy = v[4 * rows], grad_mean = v[5 * rows], per_token = v[6 * rows];
        int target = MAX(MIN(targets[row] - start, width), -1);
        logits_of(logits, x + row * stride, bias, width, inner, outer, cap);
#pragma omp simd
        for (int i = 0; i < (int)width; i++) {
            float logprob = logits[i] - maximum - remainder, p = probability(logprob), tanh = logits[i] * to_tanh;
            float gradient = grad_logprob * ((i == target) - p) - grad_entropy * (p * (logprob + entropy));
            gradient += per_token - grad_mean * p;
            out[row * width + i] = narrow(bias[i] == -INFINITY ? 0 : gradient * linear * (1 - tanh * tanh));
        }
    }
}
