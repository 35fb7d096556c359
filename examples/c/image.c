/* Makes a picture and saves it as image.png. Ctrl-C cancels.
 *
 *   cc image.c $(pkg-config --cflags --libs pewter)
 *   ./a.out black-forest-labs/FLUX.2-klein-4B "A lighthouse at dawn" [SIDE] [DEVICE]
 */
#include <pewter.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

static volatile sig_atomic_t interrupted;

static void interrupt(int number) {
    interrupted = number;
}

static int watch(void *stream, const pewter_progress *progress) {
    fprintf(stream, "\r%3.0f%% %-30s", 100.0 * progress->done / progress->total, progress->item);
    return interrupted;
}

static int save(const char *path, const void *bytes, size_t length) {
    FILE *file = fopen(path, "wb");
    int failed = !file || fwrite(bytes, 1, length, file) < length;
    if (file && fclose(file)) failed = 1;
    if (failed) perror(path);
    return failed;
}

int main(int argc, char **argv) {
    if (argc < 3) {
        fprintf(stderr, "usage: %s MODEL PROMPT [SIDE] [DEVICE]\n", argv[0]);
        return 2;
    }
    pewter_model_options load = {.size = sizeof load, .device = argc > 4 ? argv[4] : NULL, .download = 1};
    pewter_image_options options = {.size = sizeof options, .seed = &(uint64_t){7}, .watch = watch, .watch_user = stderr};
    if (argc > 3) options.width = options.height = strtoul(argv[3], NULL, 10);

    pewter_image_model *model = NULL;
    pewter_image *image = NULL;
    const void *png;
    size_t length;
    int failed = pewter_image_model_load(argv[1], &load, &model);
    signal(SIGINT, interrupt);
    failed = failed || pewter_image_model_generate(model, argv[2], &options, &image)
          || pewter_image_get_png(image, &png, &length);
    fprintf(stderr, "\n%s%s", failed ? pewter_last_error() : "", failed ? "\n" : "");
    failed = failed || save("image.png", png, length);
    pewter_image_free(image);
    pewter_image_model_free(model);
    return failed;
}
