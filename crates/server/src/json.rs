//! Goes through JSON before it is parsed, since values take many times as much memory as their text, and round it.

use crate::error::{ApiError, Result};

/// Without its media.
const MAX_TEXT_BYTES: usize = 16 << 20;
const MEDIA_KEYS: [&[u8]; 7] = [b"data", b"url", b"image_url", b"audio_url", b"file_data", b"image", b"mask"];
const MAX_DEPTH: usize = 64;
/// Room for the token ids of any context, or of a large batch to embed.
const MAX_VALUES: usize = 2_000_000;
/// Objects, lists and fields, each of which costs an allocation.
const MAX_PARTS: usize = 500_000;

/// What a request's JSON has held so far: its body, and then any JSON within its strings.
#[derive(Clone, Copy, Default)]
pub(crate) struct Tally {
    values: usize,
    parts: usize,
}

impl Tally {
    /// `what` names `json` in errors.
    pub fn add(mut self, what: &str, json: &[u8]) -> Result<Self> {
        let (mut depth, mut media_bytes, mut follows_media_key) = (0_usize, 0, false);
        let mut rest = json;
        while let Some(&byte) = rest.split_off_first() {
            match byte {
                b'"' => {
                    let text = take_string(&mut rest);
                    media_bytes += if follows_media_key { text.len() } else { 0 };
                    follows_media_key = MEDIA_KEYS.contains(&text);
                }
                b'[' | b'{' => {
                    (depth, follows_media_key) = (depth + 1, false);
                    (self.values, self.parts) = (self.values + 1, self.parts + 1);
                    if depth > MAX_DEPTH {
                        let message = format!("{what} is nested more than {MAX_DEPTH} deep; flatten it");
                        return Err(ApiError::bad_request("invalid_json", message));
                    }
                }
                b']' | b'}' => depth = depth.saturating_sub(1),
                b',' => (self.values, follows_media_key) = (self.values + 1, false),
                b':' => self.parts += 1,
                _ => {}
            }
        }
        let fault = if json.len() - media_bytes > MAX_TEXT_BYTES {
            format!("is larger than {} MiB without its media", MAX_TEXT_BYTES >> 20)
        } else if self.values > MAX_VALUES {
            format!("has more than {MAX_VALUES} JSON values")
        } else if self.parts > MAX_PARTS {
            format!("has more than {MAX_PARTS} objects, lists and fields")
        } else {
            return Ok(self);
        };
        Err(ApiError::too_large(format!("the body {fault}; send less")))
    }
}

/// Puts quotes around each integer of over 64 bits in `messages`, or gives `None` if there is none. Anthropic's calls
/// have their arguments as JSON, and parsing would round an id that the model has to write again.
pub(crate) fn quote_large_integers(json: &[u8]) -> Option<Vec<u8>> {
    let (mut rest, mut depth, mut field) = (json, 0_usize, &b""[..]);
    let (mut quoted, mut done) = (Vec::new(), 0);
    while let Some(&byte) = rest.split_off_first() {
        match byte {
            b'"' if depth == 1 => field = take_string(&mut rest),
            b'"' => _ = take_string(&mut rest),
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            b'-' | b'0'..=b'9' if field == b"messages" => {
                let start = json.len() - rest.len() - 1;
                let more = rest.iter().take_while(|byte| b"0123456789+-.eE".contains(byte)).count();
                let number = std::str::from_utf8(&json[start..=start + more]).ok()?;
                rest = &rest[more..];
                let is_integer = more > 0 && number[1..].bytes().all(|byte| byte.is_ascii_digit());
                if is_integer && number.parse::<i64>().is_err() && number.parse::<u64>().is_err() {
                    quoted.extend([&json[done..start], b"\"", number.as_bytes(), b"\""].concat());
                    done = start + number.len();
                }
            }
            _ => {}
        }
    }
    (done > 0).then(|| [&quoted, &json[done..]].concat())
}

/// Takes what follows an opening quote, and returns it without the closing one.
fn take_string<'a>(rest: &mut &'a [u8]) -> &'a [u8] {
    let mut escaped = false;
    let is_end = |&byte: &u8| {
        let is_end = !escaped && byte == b'"';
        escaped = !escaped && byte == b'\\';
        is_end
    };
    let (text, after) = rest.split_at(rest.iter().position(is_end).unwrap_or(rest.len()));
    *rest = after.get(1..).unwrap_or_default();
    text
}
