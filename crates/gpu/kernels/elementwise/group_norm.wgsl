// A group may hold millions of elements, so a workgroup takes a piece of one channel. The first dispatch
// leaves each piece's moments in `partial`; the second, which has `out`, joins its group's and applies them.
{% for array in arrays %}
{{ tensor(array) }}
{% endfor %}
{{ declare_epilogue() }}
{{ bind("partial", "vec2<f32>") }}
const PIECE = {{ piece }}u;

fn piece_len(piece: u32) -> u32 {
    return min(PIECE, p.columns - piece % p.pieces * PIECE);
}

@compute @workgroup_size(THREADS)
fn main(me: Invocation) {
    let piece = {{ numbered("me.group.x") }};
    let plane = piece / p.pieces;
    let at = vec3(0u, plane / p.channels, plane % p.channels);
    let first = piece % p.pieces * PIECE;
{% if "out" not in bindings %}
    let found = moments(me, start_x(at), first, piece_len(piece));
    if thread_index(me) == 0u {
        partial[piece] = found;
    }
{% else %}
    let pieces = p.group_channels * p.pieces;
    let first_piece = piece - piece % pieces;
    let count = f32(p.group_channels) * f32(p.columns);
    let pivot = partial[first_piece].x;
    var sum = 0.0;
    for (var i = thread_index(me); i < pieces; i += THREADS) {
        sum += f32(piece_len(i)) * (partial[first_piece + i].x - pivot);
    }
    let mean = pivot + workgroup_sum(me, sum) / count;
    var squares = 0.0;
    for (var i = thread_index(me); i < pieces; i += THREADS) {
        let part = partial[first_piece + i];
        squares += part.y + f32(piece_len(i)) * (part.x - mean) * (part.x - mean);
    }
    var factor = inverseSqrt(workgroup_sum(me, squares) / count + p.eps);
{% if "scale" in bindings %}
    factor *= p.scale_base + one_scale(start_scale(at));
{% endif %}
    let added = {{ "one_shift(start_shift(at))" if "shift" in bindings else "0.0" }};
    let end = first + piece_len(piece);
    for (var column = first + 4u * thread_index(me); column < end; column += 4u * THREADS) {
        write_out(start_out(at), column, end, {{ finished("(read_x(start_x(at), column, end) - mean) * factor + added", "end") }});
    }
{% endif %}
}
