use std::io::IsTerminal;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

const INTERRUPTED: i32 = 130;

static UNFINISHED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// The files that Ctrl-C removes. It waits while this is held.
pub fn unfinished_files() -> MutexGuard<'static, Vec<PathBuf>> {
    UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn exit_on_interrupt() {
    let installed = ctrlc::set_handler(|| {
        let files = unfinished_files();
        for file in files.iter() {
            let _ = std::fs::remove_file(file);
        }
        if std::io::stderr().is_terminal() {
            super::terminal::note("");
        }
        exit_now();
    });
    if let Err(error) = installed {
        tracing::warn!("Ctrl-C may leave a partial file behind: {error}");
    }
}

/// Exits without running the destructors of GPU drivers, which other threads are still using.
fn exit_now() -> ! {
    // SAFETY: `_exit` takes no pointers and may be called from any thread at any time.
    #[cfg(unix)]
    unsafe {
        libc::_exit(INTERRUPTED)
    }
    #[cfg(not(unix))]
    std::process::exit(INTERRUPTED)
}
