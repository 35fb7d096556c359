// A thread has four channels of one token. That of a segment's first token also takes the others that reach back into
// the slot, and only then overwrites it.
{{ bind("out", "vec4<f32>") }}

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let quad = group.y * {{ threads }}u + thread;
    let segment = segment_of_token(group.x);
    let index = group.x - segment.first_row;
    let reach = min(KERNEL_SIZE - 1u, segment.len);
    if quad >= CHANNEL_QUADS || (index > 0u && index < reach) {
        return;
    }
    for (var at = index; at < max(index + 1u, reach); at++) {
        out[{{ row_start(out, "segment.first_row + at") }} / 4u + quad] = convolved(segment, at, quad);
    }
    for (var at = segment.len - reach; index == 0u && at < segment.len; at++) {
        remember(segment, at, quad);
    }
}
