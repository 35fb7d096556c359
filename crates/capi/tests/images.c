/* Pictures from small models with random weights, against those of diffusers and spandrel. The models lie in
 * the working folder. */
#include "check.h"

#define PROMPT "A lighthouse on 3 mossy rocks at dawn, it's drawn in ink."
#define GAP 5

static const char *folder;
static const pewter_model_options ON_CPU = {.size = sizeof ON_CPU, .device = "cpu", .threads = 1};

/* The contents last until the next call. */
static const char *read_fixture(const char *name, size_t *length) {
    static union {
        uint64_t alignment;
        char bytes[1 << 20];
    } contents;
    char path[4096];
    ASSERT(snprintf(path, sizeof path, "%s/images/%s", folder, name) < (int)sizeof path);
    FILE *file = fopen(path, "rb");
    ASSERT(file != NULL);
    *length = fread(contents.bytes, 1, sizeof contents.bytes, file);
    ASSERT(*length < sizeof contents.bytes && !fclose(file));
    return contents.bytes;
}

static pewter_pixels pixels_of(const pewter_image *image) {
    pewter_pixels pixels = {.size = sizeof pixels};
    OK(pewter_image_get_pixels(image, &pixels));
    ASSERT(pixels.stride == pixels.width * pixels.channels && pixels.length == pixels.height * pixels.stride);
    return pixels;
}

/* A fixture in a buffer of the caller's, with uninitialised gaps between its rows and none after the last. */
static pewter_pixels with_gaps(const char *name) {
    size_t length;
    const char *file = read_fixture(name, &length);
    pewter_image *image;
    OK(pewter_image_decode(file, length, &image));
    pewter_pixels from = pixels_of(image), to = from;
    to.stride += GAP;
    to.length = to.height * to.stride - GAP;
    uint8_t *bytes = malloc(to.length);
    ASSERT(bytes != NULL);
    for (size_t y = 0; y < to.height; y++) memcpy(bytes + y * to.stride, from.bytes + y * from.stride, from.stride);
    to.bytes = bytes;
    pewter_image_free(image);
    return to;
}

static void release(pewter_pixels pixels) {
    free((void *)pixels.bytes);
}

/* Frees the image, once it is within 0.4 levels of the fixture on average. */
static void compare(pewter_image *image, const char *name) {
    pewter_pixels got = pixels_of(image), expected = with_gaps(name);
    ASSERT(got.width == expected.width && got.height == expected.height && got.channels == expected.channels);
    double error = 0;
    for (size_t i = 0; i < got.length; i++) error += abs(got.bytes[i] - expected.bytes[i + i / got.stride * GAP]);
    printf("%s: the mean error is %.3f levels\n", name, error / got.length);
    ASSERT(error / got.length < 0.4);
    release(expected);
    pewter_image_free(image);
}

static int png_holds(const pewter_image *image, const char *text) {
    const void *png;
    size_t length, wanted = strlen(text);
    OK(pewter_image_get_png(image, &png, &length));
    for (size_t i = 0; i + wanted <= length; i++) {
        if (!memcmp((const char *)png + i, text, wanted)) return 1;
    }
    return 0;
}

typedef struct {
    pewter_stage stage;
    /* The call that cancels, counted from 1, or 0 for none. */
    size_t last_call;
    size_t calls;
    uint64_t done;
} watcher;

static int watch(void *user, const pewter_progress *progress) {
    watcher *seen = user;
    ASSERT(progress->size == sizeof *progress && progress->stage == seen->stage && *progress->item);
    ASSERT(seen->done <= progress->done && progress->done <= progress->total && progress->total > 0);
    seen->done = progress->done;
    return ++seen->calls == seen->last_call;
}

