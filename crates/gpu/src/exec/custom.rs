//! Kernels that the library's user wrote.

use naga::valid::{Capabilities, ValidationFlags, Validator};
use naga::{AddressSpace, ShaderStage, StorageAccess};
use pewter_graph::{Error, Result, ensure};

use super::Buffer;
use crate::Gpu;
use crate::compiler::{Interface, Pipeline, Slot};
use crate::dispatch::{MAX_GROUPS, MAX_WORDS};

pub struct CustomKernel {
    name: String,
    pub(super) pipeline: Pipeline,
    pub(super) interface: Interface,
    /// One more than the module's last binding, which this entry point need not use.
    declared: usize,
}

/// The leading bytes of a buffer.
pub struct Argument {
    pub buffer: Buffer,
    pub bytes: usize,
}

impl Argument {
    pub(super) fn bound_bytes(&self) -> u64 {
        self.bytes.next_multiple_of(4) as u64
    }
}

impl CustomKernel {
    /// What is wrong with the source is an [`Error::Invalid`].
    pub fn compile(gpu: &Gpu, wgsl: &str, entry_point: &str) -> Result<Self> {
        let (interface, declared) = reflect(wgsl, entry_point)?;
        let pipeline =
            gpu.device.compiler.custom(wgsl, entry_point, &interface).map_err(|error| match error {
                Error::Device(text) => {
                    Error::Invalid(text.rsplit_once("; ").map_or(&*text, |(cause, _)| cause).into())
                }
                other => other,
            })?;
        Ok(Self { name: entry_point.into(), pipeline, interface, declared })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Finds what wgpu would only report when the whole submission fails.
    pub(super) fn check(&self, arguments: &[Argument], params: &[u32], groups: [u32; 3]) -> Result<()> {
        let (name, Interface { slots, param_words }) = (&self.name, &self.interface);
        let needed = slots.iter().map(|slot| slot.binding as usize + 1).max().unwrap_or(0);
        ensure!(
            (needed..=self.declared).contains(&arguments.len()),
            "the kernel {name} has {needed} bindings, but was given {} tensors",
            arguments.len()
        );
        ensure!(
            params.len() == *param_words,
            "the kernel {name} takes {param_words} words of parameters, but was given {}",
            params.len()
        );
        ensure!(
            groups.iter().all(|&count| (1..=MAX_GROUPS).contains(&(count as usize))),
            "cannot start {groups:?} workgroups; each count must be from 1 to {MAX_GROUPS}"
        );
        let argument = |slot: &Slot| &arguments[slot.binding as usize];
        for slot @ &Slot { binding, written, least_bytes } in slots {
            let Argument { buffer, bytes } = argument(slot);
            ensure!(
                argument(slot).bound_bytes() >= least_bytes,
                "binding {binding} of {name} needs at least {least_bytes} bytes, but its tensor has {bytes}"
            );
            if let Some(other) = slots.iter().find(|other| {
                written && !other.written && argument(other).buffer.wgpu_buffer() == buffer.wgpu_buffer()
            }) {
                return Err(Error::Invalid(format!(
                    "bindings {binding} and {} of {name} share memory, but only one is read_write; make both so, or copy one",
                    other.binding
                )));
            }
        }
        Ok(())
    }
}

fn reflect(wgsl: &str, entry_point: &str) -> Result<(Interface, usize)> {
    let module =
        naga::front::wgsl::parse_str(wgsl).map_err(|error| Error::Invalid(error.emit_to_string(wgsl)))?;
    let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module);
    let info = info.map_err(|error| Error::Invalid(error.emit_to_string(wgsl)))?;
    let kernels =
        || module.entry_points.iter().enumerate().filter(|(_, entry)| entry.stage == ShaderStage::Compute);
    let Some((entry, _)) = kernels().find(|(_, entry)| entry.name == entry_point) else {
        let names = Vec::from_iter(kernels().map(|(_, entry)| &entry.name));
        return Err(Error::Invalid(format!(
            "there is no @compute function {entry_point:?}; the source has {names:?}"
        )));
    };
    let (mut interface, mut declared) = (Interface { slots: Vec::new(), param_words: 0 }, 0);
    for (handle, variable) in module.global_variables.iter() {
        let bytes = module.types[variable.ty].inner.size(module.to_ctx());
        let name = variable.name.as_deref().unwrap_or("a variable");
        declared = declared.max(variable.binding.as_ref().map_or(0, |place| place.binding as usize + 1));
        match (variable.space, &variable.binding) {
            _ if info.get_entry_point(entry)[handle].is_empty() => {}
            (AddressSpace::Storage { access }, Some(place)) if place.group == 0 => {
                interface.slots.push(Slot {
                    binding: place.binding,
                    written: access.contains(StorageAccess::STORE),
                    least_bytes: bytes.into(),
                })
            }
            (AddressSpace::Immediate, _) => {
                interface.param_words = bytes.div_ceil(4) as usize;
                ensure!(
                    interface.param_words <= MAX_WORDS,
                    "{name} has {bytes} bytes, but parameters end at {}",
                    4 * MAX_WORDS
                );
            }
            (_, Some(_)) => {
                return Err(Error::Invalid(format!(
                    "{name} cannot be bound; make it var<storage> in @group(0) for a tensor, or var<immediate> for parameters"
                )));
            }
            (_, None) => {}
        }
    }
    Ok((interface, declared))
}
