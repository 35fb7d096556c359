//! Tells the GGUF files of a repository apart by their names.

use std::collections::BTreeMap;

use crate::listing::Listing;
use crate::plan::{ambiguous, no_such};
use crate::{Error, RepoId, Result};

/// What is taken when no quantisation is named: Q4_K_M, then its neighbours in size.
const PREFERRED: [&str; 33] = [
    "Q4_K_M",
    "Q4_K",
    "Q4_K_S",
    "Q4_K_L",
    "Q4_K_XL",
    "Q4_0",
    "IQ4_NL",
    "IQ4_XS",
    "Q4_1",
    "MXFP4",
    "MXFP4_MOE",
    "Q5_K_S",
    "Q5_K_M",
    "Q5_K",
    "Q5_0",
    "Q5_1",
    "Q3_K_L",
    "Q3_K_M",
    "Q3_K",
    "Q6_K",
    "Q8_0",
    "Q3_K_S",
    "IQ3_M",
    "IQ3_S",
    "IQ3_XS",
    "IQ3_XXS",
    "Q2_K",
    "F16",
    "BF16",
    "F32",
    "Q2_K_S",
    "IQ2_M",
    "IQ2_S",
];

/// The same for an mmproj file. Towers lose more than language models do when they are quantised.
const PREFERRED_MMPROJ: [&str; 4] = ["F16", "BF16", "Q8_0", "F32"];

/// How llama.cpp knows the files that go with a model and are none: draft heads, and an importance matrix.
const SIDECARS: [&str; 5] = ["mtp-", "eagle3-", "dflash-", "dspark-", "imatrix"];

/// Naming them all takes time by their square. Repositories hold a few dozen.
const MAX_VARIANTS: usize = 1000;

/// One model: a file, or a set of shards.
#[derive(Debug)]
pub(crate) struct Variant {
    /// The path without shard numbers and extension.
    stem: String,
    /// `None` also for one that is taken only by its file's name.
    quant: Option<String>,
    /// Whether its name may be that of a sidecar, and the repository has others that cannot be.
    is_doubtful: bool,
    /// The shards that are listed, and the first that is not. A name alone may call for 99,999.
    pub files: Vec<String>,
}

impl Variant {
    pub fn is_named(&self, tag: &str) -> bool {
        let same = |name: &str| {
            name.eq_ignore_ascii_case(tag)
                || name.rsplit('/').next().is_some_and(|base| base.eq_ignore_ascii_case(tag))
        };
        self.quant.as_ref().is_some_and(|quant| *quant == canonical(tag))
            || same(&self.stem)
            || same(&self.files[0])
    }

    /// Whether `tag` is whole words of its name, as `Q4_K_XL` is of `m-UD-Q4_K_XL`.
    fn mentions(&self, tag: &str) -> bool {
        let (stem, tag) = (self.stem.to_ascii_uppercase(), tag.to_ascii_uppercase());
        let is_word = |(at, _): (usize, &str)| {
            !stem[..at].ends_with(|letter: char| letter.is_ascii_alphanumeric())
                && stem[at + tag.len()..].chars().next().is_none_or(|next| "-./".contains(next))
        };
        !self.is_doubtful && stem.match_indices(&tag).any(is_word)
    }

    /// The file that holds its towers: from its own folder, or else the nearest above that has any. `None` if those
    /// are for several models and none has its name.
    pub fn mmproj<'a>(&self, listing: &'a Listing) -> Option<&'a str> {
        let is_above = |name: &&str| self.stem.starts_with(folder(name));
        let stem = |name: &'a str| &name[..name.len() - ".gguf".len()];
        let mut found = Vec::from_iter(listing.names().filter(|name| {
            let lower = name.to_ascii_lowercase();
            lower.ends_with(".gguf") && lower.contains("mmproj") && is_above(name)
        }));
        let nearest = found.iter().map(|name| folder(name).len()).max();
        found.retain(|name| Some(folder(name).len()) == nearest);
        if found.iter().any(|name| title(stem(name)) != title(stem(found[0]))) {
            found.retain(|name| title(stem(name)) == title(&self.stem));
        }
        let rank = |name: &&'a str| {
            let quant = quant_of(stem(name));
            let place = PREFERRED_MMPROJ.iter().position(|preferred| quant.as_deref() == Some(preferred));
            place.unwrap_or(usize::MAX)
        };
        found.into_iter().min_by_key(rank)
    }

    /// The shortest tag that picks this one among `all`.
    pub fn tag(&self, all: &[Variant]) -> String {
        let is_unique = |quant: &&String| all.iter().filter(|other| other.is_named(quant)).count() == 1;
        self.quant.as_ref().filter(is_unique).unwrap_or(&self.stem).clone()
    }
}

