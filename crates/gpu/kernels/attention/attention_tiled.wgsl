// `tiled.wgsl` over KV pages.
fn page_of(task: Task, page: u32) -> u32 {
    return slab_at(task.pages_at, page, task.head);
}

fn fetch_key(task: Task, slab: u32, token: u32, quad: u32) -> vec2<u32> {
    return fetch_keys(slab, token, quad);
}

fn unpack_key(packed: vec2<u32>, quad: u32) -> vec4<f32> {
    return unpack_quad(packed, quad);
}

fn falls(x: vec4<f32>) -> vec4<f32> {
    return vec4(safe_exp(x.x), safe_exp(x.y), safe_exp(x.z), safe_exp(x.w));
}

@compute @workgroup_size(4u * TILE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let task = task_of(group);
    if task.queries > 0u {
        attend_tile(thread, task, 0u, {{ scale }});
    }
}
