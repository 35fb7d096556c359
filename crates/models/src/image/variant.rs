//! A base model has the same tensors as the distilled one, so only its configs or its name can tell them apart.

use std::path::Path;

use pewter_formats::names_type;

use super::Family;
use crate::Error;

/// How an image model was trained, which decides its steps, its guidance and its schedule.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Variant {
    /// Takes many steps, with guidance.
    Base,
    /// Takes a few steps, without guidance.
    Distilled,
}

/// The last part of a model's path that its maker chose.
pub(crate) struct Name {
    words: Vec<String>,
    is_file: bool,
    /// Those of the folder or the repository around it.
    around: Vec<String>,
}

impl Name {
    pub fn of(path: &Path) -> Self {
        let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
        let mut places = path.ancestors().filter_map(|place| {
            let name =
                Some(place.file_name()?.to_str().unwrap_or_default()).filter(|name| !is_generic(name))?;
            let is_file = place.is_file();
            let name = name.rsplit_once('.').filter(|_| is_file).map_or(name, |(stem, _)| stem);
            // A hub cache's folder is `models--OWNER--NAME`.
            let id = name.strip_prefix("models--").and_then(|id| id.split_once("--"));
            Some((words(id.map_or(name, |(_, name)| name)), is_file))
        });
        let (words, is_file) = places.next().unwrap_or_default();
        Self { words, is_file, around: places.next().unwrap_or_default().0 }
    }

    pub fn has(&self, word: &str) -> bool {
        self.words.iter().any(|own| own == word)
    }

    /// `None` for a fine-tune, a merge or a renamed file, which could be either.
    pub fn published(&self, family: &Family) -> Option<Variant> {
        let variant = published(&self.words, family)?;
        // Without "base" or "turbo", a name is also the family's, which someone may have given to its other model.
        let is_explicit = self.has("base") || self.has("turbo");
        let is_contradicted = published(&self.around, family).is_some_and(|other| other != variant);
        let is_bare =
            self.is_file && self.words.concat() == words(family.title).concat() && variant == Variant::Base;
        (is_explicit || !(is_contradicted || is_bare)).then_some(variant)
    }
}

fn published(words: &[String], family: &Family) -> Option<Variant> {
    let is_type = |word: &String| names_type(word) || word == "gguf" || word == "ud";
    let (title, rest) = words.split_at(words.iter().position(is_type).unwrap_or(words.len()));
    // The sizes of a quantisation, the numbers of shards, and the number that a browser gives a second copy.
    let is_detail = |word: &String| {
        is_type(word)
            || ["k", "s", "m", "l", "xl", "xs", "xxs", "nl", "of"].contains(&word.as_str())
            || word.bytes().all(|byte| byte.is_ascii_digit())
    };
    let title = title.concat();
    let releases = [(&family.base, Variant::Base), (&family.distilled, Variant::Distilled)];
    let found = releases.into_iter().find(|(release, _)| release.names.contains(&title.as_str()));
    found.filter(|_| rest.iter().all(is_detail)).map(|(_, variant)| variant)
}

pub(super) fn unknown(model: &Path, family: &Family) -> Error {
    let (base, distilled) = (family.base.title, family.distilled.title);
    Error::Invalid(format!(
        "neither the files nor the name of {} tell whether it is distilled; give `--variant base` if it comes from \
         {base} and takes many steps with guidance, or `--variant distilled` if it comes from {distilled} and takes a few",
        model.display()
    ))
}

/// What diffusers and the hub's cache call the files and folders of every model.
fn is_generic(name: &str) -> bool {
    let is_commit = name.len() == 40 && name.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_commit || ["transformer", "snapshots"].contains(&name) || name.starts_with("diffusion_pytorch_model")
}

/// In lower case, split at punctuation and before each hump of `camelCase`.
fn words(name: &str) -> Vec<String> {
    let (mut spaced, mut previous) = (String::new(), ' ');
    for letter in name.chars() {
        if previous.is_lowercase() && letter.is_uppercase() {
            spaced.push(' ');
        }
        spaced.push(if letter.is_alphanumeric() { letter.to_ascii_lowercase() } else { ' ' });
        previous = letter;
    }
    spaced.split_whitespace().map(String::from).collect()
}
