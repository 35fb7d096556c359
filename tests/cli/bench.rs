use serde_json::json;

use crate::support::{Home, Run, has_gpu};

#[test]
fn lists_multiply_and_zero_skips() {
    let results =
        Home::new().pewter("bench --device cpu -p 0,8,600 -n 4 -d 0,70 --parallel 3 -r 2 --json").json();
    let results = results.as_array().unwrap();
    let tests = Vec::from_iter(results.iter().map(|row| json!([row["test"], row["depth"], row["parallel"]])));
    let expected = [0, 70].map(|depth| ["pp8", "pp600", "tg4"].map(|test| json!([test, depth, 3])));
    assert_eq!(tests, expected.concat());
    for row in results {
        assert!(row["tokens_per_second"].as_f64().unwrap() > 0.0 && row["stddev"].as_f64().unwrap() >= 0.0);
        assert!(row["device"].as_str().unwrap().starts_with("cpu"));
    }
}

#[test]
fn the_defaults_are_llama_benchs() {
    let table = Home::new().pewter("bench --device cpu").ok().stdout;
    assert_eq!(Vec::from_iter(table.lines().map(|line| &line[..5])), ["pp512", "tg128"]);
}

#[test]
fn a_profile_names_the_kernels() {
    for device in ["cpu", "gpu"].into_iter().filter(|&device| device == "cpu" || has_gpu()) {
        let command = format!("bench --device {device} -p 0 -n 2 -d 5 -r 1 --profile");
        let results = Home::new().pewter(&format!("{command} --json")).json();
        let mut kernels = results[0]["kernels"].as_array().unwrap().iter();
        let attention =
            kernels.find(|kernel| kernel["name"].as_str().unwrap().contains("attention")).unwrap();
        assert_eq!(attention["calls"], 2, "one for each layer");
        let table = Home::new().pewter(&command).ok().stdout;
        assert!(table.starts_with("tg2 @ d5") && table.contains("attention"), "{table}");
    }
}

#[test]
fn a_test_past_the_context_is_refused() {
    let home = Home::new();
    home.pewter("bench --device cpu -p 0 -n 8 -d 60 -c 64")
        .fails(1, "needs a context of 68 tokens, but it is 64");
    home.pewter("bench --device cpu --parallel 100000").fails(1, "at most 512");
}
