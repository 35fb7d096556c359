//! Structs that start with their size, so that a program and the library may differ in age.

use std::mem::MaybeUninit;

use crate::arguments::{check_array, product};
use crate::status::{Result, require};

const WORD: usize = size_of::<usize>();
/// No struct will grow past this, so a larger size was never set.
const LARGEST: usize = 4096;

/// # Safety
/// It is `repr(C)`, starts with `size: usize`, has no padding, and any bytes are a value of it.
pub(crate) unsafe trait Extensible: Sized {}

/// # Safety
/// Unless it is null, `start` points to a `usize`.
pub(crate) unsafe fn declared_size<T: Extensible>(name: &str, start: *const T) -> Result<usize> {
    check_array(name, start.cast::<usize>(), 1)?;
    // SAFETY: just checked, and the caller vouches for the rest.
    let size = unsafe { start.cast::<usize>().read() };
    require!(
        (WORD..=LARGEST).contains(&size) && size.is_multiple_of(WORD),
        "the size in `{name}` is {size}; set it to the struct's sizeof, which is {} in this version",
        size_of::<T>()
    );
    Ok(size)
}

/// The caller's struct, with zeros for the fields that it lacks, or all zeros if there is none.
///
/// # Safety
/// Unless it is null, `start` points to as many bytes as it declares.
pub(crate) unsafe fn read<T: Extensible>(name: &str, start: *const T) -> Result<T> {
    let mut value = MaybeUninit::<T>::zeroed();
    if !start.is_null() {
        // SAFETY: the caller vouches for it.
        let bytes = unsafe { std::slice::from_raw_parts(start.cast::<u8>(), declared_size(name, start)?) };
        let (known, unknown) = bytes.split_at(bytes.len().min(size_of::<T>()));
        require!(
            unknown.iter().all(|&byte| byte == 0),
            "`{name}` sets a field past the {} bytes that libpewter {} knows; zero it, or use a later library",
            known.len(),
            env!("CARGO_PKG_VERSION")
        );
        // SAFETY: `known` is no longer than `value`.
        unsafe { value.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(known.as_ptr(), known.len()) };
    }
    // SAFETY: any bytes are a `T`.
    Ok(unsafe { value.assume_init() })
}

/// Hands `take` each struct of the caller's array, with its name.
///
/// # Safety
/// Unless it is null, `start` points to `count` structs of as many bytes as the first declares.
pub(crate) unsafe fn read_each<T: Extensible, R>(
    name: &str,
    start: *const T,
    count: usize,
    take: impl Fn(&str, T) -> Result<R>,
) -> Result<Vec<R>> {
    if count == 0 {
        return Ok(Vec::new());
    }
    // The caller's own struct may be shorter or longer than this one, so its size is the array's stride.
    // SAFETY: the caller vouches for it.
    let stride = unsafe { declared_size(name, start) }?;
    check_array(name, start.cast::<u8>(), product(name, &[count, stride])?)?;
    // SAFETY: as above.
    let each = |index: usize| unsafe {
        let (name, start) = (format!("{name}[{index}]"), start.byte_add(index * stride));
        let size = declared_size(&name, start)?;
        require!(
            size == stride,
            "the size in `{name}` is {size}, but {stride} in the first; set each to sizeof"
        );
        take(&name, read(&name, start)?)
    };
    (0..count).map(each).collect()
}

/// A struct of the caller's that has been found fit to fill.
pub(crate) struct Blank<T> {
    start: *mut T,
    size: usize,
}

impl<T: Extensible> Blank<T> {
    /// # Safety
    /// Unless it is null, `start` points to as many writable bytes as it declares, while this lives.
    pub unsafe fn new(name: &str, start: *mut T) -> Result<Self> {
        // SAFETY: the caller vouches for it.
        Ok(Self { start, size: unsafe { declared_size(name, start) }? })
    }

    /// Leaves the caller's `size` as it is, so that the struct can be filled again.
    pub fn fill(self, value: T) -> Result {
        let (to, from) = (self.start.cast::<u8>(), (&raw const value).cast::<u8>());
        let known = self.size.min(size_of::<T>());
        // SAFETY: `WORD <= known <= self.size`, and `value` has `known` bytes or more.
        unsafe {
            to.add(WORD).copy_from_nonoverlapping(from.add(WORD), known - WORD);
            to.add(known).write_bytes(0, self.size - known);
        }
        Ok(())
    }
}
