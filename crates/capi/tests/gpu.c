/* What only a GPU has. */
#include "check.h"

static void listing(void) {
    size_t count;
    pewter_device_info open = {.size = sizeof open}, listed = open;
    OK(pewter_device_count(&count));
    OK(pewter_device_get_info(device, &open));
    OK(pewter_device_describe(0, &listed));
    ASSERT(!memcmp(&open, &listed, sizeof open) && !strcmp(open.id, "gpu:0"));
    ASSERT(open.is_gpu && *open.tier && open.memory_limit && open.largest_tensor);
    OK(pewter_device_describe(count - 1, &listed));
    ASSERT(!strcmp(listed.id, "cpu"));
    REFUSED(pewter_device_describe(count, &listed), "`index`");

    pewter_device *other;
    pewter_device_options options = {.size = sizeof options, .device = "gpu:99"};
    FAILS(pewter_device_open(&options, &other), DEVICE, "gpu:99");
    options.device = "gpu", options.gpu_memory = 64 << 20;
    OK(pewter_device_open(&options, &other));
    FAILS(pewter_tensor_empty(other, PEWTER_F32, SIZES(20 << 20), slot()), OUT_OF_MEMORY, "");
    pewter_device_free(other);
}

static void a_kernel_in_a_batch(void) {
    const char *wgsl = "struct Parameters { factor: f32, stride: u32 }\n"
                       "var<immediate> parameters: Parameters;\n"
                       "@group(0) @binding(0) var<storage> x: array<f32>;\n"
                       "@group(0) @binding(1) var<storage, read_write> y: array<f32>;\n"
                       "@compute @workgroup_size(1) fn add(@builtin(workgroup_id) id: vec3u) {\n"
                       "    y[id.x + id.y * parameters.stride] += parameters.factor * x[id.x];\n"
                       "}\n";
    pewter_kernel *kernel;
    FAILS(pewter_kernel_compile(device, "fn add() { let x = absent; }", "add", &kernel), COMPILE, "absent");
    OK(pewter_kernel_compile(device, wgsl, "add", &kernel));

    pewter_tensor *bound[] = {tensor(SIZES(3), FLOATS(1, 2, 3)), tensor(SIZES(6), FLOATS(0, 0, 0, 1, 1, 1))};
    struct {
        float factor;
        uint32_t stride;
    } parameters = {5, 3};
    REFUSED(pewter_kernel_dispatch(kernel, bound, 2, &parameters, 7, 3, 2, 1), "`parameter_bytes` is 7");
    REFUSED(pewter_kernel_dispatch(kernel, bound, 1, &parameters, 8, 3, 2, 1), "");
    pewter_device_stats before = {.size = sizeof before}, after = before;
    OK(pewter_device_wait(device));
    OK(pewter_device_get_stats(device, &before));
    OK(pewter_batch_begin(device));
    for (int i = 0; i < 2; i++) OK(pewter_kernel_dispatch(kernel, bound, 2, &parameters, 8, 3, 2, 1));
    pewter_kernel_free(kernel);
    OK(pewter_batch_end(device));
    OK(pewter_device_get_stats(device, &after));
    ASSERT(after.dispatches == before.dispatches + 2 && after.submissions == before.submissions + 1);
    HOLDS(bound[1], 10, 20, 30, 11, 21, 31);
}

static void native_buffers(void) {
    pewter_native_info native = {.size = sizeof native};
    OK(pewter_device_get_native(device, &native));
    ASSERT(native.device && native.queue && native.device != native.queue);

    pewter_tensor *x = tensor(SIZES(4), FLOATS(1, 2, 3, 4)), **tail = slot();
    uint64_t buffer, same, offset;
    OK(pewter_tensor_get_buffer(x, &buffer, &offset));
    ASSERT(buffer && offset == 0);
    OK(pewter_tensor_slice(x, 0, 3, 4, tail));
    OK(pewter_tensor_get_buffer(*tail, &same, &offset));
    ASSERT(same == buffer && offset == 12);
    REFUSED(pewter_tensor_wrap(device, PEWTER_F32, SIZES(5), buffer, 16, slot()), "has 16 bytes");
}

static void a_product_on_host_arrays(void) {
    const float a[] = {1, 2, NAN, 3, 4}, b[] = {1, 10, 100, 1000};
    float c[] = {1, 1, 7, 1, 1};
    OK(pewter_host_gemm(device, 0, 1, 2, 2, 2, 2, a, 3, b, 2, -1, c, 3));
    CLOSE(c, ((float[]){41, 4199, 7, 85, 8599}), 5);
}

void test_gpu(void) {
    run(listing);
    run(a_kernel_in_a_batch);
    run(native_buffers);
    run(a_product_on_host_arrays);
}
