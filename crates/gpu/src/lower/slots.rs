//! Copies of slots, each before the first kernel that uses its state.

use minijinja::context;

use super::{Bindings, Lowering};
use crate::dispatch::Resource;
use crate::footprint::unit_bytes;

const THREADS: usize = 256;
const THREAD_BYTES: usize = 16;

impl Lowering<'_> {
    pub(super) fn copy_slots(&mut self) {
        for id in self.graph.nodes()[self.nodes.clone()].iter().filter_map(|node| node.op.state()) {
            let state = self.graph.states()[id.index()];
            if state.slot_units() == 0 || !self.copied.insert(id) {
                continue;
            }
            self.begin("copy_slots");
            let [first, second] = unit_bytes(state).map(|bytes| state.slot_units() * bytes / THREAD_BYTES);
            let bindings =
                Bindings::sliced().write("first", Resource::Keys(id)).write("second", Resource::Values(id));
            let bindings = bindings.index("first_len", first).index("second_len", second);
            self.emit("copy_slots", "", bindings, context! { threads => THREADS }, move |step| {
                [first.max(second).div_ceil(THREADS), step.copies, 1]
            });
        }
    }
}
