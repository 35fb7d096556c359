/* What the diffusion and VAE examples share: error handling, and made-up values in place of a model's. */
#ifndef COMMON_H
#define COMMON_H

#include <pewter.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(call) \
    do { \
        if ((call) != PEWTER_OK) { \
            fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, pewter_last_error()); \
            exit(1); \
        } \
    } while (0)

/* Two arguments: an array of sizes, and its length. */
#define SIZES(...) (const size_t[]){__VA_ARGS__}, sizeof((const size_t[]){__VA_ARGS__}) / sizeof(size_t)

#define FREE(...) \
    do { \
        pewter_tensor *all[] = {__VA_ARGS__}; \
        for (size_t each = 0; each < sizeof all / sizeof *all; each++) pewter_tensor_free(all[each]); \
    } while (0)

static inline void *allocate(size_t bytes) {
    void *memory = malloc(bytes);
    if (!memory) abort();
    return memory;
}

/* Opens the device that the first argument names, or else the best. */
static inline pewter_device *open_device(int argc, char **argv) {
    pewter_device_options options = {.size = sizeof options, .device = argc > 1 ? argv[1] : NULL};
    pewter_device *device;
    CHECK(pewter_device_open(&options, &device));
    return device;
}

/* A weight in F32 or BF16 with values from -scale to scale, the same in every run. */
static inline pewter_tensor *random_weight(pewter_device *device, pewter_dtype dtype, float scale,
                                           const size_t *dims, size_t rank) {
    static uint32_t state = 1;
    size_t count = 1, each = dtype == PEWTER_BF16 ? 2 : 4;
    for (size_t axis = 0; axis < rank; axis++) count *= dims[axis];
    char *data = allocate(count * each);
    for (size_t i = 0; i < count; i++) {
        state = state * 1664525u + 1013904223u;
        float value = ((float)(state >> 24) / 128 - 1) * scale;
        /* A BF16 is the upper, and so the later, half of a float. */
        memcpy(data + i * each, (char *)&value + 4 - each, each);
    }
    pewter_tensor *weight;
    CHECK(pewter_weight_create(device, dtype, dims, rank, data, count * each, &weight));
    free(data);
    return weight;
}

/* Prints a line for each vector along the last dimension. */
static inline void print_tensor(const pewter_tensor *tensor) {
    pewter_tensor_info info = {.size = sizeof info};
    CHECK(pewter_tensor_get_info(tensor, &info));
    float *values = allocate(info.elements * sizeof *values);
    CHECK(pewter_tensor_read(tensor, PEWTER_F32, values, info.elements * sizeof *values));
    for (size_t i = 0; i < info.elements; i++) {
        printf("%.5f%c", values[i], (i + 1) % info.dims[info.rank - 1] ? ' ' : '\n');
    }
    free(values);
}

#endif
