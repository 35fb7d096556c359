/* Wrong arguments are errors, and structs of other sizes work. */
#include <pthread.h>

#include "check.h"

static const float SIX[6] = {1, 2, 3, 4, 5, 6};

static void null_pointers_are_named(void) {
    pewter_tensor *x = tensor(SIZES(1, 2, 3), SIX, 6), *out = NULL;
    REFUSED(pewter_add(x, NULL, &out), "`b` is NULL");
    REFUSED(pewter_add(x, x, NULL), "`result` is NULL");
    REFUSED(pewter_concat((pewter_tensor *[]){x, NULL}, 2, 0, &out), "`parts[1]` is NULL");
    REFUSED(pewter_concat(NULL, 2, 0, &out), "`parts` is NULL");
    REFUSED(pewter_rope(x, NULL, PEWTER_ROPE_HALVES, PEWTER_TOKENS_FIRST, &out), "`table` is NULL");
    REFUSED(pewter_tensor_zeros(device, PEWTER_F32, NULL, 1, &out), "`dims` is NULL");
    REFUSED(pewter_tensor_zeros(device, PEWTER_F32, SIZES(1), NULL), "`out` is NULL");
    REFUSED(pewter_tensor_split(x, 1, SIZES(1, 1), NULL), "`out` is NULL");
    REFUSED(pewter_tensor_read(x, PEWTER_F32, NULL, 24), "`data` is NULL");
    REFUSED(pewter_tensor_get_info(x, NULL), "`out` is NULL");
    REFUSED(pewter_weight_from_file(device, PEWTER_F32, SIZES(1), NULL, 0, &out), "`path` is NULL");
    REFUSED(pewter_tensor_wrap(device, PEWTER_F32, SIZES(4), 0, 16, &out), "`buffer` is NULL");
    REFUSED(pewter_host_softmax(device, SIX, 2, 3, NULL), "`out` is NULL");
    REFUSED(pewter_host_ada_layer_norm(device, SIX, NULL, NULL, 2, 3, 0, (float[6]){0}), "`scale` is NULL");
    ASSERT(!out);
}

static void unknown_choices_are_refused(void) {
    pewter_tensor *x = tensor(SIZES(1, 3, 2), SIX, 6), *out = NULL;
    pewter_rope_table *table;
    OK(pewter_rope_table_from_values(device, SIX, SIX, 1, 1, &table));
    REFUSED(pewter_tensor_zeros(device, 4, SIZES(1), &out), "`dtype` is 4");
    REFUSED(pewter_tensor_convert(x, -1, &out), "`dtype` is -1");
    REFUSED(pewter_tensor_zeros(device, PEWTER_Q8_0, SIZES(1, 32), &out), "Q8_0");
    REFUSED(pewter_tensor_write(x, PEWTER_Q8_0, SIX, 24), "Q8_0");
    REFUSED(pewter_activate(x, 6, 0, &out), "`activation` is 6");
    REFUSED(pewter_activate(x, PEWTER_SILU, 0.5f, &out), "`slope` is 0.5");
    REFUSED(pewter_attention(x, x, x, 2, NULL, &out), "`layout` is 2");
    REFUSED(pewter_rope(x, table, INT32_MIN, PEWTER_TOKENS_FIRST, &out), "`pairing` is -2147483648");
    REFUSED(pewter_set_log(5, NULL, NULL), "`level` is 5");
    pewter_attention_options both = {.size = sizeof both, .padding_mask = x, .mask = x};
    REFUSED(pewter_attention(x, x, x, PEWTER_TOKENS_FIRST, &both, &out), "2 masks");
    pewter_rope_table_free(table);
    ASSERT(!out);
}

static void wrong_sizes_are_refused(void) {
    pewter_tensor *x = tensor(SIZES(2, 3), SIX, 6), *out = NULL;
    pewter_rope_table *table;
    float room[8];
    const size_t half = SIZE_MAX / 2 + 1;
    REFUSED(pewter_tensor_zeros(device, PEWTER_F32, (size_t[]){1}, 9, &out), "`rank` is 9");
    REFUSED(pewter_tensor_zeros(device, PEWTER_F32, SIZES(2, 0), &out), "[2, 0]");
    REFUSED(pewter_tensor_zeros(device, PEWTER_F32, SIZES(half, 2), &out), "more than");
    REFUSED(pewter_tensor_create(device, PEWTER_F32, SIZES(6), SIX, 20, &out), "5 values");
    REFUSED(pewter_tensor_create(device, PEWTER_F32, SIZES(6), SIX, 23, &out), "`bytes` is 23");
    REFUSED(pewter_tensor_create(device, PEWTER_F32, SIZES(6), SIX, half, &out), "more than memory");
    REFUSED(pewter_weight_create(device, PEWTER_Q8_0, SIZES(1, 32), SIX, 24, &out), "takes 34");
    REFUSED(pewter_tensor_read(x, PEWTER_F32, (char *)room + 1, 24), "align it to 4");
    REFUSED(pewter_tensor_read(x, PEWTER_F32, room, sizeof room), "8 values");
    REFUSED(pewter_tensor_slice(x, 1, 2, SIZE_MAX, &out), "cannot take");
    REFUSED(pewter_tensor_strided(x, 1, (size_t[]){3}, SIZES(half), &out), "has 6");
    REFUSED(pewter_embedding(x, (uint32_t[]){0}, half, &out), "more than memory");
    REFUSED(pewter_rope_table_create(device, 1e4f, SIZES(2, 2), SIX, half, &table), "more than memory");
    REFUSED(pewter_rope_table_create(device, 1e4f, SIZES(half), SIX, 1, &table), "more than");
    REFUSED(pewter_host_softmax(device, SIX, half, 2, room), "more than memory");
    REFUSED(pewter_host_softmax(device, SIX, 0, 2, room), "at least 1");
    REFUSED(pewter_host_conv2d(device, SIX, SIX, NULL, 1, 1, 2, 3, 1, 1, 1, NULL, room, 5), "[1, 1, 2, 3]");
    pewter_conv2d_options wide = {.size = sizeof wide, .pad_left = SIZE_MAX, .pad_right = SIZE_MAX};
    REFUSED(pewter_host_conv2d(device, SIX, SIX, NULL, 1, 1, 2, 3, 1, 1, 1, &wide, room, 6), "");
    ASSERT(!out);
}

