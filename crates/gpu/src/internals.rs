//! What `pewter-msl` needs to compile and run a lowered graph without a device. It is not a stable interface.

use pewter_graph::{Result, Weight};

pub use crate::dispatch::{Constant, Dispatch, Lowered, Resource, Slice};
pub use crate::exec::fence::Fence;
pub use crate::exec::host_table::HostTable;
pub use crate::footprint::pool_bytes;
use crate::layout::Layout;
pub use crate::lower::lower;
pub use crate::precompiled::translate::Shader;
pub use crate::shader::KERNELS;
pub use crate::step_data::pack as pack_step;

/// The byte of its buffer at which a copied matrix starts, and its bytes from there.
pub fn copy_of_matrix(weight: &Weight, layout: &Layout) -> Result<(usize, Vec<u8>)> {
    let mut bytes = vec![0; weight.byte_len()];
    weight.read_rows(0, &mut bytes)?;
    Ok((layout.origin_of_copy(weight), if layout.reorders() { layout.split(&bytes).concat() } else { bytes }))
}
