// Product on cooperative matrices: f16 operands, f32 sums. Each round stages DEPTH of k in workgroup
// memory, in the operand's own order, while the next round is loaded into registers, eight at a time.
//
// An operand that is not f16 is scaled into its range by a power of two. The workgroup keeps the largest
// exponent that it has met, and rescales its sums in the rare round that passes it.
{% set subgroups = tile.subgroups_down * tile.subgroups_across %}
{% set threads = subgroups * width %}
{% set down = tile.rows // tile.subgroups_down // side %}
{% set across = tile.columns // tile.subgroups_across // side %}
{% set grain = 4 if vector_tiles else 1 %}
{% set scaled = [a, b] | rejectattr("type", "eq", "F16") | list %}
const THREADS = {{ threads }}u;
const SIDE = {{ side }}u;

alias Left = coop_mat{{ side }}x{{ side }}<f16, A>;
alias Right = coop_mat{{ side }}x{{ side }}<f16, B>;
alias Sums = coop_mat{{ side }}x{{ side }}<f32, C>;

// Matrices have no element access, so each subgroup passes its sums through here, one matrix at a time.
var<workgroup> passed: array<f32, {{ subgroups }}u * SIDE * SIDE>;

{% macro extent(operand) %}{{ tile.rows if operand.name == "a" else tile.columns }}{% endmacro %}
{% macro loads(operand) %}{{ extent(operand) | int * tile.depth // 8 // threads }}{% endmacro %}

{% for operand in [a, b] %}
{% set name = operand.name %}
{% set vectors, length = (extent(operand) | int, tile.depth) if operand.along_k else (tile.depth, extent(operand) | int) %}
const OCTETS_{{ name }} = {{ length // 8 }}u;
// The padding keeps the rows of a matrix in different banks.
const PITCH_{{ name }} = {{ length + 8 }}u;
var<workgroup> staged_{{ name }}: array<{{ "vec4<f16>" if vector_tiles else "f16" }}, {{ vectors }}u * PITCH_{{ name }} / {{ grain }}u>;
alias Octet_{{ name }} = {{ "vec4<u32>" if operand.packed else "mat2x4<f32>" }};

// An octet's vector within the round, and its first element there.
fn spot_{{ name }}(octet: u32) -> vec2<u32> {
    let vector = octet / OCTETS_{{ name }};
{% if length == 32 %}
    // Neighbouring threads take vectors that lie four apart, and so in different banks.
    return vec2((vector & ~7u) | (vector % 2u * 4u) | (vector / 2u % 4u), octet % 4u * 8u);
{% else %}
    return vec2(vector, octet % OCTETS_{{ name }} * 8u);
{% endif %}
}

fn load_{{ name }}(place: Place, round: u32, octet: u32) -> Octet_{{ name }} {
    let major = {{ "place." ~ name if operand.along_k else "round" }} + spot_{{ name }}(octet).x;
    let minor = {{ "round" if operand.along_k else "place." ~ name }} + spot_{{ name }}(octet).y;
{% if operand.packed %}
    return fetch_{{ name }}(place.batch, major, minor);
{% else %}
    return mat2x4(fetch_{{ name }}(place.batch, major, minor), fetch_{{ name }}(place.batch, major, minor + 4u));
{% endif %}
}

fn stage_{{ name }}(octet: u32, loaded: Octet_{{ name }}, factor: f32) {
{% if operand.packed and operand.type == "F16" %}
    let words = loaded;
{% else %}
    let low = {{ "widen_bf16(loaded.xy)" if operand.packed else "loaded[0]" }} * factor;
    let high = {{ "widen_bf16(loaded.zw)" if operand.packed else "loaded[1]" }} * factor;
    let words = vec4(pack2x16float(low.xy), pack2x16float(low.zw), pack2x16float(high.xy), pack2x16float(high.zw));
{% endif %}
    let at = spot_{{ name }}(octet).x * PITCH_{{ name }} + spot_{{ name }}(octet).y;
    let halves = array(bitcast<vec4<f16>>(words.xy), bitcast<vec4<f16>>(words.zw));
{% if vector_tiles %}
    staged_{{ name }}[at / 4u] = halves[0];
    staged_{{ name }}[at / 4u + 1u] = halves[1];
{% else %}
{% for i in range(8) %}
    staged_{{ name }}[at + {{ i }}u] = halves[{{ i // 4 }}][{{ i % 4 }}];
{% endfor %}
{% endif %}
}
{% endfor %}

{% if scaled %}
// The biased exponent that maps to f16's last but one, and the least for which a factor exists.
const FITTING = 141;
const LEAST = 16;
// Room for later rounds to be larger.
const SPARE = 3;

// The top byte is each element's exponent plus 1. For infinity and NaN it wraps to 0, so they set no scale.
fn exponents(bits: vec4<u32>) -> vec4<u32> {
    return bits * 2u + 0x01000000u;
}

fn largest_exponent(found: vec4<u32>) -> i32 {
    return i32(max(max(found.x, found.y), max(found.z, found.w)) >> 24u) - 1;
}

fn power_of_two(exponent: i32) -> f32 {
    return bitcast<f32>(u32(clamp(exponent + 127, 0, 254)) << 23u);
}

// The largest exponent that each subgroup has of each operand, in the round to come.
var<workgroup> peaks: array<vec2<i32>, {{ subgroups }}>;
{% endif %}

{% macro load_round(round) %}
{% for operand in [a, b] %}
{% for i in range(loads(operand) | int) %}
        next_{{ operand.name }}{{ i }} = load_{{ operand.name }}(place, {{ round }}, thread + {{ i }}u * THREADS);
{% endfor %}
{% endfor %}
{% endmacro %}

{% macro note_peaks() %}
{% if scaled %}
        {
            var peak = vec2(0);
{% for operand in scaled %}
            var found_{{ operand.name }} = vec4(0u);
{% for i in range(loads(operand) | int) %}
{% set next = "next_" ~ operand.name ~ i %}
{% for bits in ([next, next ~ " << vec4(16u)"] if operand.packed else ["bitcast<vec4<u32>>(" ~ next ~ "[0])", "bitcast<vec4<u32>>(" ~ next ~ "[1])"]) %}
            found_{{ operand.name }} = max(found_{{ operand.name }}, exponents({{ bits }}));
{% endfor %}
{% endfor %}
            peak.{{ "x" if operand.name == "a" else "y" }} = subgroupMax(largest_exponent(found_{{ operand.name }}));
{% endfor %}
            if lane == 0u {
                peaks[subgroup] = peak;
            }
        }
{% endif %}
{% endmacro %}

{#- Loads the matrix of a staged operand that lies `at` along the tile, for this `k`. #}
{% macro load_matrix(operand, at) %}
{%- set name = operand.name -%}
{%- set index = "(" ~ at ~ ") * PITCH_" ~ name ~ " + k" if operand.along_k else "k * PITCH_" ~ name ~ " + " ~ at -%}
coopLoad{{ "T" if operand.along_k == (name == "a") else "" }}<{{ "Left" if name == "a" else "Right" }}>(&staged_{{ name }}[({{ index }}) / {{ grain }}u], PITCH_{{ name }} / {{ grain }}u)
{%- endmacro %}

fn finish_matrix(place: Place, row: u32, column: u32, mine: u32, lane: u32, factors: vec2<f32>) {
    workgroupBarrier();
    for (var e = 4u * lane; e < {{ bound(side * side) }}; e += {{ 4 * width }}u) {
        let sums = vec4(passed[mine + e], passed[mine + e + 1u], passed[mine + e + 2u], passed[mine + e + 3u]);
        finish(place.batch, place.a + row + e / SIDE, place.b + column + e % SIDE, sums * factors.x * factors.y);
    }
    workgroupBarrier();
}

fn rescale(mine: u32, lane: u32, factor: f32) {
    workgroupBarrier();
    for (var e = lane; e < {{ bound(side * side) }}; e += {{ width }}u) {
        passed[mine + e] *= factor;
    }
    workgroupBarrier();
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_invocation_id) lane: u32,
) {
    let place = place_of({{ numbered("group.x") }});
    let thread = subgroup * {{ width }}u + lane;
    let my_row = subgroup % {{ tile.subgroups_down }}u * {{ down * side }}u;
    let my_column = subgroup / {{ tile.subgroups_down }}u * {{ across * side }}u;
    let mine = subgroup * SIDE * SIDE;
{{ declare_zeros("passed", "thread") }}
{% for i in range(down) %}
{% for j in range(across) %}
    var sums{{ i }}_{{ j }} = zeros;
{% endfor %}
{% endfor %}
{% for operand in [a, b] %}
{% for i in range(loads(operand) | int) %}
    var next_{{ operand.name }}{{ i }}: Octet_{{ operand.name }};
{% endfor %}
{% endfor %}
{{ load_round("0u") }}
{% if scaled %}
    // For `a` and `b`.
    var limits = vec2({{ "FITTING" if a.type == "F16" else "LEAST" }}, {{ "FITTING" if b.type == "F16" else "LEAST" }});
{{ note_peaks() }}
    workgroupBarrier();
{% endif %}

    for (var round = 0u; round < p.k; round += DEPTH) {
{% if scaled %}
        var peak = peaks[0];
{% for other in range(1, subgroups) %}
        peak = max(peak, peaks[{{ other }}]);
{% endfor %}
        let rise = select(vec2(0), peak + SPARE - limits, peak > limits);
        limits += rise;
        var raised = rise.x + rise.y;
        // All threads agree on this, but matrix loads are allowed only under an `if` that provably does.
        while raised > 0 && round > 0u {
{% for i in range(down) %}
{% for j in range(across) %}
            coopStoreT(sums{{ i }}_{{ j }}, &passed[mine], SIDE);
            rescale(mine, lane, power_of_two(-raised));
            sums{{ i }}_{{ j }} = coopLoadT<Sums>(&passed[mine], SIDE);
            workgroupBarrier();
{% endfor %}
{% endfor %}
            raised = 0;
        }
{% endif %}
{% for operand in [a, b] %}
{% for i in range(loads(operand) | int) %}
        stage_{{ operand.name }}(thread + {{ i }}u * THREADS, next_{{ operand.name }}{{ i }}, {{ "1.0" if operand.type == "F16" else "power_of_two(FITTING - limits." ~ ("x" if operand.name == "a" else "y") ~ ")" }});
{% endfor %}
{% endfor %}
{{ load_round("min(round + DEPTH, p.k - DEPTH)" if whole_rounds else "round + DEPTH") }}
        workgroupBarrier();
        for (var k = 0u; k < {{ bound(tile.depth) }}; k += SIDE) {
{% for i in range(down) %}
            let a{{ i }} = {{ load_matrix(a, "my_row + " ~ i * side ~ "u") }};
{% endfor %}
{% for j in range(across) %}
            let b{{ j }} = {{ load_matrix(b, "my_column + " ~ j * side ~ "u") }};
{% for i in range(down) %}
            sums{{ i }}_{{ j }} = coopMultiplyAdd(a{{ i }}, b{{ j }}, sums{{ i }}_{{ j }});
{% endfor %}
{% endfor %}
        }
{{ note_peaks() }}
        workgroupBarrier();
    }

{% if scaled %}
    // In two steps, since their product may be out of range when the result is not.
    let undone = limits.x + limits.y - 2 * FITTING;
    let factors = vec2(power_of_two(undone / 2), power_of_two(undone - undone / 2));
{% else %}
    let factors = vec2(1.0);
{% endif %}
{% for i in range(down) %}
{% for j in range(across) %}
    coopStoreT(sums{{ i }}_{{ j }}, &passed[mine], SIDE);
    finish_matrix(place, my_row + {{ i * side }}u, my_column + {{ j * side }}u, mine, lane, factors);
{% endfor %}
{% endfor %}
}
