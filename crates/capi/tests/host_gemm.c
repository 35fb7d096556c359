/* The forms of GEMM on host arrays, against a plain loop. */
#include "check.h"

enum { ROOM = 700 };
enum Form { PLAIN, BF16, WEIGHT, BATCHED };

typedef struct {
    size_t rows, columns, leading, stride;
    float values[ROOM];
} Matrices;

/* Every gap holds NaN, which would spoil a result if it were read, and shows if it is written. */
static void lay_out(Matrices *m, size_t count, size_t rows, size_t columns, size_t leading, size_t stride) {
    m->rows = rows, m->columns = columns, m->leading = leading, m->stride = stride;
    for (size_t i = 0; i < ROOM; i++) m->values[i] = NAN;
    ASSERT((count - 1) * stride + rows * leading <= ROOM);
    for (size_t i = 0; i < count * rows; i++) {
        randomize(m->values + i / rows * stride + i % rows * leading, columns);
    }
}

static float *at(Matrices *m, size_t matrix, size_t row, size_t column, int transposed) {
    size_t within = transposed ? column * m->leading + row : row * m->leading + column;
    return m->values + matrix * m->stride + within;
}

/* The bits of `choice` select the transposes, the gaps, alpha and beta, and the strides of a batch. */
static void one_case(enum Form form, unsigned choice, size_t m, size_t n, size_t k) {
    int ta = choice & 1, tb = choice & 2, scaled = choice & 8, alternating = choice & 64;
    size_t gap = choice & 4 ? 3 : 0, count = form == BATCHED ? 3 : 1;
    float alpha = scaled ? -1.5f : 1, beta = scaled ? 0.5f : 0;
    size_t lda = (ta ? m : k) + gap, ldb = (tb ? k : n) + (form == WEIGHT ? 0 : gap);
    size_t ldc = (alternating ? count * n : n) + gap;
    static Matrices a, b, c, expected;
    lay_out(&a, count, ta ? k : m, ta ? m : k, lda, choice & 16 ? 0 : (ta ? k : m) * lda + gap);
    lay_out(&b, count, tb ? n : k, tb ? k : n, ldb, choice & 32 ? 0 : (tb ? n : k) * ldb);
    lay_out(&c, count, m, n, ldc, alternating ? n : m * ldc + gap);

    expected = c;
    for (size_t each = 0; each < count * m * n; each++) {
        size_t matrix = each / (m * n), i = each / n % m, j = each % n;
        double sum = 0;
        for (size_t p = 0; p < k; p++) sum += *at(&a, matrix, i, p, ta) * *at(&b, matrix, p, j, tb);
        *at(&expected, matrix, i, j, 0) = alpha * sum + beta * *at(&c, matrix, i, j, 0);
        if (!scaled) *at(&c, matrix, i, j, 0) = NAN;
    }

    uint16_t halves[ROOM];
    for (size_t i = 0; i < ROOM; i++) memcpy(&halves[i], (char *)&b.values[i] + 2, 2);
    pewter_tensor *weight = NULL;
    switch (form) {
    case PLAIN:
        OK(pewter_host_gemm(device, ta, tb, m, n, k, alpha, a.values, lda, b.values, ldb, beta, c.values, ldc));
        break;
    case BF16:
        OK(pewter_host_gemm_bf16(device, ta, tb, m, n, k, alpha, a.values, lda, halves, ldb, beta,
                                 c.values, ldc));
        break;
    case WEIGHT:
        OK(pewter_weight_create(device, PEWTER_BF16, SIZES(b.rows, b.columns), halves, 2 * n * k, &weight));
        OK(pewter_host_gemm_weight(ta, tb, m, n, k, alpha, a.values, lda, weight, beta, c.values, ldc));
        break;
    case BATCHED:
        OK(pewter_host_gemm_batched(device, ta, tb, m, n, k, alpha, a.values, lda, a.stride, b.values, ldb,
                                    b.stride, beta, c.values, ldc, c.stride, count));
    }
    pewter_tensor_free(weight);
    CLOSE(c.values, expected.values, ROOM);
}

static void every_form_and_layout(void) {
    for (enum Form form = PLAIN; form <= BATCHED; form++) {
        for (unsigned choice = 0; choice < (form == BATCHED ? 128u : 16u); choice++) {
            one_case(form, choice, 5, 7, 9);
            one_case(form, choice, 1, 4, choice % 3 + 1);
        }
    }
}

static void a_block_weight(void) {
    /* Whole numbers that reach 127 in every block, so that 8 bits hold them exactly. */
    float a[32] = {127, 1, -2}, b[2][32] = {{1, 127, 3}, {-1, 0, -127}}, c[2] = {10, 20};
    pewter_tensor **dense = slot(), **blocks = slot();
    OK(pewter_weight_create(device, PEWTER_F32, SIZES(2, 32), b, sizeof b, dense));
    OK(pewter_weight_quantize(*dense, PEWTER_Q8_0, blocks));
    OK(pewter_host_gemm_weight(0, 1, 1, 2, 32, 2, a, 32, *blocks, 1, c, 2));
    CLOSE(c, ((float[]){2 * 248 + 10, 2 * 127 + 20}), 2);
    REFUSED(pewter_host_gemm_weight(0, 0, 1, 2, 32, 1, a, 32, *blocks, 0, c, 2), "make it [32, 2]");
    REFUSED(pewter_host_gemm_weight(0, 0, 1, 32, 2, 1, a, 2, *blocks, 0, b[0], 32), "Q8_0");
}

static void wrong_layouts(void) {
    float x[16] = {0};
    REFUSED(pewter_host_gemm(device, 0, 0, 2, 2, 3, 1, x, 2, x, 2, 0, x, 2), "`lda` is 2");
    REFUSED(pewter_host_gemm(device, 0, 1, 2, 2, 3, 1, x, 3, x, 2, 0, x, 2), "`ldb` is 2");
    REFUSED(pewter_host_gemm(device, 0, 0, 2, 2, 3, 1, x, 3, x, 2, 0, x, 1), "`ldc` is 1");
    REFUSED(pewter_host_gemm(device, 0, 0, 2, 2, 0, 1, x, 3, x, 2, 0, x, 2), "at least 1");
    REFUSED(pewter_host_gemm(device, 0, 0, 2, 2, 2, 1, x, 2, NULL, 2, 0, x, 2), "`b` is NULL");
    REFUSED(pewter_host_gemm(device, 0, 0, 3, 2, 2, 1, x, SIZE_MAX / 2 + 1, x, 2, 0, x, 2), "more than memory");
    REFUSED(pewter_host_gemm_batched(device, 0, 0, 2, 2, 2, 1, x, 2, 0, x, 2, 0, 0, x, 2, 3, 2), "overlap");
    REFUSED(pewter_host_gemm_batched(device, 0, 0, 1, 2, 2, 1, x, 2, 0, x, 2, 0, 0, x, 2, 0, 2), "overlap");
    int is_open;
    OK(pewter_batch_is_open(device, &is_open));
    ASSERT(!is_open);
}

void test_host_gemm(void) {
    run(every_form_and_layout);
    run(a_block_weight);
    run(wrong_layouts);
}
