//! Expands the recipes in `tests/fixtures/images/models`, whose form `tools/reference/image_recipes.py` describes.

use std::fmt::Debug;
use std::fs;
use std::path::{Path, PathBuf};
use std::str::{FromStr, SplitWhitespace};
use std::sync::{Mutex, PoisonError};

use half::{bf16, f16};

use crate::{fixture, sha256};

/// The folder of a small image model, or the file of a model that has only one. It is written on first
/// use and shared between tests and runs, so a test that changes anything must work on a copy.
pub fn image_model(name: &str) -> PathBuf {
    let recipes = fixture("images/models");
    let listing = String::from_utf8(read(&recipes.join(format!("{name}.txt")))).unwrap();
    let files = listing.lines().map(|line| line.split_once(' ').unwrap());
    let files = Vec::from_iter(files.map(|(path, source)| (path, recipes.join("parts").join(source))));

    // A changed recipe gets a new folder.
    let mut recipe = Vec::from(listing.as_bytes());
    recipe.extend(files.iter().flat_map(|(_, source)| read(source)));
    let root = std::env::temp_dir().join(format!("pewter-image-model-{}", &sha256(&recipe)[..16]));
    let folder = root.join(name);

    static WRITING: Mutex<()> = Mutex::new(());
    let _writing = WRITING.lock().unwrap_or_else(PoisonError::into_inner);
    for (path, source) in &files {
        let path = folder.join(path);
        if path.exists() {
            continue;
        }
        let is_recipe = source.extension().is_some_and(|extension| extension == "fills");
        // Another process may be writing the same file, so it appears whole or not at all.
        let partial = root.join(format!("partial-{}", std::process::id()));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&partial, if is_recipe { expand(source) } else { read(source) }).unwrap();
        if let Err(error) = fs::rename(&partial, &path) {
            assert!(path.exists(), "cannot write {}: {error}", path.display());
        }
    }
    match &files[..] {
        [(only, _)] => folder.join(only),
        _ => folder,
    }
}

fn read(path: &Path) -> Vec<u8> {
    fs::read(path).unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()))
}

fn expand(fills: &Path) -> Vec<u8> {
    let text = String::from_utf8(read(fills)).unwrap();
    let mut lines = text.lines();
    let (length, checksum) = lines.next().and_then(|line| line.split_once(' ')).unwrap();
    let mut file = read(&fills.with_extension("header"));
    let start = file.len();
    file.resize(length.parse().unwrap(), 0);
    for line in lines {
        let words = &mut line.split_whitespace();
        let (offset, count, seed): (usize, usize, u32) = (parse(words), parse(words), parse(words));
        let out = &mut file[start + offset..];
        match words.next().unwrap() {
            "F32" => fill_dense(out, count, seed, words, f32::to_le_bytes),
            "F16" => fill_dense(out, count, seed, words, |value| f16::from_f32(value).to_le_bytes()),
            "BF16" => fill_dense(out, count, seed, words, |value| bf16::from_f32(value).to_le_bytes()),
            "blocks" => fill_blocks(out, count, seed, words),
            other => panic!("{} has the unknown rule {other}", fills.display()),
        }
    }
    assert_eq!(sha256(&file), checksum, "{} expands to other bytes than the oracle's", fills.display());
    file
}

fn parse<T: FromStr<Err: Debug>>(words: &mut SplitWhitespace) -> T {
    words.next().unwrap().parse().unwrap()
}

fn fill_dense<const BYTES: usize>(
    out: &mut [u8],
    count: usize,
    seed: u32,
    words: &mut SplitWhitespace,
    encode: impl Fn(f32) -> [u8; BYTES],
) {
    let (centre, spread): (f32, f32) = (parse(words), parse(words));
    for (index, value) in out.as_chunks_mut::<BYTES>().0[..count].iter_mut().enumerate() {
        *value = encode(centre + spread * uniform(seed, index));
    }
}

fn fill_blocks(out: &mut [u8], count: usize, seed: u32, words: &mut SplitWhitespace) {
    let block_bytes: usize = parse(words);
    let out = &mut out[..count * block_bytes];
    for (index, byte) in out.iter_mut().enumerate() {
        // No quantiser writes -128 in Q8_0.
        *byte = match (hash(seed, index) >> 24) as u8 {
            0x80 => 0,
            other => other,
        };
    }
    while let Some(position) = words.next() {
        let (position, scale): (usize, f32) = (position.parse().unwrap(), parse(words));
        for (index, block) in out.chunks_mut(block_bytes).enumerate() {
            let scale = f16::from_f32((1.0 + 0.25 * uniform(!seed, index)) * scale);
            block[position..position + 2].copy_from_slice(&scale.to_le_bytes());
        }
    }
}

fn hash(seed: u32, index: usize) -> u32 {
    let mixed = seed.wrapping_add(index as u32);
    let mixed = (mixed ^ (mixed >> 16)).wrapping_mul(0x7feb_352d);
    let mixed = (mixed ^ (mixed >> 15)).wrapping_mul(0x846c_a68b);
    mixed ^ (mixed >> 16)
}

/// From -1 to 1, exactly.
fn uniform(seed: u32, index: usize) -> f32 {
    (hash(seed, index) >> 8) as f32 / (1 << 23) as f32 - 1.0
}
