//! `tokenizer.json` and the configs beside it.

mod budget;
mod components;
mod oniguruma;
mod schema;

use std::collections::BTreeMap;
use std::path::Path;

use pewter_formats::{Fields, check_json_size, json_error, read_json, read_text};
use serde_json::{Map, Value};

use super::Parts;
use super::added::{AddedToken, AddedTokens};
use super::merge::{Merger, Rule, Unknown, byte_tokens};
use super::steps::{Step, Steps};
use super::vocabulary::{Kind, SPACE_MARK, Spelling, Vocabulary};
use crate::{Error, Result};
use components::Components;
use schema::{Model, TokenizerJson};

/// How far ids may run past the number of tokens, which bounds what a wrong id can allocate.
const MAX_GAP: usize = 1 << 20;
/// Gemma's has under 2 million.
const MAX_VALUES: usize = 1 << 23;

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

    let mut added: BTreeMap<u32, AddedToken> = config
        .get::<BTreeMap<String, AddedToken>>("added_tokens_decoder")?
        .into_iter()
        .flatten()
        .filter_map(|(id, token)| id.parse().ok().map(|id| (id, AddedToken { id, ..token })))
        .collect();
    added.extend(json.added_tokens.iter().flatten().map(|token| (token.id, token.clone())));
    let id_of = |text: &str| model.vocab.0.iter().find(|(token, _)| token.0 == text).map(|&(_, id)| id);
    let named = name_special_tokens(config, &mut added, id_of)?;

    let mut components = Components::new(file, &json)?;
    if components.spelling == Spelling::Pieces {
        follow_llama_class(config, &mut components)?;
    } else {
        check_prefix_space(config, &components)?;
    }
    let vocabulary = vocabulary(file, model, &added, components.spelling)?;
    let merger = Merger {
        rule: Rule::from_pairs(file, &vocabulary, model.merges.iter().map(schema::Merge::halves))?,
        whole_words: model.ignore_merges == Some(true),
        byte_tokens: if model.byte_fallback == Some(true) { byte_tokens(&vocabulary) } else { Vec::new() },
        unknown: model
            .unk_token
            .as_deref()
            .and_then(id_of)
            .map(|id| Unknown { id, fuse: model.fuse_unk == Some(true) }),
    };
    for (name, id) in [("BOS", components.bos), ("appended", components.appended)] {
        if let Some(id) = id.filter(|&id| id as usize >= vocabulary.len()) {
            return Err(Error::damaged(
                file,
                format!("its {name} token is {id}, of {} tokens", vocabulary.len()),
            ));
        }
    }
    Ok(Parts {
        vocabulary,
        added: AddedTokens::new(file, added.into_values().collect())?,
        steps: Steps(components.steps),
        merger,
        named,
        end_tokens: Vec::new(),
        added_bos: components.bos,
        appended: components.appended,
        // As in transformers, and so in the model's training, a chat has the BOS that its template writes.
        chat_needs_bos: false,
        strips_leading_space: components.strips_leading_space,
    })
}

/// The slow way to a better message: the file may be no JSON at all, or another kind of tokenizer.
fn diagnose(file: &str, text: &str, cause: serde_json::Error) -> Error {
    #[derive(serde::Deserialize)]
    struct Outline {
        model: Class,
    }
    #[derive(serde::Deserialize)]
    struct Class {
        r#type: String,
    }
    match serde_json::from_str(text) {
        Ok(Outline { model: Class { r#type: kind } }) if kind != "BPE" => {
            components::unsupported(file, &format!("a {kind} model"))
        }
        Err(error) if !error.is_data() => json_error(file, text, &error).into(),
        _ => Error::damaged(file, cause),
    }
}

fn check_model(file: &str, model: &Model) -> Result<()> {
    if let Some(kind) = model.kind.as_deref().filter(|&kind| kind != "BPE") {
        return Err(components::unsupported(file, &format!("a {kind} model")));
    }
    match [&model.continuing_subword_prefix, &model.end_of_word_suffix]
        .into_iter()
        .flatten()
        .find(|affix| !affix.is_empty())
    {
        Some(affix) => Err(components::unsupported(file, &format!("the word affix {affix:?}"))),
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
    added: &mut BTreeMap<u32, AddedToken>,
    id_in_model: impl Fn(&str) -> Option<u32>,
) -> Result<BTreeMap<String, u32>> {
    let mut named = BTreeMap::new();
    for name in ["bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token"] {
        let Some(value) = config.value(name) else { continue };
        let text = value
            .as_str()
            .or(value["content"].as_str())
            .ok_or_else(|| config.wrong(name, "expected a token"))?;
        let id = added
            .values()
            .find(|token| token.content == text)
            .map(|token| token.id)
            .or_else(|| id_in_model(text));
        match id {
            Some(id) => {
                added
                    .entry(id)
                    .or_insert_with(|| AddedToken { id, content: text.into(), ..Default::default() })
                    .special = true;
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

/// transformers builds a SentencePiece `LlamaTokenizer`'s steps from its config, whatever `tokenizer.json` says.
fn follow_llama_class(config: Fields, components: &mut Components) -> Result<()> {
    if matches!(config.get("tokenizer_class")?, Some("LlamaTokenizer" | "LlamaTokenizerFast")) {
        let space_prefix = config.get("add_prefix_space")?.unwrap_or(true);
        let only_first = !config.get("legacy")?.unwrap_or(false);
        components.steps = vec![Step::MarkSpaces];
        components
            .steps
            .extend(space_prefix.then_some(Step::StartWith { character: SPACE_MARK, only_first }));
        components.strips_leading_space = space_prefix;
    }
    Ok(())
}

/// For these classes transformers takes the setting from the config, and other tools from `tokenizer.json`.
fn check_prefix_space(config: Fields, components: &Components) -> Result<()> {
    let class: &str = config.get("tokenizer_class")?.unwrap_or_default();
    let adds_space =
        components.steps.iter().any(|step| matches!(step, Step::StartWith { character: ' ', .. }));
    if ["GPT2", "Qwen"].iter().any(|family| class.starts_with(family))
        && config.get("add_prefix_space")? == Some(true)
        && !adds_space
    {
        return Err(config.wrong("add_prefix_space", "it is on, but tokenizer.json has it off").into());
    }
    Ok(())
}

fn vocabulary(
    file: &str,
    model: &Model,
    added: &BTreeMap<u32, AddedToken>,
    spelling: Spelling,
) -> Result<Vocabulary> {
    let normal = model.vocab.0.iter().map(|(text, id)| (*id, &*text.0, Kind::Normal));
    let kind = |token: &AddedToken| if token.special { Kind::Control } else { Kind::Added };
    let all = normal.chain(added.values().map(|token| (token.id, token.content.as_str(), kind(token))));
    let size = all
        .clone()
        .map(|(id, ..)| id as usize + 1)
        .max()
        .ok_or_else(|| Error::damaged(file, "it has no tokens"))?;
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
