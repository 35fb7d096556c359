// Matrix product in f32, a tile of 128 matrix rows by `16 * thread_rows` input rows for each
// workgroup and one unit at a time. Half the threads decode weights while the others load input.
// In a gated product the first 64 matrix rows are the gate's and the rest are the same rows of `up`.
const TILE_ROWS = {{ 16 * thread_rows }}u;
// Eight quads and one of padding.
const PITCH = 9u;

{{ bind_quads("x", x, columns) }}
var<workgroup> weights: array<vec4<f32>, 128u * PITCH>;
var<workgroup> inputs: array<vec4<f32>, TILE_ROWS * PITCH>;

{% for part in parts %}
{% set p = loop.index0 %}
{% set w = part.weight %}
fn part{{ p }}(thread: u32, first_row: u32, first: u32) {
    let rows = {{ row_count(rows) }};
    let across = thread % 16u;
    let down = thread / 16u * {{ thread_rows }}u;
    let matrix_row = min(first + thread % {{ group_columns }}u, {{ w.rows - 1 }}u);
{% for i in range(thread_rows) %}
{% for j in range(8) %}
    var sum{{ i }}_{{ j }} = 0.0;
{% endfor %}
{% endfor %}

    for (var unit = 0u; unit < UNITS; unit++) {
        if thread < 128u {
            var raw: Raw_weight{{ p }};
            if thread < {{ group_columns }}u {
                raw = fetch_weight{{ p }}(matrix_row, unit);
{% if gated %}
            } else {
                raw = fetch_up{{ p }}(matrix_row, unit);
{% endif %}
            }
            let w = decode_weight{{ p }}(raw, unit);
{% for i in range(8) %}
            weights[thread * PITCH + {{ i }}u] = {{ quad(w, "w", i) }};
{% endfor %}
        } else {
            let column = {{ quad_column(w, "first_run_weight" ~ p ~ "(unit)", "thread % 8u") }};
            for (var row = thread / 8u - 16u; row < TILE_ROWS; row += 16u) {
                inputs[row * PITCH + thread % 8u] = load_x(min(first_row + row, rows - 1u), column);
            }
        }
        workgroupBarrier();
        for (var k = 0u; k < 8u; k++) {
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

{% for i in range(thread_rows) %}
{% for j in range(group_columns // 16) %}
    if first_row + down + {{ i }}u < rows && first + across + {{ 16 * j }}u < {{ w.rows }}u {
        let column = {{ part.first_column + 16 * j }}u + first + across;
        finish(first_row + down + {{ i }}u, column, sum{{ i }}_{{ j }}, sum{{ i }}_{{ (j + 4) % 8 }});
    }
{% endfor %}
{% endfor %}
}
{% endfor %}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
{{ run_part("group.y", "thread, group.x * TILE_ROWS") }}
}
