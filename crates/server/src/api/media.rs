//! Pictures and recordings, which come only inside a request. No URL is fetched and no path is opened.

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use pewter_engine::{Attachment, MediaKind};

use crate::error::Result;
use crate::fields::Fields;

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);
const NO_FETCHING: &str = "this server fetches no URL and opens no file";

/// What a part of this type holds, in whichever API's shape, or `None` if that is not media.
pub(super) fn attachment(kind: &str, part: &mut Fields) -> Result<Option<Attachment>> {
    let attachment = match kind {
        "image_url" | "input_image" => picture(part),
        "input_audio" if part.peek("audio_url").is_string() => {
            data_url_of(MediaKind::Sound, part, "audio_url")
        }
        "input_audio" => bare(MediaKind::Sound, &mut part.need_object("input_audio")?),
        "image" => {
            let mut source = part.need_object("source")?;
            match source.need::<String>("type")?.as_str() {
                "base64" => bare(MediaKind::Picture, &mut source),
                other => Err(source.unsupported("type", other, &format!("base64, as {NO_FETCHING}"))),
            }
        }
        _ => return Ok(None),
    };
    attachment.map(Some)
}

/// From an object that has an `image_url`.
pub(super) fn picture(part: &mut Fields) -> Result<Attachment> {
    if part.peek("image_url").is_object() {
        return data_url(&mut part.need_object("image_url")?, "url");
    }
    if !part.peek("file_id").is_null() {
        return Err(part.invalid(
            "file_id",
            "is not supported, as nothing is stored under one; send a data URL in `image_url`",
        ));
    }
    data_url(part, "image_url")
}

/// The stated type of a file is never read, since its bytes tell better.
fn after_data_header(url: &str) -> Option<&str> {
    let (header, data) = url.split_once(',')?;
    let header = header.to_ascii_lowercase();
    (header.starts_with("data:") && header.ends_with(";base64")).then_some(data)
}

pub(super) fn data_url(fields: &mut Fields, name: &str) -> Result<Attachment> {
    data_url_of(MediaKind::Picture, fields, name)
}

fn data_url_of(kind: MediaKind, fields: &mut Fields, name: &str) -> Result<Attachment> {
    let url: String = fields.need(name)?;
    let data = after_data_header(&url).ok_or_else(|| {
        let remedy = "send the file itself, as in data:image/png;base64,...";
        fields.invalid(name, format!("is not a data URL in base64, and {NO_FETCHING}; {remedy}"))
    })?;
    attach(kind, data, fields, name)
}

fn bare(kind: MediaKind, fields: &mut Fields) -> Result<Attachment> {
    let data: String = fields.need("data")?;
    attach(kind, after_data_header(&data).unwrap_or(&data), fields, "data")
}

/// A file in base64, if it is text.
pub(super) fn text_file(fields: &mut Fields, name: &str) -> Result<String> {
    let data: String = fields.need(name)?;
    let text = String::from_utf8(decode(after_data_header(&data).unwrap_or(&data), fields, name)?);
    text.ok().filter(|text| !text.starts_with("%PDF-") && !text.contains('\0')).ok_or_else(|| {
        fields.invalid(
            name,
            "is a PDF or another file that is not UTF-8 text; send its text, or its pages as pictures",
        )
    })
}

fn attach(kind: MediaKind, data: &str, fields: &Fields, name: &str) -> Result<Attachment> {
    Ok(Attachment {
        kind,
        name: format!("`{}`", fields.path_of(name)),
        bytes: decode(data, fields, name)?.into(),
    })
}

fn decode(data: &str, fields: &Fields, name: &str) -> Result<Vec<u8>> {
    // The `base64` command wraps its lines.
    let bytes =
        BASE64.decode(data).or_else(|_| BASE64.decode(String::from_iter(data.split_ascii_whitespace())));
    match bytes {
        Ok(bytes) if bytes.is_empty() => {
            Err(fields.invalid(name, "is empty; give the file's bytes in base64"))
        }
        Ok(bytes) => Ok(bytes),
        Err(_) => {
            Err(fields.invalid(name, format!("is not base64, and {NO_FETCHING}; encode the file's bytes")))
        }
    }
}
