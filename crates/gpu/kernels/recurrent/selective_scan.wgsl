// Takes ROWS rows of one head's matrix through a segment's tokens. The matrix stays in registers, LANES threads to a
// row. No result feeds back into it, so the sums across those threads wait for the end of a batch of tokens.
{% set own = state_size // 32 %}
const ROWS = 16u;
const LANES = 8u;
const BATCH = 8u;
const QUADS = {{ state_size // 4 }}u;
const WIDTH = {{ heads * head_dim }}u;
{{ activation("silu", "f32") }}
{{ bind_quads("xbc", xbc, heads * head_dim + 2 * groups * state_size) }}
{{ bind("z", "f32") }}
{{ bind("dt", "f32") }}
// Each head's rate, bias and skip.
{{ bind("weights", "vec4<f32>") }}
{{ bind("matrices", "vec4<f32>") }}
{{ bind("out", "f32") }}

// Each token's `b` and then its `c`.
var<workgroup> staged: array<vec4<f32>, BATCH * 2u * QUADS>;
// For each token and row: the decay, and what multiplies `b`.
var<workgroup> factors: array<vec2<f32>, BATCH * ROWS>;
var<workgroup> partial: array<array<f32, LANES + 1u>, BATCH * ROWS>;

@compute @workgroup_size(ROWS * LANES)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let segment = segment_at(step_data[step_data[SEGMENTS_AT] + group.x]);
    let head = group.y * ROWS / {{ head_dim }}u;
    let own = weights[head];
    let lane = thread % LANES;
    let start = (segment.slot * WIDTH + group.y * ROWS + thread / LANES) * QUADS + lane;
{% for i in range(own) %}
    var entries{{ i }} = select(matrices[start + {{ i }}u * LANES], vec4(0.0), segment.position == 0u);
{% endfor %}
    // Outside the scan itself, a thread has one row of one token.
    let token = thread / ROWS;
    let column = group.y * ROWS + thread % ROWS;
    let b_at = WIDTH + head / {{ heads // groups }}u * 4u * QUADS;

    for (var first = 0u; first < segment.len; first += BATCH) {
        let row = segment.first_row + min(first + token, segment.len - 1u);
        let x = load_xbc(row, column / 4u * 4u)[column % 4u];
        let gate = z[{{ row_start(z, "row") }} + column];
        let step = softplus(dt[{{ row_start(dt, "row") }} + head] + own.y);
{% for i in range(own) %}
        let quad{{ i }} = {{ i }}u * ROWS + thread % ROWS;
        staged[token * 2u * QUADS + quad{{ i }}] = load_xbc(row, b_at + 4u * (quad{{ i }} / QUADS * {{ groups }}u * QUADS + quad{{ i }} % QUADS));
{% endfor %}
        factors[thread] = vec2(decays(vec4(own.x * step)).x, step * x);
        workgroupBarrier();

        for (var at = 0u; at < min(BATCH, segment.len - first); at++) {
            let both = factors[at * ROWS + thread / LANES];
            var read = vec4(0.0);
{% for i in range(own) %}
            entries{{ i }} = fma(entries{{ i }}, both.xxxx, staged[2u * at * QUADS + {{ i }}u * LANES + lane] * both.y);
            read = fma(entries{{ i }}, staged[(2u * at + 1u) * QUADS + {{ i }}u * LANES + lane], read);
{% endfor %}
            partial[at * ROWS + thread / LANES][lane] = total(read);
        }
        workgroupBarrier();

        if first + token < segment.len {
            var sum = own.z * x;
            for (var other = 0u; other < {{ bound(8) }}; other++) {
                sum += partial[thread][other];
            }
            out[row * WIDTH + column] = sum * activate(gate);
        }
    }
{% for i in range(own) %}
    matrices[start + {{ i }}u * LANES] = entries{{ i }};
{% endfor %}
}
