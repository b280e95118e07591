// FlashAttention over a packed row, with the rule of `attention.visibility`. Tensors are [tokens, heads, width].
// A block of queries is the tokens of one key head, each with its group of query heads. Scores are [keys, queries],
// so that a softmax runs across vectors and never within one.

#include "tile.h"

#define QUERIES 64
#define KEYS 128
#define AT(values, vector) ((floats *)(values))[vector]

typedef struct {
    const scalar *query, *key, *value, *grad_output;
    scalar *output, *grad_query, *grad_key, *grad_value;
    float *logsumexp;  // [tokens, heads]
    const float *sinks;  // [heads], or NULL
    const int32_t *first_keys, *query_stops;  // The tokens are padded to `length`.
    scalar *copies;  // [key heads, 2, length, padded + value_padded], zeroed
    float *sums;  // [threads, length, padded + value_padded]
    i64 tokens, length, heads, key_heads, width, value_width, padded, value_padded, threads;
    double scale, softcap;
} Row;

// One key head's keys or values, both as padded rows and as panels.
typedef struct { scalar *rows; unit *panels; i64 padded; } States;

typedef struct {
    int32_t tokens[QUERIES], first_keys[QUERIES];
    i64 places[QUERIES], count, next_key, latest_first_key, stop;  // A place indexes [tokens, heads].
} Block;

static States states_of(const Row *a, i64 head, int are_values) {
    scalar *rows = a->copies + 2 * a->length * (head * (a->padded + a->value_padded) + are_values * a->padded);
    i64 padded = are_values ? a->value_padded : a->padded;
    return (States){rows, (unit *)(rows + a->length * padded), padded};
}

static void copy_states(const Row *a) {
#pragma omp for collapse(2)
    for (i64 first = 0; first < a->tokens; first += COLUMNS) {
        for (i64 index = 0; index < 2 * a->key_heads; index++) {
            States states = states_of(a, index / 2, index % 2);
            i64 width = index % 2 ? a->value_width : a->width;
            for (i64 token = first; token < MIN(first + COLUMNS, a->tokens); token++) {
                const scalar *source = (index % 2 ? a->value : a->key) + (token * a->key_heads + index / 2) * width;
                memcpy(states.rows + token * states.padded, source, width * sizeof(scalar));
            }
            for (i64 i = 0; i < states.padded; i += COLUMNS) {
                unit *panel = states.panels + (i * a->length + first * COLUMNS) / PER_UNIT;
                pack_rows(panel, states.rows + first * states.padded + i, states.padded, COLUMNS, COLUMNS);
            }
        }
    }
}

static i64 blocks_of_a_head(const Row *a) { return (a->tokens * (a->heads / a->key_heads) - 1) / QUERIES + 1; }

static Block block_of(const Row *a, i64 head, i64 index) {
    i64 group = a->heads / a->key_heads;
    Block b = {.count = MIN(a->tokens * group - index * QUERIES, QUERIES), .next_key = a->tokens};
    for (i64 q = 0; q < QUERIES; q++) b.tokens[q] = -1;  // Padding sees nothing.
    for (i64 q = 0; q < b.count; q++) {
        i64 token = (index * QUERIES + q) / group;
        b.tokens[q] = token, b.first_keys[q] = a->first_keys[token], b.stop = token + 1;
        b.places[q] = token * a->heads + head * group + (index * QUERIES + q) % group;
        b.next_key = MIN(b.next_key, b.first_keys[q] / ROWS * ROWS);
        b.latest_first_key = MAX(b.latest_first_key, b.first_keys[q]);
    }
    return b;
}

// Find the next keys that a query may see, in whole tiles. Return how many there are, or 0 at the end.
static i64 next_keys(const Row *a, Block *b, i64 *first) {
    i64 count = 0;
    for (; b->next_key < b->stop && count < KEYS; b->next_key += ROWS) {
        int is_seen = 0;
        for (int k = 0; k < ROWS; k++) is_seen |= a->query_stops[b->next_key + k] > b->tokens[0];
        if (!is_seen && count) break;
        count += is_seen * ROWS;
    }
    *first = b->next_key - count;
    return count;
}

