mod arrays;
mod blocks;
mod builder;
mod bytes;
mod plan;
mod slots;
mod stage;
mod step;

use std::fmt::Debug;

use pewter_graph::{Builder, Result, Rows, Shape, Tensor, Weight};

#[track_caller]
fn assert_fails<T: Debug>(result: Result<T>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "{message:?} does not say {words:?}");
}

/// An input with a row for each token.
fn input(builder: &mut Builder, inner: &[usize]) -> Tensor {
    builder.input(Shape::new(Rows::Tokens, inner))
}

fn ones(builder: &mut Builder, dims: &[usize]) -> Tensor {
    builder.weight(Weight::from_f32("ones", dims, &vec![1.0; dims.iter().product()]).unwrap())
}
