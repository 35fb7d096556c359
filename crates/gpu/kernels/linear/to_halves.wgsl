// Prepares a row for a product in f16: normalised if asked, scaled so that its largest is PEAK, and
// padded with zeros to whole units. `scales` gets the factor that undoes the scaling.
{{ bind_quads("x", x, columns) }}
{% if norm %}
{{ bind_quads("norm", {"offset": 0, "stride": 0}, columns) }}
{% endif %}
{{ bind("halves", "vec2<u32>") }}
{{ bind("scales", "f32") }}
const QUADS = {{ 8 * units }}u;
const PEAK = {{ peak }}.0;

{% set turns = (8 * units + threads - 1) // threads %}
{% set kept = turns <= 16 and not compact %}

// A thread's quad of one turn. Past the end it is the last again.
fn quad_at(me: Invocation, turn: u32) -> u32 {
    return min(turn * THREADS + thread_index(me), QUADS - 1u);
}

fn weighted(values: vec4<f32>, quad: u32) -> vec4<f32> {
    return values{{ " * load_norm(0u, 4u * quad)" if norm else "" }};
}

{#- Runs its body for each `turn`: written out where the row fits in registers, so that its loads overlap. #}
{% macro each_turn() %}
{% for turn in range(turns if kept else 1) %}
    {% if kept %}{ const turn = {{ turn }}u;{% else %}for (var turn = 0u; turn < {{ bound(turns) }}; turn++) { {% endif %}

        let quad = quad_at(me, turn);
        let inside = turn * THREADS + thread_index(me) < QUADS;
{{ caller() }}
    }
{% endfor %}
{% endmacro %}

@compute @workgroup_size(THREADS)
fn main(me: Invocation) {
    let row = {{ numbered("me.group.x") }};
    var squares = 0.0;
    var peak = 1e-30;
{% if kept %}
    var loaded: array<vec4<f32>, {{ turns }}>;
{% endif %}
{% call each_turn() %}
        let values = load_x(row, 4u * quad);
        squares += select(0.0, dot(values, values), inside);
        peak = max(peak, largest(abs(weighted(values, quad))));
{% if kept %}
        loaded[turn] = weighted(values, quad);
{% endif %}
{% endcall %}
    peak = workgroup_max(me, peak);
{% call each_turn() %}
        let values = {{ "loaded[turn]" if kept else "weighted(load_x(row, 4u * quad), quad)" }} * (PEAK / peak);
        if inside {
            halves[row * QUADS + quad] = pack_halves(values.{{ "xzyw" if interleaved else "xyzw" }});
        }
{% endcall %}
    var scale = peak / PEAK;
{% if norm %}
    scale *= inverseSqrt(workgroup_sum(me, squares) / {{ columns }}.0 + {{ norm }});
{% endif %}
    if thread_index(me) == 0u {
        scales[row] = scale;
    }
}
