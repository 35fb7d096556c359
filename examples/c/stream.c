/* Streams a model's reply, after downloading the model if need be. Ctrl-C cancels either.
 *
 *   cc stream.c $(pkg-config --cflags --libs pewter)
 *   ./a.out HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?" [DEVICE]
 */
#include <pewter.h>
#include <signal.h>
#include <stdio.h>

static volatile sig_atomic_t interrupted;

static void interrupt(int number) {
    interrupted = number;
}

static int is_interrupted(void *user) {
    (void)user;
    return interrupted;
}

static void show_progress(void *stream, const pewter_progress *progress) {
    if (progress->stage != PEWTER_STAGE_DOWNLOAD) return;
    char end = progress->done < progress->total ? '\r' : '\n';
    fprintf(stream, "Downloading: %.0f of %.0f MB%c", progress->done / 1e6, progress->total / 1e6, end);
}

static void show_piece(void *stream, pewter_piece_kind kind, const char *text, size_t length) {
    if (kind != PEWTER_PIECE_TEXT) return;
    fwrite(text, 1, length, stream);
    fflush(stream);
}

int main(int argc, char **argv) {
    if (argc < 3) {
        fprintf(stderr, "usage: %s MODEL PROMPT [DEVICE]\n", argv[0]);
        return 2;
    }
    signal(SIGINT, interrupt);
    pewter_model_options load = {
        .size = sizeof load,
        .device = argc > 3 ? argv[3] : NULL,
        .download = 1,
        .progress = show_progress,
        .progress_user = stderr,
        .cancel = is_interrupted,
    };
    pewter_message message = {.size = sizeof message, .role = "user", .text = argv[2]};
    pewter_reply_options reply = {
        .size = sizeof reply,
        .max_tokens = 200,
        .temperature = &(float){0},
        .cancel = is_interrupted,
    };

    pewter_model *model = NULL;
    int failed = pewter_model_load(argv[1], &load, &model)
              || pewter_model_chat(model, &message, 1, &reply, show_piece, stdout, NULL);
    putchar('\n');
    if (failed) fprintf(stderr, "%s\n", pewter_last_error());
    pewter_model_free(model);
    return failed;
}
