//! No damage to a header or a config may cause a panic, anywhere from opening to recording.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use pewter_formats::Checkpoint;
use pewter_testing::fixture;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::draft::Draft;

const ROUNDS: usize = 3000;

/// SplitMix64.
struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((z ^ (z >> 31)) % bound as u64) as usize
    }
}

fn loads(path: &Path) -> bool {
    let Ok(checkpoint) = pewter_models::open(path) else { return false };
    let summary = checkpoint.summary();
    let stored: u64 = summary.bytes_by_type.iter().map(|(_, bytes)| bytes).sum();
    assert!(stored <= summary.files.iter().map(|(_, size)| size).sum());
    checkpoint.generation_defaults().is_ok() & pewter_models::build(&checkpoint).is_ok()
}

/// Overwrites a few of the first `header_len` bytes of `file`, again and again.
fn mutate(model: &Path, file: &Path, header_len: usize, seed: u64) {
    let original = fs::read(file).unwrap()[..header_len].to_vec();
    let mut random = Random(seed);
    let mut loaded = 0;
    for _ in 0..ROUNDS {
        let mut header = original.clone();
        for _ in 0..=random.below(3) {
            let at = random.below(header_len - 8);
            match random.below(4) {
                0 => header[at] ^= 1 << random.below(8),
                1 => header[at] = b'0' + random.below(10) as u8,
                2 => header[at..=at + random.below(8)].fill(0),
                _ => header[at..=at + random.below(8)].fill(0xff),
            }
        }
        File::options().write(true).open(file).unwrap().write_all(&header).unwrap();
        loaded += usize::from(loads(model));
    }
    // Both outcomes must occur, or the damage did not reach far.
    assert!((1..ROUNDS).contains(&loaded), "{loaded} of {ROUNDS} loaded");
}

#[test]
fn damaged_gguf_headers() {
    for (seed, name) in [(1, "llama.gguf"), (2, "qwen3-yarn-tuned.gguf"), (3, "llama-biases-q8_0.gguf")] {
        let source = fixture("gguf").join(name);
        let checkpoint = Checkpoint::open(&source).unwrap();
        let data_start = checkpoint.tensors().entries().map(|tensor| tensor.offset).min().unwrap();
        let folder = TempDir::new().unwrap();
        let file = folder.path().join(name);
        fs::write(&file, fs::read(source).unwrap()).unwrap();
        mutate(&file, &file, data_start as usize, seed);
    }
}

#[test]
fn damaged_safetensors_headers() {
    let folder = Draft::of("qwen2").write();
    let file = folder.path().join("model.safetensors");
    let len = u64::from_le_bytes(fs::read(&file).unwrap()[..8].try_into().unwrap());
    mutate(folder.path(), &file, 8 + len as usize, 4);
}

/// Of all that `value` holds, but for the later items of lists.
fn pointers(value: &Value) -> Vec<String> {
    let fields = value.as_object().into_iter().flatten().map(|(key, inner)| (key.as_str(), inner));
    let within = |(key, inner)| {
        pointers(inner).into_iter().chain([String::new()]).map(move |rest| format!("/{key}{rest}"))
    };
    fields.chain(value.get(0).map(|first| ("0", first))).flat_map(within).collect()
}

#[test]
fn extreme_values_in_configs() {
    let values = json!([null, 0, 1, -1, 0.5, 1e-320, 1e300, 16_777_216, u64::MAX, true, "", [], [1], {}]);
    for name in ["llama", "qwen2-window", "qwen3-yarn-tuned", "qwen3_5", "gemma4"] {
        let draft = Draft::of(name);
        let folder = draft.write();
        let mut outcomes = [0, 0];
        for pointer in pointers(&draft.config) {
            for value in values.as_array().unwrap() {
                let mut config = draft.config.clone();
                *config.pointer_mut(&pointer).unwrap() = value.clone();
                fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
                outcomes[usize::from(loads(folder.path()))] += 1;
            }
        }
        assert!(!outcomes.contains(&0), "{name}: {outcomes:?}");
    }
}
