//! `tokenizer.json` and the configs beside it.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use pewter_formats::{Fields, check_json_size, json_error, read_json, read_text};
use serde::Deserialize;
use serde::de::{self, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use super::added::{AddedToken, AddedTokens};
use super::merge::{Merger, Rule, byte_tokens};
use super::pattern::{Budget, Pattern};
use super::pretokenize::GPT2;
use super::steps::{Delimiter, Step};
use super::vocabulary::{Kind, SPACE_MARK, Spelling, Vocabulary};
use super::{Parts, checked_id};
use crate::{Error, Result};

/// How far ids may run past the number of tokens, which bounds what a wrong id can allocate.
const MAX_GAP: usize = 1 << 20;
/// Gemma's has under 2 million.
const MAX_VALUES: usize = 1 << 23;
/// Steps call each other, so their number bounds the stack. Real files have fewer than ten.
const MAX_STEPS: usize = 64;

/// The added tokens by their ids.
type Added = BTreeMap<u32, AddedToken>;

pub(super) fn load(path: &Path) -> Result<Parts> {
    let (file, text) = (&path.display().to_string(), read_text(path)?);
    check_json_size(file, text.as_bytes(), MAX_VALUES)?;
    let json: TokenizerJson = serde_json::from_str(&text).map_err(|cause| diagnose(file, &text, cause))?;
    let model = &json.model;
    check_model(file, model)?;
    let folder = path.parent().unwrap_or(Path::new(""));
    let (config_file, config) =
        (folder.join("tokenizer_config.json").display().to_string(), read_config(folder)?);
    let config = Fields::new(&config_file, &config)?;

    let listed: BTreeMap<String, AddedToken> = config.get("added_tokens_decoder")?.unwrap_or_default();
    let with_id = |(id, token): (String, _)| id.parse().ok().map(|id| (id, AddedToken { id, ..token }));
    let mut added = BTreeMap::from_iter(listed.into_iter().filter_map(with_id));
    added.extend(json.added_tokens.iter().flatten().map(|token| (token.id, token.clone())));
    let id_of = |text: &str| model.vocab.0.iter().find(|(token, _)| token.0 == text).map(|&(_, id)| id);
    let named = name_special_tokens(config, &mut added, id_of)?;

    let (mut steps, mut strips_leading_space) = (steps(file, &json)?, false);
    for decoder in flatten(file, json.decoder.as_ref())? {
        strips_leading_space |= match decoder.require("type")? {
            "Strip" => decoder.get::<u32>("start")?.is_some_and(|count| count > 0),
            "Metaspace" => prepend_scheme(decoder)? != "never",
            _ => false,
        };
    }
    let is_byte_level = steps.iter().any(|step| matches!(step, Step::SpellBytes));
    if is_byte_level {
        check_prefix_space(config, &steps)?;
    } else if matches!(config.get("tokenizer_class")?, Some("LlamaTokenizer" | "LlamaTokenizerFast")) {
        // transformers builds this class's steps from its config, whatever `tokenizer.json` says.
        strips_leading_space = config.get("add_prefix_space")?.unwrap_or(true);
        let only_first = !config.get("legacy")?.unwrap_or(false);
        steps = vec![Step::MarkSpaces];
        steps.extend(strips_leading_space.then_some(Step::StartWith { character: SPACE_MARK, only_first }));
    }
    let spelling = if is_byte_level { Spelling::ByteLevel } else { Spelling::Pieces };
    let vocabulary = vocabulary(file, model, &added, spelling)?;
    let merger = Merger {
        rule: Rule::from_pairs(file, &vocabulary, model.merges.iter().map(Merge::halves))?,
        whole_words: model.ignore_merges == Some(true),
        byte_tokens: if model.byte_fallback == Some(true) { byte_tokens(&vocabulary) } else { Vec::new() },
        unknown: model.unk_token.as_deref().and_then(id_of),
        fuses_unknown: model.fuse_unk == Some(true),
    };
    let processors = flatten(file, json.post_processor.as_ref())?;
    let bos = processors.iter().find_map(|&it| template_token(it, <[Value]>::first));
    let appended = processors.iter().rev().find_map(|&it| template_token(it, <[Value]>::last));
    let size = vocabulary.len();
    let checked = |name, id: Option<u32>| id.map(|id| checked_id(file, name, id.into(), size)).transpose();
    Ok(Parts {
        vocabulary,
        added: AddedTokens::new(file, added.into_values().collect())?,
        steps,
        merger,
        named,
        end_tokens: Vec::new(),
        added_bos: checked("BOS", bos)?,
        appended: checked("appended", appended)?,
        // As in transformers, and so in the model's training, a chat has the BOS that its template writes.
        chat_needs_bos: false,
        strips_leading_space,
    })
}

/// The slow way to a better message: the file may be no JSON at all, or another kind of tokenizer.
fn diagnose(file: &str, text: &str, cause: serde_json::Error) -> Error {
    #[derive(Deserialize)]
    struct Outline {
        model: Class,
    }
    #[derive(Deserialize)]
    struct Class {
        r#type: String,
    }
    match serde_json::from_str(text) {
        Ok(Outline { model: Class { r#type: kind } }) if kind != "BPE" => {
            unsupported(file, &format!("a {kind} model"))
        }
        Err(error) if !error.is_data() => json_error(file, text, &error).into(),
        _ => Error::damaged(file, cause),
    }
}

fn check_model(file: &str, model: &Model) -> Result<()> {
    if let Some(kind) = model.kind.as_deref().filter(|&kind| kind != "BPE") {
        return Err(unsupported(file, &format!("a {kind} model")));
    }
    let mut affixes = [&model.continuing_subword_prefix, &model.end_of_word_suffix].into_iter().flatten();
    match affixes.find(|affix| !affix.is_empty()) {
        Some(affix) => Err(unsupported(file, &format!("the word affix {affix:?}"))),
        None => Ok(()),
    }
}

/// `tokenizer_config.json` over `special_tokens_map.json`. Either may be absent.
fn read_config(folder: &Path) -> Result<Value> {
    let mut merged = Map::new();
    for path in ["special_tokens_map.json", "tokenizer_config.json"].map(|name| folder.join(name)) {
        if path.exists() {
            let Value::Object(map) = read_json(&path)? else {
                return Err(Error::damaged(&path.display().to_string(), "it is not a JSON object"));
            };
            merged.extend(map.into_iter().filter(|(_, value)| !value.is_null()));
        }
    }
    Ok(merged.into())
}

/// Finds `bos_token` and the like, and makes each a special token if it is not one yet.
fn name_special_tokens(
    config: Fields,
    added: &mut Added,
    id_in_model: impl Fn(&str) -> Option<u32>,
) -> Result<BTreeMap<String, u32>> {
    let mut named = BTreeMap::new();
    for name in ["bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token"] {
        let Some(value) = config.value(name) else { continue };
        let text = value.as_str().or(value["content"].as_str());
        let text = text.ok_or_else(|| config.wrong(name, "expected a token"))?;
        let known = added.values().find(|token| token.content == text).map(|token| token.id);
        match known.or_else(|| id_in_model(text)) {
            Some(id) => {
                added.entry(id).or_insert_with(|| AddedToken::new(id, text, true)).special = true;
                named.insert(name.to_owned(), id);
            }
            None if !text.is_empty() && ["bos_token", "eos_token"].contains(&name) => {
                return Err(config.wrong(name, format!("the vocabulary has no {text:?}")).into());
            }
            None => {}
        }
    }
    Ok(named)
}

/// For these classes transformers takes the setting from the config, and other tools from `tokenizer.json`.
fn check_prefix_space(config: Fields, steps: &[Step]) -> Result<()> {
    let class: &str = config.get("tokenizer_class")?.unwrap_or_default();
    let adds_space = steps.iter().any(|step| matches!(step, Step::StartWith { character: ' ', .. }));
    if ["GPT2", "Qwen"].iter().any(|family| class.starts_with(family))
        && config.get("add_prefix_space")? == Some(true)
        && !adds_space
    {
        return Err(config.wrong("add_prefix_space", "it is on, but tokenizer.json has it off").into());
    }
    Ok(())
}

fn vocabulary(file: &str, model: &Model, added: &Added, spelling: Spelling) -> Result<Vocabulary> {
    let normal = model.vocab.0.iter().map(|(text, id)| (*id, &*text.0, Kind::Normal));
    let kind = |token: &AddedToken| if token.special { Kind::Control } else { Kind::Added };
    let all = normal.chain(added.values().map(|token| (token.id, token.content.as_str(), kind(token))));
    let size = all.clone().map(|(id, ..)| id as usize + 1).max();
    let size = size.ok_or_else(|| Error::damaged(file, "it has no tokens"))?;
    let count = model.vocab.0.len() + added.len();
    if size > count + MAX_GAP {
        return Err(Error::damaged(file, format!("it has the id {} among {count} tokens", size - 1)));
    }
    let mut tokens = vec![("", Kind::Unused); size];
    for (id, text, kind) in all {
        tokens[id as usize] = (text, kind);
    }
    Ok(Vocabulary::new(spelling, tokens.into_iter()))
}

pub(super) fn unsupported(file: &str, what: &str) -> Error {
    Error::Unsupported(format!(
        "{file} has {what}, which is not supported (only byte-level and SentencePiece BPE); try a GGUF of the model"
    ))
}

/// The normaliser and the pre-tokenizer.
fn steps(file: &str, json: &TokenizerJson) -> Result<Vec<Step>> {
    let stated =
        [flatten(file, json.normalizer.as_ref())?, flatten(file, json.pre_tokenizer.as_ref())?].concat();
    if stated.len() > MAX_STEPS {
        return Err(unsupported(file, &format!("over {MAX_STEPS} steps")));
    }
    let (mut steps, mut budget) = (Vec::new(), Budget::default());
    stated.into_iter().try_for_each(|step| add_step(&mut steps, step, &mut budget))?;
    Ok(steps)
}

fn add_step(steps: &mut Vec<Step>, step: Fields, budget: &mut Budget) -> Result<()> {
    let kind: &str = step.require("type")?;
    let is_set = |key, default| step.get(key).map(|flag| flag.unwrap_or(default));
    match kind {
        "NFC" => steps.push(Step::Nfc),
        "NFKC" => steps.push(Step::Nfkc),
        "Lowercase" => steps.push(Step::Lowercase),
        "Prepend" => steps.push(Step::Prepend(step.require("prepend")?)),
        "Replace" => steps.push(Step::Replace(pattern(step, budget)?, step.require("content")?)),
        "Split" => {
            let delimiter = match (step.require("behavior")?, is_set("invert", false)?) {
                (delimiter, false) | (delimiter @ Delimiter::Isolated, true) => delimiter,
                (Delimiter::Removed, true) => Delimiter::Only,
                _ => return Err(unsupported(step.file(), "an inverted Split that merges")),
            };
            steps.push(Step::Split(pattern(step, budget)?, delimiter));
        }
        "Digits" => {
            let digits = if is_set("individual_digits", false)? { r"\p{N}" } else { r"\p{N}+" };
            steps.push(Step::Split(Pattern::new(digits)?, Delimiter::Isolated));
        }
        "Punctuation" => {
            let delimiter = step.get("behavior")?.unwrap_or(Delimiter::Isolated);
            steps.push(Step::Split(Pattern::new(r"[\p{P}[:punct:]]")?, delimiter));
        }
        "Metaspace" if step.require::<char>("replacement")? == SPACE_MARK => {
            steps.push(Step::MarkSpaces);
            let scheme = prepend_scheme(step)?;
            if scheme != "never" {
                steps.push(Step::StartWith { character: SPACE_MARK, only_first: scheme == "first" });
            }
            if is_set("split", true)? {
                steps.push(Step::Split(Pattern::new(&SPACE_MARK.to_string())?, Delimiter::MergedWithNext));
            }
        }
        "ByteLevel" => {
            if is_set("add_prefix_space", true)? {
                steps.push(Step::StartWith { character: ' ', only_first: false });
            }
            if is_set("use_regex", true)? {
                steps.push(Step::Split(Pattern::new(GPT2)?, Delimiter::Isolated));
            }
            steps.push(Step::SpellBytes);
        }
        _ => return Err(unsupported(step.file(), &format!("the step {kind}"))),
    }
    Ok(())
}

/// The members of a component, with sequences opened up.
fn flatten<'a>(file: &'a str, component: Option<&'a Value>) -> Result<Vec<Fields<'a>>> {
    let Some(component) = component else { return Ok(Vec::new()) };
    if component["type"] != "Sequence" {
        return Ok(vec![Fields::new(file, component)?]);
    }
    let keys = ["normalizers", "pretokenizers", "processors", "decoders"];
    let lists = keys.into_iter().filter_map(|key| component[key].as_array());
    Ok(lists.flatten().map(|member| flatten(file, Some(member))).collect::<Result<Vec<_>>>()?.concat())
}

fn pattern(step: Fields, budget: &mut Budget) -> Result<Pattern> {
    #[derive(Deserialize)]
    enum Source {
        String(String),
        Regex(String),
    }
    match step.require("pattern")? {
        Source::String(text) => budget.compile(step.file(), &fancy_regex::escape(&text)),
        Source::Regex(source) => budget.compile(step.file(), &source),
    }
}

fn prepend_scheme<'a>(metaspace: Fields<'a>) -> Result<&'a str> {
    match (metaspace.get("add_prefix_space")?, metaspace.get("prepend_scheme")?) {
        (Some(false), _) => Ok("never"),
        (_, None) => Ok("always"),
        (_, Some(scheme @ ("always" | "first" | "never"))) => Ok(scheme),
        _ => Err(metaspace.wrong("prepend_scheme", "expected always, first or never").into()),
    }
}

/// The token that a `TemplateProcessing` puts at one end of a text.
fn template_token(processor: Fields, end: fn(&[Value]) -> Option<&Value>) -> Option<u32> {
    let name = end(processor.value("single")?.as_array()?)?["SpecialToken"]["id"].as_str()?;
    processor.value("special_tokens")?[name]["ids"][0].as_u64()?.try_into().ok()
}

/// Tokens and merges borrow from the file's text, which keeps loading quick.
#[derive(Deserialize)]
struct TokenizerJson<'a> {
    added_tokens: Option<Vec<AddedToken>>,
    normalizer: Option<Value>,
    pre_tokenizer: Option<Value>,
    post_processor: Option<Value>,
    decoder: Option<Value>,
    #[serde(borrow)]
    model: Model<'a>,
}

