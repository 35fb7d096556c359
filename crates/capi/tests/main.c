/* Usage: tests gpu, tests cpu, tests cpu MODEL [FIXTURES], tests cpu --pixels, or tests cpu --images FIXTURES.
 * It writes files in the working folder. */
#include "check.h"

pewter_device *device;
static pewter_tensor *slots[128];
static size_t slots_used, checks;

void check(const char *file, int line, int holds, const char *what) {
    checks++;
    if (holds) return;
    fprintf(stderr, "%s:%d: failed: %s\n", file, line, what);
    exit(1);
}

void check_status(const char *file, int line, pewter_status got, pewter_status expected, const char *words) {
    int holds = got == expected && strstr(pewter_last_error(), words);
    if (!holds) fprintf(stderr, "expected status %d and \"%s\", but got status %d\n", expected, words, got);
    check(file, line, holds, pewter_last_error());
}

void check_close(const char *file, int line, const float *got, const float *expected, size_t count) {
    size_t i = 0;
    for (; i < count; i++) {
        double limit = 1e-4 * fmax(1, fabs(expected[i]));
        if (isnan(expected[i]) ? !isnan(got[i]) : !(fabs(got[i] - expected[i]) <= limit)) break;
    }
    if (i < count) fprintf(stderr, "element %zu is %g, not %g\n", i, got[i], expected[i]);
    check(file, line, i == count, "the values are close");
}

void check_tensor(const char *file, int line, const pewter_tensor *got, const float *expected, size_t count) {
    float values[count];
    check_status(file, line, pewter_tensor_read(got, PEWTER_F32, values, sizeof values), PEWTER_OK, "");
    check_close(file, line, values, expected, count);
}

pewter_tensor **slot(void) {
    ASSERT(slots_used < COUNT(slots));
    slots[slots_used] = NULL;
    return &slots[slots_used++];
}

pewter_tensor *tensor(const size_t *dims, size_t rank, const float *values, size_t count) {
    pewter_tensor **made = slot();
    OK(pewter_tensor_create(device, PEWTER_F32, dims, rank, values, count * sizeof *values, made));
    return *made;
}

void randomize(float *values, size_t count) {
    static uint32_t state = 7;
    while (count--) *values++ = (float)((state = state * 1664525u + 1013904223u) >> 24) / 128 - 1;
}

void run(void (*test)(void)) {
    test();
    while (slots_used) pewter_tensor_free(slots[--slots_used]);
}

int main(int argc, char **argv) {
    ASSERT(argc > 1 && !strcmp(pewter_last_error(), ""));
    pewter_device_options options = {.size = sizeof options, .device = argv[1]};
    OK(pewter_device_open(&options, &device));
    if (strcmp(argv[1], "cpu")) {
        test_gpu();
    } else if (argc > 2 && !strcmp(argv[2], "--pixels")) {
        test_pixels();
    } else if (argc > 3 && !strcmp(argv[2], "--images")) {
        test_images(argv[3]);
    } else if (argc > 2) {
        test_model(argv[2]);
        if (argc > 3) test_media(argv[3]);
    } else {
        test_null_arguments();
        test_guards();
        test_tensors();
        test_host_gemm();
        test_host_ops();
    }
    pewter_device_free(device);
    printf("%zu checks passed on %s\n", checks, argv[1]);
    return 0;
}
