/* Each function of the tensor API hands on its arguments. The Rust tests cover the ops in depth. */
#include <pthread.h>

#include "check.h"

static pewter_tensor *matrix(void) {
    return tensor(SIZES(2, 3), FLOATS(1, 2, 3, 4, 5, 6));
}

static pewter_device_stats stats(void) {
    pewter_device_stats now = {.size = sizeof now};
    OK(pewter_device_get_stats(device, &now));
    return now;
}

static int in_batch(void) {
    int is_open;
    OK(pewter_batch_is_open(device, &is_open));
    return is_open;
}

static void versions_and_devices(void) {
    int major, minor, patch;
    ASSERT(sscanf(pewter_version(), "%d.%d.%d", &major, &minor, &patch) == 3);
    ASSERT(pewter_version_number() == 1000000 * major + 1000 * minor + patch);
    ASSERT(pewter_version_number() == PEWTER_VERSION_NUMBER);

    pewter_device_info info = {.size = sizeof info};
    OK(pewter_device_get_info(device, &info));
    ASSERT(!strcmp(info.id, "cpu") && !strcmp(info.backend, "cpu") && !strcmp(info.kind, "cpu"));
    ASSERT(*info.name && !*info.tier && !info.is_gpu && info.unified_memory && !info.memory_limit);

    pewter_device *again;
    pewter_device_options options = {.size = sizeof options, .device = "cpu"};
    OK(pewter_device_open(&options, &again));
    OK(pewter_batch_begin(again));
    OK(pewter_batch_begin(device));
    OK(pewter_batch_begin(device));
    OK(pewter_batch_end(device));
    OK(pewter_batch_end(device));
    ASSERT(in_batch());
    pewter_device_free(again);
    ASSERT(!in_batch());
}

static void types_and_transfers(void) {
    const size_t blocks[][3] = {
        {PEWTER_F32, 1, 4},      {PEWTER_F16, 1, 2},      {PEWTER_BF16, 1, 2},     {PEWTER_Q4_0, 32, 18},
        {PEWTER_Q4_1, 32, 20},   {PEWTER_Q5_0, 32, 22},   {PEWTER_Q5_1, 32, 24},   {PEWTER_Q8_0, 32, 34},
        {PEWTER_Q2_K, 256, 84},  {PEWTER_Q3_K, 256, 110}, {PEWTER_Q4_K, 256, 144}, {PEWTER_Q5_K, 256, 176},
        {PEWTER_Q6_K, 256, 210}, {PEWTER_IQ4_NL, 32, 18}, {PEWTER_IQ4_XS, 256, 136}};
    for (size_t i = 0, elements, bytes; i < COUNT(blocks); i++) {
        OK(pewter_dtype_block(blocks[i][0], &elements, &bytes));
        ASSERT(elements == blocks[i][1] && bytes == blocks[i][2]);
    }

    pewter_tensor **x = slot(), **y = slot(), **zeros = slot();
    uint16_t halves[2] = {0x3c00, 0xc000};
    OK(pewter_tensor_create(device, PEWTER_F16, SIZES(2), halves, sizeof halves, x));
    HOLDS(*x, 1, -2);
    OK(pewter_tensor_convert(*x, PEWTER_BF16, y));
    OK(pewter_tensor_read(*x, PEWTER_BF16, halves, sizeof halves));
    ASSERT(halves[0] == 0x3f80 && halves[1] == 0xc000);
    OK(pewter_tensor_write(*y, PEWTER_F32, (float[]){257, 3}, 8));
    HOLDS(*y, 256, 3);
    OK(pewter_tensor_zeros(device, PEWTER_BF16, SIZES(3), zeros));
    HOLDS(*zeros, 0, 0, 0);
}

static void views(void) {
    pewter_tensor *x = matrix(), **view, **cube = slot(), *part[2];
    OK(pewter_tensor_slice(x, 1, 1, 3, view = slot()));
    HOLDS(*view, 2, 3, 5, 6);
    pewter_tensor_info info = {.size = sizeof info};
    OK(pewter_tensor_get_info(*view, &info));
    ASSERT(info.rank == 2 && info.dims[1] == 2 && !info.dims[2] && info.strides[0] == 3 && !info.is_contiguous);
    ASSERT(info.elements == 4 && info.bytes == 16 && info.dtype == PEWTER_F32);
    OK(pewter_tensor_transpose(x, 0, 1, view = slot()));
    HOLDS(*view, 1, 4, 2, 5, 3, 6);
    OK(pewter_tensor_reshape(x, SIZES(3, 1, 2), cube));
    OK(pewter_tensor_permute(*cube, SIZES(2, 0, 1), view = slot()));
    HOLDS(*view, 1, 3, 5, 2, 4, 6);
    OK(pewter_tensor_strided(x, 1, (size_t[]){3, 2}, SIZES(2, 0), view = slot()));
    HOLDS(*view, 2, 2, 4, 4, 6, 6);

    OK(pewter_tensor_split(x, 1, SIZES(1, 2), part));
    OK(pewter_concat((pewter_tensor *[]){part[1], part[0]}, 2, 1, &x));
    HOLDS(x, 2, 3, 1, 5, 6, 4);
    OK(pewter_copy(tensor(SIZES(2, 1), FLOATS(8, 9)), &part[0]));
    HOLDS(x, 8, 3, 1, 9, 6, 4);
    pewter_tensor_free(part[0]);
    pewter_tensor_free(part[1]);
}

