/* Loading, streaming and the callbacks, on a small model with random weights. */
#include "check.h"

typedef struct {
    char text[1024];
    size_t length, pieces, reasoning_pieces;
    pewter_reply_info info;
} Reply;

static const char *folder;
static pewter_model *model;
static const float GREEDY = 0;

static void collect(void *user, pewter_piece_kind kind, const char *text, size_t length) {
    Reply *reply = user;
    ASSERT(length > 0 && !text[length] && reply->length + length < sizeof reply->text);
    ASSERT(((unsigned char)*text & 0xc0) != 0x80);
    memcpy(reply->text + reply->length, text, length);
    reply->length += length, reply->pieces++, reply->reasoning_pieces += kind == PEWTER_PIECE_REASONING;
}

static pewter_status complete(const char *prompt, pewter_reply_options options, Reply *reply) {
    *reply = (Reply){.info.size = sizeof reply->info};
    options.size = sizeof options, options.max_tokens = 8;
    return pewter_model_complete(model, prompt, &options, collect, reply, &reply->info);
}
#define COMPLETE(reply, ...) complete("hello", (pewter_reply_options){__VA_ARGS__}, reply)

static pewter_status chat(const pewter_message *messages, size_t count, const int *think, Reply *reply) {
    *reply = (Reply){.info.size = sizeof reply->info};
    pewter_reply_options options = {
        .size = sizeof options, .max_tokens = 8, .think = think, .temperature = &GREEDY};
    return pewter_model_chat(model, messages, count, &options, collect, reply, &reply->info);
}

static int same(const Reply *a, const Reply *b) {
    return !memcmp(a->text, b->text, sizeof a->text);
}

static pewter_status load(pewter_model_options options) {
    options.size = sizeof options, options.device = "cpu", options.threads = 1;
    pewter_model_free(model);
    model = NULL;
    return pewter_model_load(folder, &options, &model);
}
#define LOAD(...) load((pewter_model_options){__VA_ARGS__})

/* Counts down, and cancels at 0. */
static int countdown(void *left) {
    return (*(int *)left)-- <= 0;
}

static int has_two_pieces(void *reply) {
    return ((Reply *)reply)->pieces >= 2;
}

static void loading(void) {
    FAILS(pewter_model_load("./absent.gguf", NULL, &model), MODEL, "absent.gguf");
    FAILS(LOAD(.tokenizer = "absent.json"), MODEL, "absent.json");
    REFUSED(LOAD(.quantize = PEWTER_Q6_K), "`quantize` is 14");
    FAILS(LOAD(.cancel = countdown, .cancel_user = &(int){0}), CANCELLED, "cancelled");
    REFUSED(LOAD(.kv_cache = PEWTER_Q4_0), "`kv_cache` is 2");
    REFUSED(LOAD(.reserved = 1), "`reserved` is 1");
    ASSERT(!model);

    /* A program from before `kv_cache`, whose struct ends there. */
    pewter_model_options older = {
        .size = offsetof(pewter_model_options, kv_cache), .device = "cpu", .kv_cache = PEWTER_Q4_0};
    OK(pewter_model_load(folder, &older, &model));

    Reply reply;
    OK(LOAD(.kv_cache = PEWTER_Q8_0));
    OK(COMPLETE(&reply, .temperature = &GREEDY));
    ASSERT(reply.length > 0);

    OK(LOAD(.context = 600));
    pewter_model_info info = {.size = sizeof info};
    OK(pewter_model_get_info(model, &info));
    ASSERT(info.context == 600 && *info.device);
}

static void sampling(void) {
    Reply greedy, first, other;
    const float hot = 50;
    OK(COMPLETE(&greedy, .temperature = &GREEDY));
    ASSERT(greedy.pieces > 1 && !greedy.reasoning_pieces && greedy.info.tokens == 8);
    ASSERT(greedy.info.finish_reason == PEWTER_FINISH_LENGTH);

    OK(COMPLETE(&first, .temperature = &hot, .seed = &(uint64_t){0}));
    OK(COMPLETE(&other, .temperature = &hot, .seed = &(uint64_t){0}));
    ASSERT(same(&first, &other) && !same(&first, &greedy));
    OK(COMPLETE(&other, .temperature = &hot, .seed = &(uint64_t){1}));
    ASSERT(!same(&first, &other));
    OK(COMPLETE(&other, .temperature = &hot, .top_k = &(uint32_t){1}));
    ASSERT(same(&other, &greedy));

    const char *stop[] = {"never written", greedy.text};
    OK(COMPLETE(&other, .temperature = &GREEDY, .stop = stop, .stop_count = 2));
    ASSERT(!other.length && other.info.finish_reason == PEWTER_FINISH_STOP);

    REFUSED(COMPLETE(&other, .temperature = &(float){NAN}), "temperature is NaN");
    REFUSED(COMPLETE(&other, .top_p = &hot), "top-p is 50");
    REFUSED(COMPLETE(&other, .min_p = &hot), "min-p is 50");
    REFUSED(COMPLETE(&other, .repeat_penalty = &GREEDY), "repeat penalty is 0");
    REFUSED(COMPLETE(&other, .stop_count = 1), "`stop` is NULL");
    REFUSED(COMPLETE(&other, .stop = (const char *[]){"\x80"}, .stop_count = 1), "`stop[0]` is not UTF-8");
    REFUSED(pewter_model_complete(model, "\xfe", NULL, collect, &other, NULL), "`prompt` is not UTF-8");
    REFUSED(pewter_model_complete(model, "a", NULL, NULL, NULL, NULL), "`on_piece` is NULL");
}

