// Matrix product on cooperative matrices: f16 operands, f32 sums. `to_halves.wgsl` prepared the input.
// Each round decodes `round_units` units of the tile's matrix rows into workgroup memory while the
// next round's are being loaded. In a gated product, a subgroup's columns are gate rows and then the
// same rows of `up`.
{% set threads = tile.subgroups_down * tile.subgroups_across * width %}
{% set down = tile.rows // tile.subgroups_down // side %}
{% set across = tile.columns // tile.subgroups_across // side %}
{% set span = across * side // (2 if gated else 1) %}
{% set weight_loads = (tile.columns * tile.round_units + threads - 1) // threads %}
{% set input_loads = tile.rows * tile.round_units * 4 // threads %}
{% set grain = 4 if vector_tiles else 1 %}
const THREADS = {{ threads }}u;
const SIDE = {{ side }}u;
const ROUND = {{ tile.round_units }}u;
// Halves in a row of a tile. The padding keeps the rows of a matrix in different banks.
const PITCH = 32u * ROUND + 8u;

alias Inputs = coop_mat{{ side }}x{{ side }}<f16, A>;
alias Weights = coop_mat{{ side }}x{{ side }}<f16, B>;
alias Sums = coop_mat{{ side }}x{{ side }}<f32, C>;

{{ bind("halves", "vec4<u32>") }}
{{ bind("scales", "f32") }}
{% for name, count in [("weights", tile.columns), ("inputs", tile.rows)] %}
var<workgroup> {{ name }}: array<{{ "vec4<f16>" if vector_tiles else "f16" }}, {{ count }}u * PITCH / {{ grain }}u>;
fn put_{{ name }}(at: u32, quad: vec4<f16>) {
{% if vector_tiles %}
    {{ name }}[at / 4u] = quad;
{% else %}
{% for i in range(4) %}
    {{ name }}[at + {{ i }}u] = quad[{{ i }}];
{% endfor %}
{% endif %}
}
{% endfor %}
// Matrices have no element access, so each subgroup passes its sums through here, one matrix at a time.
var<workgroup> finished: array<f32, {{ threads // width }}u * SIDE * SIDE>;

// Bytes 0, 2, 1 and 3, less `zero`. A byte in the mantissa of 1024 needs no conversion instruction.
fn interleaved_halves(bytes: u32, zero: f16) -> vec4<f16> {
    let biased = (vec2(bytes, bytes >> 8u) & vec2(0x00ff00ffu)) | vec2(0x64006400u);
    return bitcast<vec4<f16>>(biased) - (1024.0h + zero);
}

{% macro half_quad(w, i) %}
{%- if interleaved -%}
interleaved_halves({{ quad_bytes("w", i) }}, {{ w.zero }}.0h) * f16(w.scale[{{ i // 4 }}]){% if not w.zero %} - f16(w.minimum[{{ i // 4 }}]){% endif %}
{%- elif w.type == "F16" and w.columns % 32 == 0 -%}
bitcast<vec4<f16>>(raw.wide{{ i // 2 }}.{{ "zw" if i % 2 else "xy" }})
{%- else -%}
vec4<f16>({{ quad(w, "w", i) }})
{%- endif -%}
{% endmacro %}

{#- Loads the round that starts at unit `at` into registers. Units past the end repeat the last. #}
{% macro fetch_round(p, w, at) %}
{% for i in range(weight_loads) %}
        raw{{ i }} = fetch_kind{{ p }}(matrix{{ i }}, matrix_row{{ i }}, min({{ at }} + weight_unit, UNITS - 1u));
{% endfor %}
        let run = first_run_kind{{ p }}(min({{ at }} + octet / 4u, UNITS - 1u)) + octet / 2u % 2u * {{ w.run_gap }}u;
{% for i in range(input_loads) %}
        x{{ i }} = halves[input_start{{ i }} + 2u * run + octet % 2u];
{% if units % tile.round_units != 0 %}
        x{{ i }} = select(vec4(0u), x{{ i }}, {{ at }} + octet / 4u < UNITS);
{% endif %}
{% endfor %}
{% endmacro %}

{% for kind in kinds %}
{% set p = loop.index0 %}
{% set w = kind.weight %}
fn kind{{ p }}(subgroup: u32, lane: u32, first_row: u32, part: Part) {
    let first = part.first;
    let rows = {{ row_count(rows) }};
    let thread = subgroup * {{ width }}u + lane;
    let weight_unit = thread % ROUND;
    let octet = thread % (4u * ROUND);
{% for i in range(weight_loads) %}
    let tile_column{{ i }} = (thread + {{ i }}u * THREADS) / ROUND;
    let matrix_row{{ i }} = min(first + tile_column{{ i }} / {{ across * side }}u * {{ span }}u + tile_column{{ i }} % {{ span }}u, part.rows - 1u);
    let matrix{{ i }} = part.matrix{{ " + tile_column" ~ i ~ " / " ~ span ~ "u % 2u" if gated else "" }};
    var raw{{ i }}: Raw_kind{{ p }};
{% endfor %}
{% for i in range(input_loads) %}
    let tile_row{{ i }} = (thread + {{ i }}u * THREADS) / (4u * ROUND);
    let input_start{{ i }} = min(first_row + tile_row{{ i }}, rows - 1u) * 4u * UNITS;
    var x{{ i }}: vec4<u32>;
{% endfor %}
    let my_row = subgroup % {{ tile.subgroups_down }}u * {{ down * side }}u;
    let my_column = subgroup / {{ tile.subgroups_down }}u * {{ across * side }}u;
{% for i in range(down) %}
{% for j in range(across) %}
    var sums{{ i }}_{{ j }}: Sums;
{% endfor %}
{% endfor %}

    {
{{ fetch_round(p, w, "0u") }}
    }
    for (var at = 0u; at < UNITS; at += ROUND) {
{% for i in range(weight_loads) %}
        {% if tile.columns * tile.round_units % threads != 0 %}if tile_column{{ i }} < {{ tile.columns }}u {% endif %}{
            let raw = raw{{ i }};
            let w = decode_kind{{ p }}(raw, min(at + weight_unit, UNITS - 1u));
{% for q in range(8) %}
            put_weights(tile_column{{ i }} * PITCH + 32u * weight_unit + {{ 4 * q }}u, {{ half_quad(w, q) }});
{% endfor %}
        }
{% endfor %}
{% for i in range(input_loads) %}
        put_inputs(tile_row{{ i }} * PITCH + 8u * octet, bitcast<vec4<f16>>(x{{ i }}.xy));
        put_inputs(tile_row{{ i }} * PITCH + 8u * octet + 4u, bitcast<vec4<f16>>(x{{ i }}.zw));
{% endfor %}
        workgroupBarrier();
{{ fetch_round(p, w, "at + ROUND") }}
        for (var k = 0u; k < {{ bound(32 * tile.round_units) }}; k += SIDE) {
{% for i in range(down) %}
            let a{{ i }} = coopLoadT<Inputs>(&inputs[((my_row + {{ i * side }}u) * PITCH + k) / {{ grain }}u], PITCH / {{ grain }}u);
{% endfor %}
{% for j in range(across) %}
            let b{{ j }} = coopLoad<Weights>(&weights[((my_column + {{ j * side }}u) * PITCH + k) / {{ grain }}u], PITCH / {{ grain }}u);
{% for i in range(down) %}
            sums{{ i }}_{{ j }} = coopMultiplyAdd(a{{ i }}, b{{ j }}, sums{{ i }}_{{ j }});
{% endfor %}
{% endfor %}
        }
        workgroupBarrier();
    }

    let mine = subgroup * SIDE * SIDE;
    let first_column = first + subgroup / {{ tile.subgroups_down }}u * {{ span }}u;
{% for i in range(down) %}
{% for j in range(span // side) %}
    {
        coopStoreT(sums{{ i }}_{{ j }}, &finished[mine], SIDE);
        let sums = take_finished(mine + lane);
{% if gated %}
        coopStoreT(sums{{ i }}_{{ j + across // 2 }}, &finished[mine], SIDE);
        let ups = take_finished(mine + lane);
{% endif %}
        let column = first_column + {{ j * side }}u + lane % SIDE;
        if column < part.rows {
            finish_share(first_row + my_row + {{ i * side }}u + lane / SIDE, rows, part.first_column + column, sums, {{ "ups" if gated else "sums" }});
        }
    }
{% endfor %}
{% endfor %}
}
{% endfor %}

// A lane's elements of a matrix. They lie in one column, since SIDE divides the subgroup's width.
{% set share = side * side // width %}
alias Share = array<f32, {{ share }}>;

fn take_finished(at: u32) -> Share {
    workgroupBarrier();
    let share = Share({% for e in range(share) %}finished[at + {{ e * width }}u], {% endfor %});
    workgroupBarrier();
    return share;
}

fn finish_share(first_row: u32, rows: u32, column: u32, sums: Share, ups: Share) {
    for (var e = 0u; e < {{ bound(share) }}; e++) {
        let row = first_row + e * {{ width // side }}u;
        if row < rows {
            finish(row, column, scales[row] * sums[e], scales[row] * ups[e]);
        }
    }
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_invocation_id) lane: u32,
) {
{{ run_part("group.y", "subgroup, lane, " ~ numbered("group.x") ~ " * " ~ tile.rows ~ "u") }}
}
