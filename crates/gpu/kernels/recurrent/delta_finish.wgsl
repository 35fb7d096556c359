// Normalises and gates what `delta_scan.wgsl` read for eight heads of one token, and remembers a segment's last
// inputs.
{{ bind("reads", "vec4<f32>") }}

@compute @workgroup_size(8u * QUADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = group.x;
    let quad = thread % QUADS;
    let head = min(8u * group.y + thread / QUADS, HEADS - 1u);
    let read = reads[(row * HEADS + head) * QUADS + quad];
    put_normalised(thread, row, head, read, gate_of(row, head, quad), 8u * group.y + thread / QUADS < HEADS);
{% if convolution %}

    let segment = segment_of_token(row);
    let index = row - segment.first_row;
    if index + KERNEL_SIZE > segment.len {
        for (var at = 8u * QUADS * group.y + thread; at < CHANNEL_QUADS; at += (HEADS + 7u) / 8u * 8u * QUADS) {
            remember(segment, index, at);
        }
    }
{% endif %}
}
