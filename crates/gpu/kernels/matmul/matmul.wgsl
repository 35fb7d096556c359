{#- What the products of arrays share: where a tile lies, their operands, and what becomes of a sum.

An operand's vectors run `along_k`, or else along its other dimension. `major` numbers the vectors and
`minor` their elements. In a convolution, `a` is the weight and `b` is never stored: its rows are the places
in the weight and its columns the result's pixels. #}
const TILE_ROWS = {{ tile.rows }}u;
const TILE_COLUMNS = {{ tile.columns }}u;
const DEPTH = {{ tile.depth }}u;
// Neighbouring workgroups go down a band of this many tiles, so that they share operands in the cache.
const BAND = 8u;

struct Place {
    batch: vec2<u32>,
    // The tile's first row and column.
    a: u32,
    b: u32,
}

fn place_of(group: u32) -> Place {
    let down = (p.m + TILE_ROWS - 1u) / TILE_ROWS;
    let across = (p.n + TILE_COLUMNS - 1u) / TILE_COLUMNS;
    let matrix = group / (down * across);
    let tile = group % (down * across);
    let top = tile / (BAND * across) * BAND;
    let height = min(BAND, down - top);
    let in_band = tile - top * across;
    let batch = vec2(matrix / p.size_1, matrix % p.size_1);
    return Place(batch, (top + in_band % height) * TILE_ROWS, in_band / height * TILE_COLUMNS);
}

{% for side in [a, b] %}
{% set name = side.name %}
{% set other = "p.m" if name == "a" else "p.n" %}
{% set majors, minors = (other, "p.k") if side.along_k else ("p.k", other) %}
{% if side.packed %}
{{ starter(name, name) }}
{{ bind(name, "vec4<u32>") }}
// Eight 16-bit elements, zero past the end of k.
fn fetch_{{ name }}(batch: vec2<u32>, major: u32, minor: u32) -> vec4<u32> {
    let start = start_{{ name }}(vec3(batch, 0u)) / 8u;
    let pitch = p.{{ name }}_2 / 8u;
{% if whole_rounds and side.along_k %}
    return {{ name }}[start + min(major, {{ majors }} - 1u) * pitch + minor / 8u];
{% elif whole_rounds %}
    return {{ name }}[start + min(minor, {{ minors }} - 8u) / 8u + major * pitch];
{% else %}
    var words = vec4(0u);
    if major < {{ majors }} && minor < {{ minors }} {
        words = {{ name }}[start + major * pitch + minor / 8u];
    }
    return words;
{% endif %}
}
{% else %}
{{ tensor(side) }}
// Four elements, zero outside the matrix.
fn fetch_{{ name }}(batch: vec2<u32>, major: u32, minor: u32) -> vec4<f32> {
{% if window and name == "b" %}
    let pixels = four_from(minor);
    // Above or left of the image, these wrap round and so are too large as well.
    let y = pixels / p.out_width * {{ window.stride[0] }}u + major / {{ window.columns }}u % {{ window.rows }}u - p.top;
    let x = pixels % p.out_width * {{ window.stride[1] }}u + major % {{ window.columns }}u - p.left;
    let inside = (y < vec4(p.height)) & (x < vec4(p.width)) & (pixels < vec4(select(0u, p.n, major < p.k)));
    let plane = start_b(vec3(batch, major / {{ window.rows * window.columns }}u));
    let at = select(vec4(p.b_offset), plane + y * p.width + x, inside);
    return select(vec4(0.0), vec4(one_b(at.x), one_b(at.y), one_b(at.z), one_b(at.w)), inside);
{% else %}
    var values = vec4(0.0);
    if major < {{ majors }} && minor < {{ minors }} {
        values = read_{{ name }}(start_{{ name }}(vec3(batch, major)), minor, {{ minors }});
{% if not side.quads %}
        values = within(values, minor, {{ minors }}, 0.0);
{% endif %}
    }
    return values;
{% endif %}
}
{% endif %}
{% endfor %}

{% for array in arrays %}
{{ tensor(array) }}
{% endfor %}
{{ declare_epilogue() }}

fn finish(batch: vec2<u32>, row: u32, column: u32, sums: vec4<f32>) {
    if row < p.m && column < p.n {
        let at = vec3(batch, row);
        let values = {{ "sums" if window else "p.alpha * sums" }}{% if "addend" in bindings %} + {{ "" if window else "p.beta * " }}read_addend(start_addend(at), column, p.n){% endif %};
        write_out(start_out(at), column, p.n, {{ finished("values", "p.n") }});
    }
}
