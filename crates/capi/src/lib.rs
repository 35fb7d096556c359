//! libpewter: the `pewter` crate for C.
//!
//! cbindgen makes `include/pewter.h` from the public items here, in the order of these modules, so their
//! comments are written for C. The header's first comment, in `cbindgen.toml`, has the rules that every
//! caller keeps; "the header's rules" in a safety comment are those.
//!
//! A handle arrives as an `Option` of a reference or a box, which has the ABI of a pointer. A choice arrives
//! as an integer, since C can pass any.

#![allow(non_camel_case_types)]

mod status;

mod log;

mod device;

mod dtype;
mod tensor;

mod rope_table;

mod ops;

mod kernel;
mod native;

mod host_gemm;
mod host_ops;

mod progress;

mod model;
mod reply;

mod image;
mod image_model;
mod upscaler;

mod arguments;
mod sized;
#[cfg(test)]
mod tests;
