//! Ctrl-C, and the other signals that end the program.

use std::fs;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use pewter_runtime::CACHE_FILES;

use super::process::exit_now;

const INTERRUPTED: u8 = 130;

static UNFINISHED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

static BEFORE_EXIT: OnceLock<Box<dyn Fn() + Send + Sync>> = OnceLock::new();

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
        let _files = remove_unfinished();
        exit_now(INTERRUPTED);
    }
}

/// Has every signal that ends the program call `save` first, on a thread of its own.
pub fn before_exit(save: impl Fn() + Send + Sync + 'static) {
    BEFORE_EXIT.get_or_init(|| Box::new(save));
    clean_up_on_termination();
}

/// The files that Ctrl-C removes. It waits while this is held.
pub fn unfinished_files() -> MutexGuard<'static, Vec<PathBuf>> {
    UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Removes an unfinished file or folder.
pub fn remove(path: &Path) {
    let _ = fs::remove_file(path);
    // Another thread may still be adding to it.
    for _ in 0..100 {
        if !path.is_dir() || fs::remove_dir_all(path).is_ok() {
            break;
        }
    }
}

/// No other file is begun while the guard is held.
fn remove_unfinished() -> MutexGuard<'static, Vec<PathBuf>> {
    let files = unfinished_files();
    BEFORE_EXIT.get().inspect(|save| save());
    files.iter().for_each(|file| remove(file));
    CACHE_FILES.close();
    files
}

pub fn exit_on_interrupt() {
    // A write past `ulimit -f` then fails as on a full disk, and does not end the program on the spot.
    // SAFETY: ignoring a signal installs no code.
    #[cfg(unix)]
    unsafe {
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
    }
    let installed = ctrlc::set_handler(|| {
        if CATCHERS.load(Ordering::SeqCst) > 0 {
            CAUGHT.fetch_add(1, Ordering::SeqCst);
            ON_CAUGHT.get().inspect(|stop| stop());
            return;
        }
        let _files = remove_unfinished();
        if std::io::stderr().is_terminal() {
            super::terminal::note("");
        }
        exit_now(INTERRUPTED);
    });
    if let Err(error) = installed {
        tracing::warn!("Ctrl-C may leave a partial file behind: {error}");
    }
}

/// From now on `kill`, `timeout` and a closed terminal also remove the unfinished files. `serve` never calls this, as it
/// has its own answer to them.
pub fn clean_up_on_termination() {
    #[cfg(unix)]
    {
        static WATCHING: std::sync::Once = std::sync::Once::new();
        WATCHING.call_once(|| {
            // Under nohup, a closed terminal must not end the program.
            let fatal = [libc::SIGTERM, libc::SIGHUP].into_iter().filter(|&signal| !is_ignored(signal));
            let Ok(mut signals) = signal_hook::iterator::Signals::new(fatal) else { return };
            std::thread::spawn(move || {
                for signal in signals.forever() {
                    let _files = remove_unfinished();
                    let _ = signal_hook::low_level::emulate_default_handler(signal);
                }
            });
        });
    }
}

#[cfg(unix)]
fn is_ignored(signal: libc::c_int) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}
