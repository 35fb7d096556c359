use std::collections::BTreeMap;

use crate::{Error, Result};

/// A value in a GGUF's header. The widths of numbers are not kept, since writers disagree on them.
#[derive(Debug, Clone, PartialEq)]
pub enum Value {
    Integer(i128),
    Float(f64),
    Bool(bool),
    String(String),
    /// A U64 above `i64::MAX` wraps.
    Integers(Vec<i64>),
    Floats(Vec<f32>),
    Bools(Vec<bool>),
    Strings(Strings),
    Arrays(Vec<Value>),
}

impl Value {
    fn describe(&self) -> String {
        match self {
            Self::Integer(value) => value.to_string(),
            Self::Float(value) => format!("{value:?}"),
            Self::Bool(value) => value.to_string(),
            Self::String(_) => "a string".into(),
            Self::Integers(_) => "a list of integers".into(),
            Self::Floats(_) => "a list of real numbers".into(),
            Self::Bools(_) => "a list of booleans".into(),
            Self::Strings(_) => "a list of strings".into(),
            Self::Arrays(_) => "a list of lists".into(),
        }
    }
}

/// A list of strings in one allocation, since a vocabulary has hundreds of thousands.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Strings {
    text: String,
    ends: Vec<usize>,
}

impl Strings {
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    pub fn get(&self, index: usize) -> Option<&str> {
        (index < self.len()).then(|| self.at(index))
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &str> + Clone {
        (0..self.len()).map(|index| self.at(index))
    }

    fn at(&self, index: usize) -> &str {
        let start = index.checked_sub(1).map_or(0, |previous| self.ends[previous]);
        &self.text[start..self.ends[index]]
    }
}

impl<S: AsRef<str>> FromIterator<S> for Strings {
    fn from_iter<I: IntoIterator<Item = S>>(items: I) -> Self {
        let mut strings = Self::default();
        for item in items {
            strings.text.push_str(item.as_ref());
            strings.ends.push(strings.text.len());
        }
        strings
    }
}

/// A type that [`Metadata::get`] returns: `u32`, `u64`, `usize`, `i64`, `f32`, `f64`, `bool`, `&str`,
/// `&Strings`, `&[i64]`, `&[f32]` or `&[bool]`.
pub trait FromValue<'a>: Sized {
    const EXPECTED: &'static str;

    fn from_value(value: &'a Value) -> Option<Self>;
}

macro_rules! from_value {
    ($type:ty, $expected:literal, $($pattern:pat => $result:expr),+) => {
        impl<'a> FromValue<'a> for $type {
            const EXPECTED: &'static str = $expected;

            fn from_value(value: &'a Value) -> Option<Self> {
                match value {
                    $($pattern => $result,)+
                    _ => None,
                }
            }
        }
    };
}

from_value!(u32, "an integer from 0 to 2^32 - 1", Value::Integer(n) => (*n).try_into().ok());
from_value!(u64, "an integer of at least 0", Value::Integer(n) => (*n).try_into().ok());
from_value!(usize, "an integer of at least 0", Value::Integer(n) => (*n).try_into().ok());
from_value!(i64, "an integer", Value::Integer(n) => (*n).try_into().ok());
from_value!(f32, "a number", Value::Float(x) => Some(*x as f32), Value::Integer(n) => Some(*n as f32));
from_value!(f64, "a number", Value::Float(x) => Some(*x), Value::Integer(n) => Some(*n as f64));
from_value!(bool, "a boolean", Value::Bool(flag) => Some(*flag));
from_value!(&'a str, "a string", Value::String(text) => Some(text));
from_value!(&'a Strings, "a list of strings", Value::Strings(list) => Some(list));
from_value!(&'a [i64], "a list of integers", Value::Integers(list) => Some(list));
from_value!(&'a [f32], "a list of real numbers", Value::Floats(list) => Some(list));
from_value!(&'a [bool], "a list of booleans", Value::Bools(list) => Some(list));

/// The keys and values of a GGUF file. Bytes of a string that are not UTF-8 read as U+FFFD.
#[derive(Debug, Clone)]
pub struct Metadata {
    file: String,
    values: BTreeMap<String, Value>,
}

impl Metadata {
    /// `file` is the name that errors give.
    pub fn new(file: &str, values: impl IntoIterator<Item = (String, Value)>) -> Self {
        Self { file: file.to_owned(), values: values.into_iter().collect() }
    }

    pub fn file(&self) -> &str {
        &self.file
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.values.iter().map(|(key, value)| (key.as_str(), value))
    }

    pub fn value(&self, key: &str) -> Option<&Value> {
        self.values.get(key)
    }

    /// `None` if the key is absent, and an error if it holds another type.
    pub fn get<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.value(key) else { return Ok(None) };
        let cause = || format!("{key} should be {} but is {}", T::EXPECTED, value.describe());
        T::from_value(value).map(Some).ok_or_else(|| Error::damaged(&self.file, cause()))
    }

    pub fn require<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T> {
        let file = &self.file;
        self.get(key)?.ok_or_else(|| {
            Error::Invalid(format!("{file} lacks the key {key}; convert the model again or use another file"))
        })
    }
}
