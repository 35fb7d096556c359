// RoPE from tables. A thread turns four pairs, or copies four of the elements that follow the pairs.
{{ walk() }}

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let index = {{ numbered("group.x") }} * {{ threads }}u + thread;
    if index / p.vector_threads >= p.vectors {
        return;
    }
    let at = locate(index / p.vector_threads);
    let source = start_x(at);
    let destination = start_out(at);
    let pair = index % p.vector_threads * 4u;
    let turned = 2u * p.pairs;
    if pair >= p.pairs {
        let column = pair - (p.pairs + 3u) / 4u * 4u;
        let kept = read_x(source + turned * p.x_step, column, p.columns - turned);
        write_out(destination + turned * p.out_step, column, p.columns - turned, kept);
        return;
    }
    let c = read_cosines(start_cosines(at), pair, p.pairs);
    let s = read_sines(start_sines(at), pair, p.pairs);
{% if adjacent %}
    let low = read_x(source, 2u * pair, turned);
    let high = read_x(source, 2u * pair + 4u, turned);
    let a = vec4(low.xz, high.xz);
    let b = vec4(low.yw, high.yw);
{% else %}
    let a = read_x(source, pair, p.pairs);
    let b = read_x(source + p.pairs * p.x_step, pair, p.pairs);
{% endif %}
    let first = a * c - b * s;
    let second = a * s + b * c;
{% if adjacent %}
    write_out(destination, 2u * pair, turned, vec4(first.xy, second.xy).xzyw);
    write_out(destination, 2u * pair + 4u, turned, vec4(first.zw, second.zw).xzyw);
{% else %}
    write_out(destination, pair, p.pairs, first);
    write_out(destination + p.pairs * p.out_step, pair, p.pairs, second);
{% endif %}
}