// Copy the block's rows of `source` into `rows` [QUERIES, padded], and into panels whose columns they are.
static void gather(scalar *rows, unit *panels, const Block *b, const scalar *source, i64 width, i64 padded) {
    if (b->count < QUERIES || width < padded) memset(rows, 0, QUERIES * padded * sizeof(scalar));
    for (i64 q = 0; q < b->count; q++) memcpy(rows + q * padded, source + b->places[q] * width, width * sizeof(scalar));
    for (i64 q = 0; q < QUERIES; q += COLUMNS) {
        pack_columns(panels + q * padded / PER_UNIT, rows + q * padded, padded, padded, COLUMNS);
    }
}

static void write_row(scalar *target, const float *sums, i64 width) {
    for (i64 i = 0; i < width; i += COLUMNS) store_row(target + i, (const floats *)(sums + i), MIN(width - i, COLUMNS));
}

// Set `out` [count, QUERIES] to the products of these keys' `states` with the block's `panels`.
static void score(float *out, States states, i64 first, i64 count, const unit *panels) {
    i64 units = states.padded / PER_UNIT;
    for (i64 q = 0; q < QUERIES; q += COLUMNS) {
        for (i64 k = 0; k < count; k += ROWS) {
            Tile sums = {0};
            add_products(sums, (unit *)states.rows + (first + k) * units, ROWS, units, 1, panels + q * units, units);
            store_tile(out + k * QUERIES + q, QUERIES, sums);
        }
    }
}

// Add these keys' `states`, weighted by `weights` [count, QUERIES], to `out` [QUERIES, padded].
static void add_to_queries(const Row *a, float *out, const scalar *weights, States states, i64 first, i64 count) {
    unit packed[KEYS / PER_UNIT * COLUMNS] __attribute__((aligned(64)));
    for (i64 q = 0; q < QUERIES; q += ROWS) {
        if (q % COLUMNS == 0) pack_rows(packed, weights + q, QUERIES, count, COLUMNS);
        for (i64 i = 0; i < states.padded; i += COLUMNS) {
            const unit *panel = states.panels + (i * a->length + first * COLUMNS) / PER_UNIT;
            Tile sums;
            load_tile(sums, out + q * states.padded + i, states.padded);
            add_products(sums, packed + q % COLUMNS, ROWS, 1, COLUMNS, panel, count / PER_UNIT);
            store_tile(out + q * states.padded + i, states.padded, sums);
        }
    }
}

// Add the block's rows, which are in `panels` and weighted by `weights` [count, QUERIES], to the rows of `out`.
static void add_to_keys(float *out, i64 stride, const scalar *weights, i64 count, const unit *panels, i64 padded) {
    i64 units = QUERIES / PER_UNIT;
    for (i64 k = 0; k < count; k += ROWS) {
        for (i64 i = 0; i < padded; i += COLUMNS) {
            Tile sums;
            load_tile(sums, out + k * stride + i, stride);
            add_products(sums, (const unit *)weights + k * units, ROWS, units, 1, panels + i * units, units);
            store_tile(out + k * stride + i, stride, sums);
        }
    }
}

// Give the scores that the rule hides -inf. Most blocks of a long row have none.
static void hide(const Row *a, const Block *b, float *scores, i64 first, i64 count) {
    int hides = b->count < QUERIES || b->latest_first_key > first || first + count > b->tokens[0] + 1;
    for (int k = 0; k < count; k++) hides |= a->query_stops[first + k] < b->stop;
    for (int k = 0; k < count && hides; k++) {
        int32_t key = first + k, stop = a->query_stops[key];
#pragma omp simd
        for (int q = 0; q < QUERIES; q++) {
            int is_seen = (b->first_keys[q] <= key) & (key <= b->tokens[q]) & (b->tokens[q] < stop);
            scores[k * QUERIES + q] = is_seen ? scores[k * QUERIES + q] : -INFINITY;
        }
    }
}

// `probability` of a vector. What is rounded to bf16 next can do with 17 bits, which take half the time.
INLINE floats probabilities(floats x) {
#if PER_UNIT == 2
    floats power = x * 1.44269504f, r = _mm512_reduce_ps(power, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    floats series = 1 + r * (0.69304484f + r * (0.24128020f + r * (0.05224249f + r * 0.01342668f)));
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, _mm512_set1_ps(-60), _CMP_NLT_UQ), series, power);
#else
#pragma omp simd
    for (int i = 0; i < LANES; i++) x[i] = probability(x[i]);
    return x;
#endif
}

