//! Names, settings, and which files a name stands for.

use super::*;
use crate::listing::Listing;
use crate::{Error, Observer, Preview, Refusal, RepoId, gguf};

#[test]
fn names_are_told_apart() {
    assert_eq!(name("src/lib.rs"), ModelName::Path("src/lib.rs".into()));
    assert_eq!(name("ollama:qwen3:4b"), ModelName::Ollama("qwen3:4b".into()));
    for (text, id) in [
        ("Qwen/Qwen2.5-0.5B", "Qwen/Qwen2.5-0.5B"),
        ("a/b-GGUF:q8_0", "a/b-GGUF:q8_0"),
        ("a/b:sub/file.gguf", "a/b:sub/file.gguf"),
        ("hf.co/src/b:F16", "src/b:F16"),
        ("a/b@v1.0", "a/b@v1.0"),
        ("a/b@main:F16", "a/b:F16"),
        ("a/b:F16@refs/pr/1", "a/b@refs/pr/1:F16"),
        ("a/b:m@2x.pth", "a/b:m@2x.pth"),
        ("https://huggingface.co/a/b/blob/refs%2Fpr%2F1/my%20m.gguf", "a/b@refs/pr/1:my m.gguf"),
        ("hf.co/a/b/tree/other-branch", "a/b@other-branch"),
        ("https://huggingface.co/a/b/", "a/b"),
        ("https://huggingface.co/a/b/tree/main", "a/b"),
        ("https://huggingface.co/a/b/blob/main/sub/m.gguf", "a/b:sub/m.gguf"),
        ("https://huggingface.co/a/b/resolve/main/m.gguf?download=true", "a/b:m.gguf"),
    ] {
        assert!(matches!(name(text), ModelName::Hub(_)));
        assert_eq!(name(text).to_string(), id);
    }
}

#[test]
fn a_mistyped_path_is_not_a_download() {
    for text in [
        "./model", "../a", "/no/such", "~/model", "a/b/c", "a/b/", "llama", "a/b.GGUF", "src/tiny", r"C:\a",
        "a/b:", "a b/c", "a/b@", "a/b@../c", "a/x4.pth",
    ] {
        assert_fails(ModelName::parse(text), &["no such file or folder", text]);
    }
    assert_fails(ModelName::parse(""), &["empty"]);
    assert_fails(ModelName::parse("ollama:"), &["no name follows"]);
    assert_fails(ModelName::parse("hf.co/a/b/discussions/1"), &["not a repository"]);
    assert_fails(ModelName::parse("hf.co/a/../b"), &["not a repository"]);
}

#[test]
fn settings_follow_huggingface_hub() {
    let setup = Setup::new();
    let (home, with) = (setup.home.path(), |variables: &[(&str, &str)]| setup.config_from(variables));
    write(&home.join("hf/token"), "saved\r\n");

    let plain = with(&[("HF_HOME", ""), ("HF_TOKEN", ""), ("HF_HUB_OFFLINE", "0")]);
    assert_eq!((plain.cache, plain.token, plain.offline), (home.join(".cache/huggingface/hub"), None, false));
    assert_eq!(with(&[("XDG_CACHE_HOME", "x")]).cache, Path::new("x/huggingface/hub"));
    let moved = with(&[("HF_HOME", "~/hf"), ("XDG_CACHE_HOME", "x"), ("HF_HUB_OFFLINE", "True")]);
    assert_eq!(
        (moved.cache, moved.token.as_deref(), moved.offline),
        (home.join("hf/hub"), Some("saved"), true)
    );
    assert!(with(&[("TRANSFORMERS_OFFLINE", "1"), ("HF_HUB_OFFLINE", "")]).offline);
    assert!(!with(&[("TRANSFORMERS_OFFLINE", "1"), ("HF_HUB_OFFLINE", "0")]).offline);
    assert_eq!(with(&[("HF_HUB_CACHE", "$A/${A}b/$B/$"), ("A", "a")]).cache, Path::new("a/ab/$B/$"));
    write(&home.join("hf/stored_tokens"), "[oauth-a]\nexpires_at = 1\n\n[oauth-b]\nhf_token = of-b\n");
    let of_profile =
        |profile| with(&[("HF_HOME", "~/hf"), ("HF_TOKEN", "other"), ("HF_PROFILE", profile)]).token;
    assert_eq!(["a", "b", "c"].map(of_profile), [None, Some("of-b".into()), None]);
    let set = with(&[
        ("HF_HOME", "~/hf"),
        ("HF_HUB_CACHE", "c"),
        ("HF_TOKEN", "secret"),
        ("HF_ENDPOINT", "e"),
        ("OLLAMA_MODELS", "o"),
    ]);
    assert_eq!(
        (set.cache, set.token.unwrap(), set.endpoint, set.ollama),
        ("c".into(), "secret".into(), "e".into(), vec!["o".into()])
    );
}

