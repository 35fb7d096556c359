//! The parser of a GGUF's header. Memory is taken only for bytes that are there.

use std::borrow::Cow;
use std::collections::BTreeMap;

use pewter_graph::DType;

use super::{MAGIC, Metadata, Strings, Value};
use crate::file::refuse_stand_in;
use crate::{ElementType, Error, Result, TensorEntry};

const DEFAULT_ALIGNMENT: u64 = 32;
const MAX_DIMS: u32 = 8;
const MAX_NESTING: usize = 8;
/// In a large file, a damaged count has bytes enough behind it to fill the memory. Gemma's header, the largest, has
/// 16 MB and 1.3 million items.
const MAX_BYTES: u64 = 128 << 20;
const MAX_ITEMS: u64 = 1 << 23;
/// Keys, tensors and inner lists, which take far more memory than they do bytes.
const MAX_ENTRIES: u64 = 1 << 17;
/// The format's limit for keys. Errors repeat names.
const MAX_NAME_BYTES: u64 = 65_535;

/// The metadata and tensor table of one GGUF file.
#[derive(Debug, Clone)]
pub struct Header {
    pub metadata: Metadata,
    pub tensors: Vec<TensorEntry>,
}

/// What the first bytes of a file amount to.
#[derive(Debug, Clone)]
pub enum Prefix {
    /// They hold all of the header.
    Complete(Header),
    /// The header goes on. It may be far longer than `at_least`, so fetch at least twice as much.
    NeedMore { at_least: u64 },
}

impl Header {
    /// Parses the first bytes of a file of `file_len` bytes (`u64::MAX` if that is unknown), and checks
    /// that its tensors fit in it. `name` is for errors.
    pub fn parse_prefix(name: &str, prefix: &[u8], file_len: u64) -> Result<Prefix> {
        refuse_stand_in(name, prefix, file_len)?;
        match (Reader { name, bytes: prefix, at: 0, file_len, items: 0, entries: 0 }).header() {
            Ok(header) => Ok(Prefix::Complete(header)),
            Err(Stop::Short { needs }) if needs <= file_len => Ok(Prefix::NeedMore { at_least: needs }),
            Err(Stop::Short { needs }) => Err(Error::truncated(name, format!("at least {needs}"), file_len)),
            Err(Stop::Failed(error)) => Err(error),
        }
    }
}

enum Stop {
    Short { needs: u64 },
    Failed(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

type Parsed<T> = std::result::Result<T, Stop>;

/// The numbers of GGUF's value types.
mod kind {
    pub const U8: u32 = 0;
    pub const I8: u32 = 1;
    pub const U16: u32 = 2;
    pub const I16: u32 = 3;
    pub const U32: u32 = 4;
    pub const I32: u32 = 5;
    pub const F32: u32 = 6;
    pub const BOOL: u32 = 7;
    pub const STRING: u32 = 8;
    pub const ARRAY: u32 = 9;
    pub const U64: u32 = 10;
    pub const I64: u32 = 11;
    pub const F64: u32 = 12;
}

struct Reader<'a> {
    name: &'a str,
    bytes: &'a [u8],
    at: usize,
    file_len: u64,
    /// Counted towards [`MAX_ITEMS`] and [`MAX_ENTRIES`].
    items: u64,
    entries: u64,
}

impl<'a> Reader<'a> {
    fn header(&mut self) -> Parsed<Header> {
        self.magic_and_version()?;
        let tensor_count = self.u64()?;
        let value_count = self.u64()?;
        let mut values = BTreeMap::new();
        for _ in 0..value_count {
            let key = self.entry_name()?;
            let kind = self.u32()?;
            if values.insert(key.to_string(), self.value(&key, kind)?).is_some() {
                return Err(self.damaged(format!("the key {key} occurs twice")));
            }
        }
        let metadata = Metadata::new(self.name, values);
        let alignment = metadata.get::<u32>("general.alignment")?.map_or(DEFAULT_ALIGNMENT, u64::from);
        if !alignment.is_power_of_two() {
            return Err(self.damaged(format!("general.alignment is {alignment}, not a power of two")));
        }
        let mut tensors = self.list(tensor_count, Self::tensor)?;
        self.place(&mut tensors, alignment)?;
        Ok(Header { metadata, tensors })
    }

