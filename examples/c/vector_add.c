/* Adds two vectors on the best device.
 *
 *   cc vector_add.c $(pkg-config --cflags --libs pewter) && ./a.out
 */
#include <pewter.h>
#include <stdio.h>

int main(void) {
    const float left[] = {1, 2, 3, 4}, right[] = {10, 20, 30, 40};
    const size_t dims[] = {4};
    float values[4];
    pewter_device *device = NULL;
    pewter_tensor *a = NULL, *b = NULL, *sum = NULL;

    /* PEWTER_OK is 0, so this stops at the first failure. */
    int failed = pewter_device_open(NULL, &device)
              || pewter_tensor_create(device, PEWTER_F32, dims, 1, left, sizeof left, &a)
              || pewter_tensor_create(device, PEWTER_F32, dims, 1, right, sizeof right, &b)
              || pewter_add(a, b, &sum)
              || pewter_tensor_read(sum, PEWTER_F32, values, sizeof values);
    if (failed) {
        fprintf(stderr, "%s\n", pewter_last_error());
    } else {
        printf("%g %g %g %g\n", values[0], values[1], values[2], values[3]);
    }

    pewter_tensor_free(sum);
    pewter_tensor_free(b);
    pewter_tensor_free(a);
    pewter_device_free(device);
    return failed;
}