#[test]
fn only_what_the_index_names_is_fetched() {
    let setup = Setup::new();
    let index = "\u{feff}{\"weight_map\": {\"a\": \"part é#1.safetensors\", \"b\": \"x/2.safetensors\", \"c\": \"x/2.safetensors\"}}";
    let wanted = [
        "chat_template.jinja",
        "config.json",
        "model.safetensors.index.json",
        "part é#1.safetensors",
        "tokenizer.json",
        "x/2.safetensors",
    ];
    let unwanted = [
        "README.md",
        "consolidated.safetensors",
        "onnx/model.onnx",
        "pytorch_model.bin",
        "tiny-Q4_K_M.gguf",
        "vocab.json",
    ];
    let content = |name: &'static str| (name, if name.contains("index") { index } else { name }.as_bytes());
    setup.mock.publish(REPO, &wanted.into_iter().chain(unwanted).map(content).collect::<Vec<_>>());

    let folder = setup.hub().resolve(&name(REPO), Parts::NoWeights, &mut ()).unwrap();
    assert_eq!(names_in(&folder), ["chat_template.jinja", "config.json", "tokenizer.json"]);
    assert_eq!(setup.listed(), [(REPO.into(), 44, false)]);
    assert_eq!(setup.resolve(REPO).unwrap(), folder);
    assert_eq!(names_in(&folder), wanted);
    for (name, bytes) in wanted.map(content) {
        assert_eq!(fs::read(folder.join(name)).unwrap(), bytes);
    }
}

#[test]
fn a_gguf_is_chosen_by_its_quantisation() {
    let split = ["Q6_K/m-Q6_K-00001-of-00002.gguf", "Q6_K/m-Q6_K-00002-of-00002.gguf"];
    let all = [
        "m-BF16.gguf",
        "m-fp16.gguf",
        "m.Q4_K.gguf",
        "m-Q4_K_M.gguf",
        "m-UD-Q4_K_M.gguf",
        "m_q8_0.gguf",
        "mmproj-m-Q8_0.gguf",
        split[0],
        split[1],
    ];
    let sidecars =
        ["m-Q8_0.gguf", "mtp-m-Q4_K_M.gguf", "dflash-m-Q8_0.gguf", "MTP/m-Q8_0-MTP.gguf", "m-mtp-Q4_0.gguf"];
    for (published, tag, expected) in [
        (&all[..], "", &["m-Q4_K_M.gguf"][..]),
        (&all, ":q4_k", &["m.Q4_K.gguf"]),
        (&all, ":UD-Q4_K_M", &["m-UD-Q4_K_M.gguf"]),
        (&all, ":Q8_0", &["m_q8_0.gguf"]),
        (&all, ":F16", &["m-fp16.gguf"]),
        (&all, ":m-BF16.gguf", &["m-BF16.gguf"]),
        (&all, ":Q6_K", &split),
        (&all, ":latest", &["m-Q4_K_M.gguf"]),
        (&["m-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf", "m-UD-IQ4_K_XL.gguf"], ":q4_k_xl", &["m-UD-Q4_K_XL.gguf"]),
        (&sidecars, "", &["m-Q8_0.gguf"]),
        (&sidecars, ":Q8_0", &["m-Q8_0.gguf"]),
        (&["imatrix_unsloth.gguf", "m.imatrix.gguf", "model.gguf"], "", &["model.gguf"]),
        (&["m-mtp-Q4_0.gguf", "m-imatrix-Q8_0.gguf", "mtp-m-Q4_0.gguf"], ":Q4_0", &["m-mtp-Q4_0.gguf"]),
        (&["m-imatrix-Q8_0.gguf", "m-Q8_0.gguf"], ":m-imatrix-Q8_0.gguf", &["m-imatrix-Q8_0.gguf"]),
        (
            &["Qwen3-F16.gguf", "Qwen3-IQ1_S.gguf", "Qwen3-Q5_K_M.gguf", "Qwen3-Q8_0.gguf"],
            "",
            &["Qwen3-Q5_K_M.gguf"],
        ),
        (&["config.json", "mmproj-Q4_K_M.gguf", "model.gguf"], "", &["model.gguf"]),
        (
            &["m-q4_0-00001-of-00002.gguf", "m-q4_0-00002-of-00002.gguf", "m-q4_0.gguf"],
            ":Q4_0",
            &["m-q4_0.gguf"],
        ),
    ] {
        let setup = Setup::new();
        let snapshot = setup.repo_folder().join("snapshots").join(setup.publish_names(published));
        assert_eq!(setup.resolve(&format!("{REPO}{tag}")).unwrap(), snapshot.join(expected[0]));
        let towers = published.iter().filter(|name| name.starts_with("mmproj"));
        let mut expected = Vec::from_iter(expected.iter().chain(towers).copied());
        expected.sort();
        assert_eq!(names_in(&snapshot), expected);
    }
}

