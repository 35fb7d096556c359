//! A hub, a network and a disk that fail.

use pewter_testing::hub::{EXPIRED_TOKEN, Fault};

use super::*;
use crate::Error;

#[track_caller]
fn assert_downloads(setup: &Setup) {
    assert_eq!(fs::read(setup.resolve(REPO).unwrap().join(WEIGHTS)).unwrap(), weights(0));
    assert!(
        names_in(&setup.repo_folder())
            .iter()
            .all(|name| !name.ends_with(".incomplete") && !name.ends_with(".tmp"))
    );
}

/// Leaves the first 1000 bytes of the weights behind, and returns the file that holds them.
fn interrupt(setup: &Setup) -> PathBuf {
    setup.mock.fail(WEIGHTS, 1, Fault::Cut(1000));
    setup.mock.fail(WEIGHTS, 4, Fault::Cut(0));
    assert_fails(setup.resolve(REPO), &["cannot download acme/tiny", "resume"]);
    setup.mock.take_requests();
    walk(&setup.repo_folder()).into_iter().find(|(name, _)| name.ends_with(".incomplete")).unwrap().1
}

#[test]
fn a_mirror_that_lists_only_branches_serves() {
    let setup = Setup::new();
    let commit = setup.publish_model(&weights(0));
    setup.mock.fail(&format!("/tree/{commit}"), 9, Fault::Status(404));
    assert_downloads(&setup);
    assert!(setup.mock.take_requests().iter().any(|request| request.path.ends_with("/tree/main")));
}

#[test]
fn a_cut_connection_resumes_for_as_long_as_it_advances() {
    let setup = Setup::with_model();
    setup.mock.fail(WEIGHTS, 5, Fault::Cut(100_000));
    assert_downloads(&setup);
    assert_eq!(
        setup.storage_ranges(),
        (0..6).map(|part| format!("bytes={}-599999", part * 100_000)).collect::<Vec<_>>()
    );
}

#[test]
fn an_interrupted_download_is_incomplete_and_the_next_run_resumes_it() {
    let setup = Setup::with_model();
    interrupt(&setup);
    assert_eq!(setup.listed(), [(REPO.into(), 1005 + CONFIG.len() as u64, false)]);
    assert!(!setup.hub().list()[0].path.join(WEIGHTS).exists());
    assert_downloads(&setup);
    assert_eq!(setup.storage_ranges(), ["bytes=1000-599999"]);
}

#[test]
fn a_server_that_ignores_ranges_still_gives_the_right_file() {
    let setup = Setup::with_model();
    interrupt(&setup);
    setup.mock.fail(WEIGHTS, 1, Fault::IgnoreRange);
    assert_downloads(&setup);
    assert_eq!(setup.storage_ranges().len(), 1);
}

#[test]
fn a_bad_leftover_is_replaced() {
    for leftover in [vec![7; 1000], vec![7; 600_000], vec![7; 700_000], weights(0)] {
        let setup = Setup::with_model();
        fs::write(interrupt(&setup), leftover).unwrap();
        assert_downloads(&setup);
    }
}

#[test]
fn wrong_bytes_never_appear_as_a_file() {
    for (file, fault, message) in [
        (WEIGHTS, Fault::Corrupt, "wrong checksum"),
        ("tokenizer.json", Fault::Corrupt, "wrong checksum"),
        ("/config.json", Fault::Corrupt, "wrong checksum"),
        (WEIGHTS, Fault::Page("<html>Sign in</html>"), "ended after 20 of 600000 bytes"),
    ] {
        let setup = Setup::with_model();
        let times = if matches!(fault, Fault::Corrupt) { 1 } else { 5 };
        setup.mock.fail(file, times, fault);
        assert_fails(setup.resolve(REPO), &[message]);
        assert!(
            names_in(&setup.repo_folder()).iter().all(|name| !name.ends_with(file) && name != "refs/main")
        );
        assert_downloads(&setup);
    }
}

