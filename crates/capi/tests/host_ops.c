/* The other one-call forms, against plain loops. */
#include "check.h"

enum { ROOM = 512, ROWS = 3, WIDTH = 10 };
static const float EPS = 0.01f;
static float x[ROOM], y[ROOM], z[ROOM], got[ROOM], expected[ROOM];

static void convolution(void) {
    enum { BATCH = 2, IN = 3, HEIGHT = 5, ACROSS = 7, OUT = 4, OUT_HEIGHT = 3, OUT_ACROSS = 4 };
    enum { PIXELS = OUT_HEIGHT * OUT_ACROSS, ALL = BATCH * OUT * PIXELS };
    for (int i = 0; i < ALL; i++) {
        int image = i / (OUT * PIXELS), out = i / PIXELS % OUT;
        expected[i] = z[out];
        for (int tap = 0; tap < IN * 3 * 2; tap++) {
            int row = i % PIXELS / OUT_ACROSS * 2 - 2 + tap / 2 % 3;
            int column = i % OUT_ACROSS * 3 - 1 + tap % 2;
            if (row < 0 || row >= HEIGHT || column < 0 || column >= ACROSS) continue;
            expected[i] += x[((image * IN + tap / 6) * HEIGHT + row) * ACROSS + column] * y[out * IN * 6 + tap];
        }
    }
    pewter_conv2d_options options = {
        .size = sizeof options, .stride_down = 2, .stride_across = 3,
        .pad_top = 2, .pad_left = 1, .pad_right = 3};
    OK(pewter_host_conv2d(device, x, y, z, BATCH, IN, HEIGHT, ACROSS, OUT, 3, 2, &options, got, ALL));
    CLOSE(got, expected, ALL);
}

/* Where a head of a token starts, in units of heads. */
static int head_at(pewter_head_layout layout, int item, int token, int tokens, int head, int heads) {
    int within = layout == PEWTER_HEADS_FIRST ? head * tokens + token : token * heads + head;
    return item * tokens * heads + within;
}

static void attention(void) {
    enum { BATCH = 2, QUERIES = 3, KEYS = 5, HEADS = 4, KV_HEADS = 2, SIZE = 8 };
    const float padding[BATCH * KEYS] = {1, 1, 1, 0, 1, 0, 1, 1, 1, 1};
    const pewter_attention_options options = {.size = sizeof options, .scale = 0.9f, .causal = 1};
    for (int choice = 0; choice < 4; choice++) {
        int layout = choice & 1 ? PEWTER_HEADS_FIRST : PEWTER_TOKENS_FIRST, masked = choice & 2;
        for (int i = 0; i < BATCH * QUERIES * HEADS; i++) {
            int item = i / (QUERIES * HEADS), query = i / HEADS % QUERIES, head = i % HEADS;
            int q = SIZE * head_at(layout, item, query, QUERIES, head, HEADS);
            double sums[SIZE] = {0}, total = 0;
            for (int key = 0; key < KEYS; key++) {
                if (masked && (key > query + KEYS - QUERIES || !padding[item * KEYS + key])) continue;
                int k = SIZE * head_at(layout, item, key, KEYS, head / (HEADS / KV_HEADS), KV_HEADS);
                double score = 0;
                for (int j = 0; j < SIZE; j++) score += x[q + j] * y[k + j];
                double share = exp(score * (masked ? options.scale : 1 / sqrt(SIZE)));
                for (int j = 0; j < SIZE; j++) sums[j] += share * z[k + j];
                total += share;
            }
            for (int j = 0; j < SIZE; j++) expected[q + j] = sums[j] / total;
        }
        OK(pewter_host_attention(device, x, y, z, masked ? padding : NULL, BATCH, QUERIES, KEYS, HEADS, KV_HEADS,
                                 SIZE, layout, masked ? &options : NULL, got));
        CLOSE(got, expected, BATCH * QUERIES * HEADS * SIZE);
    }
}

static void rope(void) {
    enum { BATCH = 2, TOKENS = 5, HEADS = 4, SIZE = 8, PAIRS = 3 };
    for (int choice = 0; choice < 4; choice++) {
        int layout = choice & 1 ? PEWTER_HEADS_FIRST : PEWTER_TOKENS_FIRST, adjacent = choice & 2;
        memcpy(expected, x, sizeof x);
        for (int i = 0; i < BATCH * TOKENS * HEADS; i++) {
            int token = i / HEADS % TOKENS;
            int start = SIZE * head_at(layout, i / (TOKENS * HEADS), token, TOKENS, i % HEADS, HEADS);
            for (int pair = 0; pair < PAIRS; pair++) {
                int a = start + (adjacent ? 2 * pair : pair), b = a + (adjacent ? 1 : PAIRS);
                float cosine = y[token * PAIRS + pair], sine = z[token * PAIRS + pair];
                expected[a] = x[a] * cosine - x[b] * sine, expected[b] = x[a] * sine + x[b] * cosine;
            }
        }
        pewter_rope_pairing pairing = adjacent ? PEWTER_ROPE_ADJACENT : PEWTER_ROPE_HALVES;
        OK(pewter_host_rope(device, x, y, z, BATCH, TOKENS, HEADS, SIZE, PAIRS, pairing, layout, got));
        CLOSE(got, expected, BATCH * TOKENS * HEADS * SIZE);
    }
}

