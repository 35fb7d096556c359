//! Whisper's tokens: text, the end, the start, the languages, a few for tasks, and then the timestamps.

use std::ops::Range;
use std::path::Path;

use pewter_formats::{Fields, read_json};
use pewter_models::audio::whisper::Config;
use pewter_text::{EncodeOptions, Tokenizer};

use super::TranscribeOptions;
use crate::{Error, Result};

/// Models for English alone have one token fewer.
const MIN_MULTILINGUAL: usize = 51_865;
const ENGLISH: &str = "en";

pub(super) struct Vocabulary {
    tokenizer: Tokenizer,
    pub end: u32,
    pub start: u32,
    translate: u32,
    transcribe: u32,
    /// Comes before text that was said earlier.
    earlier: u32,
    pub no_speech: u32,
    pub no_timestamps: u32,
    is_multilingual: bool,
    /// Their codes, in the order of their tokens.
    pub languages: Vec<String>,
    /// The one that the model was tuned for.
    own_language: Option<String>,
    /// Whether it was tuned to translate, and so does that unasked.
    always_translates: bool,
    /// Turbo and the distilled models have the token for it, but their short decoders never learnt the task.
    can_translate: bool,
    pub suppressed: Vec<u32>,
    pub suppressed_at_start: Vec<u32>,
    /// The last timestamp that a window's first segment may start at.
    pub latest_start: usize,
}

impl Vocabulary {
    pub fn read(folder: &Path, tokenizer: Tokenizer, config: Fields, model: &Config) -> Result<Self> {
        // The model may have more timestamps than the tokenizer.
        let size = model.vocabulary;
        let misfit = |fault: &str| {
            let folder = folder.display();
            pewter_formats::Error::Invalid(format!("the tokenizer of {folder} {fault}; use the model's own"))
        };
        let id = |name: &str| {
            tokenizer.added_token(&format!("<|{name}|>")).ok_or_else(|| misfit(&format!("lacks <|{name}|>")))
        };
        let [end, start, translate] = [id("endoftext")?, id("startoftranscript")?, id("translate")?];
        let [transcribe, earlier, no_timestamps] =
            [id("transcribe")?, id("startofprev")?, id("notimestamps")?];
        let order = [end, start, start + 1, translate, transcribe, earlier, no_timestamps, no_timestamps + 1];
        if !order.is_sorted_by(|a, b| a < b) || no_timestamps as usize + 1 >= size {
            return Err(misfit("does not number its tokens as the model does").into());
        }
        let path = folder.join("generation_config.json");
        let (name, json) = (path.display().to_string(), path.exists().then(|| read_json(&path)).transpose()?);
        let settings = json.as_ref().map_or(Ok(config), |json| Fields::new(&name, json))?;
        let tokens = |key: &str| match settings.get::<Vec<u32>>(key)?.unwrap_or_default() {
            tokens if tokens.iter().all(|&token| (token as usize) < size) => Ok(tokens),
            _ => Err(settings.wrong(key, format!("the model has {size} tokens"))),
        };
        let is_multilingual = settings.get("is_multilingual")?.unwrap_or(size >= MIN_MULTILINGUAL);
        let code = |token: u32| language_code(&String::from_utf8_lossy(tokenizer.token_bytes(token)));
        let always_translates = settings.get("task")? == Some("translate");
        Ok(Self {
            always_translates,
            can_translate: always_translates
                || is_multilingual && model.decoder.layers >= model.encoder.layers,
            languages: if is_multilingual {
                (start + 1..translate).map(code).collect()
            } else {
                vec![ENGLISH.into()]
            },
            own_language: if is_multilingual { settings.get("language")? } else { Some(ENGLISH.into()) },
            suppressed: tokens("suppress_tokens")?,
            suppressed_at_start: tokens("begin_suppress_tokens")?,
            latest_start: settings.get("max_initial_timestamp_index")?.unwrap_or(usize::MAX),
            tokenizer,
            end,
            start,
            translate,
            transcribe,
            earlier,
            no_speech: no_timestamps - 1,
            no_timestamps,
            is_multilingual,
        })
    }

    pub fn first_timestamp(&self) -> u32 {
        self.no_timestamps + 1
    }

    pub fn language_tokens(&self) -> Range<usize> {
        self.start as usize + 1..self.translate as usize
    }

    /// The index of the language, or `None` if it is to be detected. Refuses a task that the model cannot do.
    pub fn chosen_language(&self, options: &TranscribeOptions) -> Result<Option<usize>> {
        let cause = if self.is_multilingual { "is a turbo or distilled one" } else { "knows only English" };
        require!(
            self.can_translate || !options.translate,
            "this model {cause}, and cannot translate; use openai/whisper-large-v3 or openai/whisper-small"
        );
        let asked = options.language.as_ref().filter(|name| !name.eq_ignore_ascii_case("auto"));
        let Some(name) = asked.or(self.own_language.as_ref()) else { return Ok(None) };
        let code = language_code(name);
        let index = self.languages.iter().position(|known| *known == code);
        require!(
            self.is_multilingual || index.is_some(),
            "this model knows only English; use a multilingual one, such as openai/whisper-small"
        );
        index.map(Some).ok_or_else(|| {
            let (name, mut known) = (String::from_iter(name.chars().take(64)), self.languages.clone());
            known.sort();
            Error::Invalid(format!("this model has no language {name:?}; use one of {}", known.join(", ")))
        })
    }

