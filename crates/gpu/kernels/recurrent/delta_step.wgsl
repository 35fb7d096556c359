// The whole rule for one head of a token that is alone in its segment. A thread keeps a quad of columns of one of
// eight bands of rows, so the matrix is read and written once. The result follows from the old matrix too:
// q · S' = decay * q · S + (q · k) * change.
{% set band_quads = size // 32 %}
{{ bind("matrices", "vec4<f32>") }}
// The query, the key and the value.
var<workgroup> mixed: array<vec4<f32>, 3u * QUADS>;
var<workgroup> by_key: array<vec4<f32>, 8u * QUADS>;
var<workgroup> by_query: array<vec4<f32>, 8u * QUADS>;
// A band's share of q · q, k · k and q · k.
var<workgroup> products: array<vec3<f32>, 8>;

@compute @workgroup_size(8u * QUADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = group.x;
    let head = group.y;
    let segment = segment_of_token(row);
    let quad = thread % QUADS;
    let band = thread / QUADS;
    let start = ((segment.slot * HEADS + head) * SIZE + band * (SIZE / 8u)) * QUADS + quad;
{% for r in range(size // 8) %}
    let stored{{ r }} = matrices[start + {{ r }}u * QUADS];
{% endfor %}
    let gate = gate_of(row, head, quad);
    let head_gates = gates(row, head);
    if band < 3u {
        let channel = select(band * KEY_HEADS + key_head_of(head), 2u * KEY_HEADS + head, band == 2u) * QUADS + quad;
        mixed[thread] = convolved(segment, 0u, channel);
{% if convolution %}
        // Heads that share a key head store the same bits, in a place that none of them reads.
        remember(segment, 0u, channel);
{% endif %}
    }
    workgroupBarrier();

    var keyed = vec4(0.0);
    var queried = vec4(0.0);
    var dots = vec3(0.0);
{% for i in range(band_quads) %}
    let q{{ i }} = mixed[band * {{ band_quads }}u + {{ i }}u];
    let k{{ i }} = mixed[QUADS + band * {{ band_quads }}u + {{ i }}u];
    dots += vec3(dot(q{{ i }}, q{{ i }}), dot(k{{ i }}, k{{ i }}), dot(q{{ i }}, k{{ i }}));
{% for e in range(4) %}
    let old{{ 4 * i + e }} = select(stored{{ 4 * i + e }} * head_gates.x, vec4(0.0), segment.position == 0u);
    keyed = fma(old{{ 4 * i + e }}, vec4(k{{ i }}[{{ e }}]), keyed);
    queried = fma(old{{ 4 * i + e }}, vec4(q{{ i }}[{{ e }}]), queried);
{% endfor %}
{% endfor %}
    by_key[thread] = keyed;
    by_query[thread] = queried;
    if quad == 0u {
        products[band] = dots;
    }
    workgroupBarrier();

    keyed = vec4(0.0);
    queried = vec4(0.0);
    dots = vec3(0.0);
    for (var other = 0u; other < {{ bound(8) }}; other++) {
        keyed += by_key[other * QUADS + quad];
        queried += by_query[other * QUADS + quad];
        dots += products[other];
    }
    let factors = unit_factors(dots.xy);
    let change = (mixed[2u * QUADS + quad] - keyed * factors.y) * (head_gates.y * factors.y);
{% for r in range(size // 8) %}
    matrices[start + {{ r }}u * QUADS] = fma(change, vec4(k{{ r // 4 }}[{{ r % 4 }}]), old{{ r }});
{% endfor %}
    put_normalised(thread, row, head, fma(change, vec4(dots.z), queried) * factors.x, gate, band == 0u);
}
