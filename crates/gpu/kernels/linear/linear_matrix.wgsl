// Matrix product on cooperative matrices: f16 operands, f32 sums. `to_halves.wgsl` prepared the input.
// Each round multiplies `round_units` units of the tile's matrix rows, decoded into workgroup memory,
// while the `ahead` rounds after it are being loaded. Subgroups share out the tile's rows and columns, and
// in `subgroups_deep` layers a round's units. In a gated product, a subgroup's columns are gate rows and
// then the same rows of `up`.
{% set layer = tile.subgroups_down * tile.subgroups_across %}
{% set deep = tile.subgroups_deep %}
{% set threads = layer * deep * width %}
{% set down = tile.rows // tile.subgroups_down // side %}
{% set across = tile.columns // tile.subgroups_across // side %}
{% set span = across * side // (2 if gated else 1) %}
{% set weight_loads = (tile.columns * tile.round_units + threads - 1) // threads %}
{% set input_loads = tile.rows * tile.round_units * 4 // threads %}
{% set octet_loads = tile.columns * tile.round_units * 4 // threads %}
{% set stages = [tile.ahead, 1] | max %}
{% set rounds = (units + tile.round_units - 1) // tile.round_units %}
{% set grain = 4 if vector_tiles else 1 %}
const THREADS = {{ threads }}u;
const SIDE = {{ side }}u;
const ROUND = {{ tile.round_units }}u;
// Halves in a row of a tile. The padding keeps the rows of a matrix in different banks.
const PITCH = 32u * ROUND + 8u;
// A row of a tile holds this many octets of each unit in turn, so that neighbours write different banks.
const TOGETHER = {{ [[8 // tile.round_units, 1] | max, 4] | min }}u;

alias Inputs = coop_mat{{ side }}x{{ side }}<f16, A>;
alias Weights = coop_mat{{ side }}x{{ side }}<f16, B>;
alias Sums = coop_mat{{ side }}x{{ side }}<f32, C>;

{{ bind("halves", "vec4<u32>") }}
{{ bind("scales", "f32") }}
{% for name, count in [("weights", tile.columns), ("inputs", tile.rows)] %}
var<workgroup> {{ name }}: array<{{ "vec4<f16>" if vector_tiles else "f16" }}, {{ tile.buffers * count }}u * PITCH / {{ grain }}u>;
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

// What `mask` leaves of bytes 0, 2, 1 and 3, as the mantissas of `base`. So the low bits of a byte in that of
// 1024, or its high nibble in that of 64, need no conversion instruction.
fn interleaved_halves(bytes: u32, mask: u32, base: u32) -> vec4<f16> {
    return bitcast<vec4<f16>>((vec2(bytes, bytes >> 8u) & vec2(mask * 0x10001u)) | vec2(base));
}

fn halves_of_F16(bits: vec2<u32>) -> vec4<f16> {
    return bitcast<vec4<f16>>(bits);
}

fn halves_of_BF16(bits: vec2<u32>) -> vec4<f16> {
    return vec4<f16>(widen_bf16(bits));
}

{% macro half_quad(w, i) %}
{%- if interleaved -%}
{%- if w.nibbles is none -%}
(interleaved_halves({{ quad_bytes("w", i) }}, 0xffu, 0x64006400u + zero) - {{ 1024 + w.zero }}.0h)
{%- else -%}
(interleaved_halves(raw.wide{{ w.nibbles }}[{{ i % 4 }}], {{ "0xfu, 0x64006400u + zero" if i < 4 else "0xf0u, 0x54005400u + zero" }}) - {{ (1024 if i < 4 else 64) + w.zero }}.0h)
{%- endif %} * f16(w.scale[{{ i // 4 }}]){% if w.has_minimum %} - f16(w.minimum[{{ i // 4 }}]){% endif %}
{%- else -%}
vec4<f16>({{ quad(w, "raw", "w", i) }})
{%- endif -%}
{% endmacro %}

{#- Weights of 16 bits need no decoding by unit. They are loaded as the input is, with neighbours side by side. #}
{% set in_octets = ["F16", "BF16"] if not kinds[0].weight.scales and columns % 32 == 0 and octet_loads * threads == tile.columns * tile.round_units * 4 else [] %}
{% macro loads_of(w) %}{{ octet_loads if w.type in in_octets else weight_loads }}{% endmacro %}

{#- Loads a round into the registers of `stage`. Rounds and units past the end repeat the last. #}
{% macro fetch_round(p, w, stage, round) %}
        {
            let first = min({{ round }}, {{ rounds - 1 }}u) * ROUND;
            let units = {{ "min(first + my_units, vec2(UNITS - 1u))" if units % tile.round_units else "first + my_units" }};
{% for i in range(loads_of(w) | int) %}
{% if w.type in in_octets %}
            raw{{ stage }}_{{ i }} = octet_kind{{ p }}(matrix{{ i }}, matrix_row{{ i }}, units.y, octet);
{% else %}
            raw{{ stage }}_{{ i }} = fetch_kind{{ p }}(matrix{{ i }}, matrix_row{{ i }}, units.x);
{% endif %}
{% endfor %}
            let run = first_run_kind{{ p }}(units.y) + octet / 2u * {{ w.run_gap }}u;
{% for i in range(input_loads) %}
            x{{ stage }}_{{ i }} = halves[input_start{{ i }} + 2u * run + octet % 2u];
{% endfor %}
        }
{% endmacro %}

{#- Decodes the registers of `stage` into workgroup memory. #}
{% macro store_round(p, w, stage, round) %}
        {
            let buffer = ({{ round }}) % {{ tile.buffers }}u;
            let units = ({{ round }}) * ROUND + my_units;
{% for i in range(loads_of(w) | int) %}
{% if w.type in in_octets %}
{% for half in ["xy", "zw"] %}
            put_weights((buffer * {{ tile.columns }}u + tile_column{{ i }}) * PITCH + 8u * place + {{ 4 * loop.index0 }}u, halves_of_{{ w.type }}(raw{{ stage }}_{{ i }}.{{ half }}));
{% endfor %}
{% else %}
            {% if tile.columns * tile.round_units % threads != 0 %}if tile_column{{ i }} < {{ tile.columns }}u {% endif %}{
                let raw = raw{{ stage }}_{{ i }};
                let w = decode_kind{{ p }}(raw, {{ "units.x" if w.quantized else "min(units.x, UNITS - 1u)" }});
                let start = (buffer * {{ tile.columns }}u + tile_column{{ i }}) * PITCH + 8u * TOGETHER * my_units.x;
{% for q in range(8) %}
                put_weights(start + 8u * ({{ q // 2 }}u / TOGETHER * TOGETHER * ROUND + {{ q // 2 }}u % TOGETHER) + {{ q % 2 * 4 }}u, {{ half_quad(w, q) }});
{% endfor %}
            }
{% endif %}
{% endfor %}
{% for i in range(input_loads) %}
            {
                let x = {% if units % tile.round_units %}select(vec4(0u), x{{ stage }}_{{ i }}, units.y < UNITS){% else %}x{{ stage }}_{{ i }}{% endif %};
                let start = (buffer * {{ tile.rows }}u + tile_row{{ i }}) * PITCH + 8u * place;
                put_inputs(start, bitcast<vec4<f16>>(x.xy));
                put_inputs(start + 4u, bitcast<vec4<f16>>(x.zw));
            }
{% endfor %}
        }
        workgroupBarrier();
{% endmacro %}

{% macro multiply_round(round) %}
        for (var k = 0u; k < {{ bound(32 * tile.round_units // deep) }}; k += SIDE) {
            let buffer = ({{ round }}) % {{ tile.buffers }}u;
{% for i in range(down) %}
            let a{{ i }} = coopLoadT<Inputs>(&inputs[((buffer * {{ tile.rows }}u + my_row + {{ i * side }}u) * PITCH + my_k + k) / {{ grain }}u], PITCH / {{ grain }}u);
{% endfor %}
{% for j in range(across) %}
            let b{{ j }} = coopLoad<Weights>(&weights[((buffer * {{ tile.columns }}u + my_column + {{ j * side }}u) * PITCH + my_k + k) / {{ grain }}u], PITCH / {{ grain }}u);
{% for i in range(down) %}
            sums{{ i }}_{{ j }} = coopMultiplyAdd(a{{ i }}, b{{ j }}, sums{{ i }}_{{ j }});
{% endfor %}
{% endfor %}
        }
{% if tile.buffers == 1 %}
        workgroupBarrier();
{% endif %}
{% endmacro %}

{#- A lane's elements of a matrix. They lie in one column, since SIDE divides the subgroup's width. #}
{% set share = side * side // width // deep %}
{% for kind in kinds %}
{% set p = loop.index0 %}
{% set w = kind.weight %}
{% if w.type in in_octets %}
fn octet_kind{{ p }}(matrix: u32, row: u32, unit: u32, octet: u32) -> vec4<u32> {
{% for name, _ in kind.matrices %}
    {% if not loop.last %}if matrix == {{ loop.index0 }}u { {% endif %}return wide_{{ name }}(locate_{{ name }}(row, unit), octet);{{ "" if loop.last else " }" }}
{% endfor %}
}
{% endif %}

fn kind{{ p }}(subgroup: u32, lane: u32, first_row: u32, part: Part) {
    let last_row = {{ "last_place" if experts else rows ~ " - 1u" }};
    let thread = subgroup * {{ width }}u + lane;
    // As a constant, a base would take an instruction apart from its mask's.
    let zero = hidden_zero();
    let place = thread % (4u * ROUND);
    let octet = place / (TOGETHER * ROUND) * TOGETHER + place % TOGETHER;
    // Within a round: the unit of weights that this thread loads, and that of input.
    let my_units = vec2(thread % ROUND, place / TOGETHER % ROUND);
{% for i in range(loads_of(w) | int) %}
{% if w.type in in_octets %}
    let tile_column{{ i }} = row_of(thread / (4u * ROUND)) + {{ i }}u * THREADS / (4u * ROUND);
{% else %}
    let tile_column{{ i }} = (thread + {{ i }}u * THREADS) / ROUND;
{% endif %}
    let matrix_row{{ i }} = min(part.first + tile_column{{ i }} / {{ across * side }}u * {{ span }}u + tile_column{{ i }} % {{ span }}u, part.rows - 1u);
    let matrix{{ i }} = part.matrix{{ " + tile_column" ~ i ~ " / " ~ span ~ "u % 2u" if gated else "" }};
{% for stage in range(stages) %}
    var raw{{ stage }}_{{ i }}: {{ "vec4<u32>" if w.type in in_octets else "Raw_kind" ~ p }};
{% endfor %}
{% endfor %}
{% for i in range(input_loads) %}
    let tile_row{{ i }} = row_of(thread / (4u * ROUND)) + {{ i }}u * THREADS / (4u * ROUND);
    let input_start{{ i }} = {{ input_of("min(first_row + tile_row" ~ i ~ ", last_row)") }} * 4u * UNITS;
{% for stage in range(stages) %}
    var x{{ stage }}_{{ i }}: vec4<u32>;
{% endfor %}
{% endfor %}
    let my_row = subgroup % {{ tile.subgroups_down }}u * {{ down * side }}u;
    let my_span = subgroup / {{ tile.subgroups_down }}u % {{ tile.subgroups_across }}u;
    let my_column = my_span * {{ across * side }}u;
    let my_layer = subgroup / {{ layer }}u % {{ deep }}u;
    let my_k = my_layer * {{ 32 * tile.round_units // deep }}u;
{{ declare_zeros("finished", "thread") }}
{% for i in range(down) %}
{% for j in range(across) %}
    var sums{{ i }}_{{ j }} = zeros;
{% endfor %}
{% endfor %}

{% if tile.ahead == 0 %}
    for (var round = 0u; round < {{ rounds }}u; round++) {
{{ fetch_round(p, w, 0, "round") }}
{{ store_round(p, w, 0, "round") }}
{{ multiply_round("round") }}
    }
{% else %}
{% for stage in range(stages) %}
{{ fetch_round(p, w, stage, stage ~ "u") }}
{% endfor %}
    for (var round = 0u; round < {{ rounds }}u; round += {{ stages }}u) {
{% for stage in range(stages) %}
{% if stage > 0 and stage == rounds % stages %}
        if round + {{ stage }}u == {{ rounds }}u {
            break;
        }
{% endif %}
{{ store_round(p, w, stage, "round + " ~ stage ~ "u") }}
{{ fetch_round(p, w, stage, "round + " ~ (stage + stages) ~ "u") }}
{{ multiply_round("round + " ~ stage ~ "u") }}
{% endfor %}
    }
{% endif %}

    let mine = subgroup * SIDE * SIDE;
    let lane_column = part.first + my_span * {{ span }}u + lane % SIDE;
    let taken = subgroup % {{ layer }}u * SIDE * SIDE + my_layer * {{ share * width }}u + lane;
{% macro load_extras(i, j) %}
    let extras{{ i }}_{{ j }} = addends_of(row{{ i }}, last_row, part.first_column + min(lane_column + {{ j * side }}u, part.rows - 1u));
{% endmacro %}
{#- Loads overlap only if no barrier lies between them. Apple's GPUs, whose side is 8, have no registers to spare for that. #}
{% set loads_early = side == 16 %}
{% for i in range(down) %}
    let row{{ i }} = first_row + my_row + {{ i * side }}u + (my_layer * {{ share * width }}u + lane) / SIDE;
{% for j in range(span // side if loads_early else 0) %}
{{ load_extras(i, j) }}
{% endfor %}
{% endfor %}
{% for i in range(down) %}
    {
        let row_scales = scales_of(row{{ i }}, last_row);
{% for j in range(span // side) %}
        {
            let column = lane_column + {{ j * side }}u;
{{ "" if loads_early else load_extras(i, j) }}
            coopStoreT(sums{{ i }}_{{ j }}, &finished[mine], SIDE);
            let sums = take_finished(taken);
{% if gated %}
            coopStoreT(sums{{ i }}_{{ j + across // 2 }}, &finished[mine], SIDE);
            let ups = take_finished(taken);
{% endif %}
            if column < part.rows {
                finish_share(row{{ i }}, last_row, part.first_column + column, sums, {{ "ups" if gated else "sums" }}, row_scales, extras{{ i }}_{{ j }});
            }
        }
{% endfor %}
    }
{% endfor %}
}
{% endfor %}

// With one unit in a round, two rows are written at once, and those four apart are in different banks.
fn row_of(team: u32) -> u32 {
    return {{ "team % 2u * 4u + team / 2u % 4u + team / 8u * 8u" if tile.round_units == 1 else "team" }};
}

const ROW_STEP = {{ width // side }}u;
alias Share = array<f32, {{ share }}>;
alias Extras = array<Addends, {{ share }}>;

fn scales_of(row: u32, last_row: u32) -> Share {
    return Share({% for e in range(share) %}scales[{{ input_of("min(row + " ~ e ~ "u * ROW_STEP, last_row)") }}], {% endfor %});
}

fn addends_of(row: u32, last_row: u32, column: u32) -> Extras {
    var extras: Extras;
    for (var e = 0u; e < {{ bound(share) }}; e++) {
        extras[e] = addends(min(row + e * ROW_STEP, last_row), column);
    }
    return extras;
}

{#- In one layer, a subgroup reads only its own sums. Only on Metal does its barrier order workgroup memory. #}
{% set barrier = "subgroupBarrier" if on_metal and deep == 1 else "workgroupBarrier" %}
fn take_finished(at: u32) -> Share {
    {{ barrier }}();
    let share = Share(
{% for e in range(share) %}
        {% for z in range(deep) %}finished[at + {{ e * width + z * layer * side * side }}u]{{ "," if loop.last else " + " }}{% endfor %}

{% endfor %}
    );
    {{ barrier }}();
    return share;
}

fn finish_share(row: u32, last_row: u32, column: u32, sums: Share, ups: Share, row_scales: Share, extras: Extras) {
    for (var e = 0u; e < {{ bound(share) }}; e++) {
        if row + e * ROW_STEP <= last_row {
            finish(row + e * ROW_STEP, column, vec2(sums[e], ups[e]), row_scales[e], extras[e]);
        }
    }
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_invocation_id) lane: u32,
) {
{{ enter_rows(tile.rows) }}
{{ run_part("group.y", "subgroup, lane, first_row") }}
}
