{#- Access to activations. It follows the prelude in every kernel.

An array is a tensor of F32, F16 or BF16 whose place comes with each dispatch, so that one kernel serves
all shapes. `lower/array.rs` is the other side. It is a set of vectors, each found by three outer
coordinates, whose elements lie a step apart. `tensor(array)` declares

  start_NAME(at)                                where the vector at these coordinates starts
  read_NAME(start, column, columns)             four elements from a multiple of 4; past the end, some others
  write_NAME(start, column, columns, values)    those of four that lie before the end

Unless the array moves in `quads`, it also has `one_NAME(index)` or `put_NAME(index, value)`.
The type BITS16 stands for either 16-bit type where bits are only moved. #}

fn widen_bf16(words: vec2<u32>) -> vec4<f32> {
    return bitcast<vec4<f32>>(vec4(words.x << 16u, words.x & 0xffff0000u, words.y << 16u, words.y & 0xffff0000u));
}

{#- Declares `narrow_NAME`: two values as a word of a 16-bit type. #}
{% macro narrower(name, type) %}
fn narrow_{{ name }}(values: vec2<f32>) -> u32 {
{% if type == "F16" %}
    return pack2x16float(values);
{% else %}
    var bits = bitcast<vec2<u32>>(values);
{% if type == "BF16" %}
    // To the nearest, and to even in a tie. A NaN must not carry over into infinity or zero.
    let rounded = bits + vec2(0x7fffu) + ((bits >> vec2(16u)) & vec2(1u));
    bits = select(rounded, bits | vec2(0x00400000u), (bits & vec2(0x7fffffffu)) > vec2(0x7f800000u));
{% endif %}
    return (bits.x >> 16u) | (bits.y & 0xffff0000u);
{% endif %}
}
{% endmacro %}

{% macro quad_access(name, type, output) %}
{{ bind(name, "vec4<f32>" if type == "F32" else "vec2<u32>") }}
{% if output %}
fn write_{{ name }}(start: u32, column: u32, columns: u32, values: vec4<f32>) {
    if column < columns {
        {{ name }}[(start + column) / 4u] = {% if type == "F32" %}values{% else %}vec2(narrow_{{ name }}(values.xy), narrow_{{ name }}(values.zw)){% endif %};
    }
}
{% else %}
fn read_{{ name }}(start: u32, column: u32, columns: u32) -> vec4<f32> {
    return {{ "" if type == "F32" else "unpack_halves" if type == "F16" else "widen_bf16" }}({{ name }}[(start + min(column, columns - 4u)) / 4u]);
}
{% endif %}
{% endmacro %}

{% macro element_reads(name, type, strides) %}
{{ bind(name, "f32" if type == "F32" else "u32") }}
fn one_{{ name }}(index: u32) -> f32 {
{% if type == "F32" %}
    return {{ name }}[index];
{% else %}
    let bits = {{ name }}[index / 2u] >> (index % 2u * 16u);
    return {{ "unpack2x16float(bits).x" if type == "F16" else "bitcast<f32>(bits << 16u)" }};
{% endif %}
}
fn read_{{ name }}(start: u32, column: u32, columns: u32) -> vec4<f32> {
    let at = start + min(four_from(column), vec4(columns - 1u)) * p.{{ strides }}_step;
    return vec4(one_{{ name }}(at.x), one_{{ name }}(at.y), one_{{ name }}(at.z), one_{{ name }}(at.w));
}
{% endmacro %}

{% macro element_writes(name, type) %}
{% set shares_words = type != "F32" and not needs_matrices %}
{{ bind(name, "f32" if type == "F32" else "atomic<u32>" if shares_words else "f16") }}
fn put_{{ name }}(index: u32, value: f32) {
{% if shares_words %}
    // The word's other half may be another thread's, so only this half's bits are flipped.
    let changes = atomicLoad(&{{ name }}[index / 2u]) ^ narrow_{{ name }}(vec2(value));
    atomicXor(&{{ name }}[index / 2u], changes & (0xffffu << (index % 2u * 16u)));
{% else %}
    {{ name }}[index] = {{ "value" if type == "F32" else "bitcast<vec2<f16>>(narrow_" ~ name ~ "(vec2(value))).x" }};
{% endif %}
}
fn write_{{ name }}(start: u32, column: u32, columns: u32, values: vec4<f32>) {
    for (var i = 0u; i < 4u && column + i < columns; i++) {
        let index = start + (column + i) * p.{{ name }}_step;
{% if shares_words %}
        if p.{{ name }}_step == 1u && index % 2u == 0u && i < 3u && column + i + 1u < columns {
            atomicStore(&{{ name }}[index / 2u], narrow_{{ name }}(vec2(values[i], values[i + 1u])));
            i++;
            continue;
        }
{% endif %}
        put_{{ name }}(index, values[i]);
    }
}
{% endmacro %}

{% macro starter(name, strides) %}
fn start_{{ name }}(at: vec3<u32>) -> u32 {
    return p.{{ name }}_offset + at.x * p.{{ strides }}_0 + at.y * p.{{ strides }}_1 + at.z * p.{{ strides }}_2;
}
{% endmacro %}

{% macro tensor(array) %}
{% set strides = "out" if array.like_out else array.name %}
{{ starter(array.name, strides) }}
{% if array.output and array.type != "F32" %}
{{ narrower(array.name, array.type) }}
{% endif %}
{% if array.quads %}
{{ quad_access(array.name, array.type, array.output) }}
{% elif array.output %}
{{ element_writes(array.name, array.type) }}
{% else %}
{{ element_reads(array.name, array.type, strides) }}
{% endif %}
{% endmacro %}

{#- A function of the operands `x`, `y` and `z`. #}
{% macro elementwise(function, amount, activate) %}{{ {
    "copy": "x",
    "scale": amount ~ " * x",
    "activate": activate ~ "(x)",
    "gate": activate ~ "(x) * y",
    "add": "x + y",
    "mul": "x * y",
    "add_scaled": "x + " ~ amount ~ " * y",
    "add_product": "x + y * z",
    "rsqrt": "inverseSqrt(abs(x) + " ~ amount ~ ")",
    "clamp": "select(select(x, y, x < y), z, select(x, y, x < y) > z)",
}[function] }}{% endmacro %}

{% set epilogue_operands = ["operand0", "operand1", "operand2"] | select("in", bindings) | list %}

{#- Declares `epilogue`, if the kernel has one: the elementwise nodes that are fused after it. #}
{% macro declare_epilogue() %}
{% if epilogue %}
{% for stage in epilogue %}
{{ activation(stage.activation, "vec4<f32>", "activate" ~ loop.index, stage.amount) if stage.activation else "" }}
{{ narrower("stage" ~ loop.index, stage.rounding) if stage.rounding != "F32" else "" }}
{% endfor %}
fn epilogue(result: vec4<f32>{% for name in epilogue_operands %}, {{ name }}: vec4<f32>{% endfor %}) -> vec4<f32> {
    var value = result;
{% for stage in epilogue %}
{% if stage.rounding != "F32" %}
    // Without a zero that it cannot see, NVIDIA's compiler drops a rounding to f16 that is widened at once.
    value = {{ "unpack_halves" if stage.rounding == "F16" else "widen_bf16" }}(vec2(narrow_stage{{ loop.index }}(value.xy), narrow_stage{{ loop.index }}(value.zw)) | vec2(p.first_group >> 31u));
{% endif %}
    {
{% for operand in stage.operands %}
        let {{ "xyz"[loop.index0] }} = {{ operand }};
{% endfor %}
        value = {{ elementwise(stage.function, stage.amount, "activate" ~ loop.index) }};
    }
{% endfor %}
    return value;
}
{% endif %}
{% endmacro %}

{#- Four `values` after any epilogue. They are for `column` of the vector `at`, which ends at `columns`. #}
{% macro finished(values, columns) %}
{%- if epilogue -%}
epilogue({{ values }}{% for name in epilogue_operands %}, read_{{ name }}(start_{{ name }}(at), column, {{ columns }}){% endfor %})
{%- else -%}
{{ values }}
{%- endif -%}
{% endmacro %}

{#- Declares all of `arrays`, and `locate`: the outer coordinates of a vector, from its number. #}
{% macro walk() %}
{% for array in arrays %}
{{ tensor(array) }}
{% endfor %}
{{ declare_epilogue() }}
fn locate(vector: u32) -> vec3<u32> {
    if vector < p.size_2 {
        return vec3(0u, 0u, vector);
    }
    let rest = vector / p.size_2;
    return vec3(rest / p.size_1, rest % p.size_1, vector % p.size_2);
}
{% endmacro %}

fn four_from(first: u32) -> vec4<u32> {
    return first + vec4(0u, 1u, 2u, 3u);
}

// `values`, with `filler` in the columns past the end.
fn within(values: vec4<f32>, column: u32, columns: u32, filler: f32) -> vec4<f32> {
    return select(vec4(filler), values, four_from(column) < vec4(columns));
}

{#- Where a row of an F32 activation starts, when its place is baked into the kernel. #}
{% macro row_start(operand, row) %}({{ operand.offset }}u + ({{ row }}) * {{ operand.stride }}u){% endmacro %}

{#- For a row of a product of experts, its pair and the vector of input that it multiplies. See `experts.wgsl`. #}
{% macro pair_of(row) %}{{ row if not experts or experts.form != "grouped" else "((" ~ row ~ ") * CHOICES + expert)" if experts.fixed else "pairs[" ~ row ~ "]" }}{% endmacro %}
{% macro input_of(row) %}{{ pair_of(row) }}{{ " / CHOICES" if experts and experts.share_input else "" }}{% endmacro %}

{#- Declares an activation, baked in or an array, and `load_NAME(row, column)`: four columns from a
multiple of 4, zero past the end. #}
{% macro bind_quads(name, operand, columns) %}
{% if operand.type %}
{{ tensor(operand) }}
fn load_{{ name }}(row: u32, column: u32) -> vec4<f32> {
    return within(read_{{ name }}(start_{{ name }}(vec3(0u, 0u, row)), column, {{ columns }}u), column, {{ columns }}u, 0.0);
}
{% else %}
{% set aligned = operand.offset % 4 == 0 and operand.stride % 4 == 0 and columns % 4 == 0 %}
{{ bind(name, "vec4<f32>" if aligned else "f32") }}
fn load_{{ name }}(row: u32, column: u32) -> vec4<f32> {
    let start = {{ row_start(operand, input_of("row") if name == "x" else "row") }};
{% if aligned and columns % 32 == 0 %}
    // No caller looks past the last unit of 32.
    return {{ name }}[(start + column) / 4u];
{% elif aligned %}
    return select(vec4(0.0), {{ name }}[(start + min(column, {{ columns - 4 }}u)) / 4u], column < {{ columns }}u);
{% else %}
    let columns = four_from(column);
    let at = start + min(columns, vec4({{ columns - 1 }}u));
    let values = vec4({{ name }}[at.x], {{ name }}[at.y], {{ name }}[at.z], {{ name }}[at.w]);
    return select(vec4(0.0), values, columns < vec4({{ columns }}u));
{% endif %}
}
{% endif %}
{% endmacro %}
