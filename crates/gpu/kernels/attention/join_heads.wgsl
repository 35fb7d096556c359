// Puts one head of `a` and the same head of `b` side by side.
{{ bind("a", "f32") }}
{{ bind("b", "f32") }}
{{ bind("out", "f32") }}
const FIRST = {{ sizes[0] }}u;
const SIZE = FIRST + {{ sizes[1] }}u;

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = {{ numbered("group.x") }};
    let head = group.y;
    for (var at = thread; at < SIZE; at += {{ threads }}u) {
        let from_a = a[{{ row_start(a, "row") }} + head * {{ head_strides[0] }}u + min(at, FIRST - 1u)];
        let from_b = b[{{ row_start(b, "row") }} + head * {{ head_strides[1] }}u + max(at, FIRST) - FIRST];
        out[(row * {{ heads }}u + head) * SIZE + at] = select(from_b, from_a, at < FIRST);
    }
}
