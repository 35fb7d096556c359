//! Settings of the whole process. They are the command's to make, and never the library's.

/// Each connection to the server and each file of a model takes one, and macOS starts a process with 256.
const OPEN_FILES: u64 = 1 << 16;

/// # Safety
/// No other thread has started.
pub unsafe fn prepare() {
    let is_unset = |name: &str| std::env::var_os(name).is_none();
    // SAFETY: the caller's promise means that nothing else reads the environment.
    let turn_on = |name: &str| unsafe { std::env::set_var(name, "1") };
    if cfg!(target_os = "linux") && is_unset("XDG_RUNTIME_DIR") {
        // Mesa's layer for ordering GPUs asks Wayland, which prints an error when there is no desktop.
        turn_on("NODEVICE_SELECT");
    }
    // Without this, Apple's driver aborts GPU work that keeps the display waiting for some tenths of a second.
    const RELAXED_WATCHDOG: &str = "AGX_RELAX_CDM_CTXSTORE_TIMEOUT";
    if cfg!(target_os = "macos") && is_unset(RELAXED_WATCHDOG) {
        turn_on(RELAXED_WATCHDOG);
    }
    // If the system refuses, the limit that there is serves most uses.
    drop(rlimit::increase_nofile_limit(OPEN_FILES));
    #[cfg(unix)]
    bus_errors::survive();
}

/// By default glibc's allocator gives each thread an arena of its own.
pub fn use_one_arena() {
    // SAFETY: `mallopt` takes no pointers, and locks the allocator itself.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// Exits without running the destructors of GPU drivers, which crash a thread that is still using one.
pub fn exit_now(status: u8) -> ! {
    // SAFETY: `_exit` takes no pointers and may be called from any thread at any time.
    #[cfg(unix)]
    unsafe {
        libc::_exit(status.into())
    }
    #[cfg(not(unix))]
    std::process::exit(status.into())
}

/// Reading mapped weights raises SIGBUS once their file has shrunk, as it does under `cp`, or its disk is gone.
#[cfg(unix)]
mod bus_errors {
    use std::ffi::{c_int, c_void};
    use std::ptr::null_mut;
    use std::sync::OnceLock;

    use pewter_engine::ModelFiles;

    /// Rust's own, which reports a stack overflow.
    static EARLIER: OnceLock<libc::sigaction> = OnceLock::new();

    pub fn survive() {
        // SAFETY: all zeros is a valid `sigaction`, and the handler has the signature that SA_SIGINFO asks for.
        unsafe {
            let [mut action, mut earlier]: [libc::sigaction; 2] = std::mem::zeroed();
            action.sa_sigaction = handle as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
            libc::sigaction(libc::SIGBUS, &action, &mut earlier);
            EARLIER.get_or_init(|| earlier);
        }
    }

    /// Puts zeros in the file's place, so that the step ends. Its result then fails the check of the model's files.
    extern "C" fn handle(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
        // SAFETY: the system passes a valid `info`. The range is one live mapping, which nothing writes to.
        unsafe {
            let is_mended = ModelFiles::report_fault((*info).si_addr().addr()).is_some_and(|range| {
                let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANON;
                libc::mmap(range.start as *mut c_void, range.len(), libc::PROT_READ, flags, -1, 0)
                    != libc::MAP_FAILED
            });
            if !is_mended {
                // The fault comes again, and is then handled as it would have been.
                libc::sigaction(libc::SIGBUS, EARLIER.get().unwrap_or(&std::mem::zeroed()), null_mut());
            }
        }
    }
}
