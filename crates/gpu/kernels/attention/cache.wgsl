{#- The layout of KV pools; `footprint.rs` has its size. A pool is a slab for each KV head of each page, and a
slab is PAGE vectors of HEAD: f16, or else bytes of 128 more than each code. Those are followed by each
vector's f16 steps, one for 32 codes, padded to a multiple of four. #}
{% if cache %}
const HEAD = {{ cache.head_dim }}u;
const OCTETS = HEAD / 8u;
const STEP_QUADS = {{ (cache.head_dim + 127) // 128 if cache.quantized else 0 }}u;

// Where in the pool a sequence has its `page`.
fn unit_of(pages_at: u32, page: u32) -> u32 {
{% if cache.ring %}
    return segment_at(pages_at).slot * {{ cache.ring }}u + page % {{ cache.ring }}u;
{% else %}
    return step_data[pages_at + page];
{% endif %}
}

// Where a slab starts, in octets.
fn slab_of(page: u32, kv_head: u32) -> u32 {
    return (page * {{ cache.kv_heads }}u + kv_head) * PAGE * (OCTETS + STEP_QUADS);
}

fn steps_at(slab: u32, token: u32, octet: u32) -> u32 {
    return slab + PAGE * OCTETS + token * STEP_QUADS + octet / 16u;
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

{% for name in ["keys", "values"] %}
{% if cache.in_quads %}
{{ bind(name, "u32" if cache.quantized else "vec2<u32>") }}
fn fetch_{{ name }}(slab: u32, token: u32, quad: u32) -> vec2<u32> {
    let packed = {{ name }}[2u * (slab + token * OCTETS) + quad];
    return {% if cache.quantized %}vec2(packed, {{ name }}[2u * steps_at(slab, token, quad / 2u) + quad / 16u % 2u]){% else %}packed{% endif %};
}
{% elif name in bindings %}
{{ bind(name, "vec2<u32>" if cache.quantized else "vec4<u32>") }}
fn fetch_{{ name }}(slab: u32, token: u32, octet: u32) -> vec4<u32> {
    let packed = {{ name }}[slab + token * OCTETS + octet];
    return {% if cache.quantized %}vec4(packed, {{ name }}[steps_at(slab, token, octet)]){% else %}packed{% endif %};
}
{% endif %}
{% endfor %}
{% endif %}
