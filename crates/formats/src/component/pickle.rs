//! Python's pickle, read as data. Nothing that it names is called: it may only name what a dictionary of tensors
//! needs, and each such call is kept as a value.

use std::collections::HashMap;

/// The most in one pickle. Real-ESRGAN's, with 702 tensors, has about 0.1 MiB. No opcode makes more than one value.
pub const PICKLE_BYTES: usize = 4 << 20;

/// A value's place in its [`Pickle`]. Values may share and contain one another, so none owns another.
pub(super) type Id = usize;

pub(super) enum Value<'a> {
    None,
    Int(i64),
    Text(&'a [u8]),
    /// A tuple or a list.
    Items(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    /// A class or function, by its module and name.
    Global(&'a [u8], &'a [u8]),
    /// With the arguments of `_rebuild_tensor`.
    Tensor(Id),
    /// With what the pickle says of data that lies outside it.
    Persistent(Id),
    /// A number that is no size.
    Other,
}

pub(super) enum Fault {
    Ended,
    Malformed,
    /// What it holds besides tensors.
    Foreign(String),
}

type Result<T> = std::result::Result<T, Fault>;

pub(super) struct Pickle<'a> {
    values: Vec<Value<'a>>,
    pub root: Id,
}

impl<'a> Pickle<'a> {
    /// Reads the one at the start of `bytes`, and leaves them at its end.
    pub fn read(bytes: &mut &'a [u8]) -> Result<Self> {
        let rest = &bytes[..bytes.len().min(PICKLE_BYTES)];
        let mut machine =
            Machine { rest, values: vec![], stack: vec![], marks: vec![], memo: HashMap::new() };
        let root = match machine.run() {
            Err(Fault::Ended) if bytes.len() > PICKLE_BYTES => {
                return Err(Fault::Foreign(format!("an index of over {} MiB", PICKLE_BYTES >> 20)));
            }
            root => root?,
        };
        *bytes = &bytes[rest.len() - machine.rest.len()..];
        Ok(Self { values: machine.values, root })
    }

    pub fn ids(&self) -> std::ops::Range<Id> {
        0..self.values.len()
    }

    pub fn get(&self, id: Id) -> &Value<'a> {
        &self.values[id]
    }

    pub fn items(&self, id: Id) -> Option<&[Id]> {
        if let Value::Items(items) = self.get(id) { Some(items) } else { None }
    }

    pub fn text(&self, id: Id) -> Option<&'a [u8]> {
        if let Value::Text(text) = self.get(id) { Some(text) } else { None }
    }

    pub fn size(&self, id: Id) -> Option<usize> {
        if let Value::Int(number) = self.get(id) { usize::try_from(*number).ok() } else { None }
    }

    /// Those of a dictionary whose keys are texts.
    pub fn entries(&self, id: Id) -> Option<impl Iterator<Item = (&'a [u8], Id)>> {
        let Value::Dict(items) = self.get(id) else { return None };
        Some(items.as_chunks().0.iter().filter_map(|&[key, value]| Some((self.text(key)?, value))))
    }
}

struct Machine<'a> {
    rest: &'a [u8],
    values: Vec<Value<'a>>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<usize, Id>,
}

impl<'a> Machine<'a> {
    /// The opcodes of protocols 2 to 5, by their names in Python's `pickletools`.
    fn run(&mut self) -> Result<Id> {
        loop {
            let opcode = self.take(1)?[0];
            let width = |narrow: u8| if opcode == narrow { 1 } else { 4 };
            match opcode {
                b'.' => return self.pop(),                 // STOP
                0x80 => drop(self.take(1)?),               // PROTO
                0x95 => drop(self.take(8)?),               // FRAME
                b'(' => self.marks.push(self.stack.len()), // MARK
                b'b' => drop(self.pop()?), // BUILD, which gives a state dict its modules' versions
                // BINPUT, LONG_BINPUT, MEMOIZE
                b'q' | b'r' | 0x94 => {
                    let key = if opcode == 0x94 { self.memo.len() } else { self.unsigned(width(b'q'))? };
                    self.memo.insert(key, *self.stack.last().ok_or(Fault::Malformed)?);
                }
                // BINGET, LONG_BINGET
                b'h' | b'j' => {
                    let key = self.unsigned(width(b'h'))?;
                    self.stack.push(*self.memo.get(&key).ok_or(Fault::Malformed)?);
                }
                // APPEND, SETITEM, APPENDS, SETITEMS
                b'a' | b's' | b'e' | b'u' => {
                    let added = match opcode {
                        b'a' => self.pop_many(1),
                        b's' => self.pop_many(2),
                        _ => self.pop_to_mark(),
                    }?;
                    match (opcode, self.stack.last().map(|&id| &mut self.values[id])) {
                        (b'a' | b'e', Some(Value::Items(items))) => items.extend(added),
                        (b's' | b'u', Some(Value::Dict(items))) if added.len() % 2 == 0 => {
                            items.extend(added)
                        }
                        _ => return Err(Fault::Malformed),
                    }
                }
                _ => {
                    let value = self.value(opcode)?;
                    self.stack.push(self.values.len());
                    self.values.push(value);
                }
            }
        }
    }

