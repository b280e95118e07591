// A decoding step's attention over the paged cache.

#include "common.h"

#define PAGE 16  // tokens
#define QUERIES 4  // that go through a page together

typedef struct { const scalar *data; i64 row_stride, head_stride; } States;

// The tables are those of `paged.part_tables`. A page's keys are [width, PAGE], and its values [PAGE, padded width].
typedef struct {
    scalar *output, *keys, *values;
    States query, key, value;
    const int32_t *pages, *parts, *bounds;
    float *partial;  // [rows, parts, heads, padded width + 1]; the last is the log-sum-exp
    const float *sinks;  // [heads], or NULL
    i64 rows, columns, max_parts, heads, key_heads, width, value_width, padded_width, window, is_chunked;
    double scale, softcap;
} Step;

static void store(const Step *s, i64 row, i64 head) {
    i64 slot = s->bounds[3 * row + 1], block = s->pages[row * s->columns + slot / PAGE] * s->key_heads + head;
    const scalar *key = s->key.data + row * s->key.row_stride + head * s->key.head_stride;
    const scalar *value = s->value.data + row * s->value.row_stride + head * s->value.head_stride;
    for (i64 i = 0; i < s->width; i++) s->keys[(block * s->width + i) * PAGE + slot % PAGE] = key[i];
    memcpy(s->values + (block * PAGE + slot % PAGE) * s->padded_width, value, s->value_width * sizeof(scalar));
}

// Turn one query's scores for the slots from `start` on into weights that add up to 1, and return their log-sum-exp.
static float softmax(const Step *s, float *scores, i64 row, int start, int count) {
    int shared = s->bounds[3 * row], last = s->bounds[3 * row + 1], gap = -shared & (PAGE - 1);
    int window = s->is_chunked ? (last - gap) % s->window + 1 : s->window ? s->window : INT32_MAX;
    float maximum = -1e30f, total = 0, cap = s->softcap;
    if (cap) {
#pragma omp simd
        for (int i = 0; i < count; i++) scores[i] = cap * hyperbolic_tangent(scores[i] / cap);
    }
#pragma omp simd reduction(max : maximum)
    for (int i = 0; i < count; i++) {
        int slot = start + i, distance = last - slot - (slot < shared ? gap : 0);
        int is_seen = ((slot < shared) | (slot >= shared + gap)) & (distance >= 0) & (distance < window);
        scores[i] = is_seen ? scores[i] : -INFINITY;
        maximum = scores[i] > maximum ? scores[i] : maximum;
    }
#pragma omp simd reduction(+ : total)
    for (int i = 0; i < count; i++) {
        scores[i] = probability(scores[i] - maximum);
        total += scores[i];
    }
    float factor = total ? 1 / total : 0;  // The window may hide a whole part.
    for (int i = 0; i < count; i++) scores[i] *= factor;
    return total ? maximum + logf(total) : maximum;
}

static inline void prefetch(const scalar *pages, i64 block, i64 width) {
    for (i64 i = 0; i < width * PAGE; i += 64 / sizeof(scalar)) __builtin_prefetch(pages + block * width * PAGE + i);
}

// Add `count` rows of PAGE values, which lie `stride` apart, to each query's sums, times that query's `factors`.
static inline void add_rows(floats sums[QUERIES][PAGE / LANES], const float *factors, i64 factor_stride,
                            const scalar *rows, i64 stride, i64 count) {
    for (i64 i = 0; i < count; i++) {
        for (int lane = 0; lane < PAGE / LANES; lane++) {
            floats row = LOAD(rows + i * stride + lane * LANES);
            for (int q = 0; q < QUERIES; q++) sums[q][lane] += factors[q * factor_stride + i] * row;
        }
    }
}

static inline void save(float *target, const floats *sums) {
    for (int lane = 0; lane < PAGE / LANES; lane++) *(floats *)(target + lane * LANES) = sums[lane];
}