#[test]
fn each_refusal_names_its_remedy() {
    for (fault, requests, parts) in [
        (Fault::Status(401), 1, ["401", "HF_TOKEN"]),
        (Fault::Status(403), 1, ["403", "accept its terms"]),
        (Fault::Status(404), 1, ["404", "check the name"]),
        (Fault::Status(429), 4, ["429", "try again later"]),
        (Fault::RetryAfter(3000), 1, ["429", "in 3000 s"]),
        (Fault::RateLimit(r#""api";r=0;t=900"#), 1, ["429", "in 901 s"]),
        (Fault::RateLimit(r#""api"; r=5; t=9000, "resolvers"; r=0; t=700"#), 1, ["429", "in 701 s"]),
        (Fault::RateLimit(r#""api";r=5;t=900"#), 4, ["429", "try again later"]),
        (Fault::Status(503), 4, ["503", "try again later"]),
        (Fault::Page("<html>"), 1, ["did not answer as a model hub", "HF_ENDPOINT"]),
        (Fault::Page(r#"{"sha": "../x"}"#), 1, ["as the commit", "HF_ENDPOINT"]),
        (Fault::HangUp, 4, ["check the connection", "HTTPS_PROXY"]),
        (Fault::Loop, 11, ["in a loop", "HF_ENDPOINT"]),
    ] {
        let setup = Setup::with_model();
        setup.mock.fail("", 99, fault);
        assert_fails(setup.resolve(REPO), &parts);
        assert_eq!(setup.mock.take_requests().len(), requests, "{parts:?}");
    }
}

#[test]
fn passing_failures_and_silence_are_retried() {
    let mut setup = Setup::with_model();
    setup.config.timeout = Duration::from_secs(1);
    setup.mock.fail("main", 2, Fault::RetryAfter(0));
    setup.mock.fail("main", 1, Fault::RateLimit(r#""api";r=0;t=0"#));
    setup.mock.fail(WEIGHTS, 1, Fault::Status(403));
    setup.mock.fail(WEIGHTS, 1, Fault::Delay(Duration::from_secs(60)));
    assert_downloads(&setup);
    assert!(setup.storage_ranges().len() >= 3);
}

#[test]
fn the_token_goes_to_the_hub_alone() {
    let mut setup = Setup::with_model();
    setup.mock.gate(REPO, "secret");
    assert_fails(setup.resolve(REPO), &["401", "gated"]);
    setup.config.token = Some("other".into());
    assert_fails(setup.resolve(REPO), &["403"]);
    setup.config.token = Some("line\nbreak".into());
    assert_fails(setup.resolve(REPO), &["check HF_TOKEN"]);

    setup.config.token = Some("secret".into());
    setup.mock.take_requests();
    assert_downloads(&setup);
    let requests = setup.mock.take_requests();
    assert!(requests.iter().any(|request| request.is_storage));
    assert!(
        requests.iter().all(|request| request.token.as_deref() == (!request.is_storage).then_some("secret"))
    );
}

#[test]
fn a_public_model_is_fetched_without_an_expired_token() {
    let mut setup = Setup::with_model();
    setup.config.token = Some(EXPIRED_TOKEN.into());
    assert_downloads(&setup);
    assert_eq!(setup.mock.take_requests().iter().filter(|request| request.token.is_some()).count(), 1);
    setup.publish_model(&weights(1));
    setup.mock.gate(REPO, "secret");
    assert_fails(setup.hub().pull(&name(REPO), &mut ()), &["refuses your token", "renew HF_TOKEN"]);
}

#[test]
fn no_token_is_sent_where_the_user_has_ruled_that_out() {
    let mut setup = Setup::with_model();
    write(&setup.home.path().join(".cache/huggingface/token"), "secret");
    setup.set_variables(&[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"), ("HF_TOKEN", "secret")]);
    assert_downloads(&setup);
    setup.publish_model(&weights(1));
    setup.mock.gate(REPO, "secret");
    assert_fails(setup.hub().pull(&name(REPO), &mut ()), &["401", "unset HF_HUB_DISABLE_IMPLICIT_TOKEN"]);
    assert!(setup.mock.take_requests().iter().all(|request| request.token.is_none()));
}

#[test]
fn a_gated_gguf_asks_for_a_token() {
    let setup = Setup::new();
    setup.publish_names(&["m-Q8_0.gguf"]);
    setup.mock.gate(REPO, "secret");
    assert_fails(setup.resolve(REPO), &["401", "HF_TOKEN"]);
}

#[test]
fn pulls_at_once_download_the_weights_once() {
    let setup = Setup::with_model();
    setup.mock.fail(WEIGHTS, 1, Fault::Delay(Duration::from_millis(200)));
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                assert_eq!(
                    fs::read(setup.hub().pull(&name(REPO), &mut ()).unwrap().join(WEIGHTS)).unwrap(),
                    weights(0)
                )
            });
        }
    });
    assert_eq!(setup.storage_ranges().len(), 1);
}

#[test]
fn a_cache_that_cannot_be_written_is_named() {
    let setup = Setup::with_model();
    write(&setup.config.cache, "a file");
    assert_fails(setup.resolve(REPO), &["cannot use", "caché dir"]);
    let full = Error::Io { path: "blob".into(), cause: std::io::ErrorKind::StorageFull.into() };
    assert_fails::<()>(Err(full), &["blob", "disk is full", "HF_HOME"]);
}

#[test]
fn an_endpoint_needs_a_scheme_that_the_build_speaks() {
    let mut setup = Setup::with_model();
    setup.config.endpoint = setup.mock.endpoint().replace("http://", "");
    assert_fails(setup.resolve(REPO), &["HF_ENDPOINT", "https://"]);
    if !cfg!(feature = "tls") {
        setup.config.endpoint = setup.mock.endpoint().replace("http", "https");
        assert_fails(setup.resolve(REPO), &["no HTTPS", "`tls` feature"]);
    }
}
