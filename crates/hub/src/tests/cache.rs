//! The cache: its layout, its use without a network, and updates.

use std::ops::ControlFlow;

use pewter_testing::hub::Fault;

use super::*;
use crate::{Observer, Progress};

#[cfg(unix)]
#[test]
fn the_layout_is_the_standard_one() {
    let setup = Setup::new();
    let commit = setup.mock.publish(REPO, &[("config.json", b""), (WEIGHTS, b"abc")]);
    let (folder, repo) = (setup.resolve(REPO).unwrap(), setup.repo_folder());
    assert_eq!(folder, repo.join("snapshots").join(&commit));
    assert_eq!(fs::read_to_string(repo.join("refs/main")).unwrap(), commit);
    // Git's id of the empty blob, and the SHA-256 of "abc" from FIPS 180.
    for (name, checksum) in [
        ("config.json", "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391"),
        (WEIGHTS, "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"),
    ] {
        assert_eq!(fs::read_link(folder.join(name)).unwrap(), Path::new("../../blobs").join(checksum));
        assert!(setup.config.cache.join(format!(".locks/models--acme--tiny/{checksum}.lock")).exists());
    }
    assert_eq!(names_in(&repo.join("blobs")).len(), 2);
}

#[test]
fn progress_rises_to_the_total_and_a_cached_model_costs_nothing() {
    struct Recorder(Vec<(u64, u64)>);
    impl Observer for Recorder {
        fn progress(&mut self, progress: Progress<'_>) -> ControlFlow<()> {
            self.0.push((progress.done, progress.total));
            ControlFlow::Continue(())
        }
    }
    let (setup, mut recorder) = (Setup::with_model(), Recorder(Vec::new()));
    let folder = setup.hub().resolve(&name(REPO), Parts::All, &mut recorder).unwrap();
    let total = 600_005 + CONFIG.len() as u64;
    assert!(recorder.0.is_sorted() && recorder.0.len() > 4);
    assert_eq!([recorder.0[0], recorder.0[recorder.0.len() - 1]], [(0, total), (total, total)]);

    setup.mock.take_requests();
    recorder.0.clear();
    assert_eq!(setup.hub().resolve(&name(REPO), Parts::All, &mut recorder).unwrap(), folder);
    assert!(setup.mock.take_requests().is_empty() && recorder.0.is_empty());
}

#[test]
fn a_config_that_was_edited_stays_and_one_that_was_cut_is_fetched_again() {
    let setup = Setup::with_model();
    let config = setup.resolve(REPO).unwrap().join("config.json");
    let published = fs::read(&config).unwrap();
    for (written, expected) in [(&b"{\"edited\": true}\n"[..], None), (b"{\"edi", Some(&published[..]))] {
        fs::write(&config, written).unwrap();
        setup.resolve(REPO).unwrap();
        assert_eq!(fs::read(&config).unwrap(), expected.unwrap_or(written));
    }
}

#[test]
fn a_cancelled_download_resumes_where_it_stopped() {
    struct Impatient(u64);
    impl Observer for Impatient {
        fn progress(&mut self, progress: Progress<'_>) -> ControlFlow<()> {
            self.0 = progress.total - progress.done;
            if progress.done > 1000 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        }
    }
    let (setup, mut left) = (Setup::with_model(), Impatient(0));
    assert_fails(setup.hub().resolve(&name(REPO), Parts::All, &mut left), &["cancelled"]);
    assert_eq!(setup.storage_ranges(), ["bytes=0-599999"]);
    assert_eq!(fs::read(setup.resolve(REPO).unwrap().join(WEIGHTS)).unwrap(), weights(0));
    assert_eq!(setup.storage_ranges(), [format!("bytes={}-599999", 600_000 - left.0)]);
}

#[test]
fn offline_uses_the_cache_or_says_what_it_holds() {
    let mut setup = Setup::new();
    setup.publish_names(&["m-Q4_K_M.gguf", "m-Q8_0.gguf"]);
    let file = setup.resolve("acme/tiny:Q8_0").unwrap();
    setup.mock.take_requests();
    setup.config.offline = true;
    assert_eq!(setup.resolve("acme/tiny:Q8_0").unwrap(), file);
    assert_fails(setup.resolve(REPO), &["HF_HUB_OFFLINE", "holds acme/tiny:Q8_0"]);
    assert_fails(setup.resolve("acme/other"), &["HF_HUB_OFFLINE", "nothing"]);
    assert_fails(setup.hub().pull(&name("acme/tiny:Q8_0"), &mut ()), &["HF_HUB_OFFLINE"]);
    assert!(setup.mock.take_requests().is_empty());
}

