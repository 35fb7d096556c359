//! Safetensors and `.pth` files that stand alone, as upscalers and the parts of image models often do.

use crate::gguf::split_shard;
use crate::listing::Listing;
use crate::plan::{CONFIG, safetensors_entry};
use crate::{Error, RepoId, Result, diffusers, gguf};

/// Whether a tag names such a file rather than a GGUF.
pub(crate) fn is_tag(tag: &str) -> bool {
    stem(tag).is_some()
}

fn stem(name: &str) -> Option<&str> {
    let (stem, extension) = name.rsplit_once('.')?;
    (extension.eq_ignore_ascii_case("safetensors") || is_pickle(name)).then_some(stem)
}

pub(crate) fn is_pickle(name: &str) -> bool {
    name.to_ascii_lowercase().ends_with(".pth")
}

/// What a name without a tag chooses from. A pickle beside other weights, or beside a config, is a copy or a
/// trainer's state.
pub(crate) fn untagged<'a>(listing: &Listing, all: &[&'a str]) -> Vec<&'a str> {
    let has_others = listing.has(CONFIG) || !all.iter().all(|name| is_pickle(name));
    all.iter().copied().filter(|name| !(has_others && is_pickle(name))).collect()
}

/// Those that are no part of a model with a config.
pub(crate) fn files(listing: &Listing) -> Vec<&str> {
    if safetensors_entry(listing).is_some() {
        return Vec::new();
    }
    let has_components = diffusers::is_repository(listing);
    let is_whole = |name: &str| stem(name).is_some_and(|stem| split_shard(stem).is_none());
    listing.names().filter(|name| is_whole(name) && !(has_components && name.contains('/'))).collect()
}

/// The file that `tag` names by its path or its last part, or without a tag the only one.
pub(crate) fn choose<'a>(all: &[&'a str], repo: &RepoId, tag: Option<&str>) -> Result<&'a str> {
    let matches = match tag {
        Some(tag) => named(all, tag),
        None => all.to_vec(),
    };
    match matches[..] {
        [only] => Ok(only),
        [] if all.is_empty() => {
            Err(Error::NotFound(format!("{repo} has no such file that stands alone; name it as {repo}")))
        }
        [] => Err(Error::NotFound(format!(
            "{repo} has no {}; it has {}",
            tag.unwrap_or("such file"),
            all.join(", ")
        ))),
        _ => Err(Error::Name(format!(
            "several files of {repo} fit; write {repo}:NAME with one of {}",
            matches.join(", ")
        ))),
    }
}

/// The shortest tag that picks the file `name`, or `None` if it is all that the repository has.
pub(crate) fn tag(listing: &Listing, all: &[&str], name: &str) -> Option<String> {
    let is_alone = untagged(listing, all) == [name]
        && gguf::variants(listing).is_empty()
        && !diffusers::is_repository(listing);
    let shortest = if named(all, last_part(name)) == [name] { last_part(name) } else { name };
    (!is_alone).then(|| shortest.to_owned())
}

pub(crate) fn named<'a>(all: &[&'a str], tag: &str) -> Vec<&'a str> {
    let is_path = all.contains(&tag);
    all.iter().copied().filter(|&name| tag == if is_path { name } else { last_part(name) }).collect()
}

fn last_part(name: &str) -> &str {
    name.rsplit_once('/').map_or(name, |(_, last)| last)
}
