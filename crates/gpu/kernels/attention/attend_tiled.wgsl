// `tiled.wgsl` over tensors. A page is any 64 keys.
fn page_of(task: Task, page: u32) -> u32 {
    return page * PAGE;
}

fn fetch_key(task: Task, first_key: u32, token: u32, quad: u32) -> vec4<f32> {
    return quad_k(vector_k(task, first_key + token), 4u * quad);
}

fn unpack_key(key: vec4<f32>, quad: u32) -> vec4<f32> {
    return within(key, 4u * quad, key_size(), 0.0);
}

fn falls(x: vec4<f32>) -> vec4<f32> {
    return decays(x);
}

@compute @workgroup_size(4u * TILE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let task = task_of({{ numbered("group.x") }}, (value_size() + 4u * VALUE_QUADS - 1u) / (4u * VALUE_QUADS));
    attend_tile(thread, task, task.part * VALUE_QUADS, p.scale);
}
