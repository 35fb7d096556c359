//! Keys and values in Q8_0.

use pewter_graph::DType;

use super::*;

fn attention([heads, kv_heads, head_dim]: [usize; 3], window: Option<usize>) -> Graph {
    let graph = graph(|b| {
        let [q, k, v] = [heads, kv_heads, kv_heads].map(|heads| input(b, &[heads, head_dim]));
        let state = b.kv_state(kv_heads, head_dim)?;
        b.cache_write(k, v, state)?;
        b.attention(q, state, 0.3, window)
    });
    graph.with_cache_type(DType::Q8_0).unwrap()
}

#[test]
fn a_block_is_clamped_and_rounded_to_whole_steps() {
    let block = |start: &[f32]| [start, &[0.0; 32][start.len()..]].concat();
    // 65504 / 127 is 515.8, and the f16 nearest to that is 516.
    let given =
        [block(&[-254., 1., -1., 0.999, 2.9, 253.]), block(&[1e9, -600.]), block(&[]), block(&[1e-40])];
    let kept = [block(&[-254., 2., -2., 0., 2., 254.]), block(&[127. * 516., -516.]), block(&[]), block(&[])];
    // A lone token's result is its value.
    for cpu in all_paths() {
        let found =
            run(&cpu, &attention([1, 1, 128], None), &step(0, 1), &[&[0.; 128], &[0.; 128], &given.concat()]);
        assert_eq!(found, kept.concat(), "{}", cpu.name());
    }
}

#[test]
fn a_nan_spoils_its_block_and_no_other() {
    let mut spoilt = [1.0; 64];
    spoilt[40] = f32::NAN;
    for cpu in all_paths() {
        let nans = |k: &[f32], v: &[f32]| {
            let found = run(&cpu, &attention([1, 1, 64], None), &step(0, 1), &[&[1.0; 64], k, v]);
            (0..64).filter(|&at| found[at].is_nan()).collect::<Vec<_>>()
        };
        assert!(nans(&[1.0; 64], &spoilt).into_iter().eq(32..64), "{}", cpu.name());
        assert!(nans(&spoilt, &[1.0; 64]).into_iter().eq(0..64), "{}", cpu.name());
    }
}

#[test]
fn attention_over_codes_matches_the_reference() {
    let mut random = Random(10);
    for (dims, window) in
        [([2, 2, 32], None), ([6, 2, 96], Some(70)), ([7, 1, 64], None), ([4, 2, 128], Some(9))]
    {
        let graph = attention(dims, window);
        let [q, k, v] = [dims[0], dims[1], dims[1]].map(|heads| {
            let mut values = random.values(140 * heads * dims[2]);
            // Blocks of different sizes, so that a step from the wrong one shows.
            for block in values.chunks_mut(32) {
                let size = random.pick(&[0.1, 0.5, 2.0]);
                block.iter_mut().for_each(|value| *value *= size);
            }
            values
        });
        let part = |position, len| Segment { len, position, pages: vec![4, 0, 2], ..Segment::default() };
        let other = |position, len| Segment { len, position, pages: vec![3], ..Segment::default() };
        let steps = [vec![part(0, 131), other(0, 9)], vec![other(9, 1), part(131, 1)], vec![part(132, 5)]]
            .map(|segments| Step {
                segments: segments.clone(),
                ..step(0, segments.iter().map(|s| s.len).sum())
            });
        let results = |cpu: &Cpu| {
            let mut program = poisoned(cpu, &graph, &steps[0]);
            steps
                .iter()
                .flat_map(|step| run_on(&mut *program, &graph, step, &[&q, &k, &v]))
                .collect::<Vec<_>>()
        };
        let expected = results(&Cpu::reference());
        for cpu in fast_paths(3) {
            assert_close(&cpu, &results(&cpu), &expected);
        }
    }
}
