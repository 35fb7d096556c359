//! The tensor library through its public interface: every op against plain loops, and how a device behaves.
//!
//! The CPU and a real GPU meet the whole grid of types and layouts. A software GPU takes a second to compile
//! a product, so it meets a part of the grid in which every op still has every type.

mod anchors;
mod batches;
mod bits;
mod case;
mod draw;
mod errors;
mod grid;
mod kernels;
mod memory;
mod op;
mod realistic;
mod reference;
mod sharing;
mod subjects;
mod trust;
mod views;
mod weights;

/// A family is listed for each subject whose kernels for it differ from those of the subjects before.
macro_rules! families {
    ($($module:ident, $form:ident: $($family:ident),+;)+) => {$(
        mod $module {
            $(#[test]
            fn $family() {
                if let Some(subject) = crate::subjects::Subject::open(crate::subjects::Form::$form) {
                    crate::grid::$family(&subject);
                    subject.conclude();
                }
            })+
        }
    )+};
}

families! {
    cpu, Cpu: arithmetic, activations, moves, rope, embedding, softmax, norms, group_norm, gemm,
        gemm_of_one_row, linear, linear_of_few_rows, linear_of_blocks, conv2d, attention,
        attention_of_few_queries;
    portable, Portable: arithmetic, activations, moves, rope, embedding, softmax, norms, group_norm, gemm,
        gemm_of_one_row, linear, linear_of_few_rows, linear_of_blocks, conv2d, attention,
        attention_of_few_queries;
    subgroup, Subgroup: softmax, norms, group_norm, linear_of_few_rows, linear_of_blocks;
    matrix, Matrix: gemm, linear, linear_of_blocks, conv2d, attention;
    matrix_as_on_metal, MatrixAsOnMetal: gemm, linear_of_blocks, conv2d, attention;
}
