//! Diffusers repositories, and safetensors files that stand alone.

use super::*;

const WANTED: [&str; 12] = [
    "model_index.json",
    "scheduler/scheduler_config.json",
    "text_encoder/config.json",
    "text_encoder/model-00001-of-00002.safetensors",
    "text_encoder/model-00002-of-00002.safetensors",
    "text_encoder/model.safetensors.index.json",
    "tokenizer/tokenizer.json",
    "tokenizer/tokenizer_config.json",
    "transformer/config.json",
    "transformer/diffusion_pytorch_model.safetensors",
    "vae/config.json",
    "vae/diffusion_pytorch_model.safetensors",
];

const UNWANTED: [&str; 5] = [
    "README.md",
    "editing.jpg",
    "flux-2-klein-4b.safetensors",
    "tokenizer/vocab.json",
    "vae/diffusion_pytorch_model.fp16.safetensors",
];

fn bytes_of(names: &[&str]) -> u64 {
    names.iter().map(|name| name.len() as u64).sum()
}

#[test]
fn of_a_diffusers_repository_only_the_parts_are_fetched() {
    let setup = Setup::new();
    setup.publish_names(&[&WANTED[..], &UNWANTED].concat());
    let folder = setup.resolve(REPO).unwrap();
    assert_eq!(names_in(&folder), WANTED);
    assert_eq!(setup.listed(), [(REPO.into(), bytes_of(&WANTED), true)]);
    setup.mock.take_requests();
    assert_eq!(setup.resolve(REPO).unwrap(), folder);
    assert!(setup.mock.take_requests().is_empty());
}

#[test]
fn one_part_can_be_fetched_alone() {
    for (parts, folders) in [
        (Parts::Vae, &["vae/"][..]),
        (Parts::TextEncoder, &["text_encoder/", "tokenizer/"]),
        (Parts::NoWeights, &["tokenizer/"]),
    ] {
        let setup = Setup::new();
        setup.publish_names(&WANTED);
        let mut expected = WANTED.to_vec();
        expected.retain(|name| !name.contains('/') || folders.iter().any(|folder| name.starts_with(folder)));
        assert_eq!(names_in(&setup.hub().resolve(&name(REPO), parts, &mut ()).unwrap()), expected);
        assert_eq!(setup.listed(), [(REPO.into(), bytes_of(&expected), false)]);
    }
}

#[test]
fn a_missing_part_or_shard_is_named() {
    for missing in [WANTED[1], WANTED[4], WANTED[5], WANTED[11]] {
        let setup = Setup::new();
        setup.publish_names(&Vec::from_iter(WANTED.into_iter().filter(|&name| name != missing)));
        match missing.ends_with(".index.json") {
            // The names of the shards are enough.
            true => drop(setup.resolve(REPO).unwrap()),
            false => assert_fails(setup.resolve(REPO), &["lacks", missing]),
        }
    }
}

#[test]
fn a_repositorys_only_safetensors_file_is_its_model() {
    let setup = Setup::new();
    setup.publish_names(&["README.md", "x4.pth", "x4.safetensors"]);
    let file = setup.resolve(REPO).unwrap();
    assert_eq!(fs::read(&file).unwrap(), b"x4.safetensors");
    assert_eq!(names_in(file.parent().unwrap()), ["x4.safetensors"]);
    assert_eq!(setup.listed(), [(REPO.into(), 14, true)]);
    assert_eq!(fs::read(setup.resolve("acme/tiny:x4.pth").unwrap()).unwrap(), b"x4.pth");
}

#[test]
fn one_of_several_files_is_named_listed_and_removed() {
    let setup = Setup::new();
    let files = ["a/model.safetensors", "b/model.safetensors", "split/vae/ae.safetensors"];
    setup.publish_names(&files);
    assert_fails(setup.resolve(REPO), &["several files", files[2]]);
    assert_fails(setup.resolve(&format!("{REPO}:model.safetensors")), &["several files", files[1]]);
    assert_fails(setup.resolve(&format!("{REPO}:x.safetensors")), &["has no x.safetensors", files[0]]);

    let [by_name, by_path] = ["ae.safetensors", files[1]].map(|tag| format!("{REPO}:{tag}"));
    assert!(setup.resolve(&by_name).unwrap().ends_with(files[2]));
    assert!(setup.resolve(&by_path).unwrap().ends_with(files[1]));
    assert_eq!(setup.listed(), [(by_name.clone(), 24, true), (by_path.clone(), 19, true)]);
    assert_eq!(setup.hub().remove(&name(&by_name)).unwrap().freed, 24);
    assert_eq!(setup.listed(), [(by_path, 19, true)]);
}
