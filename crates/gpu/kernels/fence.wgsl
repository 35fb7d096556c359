// The last dispatch of every pass. It gets the latest mark in place of a step. `fence.rs` keeps the same hash on the host.
{{ bind("fence", "u32") }}

@compute @workgroup_size(1)
fn main() {
    fence[0] = fence[0] * 1000003u + step_data[0] + 1u;
}
