use serde_json::json;

use crate::support::{Home, Run, has_gpu};

#[test]
fn the_cpu_is_listed_last() {
    let home = Home::new();
    let devices = home.pewter("devices --json").json();
    let cpu = devices.as_array().unwrap().last().unwrap();
    let keys = Vec::from_iter(cpu.as_object().unwrap().keys());
    assert_eq!(keys, ["id", "name", "backend", "kind", "tier", "unified_memory"]);
    assert_eq!((&cpu["id"], &cpu["backend"]), (&json!("cpu"), &json!("cpu")));
    assert!(home.pewter("devices").ok().stdout.contains(cpu["name"].as_str().unwrap()));
}

#[test]
fn a_gpu_is_chosen_by_rank_or_name_and_auto_passes_over_software() {
    if !has_gpu() {
        return;
    }
    let home = Home::new();
    let gpu = &home.pewter("devices --json").json()[0];
    let name = gpu["name"].as_str().unwrap();
    let used =
        |device: &str| home.pewter("generate hi -n 0 --json --device").arg(device).json()["device"].clone();
    assert!(used("gpu:0").as_str().unwrap().contains(name));
    assert_eq!(used(&name[1..].to_uppercase()), used("gpu"));
    assert_ne!(used("gpu"), used("cpu"));
    assert_eq!(used("auto"), used(if gpu["kind"] == "software" { "cpu" } else { "gpu" }));
    home.pewter("generate hi --device gpu:99").fails(1, "there is no gpu:99").says(name);
}

#[test]
fn a_variable_caps_the_tier() {
    let home = Home::new();
    home.pewter("devices").env("PEWTER_GPU_TIER", "fast").fails(1, "portable, subgroup, matrix");
    home.pewter("generate hi").env("PEWTER_GPU_TIER", "fast").fails(1, "PEWTER_GPU_TIER");
    if has_gpu() {
        assert_eq!(
            home.pewter("devices --json").env("PEWTER_GPU_TIER", "portable").json()[0]["tier"],
            "portable"
        );
    }
}

#[test]
fn a_tuning_time_that_is_no_time_is_an_error() {
    for value in ["long", "-1", "inf"] {
        let home = Home::new();
        home.pewter("generate hi").env("PEWTER_TUNE_SECONDS", value).fails(1, "a number of seconds");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn without_a_driver_auto_is_the_cpu_and_gpu_is_an_error() {
    let home = Home::new();
    let bare = |arguments| {
        let mut command = home.pewter(arguments);
        command.envs(["VK_ICD_FILENAMES", "VK_DRIVER_FILES"].map(|name| (name, home.path("none.json"))));
        command
    };
    assert!(!bare("generate hi -n 1").ok().says("Running on cpu").stderr.contains("GPU"));
    bare("generate hi --device gpu").fails(1, "no GPU was found");
}

#[test]
fn a_profile_confines_the_gpu() {
    let home = Home::new();
    home.pewter("devices --gpu-profile m9").fails(2, "firepro-d500, intel-uhd630, radeon-5500m, apple-m1");
    home.pewter("generate hi --gpu-memory 512").fails(2, "write it as 512MiB");
    if has_gpu() {
        for (profile, unified) in [("firepro-d500", false), ("intel-uhd630", true)] {
            let gpu = &home.pewter("devices --json --gpu-profile").arg(profile).json()[0];
            assert_eq!((&gpu["tier"], &gpu["unified_memory"]), (&json!("portable"), &json!(unified)));
        }
    }
}

#[test]
fn a_small_gpu_shrinks_the_default_context_or_refuses_with_the_sizes() {
    if !has_gpu() {
        return;
    }
    let home = Home::with_model();
    home.edit_json("model/config.json", |config| config["max_position_embeddings"] = 32768.into());
    let small = |command: &str| home.pewter(&format!("{command} -m model --gpu-memory 8MiB"));
    let context = small("info --json").json()["gpus"][0]["context"].as_u64().unwrap();
    assert!((512..32768).contains(&context));
    small("generate hi -n 0 --device gpu").ok().says(&format!("the context is {context} tokens, not 32768"));
    // The table of embeddings stays on the host if it must, which makes room for one more page.
    let most = format!("-c {}", context + 64);
    small("generate hi --device gpu -c 32768").fails(1, "may use 8.0 MiB").says(&most);
    small(&format!("generate hi -n 0 --device gpu {most}")).ok();
    let spilled = small("generate hi -n 0 --json -c 32768 --device gpu,cpu").json();
    assert!(spilled["device"].as_str().unwrap().contains("cpu"));
}
