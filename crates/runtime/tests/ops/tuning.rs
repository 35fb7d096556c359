//! The measurement of kernel shapes, and what is kept of it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use pewter_graph::Error;
use pewter_runtime::{Event, Faults};

use crate::cases::decoder;
use crate::trust::{User, assert_right};
use crate::{harness, subjects};

const AMPLE: Option<Duration> = Some(Duration::from_secs(600));

#[test]
fn every_option_is_right() {
    harness::check(&subjects::with_each_option(), &decoder::tuned());
}

#[test]
#[ignore = "needs a real GPU"]
fn every_option_is_right_at_real_dimensions() {
    harness::check(&subjects::with_each_option(), &decoder::real_dimensions());
}

fn record_of(user: &User) -> PathBuf {
    let mut files = user.cache.path().join("tunings-v1").read_dir().unwrap();
    files.next().unwrap().unwrap().path()
}

fn choices(user: &User) -> BTreeMap<String, String> {
    let (mut compiled, warnings) = user.load().unwrap();
    assert_eq!(warnings, [""; 0]);
    assert_right(&mut compiled);
    compiled.gpus[0].target().tuning.choices.clone()
}

#[test]
fn a_measurement_is_kept_until_a_longer_one_is_asked_for() {
    let compilations = Arc::new(AtomicUsize::new(0));
    let counted = compilations.clone();
    let count = move |_: &str, source: String| {
        counted.fetch_add(1, SeqCst);
        source
    };
    let faults = Faults { edit_kernel: Some(Arc::new(count)), ..Faults::default() };
    let Some(mut user) = User::with(faults) else { return };
    user.options.tuning_time = Some(Duration::from_nanos(1));
    assert_eq!(choices(&user), BTreeMap::new());

    user.options.tuning_time = AMPLE;
    let measured = choices(&user);
    assert!(measured.contains_key("F32 64x64, one row"), "{measured:?}");
    assert_eq!(choices(&user), measured);
    // The options that a measurement compiles are not among the GPU's own kernels.
    compilations.store(0, SeqCst);
    let own = user.load().unwrap().0.gpus[0].compiled_kernels();
    assert_eq!(compilations.load(SeqCst) as u64, own, "it was measured again");

    user.options.tuning_time = Some(Duration::ZERO);
    assert_eq!(choices(&user), BTreeMap::new());
}

#[test]
fn a_kept_choice_is_used_only_if_it_is_on_offer_and_passes_the_self_check() {
    let Some(mut user) = User::miscompiling("matvec", "const THREADS = 128u;", "no WGSL") else { return };
    user.options.tuning_time = Some(Duration::from_nanos(1));
    choices(&user);
    let kept = |option: &str| {
        let record = format!(
            r#"{{"seconds": 3.0, "complete": true, "unfinished": 0, "choices": {{"F32 64x64, one row": "{option}"}}}}"#
        );
        std::fs::write(record_of(&user), record).unwrap();
        choices(&user).len()
    };
    assert_eq!(kept("0 threads, 3 lanes"), 1, "it is passed over");
    assert_eq!(kept("128 threads, 8 lanes, 2 rows, 1 deep, 1 in"), 0, "it does not compile");
}

#[test]
fn a_fault_that_the_usual_shapes_share_does_not_cost_the_measurement() {
    let Some(mut user) = User::miscompiling("embed", "= values;", "= 1.0 + values;") else { return };
    user.options.tuning_time = AMPLE;
    let (mut compiled, warnings) = user.load().unwrap();
    assert_eq!(warnings.len(), 1, "{warnings:?}");
    assert!(!compiled.gpus[0].target().tuning.choices.is_empty());
    assert_right(&mut compiled);
}

#[test]
fn a_measurement_that_twice_never_ended_is_not_begun_again() {
    let Some(mut user) = User::with(Faults::default()) else { return };
    user.options.tuning_time = Some(Duration::from_nanos(1));
    choices(&user);
    let crashed = r#"{"seconds": 0.0, "complete": false, "unfinished": 2, "choices": {}}"#;
    std::fs::write(record_of(&user), crashed).unwrap();
    user.options.tuning_time = AMPLE;
    assert_eq!(choices(&user), BTreeMap::new());
}

#[test]
fn a_dropped_pass_wins_no_race() {
    let Some((mut user, countdown)) = User::struck_by(Event::Pass) else { return };
    (user.options.tuning_time, user.options.skip_self_check) = (AMPLE, true);
    countdown.store(3, SeqCst);
    assert!(matches!(user.load().err(), Some(Error::DeviceLost(_))));
    let record: serde_json::Value =
        serde_json::from_slice(&std::fs::read(record_of(&user)).unwrap()).unwrap();
    assert_eq!(record["choices"], serde_json::json!({}));
}
