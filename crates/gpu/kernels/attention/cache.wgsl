{#- The layout of KV pools; `footprint.rs` has its size. A pool is a slab for each KV head of each page, and a
slab is PAGE vectors: f16, or else bytes of 128 more than each code. Those are followed by each
vector's f16 steps, one for 32 codes, padded to a multiple of four. A latent cache has only a pool of keys. #}
{% if cache %}
{% for name, part, size in [("keys", "KEY", cache.key_dim), ("values", "VALUE", cache.value_dim)] %}
const {{ part }}_SIZE = {{ size }}u;
const {{ part }}_OCTETS = {{ size // 8 }}u;
const {{ part }}_STEP_QUADS = {{ (size + 127) // 128 if cache.quantized else 0 }}u;
const {{ part }}_SLAB = PAGE * ({{ part }}_OCTETS + {{ part }}_STEP_QUADS);
{% set start = "slab" if size == cache.key_dim else "slab / KEY_SLAB * VALUE_SLAB" %}

fn octet_in_{{ name }}(slab: u32, token: u32, octet: u32) -> u32 {
    return {{ start }} + token * {{ part }}_OCTETS + octet;
}

fn steps_in_{{ name }}(slab: u32, token: u32, octet: u32) -> u32 {
    return {{ start }} + PAGE * {{ part }}_OCTETS + token * {{ part }}_STEP_QUADS + octet / 16u;
}
{% endfor %}

// Where in the pool a sequence has its `page`.
fn unit_of(pages_at: u32, page: u32) -> u32 {
{% if cache.ring %}
    return segment_at(pages_at).slot * {{ cache.ring }}u + page % {{ cache.ring }}u;
{% else %}
    return step_data[pages_at + page];
{% endif %}
}

// Where a slab of keys starts, in octets. It stands for that of their values too.
fn slab_of(page: u32, kv_head: u32) -> u32 {
    return (page * {{ cache.kv_heads }}u + kv_head) * KEY_SLAB;
}

// The nearest that f16 holds. Unlike `clamp`, it hands on a NaN.
fn within_f16(values: vec4<f32>) -> vec4<f32> {
    return select(values, sign(values) * 65504.0, abs(values) > vec4(65504.0));
}

// `packed` is what `fetch_NAME` of a pool of quads gave.
fn unpack_quad(packed: vec2<u32>, quad: u32) -> vec4<f32> {
{% if cache.quantized %}
    // A byte in the mantissa of 1024 is read as f16, which is quicker than converting an integer.
    let biased = unpack_halves((vec2(packed.x, packed.x >> 8u) & vec2(0x00ff00ffu)) | vec2(0x64006400u)).xzyw;
    let step = unpack2x16float(packed.y >> (quad / 8u % 2u * 16u)).x;
    return fma(biased, vec4(step), vec4(-1152.0 * step));
{% else %}
    return unpack_halves(packed);
{% endif %}
}

// The same for a pool of octets.
fn unpack_octet(packed: vec4<u32>, octet: u32) -> array<vec4<f32>, 2> {
{% if cache.quantized %}
    let steps = select(packed.z, packed.w, octet / 8u % 2u == 1u);
    return array(unpack_quad(vec2(packed.x, steps), 2u * octet), unpack_quad(vec2(packed.y, steps), 2u * octet));
{% else %}
    return array(unpack_halves(packed.xy), unpack_halves(packed.zw));
{% endif %}
}

{#- The tiled kernel, which has `spans`, reads quads, and the others octets. #}
{% for name in ["keys", "values"] %}
{% if name == "values" and cache.latent and "keys" in bindings %}
fn fetch_values(slab: u32, token: u32, part: u32) -> {{ "vec2<u32>" if spans else "vec4<u32>" }} {
    return fetch_keys(slab, token, part);
}
{% elif spans %}
{{ bind(name, "u32" if cache.quantized else "vec2<u32>") }}
fn fetch_{{ name }}(slab: u32, token: u32, quad: u32) -> vec2<u32> {
    let packed = {{ name }}[2u * octet_in_{{ name }}(slab, token, 0u) + quad];
    return {% if cache.quantized %}vec2(packed, {{ name }}[2u * steps_in_{{ name }}(slab, token, quad / 2u) + quad / 16u % 2u]){% else %}packed{% endif %};
}
{% elif name in bindings %}
{{ bind(name, "vec2<u32>" if cache.quantized else "vec4<u32>") }}
fn fetch_{{ name }}(slab: u32, token: u32, octet: u32) -> vec4<u32> {
    let packed = {{ name }}[octet_in_{{ name }}(slab, token, octet)];
    return {% if cache.quantized %}vec4(packed, {{ name }}[steps_in_{{ name }}(slab, token, octet)]){% else %}packed{% endif %};
}
{% endif %}
{% endfor %}
{% endif %}
