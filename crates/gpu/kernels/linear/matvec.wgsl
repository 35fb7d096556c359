// Matrix times `inputs` rows of input. Each team of LANES threads walks along a few matrix rows, with
// `depth` units of each in a batch, and perhaps loads a batch `ahead`. A norm's divisor is a scalar, and is
// applied to the sums. Several rows were `prepared` by `stage_rows.wgsl`. The input is shared through workgroup
// memory, unless each thread loads its own part `in_registers`, which lets a workgroup be small.
//
// A result's bits depend on LANES alone, so every step of a sum is written out as a fused one.
const BATCH = {{ depth * lanes }}u;
{% set streams = team_rows * (2 if gated else 1) %}
{% set slots = lanes // 4 if subgroups else lanes %}
{% set chunked = not prepared and not in_registers and staged_runs < 2 * units %}
{% set copied = prepared and not in_registers %}
{% set grouped = experts and experts.form == "grouped" %}
{% set matrix_rows = threads // lanes * streams %}
{% set copies = (staged_runs + threads - 1) // threads if copied else 0 %}

{% if prepared %}
{{ bind("prepared_runs", element) }}
{{ bind("prepared_facts", "vec2<f32>") }}
const ROW_RUNS = {{ row_runs }}u;
{% endif %}
// A row's partial sums. The padding keeps the threads that add them up in different banks.
var<workgroup> partial: array<array<f32, {{ slots + 1 }}>, {{ matrix_rows * inputs }}>;

{#- Adds to `sum` the product of run `r` (0 or 1) of the unit that was decoded from `raw` with the loaded input. #}
{% macro add_run(sum, w, raw, unit, r) %}
{% set signed = int8 and w.zero == 128 %}
{% set factor = "facts" ~ r ~ ".x" if int8 else code_lift(w, r) %}
            {
{% if int8 %}
                let products = f32(0{% for i in range(4) %} + dot4I8Packed({{ quad_bytes(unit, 4 * r + i) }}{{ " ^ 0x80808080u" if signed else "" }}, x{{ r }}_0[{{ i }}]){% endfor %});
{% else %}
                var products = 0.0;
{% for i in range(4) %}
                products = add_products(products, {{ (quad_codes if w.quantized else quad)(w, raw, unit, 4 * r + i) }}, x{{ r }}_{{ i }});
{% endfor %}
{% endif %}
{% if not w.quantized %}
                {{ sum }} = fma(products, one, {{ sum }});
{% elif w.zero and not signed %}
                {{ sum }} = fma({{ unit }}.scale[{{ r }}], fma({{ factor }}, products, -{{ w.zero }}.0 * facts{{ r }}.y), {{ sum }});
{% else %}
                {{ sum }} = fma({{ unit }}.scale[{{ r }}], {{ factor }} * products, {{ sum }});
{% endif %}
{% if w.has_minimum %}
                {{ sum }} = fma(-{{ unit }}.minimum[{{ r }}], facts{{ r }}.y, {{ sum }});
{% endif %}
            }
{% endmacro %}

{#- Declares the quads and the facts of run `r` of input row `n`, for unit `d` of the batch. #}
{% macro load_input(p, w, n, d, r) %}
{% if not in_registers %}
            let run{{ r }} = {{ (2 * n) ~ "u * BATCH" if prepared else "2u * at % STAGED_RUNS" if chunked else "2u * at" }} + {{ 2 * d * lanes }}u + slot{{ r }};
            let facts{{ r }} = run_facts[run{{ r }}];
{% for i in range(planes) %}
            let x{{ r }}_{{ i }} = staged[run{{ r }} + {{ i }}u * STAGED_RUNS];
{% endfor %}
{% elif prepared %}
            let input{{ r }} = {{ "start" ~ n if experts else "(first_input + " ~ n ~ "u) * ROW_RUNS" }};
            let run{{ r }} = 2u * at + {{ 2 * d * lanes }}u + slot{{ r }};
            let facts{{ r }} = prepared_facts[input{{ r }} + run{{ r }}];
{% for i in range(planes) %}
            let x{{ r }}_{{ i }} = prepared_runs[{{ planes }}u * input{{ r }} + {{ i }}u * ROW_RUNS + run{{ r }}];
{% endfor %}
{% else %}
            let column{{ r }} = 16u * (first_run_kind{{ p }}(at + lane + {{ d * lanes }}u) + {{ r * w.run_gap }}u);
{% for i in range(4) %}
            let x{{ r }}_{{ i }} = load_x(first_input, column{{ r }} + {{ 4 * i }}u){{ " * load_norm(0u, column" ~ r ~ " + " ~ 4 * i ~ "u)" if norm else "" }};
{% endfor %}
            let facts{{ r }} = float_facts({% for i in range(4) %}x{{ r }}_{{ i }}, {% endfor %});
{% endif %}
{% endmacro %}

{#- Loads the batch that starts at unit `at`. Units past the end repeat the last, and meet zeros. #}
{% macro fetch_batch(p, declare, at) %}
{% for c in range(copies) %}
{% set slot = "(thread + " ~ (c * threads) ~ "u)" %}
    let input{{ c }} = min(first_input + {{ slot }} / (2u * BATCH), last_input) * ROW_RUNS;
    let run{{ c }} = min(2u * ({{ at }}) + {{ slot }} % (2u * BATCH), ROW_RUNS - 1u);
    {{ declare }}next_facts{{ c }} = prepared_facts[input{{ c }} + run{{ c }}];
{% for i in range(planes) %}
    {{ declare }}next{{ c }}_{{ i }} = prepared_runs[{{ planes }}u * input{{ c }} + {{ i }}u * ROW_RUNS + run{{ c }}];
{% endfor %}
{% endfor %}
{% for d in range(depth) %}
{% set unit = at ~ " + lane + " ~ d * lanes ~ "u" %}
{% for s in range(streams) %}
    {{ declare }}raw{{ d }}_{{ s }} = fetch_kind{{ p }}(part.matrix + {{ s // team_rows }}u, row{{ s }}, {{ "min(" ~ unit ~ ", UNITS - 1u)" if 0 < units % (depth * lanes) < (d + 1) * lanes else unit }});
{% endfor %}
{% endfor %}
{% endmacro %}

{% for kind in kinds %}
{% set p = loop.index0 %}
{% set w = kind.weight %}
fn kind{{ p }}(me: Invocation, part: Part) {
{% if grouped %}
    let first_input = enter_tile({{ numbered("me.group.x") }});
    let last_input = last_place;
{% else %}
    let first_input = {{ "0u" if in_registers and not prepared and not experts else numbered("me.group.x") }} * {{ inputs }}u;
    let last_input = {{ "first_input" if experts else rows ~ " - 1u" }};
{% endif %}
{% for n in range(inputs if experts and prepared else 0) %}
    let start{{ n }} = {{ input_of("min(first_input + " ~ n ~ "u, last_input)") }} * ROW_RUNS;
{% endfor %}
    let one = hidden_one();
    let thread = thread_index(me);
    let lane = thread % LANES;
    let team = thread / LANES;
{% for s in range(streams) %}
    let row{{ s }} = min(part.first + team * {{ team_rows }}u + {{ s % team_rows }}u, part.rows - 1u);
{% for n in range(inputs) %}
    var sum{{ n }}_{{ s }} = 0.0;
{% endfor %}
{% endfor %}
    var at = 0u;
{{ fetch_batch(p, "var ", "at") }}
{% if not prepared %}
    let extra = addends(first_input, part.first_column + min(part.first + thread % {{ group_columns }}u, part.rows - 1u));
    var squares = 0.0;
{% if not chunked and not in_registers %}
    stage(first_input, 0u, thread, &squares);
    workgroupBarrier();
{% endif %}
{% endif %}
{% for r in range(2) %}
    let slot{{ r }} = slot_of(first_run_kind{{ p }}(lane) + {{ r * w.run_gap }}u);
{% endfor %}

    loop {
{% if copied %}
        workgroupBarrier();
{% for c in range(copies) %}
        {% if staged_runs % threads %}if thread + {{ c * threads }}u < STAGED_RUNS {% endif %}{
            run_facts[thread + {{ c * threads }}u] = next_facts{{ c }};
{% for i in range(planes) %}
            staged[thread + {{ c * threads + i * staged_runs }}u] = next{{ c }}_{{ i }};
{% endfor %}
        }
{% endfor %}
        workgroupBarrier();
{% elif chunked %}
        if 2u * at % STAGED_RUNS == 0u {
            workgroupBarrier();
            stage(first_input, 2u * at, thread, &squares);
            workgroupBarrier();
        }
{% endif %}
{% for d in range(depth) %}
{% for s in range(streams) %}
        let due{{ d }}_{{ s }} = raw{{ d }}_{{ s }};
{% endfor %}
{% endfor %}
{% if depth * lanes < units and ahead %}
        if at + BATCH < UNITS {
{{ fetch_batch(p, "", "at + BATCH") }}
        }
{% endif %}
{% for d in range(depth) %}
{% if in_registers and 0 < units % (depth * lanes) < (d + 1) * lanes %}
        if at + lane + {{ d * lanes }}u < UNITS
{% elif 0 < units % (depth * lanes) <= d * lanes %}
        if at + {{ d * lanes }}u < UNITS
{% endif %}
        {
{% for s in range(streams) %}
            let w{{ s }} = decode_kind{{ p }}(due{{ d }}_{{ s }}, {{ "lane" if w.quantized else "at + lane + " ~ d * lanes ~ "u" }});
{% endfor %}
{#- To save registers, one run's weights meet all rows before the other's, and a branch parts the rows' loads. #}
{% for runs in ([[0], [1]] if in_registers else [[0, 1]]) %}
{% for n in range(inputs) %}
            {% if in_registers and n > 0 %}if first_input + {{ n }}u <= last_input {% endif %}{
{% for r in runs %}
{{ load_input(p, w, n, d, r) }}
{% for s in range(streams) %}
{{ add_run("sum" ~ n ~ "_" ~ s, w, "due" ~ d ~ "_" ~ s, "w" ~ s, r) }}
{% endfor %}
{% endfor %}
            }
{% endfor %}
{% endfor %}
        }
{% endfor %}
        at += BATCH;
        if at >= UNITS {
            break;
        }
{% if depth * lanes < units and not ahead %}
{{ fetch_batch(p, "", "at") }}
{% endif %}
    }

    let width = {{ "min(me.width, LANES)" if subgroups else "1u" }};
{% set count = inputs * streams %}
{% set spread = 4 if subgroups and count % 4 == 0 else 1 %}
    var sums = array({% for n in range(inputs) %}{% for s in range(streams) %}sum{{ n }}_{{ s }}, {% endfor %}{% endfor %});
{% if spread == 4 %}
    // The first two steps leave each of four lanes with a quarter of the sums, which saves most shuffles.
{% for distance in [1, 2] %}
{% for i in range(count // (2 * distance)) %}
    sums[{{ i }}] = add_across(sums[{{ 2 * i }}], sums[{{ 2 * i + 1 }}], lane, {{ distance }}u);
{% endfor %}
{% endfor %}
{% endif %}
{% if subgroups %}
    for (var distance = {{ spread }}u; distance < width; distance *= 2u) {
{% for i in range(count // spread) %}
        sums[{{ i }}] += subgroupShuffleXor(sums[{{ i }}], distance);
{% endfor %}
    }
{% endif %}
    if lane % width < {{ spread }}u {
{% for i in range(count // spread) %}
        partial[place_of(team, {{ spread * i }}u + lane % {{ spread }}u)][lane / width] = sums[{{ i }}];
{% endfor %}
    }
{% if norm and not prepared %}
    let scale = norm_scale(me, {{ "row_squares(first_input, thread)" if in_registers else "squares" }});
{% else %}
    let scale = 1.0;
    workgroupBarrier();
{% endif %}
{% if prepared %}
    for (var result = thread; result < {{ group_columns * inputs }}u; result += THREADS) {
        let input = first_input + result / {{ group_columns }}u;
        let column = part.first + result % {{ group_columns }}u;
        if input <= last_input && column < part.rows {
            let whole = sums_at(result / {{ group_columns }}u * {{ matrix_rows }}u + result % {{ group_columns }}u, width, one);
            finish(input, part.first_column + column, whole, {{ "scales[" ~ input_of("input") ~ "]" if norm else "scale" }}, addends(input, part.first_column + column));
        }
    }
{% else %}
    if thread < {{ group_columns }}u && part.first + thread < part.rows {
        finish(first_input, part.first_column + part.first + thread, sums_at(thread, width, one), scale, extra);
    }
{% endif %}
}
{% endfor %}

{% if subgroups %}
// Of two lanes `distance` apart, the lower gets the sum of both's `a`, and the higher that of their `b`.
fn add_across(a: f32, b: f32, lane: u32, distance: u32) -> f32 {
    let higher = (lane & distance) != 0u;
    return select(a, b, higher) + subgroupShuffleXor(select(b, a, higher), distance);
}
{% endif %}

// The row of `partial` for one of a team's sums.
fn place_of(team: u32, sum: u32) -> u32 {
    let stream = sum % {{ streams }}u;
    return sum / {{ streams }}u * {{ matrix_rows }}u + stream / {{ team_rows }}u * {{ group_columns }}u + team * {{ team_rows }}u + stream % {{ team_rows }}u;
}

fn sums_at(row: u32, width: u32, one: f32) -> vec2<f32> {
    var sums = vec2(0.0);
    for (var i = 0u; i < {{ bound(lanes) }} / width; i++) {
        sums = fma(vec2(partial[row][i], {{ "partial[row + " ~ group_columns ~ "u][i]" if gated else "0.0" }}), vec2(one), sums);
    }
    return sums;
}

@compute @workgroup_size(THREADS)
fn main(me: Invocation) {
{% if grouped %}
    if !has_tile({{ numbered("me.group.x") }}) {
        return;
    }
{% elif experts and experts.form == "joined" %}
    first_pair = {{ numbered("me.group.x") }} * CHOICES;
{% elif experts %}
    expert = expert_of({{ numbered("me.group.x") }});
{% endif %}
{{ run_part("me.group.y", "me") }}
}