    fn value(&mut self, opcode: u8) -> Result<Value<'a>> {
        Ok(match opcode {
            b'N' => Value::None,                                          // NONE
            0x88 | 0x89 => Value::Other,                                  // NEWTRUE, NEWFALSE
            b'G' => self.take(8).map(|_| Value::Other)?,                  // BINFLOAT
            b'K' => Value::Int(self.unsigned(1)? as i64),                 // BININT1
            b'M' => Value::Int(self.unsigned(2)? as i64),                 // BININT2
            b'J' => Value::Int((self.unsigned(4)? as u32 as i32).into()), // BININT
            // LONG1
            0x8a => match self.counted(1)? {
                bytes @ [.., 0..0x80] if bytes.len() <= 8 => Value::Int(little_endian(bytes) as i64),
                _ => Value::Other,
            },
            b'U' | b'C' | 0x8c => Value::Text(self.counted(1)?), // SHORT_BINSTRING, SHORT_BINBYTES, SHORT_BINUNICODE
            b'T' | b'B' | b'X' => Value::Text(self.counted(4)?), // BINSTRING, BINBYTES, BINUNICODE
            b')' | b']' => Value::Items(Vec::new()),             // EMPTY_TUPLE, EMPTY_LIST
            b'}' => Value::Dict(Vec::new()),                     // EMPTY_DICT
            b't' => Value::Items(self.pop_to_mark()?),           // TUPLE
            0x85..=0x87 => Value::Items(self.pop_many(usize::from(opcode - 0x84))?), // TUPLE1 to TUPLE3
            b'Q' => Value::Persistent(self.pop()?),              // BINPERSID
            b'c' => global(self.line()?, self.line()?)?,         // GLOBAL
            // STACK_GLOBAL
            0x93 => match [self.pop()?, self.pop()?].map(|id| &self.values[id]) {
                [Value::Text(name), Value::Text(module)] => global(module, name)?,
                _ => return Err(Fault::Malformed),
            },
            b'R' => self.reduce()?, // REDUCE
            other => return Err(Fault::Foreign(format!("the pickle opcode {other:#04x}"))),
        })
    }

    fn reduce(&mut self) -> Result<Value<'a>> {
        let (arguments, callee) = (self.pop()?, self.pop()?);
        let (Value::Global(_, name), Value::Items(items)) = (&self.values[callee], &self.values[arguments])
        else {
            return Err(Fault::Malformed);
        };
        match (*name, items.first().map(|&first| &self.values[first])) {
            (b"OrderedDict", None) => Ok(Value::Dict(Vec::new())),
            (b"_rebuild_tensor" | b"_rebuild_tensor_v2", _) => Ok(Value::Tensor(arguments)),
            (b"_rebuild_parameter", Some(&Value::Tensor(inner))) => Ok(Value::Tensor(inner)),
            _ => Err(Fault::Malformed),
        }
    }

    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..len).ok_or(Fault::Ended)
    }

    fn unsigned(&mut self, len: usize) -> Result<usize> {
        Ok(little_endian(self.take(len)?) as usize)
    }

    /// Bytes that follow their count, which takes `len`.
    fn counted(&mut self, len: usize) -> Result<&'a [u8]> {
        let count = self.unsigned(len)?;
        self.take(count)
    }

    fn line(&mut self) -> Result<&'a [u8]> {
        let len = self.rest.iter().position(|&byte| byte == b'\n').ok_or(Fault::Ended)?;
        Ok(&self.take(len + 1)?[..len])
    }

    fn pop(&mut self) -> Result<Id> {
        self.stack.pop().ok_or(Fault::Malformed)
    }

    fn pop_many(&mut self, count: usize) -> Result<Vec<Id>> {
        Ok(self.stack.drain(self.stack.len().checked_sub(count).ok_or(Fault::Malformed)?..).collect())
    }

    fn pop_to_mark(&mut self) -> Result<Vec<Id>> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.pop_many(count.ok_or(Fault::Malformed)?)
    }
}

fn global<'a>(module: &'a [u8], name: &'a [u8]) -> Result<Value<'a>> {
    match (module, name) {
        (b"collections", b"OrderedDict")
        | (b"torch._utils", b"_rebuild_tensor" | b"_rebuild_tensor_v2" | b"_rebuild_parameter") => {}
        (b"torch", _) if name.ends_with(b"Storage") => {}
        _ => {
            let [module, name] = [module, name].map(|part| part[..part.len().min(80)].escape_ascii());
            return Err(Fault::Foreign(format!("the Python object {module}.{name}")));
        }
    }
    Ok(Value::Global(module, name))
}

fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte))
}