#[derive(Deserialize)]
struct Model<'a> {
    #[serde(rename = "type")]
    kind: Option<String>,
    #[serde(borrow)]
    vocab: Vocab<'a>,
    #[serde(borrow)]
    merges: Vec<Merge<'a>>,
    unk_token: Option<String>,
    fuse_unk: Option<bool>,
    byte_fallback: Option<bool>,
    ignore_merges: Option<bool>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
}

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

struct Vocab<'a>(Vec<(Text<'a>, u32)>);

impl<'de: 'a, 'a> Deserialize<'de> for Vocab<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Entries;
        impl<'de> Visitor<'de> for Entries {
            type Value = Vocab<'de>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a map from tokens to ids")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
                std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>().map(Vocab)
            }
        }
        deserializer.deserialize_map(Entries)
    }
}

/// `"a b"` in older files, `["a", "b"]` in newer ones.
enum Merge<'a> {
    Joined(Cow<'a, str>),
    Pair(Text<'a>, Text<'a>),
}

impl Merge<'_> {
    fn halves(&self) -> Option<(&str, &str)> {
        match self {
            Self::Joined(text) => text.split_once(' '),
            Self::Pair(left, right) => Some((&left.0, &right.0)),
        }
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Merge<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;
        impl<'de> Visitor<'de> for Either {
            type Value = Merge<'de>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("two tokens to merge")
            }

            fn visit_borrowed_str<E: de::Error>(self, text: &'de str) -> Result<Self::Value, E> {
                Ok(Merge::Joined(text.into()))
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
                Ok(Merge::Joined(text.to_owned().into()))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut halves: A) -> Result<Self::Value, A::Error> {
                let mut half =
                    |index| halves.next_element()?.ok_or_else(|| de::Error::invalid_length(index, &self));
                Ok(Merge::Pair(half(0)?, half(1)?))
            }
        }
        deserializer.deserialize_any(Either)
    }
}
