//! Removing downloads from a cache that other tools share.

use std::time::SystemTime;

use pewter_testing::hub::Fault;

use super::*;
use crate::cache::CachedRepo;

const QUANTS: [(&str, &[u8]); 2] = [("m-Q4_0.gguf", b"four"), ("m-Q8_0.gguf", b"eight")];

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

    assert_eq!(setup.hub().remove(&name("acme/tiny:q8_0")).unwrap().freed, 11);
    assert_fails(setup.hub().remove(&name("acme/tiny:Q8_0")), &["not in the cache", "acme/tiny:F16"]);
    setup.hub().remove(&name("acme/tiny:F16")).unwrap();
    assert_eq!(setup.listed(), [entry("Q4_0", 4)]);
    setup.hub().remove(&name("acme/tiny:Q4_0")).unwrap();
    assert!(!setup.repo_folder().exists());

    setup.publish_model(&weights(0));
    setup.resolve(REPO).unwrap();
    assert!((600_000..602_000).contains(&setup.hub().remove(&name(REPO)).unwrap().freed));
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

#[test]
fn an_unfinished_download_is_removed() {
    let setup = Setup::with_model();
    setup.mock.fail(WEIGHTS, 1, Fault::Cut(1000));
    setup.mock.fail(WEIGHTS, 4, Fault::Cut(0));
    setup.resolve(REPO).unwrap_err();
    assert_eq!(setup.hub().remove(&name(REPO)).unwrap().freed, 1005 + CONFIG.len() as u64);
    assert!(!setup.repo_folder().exists());
}

#[test]
fn what_another_tool_fetched_stays_and_is_named() {
    let setup = Setup::new();
    let commit = setup.mock.publish(REPO, &QUANTS);
    let folder = setup.fetch_as_another_tool(&commit, Some("main"), &QUANTS[..1]);
    for model in [REPO, "acme/tiny:Q4_0"] {
        // Running it does not make it Pewter's.
        setup.resolve(model).unwrap();
        assert_fails(
            setup.hub().remove(&name(model)),
            &["nothing was removed", "m-Q4_0.gguf", "models--acme--tiny"],
        );
    }
    setup.resolve("acme/tiny:Q8_0").unwrap();
    let removal = setup.hub().remove(&name(REPO)).unwrap();
    assert!(removal.freed == 5 && removal.left.unwrap().contains(": m-Q4_0.gguf."));
    assert_eq!(names_in(&folder), ["m-Q4_0.gguf"]);
    assert_eq!(fs::read(setup.resolve("acme/tiny:Q4_0").unwrap()).unwrap(), b"four");
}

#[cfg(unix)]
#[test]
fn a_blob_stays_while_another_tools_snapshot_links_to_it() {
    let setup = Setup::new();
    let old = setup.mock.publish(REPO, &QUANTS);
    setup.mock.publish(REPO, &QUANTS);
    setup.resolve("acme/tiny:Q8_0").unwrap();
    let link = setup.fetch_as_another_tool(&old, None, &QUANTS[1..]).join("m-Q8_0.gguf");
    let removal = setup.hub().remove(&name("acme/tiny:Q8_0")).unwrap();
    assert!(removal.freed == 0 && removal.left.unwrap().contains("m-Q8_0.gguf"));
    assert_eq!(fs::read(&link).unwrap(), b"eight");

    fs::remove_file(link).unwrap();
    assert_eq!(setup.hub().remove(&name(REPO)).unwrap().freed, 5);
    assert!(!setup.repo_folder().exists());
}

#[test]
fn main_goes_back_to_the_other_tools_commit() {
    let setup = Setup::new();
    let old = setup.mock.publish(REPO, &QUANTS);
    let folder = setup.fetch_as_another_tool(&old, Some("main"), &QUANTS[..1]);
    setup.mock.publish(REPO, &QUANTS);
    setup.hub().pull(&name("acme/tiny:Q4_0"), &mut ()).unwrap();
    setup.hub().remove(&name(REPO)).unwrap();
    assert_eq!(fs::read_to_string(setup.repo_folder().join("refs/main")).unwrap(), old);
    assert_eq!(fs::read(folder.join("m-Q4_0.gguf")).unwrap(), b"four");
}

fn set_time(path: &Path, time: SystemTime) {
    fs::File::options().write(true).open(path).unwrap().set_modified(time).unwrap();
}

#[test]
fn a_file_that_has_been_replaced_is_no_longer_pewters() {
    let setup = Setup::new();
    setup.mock.publish(REPO, &QUANTS);
    let file = setup.resolve("acme/tiny:Q8_0").unwrap();
    fs::remove_file(&file).unwrap();
    write(&file, "their");
    set_time(&file, SystemTime::now() + Duration::from_secs(60));
    let _ = setup.hub().remove(&name(REPO));
    assert_eq!(fs::read(file).unwrap(), b"their");
}

/// Downloads these, and leaves the cache as it was before there was a ledger. Returns the list of files.
fn as_earlier_release(setup: &Setup, tags: &[&str]) -> PathBuf {
    let commit = setup.mock.publish(REPO, &QUANTS);
    tags.iter().for_each(|tag| drop(setup.resolve(&format!("{REPO}:{tag}")).unwrap()));
    fs::remove_file(setup.repo_folder().join("pewter/downloads-v1.json")).unwrap();
    setup.repo_folder().join(format!("pewter/{commit}.json"))
}

#[test]
fn an_earlier_releases_download_is_removed_only_if_it_can_be_no_other_tools() {
    let setup = Setup::new();
    as_earlier_release(&setup, &["Q4_0"]);
    // It stays Pewter's through a later download.
    setup.resolve("acme/tiny:Q8_0").unwrap();
    assert_eq!(setup.hub().remove(&name(REPO)).unwrap().freed, 9);
    assert!(!setup.repo_folder().exists());

    type Doubt = fn(&Path);
    let doubts: [(&[&str], Doubt); 3] = [
        (&["Q4_0", "Q8_0"], |_| {}),
        (&["Q4_0"], |listing| set_time(listing, SystemTime::now() + Duration::from_secs(60))),
        (&["Q4_0"], |listing| {
            write(&listing.parent().unwrap().with_file_name("trees").join(listing.file_name().unwrap()), "")
        }),
    ];
    for (tags, doubt) in doubts {
        let setup = Setup::new();
        doubt(&as_earlier_release(&setup, tags));
        assert_fails(setup.hub().remove(&name(REPO)), &["nothing was removed"]);
        assert_eq!(setup.listed().len(), tags.len());
    }
}

#[test]
fn version_1_of_the_ledger_is_read_and_a_damaged_one_removes_nothing() {
    let setup = Setup::new();
    let commit = "a".repeat(40);
    let file = setup.repo_folder().join(format!("snapshots/{commit}/m-Q4_0.gguf"));
    write(&file, "four");
    set_time(&file, SystemTime::UNIX_EPOCH + Duration::from_secs(1_700_000_000));
    let stored =
        format!(r#"{{"files":{{"snapshots/{commit}/m-Q4_0.gguf":1700000000}},"main":["{commit}"]}}"#);
    let ledger = setup.repo_folder().join("pewter/downloads-v1.json");
    write(&ledger, &stored[1..]);
    assert_fails(setup.hub().remove(&name(REPO)), &["nothing was removed"]);
    write(&ledger, stored);
    assert_eq!(setup.resolve("acme/tiny:Q4_0").unwrap(), file);
    assert_eq!(setup.hub().remove(&name(REPO)).unwrap().freed, 4);
}