#[test]
fn a_missing_or_short_file_is_fetched_again() {
    let setup = Setup::with_model();
    let folder = setup.resolve(REPO).unwrap();
    fs::remove_file(folder.join("generation_config.json")).unwrap();
    fs::write(folder.join(WEIGHTS), "short").unwrap();
    assert!(!setup.listed()[0].2);
    assert_eq!(setup.resolve(REPO).unwrap(), folder);
    assert_eq!(fs::read(folder.join(WEIGHTS)).unwrap(), weights(0));
    assert_eq!(fs::read(folder.join("generation_config.json")).unwrap(), b"{}");
}

#[test]
fn only_pull_moves_to_a_new_revision_and_only_when_it_is_whole() {
    let setup = Setup::with_model();
    let old = setup.resolve(REPO).unwrap();
    let commit = setup.publish_model(&weights(1));
    assert_eq!(setup.resolve(REPO).unwrap(), old);

    setup.mock.fail(WEIGHTS, 1, Fault::Corrupt);
    assert_fails(setup.hub().pull(&name(REPO), &mut ()), &["checksum"]);
    assert_eq!(setup.resolve(REPO).unwrap(), old);

    let new = setup.hub().pull(&name(REPO), &mut ()).unwrap();
    assert!(new.ends_with(commit));
    assert_eq!(setup.resolve(REPO).unwrap(), new);
    assert_eq!(fs::read(new.join(WEIGHTS)).unwrap(), weights(1));
    assert_eq!(setup.listed().len(), 1);
}

#[cfg(unix)]
#[test]
fn unchanged_weights_are_shared_between_revisions() {
    let setup = Setup::with_model();
    let old = setup.resolve(REPO).unwrap();
    setup.publish_model(&weights(0));
    setup.mock.take_requests();
    assert_ne!(setup.hub().pull(&name(REPO), &mut ()).unwrap(), old);
    assert_eq!(setup.storage_ranges(), [""; 0]);
}

#[test]
fn a_gguf_of_an_older_revision_is_still_found() {
    let setup = Setup::new();
    setup.publish_names(&["m-Q4_0.gguf", "m-Q8_0.gguf"]);
    let first = setup.resolve("acme/tiny:Q4_0").unwrap();
    setup.publish_names(&["README.md", "m-Q4_0.gguf", "m-Q8_0.gguf"]);
    setup.resolve("acme/tiny:Q8_0").unwrap();
    setup.mock.take_requests();
    assert_eq!(setup.resolve("acme/tiny:Q4_0").unwrap(), first);
    assert!(setup.mock.take_requests().is_empty());
}

/// A snapshot as another tool leaves it: no listing, and no `generation_config.json`.
fn foreign_snapshot(setup: &Setup, branch: &str) -> PathBuf {
    let commit = setup.publish_model(b"weights");
    let files = [("config.json", CONFIG), ("tokenizer.json", b"[1]"), (WEIGHTS, b"weights")];
    setup.fetch_as_another_tool(&commit, Some(branch), &files)
}

#[test]
fn another_tools_snapshot_is_completed_once_at_its_own_revision_or_refused() {
    let mut setup = Setup::new();
    let folder = foreign_snapshot(&setup, "main");
    setup.publish_model(b"newer");
    setup.config.offline = true;
    assert_fails(
        setup.resolve(REPO),
        &["generation_config.json", "HF_HUB_OFFLINE", folder.to_str().unwrap()],
    );
    setup.config.offline = false;
    setup.mock.fail("", 4, Fault::Status(503));
    assert_fails(setup.resolve(REPO), &["generation_config.json", "503", folder.to_str().unwrap()]);

    assert_eq!(setup.resolve(REPO).unwrap(), folder);
    assert!(folder.join("generation_config.json").exists());
    assert_eq!(setup.storage_ranges(), [""; 0]);
    setup.resolve(REPO).unwrap();
    assert!(setup.mock.take_requests().is_empty());
}