static void conversations(void) {
    Reply templated, raw;
    struct {
        pewter_message known;
        size_t later;
    } newer[] = {
        {{sizeof *newer, "system", "a"}, 0},
        {{sizeof *newer, "assistant", "b"}, 0},
        {{sizeof *newer, "user", "c"}, 0},
    };
    OK(chat(&newer->known, 3, NULL, &templated));
    const char *prompt = "<|im_start|>system\na<|im_end|>\n<|im_start|>assistant\nb<|im_end|>\n"
                         "<|im_start|>user\nc<|im_end|>\n<|im_start|>assistant\n";
    OK(complete(prompt, (pewter_reply_options){.temperature = &GREEDY}, &raw));
    ASSERT(raw.length && same(&templated, &raw) && raw.info.prompt_tokens == templated.info.prompt_tokens);

    newer[2].known.role = "robot";
    REFUSED(chat(&newer->known, 3, NULL, &raw), "`messages[2].role` is \"robot\"");
    newer[1].known.size = sizeof(pewter_message);
    REFUSED(chat(&newer->known, 3, NULL, &raw), "the size in `messages[1]`");
    newer[0].known.text = NULL;
    REFUSED(chat(&newer->known, 3, NULL, &raw), "`messages[0].text` is NULL");
    REFUSED(chat(&newer->known, SIZE_MAX, NULL, &raw), "more than memory");
}

static void cancelling(void) {
    Reply reply;
    FAILS(COMPLETE(&reply, .temperature = &GREEDY, .cancel = has_two_pieces, .cancel_user = &reply),
          CANCELLED, "cancelled");
    ASSERT(reply.pieces == 2 && reply.info.tokens < 8 && reply.info.finish_reason == PEWTER_FINISH_NONE);

    /* Each byte of it is a token, and a step takes 512. */
    char prompt[701] = {0};
    memset(prompt, '~', 520);
    pewter_reply_options options = {.cancel = countdown, .cancel_user = &(int){1}};
    FAILS(complete(prompt, options, &reply), CANCELLED, "cancelled");
    ASSERT(reply.info.prompt_tokens == 520 && !reply.info.tokens);
    memset(prompt, '~', 700);
    FAILS(complete(prompt, options, &reply), CONTEXT_EXCEEDED, "700 tokens");
    OK(COMPLETE(&reply, .temperature = &GREEDY));
}

static void count_warning(void *count, pewter_log_level level, const char *message) {
    ASSERT(level == PEWTER_LOG_WARNING && strstr(message, "no switch for reasoning"));
    REFUSED(pewter_set_log(PEWTER_LOG_OFF, NULL, NULL), "the log's callback");
    ++*(int *)count;
}

static void logging_and_reasoning(void) {
    const pewter_message hi = {sizeof hi, "user", "hi"};
    const int on = 2, off = 0;
    Reply reply;
    int warnings = 0;
    OK(pewter_set_log(PEWTER_LOG_WARNING, count_warning, &warnings));
    OK(chat(&hi, 1, &on, &reply));
    ASSERT(warnings == 1);
    OK(pewter_set_log(PEWTER_LOG_ERROR, count_warning, &warnings));
    OK(chat(&hi, 1, &on, &reply));
    ASSERT(warnings == 1);
    OK(pewter_set_log(PEWTER_LOG_WARNING, NULL, NULL));

    FILE *file = fopen("think.jinja", "w");
    const char *source = "{{ messages[0].content }}{% if enable_thinking %}<think>{% endif %}";
    ASSERT(file && fputs(source, file) >= 0 && !fclose(file));
    OK(LOAD(.chat_template = "think.jinja", .quantize = PEWTER_Q8_0));
    OK(chat(&hi, 1, &on, &reply));
    ASSERT(reply.pieces && reply.reasoning_pieces == reply.pieces);
    OK(chat(&hi, 1, &off, &reply));
    ASSERT(reply.pieces && !reply.reasoning_pieces);
}

void test_model(const char *path) {
    folder = path;
    run(loading);
    run(sampling);
    run(conversations);
    run(cancelling);
    run(logging_and_reasoning);
    pewter_model_free(model);
}