static void test_generation(void) {
    /* The file has one tensor, which follows the header's length and the header. */
    static const size_t dims[] = {1, 128, 5, 7};
    static float noise[128 * 5 * 7];
    size_t length;
    const char *file = read_fixture("flux2-klein-noise.safetensors", &length);
    uint64_t header;
    memcpy(&header, file, sizeof header);
    ASSERT(length == sizeof header + header + sizeof noise);
    memcpy(noise, file + sizeof header + header, sizeof noise);

    pewter_image_model *model = NULL;
    FAILS(pewter_image_model_load("./absent", &ON_CPU, &model), MODEL, "absent");
    OK(pewter_image_model_load("flux2-klein", &ON_CPU, &model));
    pewter_image_model_info info = {.size = sizeof info};
    OK(pewter_image_model_get_info(model, &info));
    ASSERT(*info.device);

    const pewter_image_options plain = {
        .size = sizeof plain, .width = 112, .height = 80, .steps = 4, .noise = noise, .noise_dims = dims, .noise_rank = 4};
    pewter_image_options options = plain;
    pewter_image *image = NULL;
#define GENERATE pewter_image_model_generate(model, PROMPT, &options, &image)
#define REFUSED_WITH(change, words) (options = plain, change, REFUSED(GENERATE, words))
    pewter_pixels references[] = {with_gaps("input-0.png"), with_gaps("input-1.png")};
    pewter_pixels init = with_gaps("init.png"), mask = with_gaps("mask.png"), empty = {.size = sizeof empty};
    REFUSED(pewter_image_model_generate(model, NULL, NULL, &image), "`prompt` is NULL");
    REFUSED(pewter_image_model_generate(model, "\xff", NULL, &image), "`prompt` is not UTF-8");
    REFUSED(pewter_image_model_generate(NULL, PROMPT, NULL, &image), "`model` is NULL");
    REFUSED_WITH(options.size = 0, "the size in `options` is 0");
    REFUSED_WITH(options.height = 0, "give both or neither");
    REFUSED_WITH(options.width = 100, "16");
    REFUSED_WITH(options.width = SIZE_MAX - 15, "4096");
    REFUSED_WITH(options.steps = SIZE_MAX, "steps");
    REFUSED_WITH(options.negative_prompt = "blur", "guidance");
    REFUSED_WITH(options.strength = &(float){0.5}, "strength");
    REFUSED_WITH(options.mask = &mask, "mask");
    REFUSED_WITH(options.init = &empty, "`init.channels` is 0");
    REFUSED_WITH(options.reference_count = 1, "`references` is NULL");
    REFUSED_WITH((options.references = references, options.reference_count = SIZE_MAX), "more than memory holds");
    REFUSED_WITH(options.noise = NULL, "`noise` is NULL");
    REFUSED_WITH(options.noise_dims = NULL, "`noise_dims` is NULL");
    REFUSED_WITH(options.noise_rank = 0, "`noise_rank` is 0");
    REFUSED_WITH(options.noise_dims = ((const size_t[]){2, SIZE_MAX, 1, 1}), "more than memory holds");
    REFUSED_WITH(options.width = 128, "noise");

    watcher seen = {.stage = PEWTER_STAGE_GENERATE, .last_call = 3};
    options = plain, options.watch = watch, options.watch_user = &seen;
    FAILS(GENERATE, CANCELLED, "cancelled");
    ASSERT(seen.calls == 3 && image == NULL);
    seen = (watcher){.stage = PEWTER_STAGE_GENERATE};
    OK(GENERATE);
    ASSERT(seen.calls >= 4 && seen.done > 0);
    compare(image, "flux2-klein.png");

    options = plain, options.references = references, options.reference_count = 2;
    OK(GENERATE);
    compare(image, "flux2-klein-edit.png");
    options = plain, options.init = &init;
    OK(GENERATE);
    compare(image, "flux2-klein-init.png");
    options.mask = &mask;
    OK(GENERATE);
    compare(image, "flux2-klein-inpaint.png");
    release(references[0]), release(references[1]), release(init), release(mask);

    uint64_t seed;
    options = (pewter_image_options){
        .size = sizeof options, .width = 32, .height = 32, .steps = 1, .seed = &(uint64_t){9876543210}};
    OK(GENERATE);
    pewter_image_model_free(model);
    OK(pewter_image_get_seed(image, &seed));
    ASSERT(seed == 9876543210);
    ASSERT(png_holds(image, PROMPT) && png_holds(image, "9876543210") && png_holds(image, "flux2-klein"));
    pewter_image_free(image);

    pewter_model_options parts = ON_CPU;
    parts.text_encoder = "flux2-klein-files/Qwen3-Q8_0.gguf";
    parts.tokenizer = "flux2-klein-files/tokenizer.json";
    parts.vae = "absent.safetensors";
#define LOAD_FILES pewter_image_model_load("flux2-klein-files/flux-2-klein-Q8_0.gguf", &parts, &model)
    FAILS(LOAD_FILES, MODEL, "absent.safetensors");
    parts.vae = "flux2-klein-files/vae.safetensors";
    OK(LOAD_FILES);
    options = plain;
    OK(GENERATE);
    compare(image, "flux2-klein-files.png");
    /* Only a base model has the guidance that a negative prompt needs. */
    options = (pewter_image_options){
        .size = sizeof options, .width = 32, .height = 32, .steps = 1, .negative_prompt = "fog"};
    REFUSED(GENERATE, "guidance");
    pewter_image_model_free(model);
    parts.variant = "turbo";
    REFUSED(LOAD_FILES, "`variant`");
    parts.variant = "base";
    OK(LOAD_FILES);
    OK(GENERATE);
    pewter_image_free(image);
    pewter_image_model_free(model);
}

