// Matrix times one row of input. The workgroup stages the input in its own memory, with the norm's
// weight applied; the norm's divisor is a scalar and is applied to the sums. Each team of LANES threads
// then walks along a few matrix rows, with `depth` units of each in flight.
const LANES = {{ lanes }}u;
const STAGED_RUNS = {{ staged_runs }}u;
{% set streams = team_rows * (2 if gated else 1) %}
{% set slots = lanes // 4 if subgroups and lanes > 4 else (1 if subgroups else lanes) %}

{{ bind_quads("x", x, columns) }}
{% if norm %}
{{ bind_quads("norm", {"offset": 0, "stride": 0}, columns) }}
{% endif %}

{% if int8 %}
var<workgroup> staged: array<vec4<u32>, STAGED_RUNS>;
{% else %}
var<workgroup> staged: array<vec4<f32>, 4u * STAGED_RUNS>;
{% endif %}
// For each run, the scale of its bytes and its sum.
var<workgroup> run_facts: array<vec2<f32>, STAGED_RUNS>;
// A row's partial sums. The padding keeps the threads that add them up in different banks.
var<workgroup> partial: array<array<f32, {{ slots + 1 }}>, {{ threads // lanes * streams }}>;

// Spreads the runs that eight neighbouring lanes read over all banks, for each run gap.
fn slot_of(run: u32) -> u32 {
    return (run ^ (run / 8u % 2u * 7u)){{ " % STAGED_RUNS" if staged_runs < 2 * units else "" }};
}

// Stages the runs from `first` on and returns this thread's share of their squares.
fn stage(row: u32, first: u32, thread: u32) -> f32 {
    var squares = 0.0;
    for (var run = first + thread; run < min(first + STAGED_RUNS, 2u * UNITS); run += THREADS) {
{% for i in range(4) %}
        var x{{ i }} = load_x(row, 16u * run + {{ 4 * i }}u);
{% if norm %}
        squares += dot(x{{ i }}, x{{ i }});
        x{{ i }} *= load_norm(0u, 16u * run + {{ 4 * i }}u);
{% endif %}
{% endfor %}
        let slot = slot_of(run);
{% if int8 %}
        let peak = largest(max(max(abs(x0), abs(x1)), max(abs(x2), abs(x3))));
        let inverse = 1.0 / max(peak, 1e-30);
        let bytes = vec4({% for i in range(4) %}pack4x8snorm(x{{ i }} * inverse), {% endfor %});
        let sum = {% for i in range(4) %}dot4I8Packed(bytes[{{ i }}], 0x01010101u) + {% endfor %}0;
        staged[slot] = bytes;
        run_facts[slot] = peak / 127.0 * vec2(1.0, f32(sum));
{% else %}
{% for i in range(4) %}
        staged[slot + {{ i }}u * STAGED_RUNS] = x{{ i }};
{% endfor %}
        run_facts[slot] = vec2(255.0, total((x0 + x1) + (x2 + x3)));
{% endif %}
    }
    return squares;
}

{#- The dot product of run `r` (0 or 1) of the decoded unit `w` with the staged input. #}
{% macro run_dot(w, r) %}
{%- if not w.quantized -%}
({% for i in range(4) %}dot(w[{{ 4 * r + i }}], x{{ r }}_{{ i }}){{ " + " if not loop.last else "" }}{% endfor %})
{%- else -%}
{%- set signed = int8 and w.zero == 128 -%}
(w.scale[{{ r }}] * (facts{{ r }}.x * f32(
{%- for i in range(4) -%}
{%- if int8 -%}
dot4I8Packed({{ quad_bytes("w", 4 * r + i) }}{{ " ^ 0x80808080u" if signed else "" }}, x{{ r }}[{{ i }}])
{%- else -%}
dot(unpack4x8unorm({{ quad_bytes("w", 4 * r + i) }}), x{{ r }}_{{ i }})
{%- endif -%}
{{ " + " if not loop.last else "" }}
{%- endfor -%}
){% if w.zero and not signed %} - {{ w.zero }}.0 * facts{{ r }}.y{% endif %}){% if not w.zero %} - w.minimum[{{ r }}] * facts{{ r }}.y{% endif %})
{%- endif -%}
{% endmacro %}

{% for kind in kinds %}
{% set p = loop.index0 %}
{% set w = kind.weight %}
fn kind{{ p }}(me: Invocation, part: Part) {
    let first = part.first;
    let thread = thread_index(me);
    let lane = thread % LANES;
    let team = thread / LANES;
{% for s in range(streams) %}
    let row{{ s }} = min(first + team * {{ team_rows }}u + {{ s % team_rows }}u, part.rows - 1u);
    var sum{{ s }} = 0.0;
{% endfor %}
{% for d in range(depth) %}
{% for s in range(streams) %}
    var raw{{ d }}_{{ s }} = fetch_kind{{ p }}(part.matrix + {{ s // team_rows }}u, row{{ s }}, min(lane + {{ d * lanes }}u, UNITS - 1u));
{% endfor %}
{% endfor %}

    var squares = 0.0;
    for (var start = 0u; start < UNITS; start += STAGED_RUNS / 2u) {
        if start > 0u {
            workgroupBarrier();
        }
        squares += stage({{ numbered("me.group.x") }}, 2u * start, thread);
        workgroupBarrier();
        for (var at = start; at < min(start + STAGED_RUNS / 2u, UNITS); at += {{ depth * lanes }}u) {
{% for d in range(depth) %}
            if at + lane + {{ d * lanes }}u < UNITS {
                let unit = at + lane + {{ d * lanes }}u;
{% for r in range(2) %}
                let slot{{ r }} = slot_of(first_run_kind{{ p }}(unit) + {{ r * w.run_gap }}u);
                let facts{{ r }} = run_facts[slot{{ r }}];
{% if int8 %}
                let x{{ r }} = staged[slot{{ r }}];
{% else %}
{% for i in range(4) %}
                let x{{ r }}_{{ i }} = staged[slot{{ r }} + {{ i }}u * STAGED_RUNS];
{% endfor %}
{% endif %}
{% endfor %}
{% for s in range(streams) %}
                {
                    let w = decode_kind{{ p }}(raw{{ d }}_{{ s }}, unit);
                    sum{{ s }} += {{ run_dot(w, 0) }} + {{ run_dot(w, 1) }};
                }
{% endfor %}
{% if depth * lanes < units %}
                if unit + {{ depth * lanes }}u < UNITS {
{% for s in range(streams) %}
                    raw{{ d }}_{{ s }} = fetch_kind{{ p }}(part.matrix + {{ s // team_rows }}u, row{{ s }}, unit + {{ depth * lanes }}u);
{% endfor %}
                }
{% endif %}
            }
{% endfor %}
        }
    }

    let width = {{ "min(me.width, LANES)" if subgroups else "1u" }};
{% if subgroups %}
    for (var distance = 1u; distance < width; distance *= 2u) {
{% for s in range(streams) %}
        sum{{ s }} += subgroupShuffleXor(sum{{ s }}, distance);
{% endfor %}
    }
{% endif %}
    if lane % width == 0u {
{% for s in range(streams) %}
        partial[team * {{ team_rows }}u + {{ s % team_rows + s // team_rows * group_columns }}u][lane / width] = sum{{ s }};
{% endfor %}
    }
{% if norm %}
    let scale = inverseSqrt(workgroup_sum(me, squares) / {{ columns }}.0 + {{ norm.eps }});
{% else %}
    let scale = 1.0;
    workgroupBarrier();
{% endif %}
    if thread < {{ group_columns }}u && first + thread < part.rows {
        var sums = vec2(0.0);
        for (var i = 0u; i < {{ bound(lanes) }} / width; i++) {
            sums += vec2(partial[thread][i], {{ "partial[thread + " ~ group_columns ~ "u][i]" if gated else "0.0" }});
        }
        finish({{ numbered("me.group.x") }}, part.first_column + first + thread, scale * sums.x, scale * sums.y);
    }
}
{% endfor %}

@compute @workgroup_size(THREADS)
fn main(me: Invocation) {
{{ run_part("me.group.y", "me") }}
}
