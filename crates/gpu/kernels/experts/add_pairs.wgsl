// Adds up what a row's experts made of it, each times its weight, with four columns for each thread.
{{ bind("routes", "vec2<f32>") }}
{{ bind("results", "vec4<f32>") }}
{% if residual %}
{{ bind_quads("residual", residual, columns) }}
{% endif %}
{{ bind("out", "vec4<f32>") }}
const QUADS = {{ columns // 4 }}u;

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = {{ numbered("group.x") }};
    let quad = group.y * {{ threads }}u + thread;
    if quad >= QUADS {
        return;
    }
    var sum = vec4(0.0);
    for (var choice = 0u; choice < {{ bound(choices) }}; choice++) {
        let pair = row * {{ choices }}u + choice;
        sum += routes[pair].y * results[pair * QUADS + quad];
    }
    out[row * QUADS + quad] = sum{{ " + load_residual(row, 4u * quad)" if residual else "" }};
}
