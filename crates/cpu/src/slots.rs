//! Binds the tensors of a single node to the caller's memory.

use pewter_graph::{Error, Graph, Node, Origin, Result, Tensor, TensorInfo, ensure};

use crate::array::{Array, Operands, Target};

/// The memory of the tensors that are [`Origin::External`] with one slot number.
#[derive(Debug)]
pub enum Slot<'a> {
    Read(&'a [u8]),
    Write(&'a mut [u8]),
}

impl Slot<'_> {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Read(bytes) => bytes,
            Self::Write(bytes) => bytes,
        }
    }
}

/// Checks all that the kernels' safety rests on, and then calls `compute` unless the result is empty.
pub fn bind(
    graph: &Graph,
    slots: &mut [Slot<'_>],
    compute: &dyn Fn(&Node, &Operands<'_>) -> Result<()>,
) -> Result<()> {
    let [node] = graph.nodes() else {
        let count = graph.nodes().len();
        return Err(Error::Invalid(format!("a graph that is run directly must have one node, not {count}")));
    };
    let name = node.op.name();
    let Some(result) = node.output.filter(|_| !node.op.depends_on_step()) else {
        return Err(Error::Invalid(format!("{name} depends on a step; compile its graph instead")));
    };
    let to = graph.info(result);
    let written = checked_slot(to, slots)?;
    ensure!(
        is_distinct(to),
        "the elements of the result, {:?} with strides of {:?}, overlap or interleave",
        to.shape,
        to.strides
    );
    for input in node.op.inputs().into_iter().filter(|&input| graph.weight(input).is_none()) {
        let from = graph.info(input);
        let same = (from.dtype, &from.shape, &from.strides, from.offset)
            == (to.dtype, &to.shape, &to.strides, to.offset);
        ensure!(
            checked_slot(from, slots)? != written || same && node.op.may_overwrite(input),
            "{name} cannot read slot {written} while it writes its result there"
        );
    }
    let (before, [Slot::Write(memory), after @ ..]) = slots.split_at_mut(written) else {
        return Err(Error::Invalid(format!("the result of {name} is in slot {written}, which is read-only")));
    };
    // SAFETY: the elements were found to be distinct.
    let out = unsafe { Target::new(to, rows(to), memory) };
    let find = |tensor: Tensor| {
        let info = graph.info(tensor);
        match info.origin {
            Origin::External(slot) if slot < written => Array::new(info, rows(info), before[slot].bytes()),
            Origin::External(slot) if slot > written => {
                Array::new(info, rows(info), after[slot - written - 1].bytes())
            }
            _ => *out,
        }
    };
    if out.count() == 0 { Ok(()) } else { compute(node, &Operands { graph, out: &out, find: &find }) }
}

fn rows(info: &TensorInfo) -> usize {
    pewter_graph::Capacity::default().rows(info.shape.rows)
}

/// The size and the stride of each dimension.
fn axes(info: &TensorInfo) -> impl Iterator<Item = (usize, usize)> {
    std::iter::once(rows(info)).chain(info.shape.inner.iter().copied()).zip(info.strides.iter().copied())
}

/// The slot that `info` lies within.
fn checked_slot(info: &TensorInfo, slots: &[Slot<'_>]) -> Result<usize> {
    let TensorInfo { dtype, shape, strides, offset, origin } = info;
    let &Origin::External(slot) = origin else {
        return Err(Error::Invalid(format!(
            "{dtype} {shape:?} is neither in a slot nor a weight, so its graph must be compiled"
        )));
    };
    ensure!(slot < slots.len(), "{dtype} {shape:?} is in slot {slot}, but {} slots were given", slots.len());
    ensure!(strides.len() == 1 + shape.inner.len(), "{shape:?} cannot have the strides {strides:?}");
    let last = axes(info).try_fold(*offset, |at, (len, stride)| {
        stride.checked_mul(len.saturating_sub(1)).and_then(|reach| at.checked_add(reach))
    });
    let (is_empty, available) = (axes(info).any(|(len, _)| len == 0), slots[slot].bytes().len());
    ensure!(
        is_empty || last.is_some_and(|last| last < available / dtype.block_bytes()),
        "{dtype} {shape:?} with strides of {strides:?} from element {offset} does not fit in the {available} \
         bytes of slot {slot}"
    );
    Ok(slot)
}

/// Whether each dimension steps past all that those with shorter strides reach.
fn is_distinct(info: &TensorInfo) -> bool {
    let moving = || axes(info).enumerate().filter(|(_, (len, _))| *len > 1);
    axes(info).any(|(len, _)| len == 0)
        || moving().all(|(axis, (_, stride))| {
            let shorter = moving().filter(|&(other, (_, step))| other != axis && step <= stride);
            shorter.map(|(_, (len, step))| (len - 1) * step).sum::<usize>() < stride
        })
}
