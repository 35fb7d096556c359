//! Reads the JSON files of a model, within bounds.

use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::file::{refuse_irregular, refuse_stand_in};
use crate::settings::unsupported;
use crate::{Error, Result, read_text};

/// In a config, an index or a header. A value of two bytes takes 72 or more once it is parsed.
pub(crate) const MAX_VALUES: usize = 1 << 20;

/// A model's JSON file, read as [`read_text`] does.
pub fn read_json(path: &Path) -> Result<Value> {
    refuse_irregular(path)?;
    parse_json(&path.display().to_string(), &read_text(path)?)
}

/// The contents of a JSON file, with what errors call it.
#[derive(Debug, Clone)]
pub struct JsonFile {
    pub name: String,
    pub value: Value,
}

impl JsonFile {
    pub fn read(path: &Path) -> Result<Self> {
        Ok(Self { name: path.display().to_string(), value: read_json(path)? })
    }

    /// `None` if there is no such file.
    pub fn find(path: &Path) -> Result<Option<Self>> {
        path.exists().then(|| Self::read(path)).transpose()
    }

    pub fn fields(&self) -> Result<Fields<'_>> {
        Fields::new(&self.name, &self.value)
    }
}

/// Parses the text of the file `name`, which may start with a byte-order mark.
pub fn parse_json(name: &str, text: &str) -> Result<Value> {
    check_json_size(name, text.as_bytes(), MAX_VALUES)?;
    let bare = text.strip_prefix('\u{feff}').unwrap_or(text);
    // Python writes this, which is not JSON, for the upper limit of Mamba's steps.
    let unbounded = |error| serde_json::from_str(&bare.replace(" Infinity", " null")).map_err(|_| error);
    serde_json::from_str(bare).or_else(unbounded).map_err(|error| json_error(name, text, &error))
}

/// Says what `text`, which gave `error`, is instead of JSON.
pub fn json_error(name: &str, text: &str, error: &serde_json::Error) -> Error {
    refuse_stand_in(name, text.as_bytes(), text.len() as u64).err().unwrap_or_else(|| {
        let fault = if error.is_eof() { "truncated" } else { "not valid JSON" };
        Error::Invalid(format!("{name} is {fault}: {error}; correct it or download it again"))
    })
}

/// Refuses JSON of over `most` values, without parsing it.
pub fn check_json_size(name: &str, text: &[u8], most: usize) -> Result<()> {
    let starts_value = |byte: &u8| matches!(byte, b',' | b'[' | b'{');
    // Counting those in strings too is far quicker, and settles nearly every file.
    let count_in =
        |chunk: &[u8]| usize::from(chunk.iter().map(|byte| u8::from(starts_value(byte))).sum::<u8>());
    if text.chunks(128).map(count_in).sum::<usize>() <= most {
        return Ok(());
    }
    let (mut count, mut in_string, mut bytes) = (0, false, text.iter());
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => drop(bytes.next()),
            b'"' => in_string = !in_string,
            _ => count += usize::from(!in_string && starts_value(byte)),
        }
        if count > most {
            return Err(Error::damaged(name, format!("it has over {most} JSON values")));
        }
    }
    Ok(())
}

/// A JSON object whose getters take `null` for absent and whose errors name the key and the file.
#[derive(Debug, Clone, Copy)]
pub struct Fields<'a> {
    file: &'a str,
    map: &'a Map<String, Value>,
}

impl<'a> Fields<'a> {
    pub fn new(file: &'a str, value: &'a Value) -> Result<Self> {
        let map = value.as_object().ok_or_else(|| Error::damaged(file, "it is not a JSON object"))?;
        Ok(Self { file, map })
    }

    pub fn file(&self) -> &'a str {
        self.file
    }

    pub fn is_empty(&self) -> bool {
        self.map.values().all(Value::is_null)
    }

    pub fn keys(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.map.keys().map(String::as_str)
    }

    pub fn value(&self, key: &str) -> Option<&'a Value> {
        self.map.get(key).filter(|value| !value.is_null())
    }

    /// Whether the key is there and `null`, for the few keys where that differs from leaving it out.
    pub fn is_null(&self, key: &str) -> bool {
        self.map.get(key).is_some_and(Value::is_null)
    }

    pub fn get<T: Deserialize<'a>>(&self, key: &str) -> Result<Option<T>> {
        self.value(key).map(T::deserialize).transpose().map_err(|error| self.wrong(key, error))
    }

    pub fn get_or<T: Deserialize<'a>>(&self, key: &str, default: T) -> Result<T> {
        Ok(self.get(key)?.unwrap_or(default))
    }

    /// Whether a key is there and true.
    pub fn flag(&self, key: &str) -> Result<bool> {
        self.get_or(key, false)
    }

    /// A list of such an `item` as "a text". A lone one counts as a list of one, and an absent key as an empty list.
    pub fn list<T: Deserialize<'a>>(&self, key: &str, item: &str) -> Result<Vec<T>> {
        let items = match self.value(key) {
            Some(Value::Array(_)) => self.require(key),
            _ => self.get(key).map(Vec::from_iter),
        };
        items.map_err(|_| self.wrong(key, format!("expected {item} or a list of them")))
    }

    /// A key of the object under `object`.
    pub fn get_in<T: Deserialize<'a>>(&self, object: &str, key: &str) -> Result<Option<T>> {
        self.object(object)?.map_or(Ok(None), |object| object.get(key))
    }

    /// Refuses a setting unless it is absent or has the one value that is supported.
    pub fn expect(&self, key: &str, supported: impl Into<Value>) -> Result<()> {
        let supported = supported.into();
        let instead = match self.value(key) {
            None => return Ok(()),
            Some(value) if *value == supported => return Ok(()),
            Some(Value::Number(number)) if number.as_f64() == supported.as_f64() => return Ok(()),
            _ if supported.is_null() => "without it".into(),
            _ => format!("in which it is {supported}"),
        };
        Err(unsupported(self.file, format!("\"{key}\": {}", self.map[key]), &instead))
    }

    pub fn require<T: Deserialize<'a>>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| {
            Error::Invalid(format!("{} lacks \"{key}\"; add it or download the file again", self.file))
        })
    }

    pub fn object(&self, key: &str) -> Result<Option<Self>> {
        match self.value(key) {
            None => Ok(None),
            Some(Value::Object(map)) => Ok(Some(Self { file: self.file, map })),
            Some(_) => Err(self.wrong(key, "expected an object")),
        }
    }

    /// An error about the value of `key`.
    pub fn wrong(&self, key: &str, cause: impl std::fmt::Display) -> Error {
        let file = self.file;
        Error::Invalid(format!("{file} has a wrong \"{key}\": {cause}; correct it or download it again"))
    }
}