    fn magic_and_version(&mut self) -> Parsed<()> {
        let name = self.name;
        let magic = self.array()?;
        if matches!(&magic, b"lmgg" | b"fmgg" | b"tjgg") {
            let message = format!(
                "{name} is in the old GGML format; use a GGUF file of the model, or for Whisper its original, \
                 such as openai/whisper-base"
            );
            return Err(Error::Unsupported(message).into());
        }
        if magic != MAGIC {
            let message = format!("{name} is not a GGUF file; name a GGUF file or a model's folder");
            return Err(Error::Invalid(message).into());
        }
        let message = match self.u32()? {
            2 | 3 => return Ok(()),
            version if (1..=3).contains(&version.swap_bytes()) => {
                format!("{name} is a big-endian GGUF file, which is not supported; use a little-endian one")
            }
            version => format!("{name} has GGUF version {version}; use a file of version 2 or 3"),
        };
        Err(Error::Unsupported(message).into())
    }

    fn value(&mut self, key: &str, kind: u32) -> Parsed<Value> {
        Ok(match kind {
            kind::F32 | kind::F64 => Value::Float(self.float(kind)?),
            kind::BOOL => Value::Bool(self.bool()?),
            kind::STRING => Value::String(self.string()?.into_owned()),
            kind::ARRAY => self.values(key, 1)?,
            _ => Value::Integer(self.integer(key, kind)?),
        })
    }

    fn values(&mut self, key: &str, depth: usize) -> Parsed<Value> {
        let kind = self.u32()?;
        let count = self.u64()?;
        self.count_entry()?;
        Ok(match kind {
            kind::F32 | kind::F64 => Value::Floats(self.list(count, |r| Ok(r.float(kind)? as f32))?),
            kind::BOOL => Value::Bools(self.list(count, Self::bool)?),
            kind::STRING => {
                self.expect_items(count, 8)?;
                Value::Strings((0..count).map(|_| self.string()).collect::<Parsed<Strings>>()?)
            }
            kind::ARRAY if depth == MAX_NESTING => {
                return Err(self.damaged(format!("{key} nests lists more than {MAX_NESTING} deep")));
            }
            kind::ARRAY => Value::Arrays(self.list(count, |r| r.values(key, depth + 1))?),
            _ => Value::Integers(self.list(count, |r| Ok(r.integer(key, kind)? as i64))?),
        })
    }

    /// An entry whose offset still counts from the start of the data.
    fn tensor(&mut self) -> Parsed<TensorEntry> {
        let name = self.entry_name()?.into_owned();
        let rank = self.u32()?;
        if rank > MAX_DIMS {
            return Err(self.damaged(format!("tensor {name} has {rank} dimensions")));
        }
        let mut dims = self.list(rank.into(), |r| Ok(usize::try_from(r.u64()?).unwrap_or(usize::MAX)))?;
        dims.reverse();
        let (element, block) = element_type(self.u32()?);
        let offset = self.u64()?;
        let (block_len, block_bytes) = block.unwrap_or((1, 0));
        let whole_blocks = dims.last().unwrap_or(&1).is_multiple_of(block_len);
        let count = dims.iter().try_fold(1usize, |count, &dim| count.checked_mul(dim));
        match count.and_then(|count| (count / block_len).checked_mul(block_bytes)) {
            Some(bytes) if whole_blocks => {
                Ok(TensorEntry { name, element, dims, offset, bytes: bytes as u64 })
            }
            _ => Err(self.damaged(format!("tensor {name} of {element} cannot have the shape {dims:?}"))),
        }
    }

    /// Makes offsets absolute, and checks that the tensors lie apart and within the file.
    fn place(&self, tensors: &mut [TensorEntry], alignment: u64) -> Parsed<()> {
        let data_start = (self.at as u64).next_multiple_of(alignment);
        tensors.sort_by_key(|tensor| (tensor.offset, tensor.bytes));
        let mut end = 0;
        for tensor in tensors {
            let start = tensor.offset.saturating_add(data_start);
            if !tensor.offset.is_multiple_of(alignment) || start < end {
                let name = &tensor.name;
                return Err(self.damaged(format!("tensor {name} is misaligned or overlaps another")));
            }
            tensor.offset = start;
            end = start.saturating_add(tensor.bytes);
        }
        if end > self.file_len {
            return Err(Error::truncated(self.name, end, self.file_len).into());
        }
        Ok(())
    }