static void results_are_new_or_given(void) {
    pewter_tensor *x = matrix(), **y = slot(), **narrow = slot();
    OK(pewter_scale(x, 2, y));
    pewter_tensor *first = *y;
    OK(pewter_add(*y, x, y));
    ASSERT(*y == first);
    HOLDS(*y, 3, 6, 9, 12, 15, 18);
    HOLDS(x, 1, 2, 3, 4, 5, 6);
    OK(pewter_tensor_empty(device, PEWTER_BF16, SIZES(2, 3), narrow));
    OK(pewter_scale(x, 257, narrow));
    HOLDS(*narrow, 256, 512, 772, 1024, 1288, 1544);
}

static void arithmetic(void) {
    pewter_tensor *x = matrix(), *row = tensor(SIZES(3), FLOATS(1, 0, -1)), **y = slot();
    OK(pewter_mul(x, row, y));
    HOLDS(*y, 1, 0, -3, 4, 0, -6);
    OK(pewter_activate(*y, PEWTER_LEAKY_RELU, 0.5f, y));
    HOLDS(*y, 1, 0, -1.5f, 4, 0, -3);
    OK(pewter_add_scaled(x, row, 10, y));
    HOLDS(*y, 11, 2, -7, 14, 5, -4);
    OK(pewter_add_gated(x, row, x, y));
    HOLDS(*y, 2, 2, 0, 8, 5, 0);
    OK(pewter_gated(row, x, PEWTER_LEAKY_RELU, 2, y = slot()));
    HOLDS(*y, 1, 0, -6, 4, 0, -12);
    OK(pewter_softmax(tensor(SIZES(2), FLOATS(0, logf(3))), y = slot()));
    HOLDS(*y, 0.25f, 0.75f);
    pewter_tensor *pair = tensor(SIZES(2), FLOATS(1, 7)), *gain = tensor(SIZES(2), FLOATS(10, 20));
    OK(pewter_layer_norm(pair, gain, pair, 16, y));
    HOLDS(*y, -5, 19);
    OK(pewter_rms_norm(pair, NULL, 75, y));
    HOLDS(*y, 0.1f, 0.7f);

    pewter_tensor *column = tensor(SIZES(3, 1), FLOATS(1, 10, 100)), **product = slot();
    OK(pewter_matmul(x, column, product));
    HOLDS(*product, 321, 654);
    OK(pewter_gemm(2, x, column, -3, *product, product));
    HOLDS(*product, -321, -654);
    OK(pewter_linear(row, x, pair, y = slot()));
    HOLDS(*y, -1, 5);
    OK(pewter_embedding(x, (uint32_t[]){1, 0}, 2, y = slot()));
    HOLDS(*y, 4, 5, 6, 1, 2, 3);
}

static void masks_and_tables(void) {
    pewter_tensor *q = tensor(SIZES(1, 2, 1), FLOATS(0, 0)), *v = tensor(SIZES(1, 2, 1), FLOATS(2, 4));
    pewter_tensor **y = slot();
    pewter_attention_options options = {.size = sizeof options, .padding_mask = tensor(SIZES(2), FLOATS(0, 1))};
    OK(pewter_attention(q, q, v, PEWTER_HEADS_FIRST, &options, y));
    HOLDS(*y, 4, 4);
    options.padding_mask = NULL, options.mask = tensor(SIZES(2, 2), FLOATS(1, 1, 1, 0));
    OK(pewter_attention(q, q, v, PEWTER_HEADS_FIRST, &options, y));
    HOLDS(*y, 3, 2);

    pewter_rope_table *table, *last;
    size_t tokens, pairs;
    OK(pewter_rope_table_create(device, 100, SIZES(4), FLOATS(0, 1, 2), &table));
    OK(pewter_rope_table_slice(table, 2, 3, &last));
    pewter_rope_table_free(table);
    OK(pewter_rope_table_get_shape(last, &tokens, &pairs));
    ASSERT(tokens == 1 && pairs == 2);
    pewter_tensor *x = tensor(SIZES(1, 1, 4), FLOATS(1, 1, 0, 0));
    OK(pewter_rope(x, last, PEWTER_ROPE_HALVES, PEWTER_TOKENS_FIRST, &x));
    HOLDS(x, cosf(2), cosf(0.2f), sinf(2), sinf(0.2f));
    OK(pewter_device_clear_weights(device));
    ASSERT(stats().table_bytes == 48);
    OK(pewter_device_clear_tables(device));
    ASSERT(stats().table_bytes == 0);
    pewter_rope_table_free(last);
}

