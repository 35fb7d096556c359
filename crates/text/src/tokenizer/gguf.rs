//! The vocabulary in a GGUF's metadata.

use pewter_formats::gguf::{Metadata, Strings, Value};

use super::added::{AddedToken, AddedTokens};
use super::merge::{Merger, Rule, byte_tokens};
use super::pattern::Pattern;
use super::pretokenize::{PRE_TOKENIZERS, PreTokenizer, recognize};
use super::steps::{Delimiter, Step};
use super::vocabulary::{Kind, Spelling, Vocabulary};
use super::{END_TEXTS, Parts, checked_id};
use crate::{Error, Result};

fn key(name: &str) -> String {
    format!("tokenizer.ggml.{name}")
}

enum Family {
    SentencePiece,
    /// SentencePiece's spelling, with a list of merges.
    Gemma4,
    ByteLevel(&'static PreTokenizer),
}

pub(super) fn check(metadata: &Metadata) -> Result<()> {
    family(metadata).and_then(|_| normalizers(metadata)).map(drop)
}

fn unsupported(metadata: &Metadata, what: &str, known: &str) -> Error {
    Error::Unsupported(format!(
        "{} has {what}, which is not supported (only {known}); name the model's tokenizer.json with --tokenizer",
        metadata.file()
    ))
}

fn normalizers(metadata: &Metadata) -> Result<Vec<Step>> {
    const UNSUPPORTED: [&str; 2] = ["precompiled_charsmap", "remove_extra_whitespaces"];
    let mut steps = Vec::new();
    for (name, value) in metadata.iter() {
        match (name.strip_prefix(&key("")).unwrap_or_default(), value) {
            (_, Value::Bool(false)) => {}
            ("precompiled_charsmap", Value::Integers(map)) if map.is_empty() => {}
            ("normalizer.nfc", _) => steps.insert(0, Step::Nfc),
            ("normalizer.lowercase", _) => steps.push(Step::Lowercase),
            (other, _) if other.starts_with("normalizer.") || UNSUPPORTED.contains(&other) => {
                return Err(unsupported(metadata, name, "NFC and lower case"));
            }
            _ => {}
        }
    }
    Ok(steps)
}

fn family(metadata: &Metadata) -> Result<Family> {
    // Ollama's converter writes "default" for a pre-tokenizer that it does not know.
    let pre = metadata.get::<&str>(&key("pre"))?.filter(|name| !["", "default"].contains(name));
    let is_gemma = pre == Some("gemma4") || metadata.get("general.architecture")? == Some("gemma4");
    match metadata.get::<&str>(&key("model"))? {
        // Its scores for Gemma 4 are only the tokens' ids.
        Some("llama") if is_gemma => Ok(Family::Gemma4),
        Some("llama") => Ok(Family::SentencePiece),
        Some("gemma4") => Ok(Family::Gemma4),
        Some("gpt2") => {
            let tokens = metadata.get(&key("tokens"))?;
            let name = pre.or_else(|| recognize(tokens?)).ok_or_else(|| {
                Error::Unsupported(format!(
                    "{} names no pre-tokenizer in tokenizer.ggml.pre and its vocabulary is not a known one, so its \
                     text would be split wrongly; name the model's tokenizer.json with --tokenizer, or convert the \
                     model again with llama.cpp",
                    metadata.file()
                ))
            })?;
            let found = PRE_TOKENIZERS.iter().find(|pre| pre.names.contains(&name));
            let known = PRE_TOKENIZERS.map(|pre| pre.names.join(", ")).join(", ");
            found
                .map(Family::ByteLevel)
                .ok_or_else(|| unsupported(metadata, &format!("the pre-tokenizer {name:?}"), &known))
        }
        None | Some("none" | "no_vocab") => Err(Error::Invalid(format!(
            "{} holds no vocabulary; use the model's tokenizer.json with it",
            metadata.file()
        ))),
        Some(kind) => {
            Err(unsupported(metadata, &format!("a tokenizer of the kind {kind:?}"), "llama, gpt2 and gemma4"))
        }
    }
}

pub(super) fn load(metadata: &Metadata) -> Result<Parts> {
    let (file, family) = (metadata.file(), family(metadata)?);
    let texts: &Strings = metadata.require(&key("tokens"))?;
    let is_pieces = matches!(family, Family::SentencePiece);
    let is_gemma = matches!(family, Family::Gemma4);

    let token = |name: &str, default: Option<u32>| -> Result<Option<u32>> {
        // Some converters write -1, in either signedness, for a token that the model lacks.
        let stated = metadata.get::<i64>(&key(&format!("{name}_token_id")))?;
        match stated.or(default.filter(|_| is_pieces).map(i64::from)) {
            None | Some(-1 | 0xffff_ffff) => Ok(None),
            Some(id) => checked_id(file, name, id, texts.len()).map(Some),
        }
    };
    let (bos, eos, unknown) = (token("bos", Some(1))?, token("eos", Some(2))?, token("unknown", Some(0))?);
    let end_tokens: Vec<_> = [token("eot", None)?, token("eom", None)?].into_iter().flatten().collect();
    // Nothing is ever padded, so a wrong id here does no harm.
    let padding = token("padding", None).ok().flatten();
    let named = [("bos_token", bos), ("eos_token", eos), ("unk_token", unknown), ("pad_token", padding)];
    let named = named.into_iter().filter_map(|(name, id)| Some((name.to_owned(), id?))).collect();

    let mut kinds = kinds(metadata, texts)?;
    for &id in end_tokens.iter().chain(&bos).chain(&eos) {
        if kinds[id as usize] == Kind::Added {
            kinds[id as usize] = Kind::Control;
        }
    }
    let tokens = texts.iter().zip(kinds.iter().copied());
    let added = tokens.clone().zip(0..).filter(|((_, kind), _)| matches!(kind, Kind::Added | Kind::Control));
    let added = added.map(|((text, kind), id)| AddedToken::new(id, text, kind == Kind::Control));
    let added = AddedTokens::new(file, added.collect())?;
    let spelling = if is_pieces || is_gemma { Spelling::Pieces } else { Spelling::ByteLevel };
    let vocabulary = Vocabulary::new(spelling, tokens);
    let listed_merges = || {
        let merges: &Strings = metadata.require(&key("merges"))?;
        Rule::from_pairs(file, &vocabulary, merges.iter().map(|merge| merge.split_once(' ')))
    };

    let space_prefix = is_pieces && metadata.get(&key("add_space_prefix"))?.unwrap_or(true);
    let mut steps = normalizers(metadata)?;
    let is_tiktoken = matches!(family, Family::ByteLevel(pre) if pre.is_tiktoken);
    let rule = if is_pieces { scores(metadata, texts.len()) } else { listed_merges() }?;
    let mut merger = Merger {
        rule,
        whole_words: is_tiktoken,
        byte_tokens: Vec::new(),
        unknown: None,
        fuses_unknown: true,
    };
    if let Family::ByteLevel(pre) = family {
        for pattern in pre.patterns {
            steps.push(Step::Split(Pattern::new(pattern)?, Delimiter::Isolated));
        }
        steps.push(Step::SpellBytes);
    } else {
        steps.extend(space_prefix.then(|| Step::Prepend(" ".into())));
        steps.push(Step::MarkSpaces);
        (merger.byte_tokens, merger.unknown) = (byte_tokens(&vocabulary), unknown);
    }
    // Early files of Gemma 4 deny the BOS that it needs. So does Ollama's converter for Llama 3, whose config is
    // silent on it; only that converter gives merged tokens scores.
    let usually_adds = matches!(family, Family::ByteLevel(pre) if pre.adds_bos);
    let is_denied_wrongly = is_gemma || usually_adds && metadata.value(&key("scores")).is_some();
    let adds_bos =
        is_denied_wrongly || metadata.get(&key("add_bos_token"))?.unwrap_or(is_pieces || usually_adds);
    let adds_eos = metadata.get(&key("add_eos_token"))?.unwrap_or(false);
    Ok(Parts {
        vocabulary,
        added,
        steps,
        merger,
        named,
        end_tokens,
        added_bos: bos.filter(|_| adds_bos),
        appended: eos.filter(|_| adds_eos),
        // Makers of GGUF files take BOS out of templates, and count on the tokenizer to add it.
        chat_needs_bos: true,
        strips_leading_space: space_prefix,
    })
}

fn kinds(metadata: &Metadata, texts: &Strings) -> Result<Vec<Kind>> {
    const UNKNOWN: i64 = 2;
    const CONTROL: i64 = 3;
    const USER_DEFINED: i64 = 4;
    const UNUSED: i64 = 5;

    let types = metadata.get::<&[i64]>(&key("token_type"))?;
    if let Some(types) = types.filter(|types| types.len() < texts.len()) {
        let cause = format!("it has {} types for {} tokens", types.len(), texts.len());
        return Err(Error::damaged(metadata.file(), cause));
    }
    let kind = |(id, text): (usize, &str)| match types.map(|types| types[id]) {
        Some(UNKNOWN | CONTROL) => Kind::Control,
        // Older converters gave these the wrong type.
        _ if text.starts_with('<') && END_TEXTS.contains(&text) => Kind::Control,
        Some(USER_DEFINED) => Kind::Added,
        Some(UNUSED) => Kind::Unused,
        _ => Kind::Normal,
    };
    Ok(texts.iter().enumerate().map(kind).collect())
}

fn scores(metadata: &Metadata, count: usize) -> Result<Rule> {
    match metadata.value(&key("scores")) {
        Some(Value::Floats(scores)) if scores.len() >= count => Ok(Rule::from_scores(scores.iter().copied())),
        Some(Value::Integers(scores)) if scores.len() >= count => {
            Ok(Rule::from_scores(scores.iter().map(|&score| score as f32)))
        }
        _ => Err(Error::damaged(metadata.file(), format!("it lacks a score for each of its {count} tokens"))),
    }
}
