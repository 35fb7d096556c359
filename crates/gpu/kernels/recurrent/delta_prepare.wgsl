// All that does not depend on the matrices, for eight key heads of one token and the heads that share them.
{{ bind("prepared", "vec4<f32>") }}
var<workgroup> products: array<vec3<f32>, 8u * QUADS>;

@compute @workgroup_size(8u * QUADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = group.x;
    let segment = segment_of_token(row);
    let index = row - segment.first_row;
    let quad = thread % QUADS;
    let key_head = min(8u * group.y + thread / QUADS, KEY_HEADS - 1u);
    let q = convolved(segment, index, key_head * QUADS + quad);
    let k = convolved(segment, index, (KEY_HEADS + key_head) * QUADS + quad);
    products[thread] = vec3(dot(q, q), dot(k, k), dot(q, k));
    workgroupBarrier();
    if 8u * group.y + thread / QUADS >= KEY_HEADS {
        return;
    }
    var dots = vec3(0.0);
    for (var i = 0u; i < {{ bound(size // 4) }}; i++) {
        dots += products[thread - quad + i];
    }
    let factors = unit_factors(dots.xy);
    let start = row * PREPARED_QUADS;
    prepared[start + key_head * QUADS + quad] = q * factors.x;
    prepared[start + (KEY_HEADS + key_head) * QUADS + quad] = k * factors.y;
    for (var sharer = 0u; sharer < {{ bound(heads // key_heads) }}; sharer++) {
        let head = {{ "sharer * KEY_HEADS + key_head" if tiled else "key_head * (HEADS / KEY_HEADS) + sharer" }};
        let channel = (2u * KEY_HEADS + head) * QUADS + quad;
        prepared[start + channel] = convolved(segment, index, channel);
        if quad == 0u {
            prepared[start + CHANNEL_QUADS + head] = vec4(gates(row, head), dots.z * factors.x * factors.y, 0.0);
        }
    }
}