#[test]
fn another_tools_whole_snapshot_needs_no_request() {
    let setup = Setup::new();
    let folder = foreign_snapshot(&setup, "main");
    write(&folder.join("tokenizer_config.json"), r#"{"chat_template": "x"}"#);
    write(
        &setup
            .repo_folder()
            .join(".no_exist")
            .join(folder.file_name().unwrap())
            .join("generation_config.json"),
        "",
    );
    assert_eq!(setup.resolve(REPO).unwrap(), folder);
    assert!(setup.mock.take_requests().is_empty());
}

#[test]
fn another_branch_is_not_taken_for_main() {
    let mut setup = Setup::new();
    foreign_snapshot(&setup, "step-1000");
    setup.config.offline = true;
    assert_fails(setup.resolve(REPO), &["HF_HUB_OFFLINE"]);
}

#[test]
fn a_commit_that_was_fetched_by_its_hash_is_not_taken_for_main() {
    let mut setup = Setup::new();
    let files = [("m-Q4_K_M.gguf", &b"old"[..])];
    let old = setup.mock.publish(REPO, &files);
    setup.fetch_as_another_tool(&old, None, &files);
    setup.mock.publish(REPO, &[("m-Q4_K_M.gguf", b"newest")]);
    let pinned = format!("{REPO}@{old}:Q4_K_M");
    setup.config.offline = true;
    assert_fails(setup.resolve(REPO), &["HF_HUB_OFFLINE", &pinned]);
    assert_eq!(fs::read(setup.resolve(&pinned).unwrap()).unwrap(), b"old");
    setup.config.offline = false;
    assert_eq!(fs::read(setup.resolve(REPO).unwrap()).unwrap(), b"newest");
    assert_eq!(setup.listed(), [(format!("{REPO}:Q4_K_M"), 6, true), (pinned, 3, true)]);
}

#[test]
fn a_revision_is_fetched_once_and_leaves_main_alone() {
    let setup = Setup::new();
    let old = setup.publish_model(b"old");
    setup.publish_model(b"newest");
    setup.mock.branch(REPO, "refs/pr/1", &old);
    for revision in ["refs/pr/1", &old[..7], &old] {
        let model = format!("{REPO}@{revision}");
        assert_eq!(fs::read(setup.resolve(&model).unwrap().join(WEIGHTS)).unwrap(), b"old");
        setup.mock.take_requests();
        assert!(setup.resolve(&model).unwrap().ends_with(&old) && setup.mock.take_requests().is_empty());
    }
    assert_eq!(names_in(&setup.repo_folder().join("refs")), [&old[..7], "refs/pr/1"]);
    assert_eq!(fs::read(setup.resolve("acme/tiny@main").unwrap().join(WEIGHTS)).unwrap(), b"newest");
    assert_fails(setup.resolve("acme/tiny@v9"), &["404", "revision"]);

    setup.hub().remove(&name("acme/tiny@refs/pr/1")).unwrap();
    assert_eq!(names_in(&setup.repo_folder().join("refs")), ["main"]);
    assert_eq!(setup.listed(), [(REPO.into(), 11 + CONFIG.len() as u64, true)]);
}

#[test]
fn links_can_be_turned_off() {
    let mut setup = Setup::with_model();
    setup.set_variables(&[("HF_HUB_DISABLE_SYMLINKS", "1")]);
    let file = setup.resolve(REPO).unwrap().join(WEIGHTS);
    assert!(!file.is_symlink() && fs::read(file).unwrap() == weights(0));
    assert_eq!(setup.hub().remove(&name(REPO)).unwrap().left, None);
    assert!(!setup.repo_folder().exists());
}

#[cfg(unix)]
#[test]
fn any_folder_of_the_cache_may_be_a_link() {
    let repo = "/models--acme--tiny";
    for place in [String::new(), repo.into(), format!("{repo}/blobs"), format!("{repo}/snapshots")] {
        let setup = Setup::with_model();
        let (link, disk) =
            (format!("{}{place}", setup.config.cache.display()), setup.home.path().join("disk"));
        fs::create_dir_all(Path::new(&link).parent().unwrap()).unwrap();
        std::os::unix::fs::symlink(&disk, &link).unwrap();
        assert_fails(setup.resolve(REPO), &[&link, "is a link to", "connect its disk"]);
        assert_fails(ModelName::parse(format!("{link}/m.gguf")), &[&link, "is a link to"]);

        fs::create_dir(disk).unwrap();
        assert_eq!(fs::read(setup.resolve(REPO).unwrap().join(WEIGHTS)).unwrap(), weights(0), "{place}");
        assert!(setup.listed()[0].2, "{place}");
        assert!(
            setup.hub().remove(&name(REPO)).unwrap().freed > 600_000 && setup.listed().is_empty(),
            "{place}"
        );
    }
}
