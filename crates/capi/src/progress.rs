//! Tells of a long call's progress, and asks whether to cancel it.

use std::ffi::{c_char, c_int, c_void};
use std::ops::ControlFlow;

use pewter::ImageProgress;

use crate::arguments::c_string;

/// What a pewter_progress is about: a PEWTER_STAGE_*. Later versions may add stages, so skip unknown ones.
pub type pewter_stage = i32;

/// pewter_stage: a download. It counts bytes over all its files, with those that an interrupted one left,
/// and `item` is the file being fetched.
pub const PEWTER_STAGE_DOWNLOAD: pewter_stage = 1;
/// Making a picture. `done / total` is the share of all the work, and `item` tells people what is being done,
/// as in "step 2 of 4".
pub const PEWTER_STAGE_GENERATE: pewter_stage = 2;
/// Enlarging a picture, counted likewise.
pub const PEWTER_STAGE_UPSCALE: pewter_stage = 3;

/// How far a long call has come. Pewter sets `size`, which tells what fields there are.
#[repr(C)]
pub struct pewter_progress {
    pub size: usize,
    /// What is being done, which sets the unit of `done` and `total`.
    pub stage: pewter_stage,
    /// Always 0.
    pub reserved: u32,
    /// What it is being done to, or "".
    pub item: *const c_char,
    /// The work so far.
    pub done: u64,
    /// All the work of this stage.
    pub total: u64,
}

/// Hears of progress, which lasts until the callback returns.
pub type pewter_progress_fn =
    Option<unsafe extern "C" fn(user: *mut c_void, progress: *const pewter_progress)>;

/// Is asked often during a long call. Unless it returns 0, the call ends with PEWTER_ERROR_CANCELLED. To
/// cancel from another thread or a signal handler, have it read an atomic flag.
pub type pewter_cancel_fn = Option<unsafe extern "C" fn(user: *mut c_void) -> c_int>;

/// Hears of a picture's progress, which lasts until the callback returns. Unless it returns 0, the call ends
/// with PEWTER_ERROR_CANCELLED, and the model stays usable. It must not ask that model for a picture.
pub type pewter_watch_fn =
    Option<unsafe extern "C" fn(user: *mut c_void, progress: *const pewter_progress) -> c_int>;

/// # Safety
/// `cancel` can be called with `user`.
pub(crate) unsafe fn is_cancelled(cancel: pewter_cancel_fn, user: *mut c_void) -> bool {
    // SAFETY: the caller vouches for it.
    cancel.is_some_and(|cancel| unsafe { cancel(user) } != 0)
}

/// # Safety
/// `watch` can be called with `user`.
pub(crate) unsafe fn tell(
    watch: pewter_watch_fn,
    user: *mut c_void,
    stage: pewter_stage,
    progress: ImageProgress,
) -> ControlFlow<()> {
    let (size, item, total) = (size_of::<pewter_progress>(), c_string(progress.stage), 1_000_000);
    let done = (progress.done * total as f64).round() as u64;
    let progress = pewter_progress { size, stage, reserved: 0, item: item.as_ptr(), done, total };
    // SAFETY: the caller vouches for it.
    let cancelled = watch.is_some_and(|watch| unsafe { watch(user, &progress) } != 0);
    if cancelled { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
}