// Return the factor that the scores still need.
static float apply_softcap(const Row *a, float *scores, i64 count) {
    if (!a->softcap) return a->scale;
    float inner = a->scale / a->softcap;
#pragma omp simd
    for (i64 i = 0; i < count * QUERIES; i++) scores[i] = hyperbolic_tangent(scores[i] * inner);
    return a->softcap;
}

#define LOCAL(type, name, size) type name[size] __attribute__((aligned(64)))

static void forward_block(const Row *a, i64 head, i64 index) {
    Block b = block_of(a, head, index);
    States keys = states_of(a, head, 0), values = states_of(a, head, 1);
    LOCAL(scalar, rows, QUERIES * a->padded);
    LOCAL(unit, queries, QUERIES * a->padded / PER_UNIT);
    LOCAL(float, out, QUERIES * a->value_padded);
    LOCAL(float, scores, KEYS * QUERIES);
    LOCAL(scalar, weights, KEYS * QUERIES);
    float maxima[QUERIES], totals[QUERIES], before[QUERIES];
    gather(rows, queries, &b, a->query, a->width, a->padded);
    memset(out, 0, sizeof(out));
    for (int q = 0; q < QUERIES; q++) {
        maxima[q] = a->sinks ? a->sinks[b.places[q] % a->heads] : -1e30f, totals[q] = a->sinks != NULL;
    }
    for (i64 first, count, is_first = 1; (count = next_keys(a, &b, &first)); is_first = 0) {
        score(scores, keys, first, count, queries);
        float factor = apply_softcap(a, scores, count);
        hide(a, &b, scores, first, count);
        memcpy(before, maxima, sizeof(maxima));
        for (int k = 0; k < count; k++) {
#pragma omp simd
            for (int q = 0; q < QUERIES; q++) maxima[q] = MAX(scores[k * QUERIES + q] * factor, maxima[q]);
        }
#pragma omp simd
        for (int q = 0; q < QUERIES; q++) totals[q] *= before[q] = probability(before[q] - maxima[q]);
        for (int q = 0; q < QUERIES && !is_first; q++) {
            if (before[q] == 1) continue;
            for (i64 i = 0; i < values.padded; i += LANES) *(floats *)(out + q * values.padded + i) *= before[q];
        }
        for (int q = 0; q < QUERIES; q += COLUMNS) {
            floats sums[VECTORS], shifts[VECTORS], row[VECTORS];
            for (int v = 0; v < VECTORS; v++) sums[v] = AT(totals + q, v), shifts[v] = AT(maxima + q, v);
            for (int k = 0; k < count; k++) {
                for (int v = 0; v < VECTORS; v++) {
                    sums[v] += row[v] = probabilities(AT(scores + k * QUERIES + q, v) * factor - shifts[v]);
                }
                store_row(weights + k * QUERIES + q, row, COLUMNS);
            }
            for (int v = 0; v < VECTORS; v++) AT(totals + q, v) = sums[v];
        }
        add_to_queries(a, out, weights, values, first, count);
    }
    for (i64 q = 0; q < b.count; q++) {
        for (i64 i = 0; i < values.padded; i += LANES) *(floats *)(out + q * values.padded + i) *= 1 / totals[q];
        write_row(a->output + b.places[q] * a->value_width, out + q * values.padded, a->value_width);
        a->logsumexp[b.places[q]] = maxima[q] + logf(totals[q]);
    }
}

