//! Keeps the spelling of a control token in a message from becoming that token.
//!
//! Before rendering, the first character of each such spelling is swapped for a private-use character
//! that occurs nowhere else. The rendered text is cut at the control tokens that are left, which are the
//! template's, and the characters are swapped back in the text between them. So a prompt is encoded in
//! the same pieces as it would be without this, and the template can still trim and search messages.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use serde_json::Value;

use super::Context;
use crate::{Error, Result, Tokenizer};

const PRIVATE_USE: RangeInclusive<char> = '\u{f0000}'..='\u{10fffd}';

pub(super) struct Escapes {
    /// From a stand-in to the character that it stands for.
    originals: BTreeMap<char, char>,
}

impl Escapes {
    pub fn cover(context: &mut Context, template: &str, tokenizer: &Tokenizer) -> Result<Self> {
        let mut taken: BTreeSet<_> = template.chars().filter(|c| PRIVATE_USE.contains(c)).collect();
        let mut covered = BTreeSet::new();
        for value in context.values_mut() {
            each_string(value, &mut |text| {
                taken.extend(text.chars().filter(|c| PRIVATE_USE.contains(c)));
                let starts = tokenizer.markup_starts(text).into_iter();
                covered.extend(starts.filter_map(|start| text[start..].chars().next()));
            });
        }
        let stand_ins: BTreeMap<_, _> =
            covered.iter().copied().zip(PRIVATE_USE.filter(|c| !taken.contains(c))).collect();
        if stand_ins.len() < covered.len() {
            return Err(Error::Chat(
                "the conversation holds every private-use character; remove some".into(),
            ));
        }
        for value in context.values_mut().filter(|_| !stand_ins.is_empty()) {
            each_string(value, &mut |text| {
                let mut starts = tokenizer.markup_starts(text).into_iter().peekable();
                let cover = |(at, c)| if starts.next_if_eq(&at).is_some() { stand_ins[&c] } else { c };
                *text = text.char_indices().map(cover).collect();
            });
        }
        let originals = stand_ins.into_iter().map(|(original, stand_in)| (stand_in, original)).collect();
        Ok(Self { originals })
    }

    pub fn stand_ins(&self) -> String {
        self.originals.keys().collect()
    }

    pub fn reveal<'a>(&self, text: &'a str) -> Cow<'a, str> {
        if self.originals.is_empty() {
            return text.into();
        }
        text.chars().map(|c| self.originals.get(&c).copied().unwrap_or(c)).collect()
    }
}

/// Visits keys too: the names of a tool's parameters reach the prompt.
fn each_string(value: &mut Value, visit: &mut dyn FnMut(&mut String)) {
    match value {
        Value::String(text) => visit(text),
        Value::Array(items) => items.iter_mut().for_each(|item| each_string(item, visit)),
        Value::Object(map) => {
            for (mut key, mut item) in std::mem::take(map) {
                visit(&mut key);
                each_string(&mut item, visit);
                map.insert(key, item);
            }
        }
        _ => {}
    }
}
