//! Listing and removing, and other programs' folders.

use super::*;
use crate::Source;
use crate::cache::CachedRepo;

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