/* Normalises each run of `len` elements of x into `expected`. */
static void normalize(int runs, int len, int centred) {
    for (int start = 0; start < runs * len; start += len) {
        double mean = 0, squares = 0;
        for (int i = 0; centred && i < len; i++) mean += x[start + i] / len;
        for (int i = 0; i < len; i++) squares += pow(x[start + i] - mean, 2) / len;
        for (int i = 0; i < len; i++) expected[start + i] = (x[start + i] - mean) / sqrt(squares + EPS);
    }
}

static void norms(void) {
    normalize(ROWS, WIDTH, 0);
    for (int i = 0; i < ROWS * WIDTH; i++) expected[i] *= y[i % WIDTH];
    OK(pewter_host_rms_norm(device, x, y, ROWS, WIDTH, EPS, got));
    CLOSE(got, expected, ROWS * WIDTH);

    normalize(ROWS, WIDTH, 1);
    OK(pewter_host_layer_norm(device, x, NULL, NULL, ROWS, WIDTH, EPS, got));
    CLOSE(got, expected, ROWS * WIDTH);
    for (int i = 0; i < ROWS * WIDTH; i++) expected[i] = expected[i] * y[i % WIDTH] + z[i % WIDTH];
    OK(pewter_host_layer_norm(device, x, y, z, ROWS, WIDTH, EPS, got));
    CLOSE(got, expected, ROWS * WIDTH);

    normalize(ROWS, WIDTH, 1);
    for (int i = 0; i < ROWS * WIDTH; i++) expected[i] = expected[i] * (1 + y[i % WIDTH]) + z[i % WIDTH];
    OK(pewter_host_ada_layer_norm(device, x, y, z, ROWS, WIDTH, EPS, got));
    CLOSE(got, expected, ROWS * WIDTH);

    enum { BATCH = 2, CHANNELS = 6, PIXELS = 5, GROUPS = 3, ALL = BATCH * CHANNELS * PIXELS };
    normalize(BATCH * GROUPS, CHANNELS / GROUPS * PIXELS, 1);
    for (int i = 0; i < ALL; i++) {
        expected[i] = expected[i] * y[i / PIXELS % CHANNELS] + z[i / PIXELS % CHANNELS];
    }
    OK(pewter_host_group_norm(device, x, y, z, BATCH, CHANNELS, PIXELS, GROUPS, EPS, got));
    CLOSE(got, expected, ALL);
}

static void softmax_in_place(void) {
    for (int i = 0; i < ROWS * WIDTH; i++) {
        double total = 0;
        for (int j = 0; j < WIDTH; j++) total += exp(x[i / WIDTH * WIDTH + j]);
        expected[i] = exp(x[i]) / total;
    }
    memcpy(got, x, sizeof x);
    OK(pewter_host_softmax(device, got, ROWS, WIDTH, got));
    CLOSE(got, expected, ROWS * WIDTH);
    ASSERT(got[ROWS * WIDTH] == x[ROWS * WIDTH]);
}

static double activate(pewter_activation activation, double v) {
    switch (activation) {
    case PEWTER_SILU: return v / (1 + exp(-v));
    case PEWTER_GELU: return v / 2 * (1 + erf(v / sqrt(2)));
    case PEWTER_GELU_TANH: return v / 2 * (1 + tanh(sqrt(2 / acos(-1)) * (v + 0.044715 * v * v * v)));
    case PEWTER_SIGMOID: return 1 / (1 + exp(-v));
    case PEWTER_TANH: return tanh(v);
    default: return v < 0 ? v / 4 : v;
    }
}

static void activations(void) {
    /* Wide enough for the two GELUs to differ by more than the tolerance. */
    for (int i = 0; i < ROOM; i++) z[i] = 4 * x[i];
    for (pewter_activation activation = PEWTER_SILU; activation <= PEWTER_LEAKY_RELU; activation++) {
        float slope = activation == PEWTER_LEAKY_RELU ? 0.25f : 0;
        for (int i = 0; i < ROOM; i++) expected[i] = activate(activation, z[i]);
        OK(pewter_host_activate(device, z, ROOM, activation, slope, got));
        CLOSE(got, expected, ROOM);
        for (int i = 0; i < ROOM; i++) expected[i] *= y[i];
        OK(pewter_host_gated(device, z, y, ROOM, activation, slope, got));
        CLOSE(got, expected, ROOM);
    }
}

void test_host_ops(void) {
    randomize(x, ROOM), randomize(y, ROOM), randomize(z, ROOM);
    run(convolution);
    run(attention);
    run(rope);
    run(norms);
    run(softmax_in_place);
    run(activations);
}
