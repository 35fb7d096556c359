{#- What happens to heads between their projection and attention: an optional norm, an optional rotation,
then a store to an activation, to a pool or to the workgroup's `queries`. There are up to three such jobs.
A team of 16 threads takes one head of one of them, an octet at a time. #}
{% if jobs %}
const TEAM = 16u;
const NO_JOB = 3u;
{% set quantizes = jobs[0].to == "keys" and cache.quantized %}

var<workgroup> head_squares: array<f32, 256>;
{% if quantizes %}
// As bits, in whose order a NaN is the largest.
var<workgroup> octet_peaks: array<array<u32, max(KEY_OCTETS, VALUE_OCTETS)>, 16>;

fn step_of(team: u32, block: u32, octets: u32) -> f32 {
    let at = min(4u * block, octets - 4u);
    let peaks = vec4({% for i in range(4) %}octet_peaks[team][at + {{ i }}u], {% endfor %});
    return bitcast<f32>(max(max(peaks.x, peaks.y), max(peaks.z, peaks.w))) * (1.0 / 127.0);
}

fn to_codes(values: vec4<f32>, step: f32) -> u32 {
    let codes = vec4<u32>(clamp(round(values / max(step, 1e-30)) + 128.0, vec4(1.0), vec4(255.0)));
    return codes.x | (codes.y << 8u) | (codes.z << 16u) | (codes.w << 24u);
}
{% endif %}

{% for job in jobs %}
{% set j = loop.index0 %}
{% set element = "vec4<f32>" if job.aligned else "f32" %}
{{ bind("x" ~ j, element) }}
{% if job.to == "tensor" %}
{{ bind("out" ~ j, element) }}
{% endif %}
{% if job.norm %}
{{ bind("norm" ~ j, element) }}
{% endif %}
{% if job.rope %}
{{ bind("frequencies" ~ j, "u32") }}
{% endif %}

{#- Four elements of a head. Past its end, they are some others. #}
{% for name in ["x", "norm"] if name ~ j in bindings %}
fn four_{{ name }}{{ j }}(start: u32, elements: vec4<u32>) -> vec4<f32> {
    let at = start + min(elements, vec4({{ job.head_dim - 1 }}u));
    return {% if job.aligned %}{{ name }}{{ j }}[at.x / 4u]{% else %}vec4({% for i in range(4) %}{{ name }}{{ j }}[at[{{ i }}]], {% endfor %}){% endif %};
}
{% endfor %}

fn weighted{{ j }}(start: u32, elements: vec4<u32>) -> vec4<f32> {
    return four_x{{ j }}(start, elements){{ " * four_norm" ~ j ~ "(0u, elements)" if job.norm else "" }};
}

fn head_quad{{ j }}(start: u32, first: u32, token: u32, scale: f32) -> vec4<f32> {
    let elements = four_from(first);
    var quad = weighted{{ j }}(start, elements);
{% if job.rope %}
    const PAIRS = {{ job.rope.pairs }}u;
    // Before the first that turns, these wrap to large numbers.
    let turning = elements - {{ job.rope.first }}u;
{% if job.rope.adjacent %}
    let pairs = min(turning / 2u, vec4(PAIRS - 1u));
    let partners = quad.yxwz * vec4(-1.0, 1.0, -1.0, 1.0);
{% else %}
    let pairs = turning % PAIRS;
    let others = weighted{{ j }}(start, {{ job.rope.first }}u + (turning + PAIRS) % (2u * PAIRS));
    let partners = select(others, -others, turning < vec4(PAIRS));
{% endif %}
    // A frequency is a fraction of a turn in 32 bits, so that the product wraps exactly and sin and cos
    // get the small argument that GPUs compute well.
{% if job.rope.axes %}
    // Each pair's axis follows the frequencies.
    let position = vec4({% for i in range(4) %}step_data[token + 4u + frequencies{{ j }}[PAIRS + pairs[{{ i }}]]], {% endfor %});
{% else %}
    let position = step_data[token + 1u];
{% endif %}
    let turns = position * vec4({% for i in range(4) %}frequencies{{ j }}[pairs[{{ i }}]], {% endfor %});
    let angles = vec4<f32>(bitcast<vec4<i32>>(turns)) * (6.283185307179586 / 4294967296.0);
    quad = select(quad, fma(quad, cos(angles), partners * sin(angles)) * {{ job.rope.scale }}, turning < vec4(2u * PAIRS));
{% endif %}
    return {{ "quad * scale" if job.to in ["tensor", "queries"] else "within_f16(quad * scale)" }};
}
{% endfor %}

{#- Opens a loop over this thread's octets of its head, if `job`, number `j`, is its team's. #}
{% macro each_octet(j, job) %}
    for (var octet = thread % TEAM; job == {{ j }}u && octet < {{ (job.head_dim + 7) // 8 }}u; octet += TEAM) {
        let start = {{ row_start(job.x, "row") }} + head * {{ job.head_dim }}u;
{% endmacro %}

{% macro finished_octet(j) %}
        let low = head_quad{{ j }}(start, 8u * octet, token, scale);
        let high = head_quad{{ j }}(start, 8u * octet + 4u, token, scale);
{% endmacro %}

// Every thread must call it.
fn do_head_job(thread: u32, job: u32, head: u32, row: u32) {
    let team = thread / TEAM;
{% if jobs[0].to == "keys" and cache.source %}
    // Nothing rotates a source's rows, so they need no token.
    let token = 0u;
    let position = row;
    let page = step_data[SOURCE_SLOT] * {{ cache.ring }}u + row / PAGE;
{% else %}
    let token = token_at(row);
    let position = step_data[token + 1u];
    let page = {{ "unit_of(step_data[token + 3u], position / PAGE)" if cache and cache.ring else "step_data[token + 2u]" }};
{% endif %}
    var scale = 1.0;
{% if jobs | selectattr("norm") | list %}
    var squares = 0.0;
{% for job in jobs %}
{% if job.norm %}
{{ each_octet(loop.index0, job) }}
        for (var first = 8u * octet; first < 8u * octet + 8u; first += 4u) {
            let quad = within(four_x{{ loop.index0 }}(start, four_from(first)), first, {{ job.head_dim }}u, 0.0);
            squares = add_products(squares, quad, quad);
        }
    }
{% endif %}
{% endfor %}
    head_squares[thread] = squares;
    workgroupBarrier();
    squares = 0.0;
    for (var i = 0u; i < {{ bound(16) }}; i++) {
        squares += head_squares[team * TEAM + i];
    }
{% for job in jobs %}
{% if job.norm %}
    if job == {{ loop.index0 }}u {
        scale = inverseSqrt(fma(squares, 1.0 / {{ job.head_dim }}.0, {{ job.norm }}));
    }
{% endif %}
{% endfor %}
{% endif %}
{% if quantizes %}
{% for job in jobs if job.to in ["keys", "values"] %}
{{ each_octet(loop.index0, job) }}
{{ finished_octet(loop.index0) }}
        let peaks = max(bitcast<vec4<u32>>(low) & vec4(0x7fffffffu), bitcast<vec4<u32>>(high) & vec4(0x7fffffffu));
        octet_peaks[team][octet] = max(max(peaks.x, peaks.y), max(peaks.z, peaks.w));
    }
{% endfor %}
    workgroupBarrier();
{% endif %}
{% for job in jobs %}
{% set j = loop.index0 %}
{{ each_octet(j, job) }}
{{ finished_octet(j) }}
{% if job.to == "queries" %}
        queries[2u * (team * KEY_OCTETS + octet)] = low;
        queries[2u * (team * KEY_OCTETS + octet) + 1u] = high;
{% elif job.to == "tensor" %}
        let to = {{ row_start(job.out, "row") }} + head * {{ job.head_dim }}u + 8u * octet;
{% for i in range(0, 8, 4 if job.aligned else 1) %}
        if 8u * octet + {{ i }}u < {{ job.head_dim }}u {
            out{{ j }}[(to + {{ i }}u) / {{ 4 if job.aligned else 1 }}u] = {{ "low" if i < 4 else "high" }}{{ "" if job.aligned else "[" ~ i % 4 ~ "]" }};
        }
{% endfor %}
{% else %}
        let slab = slab_of(page, head);
        let place = octet_in_{{ job.to }}(slab, position % PAGE, octet);
{% if quantizes %}
        let step = step_of(team, octet / 4u, {{ job.head_dim // 8 }}u);
        {{ job.to }}[place] = vec2(to_codes(low, step), to_codes(high, step));
        if octet % 16u == 0u {
            let steps = vec4({% for i in range(4) %}step_of(team, octet / 4u + {{ i }}u, {{ job.head_dim // 8 }}u), {% endfor %});
            {{ job.to }}[steps_in_{{ job.to }}(slab, position % PAGE, octet)] = pack_halves(steps);
        }
{% else %}
        {{ job.to }}[place] = vec4(pack_halves(low), pack_halves(high));
{% endif %}
{% endif %}
    }
{% endfor %}
}
{% endif %}
