// Matrix product in f32, a tile of 128 matrix rows by `16 * thread_rows` input rows for each
// workgroup and one unit at a time. Half the threads decode weights while the others load input.
// In a gated product the first 64 matrix rows are the gate's and the rest are the same rows of `up`.
const TILE_ROWS = {{ 16 * thread_rows }}u;
// Eight quads and one of padding.
const PITCH = 9u;

{{ bind_quads("x", x, columns) }}
var<workgroup> weights: array<vec4<f32>, 128u * PITCH>;
var<workgroup> inputs: array<vec4<f32>, TILE_ROWS * PITCH>;

{% for kind in kinds %}
{% set p = loop.index0 %}
{% set w = kind.weight %}
fn kind{{ p }}(thread: u32, first_row: u32, part: Part) {
    let first = part.first;
    let rows = {{ row_count(rows) }};
    let across = thread % 16u;
    let down = thread / 16u * {{ thread_rows }}u;
    let matrix_row = min(first + thread % {{ group_columns }}u, part.rows - 1u);
{% for i in range(thread_rows) %}
{% for j in range(8) %}
    var sum{{ i }}_{{ j }} = 0.0;
{% endfor %}
{% endfor %}

    for (var unit = 0u; unit < UNITS; unit++) {
        if thread < 128u {
            let w = decode_kind{{ p }}(fetch_kind{{ p }}(part.matrix + thread / {{ group_columns }}u, matrix_row, unit), unit);
{% for i in range(8) %}
            weights[thread * PITCH + {{ i }}u] = {{ quad(w, "w", i) }};
{% endfor %}
        } else {
            let column = {{ quad_column(w, "first_run_kind" ~ p ~ "(unit)", "thread % 8u") }};
            for (var row = thread / 8u - 16u; row < TILE_ROWS; row += 16u) {
                inputs[row * PITCH + thread % 8u] = load_x(min(first_row + row, rows - 1u), column);
            }
        }
        workgroupBarrier();
        for (var k = 0u; k < {{ bound(8) }}; k++) {
{% for i in range(thread_rows) %}
            let x{{ i }} = inputs[(down + {{ i }}u) * PITCH + k];
{% endfor %}
{% for j in range(8) %}
            let w{{ j }} = weights[(across + {{ 16 * j }}u) * PITCH + k];
{% for i in range(thread_rows) %}
            sum{{ i }}_{{ j }} = add_products(sum{{ i }}_{{ j }}, x{{ i }}, w{{ j }});
{% endfor %}
{% endfor %}
        }
        workgroupBarrier();
    }

    let sums = array({% for i in range(thread_rows) %}{% for j in range(8) %}sum{{ i }}_{{ j }}, {% endfor %}{% endfor %});
    for (var i = 0u; i < {{ bound(thread_rows) }}; i++) {
        for (var j = 0u; j < {{ bound(group_columns // 16) }}; j++) {
            let column = first + across + 16u * j;
            if first_row + down + i < rows && column < part.rows {
                let both = vec2(sums[8u * i + j], sums[8u * i + (j + 4u) % 8u]);
                finish(first_row + down + i, part.first_column + column, both, 1.0, addends(first_row + down + i, part.first_column + column));
            }
        }
    }
}
{% endfor %}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
{{ run_part("group.y", "thread, " ~ numbered("group.x") ~ " * TILE_ROWS") }}
}
