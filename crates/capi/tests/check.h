/* The tests of libpewter as a C program sees it. `scripts/test-c` builds and runs them. */
#ifndef CHECK_H
#define CHECK_H

#include <math.h>
#include <pewter.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
/* Each is two arguments: an array and its length. */
#define SIZES(...) (const size_t[]){__VA_ARGS__}, COUNT(((const size_t[]){__VA_ARGS__}))
#define FLOATS(...) (const float[]){__VA_ARGS__}, COUNT(((const float[]){__VA_ARGS__}))

#define HERE __FILE__, __LINE__
#define ASSERT(condition) check(HERE, condition, #condition)
#define OK(call) check_status(HERE, call, PEWTER_OK, "")
#define FAILS(call, status, words) check_status(HERE, call, PEWTER_ERROR_##status, words)
#define REFUSED(call, words) FAILS(call, INVALID_INPUT, words)
#define CLOSE(got, expected, count) check_close(HERE, got, expected, count)
#define HOLDS(tensor, ...) check_tensor(HERE, tensor, FLOATS(__VA_ARGS__))

void check(const char *file, int line, int holds, const char *what);
void check_status(const char *file, int line, pewter_status got, pewter_status expected, const char *words);
/* To 1e-4 of the larger of 1 and the expected value. Where that is NaN, the result must be too. */
void check_close(const char *file, int line, const float *got, const float *expected, size_t count);
void check_tensor(const char *file, int line, const pewter_tensor *got, const float *expected, size_t count);

/* The device under test. */
extern pewter_device *device;
/* A place for a handle, NULL at first, that is freed when the running test ends. */
pewter_tensor **slot(void);
/* An F32 tensor in such a place. */
pewter_tensor *tensor(const size_t *dims, size_t rank, const float *values, size_t count);
/* Values from -1 to 1 that BF16 holds exactly. */
void randomize(float *values, size_t count);
void run(void (*test)(void));

void test_tensors(void);
void test_guards(void);
void test_host_gemm(void);
void test_host_ops(void);
void test_model(const char *folder);
void test_media(const char *fixtures);
void test_images(const char *fixtures);
void test_pixels(void);
void test_gpu(void);
/* Calls every function with zeros and NULLs. It is generated from the header. */
void test_null_arguments(void);

#endif
