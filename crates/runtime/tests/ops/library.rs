//! The tensor library as a subject, through its public interface.

use pewter_gpu::Tuning;
use pewter_graph::{self as graph, Function, Window};
use pewter_runtime::tensor::{
    Activation, AttentionOptions, Conv2dOptions, DType, Device, HeadLayout, Ops, RopePairs, Tensor, bf16,
    f16, open_with,
};
use pewter_runtime::{Options, Result, Tier};

use crate::harness::call::{Call, Memories, Memory, Operand, Output, Written};
use crate::harness::draw::{Form, Share};
use crate::harness::op::{Layout, Op};
use crate::harness::{Checked, Runner, Subject, Table};
use crate::tensor::devices::{adapter_with, unchecked};

const TYPES: [DType; 15] = {
    use DType::*;
    [F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS]
};

pub fn graph_type(dtype: DType) -> graph::DType {
    graph::DType::WEIGHTS.into_iter().find(|other| format!("{other:?}") == format!("{dtype:?}")).unwrap()
}

fn library_type(dtype: graph::DType) -> DType {
    TYPES.into_iter().find(|other| format!("{other:?}") == format!("{dtype:?}")).unwrap()
}

/// The CPU and a real GPU take the whole of each grid.
pub fn subject(device: Device, form: Form) -> Subject {
    let share = match &*device.info().kind {
        "cpu" => Share::Whole,
        "software" => Share::Few,
        _ => Share::Roomy,
    };
    let name = format!("the tensor library on {}, {form:?}", device.info().name);
    let run = move |call: &Call, memories: &Memories| run(&device, call, memories);
    Subject::new(name, Runner::Library(Box::new(run)), form, share)
}

/// One form is open at a time, since NVIDIA's driver opens only a few dozen devices at once. Their kernels run
/// unchecked, so that no fallback hides a fault.
pub fn check_on_the_gpu(table: Table) {
    let forms = [Form::Portable, Form::Subgroup, Form::Matrix, Form::MatrixAsOnMetal];
    for (form, tier) in forms.into_iter().zip([Tier::Portable, Tier::Subgroup, Tier::Matrix, Tier::Matrix]) {
        let Some(adapter) = adapter_with(tier) else { return };
        let own = Tuning::for_device(adapter.caps());
        let tuning = match form {
            Form::MatrixAsOnMetal => {
                Tuning { packed_halves: false, int8_activations: false, repack: false, ..own }
            }
            Form::Matrix => Tuning { repack: true, ..own },
            _ => own,
        };
        let device = open_with(&Options { max_tier: Some(tier), ..unchecked() }, Some(tuning)).unwrap();
        table.check(&[subject(device, form)]);
    }
}

fn upload(device: &Device, Memory { operand, dims, elements, bytes }: &Memory) -> Result<Tensor> {
    let (dtype, each) = (library_type(operand.dtype), elements.iter().copied());
    if !operand.is_weight {
        return device.empty(dtype, dims).and_then(|tensor| tensor.write(elements).map(|()| tensor));
    }
    let weight = match dtype {
        DType::F32 => device.weight(elements, dims),
        DType::F16 => device.weight(&Vec::from_iter(each.map(f16::from_f32)), dims),
        DType::BF16 => device.weight(&Vec::from_iter(each.map(bf16::from_f32)), dims),
        _ => device.weight_from_bytes(bytes, dtype, dims),
    };
    weight.map(|weight| Tensor::clone(&weight))
}

fn run(device: &Device, call: &Call, Memories { all, written, out }: &Memories) -> Checked<Written> {
    let mut wholes: Vec<_> = all
        .iter()
        .map(|memory| memory.as_ref().map(|memory| upload(device, memory)).transpose())
        .collect::<Result<_>>()?;
    let view = |index: usize, of: &Operand| {
        let whole: &Tensor = wholes[index].as_ref().unwrap();
        if of.is_all_of(whole.dims()) {
            Ok(whole.clone())
        } else {
            whole.strided(of.offset, &of.dims, &of.strides)
        }
    };
    let views =
        call.operands.iter().enumerate().map(|(index, of)| of.as_ref().map(|of| view(index, of)).transpose());
    let (ops, is_new) = match call.output {
        Output::New => (Ops::clone(device), true),
        Output::Typed(dtype) => (device.output_type(library_type(dtype)), true),
        _ => (device.output(&view(*written, out)?), false),
    };
    let result = call.op.apply(device, &ops, &views.collect::<Result<Vec<_>>>()?)?;
    let (dims, strides) = (result.dims(), result.strides());
    let is_placed = || (0..dims.len()).all(|axis| dims[axis] == 1 || strides[axis] == out.strides[axis]);
    if (result.dtype(), dims) != (library_type(out.dtype), &out.dims[..]) || !is_placed() {
        Err(format!("it is {result} with strides {strides:?}, not {out}"))?;
    }
    if is_new {
        wholes[*written] = Some(result);
    }
    Ok(wholes.iter().map(|whole| whole.as_ref().map(Tensor::to_vec).transpose()).collect::<Result<_>>()?)
}

