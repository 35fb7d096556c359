//! Views against index arithmetic.

use pewter_graph::View;
use pewter_runtime::tensor::{DType, Device, Tensor};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

use super::devices::{counter, counting, devices, refused, values};
use crate::harness::call::places;

/// A view as a plain array: which element of the whole tensor each of its own is.
#[derive(Debug, Clone)]
struct Model {
    dims: Vec<usize>,
    elements: Vec<usize>,
}

impl Model {
    /// The array of `dims` whose index `i` along axis `a` is `first[a] + i` along axis `axes[a]` of this one.
    fn select(&self, dims: Vec<usize>, axes: &[usize], first: &[usize]) -> Self {
        let own = View::dense(&self.dims).unwrap().strides;
        let steps = Vec::from_iter(axes.iter().map(|&axis| own[axis]));
        let start = first.iter().zip(&steps).map(|(first, step)| first * step).sum();
        Self {
            elements: places(start, &dims, &steps).into_iter().map(|at| self.elements[at]).collect(),
            dims,
        }
    }

    /// Whether an offset and strides can describe it.
    fn is_strided(&self) -> bool {
        let own = View::dense(&self.dims).unwrap().strides;
        let stride = |(&dim, &step): (&usize, &usize)| {
            self.elements[step * usize::from(dim > 1)].checked_sub(self.elements[0])
        };
        let strides: Option<Vec<usize>> = self.dims.iter().zip(&own).map(stride).collect();
        strides.is_some_and(|strides| places(self.elements[0], &self.dims, &strides) == self.elements)
    }
}

fn failed(error: pewter_runtime::Error) -> TestCaseError {
    TestCaseError::fail(error.to_string())
}

/// Takes one step, which `numbers` chooses, in both the tensor and its model.
fn step(
    tensor: &Tensor,
    model: &Model,
    [kind, a, b, c]: [usize; 4],
) -> Result<(Tensor, Model), TestCaseError> {
    let (rank, mut dims) = (model.dims.len(), model.dims.clone());
    let (mut axes, mut first) = (Vec::from_iter(0..rank), vec![0; rank]);
    let view = match kind % 4 {
        0 => {
            let axis = a % rank;
            first[axis] = b % dims[axis];
            dims[axis] -= first[axis] + c % (dims[axis] - first[axis]) / 2;
            tensor.slice(axis, first[axis]..first[axis] + dims[axis])
        }
        1 => {
            axes.swap(a % rank, b % rank);
            dims.swap(a % rank, b % rank);
            tensor.transpose(a % rank, b % rank)
        }
        2 => {
            axes.rotate_left(a % rank);
            axes.swap(b % rank, c % rank);
            dims = axes.iter().map(|&axis| model.dims[axis]).collect();
            tensor.permute(&axes)
        }
        _ => {
            let (mut left, mut dims) = (model.elements.len(), Vec::new());
            for choice in [a, b, c].into_iter().take(kind / 4 % 4) {
                let divisors = Vec::from_iter((1..=left).filter(|divisor| left.is_multiple_of(*divisor)));
                dims.push(divisors[choice % divisors.len()]);
                left /= dims[dims.len() - 1];
            }
            dims.push(left);
            let reshaped = Model { dims, ..model.clone() };
            let view = tensor.reshape(&reshaped.dims);
            prop_assert_eq!(view.is_ok(), reshaped.is_strided(), "{:?} as {:?}", tensor.strides(), reshaped);
            return Ok(view.map_or((tensor.clone(), model.clone()), |view| (view, reshaped)));
        }
    };
    Ok((view.map_err(failed)?, model.select(dims, &axes, &first)))
}

fn check(
    device: &Device,
    dtype: usize,
    dims: Vec<usize>,
    steps: Vec<[usize; 4]>,
) -> Result<(), TestCaseError> {
    let len = dims.iter().product();
    let whole = device.empty([DType::F32, DType::F16, DType::BF16][dtype], &dims).map_err(failed)?;
    whole.write(&counting(len)).map_err(failed)?;
    let (mut view, mut model) = (whole.clone(), Model { dims, elements: (0..len).collect() });
    for numbers in steps {
        (view, model) = step(&view, &model, numbers)?;
    }
    prop_assert_eq!((view.dims(), view.len()), (&model.dims[..], model.elements.len()));
    prop_assert_eq!(&places(model.elements[0], view.dims(), view.strides()), &model.elements);
    prop_assert_eq!(view.is_contiguous(), model.elements.windows(2).all(|pair| pair[1] == pair[0] + 1));
    prop_assert_eq!(
        view.to_vec::<f32>().map_err(failed)?,
        Vec::from_iter(model.elements.iter().map(|&at| at as f32))
    );

    let (written, mut expected) =
        (Vec::from_iter(counting(view.len()).iter().map(|x| -1.0 - x)), counting(len));
    view.write(&written).map_err(failed)?;
    model.elements.iter().zip(written).for_each(|(&at, value)| expected[at] = value);
    prop_assert_eq!(whole.to_vec::<f32>().map_err(failed)?, expected);
    Ok(())
}

