// Does the jobs of `head_jobs.wgsl` for 16 heads of one token.
@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    var head = 16u * group.y + thread / TEAM;
    var job = 0u;
{% for job in jobs %}
    if job == {{ loop.index0 }}u && head >= {{ job.heads }}u {
        head -= {{ job.heads }}u;
        job++;
    }
{% endfor %}
    do_head_job(thread, job, head, group.x);
}
