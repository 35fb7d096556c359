// Joins the splits of `attention_decode.wgsl` for one head of one token.
@compute @workgroup_size(256)
fn main(me: Invocation) {
    let group = me.group;
    let thread = thread_index(me);
    let query = decode_query(group.x);
    if query.splits == 1u {
        return;
    }
    var mine = NOTHING_WEIGHED;
{% set at_once = 1 if compact else [(most_splits + slices - 1) // slices, 4] | min %}
    for (var first = min(thread / VALUE_OCTETS, SLICES - 1u); first < query.splits; first += {{ at_once }}u * SLICES) {
{% for i in range(at_once) %}
        let at{{ i }} = partial_at(query, min(first + {{ i }}u * SLICES, query.splits - 1u), group.y);
        let softmax{{ i }} = partials[at{{ i }} + 2u * VALUE_OCTETS];
        let octet{{ i }} = array(partials[at{{ i }} + thread % VALUE_OCTETS * 2u], partials[at{{ i }} + thread % VALUE_OCTETS * 2u + 1u]);
{% endfor %}
{% for i in range(at_once) %}
        let top{{ i }} = select(MASKED, softmax{{ i }}.x, first + {{ i }}u * SLICES < query.splits);
        mine = added(raised(mine, top{{ i }}), top{{ i }}, softmax{{ i }}.y, octet{{ i }});
{% endfor %}
    }
    merge_slices(thread, mine, query, group.y, true, 0u);
}
