//! Checks what C passes, as far as that can be done, and turns it into Rust's types.

use std::ffi::{CStr, CString, OsStr, c_char};
use std::fmt::Debug;
use std::mem::MaybeUninit;

use crate::status::{Result, call, invalid, pewter_status, require};
use crate::tensor::PEWTER_MAX_DIMS;

/// `name` is the argument's in the header.
pub(crate) fn given<T>(name: &str, pointer: Option<T>) -> Result<T> {
    pointer.ok_or_else(|| invalid(format_args!("`{name}` is NULL, but this call needs it")))
}

/// Runs the body of an exported function whose result goes to `out`, once there is known to be such a place.
pub(crate) fn give<T>(out: Option<&mut MaybeUninit<T>>, make: impl FnOnce() -> Result<T>) -> pewter_status {
    call(|| {
        given("out", out)?.write(make()?);
        Ok(())
    })
}

/// The same for a new handle.
pub(crate) fn create<T>(
    out: Option<&mut MaybeUninit<Box<T>>>,
    make: impl FnOnce() -> Result<T>,
) -> pewter_status {
    give(out, || make().map(Box::new))
}

/// What the argument `name` stands for when it is `value`. `advice` names the choices.
pub(crate) fn choose<K: PartialEq + Debug, T: Copy>(
    name: &str,
    value: K,
    choices: &[(K, T)],
    advice: &str,
) -> Result<T> {
    let found = choices.iter().find(|(key, _)| *key == value).map(|&(_, meaning)| meaning);
    found.ok_or_else(|| invalid(format_args!("`{name}` is {value:?}; use {advice}")))
}

/// The elements of an array of these dimensions.
pub(crate) fn product(name: &str, dims: &[usize]) -> Result<usize> {
    let count = dims.iter().try_fold(1usize, |count, &dim| count.checked_mul(dim));
    count.ok_or_else(|| invalid(format_args!("`{name}` would be {dims:?}, which is more than memory holds")))
}

/// Whether `count` elements could lie at `start`.
pub(crate) fn check_array<T>(name: &str, start: *const T, count: usize) -> Result {
    require!(!start.is_null(), "`{name}` is NULL, but this call needs it");
    require!(start.is_aligned(), "`{name}` is at {start:p}; align it to {} bytes", align_of::<T>());
    let bytes = count.checked_mul(size_of::<T>()).filter(|&bytes| isize::try_from(bytes).is_ok());
    require!(
        bytes.is_some_and(|bytes| start.addr().checked_add(bytes).is_some()),
        "`{name}` would have {count} elements, which is more than memory holds"
    );
    Ok(())
}

/// # Safety
/// Unless it is null, `start` points to `count` elements that stay as they are for `'a`.
pub(crate) unsafe fn array<'a, T>(name: &str, start: *const T, count: usize) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    check_array(name, start, count)?;
    // SAFETY: just checked, and the caller vouches for the rest.
    Ok(unsafe { std::slice::from_raw_parts(start, count) })
}

/// # Safety
/// Unless it is null, `start` points to `count` elements that nothing else touches for `'a`.
pub(crate) unsafe fn array_mut<'a, T>(name: &str, start: *mut T, count: usize) -> Result<&'a mut [T]> {
    if count == 0 {
        return Ok(&mut []);
    }
    check_array(name, start, count)?;
    // SAFETY: just checked, and the caller vouches for the rest.
    Ok(unsafe { std::slice::from_raw_parts_mut(start, count) })
}

/// One number for each of a tensor's dimensions.
///
/// # Safety
/// As for [`array`].
pub(crate) unsafe fn per_axis<'a>(name: &str, start: *const usize, rank: usize) -> Result<&'a [usize]> {
    require!((1..=PEWTER_MAX_DIMS).contains(&rank), "`rank` is {rank}; make it from 1 to {PEWTER_MAX_DIMS}");
    // SAFETY: the caller vouches for it.
    unsafe { array(name, start, rank) }
}

/// # Safety
/// Unless it is null, `start` points to bytes that end with a NUL and stay as they are for `'a`.
pub(crate) unsafe fn optional_text<'a>(name: &str, start: *const c_char) -> Result<Option<&'a str>> {
    // SAFETY: the caller vouches for it.
    let text = (!start.is_null()).then(|| unsafe { CStr::from_ptr(start) }.to_str());
    text.transpose().map_err(|cause| {
        invalid(format_args!("`{name}` is not UTF-8 from byte {}; convert it", cause.valid_up_to()))
    })
}

/// # Safety
/// As for [`optional_text`].
pub(crate) unsafe fn text<'a>(name: &str, start: *const c_char) -> Result<&'a str> {
    // SAFETY: the caller vouches for it.
    given(name, unsafe { optional_text(name, start) }?)
}

/// # Safety
/// As for [`optional_text`].
pub(crate) unsafe fn optional_path<'a>(name: &str, start: *const c_char) -> Result<Option<&'a OsStr>> {
    #[cfg(unix)]
    if !start.is_null() {
        // SAFETY: the caller vouches for it.
        let bytes = unsafe { CStr::from_ptr(start) }.to_bytes();
        return Ok(Some(std::os::unix::ffi::OsStrExt::from_bytes(bytes)));
    }
    // SAFETY: the caller vouches for it.
    Ok(unsafe { optional_text(name, start) }?.map(OsStr::new))
}

/// A message for C, which would end at a NUL within it.
pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\u{fffd}")).unwrap_or_default()
}

/// For a number where 0 asks for the default.
pub(crate) fn unless_zero<T: Default + PartialEq>(value: T) -> Option<T> {
    (value != T::default()).then_some(value)
}

/// For a number where 0 is a value, and null asks for the default.
///
/// # Safety
/// Unless it is null, `value` points to one.
pub(crate) unsafe fn setting<T>(value: *const T) -> Option<T> {
    // SAFETY: the caller vouches for it.
    (!value.is_null()).then(|| unsafe { value.read_unaligned() })
}

/// Calls a builder's method if there is a value for it.
pub(crate) trait Builder: Sized {
    fn with<T>(self, value: Option<T>, set: impl FnOnce(Self, T) -> Self) -> Self {
        match value {
            Some(value) => set(self, value),
            None => self,
        }
    }
}

impl<T> Builder for T {}
