// Takes 32 columns of one head's matrix through a segment's tokens. Columns do not affect each other, so the
// matrix stays in registers, four threads to a column. Tokens reach workgroup memory a batch at a time, while the
// next batch is on its way.
{% set own = size // 16 %}
{% set batch = 8 if small_groups else 16 %}
{% set loads = size * batch // (2 * threads) %}
const BATCH = {{ batch }}u;
const LOADERS = THREADS / BATCH;
{{ bind("prepared", "vec4<f32>") }}
{{ bind("matrices", "f32") }}
{{ bind("reads", "f32") }}

// Each token's query and then its key.
var<workgroup> staged: array<vec4<f32>, BATCH * 2u * QUADS>;
var<workgroup> staged_values: array<f32, BATCH * 32u>;
var<workgroup> staged_gates: array<vec4<f32>, BATCH>;
{% if not subgroups %}
// Two sets, used in turn.
var<workgroup> shares: array<array<vec2<f32>, THREADS>, 2>;
{% endif %}

{#- Loads this thread's part of the batch that starts at `first`. LOADERS threads share a token. #}
{% macro fetch(declare, first) %}
    let source = (segment.first_row + min({{ first }} + thread / LOADERS, segment.len - 1u)) * PREPARED_QUADS;
{% for i in range(loads) %}
    let quad{{ i }} = {{ i }}u * LOADERS + thread % LOADERS;
    {{ declare }}next{{ i }} = prepared[source + (quad{{ i }} / QUADS * KEY_HEADS + key_head) * QUADS + quad{{ i }} % QUADS];
{% endfor %}
    {{ declare }}next_values = prepared[source + (2u * KEY_HEADS + head) * QUADS + 8u * me.group.z + thread % 8u];
    {{ declare }}next_gates = prepared[source + CHANNEL_QUADS + head];
{% endmacro %}

@compute @workgroup_size(THREADS)
fn main(me: Invocation) {
    let thread = thread_index(me);
    let segment = segment_at(step_data[step_data[SEGMENTS_AT] + me.group.x]);
    let head = me.group.y;
    let key_head = key_head_of(head);
    let lane = thread % 4u;
    let column = 32u * me.group.z + thread / 4u;
    let start = ((segment.slot * HEADS + head) * SIZE + 4u * lane) * SIZE + column;
{% for i in range(own) %}
    var entries{{ i }} = vec4({% for e in range(4) %}matrices[start + {{ 16 * i + e }}u * SIZE], {% endfor %});
    entries{{ i }} = select(entries{{ i }}, vec4(0.0), segment.position == 0u);
{% endfor %}
{{ fetch("var ", "0u") }}

    for (var first = 0u; first < segment.len; first += BATCH) {
        workgroupBarrier();
{% for i in range(loads) %}
        staged[thread / LOADERS * 2u * QUADS + {{ i }}u * LOADERS + thread % LOADERS] = next{{ i }};
{% endfor %}
        if thread % LOADERS < 8u {
{% for e in range(4) %}
            staged_values[thread / LOADERS * 32u + thread % 8u * 4u + {{ e }}u] = next_values[{{ e }}];
{% endfor %}
        }
        if thread % LOADERS == 0u {
            staged_gates[thread / LOADERS] = next_gates;
        }
        workgroupBarrier();
{{ fetch("", "first + BATCH") }}

        for (var token = 0u; token < min(BATCH, segment.len - first); token++) {
            var keyed = vec4(0.0);
            var queried = vec4(0.0);
{% for i in range(own) %}
            let k{{ i }} = staged[(2u * token + 1u) * QUADS + {{ 4 * i }}u + lane];
            keyed = fma(entries{{ i }}, k{{ i }}, keyed);
            queried = fma(entries{{ i }}, staged[2u * token * QUADS + {{ 4 * i }}u + lane], queried);
{% endfor %}
            let token_gates = staged_gates[token];
            let value = staged_values[32u * token + thread / 4u];
            var sums = vec2(total(keyed), total(queried));
{% if subgroups %}
            sums += subgroupShuffleXor(sums, 1u);
            sums += subgroupShuffleXor(sums, 2u);
{% else %}
            shares[token % 2u][thread] = sums;
            workgroupBarrier();
            sums = vec2(0.0){% for other in range(4) %} + shares[token % 2u][thread - lane + {{ other }}u]{% endfor %};
{% endif %}
            let change = (value - token_gates.x * sums.x) * token_gates.y;
{% for i in range(own) %}
            entries{{ i }} = fma(k{{ i }}, vec4(change), entries{{ i }} * token_gates.x);
{% endfor %}
            if lane == 0u {
                let at = ((segment.first_row + first + token) * HEADS + head) * SIZE + column;
                reads[at] = fma(token_gates.z, change, token_gates.x * sums.y);
            }
        }
    }
{% for i in range(own) %}
{% for e in range(4) %}
    matrices[start + {{ 16 * i + e }}u * SIZE] = entries{{ i }}[{{ e }}];
{% endfor %}
{% endfor %}
}
