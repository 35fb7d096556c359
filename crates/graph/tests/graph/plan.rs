use pewter_graph::{Builder, Capacity, Lifetime, MemoryPlan, Rows};

use crate::input;

const CAPACITY: Capacity = Capacity { tokens: 7, outputs: 2, pages: 0, slots: 0 };

#[test]
fn live_values_never_share_a_buffer_and_all_fit() {
    let mut state = 1u64;
    let mut below = |limit: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 33) as usize % limit
    };
    for _ in 0..300 {
        let mut value = || {
            let (first, rows) = (below(30), [Rows::Tokens, Rows::Outputs, Rows::Fixed(3)][below(3)]);
            let last = if below(10) == 0 { usize::MAX } else { first + below(6) };
            (below(8) > 0).then(|| Lifetime { first, last, rows, row_bytes: 4 + 4 * below(50) })
        };
        let values: Vec<Option<Lifetime>> = (0..40).map(|_| value()).collect();
        let plan = MemoryPlan::new(&values);
        let sizes: Vec<usize> = plan.buffer_bytes(CAPACITY).collect();
        for (index, value) in values.iter().enumerate() {
            assert_eq!(plan.buffer_of(index).is_some(), value.is_some());
            let (Some(a), Some(buffer)) = (value, plan.buffer_of(index)) else { continue };
            assert!(sizes[buffer] >= CAPACITY.rows(a.rows) * a.row_bytes);
            for b in (0..index).filter(|&other| plan.buffer_of(other) == Some(buffer)).flat_map(|b| values[b])
            {
                assert!(a.last < b.first || b.last < a.first, "{a:?} and {b:?} share a buffer");
            }
        }
    }
}

#[test]
fn a_chain_takes_turns_with_two_buffers_besides_its_input() {
    let mut b = Builder::new();
    let first = input(&mut b, &[10]);
    let last = (0..20).fold(first, |x, _| b.add(x, x).unwrap());
    b.output(last).unwrap();
    let sizes: Vec<usize> = MemoryPlan::for_graph(&b.finish()).buffer_bytes(CAPACITY).collect();
    assert_eq!(sizes, [7 * 10 * 4; 3]);
}

#[test]
fn a_view_keeps_its_root_alive() {
    let mut b = Builder::new();
    let x = input(&mut b, &[8]);
    let root = b.add(x, x).unwrap();
    let view = b.slice(root, 1, 4..8).unwrap();
    let mut later: Vec<_> = (0..3).map(|_| b.add(x, x).unwrap()).collect();
    later.push(b.copy(view).unwrap());
    let plan = MemoryPlan::for_graph(&b.finish());
    for tensor in later.into_iter().chain([x]) {
        assert_ne!(plan.buffer_of(tensor.index()), plan.buffer_of(root.index()));
    }
}

#[test]
fn a_small_value_that_lives_long_takes_no_large_buffer() {
    let value = |(first, last, row_bytes)| Some(Lifetime { first, last, rows: Rows::Fixed(1), row_bytes });
    let plan = MemoryPlan::new(&[(0, 1, 1000), (2, 9, 4), (3, 4, 1000), (5, 6, 8)].map(value));
    assert_eq!(Vec::from_iter(plan.buffer_bytes(CAPACITY)), [1000, 4]);
}
