// The mean of `count` elements of a vector of `x` from column `first` on (0 unless centred), and the sum of
// their squared distances from it. Two passes, since one would cancel when the mean is large.
fn moments(me: Invocation, start: u32, first: u32, count: u32) -> vec2<f32> {
    let end = first + count;
    var mean = 0.0;
{% if centred %}
    // Summing distances from one element keeps the mean's own rounding small.
    let pivot = read_x(start, first, end).x;
    var sums = vec4(0.0);
    for (var column = first + 4u * thread_index(me); column < end; column += 4u * THREADS) {
        sums += within(read_x(start, column, end) - pivot, column, end, 0.0);
    }
    mean = pivot + workgroup_sum(me, total(sums)) / f32(count);
{% endif %}
    var squares = vec4(0.0);
    for (var column = first + 4u * thread_index(me); column < end; column += 4u * THREADS) {
        let distances = within(read_x(start, column, end) - mean, column, end, 0.0);
        squares += distances * distances;
    }
    return vec2(mean, workgroup_sum(me, total(squares)));
}
