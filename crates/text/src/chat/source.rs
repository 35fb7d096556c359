//! Where models keep their chat templates.

mod go;
mod ollama;
#[cfg(test)]
mod tests;

use std::path::Path;

use pewter_formats::gguf::Metadata;
use pewter_formats::{Fields, read_json, read_text, refuse_irregular};

use crate::{Error, Result};

const KEY: &str = "chat_template";

#[derive(Clone)]
pub(super) struct Sources {
    pub origin: String,
    pub default: String,
    pub tool_use: Option<String>,
}

impl Sources {
    pub fn from_folder(folder: &Path) -> Result<Self> {
        let jinja = folder.join("chat_template.jinja");
        if jinja.exists() {
            let tool_use =
                Some(folder.join("additional_chat_templates/tool_use.jinja")).filter(|path| path.exists());
            tool_use.iter().chain([&jinja]).try_for_each(|path| refuse_irregular(path))?;
            return Ok(Self {
                tool_use: tool_use.as_deref().map(read_text).transpose()?,
                ..Self::from_file(&jinja)?
            });
        }
        // A model that takes media has its template from its processor, as the tokenizer's may know only text.
        let mut names = ["tokenizer_config.json", "chat_template.json", "processor_config.json"];
        if ["preprocessor_config.json", "processor_config.json"].iter().any(|name| folder.join(name).exists())
        {
            names.rotate_left(1);
        }
        for path in names.map(|name| folder.join(name)) {
            if path.exists()
                && let Some(sources) = Self::from_json(&path)?
            {
                return Ok(sources);
            }
        }
        Err(Error::NoChatTemplate(folder.display().to_string()))
    }

    pub fn from_gguf(metadata: &Metadata) -> Result<Self> {
        let get = |key| {
            metadata
                .get::<&str>(key)
                .map(|source| source.filter(|source| !source.is_empty()).map(String::from))
        };
        let origin = metadata.file().to_owned();
        match get("tokenizer.chat_template")? {
            Some(default) => Ok(Self { origin, default, tool_use: get("tokenizer.chat_template.tool_use")? }),
            None => Err(Error::NoChatTemplate(origin)),
        }
    }

    pub fn from_file(file: &Path) -> Result<Self> {
        let origin = file.display().to_string();
        if file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
            return Self::from_json(file)?.ok_or_else(|| {
                Error::Template(format!("{origin} has no \"{KEY}\"; give a Jinja file instead"))
            });
        }
        Ok(Self { origin, default: read_text(file)?, tool_use: None })
    }

    fn from_json(file: &Path) -> Result<Option<Self>> {
        #[derive(serde::Deserialize)]
        #[serde(untagged, expecting = "expected a template or a list of named ones")]
        enum Templates {
            One(String),
            Many(Vec<Named>),
        }
        #[derive(serde::Deserialize)]
        struct Named {
            name: String,
            template: String,
        }

        let (origin, json) = (file.display().to_string(), read_json(file)?);
        let fields = Fields::new(&origin, &json)?;
        let (default, tool_use) = match fields.get(KEY)? {
            None => return Ok(None),
            Some(Templates::One(source)) if source.is_empty() => return Ok(None),
            Some(Templates::One(source)) => (source, None),
            Some(Templates::Many(list)) => {
                let find =
                    |name| list.iter().find(|named| named.name == name).map(|named| named.template.clone());
                (
                    find("default").ok_or_else(|| fields.wrong(KEY, "none of them is named default"))?,
                    find("tool_use"),
                )
            }
        };
        Ok(Some(Self { origin, default, tool_use }))
    }
}
