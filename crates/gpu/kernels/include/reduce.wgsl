// Reductions over a workgroup of `THREADS`, a multiple of 64. Every thread must call them.
const THREADS = {{ threads }}u;

struct Invocation {
    @builtin(workgroup_id) group: vec3<u32>,
{% if subgroups %}
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_invocation_id) lane: u32,
    @builtin(subgroup_size) width: u32,
{% else %}
    @builtin(local_invocation_index) index: u32,
{% endif %}
}

// Neighbouring indices share a subgroup, which the built-in index does not promise.
fn thread_index(me: Invocation) -> u32 {
    return {{ "me.subgroup * me.width + me.lane" if subgroups else "me.index" }};
}

var<workgroup> reduced: array<f32, {{ threads // 4 if subgroups else threads + 16 }}>;

{% for name, combine, across in [("sum", "add", "subgroupAdd"), ("max", "max", "subgroupMax")] %}
fn workgroup_{{ name }}(me: Invocation, value: f32) -> f32 {
{% if subgroups %}
    let part = {{ across }}(value);
    if me.lane == 0u {
        reduced[me.subgroup] = part;
    }
    let first = 0u;
    let count = THREADS / me.width;
{% else %}
    reduced[me.index] = value;
    workgroupBarrier();
    if me.index < 16u {
        var part = value;
        for (var i = 16u; i < {{ bound(threads) }}; i += 16u) {
            part = {{ combine }}(part, reduced[me.index + i]);
        }
        reduced[THREADS + me.index] = part;
    }
    let first = THREADS;
    let count = {{ bound(16) }};
{% endif %}
    workgroupBarrier();
    var result = reduced[first];
    for (var i = 1u; i < count; i++) {
        result = {{ combine }}(result, reduced[first + i]);
    }
    workgroupBarrier();
    return result;
}
{% endfor %}

fn add(a: f32, b: f32) -> f32 {
    return a + b;
}
