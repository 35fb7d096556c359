//! Where models keep their chat templates.

mod go;
mod ollama;
#[cfg(test)]
mod tests;

use std::path::Path;

use pewter_formats::gguf::Metadata;
use pewter_formats::{Fields, read_json, read_text, refuse_irregular};

use super::jinja::Compiled;
use crate::{ChatTemplate, Error, Result};

const KEY: &str = "chat_template";

#[derive(Clone)]
struct Sources {
    origin: String,
    default: String,
    tool_use: Option<String>,
}

impl ChatTemplate {
    /// `origin` says in errors where the source is from.
    pub fn new(origin: &str, source: &str) -> Result<Self> {
        Self::compile(Sources { origin: origin.into(), default: source.into(), tool_use: None })
    }

    /// From `chat_template.jinja`, else `tokenizer_config.json`, else a processor's `chat_template.json` or
    /// `processor_config.json`, which come second in a folder that has a processor.
    /// A folder with none gives [`Error::NoChatTemplate`].
    pub fn from_folder(folder: &Path) -> Result<Self> {
        let jinja = folder.join("chat_template.jinja");
        if jinja.exists() {
            let tool_use =
                Some(folder.join("additional_chat_templates/tool_use.jinja")).filter(|path| path.exists());
            tool_use.iter().chain([&jinja]).try_for_each(|path| refuse_irregular(path))?;
            let (default, tool_use) = (read_text(&jinja)?, tool_use.as_deref().map(read_text).transpose()?);
            return Self::compile(Sources { origin: jinja.display().to_string(), default, tool_use });
        }
        // A model that takes media has its template from its processor, as the tokenizer's may know only text.
        let mut names = ["tokenizer_config.json", "chat_template.json", "processor_config.json"];
        if ["preprocessor_config.json", "processor_config.json"].iter().any(|name| folder.join(name).exists())
        {
            names.rotate_left(1);
        }
        for path in names.map(|name| folder.join(name)) {
            if path.exists()
                && let Some(sources) = Sources::from_json(&path)?
            {
                return Self::compile(sources);
            }
        }
        Err(Error::NoChatTemplate(folder.display().to_string()))
    }

    /// A file with none gives [`Error::NoChatTemplate`].
    pub fn from_gguf(metadata: &Metadata) -> Result<Self> {
        Self::compile(Sources::from_gguf(metadata)?)
    }

    /// From a Jinja file, or a `.json` file with a `chat_template` key.
    pub fn from_file(file: &Path) -> Result<Self> {
        let origin = file.display().to_string();
        if !file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
            return Self::new(&origin, &read_text(file)?);
        }
        let missing = || Error::Template(format!("{origin} has no \"{KEY}\"; give a Jinja file instead"));
        Self::compile(Sources::from_json(file)?.ok_or_else(missing)?)
    }

    fn compile(Sources { origin, default, tool_use }: Sources) -> Result<Self> {
        let tool_use = tool_use.map(|source| Compiled::new(&origin, &source)).transpose()?;
        Ok(Self { default: Compiled::new(&origin, &default)?, tool_use, quirks: Default::default() })
    }
}

impl Sources {
    fn from_gguf(metadata: &Metadata) -> Result<Self> {
        let get =
            |key| metadata.get::<&str>(key).map(|found| found.filter(|it| !it.is_empty()).map(String::from));
        let origin = metadata.file().to_owned();
        match get("tokenizer.chat_template")? {
            Some(default) => Ok(Self { origin, default, tool_use: get("tokenizer.chat_template.tool_use")? }),
            None => Err(Error::NoChatTemplate(origin)),
        }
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
                let default =
                    find("default").ok_or_else(|| fields.wrong(KEY, "none of them is named default"))?;
                (default, find("tool_use"))
            }
        };
        Ok(Some(Self { origin, default, tool_use }))
    }
}