impl Op {
    pub fn apply(&self, device: &Device, ops: &Ops, operands: &[Option<Tensor>]) -> Result<Tensor> {
        let optional = |index: usize| operands.get(index).and_then(Option::as_ref);
        let given = |index: usize| optional(index).expect("the op needs this operand");
        let x = given(0);
        let heads = |layout| {
            if layout == Layout::TokensFirst { HeadLayout::TokensFirst } else { HeadLayout::HeadsFirst }
        };
        match *self {
            Self::Map(Function::Copy) => ops.copy(x),
            Self::Map(Function::Add) => ops.add(x, given(1)),
            Self::Map(Function::Mul) => ops.mul(x, given(1)),
            Self::Map(Function::Scale(factor)) => ops.scale(x, factor),
            Self::Map(Function::AddScaled(factor)) => ops.add_scaled(x, given(1), factor),
            Self::Map(Function::AddProduct) => ops.add_gated(x, given(1), given(2)),
            Self::Map(Function::Activate(function)) => ops.activate(x, activation(function)),
            Self::Map(Function::Gate(function)) => ops.gated(x, given(1), activation(function)),
            Self::Concat { axis } => ops.concat(&Vec::from_iter(operands.iter().flatten()), axis),
            Self::Upsample => ops.upsample_2x(x),
            Self::Softmax => ops.softmax(x),
            Self::Norm(norm) if norm.scale_offset == 1.0 => {
                ops.ada_layer_norm(x, given(1), optional(2), norm.eps)
            }
            Self::Norm(norm) if norm.centred => ops.layer_norm(x, optional(1), optional(2), norm.eps),
            Self::Norm(norm) => ops.rms_norm(x, optional(1), norm.eps),
            Self::GroupNorm(groups, norm) => ops.group_norm(x, groups, optional(1), optional(2), norm.eps),
            Self::Rope { theta, ref axes, ref positions, pairs, layout } => {
                let pairs =
                    if pairs == graph::RopePairs::Halves { RopePairs::Halves } else { RopePairs::Adjacent };
                ops.rope(x, &device.rope_table(theta, axes, positions)?, pairs, heads(layout))
            }
            Self::Embedding { ref ids } => ops.embedding(x, ids),
            Self::Gemm { alpha: 1.0, .. } if optional(2).is_none() => ops.matmul(x, given(1)),
            Self::Gemm { alpha, beta } => ops.gemm(alpha, x, given(1), beta, optional(2)),
            Self::Linear => ops.linear(x, given(1), optional(2)),
            Self::Conv2d(Window { stride: [down, across], before, after }) => {
                let options = Conv2dOptions::new().stride(down, across);
                let options = match before == after {
                    true => options.padding(before[0], before[1]),
                    false => options.uneven_padding([before[0], after[0]], [before[1], after[1]]),
                };
                ops.conv2d(x, given(1), optional(2), &options)
            }
            Self::Attention { layout, scale, causal, padding } => {
                let mut options = AttentionOptions::new().layout(heads(layout)).causal(causal);
                if let Some(scale) = scale {
                    options = options.scale(scale);
                }
                if let Some(mask) = optional(3) {
                    options = if padding { options.padding_mask(mask) } else { options.mask(mask) };
                }
                ops.attention(x, given(1), given(2), &options)
            }
            _ => unreachable!("the library has no {self:?}"),
        }
    }
}

fn activation(function: graph::Activation) -> Activation {
    match function {
        graph::Activation::Silu => Activation::Silu,
        graph::Activation::Gelu => Activation::Gelu,
        graph::Activation::GeluTanh => Activation::GeluTanh,
        graph::Activation::Sigmoid => Activation::Sigmoid,
        graph::Activation::Tanh => Activation::Tanh,
        graph::Activation::LeakyRelu(slope) => Activation::LeakyRelu(slope),
        graph::Activation::ReluSquared => unreachable!("only language models have it"),
    }
}
