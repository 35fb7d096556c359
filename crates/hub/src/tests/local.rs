//! Other programs' folders.

use super::*;
use crate::Source;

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
fn lm_studio_is_followed_to_where_it_has_moved() {
    let mut setup = Setup::new();
    let [moved, chosen] = ["moved", "disk/models"].map(|name| setup.home.path().join(name));
    write(&setup.home.path().join(".lmstudio-home-pointer"), format!("{}\r\n", moved.display()));
    for root in [&moved, &setup.home.path().join(".lmstudio")] {
        write(&root.join("settings.json"), serde_json::json!({ "downloadsFolder": chosen }).to_string());
    }
    let files = [chosen.join("a/b/m-Q8_0.gguf"), moved.join("models/a/b/m-Q4_0.gguf")];
    files.iter().for_each(|file| write(file, "1234"));
    setup.set_variables(&[("OLLAMA_MODELS", "~/none")]);
    assert_eq!(Vec::from_iter(setup.hub().list().into_iter().map(|entry| entry.path)), files);
}
