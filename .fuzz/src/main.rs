//! One fuzzer for all parsers, since each binary takes long to build. `PEWTER_FUZZ_TARGET` chooses among them.
//!
//! An input's first line names a case, such as a fixture's file, and the rest takes that case's place.

#![no_main]

mod files;
mod json;
mod media;
mod text;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::{env, fs};

use libfuzzer_sys::{Corpus, fuzz_mutator, fuzz_target, fuzzer_mutate};

struct Case {
    seeds: Vec<Vec<u8>>,
    run: Box<dyn Fn(&[u8]) + Send + Sync>,
}

type Cases = BTreeMap<String, Case>;

static CASES: LazyLock<Cases> = LazyLock::new(|| match variable("PEWTER_FUZZ_TARGET").as_str() {
    "gguf" => files::gguf(),
    "safetensors" => files::safetensors(),
    "config" => files::configs(),
    "pipeline" => files::pipelines(),
    "tokenizer" => files::tokenizers(),
    "template" => text::templates(),
    "chat" => text::chats(),
    "calls" => text::calls(),
    "picture" => media::pictures(),
    "sound" => media::sounds(),
    "opus" => media::opus(),
    other => panic!("there is no target {other}; scripts/fuzz lists them"),
});

fuzz_target!(init: write_seeds(), |input: &[u8]| -> Corpus {
    let Some((case, body)) = split(input) else { return Corpus::Reject };
    (case.run)(body);
    Corpus::Keep
});

fuzz_mutator!(|data: &mut [u8], size: usize, most: usize, seed: u32| {
    let Some((_, body)) = split(&data[..size]).filter(|(_, body)| size - body.len() < most) else {
        return fuzzer_mutate(data, size, most);
    };
    let start = size - body.len();
    let changed = seed.is_multiple_of(2).then(|| json::mutated(body, seed / 2)).flatten();
    match changed.filter(|json| start + json.len() <= most) {
        Some(json) => {
            data[start..][..json.len()].copy_from_slice(&json);
            start + json.len()
        }
        None => start + fuzzer_mutate(&mut data[start..], size - start, most - start),
    }
});

fn split(input: &[u8]) -> Option<(&'static Case, &[u8])> {
    let end = input.iter().position(|&byte| byte == b'\n')?;
    Some((CASES.get(str::from_utf8(&input[..end]).ok()?)?, &input[end + 1..]))
}

fn write_seeds() {
    let corpus = PathBuf::from(variable("PEWTER_FUZZ_CORPUS"));
    let inputs = CASES.iter().flat_map(|(name, case)| case.seeds.iter().map(move |seed| (name, seed)));
    for (number, (name, seed)) in inputs.enumerate() {
        fs::write(corpus.join(format!("seed-{number}")), [name.as_bytes(), b"\n", seed].concat()).unwrap();
    }
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("{name} is not set; run scripts/fuzz"))
}

/// `path` if it is a file, or else all the files below it, in order.
fn files_in(path: PathBuf) -> Vec<PathBuf> {
    let Ok(entries) = path.read_dir() else { return vec![path] };
    let mut paths = Vec::from_iter(entries.map(|entry| entry.unwrap().path()));
    paths.sort();
    paths.into_iter().flat_map(files_in).collect()
}