static void weights(void) {
    /* Three bytes, and then a Q8_0 block with a scale of 2. */
    const int8_t contents[3 + 34] = {9, 9, 9, 0x00, 0x40, 127, -3};
    FILE *file = fopen("weight.bin", "wb");
    ASSERT(file && fwrite(contents, sizeof contents, 1, file) && !fclose(file));
    pewter_tensor **mapped = slot(), **y = slot();
    int is_uploaded;
    OK(pewter_weight_from_file(device, PEWTER_Q8_0, SIZES(1, 32), "weight.bin", 3, mapped));
    OK(pewter_weight_is_uploaded(*mapped, &is_uploaded));
    ASSERT(!is_uploaded);
    OK(pewter_weight_upload(*mapped));
    OK(pewter_weight_is_uploaded(*mapped, &is_uploaded));
    ASSERT(is_uploaded && stats().weight_bytes == 34);
    OK(pewter_device_clear_weights(device));
    ASSERT(stats().weight_bytes == 0);
    OK(pewter_embedding(*mapped, (uint32_t[]){0}, 1, y));
    check_tensor(HERE, *y, (float[32]){254, -6}, 32);
    REFUSED(pewter_copy(*y, mapped), "is a weight");
    OK(pewter_device_reset(device));
    ASSERT(stats().total_bytes == stats().tensor_bytes && stats().tensor_bytes == 128);
}

static void pool_and_mappings(void) {
    OK(pewter_device_clear_pool(device));
    pewter_device_stats before = stats();
    for (int round = 0; round < 3; round++) {
        pewter_tensor *x;
        ASSERT(stats().pool_bytes == (round ? 64 : 0));
        OK(pewter_tensor_zeros(device, PEWTER_F32, SIZES(16), &x));
        OK(pewter_scale(x, 2, &x));
        if (round == 2) OK(pewter_tensor_persist(x));
        pewter_tensor_free(x);
    }
    pewter_device_stats after = stats();
    ASSERT(!after.pool_bytes && after.allocations == before.allocations + 1);
    ASSERT(after.dispatches == before.dispatches + 3);

    pewter_tensor *x = matrix(), *row;
    void *data;
    OK(pewter_tensor_slice(x, 0, 1, 2, &row));
    OK(pewter_tensor_map(row, &data));
    ((float *)data)[1] *= -1;
    REFUSED(pewter_copy(x, slot()), "is mapped");
    REFUSED(pewter_tensor_unmap(x), "not mapped");
    OK(pewter_tensor_unmap(row));
    HOLDS(x, 1, 2, 3, 4, -5, 6);
    OK(pewter_tensor_map(row, &data));
    pewter_tensor_free(row);
    HOLDS(x, 1, 2, 3, 4, -5, 6);
}

static void *double_ten_times(void *shared) {
    pewter_tensor *x = shared;
    int failed = 0;
    for (int i = 0; i < 10; i++) {
        failed |= pewter_batch_begin(device) || pewter_add(x, x, &x) || pewter_batch_end(device);
    }
    return failed ? shared : NULL;
}

static void threads_share_handles(void) {
    pewter_tensor *x = tensor(SIZES(1), FLOATS(1));
    pthread_t threads[2];
    void *failed;
    for (int i = 0; i < 2; i++) ASSERT(!pthread_create(&threads[i], NULL, double_ten_times, x));
    for (int i = 0; i < 2; i++) ASSERT(!pthread_join(threads[i], &failed) && !failed);
    HOLDS(x, 1 << 20);
}

void test_tensors(void) {
    run(versions_and_devices);
    run(types_and_transfers);
    run(views);
    run(results_are_new_or_given);
    run(arithmetic);
    run(masks_and_tables);
    run(weights);
    run(pool_and_mappings);
    run(threads_share_handles);
}