static void mismatches_name_both_sides(void) {
    pewter_tensor *x = tensor(SIZES(2, 3), SIX, 6), *y = tensor(SIZES(3, 2), SIX, 6), *out = y, **far = slot();
    REFUSED(pewter_add(x, y, slot()), "[2, 3]");
    ASSERT(strstr(pewter_last_error(), "[3, 2]") != NULL);
    REFUSED(pewter_copy(x, &out), "the result is [2, 3], but the output is [3, 2]");
    ASSERT(out == y);

    pewter_device *other;
    pewter_device_options options = {.size = sizeof options, .device = "cpu", .threads = 1};
    OK(pewter_device_open(&options, &other));
    OK(pewter_tensor_zeros(other, PEWTER_F32, SIZES(2, 3), far));
    pewter_device_free(other);
    REFUSED(pewter_add(x, *far, slot()), "b is on cpu");
}

static void other_failures_have_their_status(void) {
    pewter_device *other;
    pewter_kernel *kernel;
    pewter_native_info native = {.size = sizeof native};
    pewter_device_options options = {.size = sizeof options, .device = "cp\xff"};
    REFUSED(pewter_device_open(&options, &other), "`device` is not UTF-8 from byte 2");
    REFUSED(pewter_kernel_compile(device, "\xc3(", "main", &kernel), "`wgsl` is not UTF-8");
    FAILS(pewter_kernel_compile(device, "", "main", &kernel), UNSUPPORTED, "CPU");
    FAILS(pewter_device_get_native(device, &native), UNSUPPORTED, "CPU");
    FAILS(pewter_weight_from_file(device, PEWTER_F32, SIZES(1), "absent\xff", 0, slot()), MODEL, "absent");
    REFUSED(pewter_weight_upload(tensor(SIZES(6), SIX, 6)), "F32 [6]");
    REFUSED(pewter_batch_end(device), "no batch is open");
}

static void structs_may_be_older_or_newer(void) {
    pewter_tensor *x = tensor(SIZES(1, 1, 2, 3), SIX, 6), *one = tensor(SIZES(1, 1, 1, 1), SIX, 1), **y;

    /* On the heap, so that valgrind sees a read past the end. */
    size_t *older = malloc(2 * sizeof *older);
    older[0] = 2 * sizeof *older, older[1] = 2;
    OK(pewter_conv2d(x, one, NULL, (void *)older, y = slot()));
    HOLDS(*y, 1, 2, 3);
    OK(pewter_tensor_get_info(x, (void *)older));
    ASSERT(older[0] == 2 * sizeof *older && older[1] == 4);
    free(older);

    struct {
        pewter_conv2d_options known;
        size_t later;
    } newer = {{.size = sizeof newer, .stride_across = 2}, 0};
    OK(pewter_conv2d(x, one, NULL, &newer.known, y = slot()));
    HOLDS(*y, 1, 3, 4, 6);
    newer.later = 1;
    REFUSED(pewter_conv2d(x, one, NULL, &newer.known, slot()), "later library");

    struct {
        pewter_tensor_info known;
        size_t later;
    } report = {{.size = sizeof report}, 7};
    OK(pewter_tensor_get_info(x, &report.known));
    ASSERT(report.known.size == sizeof report && report.known.elements == 6 && report.later == 0);

    const size_t wrong[] = {0, 4, 12, 1 << 20, SIZE_MAX};
    for (size_t i = 0; i < COUNT(wrong); i++) {
        newer.known.size = report.known.size = wrong[i];
        REFUSED(pewter_conv2d(x, one, NULL, &newer.known, slot()), "the size in `options`");
        REFUSED(pewter_tensor_get_info(x, &report.known), "the size in `out`");
    }
}

static void *fail_elsewhere(void *unused) {
    ASSERT(!strcmp(pewter_last_error(), ""));
    REFUSED(pewter_device_wait(NULL), "`device` is NULL");
    return unused;
}

static void the_last_error_is_the_threads_own(void) {
    REFUSED(pewter_tensor_persist(NULL), "`tensor`");
    const char *message = pewter_last_error();
    pthread_t thread;
    ASSERT(!pthread_create(&thread, NULL, fail_elsewhere, NULL) && !pthread_join(thread, NULL));
    OK(pewter_device_wait(device));
    ASSERT(message == pewter_last_error() && strstr(message, "`tensor`"));
}

void test_guards(void) {
    run(null_pointers_are_named);
    run(unknown_choices_are_refused);
    run(wrong_sizes_are_refused);
    run(mismatches_name_both_sides);
    run(other_failures_have_their_status);
    run(structs_may_be_older_or_newer);
    run(the_last_error_is_the_threads_own);
}
