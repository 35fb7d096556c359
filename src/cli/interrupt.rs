use std::io::IsTerminal;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

const INTERRUPTED: i32 = 130;

static UNFINISHED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

static CATCHERS: AtomicUsize = AtomicUsize::new(0);
static CAUGHT: AtomicUsize = AtomicUsize::new(0);
static ON_CAUGHT: OnceLock<Box<dyn Fn() + Send + Sync>> = OnceLock::new();

/// While one is alive, Ctrl-C does not end the program.
pub struct Caught {
    before: usize,
}

impl Caught {
    pub fn new() -> Self {
        let before = CAUGHT.load(Ordering::SeqCst);
        CATCHERS.fetch_add(1, Ordering::SeqCst);
        Self { before }
    }

    /// Whether Ctrl-C was pressed since it was made.
    pub fn happened(&self) -> bool {
        CAUGHT.load(Ordering::SeqCst) != self.before
    }
}

impl Drop for Caught {
    fn drop(&mut self) {
        CATCHERS.fetch_sub(1, Ordering::SeqCst);
    }
}

/// During `work`, Ctrl-C only calls `stop`. If it did, the program ends as interrupted when `work` is done.
pub fn postpone(stop: impl Fn() + Send + Sync + 'static, work: impl FnOnce()) {
    ON_CAUGHT.get_or_init(|| Box::new(stop));
    let caught = Caught::new();
    work();
    if caught.happened() {
        exit_now();
    }
}

/// The files that Ctrl-C removes. It waits while this is held.
pub fn unfinished_files() -> MutexGuard<'static, Vec<PathBuf>> {
    UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn exit_on_interrupt() {
    let installed = ctrlc::set_handler(|| {
        if CATCHERS.load(Ordering::SeqCst) > 0 {
            CAUGHT.fetch_add(1, Ordering::SeqCst);
            ON_CAUGHT.get().inspect(|stop| stop());
            return;
        }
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
