//! Each check passes on a sound model, and fails on the fault that it is there to find.

use super::*;

fn options() -> LoadOptions {
    let mut options = LoadOptions::default();
    options.runtime.device = pewter_runtime::DeviceChoice::Cpu;
    options.runtime.threads = NonZeroUsize::new(1);
    options
}

fn model() -> TextModel {
    load(&pewter_testing::fixture("qwen2"), &options()).unwrap()
}

fn bare(model: &TextModel) -> Stress<'_> {
    Stress { model, cases: Vec::new() }
}

fn stress(model: &TextModel) -> Stress<'_> {
    let mut stress = bare(model);
    stress.cases = stress.cases().unwrap();
    stress
}

/// The model with every byte of its final norm's weights set to `byte`.
fn with_final_norm(byte: u8) -> (tempfile::TempDir, TextModel) {
    let folder = tempfile::tempdir().unwrap();
    for entry in pewter_testing::fixture("qwen2").read_dir().unwrap().map(|entry| entry.unwrap()) {
        let mut bytes = std::fs::read(entry.path()).unwrap();
        if let Ok((header, tensors)) = safetensors::SafeTensors::read_metadata(&bytes) {
            let (start, end) = tensors.info("model.norm.weight").unwrap().data_offsets;
            bytes[8 + header..][start..end].fill(byte);
        }
        std::fs::write(folder.path().join(entry.file_name()), bytes).unwrap();
    }
    let model = load(folder.path(), &options()).unwrap();
    (folder, model)
}

fn all_checks(stress: &Stress) -> [Check; 5] {
    [
        stress.check("concurrent", |check| stress.concurrent(check, SHORT_REPLY_TOKENS)),
        stress.check("batch", |check| stress.batch(check)),
        stress.check("memory pressure", |check| stress.memory_pressure(check)),
        stress.check("continuous", |check| stress.continuous(check, Duration::ZERO)),
        stress.check("long run", |check| stress.long_run(check, Duration::ZERO, &mut || Some(1))),
    ]
}

#[track_caller]
fn fails(check: &Check, problem: &str) {
    assert!(!check.passed() && check.problems[0].contains(problem), "{check:?}");
}

#[test]
fn a_reply_from_other_keys_fails_each_check_that_compares() {
    let model = model();
    let mut stress = stress(&model);
    let [first, second, ..] = &stress.cases[..] else { unreachable!() };
    let mut check = Check::default();
    stress.judge(&mut check, first, &first.alone[..9], 9).unwrap();
    assert!(check.passed() && (check.compared, check.near_ties) == (1, 0), "{check:?}");
    stress.judge(&mut check, first, &first.alone[..8], 9).unwrap();
    fails(&check, "8 tokens in place of 9");

    let mut last_is_wrong = first.alone.clone();
    last_is_wrong[REPLY_TOKENS - 1] += 1;
    for reply in [&second.alone, &last_is_wrong] {
        let check = stress.check("", |check| stress.judge(check, first, reply, REPLY_TOKENS));
        fails(&check, "differs from the one made alone");
        assert_eq!(check.near_ties, 0);
    }

    stress.cases.iter_mut().for_each(|case| case.alone[0] ^= 1);
    let [concurrent, batch, memory_pressure, _, long_run] = all_checks(&stress);
    for check in [concurrent, batch, memory_pressure, long_run] {
        fails(&check, "differs from the one made alone");
    }
}

#[test]
fn a_reply_that_parts_at_a_tie_passes() {
    // Every logit is 0 when the final norm's weights are.
    let (_folder, model) = with_final_norm(0);
    let case = Case { prompt: vec![5, 6], alone: vec![7, 8] };
    let mut check = Check::default();
    bare(&model).judge(&mut check, &case, &[7, 9], 2).unwrap();
    assert!(check.passed() && check.near_ties == 1, "{check:?}");
}

#[test]
fn values_that_are_not_finite_fail_every_check() {
    let (_folder, broken) = with_final_norm(0xff);
    let stress = Stress { model: &broken, cases: stress(&model()).cases };
    for check in all_checks(&stress) {
        fails(&check, "not finite");
        assert!(check.non_finite > 0 && check.pages_lost == 0, "{check:?}");
    }
}

#[test]
fn another_texts_embedding_fails() {
    let model = model();
    let embed = |seed| bare(&model).embed(&bare(&model).prompt(seed, 33).unwrap()).unwrap();
    let mut check = Check::default();
    judge_vector(&mut check, &embed(1), &embed(1));
    assert!(check.passed());
    judge_vector(&mut check, &embed(1), &embed(2));
    fails(&check, "an embedding is");
}

#[test]
fn memory_pressure_fails_if_nothing_is_preempted() {
    let model =
        TextModel::load(&pewter_testing::fixture("qwen2"), &options(), &TextOptions::default()).unwrap();
    let stress = stress(&model);
    fails(&stress.check("", |check| stress.memory_pressure(check)), "no reply was preempted");
}

#[test]
fn pages_that_are_never_given_back_fail() {
    let model = model();
    let stress = stress(&model);
    let check = stress.check("", |_| {
        let batch = stress.start(&[&stress.cases[1].prompt], 1, false);
        read(&batch, 0, 1)?;
        std::mem::forget(batch);
        Ok(())
    });
    fails(&check, "2 KV pages did not come back");
}

#[test]
fn memory_that_grows_after_warm_up_fails_the_long_run() {
    let model = model();
    let stress = stress(&model);
    let long_run = |mut readings: Vec<u64>| {
        let resident = &mut || readings.pop();
        stress.check("", |check| stress.long_run(check, Duration::ZERO, resident))
    };
    let level = long_run(vec![1019, 1000]);
    assert!(level.passed() && level.compared > 0, "{level:?}");
    fails(&long_run(vec![1021, 1000]), "resident memory grew by 2.1%");
    fails(&long_run(Vec::new()), "does not say");
}
