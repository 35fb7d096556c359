//! The files of a repository at one commit.

use std::collections::BTreeMap;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::client::Client;
use crate::name::stays_inside;
use crate::{Error, Result};

/// A thousand files a page: far above any model.
const MAX_PAGES: usize = 100;
const MAX_FILES: usize = 100_000;
const FORMAT_VERSION: u32 = 1;
/// What is escaped in one part of a URL's path.
pub(crate) const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

#[derive(Debug, Default)]
pub(crate) struct Listing {
    pub files: BTreeMap<String, RemoteFile>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct RemoteFile {
    pub size: u64,
    /// Git's SHA-1 of the file, or of its pointer if it is in LFS.
    pub blob_id: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lfs_sha256: Option<String>,
}

impl RemoteFile {
    /// The checksum, which also names the blob. The hub hides it from those who may not download the file.
    pub fn checksum(&self) -> Option<&str> {
        match &self.lfs_sha256 {
            Some(sha256) => is_hex(sha256, 64).then_some(sha256.as_str()),
            None => is_hex(&self.blob_id, 40).then_some(self.blob_id.as_str()),
        }
    }
}

pub(crate) fn is_hex(text: &str, len: usize) -> bool {
    text.len() == len && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

impl Listing {
    pub fn has(&self, name: &str) -> bool {
        self.files.contains_key(name)
    }

    pub fn checksum(&self, name: &str) -> Option<&str> {
        self.files.get(name)?.checksum()
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.files.keys().map(String::as_str)
    }

    /// In the form of `huggingface_hub`'s `trees/COMMIT.json`, so that one function reads its files and Pewter's.
    pub fn to_json(&self) -> Vec<u8> {
        json!({ "format_version": FORMAT_VERSION, "files": self.files }).to_string().into()
    }

    /// `None` for a damaged file or another version, which the hub is then asked to replace.
    pub fn from_json(json: &[u8]) -> Option<Self> {
        let stored: Value = serde_json::from_slice(json).ok()?;
        let files = Deserialize::deserialize(&stored["files"]).ok();
        let mut listing = Self { files: files.filter(|_| stored["format_version"] == FORMAT_VERSION)? };
        listing.files.retain(|name, _| stays_inside(name));
        Some(listing)
    }

    pub fn fetch(client: &Client, revision: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Node {
            r#type: String,
            path: String,
            #[serde(default)]
            size: u64,
            #[serde(default)]
            oid: String,
            lfs: Option<Lfs>,
        }
        #[derive(Deserialize)]
        struct Lfs {
            oid: String,
            size: u64,
        }

        let (repo, mut listing) = (client.repo, Self::default());
        let revision = utf8_percent_encode(revision, RESERVED);
        let mut url = client.url(&format!("api/models/{repo}/tree/{revision}?recursive=true"));
        for _ in 0..MAX_PAGES {
            let (nodes, next) = client.json::<Vec<Node>>(&url)?;
            for Node { r#type: kind, path, size, oid, lfs } in nodes {
                if kind == "file" && stays_inside(&path) {
                    let size = lfs.as_ref().map_or(size, |lfs| lfs.size);
                    let file = RemoteFile { size, blob_id: oid, lfs_sha256: lfs.map(|lfs| lfs.oid) };
                    listing.files.insert(path, file);
                }
            }
            match next {
                _ if listing.files.len() > MAX_FILES => break,
                Some(next) => url = next,
                None => return Ok(listing),
            }
        }
        Err(Error::Corrupt(format!(
            "{repo} lists over {MAX_FILES} files or {MAX_PAGES} pages of them, which no model has; use another upload"
        )))
    }
}

/// The commit that a branch, a tag or the start of a hash stands for.
pub(crate) fn commit_of(client: &Client, revision: &str) -> Result<String> {
    #[derive(Deserialize)]
    struct Revision {
        sha: String,
    }
    let (repo, revision) = (client.repo, utf8_percent_encode(revision, RESERVED));
    let (Revision { sha }, _) =
        client.json(&client.url(&format!("api/models/{repo}/revision/{revision}")))?;
    if !is_hex(&sha, 40) {
        let message = format!("the hub gave {sha:?} as the commit of {repo}; check HF_ENDPOINT");
        return Err(Error::Corrupt(message));
    }
    Ok(sha)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_read_and_written_and_another_is_not_guessed_at() {
        let stored = r#"{"format_version":1,"files":{"config.json":{"size":7,"blob_id":"ab"}}}"#;
        let listing = Listing::from_json(stored.as_bytes()).unwrap();
        assert_eq!(listing.files["config.json"].size, 7);
        assert_eq!(listing.to_json(), stored.as_bytes());
        assert!(Listing::from_json(stored.replace(":1,", ":2,").as_bytes()).is_none());
    }
}