static void backward_block(const Row *a, i64 head, i64 index, float *sums) {
    Block b = block_of(a, head, index);
    States keys = states_of(a, head, 0), values = states_of(a, head, 1);
    i64 stride = keys.padded + values.padded;
    LOCAL(scalar, rows, QUERIES * stride);
    LOCAL(unit, by_column, QUERIES * stride / PER_UNIT);  // The queries come first, and then the output's gradient.
    LOCAL(unit, by_row, QUERIES * stride / PER_UNIT);
    LOCAL(float, out, QUERIES * keys.padded);
    LOCAL(float, scores, KEYS * QUERIES);
    LOCAL(float, grads, KEYS * QUERIES);
    LOCAL(float, slopes, KEYS * QUERIES);  // of a soft cap
    LOCAL(scalar, weights, KEYS * QUERIES);
    LOCAL(scalar, grad_scores, KEYS * QUERIES);
    i64 second = QUERIES * keys.padded / PER_UNIT;
    gather(rows, by_column, &b, a->query, a->width, keys.padded);
    gather(rows + second * PER_UNIT, by_column + second, &b, a->grad_output, a->value_width, values.padded);
    for (i64 i = 0; i < stride; i += COLUMNS) {
        const scalar *source = i < keys.padded ? rows + i : rows + second * PER_UNIT + i - keys.padded;
        pack_rows(by_row + i * QUERIES / PER_UNIT, source, i < keys.padded ? keys.padded : values.padded, QUERIES, COLUMNS);
    }
    float logsumexp[QUERIES] = {0}, means[QUERIES] = {0};  // of the probabilities' gradients, under the probabilities
    for (i64 q = 0; q < b.count; q++) {
        const scalar *y = a->output + b.places[q] * a->value_width, *g = a->grad_output + b.places[q] * a->value_width;
        float mean = 0;
#pragma omp simd reduction(+ : mean) simdlen(LANES)
        for (i64 i = 0; i < a->value_width; i++) mean += widen(y[i]) * widen(g[i]);
        logsumexp[q] = a->logsumexp[b.places[q]], means[q] = mean;
    }
    memset(out, 0, sizeof(out));
    for (i64 first, count; (count = next_keys(a, &b, &first));) {
        score(scores, keys, first, count, by_column);
        score(grads, values, first, count, by_column + second);
        float factor = apply_softcap(a, scores, count), scale = a->scale;
        for (int i = 0; i < count * QUERIES && a->softcap; i++) slopes[i] = scale * (1 - scores[i] * scores[i]);
        hide(a, &b, scores, first, count);
        for (int q = 0, is_capped = a->softcap != 0; q < QUERIES; q += COLUMNS) {
            for (int place = q; place < count * QUERIES; place += QUERIES) {
                floats row[VECTORS], grad[VECTORS];
                for (int v = 0; v < VECTORS; v++) {
                    row[v] = probabilities(AT(scores + place, v) * factor - AT(logsumexp + q, v));
                    grad[v] = row[v] * (AT(grads + place, v) - AT(means + q, v));
                    grad[v] = is_capped ? grad[v] * AT(slopes + place, v) : grad[v] * scale;
                }
                store_row(weights + place, row, COLUMNS);
                store_row(grad_scores + place, grad, COLUMNS);
            }
        }
        add_to_keys(sums + first * stride, stride, grad_scores, count, by_row, keys.padded);
        add_to_keys(sums + first * stride + keys.padded, stride, weights, count, by_row + second, values.padded);
        add_to_queries(a, out, grad_scores, keys, first, count);
    }
    for (i64 q = 0; q < b.count; q++) write_row(a->grad_query + b.places[q] * a->width, out + q * keys.padded, a->width);
}

void forward(const Row *a) {
    i64 blocks = blocks_of_a_head(a);
#pragma omp parallel if (blocks > 1)
    {
        copy_states(a);
#pragma omp for schedule(dynamic)
        for (i64 task = blocks * a->key_heads - 1; task >= 0; task--) forward_block(a, task / blocks, task % blocks);
    }
}

// Each thread has its own sums for the keys and values. Its blocks are fixed, so the result does not depend on timing.
void backward(const Row *a) {
    i64 blocks = blocks_of_a_head(a), stride = a->padded + a->value_padded, size = a->length * stride;
#pragma omp parallel if (blocks > 1)
    {
        copy_states(a);
        for (i64 head = 0; head < a->key_heads; head++) {
#pragma omp for
            for (i64 thread = 0; thread < a->threads; thread++) {
                float *sums = memset(a->sums + thread * size, 0, size * sizeof(float));
                for (i64 index = thread; index < blocks; index += a->threads) backward_block(a, head, index, sums);
            }
#pragma omp for
            for (i64 token = 0; token < a->tokens; token++) {
                float *sums = a->sums + token * stride;
                for (i64 thread = 1; thread < a->threads; thread++) {
                    for (i64 i = 0; i < stride; i += LANES) *(floats *)(sums + i) += *(floats *)(sums + thread * size + i);
                }
                write_row(a->grad_key + (token * a->key_heads + head) * a->width, sums, a->width);
                write_row(a->grad_value + (token * a->key_heads + head) * a->value_width, sums + a->padded, a->value_width);
            }
        }
    }
}
