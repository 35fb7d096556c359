// What happens to heads between their projection and attention: an optional norm, an optional
// rotation, then a store to an activation or to the cache. Up to three tensors share a dispatch, and
// each workgroup takes one head of one token.

// A frequency is a fraction of a turn in 32 bits, so that the product wraps exactly and sin and cos
// get the small argument that GPUs compute well.
fn turn(position: u32, frequency: u32) -> vec2<f32> {
    let angle = f32(bitcast<i32>(position * frequency)) * (6.283185307179586 / 4294967296.0);
    return vec2(cos(angle), sin(angle));
}

{% for job in jobs %}
{% set j = loop.index0 %}
{{ bind("x" ~ j, "f32") }}
{{ bind("out" ~ j, "f32" if job.out else "u32") }}
{% if job.norm %}
{{ bind("norm" ~ j, "f32") }}
{% endif %}
{% if job.rope %}
{{ bind("frequencies" ~ j, "u32") }}
{% endif %}

fn weighted{{ j }}(start: u32, i: u32) -> f32 {
    return x{{ j }}[start + i]{{ " * norm" ~ j ~ "[i]" if job.norm else "" }};
}

fn element{{ j }}(start: u32, i: u32, position: u32) -> f32 {
    let value = weighted{{ j }}(start, i);
{% if job.rope %}
    if i < {{ 2 * job.rope.pairs }}u {
{% if job.rope.adjacent %}
        let pair = i / 2u;
        let partner = i ^ 1u;
{% else %}
        let pair = i % {{ job.rope.pairs }}u;
        let partner = (i + {{ job.rope.pairs }}u) % {{ 2 * job.rope.pairs }}u;
{% endif %}
        let rotation = turn(position, frequencies{{ j }}[pair]) * {{ job.rope.scale }};
        return value * rotation.x + weighted{{ j }}(start, partner) * select(rotation.y, -rotation.y, i < partner);
    }
{% endif %}
    return value;
}

fn job{{ j }}(me: Invocation, head: u32) {
    const HEAD = {{ job.head_dim }}u;
    let token = step_data[TOKENS_AT] + 3u * me.group.x;
    let position = step_data[token + 1u];
    let start = {{ row_start(job.x, "me.group.x") }} + head * HEAD;
{% if job.norm %}
    var squares = 0.0;
    for (var i = thread_index(me); i < HEAD; i += THREADS) {
        squares += x{{ j }}[start + i] * x{{ j }}[start + i];
    }
    let scale = inverseSqrt(workgroup_sum(me, squares) / f32(HEAD) + {{ job.norm.eps }});
{% else %}
    let scale = 1.0;
{% endif %}
{% if job.out %}
    for (var i = thread_index(me); i < HEAD; i += THREADS) {
        out{{ j }}[{{ row_start(job.out, "me.group.x") }} + head * HEAD + i] = scale * element{{ j }}(start, i, position);
    }
{% else %}
    let slot = (step_data[token + 2u] * {{ job.heads }}u + head) * PAGE + position % PAGE;
    for (var i = 2u * thread_index(me); i < HEAD; i += 2u * THREADS) {
        let pair = scale * vec2(element{{ j }}(start, i, position), element{{ j }}(start, i + 1u, position));
        out{{ j }}[slot * (HEAD / 2u) + i / 2u] = pack2x16float(clamp(pair, vec2(-65504.0), vec2(65504.0)));
    }
{% endif %}
}
{% endfor %}

@compute @workgroup_size(THREADS)
fn main(me: Invocation) {
{% for job in jobs %}
    {{ "} else " if not loop.first else "" }}if me.group.y < {{ job.first_head + job.heads }}u {
        job{{ loop.index0 }}(me, me.group.y - {{ job.first_head }}u);
{% endfor %}
    }
}
