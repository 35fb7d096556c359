// Matrix product without cooperative matrices: a tile for each workgroup, a unit at a time, while the next is
// being loaded. A thread sums `tile.thread_rows` input rows by 8 matrix rows. In a gated product the first half of
// the tile's matrix rows are the gate's, and the rest are the same rows of `up`.
//
// `in_halves`, the products of one unit are summed in f16, two to an instruction, and only then added in f32.
// The weights of a unit are scaled to at most 1 and `to_halves.wgsl` scaled the input, so no such sum overflows.
{% set across = tile.columns // 8 %}
{% set down = tile.rows // tile.thread_rows %}
{% set threads = across * down %}
{% set vectors = 4 if in_halves else 8 %}
{% set weight_loads = (tile.columns + threads - 1) // threads %}
{% set input_loads = (tile.rows * vectors + threads - 1) // threads %}
{% set vector = "vec4<u32>" if in_halves else "vec4<f32>" %}
const THREADS = {{ threads }}u;
const ACROSS = {{ across }}u;
const DOWN = {{ down }}u;
// The vectors of 16 bytes that a unit takes.
const VECTORS = {{ vectors }}u;
// The padding keeps neighbouring rows in different banks.
const PITCH = VECTORS + 1u;

{% if in_halves %}
{{ bind("halves", vector) }}
{{ bind("scales", "f32") }}
// What each matrix row's unit was divided by.
var<workgroup> unit_scales: array<f32, {{ tile.columns }}>;
{% else %}
{{ bind_quads("x", x, columns) }}
{% endif %}
var<workgroup> weights: array<{{ vector }}, {{ tile.columns }}u * PITCH>;
var<workgroup> inputs: array<{{ vector }}, {{ tile.rows }}u * PITCH>;

{% macro each_load(count, items) %}
{% for i in range(count) %}
        {% if (i + 1) * threads > items %}if thread + {{ i }}u * THREADS < {{ items }}u {% endif %}{
            let item = thread + {{ i }}u * THREADS;
{{ caller(i) }}
        }
{% endfor %}
{% endmacro %}

{% macro fetch_unit(p, w, unit) %}
{% call(i) each_load(weight_loads, tile.columns) %}
            raw{{ i }} = fetch_kind{{ p }}(part.matrix + item / {{ group_columns }}u, min(part.first + item % {{ group_columns }}u, part.rows - 1u), {{ unit }});
{% endcall %}
{% call(i) each_load(input_loads, tile.rows * vectors) %}
            let row = min(first_row + item / VECTORS, last_row);
{% if in_halves %}
            let octet = 2u * (first_run_kind{{ p }}({{ unit }}) + item % 4u / 2u * {{ w.run_gap }}u) + item % 2u;
            x{{ i }} = halves[{{ input_of("row") }} * 4u * UNITS + octet];
{% else %}
            x{{ i }} = load_x(row, {{ quad_column(w, "first_run_kind" ~ p ~ "(" ~ unit ~ ")", "item % 8u") }});
{% endif %}
{% endcall %}
{% endmacro %}

{% macro store_unit(p, w) %}
{% call(i) each_load(weight_loads, tile.columns) %}
            var w = decode_kind{{ p }}(raw{{ i }}, unit);
{% if in_halves %}
            let bounds = 256.0 * abs(w.scale) + abs(w.minimum);
            let bound = max(max(bounds.x, bounds.y), 1e-30);
            w.scale *= 1.0 / bound;
            w.minimum *= 1.0 / bound;
            unit_scales[item] = bound;
{% for v in range(4) %}
            weights[item * PITCH + {{ v }}u] = vec4(pack_halves({{ quad(w, "raw" ~ i, "w", 2 * v) }}), pack_halves({{ quad(w, "raw" ~ i, "w", 2 * v + 1) }}));
{% endfor %}
{% else %}
{% for v in range(8) %}
            weights[item * PITCH + {{ v }}u] = {{ quad(w, "raw" ~ i, "w", v) }};
{% endfor %}
{% endif %}
{% endcall %}
{% call(i) each_load(input_loads, tile.rows * vectors) %}
            inputs[item / VECTORS * PITCH + item % VECTORS] = x{{ i }};
{% endcall %}
{% endmacro %}

{% if in_halves %}
fn pair(bits: u32) -> vec2<f16> {
    return bitcast<vec2<f16>>(bits);
}

fn add_octet(sum: vec2<f16>, x: vec4<u32>, w: vec4<u32>) -> vec2<f16> {
    return fma(pair(x.w), pair(w.w), fma(pair(x.z), pair(w.z), fma(pair(x.y), pair(w.y), fma(pair(x.x), pair(w.x), sum))));
}
{% endif %}

{% for kind in kinds %}
{% set p = loop.index0 %}
{% set w = kind.weight %}
fn kind{{ p }}(thread: u32, first_row: u32, part: Part) {
    let last_row = {{ "last_place" if experts else rows ~ " - 1u" }};
    // Neighbours read the same weights, and the next but one the same input, so that their loads are merged.
    let across = thread / 2u % ACROSS;
    let down = thread / (2u * ACROSS) * 2u + thread % 2u;
{% for i in range(tile.thread_rows) %}
{% for j in range(8) %}
    var sum{{ i }}_{{ j }} = 0.0;
{% endfor %}
{% endfor %}
{% for i in range(weight_loads) %}
    var raw{{ i }}: Raw_kind{{ p }};
{% endfor %}
{% for i in range(input_loads) %}
    var x{{ i }}: {{ vector }};
{% endfor %}

{{ fetch_unit(p, w, "0u") }}
    for (var unit = 0u; unit < UNITS; unit++) {
{{ store_unit(p, w) }}
        workgroupBarrier();
        let next = min(unit + 1u, UNITS - 1u);
{{ fetch_unit(p, w, "next") }}
{% for i in range(tile.thread_rows if in_halves else 0) %}
{% for j in range(8) %}
        var pairs{{ i }}_{{ j }} = vec2(0.0h);
{% endfor %}
{% endfor %}
        for (var k = 0u; k < {{ bound(vectors) }}; k++) {
{% for i in range(tile.thread_rows) %}
            let input{{ i }} = inputs[(down + {{ i }}u * DOWN) * PITCH + k];
{% endfor %}
{% for j in range(8) %}
            let w{{ j }} = weights[(across + {{ j }}u * ACROSS) * PITCH + k];
{% for i in range(tile.thread_rows) %}
{% if in_halves %}
            pairs{{ i }}_{{ j }} = add_octet(pairs{{ i }}_{{ j }}, input{{ i }}, w{{ j }});
{% else %}
            sum{{ i }}_{{ j }} = add_products(sum{{ i }}_{{ j }}, input{{ i }}, w{{ j }});
{% endif %}
{% endfor %}
{% endfor %}
        }
{% for j in range(8 if in_halves else 0) %}
        let scale{{ j }} = unit_scales[across + {{ j }}u * ACROSS];
{% for i in range(tile.thread_rows) %}
        sum{{ i }}_{{ j }} = fma(f32(pairs{{ i }}_{{ j }}.x + pairs{{ i }}_{{ j }}.y), scale{{ j }}, sum{{ i }}_{{ j }});
{% endfor %}
{% endfor %}
        workgroupBarrier();
    }

    let sums = array({% for i in range(tile.thread_rows) %}{% for j in range(8) %}sum{{ i }}_{{ j }}, {% endfor %}{% endfor %});
{% for unrolled in range(1 if compact else tile.thread_rows) %}
    {% if compact %}for (var i = 0u; i < {{ bound(tile.thread_rows) }}; i++) { {% else %}{ const i = {{ unrolled }}u;{% endif %}

        let row = first_row + down + i * DOWN;
        for (var j = 0u; j < {{ bound(group_columns // across) }}; j++) {
            let column = part.first + across + j * ACROSS;
            if row <= last_row && column < part.rows {
                let both = vec2(sums[8u * i + j], sums[8u * i + (j + 4u) % 8u]);
                finish(row, part.first_column + column, both, {{ "scales[" ~ input_of("row") ~ "]" if in_halves else "1.0" }}, addends(row, part.first_column + column));
            }
        }
    }
{% endfor %}
}
{% endfor %}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
{{ enter_rows(tile.rows) }}
{{ run_part("group.y", "thread, first_row") }}
}
