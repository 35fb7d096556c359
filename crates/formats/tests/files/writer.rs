//! Writes GGUF files byte by byte, as the format's specification lays them out.

use pewter_formats::Result;
use pewter_formats::gguf::{Header, Prefix};

pub fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

pub fn array(kind: u32, count: u64, items: &[u8]) -> Vec<u8> {
    [&kind.to_le_bytes()[..], &count.to_le_bytes(), items].concat()
}

#[derive(Clone)]
pub struct Writer {
    pub version: u32,
    pub alignment: usize,
    pub data: Vec<u8>,
    values: Vec<(String, Vec<u8>)>,
    tensors: Vec<Vec<u8>>,
}

impl Writer {
    pub fn new() -> Self {
        Self { version: 3, alignment: 32, data: Vec::new(), values: Vec::new(), tensors: Vec::new() }
    }

    /// The keys that a model needs, and an F32 embedding table of 2 rows.
    pub fn model(architecture: &str) -> Self {
        let sizes = [
            ("block_count", 2),
            ("context_length", 4096),
            ("embedding_length", 64),
            ("feed_forward_length", 96),
            ("attention.head_count", 2),
        ];
        let named = Self::new().text("general.architecture", architecture);
        (sizes.iter().fold(named, |file, (key, size)| file.u32(&format!("{architecture}.{key}"), *size)))
            .f32(&format!("{architecture}.attention.layer_norm_rms_epsilon"), 1e-5)
            .tensor("token_embd.weight", &[64, 2], 0, &[0; 512])
    }

    /// Sets a key, in place of any value that it had.
    pub fn value(mut self, key: &str, kind: u32, bytes: &[u8]) -> Self {
        self.values.retain(|(old, _)| old != key);
        self.values.push((key.into(), [&string(key)[..], &kind.to_le_bytes(), bytes].concat()));
        self
    }

    pub fn u32(self, key: &str, value: u32) -> Self {
        self.value(key, 4, &value.to_le_bytes())
    }

    pub fn f32(self, key: &str, value: f32) -> Self {
        self.value(key, 6, &value.to_le_bytes())
    }

    pub fn text(self, key: &str, value: &str) -> Self {
        self.value(key, 8, &string(value))
    }

    pub fn texts(self, key: &str, values: &[&str]) -> Self {
        let items: Vec<u8> = values.iter().flat_map(|value| string(value)).collect();
        self.value(key, 9, &array(8, values.len() as u64, &items))
    }

    /// `dims` are innermost first.
    pub fn tensor(mut self, name: &str, dims: &[u64], kind: u32, bytes: &[u8]) -> Self {
        let offset = self.data.len().next_multiple_of(self.alignment);
        self.data.resize(offset, 0);
        self.data.extend(bytes);
        self.entry(name, dims, kind, offset as u64)
    }

    pub fn entry(mut self, name: &str, dims: &[u64], kind: u32, offset: u64) -> Self {
        let rank = (dims.len() as u32).to_le_bytes();
        let dims: Vec<u8> = dims.iter().flat_map(|dim| dim.to_le_bytes()).collect();
        self.tensors
            .push([&string(name)[..], &rank, &dims, &kind.to_le_bytes(), &offset.to_le_bytes()].concat());
        self
    }

    pub fn bytes(&self) -> Vec<u8> {
        let mut bytes = [*b"GGUF", self.version.to_le_bytes()].concat();
        bytes.extend([self.tensors.len(), self.values.len()].iter().flat_map(|&n| (n as u64).to_le_bytes()));
        bytes.extend(self.values.iter().map(|(_, value)| value).chain(&self.tensors).flatten());
        if !self.tensors.is_empty() {
            bytes.resize(bytes.len().next_multiple_of(self.alignment), 0);
        }
        [bytes, self.data.clone()].concat()
    }

    pub fn header(&self) -> Result<Header> {
        parse(&self.bytes())
    }
}

/// Parses a whole file, under the name `test.gguf`.
pub fn parse(bytes: &[u8]) -> Result<Header> {
    match Header::parse_prefix("test.gguf", bytes, bytes.len() as u64)? {
        Prefix::Complete(header) => Ok(header),
        Prefix::NeedMore { at_least } => panic!("a whole file was said to need {at_least} bytes"),
    }
}