#[test]
fn chains_of_views_read_and_write_the_right_elements() {
    // BF16 counts exactly up to 256.
    let dims = prop::collection::vec(1..7usize, 1..5)
        .prop_filter("too large", |dims| dims.iter().product::<usize>() <= 256);
    let chains = (0..3usize, dims, prop::collection::vec(prop::array::uniform4(0..64usize), 0..6));
    for device in devices() {
        let cases = if device.info().kind == "software" { 150 } else { 3000 };
        let config = Config { cases, max_shrink_iters: 2000, failure_persistence: None, ..Config::default() };
        let outcome = TestRunner::new_with_rng(config, TestRng::from_seed(RngAlgorithm::ChaCha, &[0; 32]))
            .run(&chains, |(dtype, dims, steps)| check(&device, dtype, dims, steps));
        outcome.unwrap_or_else(|failure| panic!("on {device:?}: {failure}"));
    }
}

#[test]
fn splits_regions_and_repeats_share_the_elements() {
    for device in devices() {
        let x = counter(&device, &[2, 4]);
        let parts = x.split(1, &[1, 3]).unwrap();
        assert_eq!(
            [values(&parts[0]), values(&parts[1])],
            [vec![0.0, 4.0], vec![1.0, 2.0, 3.0, 5.0, 6.0, 7.0]]
        );
        assert_eq!(values(&x.strided(1, &[2, 3], &[0, 2]).unwrap()), [1.0, 3.0, 5.0, 1.0, 3.0, 5.0]);
        device.output(&x.slice(1, 1..).unwrap()).copy(&x.slice(1, ..=2).unwrap()).unwrap();
        assert_eq!(values(&x), [0.0, 0.0, 1.0, 2.0, 4.0, 4.0, 5.0, 6.0]);
        device.output(&x).concat(&[&parts[1], &parts[0]], 1).unwrap();
        assert_eq!(values(&x), [0.0, 1.0, 2.0, 0.0, 4.0, 5.0, 6.0, 4.0]);

        let square = counter(&device, &[2, 2]);
        device.output(&square).add(&square, &square.transpose(0, 1).unwrap()).unwrap();
        assert_eq!(values(&square), [0.0, 3.0, 3.0, 6.0]);
        let deep = counter(&device, &[2; 8]).permute(&[7, 6, 5, 4, 3, 2, 1, 0]).unwrap();
        assert_eq!(values(&deep), Vec::from_iter((0..=255u8).map(|index| f32::from(index.reverse_bits()))));
    }
}

#[test]
fn a_view_that_cannot_be_is_refused() {
    let x = counter(&super::devices::cpu(), &[2, 3]);
    let turned = x.transpose(0, 1).unwrap();
    refused(x.slice(2, ..), &["[2, 3]", "axis 2"]);
    refused(x.slice(1, 2..4), &["[2, 3]", "2..4"]);
    refused(x.slice(1, 1..1), &["[2, 3]", "1..1"]);
    refused(x.slice(1, ..=usize::MAX), &["[2, 3]"]);
    refused(x.split(1, &[1, 1]), &["[2, 3]", "[1, 1]"]);
    refused(x.split(1, &[usize::MAX, 4]), &["[2, 3]"]);
    refused(x.transpose(0, 2), &["[2, 3]", "axis 2"]);
    refused(x.permute(&[1, 1]), &["[2, 3]", "[1, 1]"]);
    refused(x.reshape(&[4, 2]), &["[2, 3]", "[4, 2]"]);
    refused(turned.reshape(&[6]), &["[3, 2]", "[6]", "copy"]);
    refused(x.strided(1, &[2, 3], &[3, 1]), &["7 elements", "has 6"]);
    refused(x.strided(0, &[3], &[usize::MAX]), &["has 6"]);
    refused(x.strided(0, &[2, 3], &[1]), &["[2, 3]", "[1]"]);
    refused(turned.strided(0, &[2], &[1]), &["contiguous"]);
    refused(x.strided(0, &[2, 2], &[1, 1]).unwrap().write(&[0f32; 4]), &["repeat"]);
    assert_eq!(values(&x), counting(6));
}
