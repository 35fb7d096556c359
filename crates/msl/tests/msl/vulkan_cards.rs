//! Neither a Mac nor a software driver has matrices of 16x16, so no other test without a card sees their kernels.

use std::collections::BTreeMap;

use pewter_gpu::internals::{Shader, lower};
use pewter_gpu::{Api, Caps, Profile, Target};
use pewter_graph::DType;

use crate::graphs;

#[test]
fn the_kernels_for_matrices_of_16_translate_and_fit_the_workgroup_memory() {
    let card = Caps {
        api: Api::Vulkan,
        family: None,
        subgroup_widths: Some((32, 32)),
        matrix_sides: vec![16],
        workgroup_memory_bytes: 48 << 10,
        ..Profile::ALL[2].caps()
    };
    let forms = [DType::Q4_K, DType::BF16].map(graphs::every_form_of);
    let (graphs, target) =
        ([&forms, &graphs::layers()[..], &graphs::tensor_ops()].concat(), Target::new(&card, None));
    let dispatches = graphs.iter().flat_map(|graph| lower(graph, &target).unwrap().dispatches);
    let on_matrices = dispatches.filter(|dispatch| dispatch.kernel.template.ends_with("_matrix"));
    let kernels = BTreeMap::from_iter(on_matrices.map(|dispatch| (dispatch.kernel.key(), dispatch)));
    for dispatch in kernels.values() {
        let shader = Shader::new(dispatch).unwrap();
        shader.spirv(false).unwrap();
        let bytes: usize = shader.workgroup_bytes().iter().sum();
        assert!(bytes <= card.workgroup_memory_bytes, "{} takes {bytes} bytes", dispatch.label);
    }
    let mut templates = Vec::from_iter(kernels.values().map(|dispatch| dispatch.kernel.template));
    templates.dedup();
    assert_eq!(templates, ["attend_matrix", "attention_matrix", "linear_matrix", "matmul_matrix"]);
}
