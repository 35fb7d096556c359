//! The normaliser, pre-tokenizer, post-processor and decoder of a `tokenizer.json`.

use pewter_formats::Fields;
use serde_json::Value;

use super::budget::Budget;
use super::schema::TokenizerJson;
use crate::tokenizer::pattern::Pattern;
use crate::tokenizer::pretokenize::GPT2;
use crate::tokenizer::steps::{Delimiter, Step};
use crate::tokenizer::vocabulary::{SPACE_MARK, Spelling};
use crate::{Error, Result};

/// Steps call each other, so their number bounds the stack. Real files have fewer than ten.
const MAX_STEPS: usize = 64;

pub(super) struct Components {
    pub steps: Vec<Step>,
    pub spelling: Spelling,
    pub bos: Option<u32>,
    pub appended: Option<u32>,
    pub strips_leading_space: bool,
}

pub(super) fn unsupported(file: &str, what: &str) -> Error {
    Error::Unsupported(format!(
        "{file} has {what}, which is not supported (only byte-level and SentencePiece BPE); try a GGUF of the model"
    ))
}

impl Components {
    pub fn new(file: &str, json: &TokenizerJson) -> Result<Self> {
        let mut components = Self {
            steps: Vec::new(),
            spelling: Spelling::Pieces,
            bos: None,
            appended: None,
            strips_leading_space: false,
        };
        let steps =
            [flatten(file, json.normalizer.as_ref())?, flatten(file, json.pre_tokenizer.as_ref())?].concat();
        if steps.len() > MAX_STEPS {
            return Err(unsupported(file, &format!("over {MAX_STEPS} steps")));
        }
        let mut budget = Budget::default();
        for step in steps {
            components.add_step(step, &mut budget)?;
        }
        for processor in flatten(file, json.post_processor.as_ref())? {
            components.bos = components.bos.or(template_token(processor, <[Value]>::first));
            components.appended = template_token(processor, <[Value]>::last).or(components.appended);
        }
        for decoder in flatten(file, json.decoder.as_ref())? {
            components.strips_leading_space |= match decoder.require("type")? {
                "Strip" => decoder.get::<u32>("start")?.is_some_and(|count| count > 0),
                "Metaspace" => prepend_scheme(decoder)? != "never",
                _ => false,
            };
        }
        Ok(components)
    }

    fn add_step(&mut self, step: Fields, budget: &mut Budget) -> Result<()> {
        let kind: &str = step.require("type")?;
        let is_set = |key, default| step.get(key).map(|flag| flag.unwrap_or(default));
        let steps = &mut self.steps;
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
                steps.extend(
                    (scheme != "never")
                        .then(|| Step::StartWith { character: SPACE_MARK, only_first: scheme == "first" }),
                );
                if is_set("split", true)? {
                    steps
                        .push(Step::Split(Pattern::new(&SPACE_MARK.to_string())?, Delimiter::MergedWithNext));
                }
            }
            "ByteLevel" => {
                self.spelling = Spelling::ByteLevel;
                steps.extend(
                    is_set("add_prefix_space", true)?
                        .then_some(Step::StartWith { character: ' ', only_first: false }),
                );
                if is_set("use_regex", true)? {
                    steps.push(Step::Split(Pattern::new(GPT2)?, Delimiter::Isolated));
                }
                steps.push(Step::SpellBytes);
            }
            _ => return Err(unsupported(step.file(), &format!("the step {kind}"))),
        }
        Ok(())
    }
}

/// The members of a component, with sequences opened up.
fn flatten<'a>(file: &'a str, component: Option<&'a Value>) -> Result<Vec<Fields<'a>>> {
    let Some(component) = component else { return Ok(Vec::new()) };
    if component["type"] != "Sequence" {
        return Ok(vec![Fields::new(file, component)?]);
    }
    let lists = ["normalizers", "pretokenizers", "processors", "decoders"]
        .into_iter()
        .filter_map(|key| component[key].as_array());
    Ok(lists.flatten().map(|member| flatten(file, Some(member))).collect::<Result<Vec<_>>>()?.concat())
}

fn pattern(step: Fields, budget: &mut Budget) -> Result<Pattern> {
    #[derive(serde::Deserialize)]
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
