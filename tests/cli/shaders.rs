use std::fs;

use serde_json::Value;

use crate::support::{Home, Run, has_gpu};

/// The text of each kernel that the manifest in `folder` lists.
fn exported_msl(home: &Home, folder: &str) -> Vec<String> {
    let read = |name: &str| fs::read_to_string(home.path(folder).join(name)).unwrap();
    let (manifest, script): (Value, _) =
        (serde_json::from_str(&read("manifest.json")).unwrap(), read("build.sh"));
    assert_eq!((manifest["format"].as_u64(), manifest["target"].as_str()), (Some(1), Some("msl")));
    let text = |kernel: &Value| {
        let [name, file] = ["name", "file"].map(|key| kernel[key].as_str().unwrap());
        assert!(script.contains(file) && read(file).contains(&format!("kernel void {name}(")), "{name}");
        read(file)
    };
    manifest["kernels"].as_array().unwrap().iter().map(text).collect()
}

#[test]
fn msl_for_a_profile_needs_no_gpu() {
    let home = Home::new();
    for (profile, matrices) in [("apple-m1", true), ("radeon-5500m", false)] {
        let mut export = home.pewter(&format!("shaders export -o {profile} --gpu-profile {profile}"));
        let ran = export.env("VK_ICD_FILENAMES", "none").env("VK_DRIVER_FILES", "none").ok();
        let kernels = exported_msl(&home, profile);
        assert!(ran.stdout.contains(&format!("Wrote {} kernels", kernels.len())), "{ran:?}");
        assert!(ran.stdout.contains("build.sh") && ran.stdout.contains("kernels.metallib"), "{ran:?}");
        assert_eq!(kernels.iter().any(|text| text.contains("simdgroup_half8x8")), matrices);
    }
}

#[test]
fn a_wrong_export_says_what_would_work() {
    let home = Home::new();
    home.write("file", "");
    home.pewter("shaders export").fails(2, "--output");
    home.pewter("shaders export -o out --gpu-profile m9").fails(2, "apple-m1");
    home.pewter("shaders export -o out --device cpu").fails(2, "use gpu or gpu:N");
    home.pewter("shaders export -o out --device gpu:99").fails(1, "there is no gpu:99");
    home.pewter("shaders export -o file --gpu-profile intel-uhd630").fails(1, "cannot write to file");
    if has_gpu() {
        let other = if cfg!(target_vendor = "apple") { "spirv" } else { "msl" };
        home.pewter(&format!("shaders export -o out --target {other}")).fails(1, "does not run");
    }
    assert!(!home.path("out").exists());
}
