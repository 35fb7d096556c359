//! Expands the recipes in `tests/fixtures`, whose form `tools/reference/recipes.py` describes.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use half::{bf16, f16};
use sha2::{Digest, Sha256};

use crate::{hex, sha256};

/// The values in a block of Q8_0.
const BLOCK: usize = 32;

/// A copy of `committed` in which each recipe is the file that it stands for. Tests and runs share it.
pub fn expanded(committed: &Path) -> PathBuf {
    let mut files = BTreeMap::new();
    read_tree(committed, Path::new(""), &mut files);
    // Any change to the fixtures gets a new folder.
    let mut digest = Sha256::new();
    for (path, bytes) in &files {
        digest.update(format!("{} {}", path.display(), bytes.len()));
        digest.update(bytes);
    }
    let root = std::env::temp_dir().join(format!("pewter-fixtures-{}", &hex(&digest.finalize())[..16]));
    // The system may have cleared out some of an old copy.
    if files.keys().all(|path| root.join(expanded_name(path)).exists()) {
        return root;
    }
    let partial = root.join(format!("partial-{}", std::process::id()));
    // Another process may be writing the same file, so it appears whole or not at all.
    let write =
        |target: &Path, bytes: &[u8]| fs::write(&partial, bytes).and_then(|()| fs::rename(&partial, target));
    let (links, others): (Vec<_>, Vec<_>) =
        files.iter().partition(|(path, bytes)| same_as(path, bytes).is_some());
    for (path, bytes) in others.into_iter().chain(links) {
        let target = root.join(expanded_name(path));
        if target.exists() {
            continue;
        }
        fs::create_dir_all(target.parent().unwrap()).unwrap();
        let written = match same_as(path, bytes) {
            Some(original) => fs::hard_link(root.join(original), &target),
            None if is_recipe(path) => write(&target, &expand(path, bytes)),
            None => write(&target, bytes),
        };
        if let Err(error) = written {
            assert!(target.exists(), "cannot write {}: {error}", target.display());
        }
    }
    root
}

fn read_tree(root: &Path, folder: &Path, files: &mut BTreeMap<PathBuf, Vec<u8>>) {
    for entry in root.join(folder).read_dir().unwrap().map(Result::unwrap) {
        let path = folder.join(entry.file_name());
        if entry.path().is_dir() {
            read_tree(root, &path, files);
        } else {
            files.insert(path, fs::read(entry.path()).unwrap());
        }
    }
}

fn is_recipe(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "recipe")
}

fn expanded_name(path: &Path) -> PathBuf {
    if is_recipe(path) { path.with_extension("") } else { path.into() }
}

fn same_as<'a>(path: &Path, recipe: &'a [u8]) -> Option<&'a str> {
    let original = recipe.strip_prefix(b"same as ").filter(|_| is_recipe(path))?;
    Some(str::from_utf8(original).unwrap().trim_end())
}

fn expand(path: &Path, recipe: &[u8]) -> Vec<u8> {
    let end = recipe.windows(2).position(|pair| pair == b"\n\n").unwrap();
    let (mut lines, mut rest) = (str::from_utf8(&recipe[..end]).unwrap().lines(), &recipe[end + 2..]);
    let (checksum, mut file) = (lines.next().unwrap(), Vec::new());
    for line in lines {
        let (rule, view) = line.split_once(" : ").unwrap();
        let [offset, dtype, seed, rule @ ..] = &Vec::from_iter(rule.split(' '))[..] else { panic!("{line}") };
        file.extend(rest.split_off(..parse::<usize>(offset) - file.len()).unwrap());
        match *dtype {
            "blocks" => push_blocks(&mut file, parse(seed), rule, &indices(view)),
            _ => push_values(&mut file, dtype, &values(parse(seed), rule, &indices(view))),
        }
    }
    file.extend(rest);
    assert_eq!(
        sha256(&file),
        checksum,
        "{} expands to other bytes than the reference ran on",
        path.display()
    );
    file
}

fn parse<T: FromStr<Err: Debug>>(word: &str) -> T {
    word.parse().unwrap()
}

fn indices(view: &str) -> Vec<usize> {
    let numbers = Vec::from_iter(view.split(' ').map(parse::<isize>));
    numbers[1..].as_chunks().0.iter().fold(vec![numbers[0] as usize], |starts, &[count, stride]| {
        let row = |start: usize| (0..count).map(move |at| start.wrapping_add_signed(at * stride));
        starts.into_iter().flat_map(row).collect()
    })
}

fn values(seed: u32, rule: &[&str], indices: &[usize]) -> Vec<f32> {
    let (centre, spread): (f32, f32) = (parse(rule[0]), parse(rule[1]));
    let noise = indices.iter().map(|&index| uniform(seed, index));
    let steps = |(noise, index): (f32, &usize)| {
        let is_peak = index % BLOCK == index / BLOCK % BLOCK;
        f32::from((127.0 * if is_peak { noise.signum() } else { noise }).round() as i8)
    };
    match rule[2] {
        "F32" => noise.map(|noise| centre + spread * noise).collect(),
        "BF16" => noise.map(|noise| bf16::from_f32(centre + spread * noise).to_f32()).collect(),
        "steps" => noise.zip(indices).map(steps).map(|steps| centre + spread * steps).collect(),
        other => panic!("a recipe has the unknown rounding {other}"),
    }
}

fn push_values(file: &mut Vec<u8>, dtype: &str, values: &[f32]) {
    match dtype {
        "F32" => file.extend(values.iter().flat_map(|value| value.to_le_bytes())),
        "F16" => file.extend(values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes())),
        "BF16" => file.extend(values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes())),
        "Q8_0" => {
            for block in values.chunks(BLOCK) {
                let scale = block.iter().fold(0.0, |largest, value| value.abs().max(largest)) / 127.0;
                file.extend(f16::from_f32(scale).to_le_bytes());
                file.extend(block.iter().map(|value| (value * scale.recip()).round() as i8 as u8));
            }
        }
        other => panic!("a recipe has the unknown type {other}"),
    }
}

fn push_blocks(file: &mut Vec<u8>, seed: u32, rule: &[&str], indices: &[usize]) {
    let block_bytes: usize = parse(rule[0]);
    let scales: Vec<(usize, f32)> =
        rule[1..].chunks(2).map(|pair| (parse(pair[0]), parse(pair[1]))).collect();
    for &index in indices {
        let bytes = (0..block_bytes).map(|at| (hash(seed, index * block_bytes + at) >> 24) as u8);
        let start = file.len();
        // No quantiser writes -128 in Q8_0.
        file.extend(bytes.map(|byte| if byte == 0x80 { 0 } else { byte }));
        for &(position, scale) in &scales {
            let scale = f16::from_f32((1.0 + 0.25 * uniform(!seed, index)) * scale);
            file[start + position..][..2].copy_from_slice(&scale.to_le_bytes());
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