static void attend_to_part(const Step *s, i64 first_row, i64 part, i64 key_head) {
    const int32_t *entry = s->parts + (first_row * s->max_parts + part) * 3, *pages = s->pages + first_row * s->columns;
    i64 group = s->heads / s->key_heads, count = entry[0] * group, width = s->width, padded = s->padded_width;
    i64 begin = entry[1] / PAGE, end = entry[2] / PAGE, earliest = s->window ? INT32_MAX : 0;
    for (i64 row = first_row; row < first_row + entry[0]; row++) {
        i64 first_slot = s->bounds[3 * row + 1] - s->window - PAGE;
        earliest = first_slot < earliest ? first_slot : earliest;
    }
    if (s->window && earliest / PAGE > begin) begin = earliest / PAGE < end ? earliest / PAGE : end - 1;
    float queries[QUERIES][width], scores[QUERIES][(end - begin) * PAGE], *outputs[QUERIES];
    for (i64 first = 0; first < count; first += QUERIES) {
        i64 rows[QUERIES];
        for (int q = 0; q < QUERIES; q++) {
            i64 index = first + q < count ? first + q : first, head = key_head * group + index % group;
            rows[q] = first_row + index / group;
            const scalar *query = s->query.data + rows[q] * s->query.row_stride + head * s->query.head_stride;
            for (i64 i = 0; i < width; i++) queries[q][i] = widen(query[i]) * (float)s->scale;
            outputs[q] = s->partial + ((rows[q] * s->max_parts + part) * s->heads + head) * (padded + 1);
        }
        for (i64 page = begin; page < end; page++) {
            const scalar *keys = s->keys + (pages[page] * s->key_heads + key_head) * width * PAGE;
            if (!first) {  // Pages lie anywhere in memory, so the CPU cannot guess which comes next.
                prefetch(s->keys, pages[page + (page + 1 < end)] * s->key_heads + key_head, width);
                prefetch(s->values, pages[page] * s->key_heads + key_head, padded);
            }
            floats sums[QUERIES][PAGE / LANES] = {0};
            add_rows(sums, queries[0], width, keys, PAGE, width);
            for (int q = 0; q < QUERIES; q++) save(&scores[q][(page - begin) * PAGE], sums[q]);
        }
        for (int q = 0; q < QUERIES; q++) {
            outputs[q][padded] = softmax(s, scores[q], rows[q], begin * PAGE, (end - begin) * PAGE);
        }
        for (i64 i = 0; i < padded; i += PAGE) {
            floats sums[QUERIES][PAGE / LANES] = {0};
            for (i64 page = begin; page < end; page++) {
                const scalar *values = s->values + (pages[page] * s->key_heads + key_head) * PAGE * padded + i;
                add_rows(sums, &scores[0][(page - begin) * PAGE], (end - begin) * PAGE, values, padded, PAGE);
            }
            for (int q = 0; q < QUERIES; q++) save(outputs[q] + i, sums[q]);
        }
    }
}

static void merge(const Step *s, i64 row, i64 head) {
    i64 stride = s->heads * (s->padded_width + 1), parts = s->bounds[3 * row + 2], width = s->value_width;
    const float *partial = s->partial + row * s->max_parts * stride + head * (s->padded_width + 1);
    float sink = s->sinks ? s->sinks[head] : -INFINITY, maximum = sink, sums[width];
    memset(sums, 0, sizeof(sums));
    for (i64 part = 0; part < parts; part++) maximum = fmaxf(maximum, partial[part * stride + s->padded_width]);
    float total = s->sinks ? expf(sink - maximum) : 0;
    for (i64 part = 0; part < parts; part++) {
        float weight = expf(partial[part * stride + s->padded_width] - maximum);
        total += weight;
        for (i64 i = 0; i < width; i++) sums[i] += weight * partial[part * stride + i];
    }
    for (i64 i = 0; i < width; i++) s->output[(row * s->heads + head) * width + i] = narrow(parts ? sums[i] / total : 0);
}

// Store each row's new key and value, and attend to its pages.
void attend(const Step *s) {
    i64 entries[s->rows * s->max_parts], count = 0;
    for (int is_shared = 1; is_shared >= 0; is_shared--) {  // The threads end together if the large tasks go first.
        for (i64 entry = 0; entry < s->rows * s->max_parts; entry++) {
            if (s->parts[3 * entry] && (s->parts[3 * entry] > 1) == is_shared) entries[count++] = entry;
        }
    }
    // Several rows may be tokens of one sequence, so all are stored before any is read. Padding has no parts.
#pragma omp parallel for if (s->rows > 8)
    for (i64 i = 0; i < s->rows * s->key_heads; i++) {
        if (s->bounds[3 * (i / s->key_heads) + 2]) store(s, i / s->key_heads, i % s->key_heads);
    }
#pragma omp parallel for schedule(dynamic)
    for (i64 task = 0; task < count * s->key_heads; task++) {
        i64 entry = entries[task / s->key_heads], row = entry / s->max_parts, part = entry % s->max_parts;
        attend_to_part(s, row, part, task % s->key_heads);
    }
#pragma omp parallel for if (s->rows * s->heads * s->value_width > MANY)
    for (i64 i = 0; i < s->rows * s->heads; i++) merge(s, i / s->heads, i % s->heads);
}
