//! A base model has the same tensors as the distilled one, so only its name can tell them apart.

use std::path::Path;

/// Whether "base" is a word of the model's name: the last part of `path` that its maker chose.
pub(super) fn is_named_base(path: &Path) -> bool {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let mut names = path.iter().rev().map(|name| name.to_string_lossy());
    names.find(|name| !is_generic(name)).is_some_and(|name| {
        // A hub cache's folder is `models--OWNER--NAME`.
        let name = name.strip_prefix("models--").and_then(|id| id.split_once("--")).map_or(&*name, |id| id.1);
        words(name).split(' ').any(|word| word == "base")
    })
}

/// What diffusers and the hub's cache call the files and folders of every model.
fn is_generic(name: &str) -> bool {
    let is_commit = name.len() == 40 && name.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_commit || ["transformer", "snapshots"].contains(&name) || name.starts_with("diffusion_pytorch_model")
}

/// In lower case, with a space for all but letters and before each hump of `camelCase`.
fn words(name: &str) -> String {
    let (mut words, mut previous) = (String::new(), ' ');
    for letter in name.chars() {
        if previous.is_lowercase() && letter.is_uppercase() {
            words.push(' ');
        }
        words.push(if letter.is_alphabetic() { letter.to_ascii_lowercase() } else { ' ' });
        previous = letter;
    }
    words
}
