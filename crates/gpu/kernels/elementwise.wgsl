// Copies, row selection and arithmetic: a thread for each element of the result.
{{ bind("a", "f32") }}
{% if "b" in bindings %}
{{ bind("b", "f32") }}
{% endif %}
{{ bind("out", "f32") }}

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = group.x;
    let column = group.y * {{ threads }}u + thread;
    if column >= {{ columns }}u {
        return;
    }
{% if op == "copy" %}
    let value = a[{{ row_start(a, "row") }}{% for axis in axes %} + column / {{ axis.dense }}u % {{ axis.size }}u * {{ axis.stride }}u{% endfor %}];
{% elif op == "select_outputs" %}
    let value = a[{{ row_start(a, "step_data[step_data[OUTPUTS_AT] + row]") }} + column];
{% else %}
    let left = a[{{ row_start(a, "row") }} + column];
    let right = b[{{ row_start(b, "row") }} + column];
{% if op == "add" %}
    let value = left + right;
{% elif op == "mul" %}
    let value = left * right;
{% else %}
    let value = {{ op }}(left) * right;
{% endif %}
{% endif %}
    out[{{ row_start(out, "row") }} + column] = value;
}
