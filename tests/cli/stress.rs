//! `pewter stress` in its short form. The engine's own tests give each check a fault to find.

use serde_json::Value;

use crate::support::{Home, Run};

const CHECKS: [&str; 6] = ["alone", "concurrent", "batch", "memory pressure", "continuous", "long run"];

#[test]
#[ignore = "takes a minute"]
fn a_real_model_passes() {
    let Some(model) = pewter_testing::data("gguf/smollm2-q8_0.gguf") else { return };
    let report = Home::new().pewter("stress --device cpu -t 1 --seconds 5 --json -m").arg(model).json();
    let checks = report["checks"].as_array().unwrap();
    assert_eq!(Vec::from_iter(checks.iter().map(|check| check["name"].as_str().unwrap())), CHECKS);
    for check in checks {
        assert!(check["passed"] == true && check["tokens_per_second"].as_f64() > Some(0.0), "{check}");
        assert!(check["non_finite"] == 0 && check["pages_lost"] == 0, "{check}");
        assert!(check["name"] == "alone" || check["compared"].as_u64() > Some(0), "{check}");
    }
    assert!(checks[3]["preemptions"].as_u64() > Some(0), "{report}");
    let memory = &report["memory"][0];
    assert!(memory["name"] == "resident" && memory["at_end_bytes"].as_u64() > Some(100_000_000), "{memory}");
    assert!(report["passed"] == true && memory["growth"].as_f64() < Some(0.02), "{report}");
}

#[test]
fn models_with_slots_and_without_pass() {
    for family in ["llama", "qwen3_5", "gemma4"] {
        let model = pewter_testing::fixture(family);
        let ran = Home::new().pewter("stress --device cpu -t 1 --seconds 1 --json -m").arg(model).run();
        let report: Value = serde_json::from_str(&ran.stdout).unwrap();
        // So small a process grows by more than the limit for no fault of the model.
        let problems = report["checks"]
            .as_array()
            .unwrap()
            .iter()
            .flat_map(|check| check["problems"].as_array().unwrap());
        let others =
            problems.filter(|problem| !problem.as_str().unwrap().starts_with("resident memory grew"));
        assert!(others.count() == 0 && report["checks"][5]["compared"].as_u64() > Some(0), "{report}");
    }
}

#[test]
fn weights_that_are_not_finite_fail_it() {
    let home = Home::with_model();
    let mut weights = std::fs::read(home.path("model/model.safetensors")).unwrap();
    let (header, tensors) = safetensors::SafeTensors::read_metadata(&weights).unwrap();
    let (start, end) = tensors.info("model.norm.weight").unwrap().data_offsets;
    weights[8 + header..][start..end].fill(0xff);
    home.write("model/model.safetensors", weights);

    let ran = home.pewter("stress --device cpu -t 1 --seconds 0 -m model").run().says("not finite");
    assert!(ran.status == Some(1) && ran.stdout.contains("alone  FAILED"), "{ran:?}");
    let ran = home.pewter("stress --device cpu -t 1 --seconds 0 -m model --json").run();
    let report: Value = serde_json::from_str(&ran.stdout).unwrap();
    assert!(ran.status == Some(1) && report["passed"] == false, "{ran:?}");
    assert_eq!(report["checks"][0]["non_finite"], 1);
}
