/* Pictures and sound, on a small model with random weights. */
#include "check.h"

static const char *folder;

static const char *path(const char *name) {
    static char joined[4096];
    ASSERT(snprintf(joined, sizeof joined, "%s/%s", folder, name) < (int)sizeof joined);
    return joined;
}

static pewter_media attach(pewter_media_kind kind, const char *name, char *bytes, size_t room) {
    FILE *file = fopen(path(name), "rb");
    ASSERT(file != NULL);
    pewter_media media = {.size = sizeof media, .kind = kind, .message = 1, .bytes = bytes};
    media.length = fread(bytes, 1, room, file);
    ASSERT(media.length < room && !fclose(file));
    return media;
}

static void print(void *file, pewter_piece_kind kind, const char *text, size_t length) {
    if (file && kind == PEWTER_PIECE_TEXT) fwrite(text, 1, length, file);
}

/* Writes the file `media_reply`, for the script to compare with the command's. */
void test_media(const char *fixtures) {
    folder = fixtures;
    pewter_model *model = NULL;
    pewter_model_options load = {.size = sizeof load, .device = "cpu", .threads = 1};
    OK(pewter_model_load(path("gemma4"), &load, &model));
    pewter_model_info takes = {.size = sizeof takes};
    OK(pewter_model_get_info(model, &takes));
    ASSERT(takes.takes_images == 1 && takes.takes_audio == 1);

    static char sound[1 << 15], picture[1 << 12];
    pewter_media media[2];
    media[0] = attach(PEWTER_MEDIA_AUDIO, "attachments/chirp.wav", sound, sizeof sound);
    media[1] = attach(PEWTER_MEDIA_IMAGE, "attachments/rings.png", picture, sizeof picture);
    const pewter_message messages[] = {{sizeof *messages, "system", "a"}, {sizeof *messages, "user", "b"}};
    pewter_reply_options options = {
        .size = sizeof options, .max_tokens = 8, .temperature = &(float){0}, .media = media, .media_count = 2};
    pewter_reply_info chat = {.size = sizeof chat}, raw = chat;
#define CHAT(file) pewter_model_chat(model, messages, 2, &options, print, file, &chat)
    FILE *file = fopen("media_reply", "wb");
    OK(CHAT(file));
    ASSERT(ftell(file) > 0 && fputc('\n', file) != EOF && !fclose(file));

    const char *prompt = "<bos><|turn>system\na<turn|>\n<|turn>user\n<|audio|><|image|>b<turn|>\n<|turn>model\n";
    REFUSED(pewter_model_complete(model, prompt, &options, print, NULL, NULL), "`media[0].message` is 1");
    media[0].message = media[1].message = 0;
    OK(pewter_model_complete(model, prompt, &options, print, NULL, &raw));
    ASSERT(raw.prompt_tokens == chat.prompt_tokens);
    /* Those of the system's message move to the user's. */
    OK(CHAT(NULL));
    ASSERT(raw.prompt_tokens == chat.prompt_tokens);

    media[0].message = media[1].message = 1;
    media[1].length = 20;
    REFUSED(CHAT(NULL), "attachment 2");
    media[1].bytes = NULL;
    REFUSED(CHAT(NULL), "`media[1].bytes` is NULL");
    media[0].kind = 0;
    REFUSED(CHAT(NULL), "`media[0].kind` is 0");
    options.media = NULL;
    REFUSED(CHAT(NULL), "`media` is NULL");
    /* A program from before `media`, whose struct ends there. */
    options.size = offsetof(pewter_reply_options, media);
    OK(CHAT(NULL));
    pewter_model_free(model);
}
