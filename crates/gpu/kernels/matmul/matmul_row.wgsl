// Product in f32 for one row of `a`, where a tile of many rows would be mostly idle. Each of 8 quads of
// columns has 32 threads, which share out k. Neighbouring threads read neighbouring elements of `b`.
var<workgroup> partial: array<vec4<f32>, 256>;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let place = place_of({{ numbered("group.x") }});
    let quad = {{ "thread / 32u" if b.along_k else "thread % 8u" }};
    let share = {{ "thread % 32u" if b.along_k else "thread / 8u" }};
    let column = place.b + 4u * quad;
    var sums = vec4(0.0);
    for (var k = 4u * share; k < p.k; k += DEPTH) {
        let row = fetch_a(place.batch, place.a, k);
{% if b.along_k %}
        sums += row * mat4x4({% for i in range(4) %}fetch_b(place.batch, column + {{ i }}u, k), {% endfor %});
{% else %}
        sums += mat4x4({% for i in range(4) %}fetch_b(place.batch, k + {{ i }}u, column), {% endfor %}) * row;
{% endif %}
    }
    partial[8u * share + quad] = sums;
    workgroupBarrier();
    if thread < 8u {
        sums = vec4(0.0);
        for (var other = 0u; other < {{ bound(32) }}; other++) {
            sums += partial[8u * other + thread];
        }
        finish(place.batch, place.a, place.b + 4u * thread, sums);
    }
}
