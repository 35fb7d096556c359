//! What a C program cannot set up: a panic, and a mock hub. The rest is in `tests/`, in C.

use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::process::Command;

use pewter_testing::fixture;
use pewter_testing::hub::MockHub;

use crate::model::*;
use crate::progress::*;
use crate::status::*;

fn last_error() -> String {
    // SAFETY: it is never null, and is copied before the next call.
    unsafe { CStr::from_ptr(pewter_last_error()) }.to_str().unwrap().into()
}

#[test]
fn a_panic_becomes_a_status() {
    assert_eq!(call(|| panic!("a literal")), PEWTER_ERROR_INTERNAL);
    assert!(last_error().contains("(a literal)"));
    assert_eq!(call(|| panic!("with \0 and {}", std::hint::black_box(1))), PEWTER_ERROR_INTERNAL);
    assert!(last_error().contains("(with \u{fffd} and 1)"));

    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("in a drop");
        }
    }
    free(Some(Box::new(Bomb)));
}

#[test]
fn the_version_number_is_the_packages() {
    let parts =
        [env!("CARGO_PKG_VERSION_MAJOR"), env!("CARGO_PKG_VERSION_MINOR"), env!("CARGO_PKG_VERSION_PATCH")];
    let number = parts.iter().fold(0, |number, part| 1000 * number + part.parse::<i32>().unwrap());
    assert_eq!(pewter_version_number(), number);
}

#[derive(Default)]
struct Watcher {
    seen: Vec<(String, u64, u64)>,
    cancels: bool,
}

unsafe extern "C" fn record(user: *mut c_void, progress: *const pewter_progress) {
    // SAFETY: `load` passes a `Watcher`, and Pewter a whole struct.
    let (watcher, progress, file) =
        unsafe { (&mut *user.cast::<Watcher>(), &*progress, CStr::from_ptr((*progress).item)) };
    assert_eq!((progress.size, progress.stage), (size_of::<pewter_progress>(), PEWTER_STAGE_DOWNLOAD));
    watcher.seen.push((file.to_str().unwrap().into(), progress.done, progress.total));
}

/// Cancels when the first bytes of the weights have arrived.
unsafe extern "C" fn cancel(user: *mut c_void) -> c_int {
    // SAFETY: `load` passes a `Watcher`.
    let Watcher { seen, cancels } = unsafe { &*user.cast::<Watcher>() };
    (*cancels && seen.iter().filter(|(file, ..)| file == "model.safetensors").count() > 1).into()
}

fn load(download: bool, cancels: bool) -> (pewter_status, Vec<(String, u64, u64)>) {
    let (mut watcher, mut model) = (Watcher { cancels, ..Watcher::default() }, MaybeUninit::uninit());
    let user = (&raw mut watcher).cast();
    let options = pewter_model_options {
        size: size_of::<pewter_model_options>(),
        device: c"cpu".as_ptr(),
        download: download.into(),
        progress: Some(record),
        progress_user: user,
        cancel: Some(cancel),
        cancel_user: user,
        // SAFETY: zeros are the defaults.
        ..unsafe { std::mem::zeroed() }
    };
    // SAFETY: the arguments keep the header's rules.
    let status = unsafe { pewter_model_load(c"org/tiny".as_ptr(), &options, Some(&mut model)) };
    // SAFETY: a success has set it.
    pewter_model_free((status == PEWTER_OK).then(|| unsafe { model.assume_init() }));
    (status, watcher.seen)
}

#[test]
fn a_download_is_asked_for_watched_cancelled_and_resumed() {
    // The hub is named by the environment, which only a process with one thread may change. So the test
    // runs again in a child, by itself.
    const CHILD: &str = "PEWTER_TEST_CHILD";
    if std::env::var_os(CHILD).is_none() {
        let (home, thread) = (tempfile::tempdir().unwrap(), std::thread::current());
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args(["--exact", thread.name().unwrap()]).env_clear().env(CHILD, "1");
        let output = child.envs(["HOME", "HF_HOME"].map(|name| (name, home.path()))).output().unwrap();
        return assert!(String::from_utf8_lossy(&output.stdout).contains(" 1 passed"), "{output:?}");
    }
    let hub = MockHub::start();
    // SAFETY: the only other threads wait for this test or for a connection.
    unsafe { std::env::set_var("HF_ENDPOINT", hub.endpoint()) };
    hub.publish_folder("org/tiny", &fixture("llama"));

    assert_eq!(load(false, false), (PEWTER_ERROR_MODEL, Vec::new()));
    assert!(last_error().contains("turn on the option `download`"), "{}", last_error());
    // SAFETY: the arguments keep the header's rules.
    let by_default = unsafe {
        pewter_model_load(c"org/tiny".as_ptr(), std::ptr::null(), Some(&mut MaybeUninit::uninit()))
    };
    assert_eq!(by_default, PEWTER_ERROR_MODEL);
    assert!(hub.take_requests().is_empty());

    let (status, seen) = load(true, true);
    let [.., (_, before, _), (_, done, total)] = seen[..] else { panic!("{seen:?}") };
    assert!(status == PEWTER_ERROR_CANCELLED && before < done && done < total, "{status}: {seen:?}");
    hub.take_requests();
    assert_eq!(load(false, false).0, PEWTER_ERROR_MODEL);
    assert!(hub.take_requests().is_empty());

    let (status, seen) = load(true, false);
    assert_eq!(status, PEWTER_OK, "{}", last_error());
    assert!(
        seen.is_sorted_by_key(|(_, done, _)| done)
            && seen.last().is_some_and(|(_, done, total)| done == total)
    );
    let weights = fixture("llama/model.safetensors").metadata().unwrap().len();
    let ranges =
        hub.take_requests().into_iter().filter(|request| request.is_storage).map(|request| request.range);
    assert_eq!(Vec::from_iter(ranges), [Some(format!("bytes={}-{}", done - before, weights - 1))]);

    assert_eq!(load(false, false), (PEWTER_OK, Vec::new()));
    assert!(hub.take_requests().is_empty());
}
