//! Listing and removing, and other programs' folders.

use super::*;
use crate::Source;
use crate::cache::CachedRepo;

fn add_ollama_model(root: &Path, manifest: &str, digit: char, bytes: &str) -> PathBuf {
    let digest = digit.to_string().repeat(64);
    let layers = format!(
        r#"{{"layers": [{{"mediaType": "application/vnd.ollama.image.license", "digest": "sha256:1", "size": 1}},
                        {{"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:{digest}", "size": 4}}]}}"#
    );
    write(&root.join("manifests").join(manifest), layers);
    let blob = root.join("blobs").join(format!("sha256-{digest}"));
    write(&blob, bytes);
    blob
}

#[test]
fn ollamas_models_are_found_by_their_names() {
    let mut setup = Setup::new();
    let root = setup.home.path().join("ollama");
    setup.config.ollama = vec![root.clone()];
    let latest = add_ollama_model(&root, "registry.ollama.ai/library/qwen3/latest", 'a', "GGUF");
    let users = add_ollama_model(&root, "registry.ollama.ai/ann/tuned/1b", 'b', "GGUF");
    let hosted = add_ollama_model(&root, "hf.co/org/repo/Q8_0", 'c', "GGUF");
    add_ollama_model(&root, "registry.ollama.ai/library/qwen3/cut", 'd', "GG");
    add_ollama_model(&root, "registry.ollama.ai/library/odd/digest", 'Z', "GGUF");

    for (model, blob) in [
        ("qwen3", &latest),
        ("library/Qwen3:latest", &latest),
        ("ann/tuned:1b", &users),
        ("hf.co/org/repo:q8_0", &hosted),
    ] {
        assert_eq!(&setup.resolve(&format!("ollama:{model}")).unwrap(), blob);
    }
    assert_fails(setup.resolve("ollama:qwen3:cut"), &["cut short", "ollama pull qwen3:cut"]);
    assert_fails(setup.resolve("ollama:qwen3:8b"), &["ollama:qwen3:latest", "ollama pull qwen3:8b"]);
    assert_eq!(
        setup.listed(),
        [
            ("hf.co/org/repo:Q8_0", 4, true),
            ("ann/tuned:1b", 4, true),
            ("qwen3:cut", 2, false),
            ("qwen3:latest", 4, true)
        ]
        .map(|(name, size, complete)| (format!("ollama:{name}"), size, complete))
    );
    assert_fails(setup.hub().remove(&name("ollama:qwen3")), &["ollama rm qwen3"]);
    assert_fails(setup.hub().pull(&name("ollama:qwen3"), &mut ()), &["only hub models"]);
    assert!(latest.exists() && setup.mock.take_requests().is_empty());
}

#[test]
fn lm_studios_models_are_listed_by_path_and_never_removed() {
    let mut setup = Setup::new();
    let root = setup.home.path().join("lm");
    setup.config.lm_studio = vec![root.clone()];
    for file in [
        "a/g/m-Q4_0.gguf",
        "a/g/m-Q8_0-00001-of-00002.gguf",
        "a/g/mmproj-F16.gguf",
        "a/s/config.json",
        "a/s/model.safetensors",
    ] {
        write(&root.join(file), "1234");
    }
    let entries = setup.hub().list();
    assert_eq!(
        entries
            .iter()
            .map(|entry| (name(&entry.name), entry.size, entry.complete, entry.source))
            .collect::<Vec<_>>(),
        // A GGUF model's size includes its towers.
        [("a/g/m-Q4_0.gguf", 8, true), ("a/g/m-Q8_0-00001-of-00002.gguf", 8, false), ("a/s", 8, true)].map(
            |(path, size, complete)| (ModelName::Path(root.join(path)), size, complete, Source::LmStudio)
        )
    );
    assert_fails(setup.hub().remove(&name(&entries[0].name)), &["LM Studio"]);
    assert_fails(setup.hub().remove(&ModelName::Path(setup.home.path().into())), &["is a path"]);
    assert_eq!(names_in(&root).len(), 5);
}

#[test]
fn one_gguf_or_a_whole_repository_is_removed() {
    let setup = Setup::new();
    let files = [
        ("m-F16.gguf", &b"same"[..]),
        ("m-Q4_0.gguf", b"same"),
        ("m-Q8_0-00001-of-00002.gguf", b"first"),
        ("m-Q8_0-00002-of-00002.gguf", b"second"),
    ];
    setup.mock.publish(REPO, &files);
    for quant in ["F16", "Q4_0", "Q8_0"] {
        setup.resolve(&format!("{REPO}:{quant}")).unwrap();
    }
    let entry = |quant, size| (format!("{REPO}:{quant}"), size, true);
    assert_eq!(setup.listed(), [entry("F16", 4), entry("Q4_0", 4), entry("Q8_0", 11)]);

    assert_eq!(setup.hub().remove(&name("acme/tiny:q8_0")).unwrap(), 11);
    assert_fails(setup.hub().remove(&name("acme/tiny:Q8_0")), &["not in the cache", "acme/tiny:F16"]);
    setup.hub().remove(&name("acme/tiny:F16")).unwrap();
    assert_eq!(setup.listed(), [entry("Q4_0", 4)]);
    setup.hub().remove(&name("acme/tiny:Q4_0")).unwrap();
    assert!(!setup.repo_folder().exists());

    setup.publish_model(&weights(0));
    setup.resolve(REPO).unwrap();
    assert!((600_000..602_000).contains(&setup.hub().remove(&name(REPO)).unwrap()));
    assert!(!setup.repo_folder().exists());
    assert_fails(setup.hub().remove(&name(REPO)), &["not in the cache", "pewter list"]);
}

#[test]
fn a_download_in_progress_is_not_removed() {
    let setup = Setup::with_model();
    setup.resolve(REPO).unwrap();
    let _lock = CachedRepo::new(&setup.config.cache, &crate::RepoId::new(REPO).unwrap()).lock("any").unwrap();
    assert_fails(setup.hub().remove(&name(REPO)), &["being downloaded"]);
}

#[cfg(unix)]
#[test]
fn a_linked_blob_goes_only_from_the_shared_store_and_with_its_last_user() {
    let setup = Setup::new();
    let (shared, outside) = (setup.config.cache.join("blobs/ab/abcd"), setup.home.path().join("mine"));
    for (target, blob) in [(&shared, "1"), (&outside, "2")] {
        write(target, "12345");
        for repo in ["models--a--one", "models--a--two"] {
            let blobs = setup.config.cache.join(repo).join("blobs");
            fs::create_dir_all(&blobs).unwrap();
            std::os::unix::fs::symlink(target, blobs.join(blob)).unwrap();
        }
    }
    assert_eq!(setup.hub().remove(&name("a/one")).unwrap(), 0);
    assert_eq!(setup.hub().remove(&name("a/two")).unwrap(), 5);
    assert!(!shared.exists() && outside.exists());
}