    /// The list grows as items are read, and each takes at least a byte, so `count` is never trusted.
    fn list<T>(&mut self, count: u64, mut item: impl FnMut(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        self.expect_items(count, 1)?;
        (0..count).map(|_| item(self)).collect()
    }

    fn integer(&mut self, key: &str, kind: u32) -> Parsed<i128> {
        Ok(match kind {
            kind::U8 => u8::from_le_bytes(self.array()?).into(),
            kind::I8 => i8::from_le_bytes(self.array()?).into(),
            kind::U16 => u16::from_le_bytes(self.array()?).into(),
            kind::I16 => i16::from_le_bytes(self.array()?).into(),
            kind::U32 => self.u32()?.into(),
            kind::I32 => i32::from_le_bytes(self.array()?).into(),
            kind::U64 => self.u64()?.into(),
            kind::I64 => i64::from_le_bytes(self.array()?).into(),
            _ => return Err(self.damaged(format!("{key} has the unknown value type {kind}"))),
        })
    }

    fn float(&mut self, kind: u32) -> Parsed<f64> {
        if kind == kind::F32 {
            return Ok(f32::from_le_bytes(self.array()?).into());
        }
        self.array().map(f64::from_le_bytes)
    }

    fn bool(&mut self) -> Parsed<bool> {
        Ok(self.array()? != [0])
    }

    fn string(&mut self) -> Parsed<Cow<'a, str>> {
        let len = self.u64()?;
        Ok(String::from_utf8_lossy(self.take(len)?))
    }

    fn entry_name(&mut self) -> Parsed<Cow<'a, str>> {
        self.count_entry()?;
        let name = self.string()?;
        self.at_most(name.len() as u64, MAX_NAME_BYTES, "bytes in a name").map(|()| name)
    }

    fn count_entry(&mut self) -> Parsed<()> {
        self.entries += 1;
        self.at_most(self.entries, MAX_ENTRIES, "keys, lists and tensors")
    }

    fn expect_items(&mut self, count: u64, least_bytes: u64) -> Parsed<()> {
        self.expect(count.saturating_mul(least_bytes))?;
        self.items += count;
        self.at_most(self.items, MAX_ITEMS, "items in its lists")
    }

    fn u32(&mut self) -> Parsed<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Parsed<u64> {
        self.array().map(u64::from_le_bytes)
    }

    fn array<const N: usize>(&mut self) -> Parsed<[u8; N]> {
        let mut array = [0; N];
        array.copy_from_slice(self.take(N as u64)?);
        Ok(array)
    }

    fn take(&mut self, len: u64) -> Parsed<&'a [u8]> {
        self.expect(len)?;
        let start = self.at;
        self.at += len as usize;
        Ok(&self.bytes[start..self.at])
    }

    fn expect(&self, len: u64) -> Parsed<()> {
        let needs = len.saturating_add(self.at as u64);
        if needs <= self.file_len {
            self.at_most(needs, MAX_BYTES, "bytes")?;
        }
        if needs > self.bytes.len() as u64 { Err(Stop::Short { needs }) } else { Ok(()) }
    }

    fn at_most(&self, count: u64, most: u64, what: &str) -> Parsed<()> {
        if count > most { Err(self.damaged(format!("its header has over {most} {what}"))) } else { Ok(()) }
    }

    fn damaged(&self, cause: String) -> Stop {
        Stop::Failed(Error::damaged(self.name, cause))
    }
}

/// The type, with the elements and bytes in one of its blocks if they are known.
fn element_type(id: u32) -> (ElementType, Option<(usize, usize)>) {
    if let Some(dtype) = DType::in_gguf().find(|dtype| dtype.format().gguf_id == Some(id)) {
        return (ElementType::Supported(dtype), Some((dtype.block_len(), dtype.block_bytes())));
    }
    let other = |name: &str, len: usize, bytes: usize| (ElementType::Other(name.into()), Some((len, bytes)));
    match id {
        9 => other("Q8_1", 32, 36),
        15 => other("Q8_K", 256, 292),
        24 => other("I8", 1, 1),
        25 => other("I16", 1, 2),
        26 => other("I32", 1, 4),
        27 => other("I64", 1, 8),
        28 => other("F64", 1, 8),
        31 => other("Q4_0_4_4", 32, 18),
        32 => other("Q4_0_4_8", 32, 18),
        33 => other("Q4_0_8_8", 32, 18),
        34 => other("TQ1_0", 256, 54),
        35 => other("TQ2_0", 256, 66),
        40 => other("NVFP4", 64, 36),
        43 => other("F8_E4M3", 1, 1),
        _ => (ElementType::Other(format!("type {id}")), None),
    }
}
