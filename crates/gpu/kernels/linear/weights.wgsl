{#- Decoding of every weight type, shared by all kernels that read a matrix.

A row is cut into units of 32 weights. A unit is two runs of 16 consecutive columns, `run_gap` runs
apart: the two that one 16-byte load of its type yields. `matrix` and `decoder` declare

  fetch_NAME(row, unit) -> Raw_NAME     only loads, so that it can be issued early
  decode_NAME(raw, unit) -> Unit_NAME   only arithmetic
  first_run_NAME(unit)                  the run of 16 columns where the unit starts

and `quad(w, raw, unit, i)` is four of a decoded unit's weights, for i from 0 to 7.

A block's bytes are wide (a range of whole 16-byte vectors, or of words) or narrow (the rest). They are read
either from the file's own layout, in the widest loads that its alignment allows, or, repacked, from an
aligned plane each. #}

// A weight is `scale * (byte - zero) - minimum`, with a scale and a minimum for each run.
struct Quants {
    first: vec4<u32>,
    second: vec4<u32>,
    scale: vec2<f32>,
    minimum: vec2<f32>,
}

fn bits(v: vec4<u32>, shift: u32, mask: u32) -> vec4<u32> {
    return (v >> vec4(shift)) & vec4(mask * 0x01010101u);
}

// The low 16 bits of `flags`, each as bit 4 of a byte.
fn fifth_bits(flags: u32) -> vec4<u32> {
    let nibbles = (vec4(flags) >> vec4(0u, 4u, 8u, 12u)) & vec4(15u);
    return (nibbles * 0x02040810u) & vec4(0x10101010u);
}

// Each of the four pairs of bits in the bytes of `pairs`, as bits 4 and 5 of those bytes.
fn high_pairs(pairs: u32) -> vec4<u32> {
    return vec4(pairs << 4u, pairs << 2u, pairs, pairs >> 2u) & vec4(0x30303030u);
}

// Each pair of bits in `pairs`, as a byte.
fn spread_pairs(pairs: u32) -> vec4<u32> {
    let bytes = (vec4(pairs) >> vec4(0u, 8u, 16u, 24u)) & vec4(255u);
    let nibbles = bytes | (bytes << vec4(12u));
    return (nibbles | (nibbles << vec4(6u))) & vec4(0x03030303u);
}

// The IQ4 level of each nibble, plus 128.
fn iq4_levels(nibbles: vec4<u32>) -> vec4<u32> {
    var levels = vec4(0u);
{% for byte in range(4) %}
    {
        let index = nibbles >> vec4({{ 8 * byte }}u);
        let odd = (index & vec4(4u)) != vec4(0u);
        let low = select(vec4(0x3f2d1801u), vec4(0x766a5d4fu), odd);
        let high = select(vec4(0xa6998d81u), vec4(0xf1d9c5b5u), odd);
        let word = select(low, high, (index & vec4(8u)) != vec4(0u));
        levels |= ((word >> ((index & vec4(3u)) * 8u)) & vec4(255u)) << vec4({{ 8 * byte }}u);
    }
{% endfor %}
    return levels;
}

// The low four bits of `flags`, each as the lowest of a byte.
fn flag_bytes(flags: u32) -> u32 {
    return ((flags & 15u) * 0x00204081u) & 0x01010101u;
}

// Codes above `zero`, a power of two, mirrored below it in the bytes where `signs` has a 1.
fn with_signs(codes: vec4<u32>, signs: vec4<u32>, zero: u32) -> vec4<u32> {
    return (codes ^ (signs * (2u * zero - 1u))) + signs;
}

// Twice the size of each nibble's number: 0 to 4, 6, 8 or 12.
fn fp4_sizes(nibbles: vec4<u32>) -> vec4<u32> {
    let above = nibbles & (((nibbles >> vec4(2u)) & vec4(0x11111111u)) * 3u);
    return (nibbles & vec4(0x77777777u)) + above + (above & (above << vec4(1u)) & vec4(0x22222222u));
}

{% if "grids" in bindings %}
{{ bind("grids", "vec2<u32>") }}

fn each_byte(word: u32) -> vec4<u32> {
    return (vec4(word) >> vec4(0u, 8u, 16u, 24u)) & vec4(255u);
}

// A unit from four entries of eight elements.
fn octets(at: vec4<u32>, scale: vec2<f32>) -> Quants {
    return Quants(vec4(grids[at.x], grids[at.y]), vec4(grids[at.z], grids[at.w]), scale, vec2(0.0));
}

fn quartets(at: vec4<u32>) -> vec4<u32> {
    return vec4(grids[at.x].x, grids[at.y].x, grids[at.z].x, grids[at.w].x);
}

// `signs` has a byte's worth for each eight elements.
fn signed_unit(unit: Quants, signs: vec4<u32>) -> Quants {
    let first = vec4(flag_bytes(signs.x), flag_bytes(signs.x >> 4u), flag_bytes(signs.y), flag_bytes(signs.y >> 4u));
    let second = vec4(flag_bytes(signs.z), flag_bytes(signs.z >> 4u), flag_bytes(signs.w), flag_bytes(signs.w >> 4u));
    return Quants(with_signs(unit.first, first, 64u), with_signs(unit.second, second, 64u), unit.scale, vec2(0.0));
}

// Of eight signs only seven are stored. An even number are negative.
fn with_parity(sevens: vec4<u32>) -> vec4<u32> {
    let stored = sevens & vec4(127u);
    return stored | (countOneBits(stored) << vec4(7u));
}

// Each eight elements move by one, down if the lowest bit of `down` is set.
fn shifted_unit(unit: Quants, down: vec4<u32>) -> Quants {
    let steps = select(vec4(0x01010101u), vec4(0xfefefeffu), (down & vec4(1u)) != vec4(0u));
    return Quants(unit.first + steps.xxyy, unit.second + steps.zzww, unit.scale, vec2(0.0));
}

// The odd numbers that have the bits of `halves` in `mask` before their last.
fn odd(halves: vec2<u32>, mask: u32) -> vec2<f32> {
    return vec2<f32>(2u * (halves & vec2(mask)) + 1u);
}
{% endif %}

// From a word and the bit at which the half starts. Shifting it as it is loaded would wait for the load.
fn half_of(loaded: vec2<u32>) -> u32 {
    return loaded.x >> loaded.y;
}

// What `mask` leaves of each byte, over 2^24. As the mantissa of a subnormal f16 it needs neither a shift into
// place nor a conversion from an integer, and Apple's and AMD's GPUs widen an f16 operand for free.
fn codes(bytes: u32, mask: u32) -> vec4<f32> {
    return unpack_halves(vec2(bytes, bytes >> 8u) & vec2(mask * 0x10001u)).xzyw;
}

fn two_bytes(word: u32, gap: u32) -> vec2<f32> {
    return vec2<f32>(vec2(word, word >> gap) & vec2(255u));
}

{#- For each type: the wide vectors, narrow words and narrow half word that unit `u` of a block needs. Where it needs
only eight bytes of its last vector, `eight` says at which of the block's wide bytes they start. A type whose units
are smaller than a vector has `inner` words in place of those, by their places among its wide words. #}
{% set loads = {
    "F32": {"wide": range(8)},
    "F16": {"wide": range(4)},
    "BF16": {"wide": range(4)},
    "Q4_0": {"wide": [0], "half": 0},
    "Q4_1": {"wide": [0], "words": [0]},
    "Q5_0": {"wide": [0], "words": [2], "half": 0},
    "Q5_1": {"wide": [0], "words": [0, 4]},
    "Q8_0": {"wide": [0, 1], "half": 0},
    "Q2_K": {"wide": [0, "1u + u / 4u * 2u + u % 2u"], "words": [0]},
    "Q3_K": {"wide": ["u % 2u", "2u + u / 4u * 2u + u % 2u"], "words": ["(u & 2u) * 2u", 8], "half": 12},
    "Q4_K": {"wide": [0, "1u + u"]},
    "Q5_K": {"wide": [0, "3u + u", "1u + u % 2u"]},
    "Q6_K": {"wide": ["u", "8u + u / 4u * 2u + u % 2u", 12], "half": 0, "eight": "192u + u / 4u * 8u"},
    "IQ4_NL": {"wide": [0], "half": 0},
    "IQ4_XS": {"wide": ["u"], "words": [0, 4]},
    "IQ3_S": {"inner": ["2u * u", "2u * u + 1u", "16u + u / 4u", "18u + u", 26], "half": 0},
    "IQ3_XXS": {"inner": ["2u * u", "2u * u + 1u", "16u + u"], "half": 0},
    "IQ2_S": {"inner": ["u", "8u + u", "16u + u / 4u", "18u + u / 4u"], "half": 0},
    "IQ2_XS": {"inner": ["2u * u", "2u * u + 1u", "16u + u / 4u"], "half": 0},
    "IQ2_XXS": {"inner": ["2u * u", "2u * u + 1u"], "half": 0},
    "IQ1_M": {"inner": ["u", "8u + u / 2u", 12, 13]},
    "IQ1_S": {"inner": ["u", "8u + u / 2u"], "half": 0},
    "MXFP4": {"wide": [0], "half": 0},
    "Q2_0": {"inner": ["2u * u", "2u * u + 1u"], "half": 0},
    "Q1_0": {"inner": ["u"], "half": 0},
    "FP4_G16": {"wide": [0], "words": [0]},
    "Q2_G64": {"inner": ["2u * u", "2u * u + 1u"], "words": [0]},
    "Q3_G64": {"inner": ["3u * u + 1u", "3u * u + 2u", "3u * u"], "words": [0]},
    "Q4_G64": {"wide": ["u"], "words": [0]},
    "Q6_G32": {"wide": [0], "words": [0, 4, 8]},
    "Q8_G32": {"wide": [0, 1], "words": [0]},
} %}

{% macro decode(type, grid) %}
{% if type == "Q4_0" %}
    return Quants(bits(raw.wide0, 0u, 15u), bits(raw.wide0, 4u, 15u), vec2(d), vec2(0.0));
{% elif type in ["Q4_1", "Q4_G64"] %}
    let dm = unpack2x16float(raw.word0);
    return Quants(bits(raw.wide0, 0u, 15u), bits(raw.wide0, 4u, 15u), dm.xx, -dm.yy);
{% elif type == "Q5_0" %}
    let first = bits(raw.wide0, 0u, 15u) | fifth_bits(raw.word0);
    return Quants(first, bits(raw.wide0, 4u, 15u) | fifth_bits(raw.word0 >> 16u), vec2(d), vec2(0.0));
{% elif type == "Q5_1" %}
    let dm = unpack2x16float(raw.word0);
    let first = bits(raw.wide0, 0u, 15u) | fifth_bits(raw.word1);
    return Quants(first, bits(raw.wide0, 4u, 15u) | fifth_bits(raw.word1 >> 16u), dm.xx, -dm.yy);
{% elif type == "Q8_0" %}
    return Quants(raw.wide0 ^ vec4(0x80808080u), raw.wide1 ^ vec4(0x80808080u), vec2(d), vec2(0.0));
{% elif type == "Q6_G32" %}
    let dm = unpack2x16float(raw.word0);
    let first = bits(raw.wide0, 0u, 15u) | high_pairs(raw.word1);
    return Quants(first, bits(raw.wide0, 4u, 15u) | high_pairs(raw.word2), dm.xx, -dm.yy);
{% elif type == "Q8_G32" %}
    let dm = unpack2x16float(raw.word0);
    return Quants(raw.wide0 ^ vec4(0x80808080u), raw.wide1 ^ vec4(0x80808080u), dm.xx, -128.0 * dm.xx - dm.yy);
{% elif type == "Q2_K" %}
    let dm = unpack2x16float(raw.word0);
    let pair = select(raw.wide0.xy, raw.wide0.zw, u >= 4u);
    let scales = select(pair.x, pair.y, (u & 2u) != 0u) >> (u % 2u * 8u);
    let shift = (u & 2u) * 2u;
    let scale = dm.x * two_bytes(scales & 0x0f0f0f0fu, 16u);
    let minimum = dm.y * two_bytes((scales >> 4u) & 0x0f0f0f0fu, 16u);
    return Quants(bits(raw.wide1, shift, 3u), bits(raw.wide1, shift + 2u, 3u), scale, minimum);
{% elif type == "Q3_K" %}
    let low = (raw.word0 >> (u % 2u * 8u + (u & 4u))) & 0x000f000fu;
    let high = (raw.word1 >> (u % 2u * 8u + (u & 6u))) & 0x00030003u;
    let shift = (u & 2u) * 2u;
    let first = bits(raw.wide1, shift, 3u) | (bits(raw.wide0, u & 6u, 1u) << vec4(2u));
    let second = bits(raw.wide1, shift + 2u, 3u) | (bits(raw.wide0, (u & 6u) + 1u, 1u) << vec4(2u));
    return Quants(first, second, d * (two_bytes(low | (high << 4u), 16u) - 32.0), vec2(0.0));
{% elif type in ["Q4_K", "Q5_K"] %}
    let dm = unpack2x16float(raw.wide0.x);
    let six = raw.wide0.yzw >> vec3((u & 2u) * 8u);
    let late = (vec2(six.z, six.z >> 4u) & vec2(0x0f0fu)) | ((six.xy >> vec2(2u)) & vec2(0x3030u));
    let scales = select(six.xy & vec2(0x3f3fu), late, u >= 4u);
    var first = bits(raw.wide1, 0u, 15u);
    var second = bits(raw.wide1, 4u, 15u);
{% if type == "Q5_K" %}
    first |= bits(raw.wide2, u & 6u, 1u) << vec4(4u);
    second |= bits(raw.wide2, (u & 6u) + 1u, 1u) << vec4(4u);
{% endif %}
    return Quants(first, second, dm.x * two_bytes(scales.x, 8u), dm.y * two_bytes(scales.y, 8u));
{% elif type == "Q6_K" %}
    let high = raw.wide1 >> vec4(u & 2u);
    let first = bits(raw.wide0, 0u, 15u) | ((high << vec4(4u)) & vec4(0x30303030u));
    let second = bits(raw.wide0, 4u, 15u) | (high & vec4(0x30303030u));
    let words = bitcast<vec2<i32>>(select(raw.wide2.xy, raw.wide2.zw, u >= 4u));
    let scales = (words << vec2(24u - u % 4u * 8u)) >> vec2(24u);
    return Quants(first, second, d * vec2<f32>(scales), vec2(0.0));
{% elif type in ["IQ4_NL", "IQ4_XS"] %}
{% if type == "IQ4_XS" %}
    let six = ((raw.word1 >> (4u * u)) & 15u) | (((raw.word0 >> (16u + 2u * u)) & 3u) << 4u);
    let d = unpack2x16float(raw.word0).x * (f32(six) - 32.0);
{% endif %}
    return Quants(iq4_levels(raw.wide0), iq4_levels(raw.wide0 >> vec4(4u)), vec2(d), vec2(0.0));
{% elif type in ["IQ3_S", "IQ3_XXS"] %}
    var first = {{ grid }} + each_byte(raw.inner0);
    var second = {{ grid }} + each_byte(raw.inner1);
{% if type == "IQ3_S" %}
    let high = vec4(raw.inner2 >> (u % 4u * 8u));
    first += (high << vec4(8u, 7u, 6u, 5u)) & vec4(256u);
    second += (high << vec4(4u, 3u, 2u, 1u)) & vec4(256u);
    let scale = d * odd(vec2(raw.inner4 >> (4u * u)), 15u);
    let signs = each_byte(raw.inner3);
{% else %}
    let scale = 0.25 * d * odd(vec2(raw.inner2 >> 28u), 15u);
    let signs = with_parity(vec4(raw.inner2) >> vec4(0u, 7u, 14u, 21u));
{% endif %}
    return signed_unit(Quants(quartets(first), quartets(second), scale, vec2(0.0)), signs);
{% elif type == "IQ2_S" %}
    let high = (vec4(raw.inner2 >> (u % 4u * 8u)) << vec4(8u, 6u, 4u, 2u)) & vec4(0x300u);
    let scale = 0.125 * d * odd(vec2(raw.inner3) >> (u % 4u * 8u + vec2(0u, 4u)), 15u);
    return signed_unit(octets({{ grid }} + (each_byte(raw.inner0) | high), scale), each_byte(raw.inner1));
{% elif type == "IQ2_XS" %}
    let both = vec4(raw.inner0, raw.inner0 >> 16u, raw.inner1, raw.inner1 >> 16u);
    let scale = 0.125 * d * odd(vec2(raw.inner2) >> (u % 4u * 8u + vec2(0u, 4u)), 15u);
    return signed_unit(octets({{ grid }} + (both & vec4(511u)), scale), with_parity(both >> vec4(9u)));
{% elif type == "IQ2_XXS" %}
    let scale = 0.125 * d * odd(vec2(raw.inner1 >> 28u), 15u);
    return signed_unit(octets({{ grid }} + each_byte(raw.inner0), scale), with_parity(vec4(raw.inner1) >> vec4(0u, 7u, 14u, 21u)));
{% elif type == "IQ1_M" %}
    let tops = vec2(raw.inner2, raw.inner3);
    let bytes = ((tops >> vec2(12u)) & vec2(15u)) | ((tops >> vec2(24u)) & vec2(0xf0u));
    let scales = select(tops.x, tops.y, u >= 4u) >> ((u & 2u) * 8u + u % 2u * 6u);
    let scale = 0.125 * unpack2x16float(bytes.x | (bytes.y << 8u)).x * odd(vec2(scales, scales >> 3u), 7u);
    let high = vec4(raw.inner1 >> (u % 2u * 16u)) >> vec4(0u, 4u, 8u, 12u);
    return shifted_unit(octets({{ grid }} + each_byte(raw.inner0) + 256u * (high & vec4(7u)), scale), high >> vec4(3u));
{% elif type == "IQ1_S" %}
    let rest = raw.inner1 >> (u % 2u * 16u);
    let high = (vec4(rest) >> vec4(0u, 3u, 6u, 9u)) & vec4(7u);
    let scale = 0.125 * d * odd(vec2(rest >> 12u), 7u);
    return shifted_unit(octets({{ grid }} + each_byte(raw.inner0) + 256u * high, scale), vec4(rest >> 15u));
{% elif type in ["MXFP4", "FP4_G16"] %}
    let sizes = fp4_sizes(raw.wide0);
    let first = with_signs(bits(sizes, 0u, 15u) | vec4(0x10101010u), bits(raw.wide0, 3u, 1u), 16u);
    let second = with_signs(bits(sizes, 4u, 15u) | vec4(0x10101010u), bits(raw.wide0, 7u, 1u), 16u);
{% if type == "MXFP4" %}
    return Quants(first, second, vec2(0.5 * bitcast<f32>((half_of(raw.half_word) & 255u) << 23u)), vec2(0.0));
{% else %}
    return Quants(first, second, unpack2x16float(raw.word0), vec2(0.0));
{% endif %}
{% elif type in ["Q2_G64", "Q3_G64"] %}
    let dm = unpack2x16float(raw.word0);
    var first = (vec4(raw.inner0) >> vec4(0u, 2u, 4u, 6u)) & vec4(0x03030303u);
    var second = (vec4(raw.inner1) >> vec4(0u, 2u, 4u, 6u)) & vec4(0x03030303u);
{% if type == "Q3_G64" %}
    first |= vec4(raw.inner2 << 2u, raw.inner2 << 1u, raw.inner2, raw.inner2 >> 1u) & vec4(0x04040404u);
    second |= (vec4(raw.inner2) >> vec4(2u, 3u, 4u, 5u)) & vec4(0x04040404u);
{% endif %}
    return Quants(first, second, dm.xx, -dm.yy);
{% elif type == "Q2_0" %}
    return Quants(spread_pairs(raw.inner0), spread_pairs(raw.inner1), vec2(d), vec2(0.0));
{% elif type == "Q1_0" %}
    return Quants(fifth_bits(raw.inner0) >> vec4(3u), fifth_bits(raw.inner0 >> 16u) >> vec4(3u), vec2(d), vec2(0.0));
{% endif %}
{% endmacro %}

{% macro stacked_row(w) %}{{ "(expert * " ~ w.stacked.pitch ~ "u + " ~ w.stacked.first_row ~ "u + row)" if w.stacked else "row" }}{% endmacro %}

{% macro repacked_accessors(name, w) %}
{% set in_words = "inner" in loads[w.type] %}
{{ bind(name, "u32" if in_words else "vec4<u32>") }}
fn locate_{{ name }}(row: u32, block: u32) -> u32 {
    return {{ stacked_row(w) }} * {{ w.row_blocks }}u + block;
}
fn {{ "inner" if in_words else "wide" }}_{{ name }}(block: u32, index: u32) -> {{ "u32" if in_words else "vec4<u32>" }} {
    return {{ name }}[block * {{ w.wide_bytes // (4 if in_words else 16) }}u + index];
}
fn half_{{ name }}(block: u32, byte: u32) -> vec2<u32> {
    let at = block * {{ w.narrow_bytes }}u + byte;
{% if in_words %}
    return vec2({{ name }}[{{ w.narrow_plane // 4 }}u + at / 4u], at % 4u * 8u);
{% else %}
    return vec2({{ name }}[{{ w.narrow_plane // 16 }}u + at / 16u][at / 4u % 4u], at % 4u * 8u);
{% endif %}
}
fn word_{{ name }}(block: u32, byte: u32) -> u32 {
{% if w.narrow_bytes % 4 == 0 %}
    return half_{{ name }}(block, byte).x;
{% else %}
    return (half_of(half_{{ name }}(block, byte)) & 0xffffu) | (half_of(half_{{ name }}(block, byte + 2u)) << 16u);
{% endif %}
}
{% endmacro %}

{#- Declares `wordsCOUNT_NAME(at)`, which loads that many words from a byte, in elements of `grain` bytes. A grain of 1
stands for words that are joined by shifts. #}
{% macro file_words(name, grain, count) %}
{% set type = "vec" ~ count ~ "<u32>" if count > 1 else "u32" %}
fn words{{ count }}_{{ name }}(at: u32) -> {{ type }} {
{% if grain == 1 %}
{% for i in range(count + 1) %}
    let word{{ i }} = load_{{ name }}((at + {{ 4 * i if i < count else 4 * i - 1 }}u) / 4u);
{% endfor %}
    let shift = at % 4u * 8u;
    return {{ type }}({% for i in range(count) %}(word{{ i }} >> shift) | ((word{{ i + 1 }} << 1u) << (31u - shift)), {% endfor %});
{% elif grain == 2 %}
    let first = at / 2u;
    return {{ type }}({% for i in range(count) %}u32(load_{{ name }}(first + {{ 2 * i }}u)) | (u32(load_{{ name }}(first + {{ 2 * i + 1 }}u)) << 16u), {% endfor %});
{% elif grain > 4 * count %}
    return {{ name }}[at / {{ grain }}u][at % {{ grain }}u / 4u];
{% else %}
    return {{ type }}({% for i in range(4 * count // grain) %}load_{{ name }}(at / {{ grain }}u + {{ i }}u), {% endfor %});
{% endif %}
}
{% endmacro %}

{% macro file_accessors(name, w) %}
{% set grain = 1 if w.alignment == 2 and not short_loads else w.alignment %}
{% set element = {2: "u16", 8: "vec2<u32>", 16: "vec4<u32>"}[grain] | default("u32") %}
{{ bind(name, element) }}
{{ bind(name ~ "_origin", "u32") }}
fn locate_{{ name }}(row: u32, block: u32) -> u32 {
    return {{ name }}_origin[0] + {{ stacked_row(w) }} * {{ w.row_bytes }}u + block * {{ w.block_bytes }}u;
}
fn load_{{ name }}(index: u32) -> {{ element }} {
{% if w.columns % 32 != 0 %}
    // The last unit of the last row reaches past the tensor.
    return {{ name }}[min(index, ({{ name }}_origin[0] + {{ w.rows * w.row_bytes - 1 }}u) / {{ 4 if grain == 1 else grain }}u)];
{% else %}
    return {{ name }}[index];
{% endif %}
}
{% for count in [1, 2, 4] if count != 2 or "eight" in loads[w.type] %}
{{ file_words(name, grain, count) }}
{% endfor %}
fn wide_{{ name }}(block: u32, index: u32) -> vec4<u32> {
    return words4_{{ name }}(block + {{ w.wide_start }}u + 16u * index);
}
fn inner_{{ name }}(block: u32, index: u32) -> u32 {
    return words1_{{ name }}(block + {{ w.wide_start }}u + 4u * index);
}
fn word_{{ name }}(block: u32, byte: u32) -> u32 {
    return words1_{{ name }}(block + {{ w.narrow_start }}u + byte);
}
{% if "half" in loads[w.type] %}
fn half_{{ name }}(block: u32, byte: u32) -> vec2<u32> {
    let at = block + {{ w.narrow_start }}u + byte;
{% if grain == 2 %}
    return vec2(u32(load_{{ name }}(at / 2u)), 0u);
{% elif w.alignment == 2 or w.narrow_bytes == 1 %}
    return vec2(load_{{ name }}(at / 4u), at % 4u * 8u);
{% else %}
    return vec2((load_{{ name }}(at / 4u) >> (at % 4u * 8u)) | ((load_{{ name }}((at + 1u) / 4u) << 1u) << (31u - at % 4u * 8u)), 0u);
{% endif %}
}
{% endif %}
{% endmacro %}

{#- Declares a bound matrix and its `fetch_NAME`, for the decoder `like`. #}
{% macro matrix(name, w, like) %}
{% set load = loads[w.type] %}
{{ repacked_accessors(name, w) if w.repacked else file_accessors(name, w) }}
{% if w.scales %}
{% set s = w.scales %}
{{ bind(name ~ "_scales", "f32") }}
fn scale_{{ name }}(row: u32, unit: u32) -> f32 {
    let down = ({{ s.first_row }}u + row) / {{ s.block[0] }}u;
    return {{ name }}_scales[down * {{ s.across }}u + unit / {{ s.block[1] }}u];
}
{% endif %}
fn fetch_{{ name }}(row: u32, unit: u32) -> Raw_{{ like }} {
    let block = locate_{{ name }}(row, unit / {{ w.block_units }}u);
    let u = unit % {{ w.block_units }}u;
    return Raw_{{ like }}(
{% for index in load.inner | default([]) %}
        inner_{{ name }}(block, {{ index }}),
{% endfor %}
{% for index in load.wide | default([]) %}
{% if loop.last and "eight" in load and not w.repacked %}
        words2_{{ name }}(block + {{ load.eight }}).xyxy,
{% else %}
        wide_{{ name }}(block, {{ index }}),
{% endif %}
{% endfor %}
{% for byte in load.words | default([]) %}
        word_{{ name }}(block, {{ byte }}),
{% endfor %}
{% if "half" in load %}
        half_{{ name }}(block, {{ load.half }}),
{% endif %}
{% if w.scales %}
        scale_{{ name }}(row, unit),
{% endif %}
    );
}
{% endmacro %}

{#- Declares `Raw_NAME`, `decode_NAME` and `first_run_NAME` for a type and a row length. #}
{% macro decoder(name, w) %}
{% set load = loads[w.type] %}
struct Raw_{{ name }} {
{% for _ in load.inner | default([]) %}
    inner{{ loop.index0 }}: u32,
{% endfor %}
{% for _ in load.wide | default([]) %}
    wide{{ loop.index0 }}: vec4<u32>,
{% endfor %}
{% for _ in load.words | default([]) %}
    word{{ loop.index0 }}: u32,
{% endfor %}
{% if "half" in load %}
    half_word: vec2<u32>,
{% endif %}
{% if w.scales %}
    factor: f32,
{% endif %}
}

alias Unit_{{ name }} = {{ "Quants" if w.quantized else "array<vec4<f32>, 8>" }};
{% if w.scales %}
fn decode_{{ name }}(raw: Raw_{{ name }}, unit: u32) -> Unit_{{ name }} {
    let w = unscaled_{{ name }}(raw, unit);
{% if w.quantized %}
    return Quants(w.first, w.second, raw.factor * w.scale, raw.factor * w.minimum);
{% else %}
    return Unit_{{ name }}({% for i in range(8) %}raw.factor * w[{{ i }}], {% endfor %});
{% endif %}
}
{% endif %}
fn {{ "unscaled" if w.scales else "decode" }}_{{ name }}(raw: Raw_{{ name }}, unit: u32) -> Unit_{{ name }} {
{% if w.quantized %}
    let u = unit % {{ w.block_units }}u;
{% if "half" in load and w.narrow_bytes > 1 %}
    let d = unpack2x16float(half_of(raw.half_word)).x;
{% endif %}
{{ decode(w.type, w.grid ~ "u") }}
{% else %}
{% for i in range(8) %}
{% if w.type == "F32" %}
    var quad{{ i }} = bitcast<vec4<f32>>(raw.wide{{ i }});
{% else %}
    var quad{{ i }} = {{ "unpack_halves" if w.type == "F16" else "widen_bf16" }}(raw.wide{{ i // 2 }}.{{ "zw" if i % 2 else "xy" }});
{% endif %}
{% if w.columns % 32 != 0 %}
    quad{{ i }} = select(vec4(0.0), quad{{ i }}, 32u * unit + {{ 4 * i }}u + vec4(0u, 1u, 2u, 3u) < vec4({{ w.columns }}u));
{% endif %}
{% endfor %}
    return Unit_{{ name }}(quad0, quad1, quad2, quad3, quad4, quad5, quad6, quad7);
{% endif %}
}

fn first_run_{{ name }}(unit: u32) -> u32 {
    return unit / {{ w.run_gap }}u * {{ 2 * w.run_gap }}u + unit % {{ w.run_gap }}u;
}
{% endmacro %}

{#- The four bytes of a quantised unit that make up quad `i`. #}
{% macro quad_bytes(unit, i) %}{{ unit }}.{{ "second" if i >= 4 else "first" }}[{{ i % 4 }}]{% endmacro %}

{#- Their codes, and what those must be multiplied by. A high nibble stays where it is. #}
{% macro quad_codes(w, raw, unit, i) %}
{%- if w.nibbles is not none -%}
codes({{ raw }}.wide{{ w.nibbles }}[{{ i % 4 }}], {{ "0xf0u" if i >= 4 else "0xfu" }})
{%- else -%}
codes({{ quad_bytes(unit, i) }}, 0xffu)
{%- endif -%}
{% endmacro %}
{% macro code_lift(w, run) %}{{ "0x1p20f" if run == 1 and w.nibbles is not none else "0x1p24f" }}{% endmacro %}

{% macro quad(w, raw, unit, i) %}
{%- if w.quantized -%}
{%- set scale = unit ~ ".scale[" ~ i // 4 ~ "]" -%}
fma({{ quad_codes(w, raw, unit, i) }}, vec4({{ scale }} * {{ code_lift(w, i // 4) }}), vec4(-{{ w.zero }}.0 * {{ scale }} - {{ unit }}.minimum[{{ i // 4 }}]))
{%- else -%}
{{ unit }}[{{ i }}]
{%- endif -%}
{% endmacro %}

{#- The column of quad `i` (a constant or an expression) of the unit that starts at `run`. #}
{% macro quad_column(w, run, i) %}(16u * ({{ run }} + ({{ i }}) / 4 * {{ w.run_gap }}) + ({{ i }}) % 4 * 4){% endmacro %}
