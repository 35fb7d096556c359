use pewter_graph::{Builder, DType};

use crate::{assert_fails, input, ones};

#[test]
fn a_stage_takes_and_gives_the_roots_that_cross_its_edges() {
    let mut b = Builder::new();
    let x = input(&mut b, &[8]);
    let weights = [ones(&mut b, &[8, 8]), ones(&mut b, &[4, 8])];
    let hidden = b.linear(x, weights[0], None).unwrap();
    let first = b.add(hidden, x).unwrap();
    b.next_layer();
    let second = b.linear(first, weights[1], None).unwrap();
    b.next_layer();
    let skipping = b.slice(first, 1, 2..6).unwrap();
    let third = b.add(second, skipping).unwrap();
    b.output(third).unwrap();
    let graph = b.finish();
    assert_eq!(graph.layer_count(), 3);

    for (layers, nodes, inputs, outputs, held) in [
        (0..1, 2, vec![x], vec![first], &weights[..1]),
        (1..2, 1, vec![first], vec![second], &weights[1..]),
        (2..3, 1, vec![first, second], vec![third], &[]),
        (0..2, 3, vec![x], vec![first, second], &weights),
        (0..3, 4, vec![x], vec![third], &weights),
    ] {
        let stage = graph.stage(graph.layer_nodes(layers.clone())).unwrap();
        assert_eq!(
            (stage.nodes().len(), stage.inputs(), stage.outputs()),
            (nodes, &*inputs, &*outputs),
            "{layers:?}"
        );
        assert_eq!(stage.weights().map(|(tensor, _)| tensor).collect::<Vec<_>>(), held, "{layers:?}");
    }
}

#[test]
fn layers_that_share_a_cache_are_not_parted() {
    let mut b = Builder::new();
    let x = input(&mut b, &[1, 8]);
    let (shared, own) = (b.kv_state(1, 8).unwrap(), b.kv_state(1, 8).unwrap());
    b.cache_write(x, x, shared).unwrap();
    b.next_layer();
    b.attention(x, shared, 1.0, None).unwrap();
    b.next_layer();
    b.cache_write(x, x, own).unwrap();
    let graph = b.finish();
    assert_fails(graph.stage(0..1), "share a cache");
    assert_fails(graph.stage(1..3), "share a cache");
    assert_eq!([0..1, 1..3, 2..3].map(|nodes| graph.unbroken(nodes)), [0..2, 0..3, 2..3]);
    let reader = graph.piece(1..2).unwrap();
    assert_eq!((reader.nodes().len(), reader.inputs().len()), (2, 3), "it fills the cache itself");
    for (layers, state) in [(0..2, shared), (2..3, own)] {
        let stage = graph.stage(graph.layer_nodes(layers)).unwrap();
        assert_eq!(stage.used_states().map(|(id, _)| id).collect::<Vec<_>>(), [state]);
        assert_eq!(stage.state_bytes_per_token(), 32);
    }
}

#[test]
fn a_cache_type_reaches_every_stage_and_tells_graphs_apart() {
    let cached = |head_dims: [usize; 2]| {
        let mut b = Builder::new();
        for head_dim in head_dims {
            let (x, state) = (input(&mut b, &[3, head_dim]), b.kv_state(3, head_dim).unwrap());
            b.cache_write(x, x, state).unwrap();
            b.next_layer();
        }
        b.finish()
    };
    let wide = cached([32, 64]);
    let narrow = wide.clone().with_cache_type(DType::Q8_0).unwrap();
    assert_eq!([&wide, &narrow].map(|graph| graph.state_bytes_per_token()), [18 * 64, 18 * 34]);
    assert_eq!(narrow.stage(1..2).unwrap().state_bytes_per_token(), 12 * 34);
    assert_ne!(narrow.structure(), wide.structure());
    assert_eq!(narrow.with_cache_type(DType::F16).unwrap().structure(), wide.structure());
    assert_fails(wide.with_cache_type(DType::Q4_0), "choose an f16 or q8_0");
    assert_fails(cached([32, 80]).with_cache_type(DType::Q8_0), "this model's is 80; use an f16 KV cache");
}
