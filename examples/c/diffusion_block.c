/* A transformer block of a Flux-style diffusion model, over text and image tokens joined. Activations are
 * BF16, weights are Q8_0 and BF16, and the whole block is one batch. It prints a line for each token.
 *
 *   cc diffusion_block.c $(pkg-config --cflags --libs pewter) && ./a.out [DEVICE]
 */
#include "common.h"

enum { TEXT = 4, SIDE = 4, IMAGE = SIDE * SIDE, TOKENS = TEXT + IMAGE };
enum { HEADS = 2, HEAD = 32, WIDTH = HEADS * HEAD, HIDDEN = 96 };
enum { SHIFT, SCALE, GATE };
static const float EPS = 1e-6f;

typedef struct {
    pewter_tensor *qkv, *q_norm, *k_norm, *attention_out, *mlp_in, *mlp_out;
} Weights;

static pewter_tensor *quantized(pewter_tensor *dense) {
    pewter_tensor *weight;
    CHECK(pewter_weight_quantize(dense, PEWTER_Q8_0, &weight));
    pewter_tensor_free(dense);
    return weight;
}

/* A position has three axes: the place in the text, and the row and the column in the image. */
static pewter_rope_table *joined_table(pewter_device *device) {
    float text[TEXT][3] = {{0}}, image[IMAGE][3] = {{0}};
    for (int i = 0; i < TEXT; i++) text[i][0] = i;
    for (int i = 0; i < IMAGE; i++) image[i][1] = i / SIDE, image[i][2] = i % SIDE;

    pewter_rope_table *of_text, *of_image, *table;
    CHECK(pewter_rope_table_create(device, 2000, SIZES(8, 12, 12), (float *)text, TEXT, &of_text));
    CHECK(pewter_rope_table_create(device, 2000, SIZES(8, 12, 12), (float *)image, IMAGE, &of_image));
    CHECK(pewter_rope_table_join(of_text, of_image, &table));
    pewter_rope_table_free(of_text);
    pewter_rope_table_free(of_image);
    return table;
}

/* x += gate * attention(AdaLN(x)). A result that is NULL becomes a new tensor; any other is written. */
static void attend(pewter_tensor *x, pewter_tensor *const *modulation, const Weights *weights,
                   const pewter_rope_table *table) {
    pewter_tensor *h = NULL, *qkv = NULL, *mixed = NULL, *heads, *part[3], *flat;
    CHECK(pewter_ada_layer_norm(x, modulation[SCALE], modulation[SHIFT], EPS, &h));
    CHECK(pewter_linear(h, weights->qkv, NULL, &qkv));

    /* q, k and v are views of qkv, and are changed in place. */
    CHECK(pewter_tensor_reshape(qkv, SIZES(TOKENS, 3 * HEADS, HEAD), &heads));
    CHECK(pewter_tensor_split(heads, 1, SIZES(HEADS, HEADS, HEADS), part));
    pewter_tensor *q = part[0], *k = part[1], *v = part[2];
    CHECK(pewter_rms_norm(q, weights->q_norm, EPS, &q));
    CHECK(pewter_rms_norm(k, weights->k_norm, EPS, &k));
    CHECK(pewter_rope(q, table, PEWTER_ROPE_ADJACENT, PEWTER_TOKENS_FIRST, &q));
    CHECK(pewter_rope(k, table, PEWTER_ROPE_ADJACENT, PEWTER_TOKENS_FIRST, &k));
    CHECK(pewter_attention(q, k, v, PEWTER_TOKENS_FIRST, NULL, &mixed));

    CHECK(pewter_tensor_reshape(mixed, SIZES(TOKENS, WIDTH), &flat));
    CHECK(pewter_linear(flat, weights->attention_out, NULL, &h));
    CHECK(pewter_add_gated(x, modulation[GATE], h, &x));
    /* The ops have not run yet, but they keep what they need. */
    FREE(h, qkv, heads, q, k, v, mixed, flat);
}

/* x += gate * SwiGLU(AdaLN(x)). */
static void feed_forward(pewter_tensor *x, pewter_tensor *const *modulation, const Weights *weights) {
    pewter_tensor *h = NULL, *both = NULL, *hidden = NULL, *half[2];
    CHECK(pewter_ada_layer_norm(x, modulation[SCALE], modulation[SHIFT], EPS, &h));
    CHECK(pewter_linear(h, weights->mlp_in, NULL, &both));
    CHECK(pewter_tensor_split(both, 1, SIZES(HIDDEN, HIDDEN), half));
    CHECK(pewter_gated(half[0], half[1], PEWTER_SILU, 0, &hidden));
    CHECK(pewter_linear(hidden, weights->mlp_out, NULL, &h));
    CHECK(pewter_add_gated(x, modulation[GATE], h, &x));
    FREE(h, both, half[0], half[1], hidden);
}

int main(int argc, char **argv) {
    pewter_device *device = open_device(argc, argv);
    Weights w;
    w.qkv = quantized(random_weight(device, PEWTER_BF16, 0.25f, SIZES(3 * WIDTH, WIDTH)));
    w.q_norm = random_weight(device, PEWTER_BF16, 2, SIZES(HEAD));
    w.k_norm = random_weight(device, PEWTER_BF16, 2, SIZES(HEAD));
    w.attention_out = random_weight(device, PEWTER_BF16, 0.25f, SIZES(WIDTH, WIDTH));
    w.mlp_in = quantized(random_weight(device, PEWTER_BF16, 0.125f, SIZES(2 * HIDDEN, WIDTH)));
    w.mlp_out = random_weight(device, PEWTER_BF16, 0.25f, SIZES(WIDTH, HIDDEN));
    pewter_rope_table *table = joined_table(device);

    /* A model would compute these from the prompt, the noise and the timestep. */
    pewter_tensor *tokens[2], *conditioning, *modulation[6], *x = NULL;
    tokens[0] = random_weight(device, PEWTER_BF16, 1, SIZES(TEXT, WIDTH));
    tokens[1] = random_weight(device, PEWTER_BF16, 1, SIZES(IMAGE, WIDTH));
    conditioning = random_weight(device, PEWTER_BF16, 1, SIZES(6, WIDTH));
    CHECK(pewter_tensor_split(conditioning, 0, SIZES(1, 1, 1, 1, 1, 1), modulation));

    CHECK(pewter_batch_begin(device));
    CHECK(pewter_concat(tokens, 2, 0, &x));
    attend(x, modulation, &w, table);
    feed_forward(x, modulation + 3, &w);
    CHECK(pewter_batch_end(device));
    print_tensor(x);

    for (int i = 0; i < 6; i++) pewter_tensor_free(modulation[i]);
    FREE(x, tokens[0], tokens[1], conditioning);
    FREE(w.qkv, w.q_norm, w.k_norm, w.attention_out, w.mlp_in, w.mlp_out);
    pewter_rope_table_free(table);
    pewter_device_free(device);
    return 0;
}
