//! The decoder and the filters after it.

use super::tools::{HERMES, MISTRAL, read};
use super::*;
use crate::{End, Expected, Parsed, ReplyParser, StopStrings};

#[test]
fn streamed_text_is_the_text_that_was_encoded() {
    for name in ["llama-spm", "llama-bpe", "qwen2"] {
        let Some(tokenizer) = gguf_tokenizer(name) else { return };
        // SentencePiece cannot tell its own mark from a space.
        for text in texts().iter().filter(|text| name != "llama-spm" || !text.contains('▁')) {
            let mut decoder = tokenizer.decoder();
            let tokens = tokenizer.encode(text, EncodeOptions { add_bos: true, ..PLAIN }).unwrap();
            assert_eq!(&tokens.iter().map(|&token| decoder.push(token)).collect::<String>(), text);
            assert_eq!(decoder.finish(), "");
        }
    }
}

#[test]
fn a_character_comes_out_with_its_last_byte() {
    let mut decoder = tiny().decoder();
    let pieces = [0xe5, 263, 0x92, 0x8c, 0xff, 0xf0, 0x9f, 257, 0xe5].map(|token| decoder.push(token));
    assert_eq!(pieces, ["", "", "", "和", "\u{fffd}", "", "", "\u{fffd}a", ""]);
    assert_eq!(decoder.finish(), "\u{fffd}");
}

#[test]
fn any_bytes_decode_as_they_would_all_at_once() {
    let (tokenizer, alphabet) = (tiny(), [b'a', 0x80, 0x9f, 0xa0, 0xc3, 0xe0, 0xed, 0xf0]);
    for number in 0..8usize.pow(5) {
        let bytes = [0, 3, 6, 9, 12].map(|shift| alphabet[number >> shift & 7]);
        assert_eq!(tokenizer.decode(&bytes.map(u32::from)), String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn the_leading_space_goes_once_and_only_at_the_start() {
    let tokenizer = tiny();
    assert_eq!(tokenizer.decode(&[263, 258, 258, 264, 258]), "a a a");
    assert_eq!(tokenizer.decode(&[256, 258]), " a");
    assert_eq!(tokenizer.decoder_after(&[263, 258]).push(258), " a");
    assert_eq!(tokenizer.decoder_after(&[263]).push(258), "a");
}

#[test]
fn control_and_padding_ids_show_nothing_but_reasoning_tags_show() {
    assert_eq!(tiny().decode(&[263, 269, u32::MAX, 266, 257, 264]), "<think>a");
}

/// The text cut into pieces of each possible number of characters.
fn cuts(text: &str) -> Vec<Vec<String>> {
    let characters: Vec<_> = text.chars().collect();
    (1..=characters.len()).map(|len| characters.chunks(len).map(String::from_iter).collect()).collect()
}

#[test]
fn stop_strings_work_however_the_text_is_cut() {
    for (stops, text, expected, stopped) in [
        (&["END"][..], "an EN ENEND more END", "an EN EN", true),
        (&["aab"], "aaaab", "aa", true),
        (&["和平", "\n\n"], "和和\n和平\n\n", "和和\n", true),
        (&["abcd", "bc"], "xabcd", "xa", true),
        (&["END", ""], "almost EN", "almost EN", false),
    ] {
        for pieces in cuts(text) {
            let mut filter = StopStrings::new(stops.iter().copied());
            let shown: String = pieces.iter().map(|piece| filter.push(piece)).collect();
            assert_eq!((shown + &filter.finish(), filter.is_stopped()), (expected.into(), stopped));
        }
    }
    let mut filter = StopStrings::new(["END"]);
    assert_eq!(["an E", "N", "d"].map(|piece| filter.push(piece)), ["an ", "", "ENd"]);
}

#[test]
fn reasoning_is_split_off_however_the_text_is_cut() {
    for (is_open, text, reasoning, answer) in [
        (false, "\n<think>\nif a </ b\n\n和\n</think>\n\nYes </think> ", "if a </ b\n\n和", "Yes </think> "),
        (false, "<think>\n\n</think>\n\nYes", "", "Yes"),
        (false, " No <think>a</think>", "", " No <think>a</think>"),
        (false, " <thin", "", " <thin"),
        (false, "<think>cut </thi", "cut </thi", ""),
        (true, "\nwhy\n</think>\nYes", "why", "Yes"),
        (true, "<think>again</think>Yes", "again", "Yes"),
        (true, "</think>Yes", "", "Yes"),
        (true, "<th", "<th", ""),
    ] {
        for pieces in cuts(text) {
            assert_eq!(split(HERMES, is_open, &pieces), (reasoning.into(), answer.into()), "{pieces:?}");
        }
    }
    let mut parser = ReplyParser::new(Expected { reasoning: Some(HERMES.reasoning), ..Expected::default() });
    assert_eq!(parser.push("<think>so far </"), [Parsed::Reasoning("so far".into())]);
}

/// The reasoning and the answer.
pub fn split(dialect: &crate::Dialect, is_reasoning: bool, pieces: &[String]) -> (String, String) {
    let expected = Expected { reasoning: Some(dialect.reasoning), is_reasoning, ..Expected::default() };
    let parts = read(&expected, &Vec::from_iter(pieces.iter().map(String::as_str)), End::Finished);
    let halves = |part| match part {
        Parsed::Reasoning(text) => (text, String::new()),
        Parsed::Text(text) => (String::new(), text),
        other => panic!("{other:?}"),
    };
    parts.into_iter().map(halves).unzip()
}

#[test]
fn mistrals_reasoning_is_split_off() {
    let (tokenizer, Some(template)) = (tagged(), real_template("mistralai-Ministral-3-14B-Reasoning-2512"))
    else {
        return;
    };
    assert_eq!(template.unwrap().reasoning_tags(&tokenizer), MISTRAL[2].reasoning);
    let (tokens, mut decoder) =
        (tokenizer.encode("[THINK]Two and two.[/THINK]4", SPECIAL).unwrap(), tokenizer.decoder());
    let pieces = Vec::from_iter(tokens.into_iter().map(|token| decoder.push(token)));
    assert_eq!(split(MISTRAL[2], false, &pieces), ("Two and two.".into(), "4".into()));
}
