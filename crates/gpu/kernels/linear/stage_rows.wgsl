// Prepares each row of input for `matvec.wgsl`, which then takes several at once.
@compute @workgroup_size(THREADS)
fn main(me: Invocation) {
    let row = {{ numbered("me.group.x") }};
    var squares = 0.0;
    stage(row, me.group.y * {{ group_runs }}u, thread_index(me), &squares);
{% if norm %}
    let scale = norm_scale(me, {{ "row_squares(row, thread_index(me))" if in_registers else "squares" }});
    if thread_index(me) == 0u {
        scales[row] = scale;
    }
{% endif %}
}
