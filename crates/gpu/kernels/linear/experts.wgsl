{#- How a product finds its matrices in a piece of a stack of experts. A *pair* is one choice of one row.

  "pairs"    `matvec` has a row for each pair, and multiplies its result by the pair's weight
  "joined"   `matvec` takes the matrices of a row's choices as one, side by side
  "grouped"  a tile, or the few rows of `matvec`, are pairs of one expert, in the order that `group_pairs.wgsl` gave them

If the choices are `fixed`, each row has every matrix in turn: one for each of its heads. #}
{% if experts %}
const CHOICES = {{ experts.choices }}u;
// Within the piece.
var<private> expert: u32;

{% if experts.fixed %}
var<private> last_place: u32;

fn expert_of(pair: u32) -> u32 {
    return pair % CHOICES;
}
{% elif experts.form == "grouped" %}
{{ bind("pairs", "u32") }}
{{ bind("tiles", "vec4<u32>") }}
var<private> last_place: u32;

fn has_tile(tile: u32) -> bool {
    return tiles[tile].x - {{ experts.first }}u < {{ experts.count }}u;
}

// Gives its first place among the pairs.
fn enter_tile(tile: u32) -> u32 {
    expert = tiles[tile].x - {{ experts.first }}u;
    last_place = tiles[tile].z;
    return tiles[tile].y;
}
{% else %}
{{ bind("routes", "vec2<f32>") }}
var<private> first_pair: u32;

// A pair whose expert is in another piece takes the last of this one, with a weight of zero.
fn expert_of(pair: u32) -> u32 {
    return min(u32(routes[pair].x) - {{ experts.first }}u, {{ experts.count - 1 }}u);
}

fn weight_of(pair: u32) -> f32 {
    return select(0.0, routes[pair].y, u32(routes[pair].x) - {{ experts.first }}u < {{ experts.count }}u);
}
{% endif %}
{% endif %}

{#- Starts a tiled kernel, whose tiles are `height` rows. It declares `first_row`. #}
{% macro enter_rows(height) %}
{% if experts and experts.fixed %}
    expert = expert_of({{ numbered("group.x") }});
    last_place = {{ rows }} - 1u;
    let first_row = {{ numbered("group.x") }} / CHOICES * {{ height }}u;
{% elif experts %}
    if !has_tile({{ numbered("group.x") }}) {
        return;
    }
    let first_row = enter_tile({{ numbered("group.x") }});
{% else %}
    let first_row = {{ numbered("group.x") }} * {{ height }}u;
{% endif %}
{% endmacro %}
