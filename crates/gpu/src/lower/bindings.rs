use std::collections::BTreeMap;

use pewter_graph::PAGE_TOKENS;
use serde::Serialize;

use crate::dispatch::{Binding, Resource, Word};

/// The buffers and parameters of a dispatch, by the names that its kernel has for them.
#[derive(Clone)]
pub(super) struct Bindings {
    pub buffers: Vec<Binding>,
    pub params: Vec<Word>,
    /// The fields of the WGSL struct that holds those.
    pub fields: String,
}

/// What `kernels/include/prelude.wgsl` declares for every kernel.
#[derive(Serialize)]
pub struct Interface<'a> {
    bindings: BTreeMap<&'a str, Slot>,
    params: &'a str,
    page_tokens: usize,
}

#[derive(Serialize)]
struct Slot {
    slot: usize,
    written: bool,
}

impl<'a> Interface<'a> {
    pub fn new(buffers: &'a [Binding], params: &'a str) -> Self {
        let slot = |(buffer, slot): (&'a Binding, _)| (&*buffer.name, Slot { slot, written: buffer.written });
        Self { bindings: buffers.iter().zip(0..).map(slot).collect(), params, page_tokens: PAGE_TOKENS }
    }
}

impl Bindings {
    pub fn new() -> Self {
        Self { buffers: Vec::new(), params: Vec::new(), fields: String::new() }
            .read("step_data", Resource::StepData)
    }

    /// For a kernel with parameters, whose first axis of workgroups can be started a slice at a time.
    pub fn sliced() -> Self {
        Self::new().into_sliced()
    }

    pub fn into_sliced(self) -> Self {
        if self.params.is_empty() { self.word("first_group", Word::FirstGroup) } else { self }
    }

    pub fn read(self, name: impl Into<String>, resource: impl Into<Resource>) -> Self {
        self.with(name, resource, false)
    }

    pub fn write(self, name: impl Into<String>, resource: impl Into<Resource>) -> Self {
        self.with(name, resource, true)
    }

    pub fn read_if(self, name: impl Into<String>, resource: Option<impl Into<Resource>>) -> Self {
        match resource {
            Some(resource) => self.read(name, resource),
            None => self,
        }
    }

    /// A dispatch cannot bind one buffer both read-only and writable, so an op that works in place has its
    /// input writable too.
    pub fn with(mut self, name: impl Into<String>, resource: impl Into<Resource>, written: bool) -> Self {
        let resource = resource.into();
        self.buffers.push(Binding { name: name.into(), resource, written });
        let shared =
            |binding: &Binding| binding.resource == resource && matches!(resource, Resource::External(_));
        if self.buffers.iter().any(|binding| shared(binding) && binding.written) {
            self.buffers.iter_mut().for_each(|binding| binding.written |= shared(binding));
        }
        self
    }

    pub fn word(self, name: &str, word: Word) -> Self {
        self.suffixed([name, ""], word)
    }

    pub fn suffixed(mut self, [name, suffix]: [&str; 2], word: Word) -> Self {
        self.fields.extend([
            "    ",
            name,
            suffix,
            if matches!(word, Word::Float(_)) { ": f32,\n" } else { ": u32,\n" },
        ]);
        self.params.push(word);
        self
    }

    pub fn index(self, name: &str, index: usize) -> Self {
        self.word(name, Word::Index(index as u32))
    }

    pub fn float(self, name: &str, number: f32) -> Self {
        self.word(name, Word::Float(number))
    }
}
