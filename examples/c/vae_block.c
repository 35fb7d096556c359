/* A block of a VAE's decoder, in F32: a residual block, attention over the pixels, and 2x upsampling to
 * three colours. It prints a line for each row of each colour.
 *
 *   cc vae_block.c $(pkg-config --cflags --libs pewter) && ./a.out [DEVICE]
 */
#include "common.h"

enum { CHANNELS = 16, GROUPS = 4, HEIGHT = 5, WIDTH = 6, PIXELS = HEIGHT * WIDTH };
static const float EPS = 1e-6f;
static const pewter_conv2d_options SAME_SIZE = {
    .size = sizeof SAME_SIZE, .pad_top = 1, .pad_bottom = 1, .pad_left = 1, .pad_right = 1};

typedef struct {
    pewter_tensor *weight, *bias;
} Layer;
enum { NORM_1, CONV_1, NORM_2, CONV_2, ATTENTION_NORM, QKV, ATTENTION_OUT, CONV_OUT, LAYERS };

static Layer random_layer(pewter_device *device, float scale, const size_t *dims, size_t rank) {
    Layer layer;
    layer.weight = random_weight(device, PEWTER_F32, scale, dims, rank);
    layer.bias = random_weight(device, PEWTER_F32, 0.5f, dims, 1);
    return layer;
}

/* x += conv(silu(norm(conv(silu(norm(x)))))). A result that is NULL becomes a new tensor; any other is
 * written, so two temporary tensors serve both rounds. */
static void residual_block(pewter_tensor *x, const Layer *layers) {
    pewter_tensor *normed = NULL, *h = NULL;
    for (int i = 0; i < 2; i++) {
        Layer norm = layers[i ? NORM_2 : NORM_1], conv = layers[i ? CONV_2 : CONV_1];
        CHECK(pewter_group_norm(i ? h : x, GROUPS, norm.weight, norm.bias, EPS, &normed));
        CHECK(pewter_activate(normed, PEWTER_SILU, 0, &normed));
        CHECK(pewter_conv2d(normed, conv.weight, conv.bias, &SAME_SIZE, &h));
    }
    CHECK(pewter_add(x, h, &x));
    FREE(normed, h);
}

/* Views [1, channels, height, width] as [pixels, 1, channels]: tokens with one head. */
static pewter_tensor *as_tokens(const pewter_tensor *image) {
    pewter_tensor *planes, *tokens;
    CHECK(pewter_tensor_reshape(image, SIZES(CHANNELS, 1, PIXELS), &planes));
    CHECK(pewter_tensor_transpose(planes, 0, 2, &tokens));
    pewter_tensor_free(planes);
    return tokens;
}

/* x += attention(norm(x)). */
static void attention_block(pewter_tensor *x, const Layer *layers) {
    pewter_tensor *h = NULL, *qkv = NULL, *mixed = NULL, *part[3];
    CHECK(pewter_group_norm(x, GROUPS, layers[ATTENTION_NORM].weight, layers[ATTENTION_NORM].bias, EPS, &h));
    pewter_tensor *tokens = as_tokens(h);
    CHECK(pewter_linear(tokens, layers[QKV].weight, layers[QKV].bias, &qkv));
    CHECK(pewter_tensor_split(qkv, 2, SIZES(CHANNELS, CHANNELS, CHANNELS), part));
    CHECK(pewter_attention(part[0], part[1], part[2], PEWTER_TOKENS_FIRST, NULL, &mixed));
    /* Writing through the view puts the result back into h, as an image. */
    CHECK(pewter_linear(mixed, layers[ATTENTION_OUT].weight, layers[ATTENTION_OUT].bias, &tokens));
    CHECK(pewter_add(x, h, &x));
    FREE(h, tokens, qkv, part[0], part[1], part[2], mixed);
}

int main(int argc, char **argv) {
    pewter_device *device = open_device(argc, argv);
    Layer layers[LAYERS];
    layers[NORM_1] = random_layer(device, 2, SIZES(CHANNELS));
    layers[CONV_1] = random_layer(device, 0.125f, SIZES(CHANNELS, CHANNELS, 3, 3));
    layers[NORM_2] = random_layer(device, 2, SIZES(CHANNELS));
    layers[CONV_2] = random_layer(device, 0.125f, SIZES(CHANNELS, CHANNELS, 3, 3));
    layers[ATTENTION_NORM] = random_layer(device, 2, SIZES(CHANNELS));
    layers[QKV] = random_layer(device, 0.5f, SIZES(3 * CHANNELS, CHANNELS));
    layers[ATTENTION_OUT] = random_layer(device, 0.5f, SIZES(CHANNELS, CHANNELS));
    layers[CONV_OUT] = random_layer(device, 0.125f, SIZES(3, CHANNELS, 3, 3));
    pewter_tensor *latents = random_weight(device, PEWTER_F32, 1, SIZES(1, CHANNELS, HEIGHT, WIDTH));

    pewter_tensor *x = NULL, *large = NULL, *picture = NULL;
    CHECK(pewter_batch_begin(device));
    CHECK(pewter_copy(latents, &x));
    residual_block(x, layers);
    attention_block(x, layers);
    CHECK(pewter_upsample_2x(x, &large));
    CHECK(pewter_conv2d(large, layers[CONV_OUT].weight, layers[CONV_OUT].bias, &SAME_SIZE, &picture));
    CHECK(pewter_batch_end(device));
    print_tensor(picture);

    for (int i = 0; i < LAYERS; i++) FREE(layers[i].weight, layers[i].bias);
    FREE(latents, x, large, picture);
    pewter_device_free(device);
    return 0;
}