static void test_upscaling(void) {
    pewter_upscaler *upscaler = NULL;
    OK(pewter_upscaler_load("esrgan-x4.safetensors", &ON_CPU, &upscaler));
    pewter_upscaler_info info = {.size = sizeof info};
    OK(pewter_upscaler_get_info(upscaler, &info));
    ASSERT(info.scale == 4 && *info.device);

    pewter_pixels small = with_gaps("small.png");
    pewter_image *image = NULL;
    watcher seen = {.stage = PEWTER_STAGE_UPSCALE, .last_call = 1};
    pewter_upscale_options options = {.size = sizeof options, .watch = watch, .watch_user = &seen};
    FAILS(pewter_upscaler_upscale(upscaler, &small, &options, &image), CANCELLED, "cancelled");
    ASSERT(seen.calls == 1 && image == NULL);
    options.tile = 15;
    REFUSED(pewter_upscaler_upscale(upscaler, &small, &options, &image), "16");
    OK(pewter_upscaler_upscale(upscaler, &small, NULL, &image));
    pewter_upscaler_free(upscaler);
    release(small);
    compare(image, "esrgan-x4.png");
}

void test_images(const char *fixtures) {
    folder = fixtures;
    test_generation();
    test_upscaling();
}

/* Small enough for valgrind, which sees a read past a buffer or of the gaps in it. */
void test_pixels(void) {
    pewter_upscaler *upscaler = NULL;
    FAILS(pewter_upscaler_load("absent.safetensors", &ON_CPU, &upscaler), MODEL, "absent.safetensors");
    OK(pewter_upscaler_load("esrgan-x4.safetensors", &ON_CPU, &upscaler));
    uint8_t *bytes = malloc(7);
    ASSERT(bytes != NULL);
    bytes[0] = 10, bytes[1] = 90, bytes[5] = 170, bytes[6] = 250;
    const pewter_pixels grey = {
        .size = sizeof grey, .width = 2, .height = 2, .channels = 1, .stride = 5, .bytes = bytes, .length = 7};
    pewter_pixels pixels;
    pewter_image *image = NULL, *from_rgb, *decoded;
#define BAD_PIXELS(change, words) \
    (pixels = grey, change, REFUSED(pewter_upscaler_upscale(upscaler, &pixels, NULL, &image), words))
    REFUSED(pewter_upscaler_upscale(upscaler, NULL, NULL, &image), "`pixels` is NULL");
    BAD_PIXELS(pixels.size = 0, "the size in `pixels` is 0");
    BAD_PIXELS(pixels.channels = 2, "`pixels.channels` is 2");
    BAD_PIXELS(pixels.width = 0, "`pixels` is 0x2");
    BAD_PIXELS(pixels.height = 0, "`pixels` is 2x0");
    BAD_PIXELS(pixels.stride = 1, "`pixels.stride` is 1");
    BAD_PIXELS(pixels.length = 6, "`pixels.length` is 6");
    BAD_PIXELS(pixels.length = 0, "`pixels.length` is 0");
    BAD_PIXELS(pixels.bytes = NULL, "`pixels.bytes` is NULL");
    BAD_PIXELS((pixels.width = SIZE_MAX / 2, pixels.channels = 4), "more than memory holds");
    BAD_PIXELS(pixels.height = SIZE_MAX, "more than memory holds");
    BAD_PIXELS((pixels.stride = SIZE_MAX, pixels.length = SIZE_MAX), "`pixels.length`");
    BAD_PIXELS((pixels.stride = SIZE_MAX / 2, pixels.length = SIZE_MAX), "more than memory holds");
    REFUSED(pewter_image_decode(NULL, 4, &image), "`file` is NULL");
    REFUSED(pewter_image_decode(NULL, 0, &image), "is empty");
    REFUSED(pewter_image_decode("text", 4, &image), "not a picture");
    ASSERT(image == NULL);

    const uint8_t levels[] = {10, 10, 10, 90, 90, 90, 170, 170, 170, 250, 250, 250};
    const pewter_pixels rgb = {
        .size = sizeof rgb, .width = 2, .height = 2, .channels = 3, .bytes = levels, .length = sizeof levels};
    OK(pewter_upscaler_upscale(upscaler, &grey, NULL, &image));
    OK(pewter_upscaler_upscale(upscaler, &rgb, NULL, &from_rgb));
    pixels = pixels_of(image);
    ASSERT(pixels.width == 8 && pixels.height == 8 && pixels.channels == 3);
    ASSERT(!memcmp(pixels.bytes, pixels_of(from_rgb).bytes, pixels.length));

    const void *png, *again;
    size_t length;
    uint64_t seed;
    REFUSED(pewter_image_get_seed(image, &seed), "only a generated one");
    REFUSED(pewter_image_get_png(image, &png, NULL), "`length` is NULL");
    OK(pewter_image_get_png(image, &png, &length));
    OK(pewter_image_get_png(image, &again, &length));
    ASSERT(png == again);
    REFUSED(pewter_image_decode(png, 40, &decoded), "damaged");
    OK(pewter_image_decode(png, length, &decoded));
    ASSERT(pixels_of(decoded).length == pixels.length && !memcmp(pixels_of(decoded).bytes, pixels.bytes, pixels.length));

    pewter_image_free(image), pewter_image_free(from_rgb), pewter_image_free(decoded);
    pewter_upscaler_free(upscaler);
    free(bytes);
}