/// The models among a listing's GGUF files. A projector (mmproj) or another sidecar is not one.
pub(crate) fn variants(listing: &Listing) -> Vec<Variant> {
    let mut by_stem: BTreeMap<_, Vec<String>> = BTreeMap::new();
    for name in listing.names() {
        let lower = name.to_ascii_lowercase();
        if !lower.ends_with(".gguf") || lower.contains("mmproj") || is_sidecar(&lower) {
            continue;
        }
        let (stem, extension) = name.split_at(name.len() - ".gguf".len());
        match split_shard(stem) {
            Some((stem, count)) => {
                let shard = |n| format!("{stem}-{n:05}-of-{count:05}{extension}");
                let first_absent = || Vec::from_iter((1..=count).map(shard).find(|name| !listing.has(name)));
                let files = by_stem.entry(stem).or_insert_with(first_absent);
                let ending = &name[stem.len() + "-00001".len()..];
                if files.first().is_none_or(|first| first.ends_with(ending)) && *name <= *shard(count) {
                    files.push(name.to_owned());
                }
            }
            // Some repositories hold a model both whole and split.
            None => drop(by_stem.insert(stem, vec![name.to_owned()])),
        }
    }
    let has_sure_models = !by_stem.keys().all(|stem| may_be_sidecar(stem));
    let variant = |(stem, mut files): (&str, Vec<String>)| {
        files.sort();
        let is_doubtful = has_sure_models && may_be_sidecar(stem);
        Variant { stem: stem.to_owned(), quant: quant_of(stem).filter(|_| !is_doubtful), is_doubtful, files }
    };
    by_stem.into_iter().map(variant).collect()
}

/// `name` is in lower case.
fn is_sidecar(name: &str) -> bool {
    let base = &name[folder(name).len()..];
    SIDECARS.iter().any(|mark| base.starts_with(mark)) || base.contains("imatrix") && quant_of(base).is_none()
}

/// Whole models have these words in their names too, to say that they hold such a head or were made with a matrix.
fn may_be_sidecar(stem: &str) -> bool {
    let name = format!("{stem}-").to_ascii_lowercase().replace(['/', '.', '_'], "-");
    SIDECARS.iter().any(|mark| name.contains(mark))
}

/// With its last slash, or empty.
fn folder(name: &str) -> &str {
    &name[..name.rfind('/').map_or(0, |slash| slash + 1)]
}

/// Whether no file that the listing lacks could be a better match for `tag`.
pub(crate) fn has_exactly(listing: &Listing, tag: Option<&str>) -> bool {
    variants(listing).iter().any(|variant| variant.is_named(tag.unwrap_or(PREFERRED[0])))
}

/// The variant that `tag` names, or the default one. `all` is not empty.
pub(crate) fn choose<'a>(all: &'a [Variant], repo: &RepoId, tag: Option<&str>) -> Result<&'a Variant> {
    if all.len() > MAX_VARIANTS {
        return Err(Error::Corrupt(format!(
            "{repo} holds over {MAX_VARIANTS} GGUF models; download the one you want with another tool"
        )));
    }
    let named = |tag: &str| all.iter().filter(|variant| variant.is_named(tag)).collect::<Vec<_>>();
    let matches = match tag {
        Some(tag) if named(tag).is_empty() => all.iter().filter(|variant| variant.mentions(tag)).collect(),
        Some(tag) => named(tag),
        None => {
            let mut nearest =
                PREFERRED.iter().flat_map(|quant| [named(quant), named(&format!("UD-{quant}"))]);
            let sure = || all.iter().filter(|variant| !variant.is_doubtful).collect();
            nearest.find(|found| !found.is_empty()).unwrap_or_else(sure)
        }
    };
    let tags = |variants: &mut dyn Iterator<Item = &Variant>| {
        Vec::from_iter(variants.map(|it| it.tag(all))).join(", ")
    };
    match matches[..] {
        [only] => Ok(only),
        [] => Err(no_such(repo, &format!("{} file", tag.unwrap_or("GGUF")), &tags(&mut all.iter()))),
        _ => Err(ambiguous(repo, &tags(&mut matches.into_iter()))),
    }
}

/// `model-00002-of-00003` gives `model` and 3.
pub(crate) fn split_shard(stem: &str) -> Option<(&str, u32)> {
    let number = |digits: &str| digits.parse::<u32>().ok().filter(|&number| digits.len() == 5 && number > 0);
    let (rest, count) = stem.rsplit_once("-of-")?;
    let (stem, index) = rest.rsplit_once('-')?;
    number(index).and(number(count)).map(|count| (stem, count))
}

/// The last word of a path that names a type, such as `Q4_K_M`, `UD-IQ2_XXS` or `BF16`.
fn quant_of(stem: &str) -> Option<String> {
    let stem = stem.to_ascii_uppercase();
    let starts = stem.rmatch_indices(['-', '.', '_', '/', ' ']).map(|(index, _)| index + 1).chain([0]);
    starts.into_iter().find_map(|start| {
        let word = stem[start..].split(['-', '.', '/', ' ']).next()?;
        let is_block = ["Q", "IQ", "TQ", "MXFP"]
            .iter()
            .filter_map(|prefix| word.strip_prefix(prefix))
            .any(|rest| matches!(rest.as_bytes(), [b'1'..=b'8'] | [b'1'..=b'8', b'_', ..]));
        let word = canonical(word);
        let prefix = if stem[..start].ends_with("-UD-") { "UD-" } else { "" };
        (is_block || ["F16", "BF16", "F32"].contains(&word.as_str())).then(|| format!("{prefix}{word}"))
    })
}

/// What the names of one model's files share, whatever their type.
fn title(stem: &str) -> String {
    let stem = &stem[folder(stem).len()..];
    let name = stem.to_ascii_uppercase().replace("MMPROJ", "").replace("FP16", "F16").replace("FP32", "F32");
    let name = quant_of(stem).map_or(name.clone(), |quant| name.replace(&quant, ""));
    name.chars().filter(char::is_ascii_alphanumeric).collect()
}

fn canonical(quant: &str) -> String {
    match quant.to_ascii_uppercase().as_str() {
        "FP16" => "F16".into(),
        "FP32" => "F32".into(),
        other => other.into(),
    }
}
