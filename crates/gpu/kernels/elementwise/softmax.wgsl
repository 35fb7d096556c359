// A workgroup for each vector.
{{ walk() }}

fn scores(start: u32, column: u32) -> vec4<f32> {
    let values = within(read_x(start, column, p.columns), column, p.columns, MASKED);
    // By their bits, since fast math assumes that there is no infinity. A NaN stays.
    let bits = bitcast<vec4<u32>>(values);
    return select(values, vec4(MASKED), bits - bitcast<u32>(f32(MASKED)) <= vec4(0xff800000u - bitcast<u32>(f32(MASKED))));
}

fn weights(values: vec4<f32>, top: f32) -> vec4<f32> {
    return select(decays(values - top), vec4(0.0), values == vec4(MASKED));
}

@compute @workgroup_size(THREADS)
fn main(me: Invocation) {
    let at = locate({{ numbered("me.group.x") }});
    let start = start_x(at);
    var tops = vec4<f32>(MASKED);
    for (var column = 4u * thread_index(me); column < p.columns; column += 4u * THREADS) {
        tops = max(tops, scores(start, column));
    }
    let top = workgroup_max(me, largest(tops));
    var sums = vec4(0.0);
    for (var column = 4u * thread_index(me); column < p.columns; column += 4u * THREADS) {
        sums += weights(scores(start, column), top);
    }
    let sum = workgroup_sum(me, total(sums));
    let factor = 1.0 / select(sum, 1.0, sum == 0.0);
    for (var column = 4u * thread_index(me); column < p.columns; column += 4u * THREADS) {
        write_out(start_out(at), column, p.columns, weights(scores(start, column), top) * factor);
    }
}
