// One workgroup for each vector of `columns`; a row holds one or more.
{{ bind("x", "f32") }}
{{ bind("norm", "f32") }}
{{ bind("out", "f32") }}
const COLUMNS = {{ columns }}u;

@compute @workgroup_size(THREADS)
fn main(me: Invocation) {
    let source = {{ row_start(x, "me.group.x") }} + me.group.y * COLUMNS;
    let destination = {{ row_start(out, "me.group.x") }} + me.group.y * COLUMNS;
    var squares = 0.0;
    for (var i = thread_index(me); i < COLUMNS; i += THREADS) {
        squares += x[source + i] * x[source + i];
    }
    let scale = inverseSqrt(workgroup_sum(me, squares) / f32(COLUMNS) + {{ eps }});
    for (var i = thread_index(me); i < COLUMNS; i += THREADS) {
        out[destination + i] = x[source + i] * scale * norm[i];
    }
}