    /// What goes before the start. It takes at most half of the `context`.
    pub fn earlier_text(&self, prompt: Option<&str>, context: usize) -> Result<Vec<u32>> {
        let Some(prompt) = prompt.map(str::trim).filter(|prompt| !prompt.is_empty()) else {
            return Ok(Vec::new());
        };
        // Timestamps are not marked as control tokens, so only a cut within its spelling keeps one as text.
        let (mut tokens, room) = (Vec::new(), context / 2 - 1);
        let prompt = format!(" {prompt}");
        let mut rest = prompt.as_str();
        while !rest.is_empty() {
            let (piece, after) = rest.split_at(rest.find("<|").map_or(rest.len(), |at| at + "<|".len()));
            tokens.extend(self.tokenizer.encode(piece, EncodeOptions::default())?);
            rest = after;
        }
        if tokens.len() > room {
            tracing::warn!(
                "the prompt has {} tokens, of which this model takes the last {room}",
                tokens.len()
            );
        }
        Ok([&[self.earlier], &tokens[tokens.len().saturating_sub(room)..]].concat())
    }

    /// What follows the start.
    pub fn task(&self, language: usize, translate: bool) -> Vec<u32> {
        let task = [
            self.start + 1 + language as u32,
            if translate || self.always_translates { self.translate } else { self.transcribe },
        ];
        task.into_iter().filter(|_| self.is_multilingual).collect()
    }

    pub fn text(&self, tokens: &[u32]) -> String {
        self.tokenizer.decode(&Vec::from_iter(tokens.iter().copied().filter(|&token| token < self.end)))
    }
}

/// Each code with the name that OpenAI's API gives it.
const LANGUAGES: &str = "\
    af=afrikaans, am=amharic, ar=arabic, as=assamese, az=azerbaijani, ba=bashkir, be=belarusian, \
    bg=bulgarian, bn=bengali, bo=tibetan, br=breton, bs=bosnian, ca=catalan, cs=czech, cy=welsh, da=danish, \
    de=german, el=greek, en=english, es=spanish, et=estonian, eu=basque, fa=persian, fi=finnish, fo=faroese, \
    fr=french, gl=galician, gu=gujarati, ha=hausa, haw=hawaiian, he=hebrew, hi=hindi, hr=croatian, \
    ht=haitian creole, hu=hungarian, hy=armenian, id=indonesian, is=icelandic, it=italian, ja=japanese, \
    jw=javanese, ka=georgian, kk=kazakh, km=khmer, kn=kannada, ko=korean, la=latin, lb=luxembourgish, \
    ln=lingala, lo=lao, lt=lithuanian, lv=latvian, mg=malagasy, mi=maori, mk=macedonian, ml=malayalam, \
    mn=mongolian, mr=marathi, ms=malay, mt=maltese, my=myanmar, ne=nepali, nl=dutch, nn=nynorsk, \
    no=norwegian, oc=occitan, pa=punjabi, pl=polish, ps=pashto, pt=portuguese, ro=romanian, ru=russian, \
    sa=sanskrit, sd=sindhi, si=sinhala, sk=slovak, sl=slovenian, sn=shona, so=somali, sq=albanian, \
    sr=serbian, su=sundanese, sv=swedish, sw=swahili, ta=tamil, te=telugu, tg=tajik, th=thai, tk=turkmen, \
    tl=tagalog, tr=turkish, tt=tatar, uk=ukrainian, ur=urdu, uz=uzbek, vi=vietnamese, yi=yiddish, yo=yoruba, \
    yue=cantonese, zh=chinese";

fn languages() -> impl Iterator<Item = (&'static str, &'static str)> {
    LANGUAGES.split(", ").filter_map(|language| language.split_once('='))
}

pub fn language_name(code: &str) -> Option<&'static str> {
    languages().find(|&(known, _)| known == code).map(|(_, name)| name)
}

/// From a name, a token such as `<|de|>`, or a code in any case and with any region, as in `pt-BR`.
fn language_code(text: &str) -> String {
    let text = text.trim_matches(['<', '|', '>', ' ']).to_lowercase();
    let named = languages().find(|&(_, name)| name == text).map(|(code, _)| code);
    named.or(text.split(['-', '_']).next()).unwrap_or_default().into()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_model_with_a_short_decoder_does_not_translate_unless_it_was_tuned_to() {
        let whisper = pewter_testing::fixture("whisper");
        let config = read_json(&whisper.join("config.json")).unwrap();
        let mut model = Config::new(Fields::new("config.json", &config).unwrap()).unwrap();
        let mut translate = |decoder_layers: usize, task: &str| {
            (model.encoder.layers, model.decoder.layers) = (32, decoder_layers);
            let settings = json!({ "is_multilingual": true, "task": task });
            let (tokenizer, settings) =
                (Tokenizer::from_folder(&whisper).unwrap(), Fields::new("it", &settings));
            let vocabulary =
                Vocabulary::read(&whisper.join("none"), tokenizer, settings.unwrap(), &model).unwrap();
            vocabulary.chosen_language(&TranscribeOptions { translate: true, ..Default::default() })
        };
        assert!(translate(32, "transcribe").is_ok() && translate(4, "translate").is_ok());
        let refusal = translate(4, "transcribe").unwrap_err().to_string();
        assert!(refusal.contains("cannot translate; use openai/whisper-large-v3"), "{refusal}");
    }
}