#[test]
fn an_index_of_other_files_is_passed_over() {
    let index = br#"{"weight_map": {"a": "model-00001-of-00004.safetensors"}}"#;
    for weights in [&[WEIGHTS][..], &["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]]
    {
        let setup = Setup::new();
        let mut files: Vec<(&str, &[u8])> =
            vec![("config.json", CONFIG), ("model.safetensors.index.json", index)];
        files.extend(weights.iter().map(|name| (*name, name.as_bytes())));
        setup.mock.publish(REPO, &files);
        let folder = setup.resolve(REPO).unwrap();
        assert!(weights.iter().all(|name| folder.join(name).exists()));
    }
}

#[test]
fn the_weights_that_a_config_names_are_fetched() {
    let (setup, config) = (Setup::new(), br#"{"transformers_weights": "hf.safetensors"}"#);
    setup.mock.publish(REPO, &[("config.json", config), ("hf.safetensors", b"1"), (WEIGHTS, b"2")]);
    assert_eq!(names_in(&setup.resolve(REPO).unwrap()), ["config.json", "hf.safetensors"]);
}

#[test]
fn what_a_repository_lacks_is_named() {
    for (published, tag, message) in [
        (
            &["m-Q4_0.gguf", "m-F16.gguf", "mmproj-Q8_0.gguf"][..],
            ":Q8_0",
            "has no Q8_0 file; it has F16, Q4_0",
        ),
        (&["a-Q4_K_M.gguf", "b-Q4_K_M.gguf"], "", "one of a-Q4_K_M, b-Q4_K_M"),
        (&["m-Q4_0-00001-of-00002.gguf"], "", "lacks \"m-Q4_0-00002-of-00002.gguf\""),
        (&["config.json", WEIGHTS], ":Q8_0", "has no GGUF files"),
        (&["config.json", "pytorch_model.bin"], "", "neither a GGUF file nor safetensors"),
        (&["config.json", "model.safetensors.index.json"], "", "not a valid index"),
    ] {
        let setup = Setup::new();
        setup.publish_names(published);
        assert_fails(setup.resolve(&format!("{REPO}{tag}")), &[message]);
        assert!(!setup.config.cache.exists());
    }
}

#[test]
fn file_names_cannot_leave_the_snapshot() {
    for outside in
        ["../../../../out.safetensors", "/out.safetensors", r"..\out.safetensors", "C:out.safetensors"]
    {
        let setup = Setup::new();
        let index = format!(r#"{{"weight_map": {{"a": {outside:?}}}}}"#);
        let gguf = outside.replace("safetensors", "gguf");
        let files = [
            ("config.json", CONFIG),
            ("model.safetensors.index.json", index.as_bytes()),
            (outside, b"x"),
            (&gguf, b"x"),
        ];
        setup.mock.publish(REPO, &files);
        assert_fails(setup.resolve(REPO), &["lacks", "out.safetensors"]);
        assert_fails(setup.resolve(&format!("{REPO}:out")), &["no GGUF files"]);
        assert_eq!(names_in(setup.home.path()), [""; 0]);
    }
}

/// Refuses everything, and keeps what it was shown.
#[derive(Default)]
struct Refuser(Vec<u8>);

impl Observer for Refuser {
    fn check(&mut self, preview: Preview<'_>) -> std::result::Result<(), Refusal> {
        self.0 = match preview {
            Preview::Folder { config, files, .. } => {
                assert!(files.contains(&"tokenizer.json"));
                config.into()
            }
            Preview::Gguf(mut head) => {
                assert_eq!((head.name(), head.size()), ("m-Q8_0.gguf", 600_000));
                assert_eq!(head.leading(100)?.len(), 100);
                assert_eq!(head.leading(10)?.len(), 10);
                head.leading(5000)?.to_vec()
            }
            Preview::Safetensors(_) | Preview::Pickle(_) | Preview::Diffusers { .. } => {
                panic!("it is a language model")
            }
        };
        Err("cannot run".into())
    }
}

#[test]
fn a_model_can_be_refused_before_its_weights() {
    let (setup, mut refuser) = (Setup::with_model(), Refuser::default());
    assert!(
        matches!(setup.hub().pull(&name(REPO), &mut refuser), Err(Error::Refused(why)) if why.to_string() == "cannot run")
    );
    assert_eq!(refuser.0, CONFIG);
    assert_eq!(setup.storage_ranges(), [""; 0]);

    setup.mock.publish(REPO, &[("m-Q8_0.gguf", &weights(1))]);
    assert_fails(setup.hub().resolve(&name(REPO), Parts::All, &mut refuser), &["cannot run"]);
    assert_eq!(refuser.0, weights(1)[..5000]);
    assert_eq!(setup.storage_ranges(), ["bytes=0-99", "bytes=100-4999"]);
    assert!(!setup.config.cache.exists());

    setup.mock.gate(REPO, "key");
    assert!(matches!(setup.hub().pull(&name(REPO), &mut refuser), Err(Error::Denied(_))));
}

#[test]
fn the_files_for_pictures_and_sound_come_along() {
    let folder = ["config.json", WEIGHTS, "preprocessor_config.json", "processor_config.json"];
    let nested = ["BF16/m-BF16.gguf", "Q8_0/m-Q8_0.gguf", "Q8_0/mmproj-F32.gguf", "mmproj-F16.gguf"];
    let two_models = ["a-Q4_0.gguf", "b-Q8_0.gguf", "mmproj-a-f16.gguf", "mmproj-b-Q8_0.gguf", "c-F16.gguf"];
    for (published, tag, expected) in [
        (&folder[..], "", &folder[..]),
        (
            &["m-Q4_0.gguf", "mmproj-BF16.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf"],
            "",
            &["m-Q4_0.gguf", "mmproj-F16.gguf"],
        ),
        (&nested, ":BF16", &["BF16/m-BF16.gguf", "mmproj-F16.gguf"]),
        (&nested, ":Q8_0", &["Q8_0/m-Q8_0.gguf", "Q8_0/mmproj-F32.gguf"]),
        (&two_models, ":Q8_0", &["b-Q8_0.gguf", "mmproj-b-Q8_0.gguf"]),
        (&two_models, ":F16", &["c-F16.gguf"]),
    ] {
        let setup = Setup::new();
        let snapshot = setup.repo_folder().join("snapshots").join(setup.publish_names(published));
        setup.resolve(&format!("{REPO}{tag}")).unwrap();
        assert_eq!(names_in(&snapshot), expected);
    }
}

#[test]
fn an_mmproj_file_is_shared_and_a_model_runs_without_it() {
    let mut setup = Setup::new();
    let names = ["m-Q4_0.gguf", "m-Q8_0.gguf", "mmproj-m-f16.gguf"];
    let snapshot = setup.repo_folder().join("snapshots").join(setup.publish_names(&names));
    let [four, eight] = ["Q4_0", "Q8_0"].map(|tag| format!("{REPO}:{tag}"));
    setup.resolve(&four).unwrap();
    assert_eq!(setup.listed(), [(four.clone(), 11 + 17, true)]);

    fs::remove_file(snapshot.join(names[2]).canonicalize().unwrap()).unwrap();
    let _ = fs::remove_file(snapshot.join(names[2]));
    setup.config.offline = true;
    assert_eq!(setup.resolve(&four).unwrap(), snapshot.join(names[0]));
    setup.config.offline = false;
    setup.mock.fail(names[2], 4, pewter_testing::hub::Fault::Status(503));
    assert_eq!(setup.resolve(&four).unwrap(), snapshot.join(names[0]));
    assert_eq!(names_in(&snapshot), [names[0]]);
    setup.resolve(&four).unwrap();
    assert_eq!(names_in(&snapshot), [names[0], names[2]]);

    setup.resolve(&eight).unwrap();
    assert_eq!(setup.hub().remove(&name(&four)).unwrap().freed, 11);
    setup.hub().remove(&name(&eight)).unwrap();
    assert!(!setup.repo_folder().exists());
}

#[test]
fn names_alone_cannot_fill_the_memory() {
    let names = (0..1001).map(|number| (format!("m{number}-00002-of-99999.gguf"), Default::default()));
    let variants = gguf::variants(&Listing { files: names.collect() });
    assert_eq!(variants[0].files, ["m0-00001-of-99999.gguf", "m0-00002-of-99999.gguf"]);
    assert_fails(gguf::choose(&variants, &RepoId::new(REPO).unwrap(), None), &["over 1000 GGUF models"]);
}

#[test]
fn an_extension_may_be_in_upper_case() {
    for file in ["M.GGUF", "M.SAFETENSORS"] {
        let setup = Setup::new();
        setup.publish_names(&[file]);
        for model in [REPO.into(), format!("{REPO}:{file}")] {
            assert_eq!(fs::read(setup.resolve(&model).unwrap()).unwrap(), file.as_bytes());
        }
    }
}
