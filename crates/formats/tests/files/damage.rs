//! What failed downloads leave behind.

use std::fs;

use pewter_formats::{Checkpoint, Result, read_json, read_text};
use pewter_testing::fixture;

use crate::writer::parse;
use crate::{assert_refused, folder_with};

const WEIGHTS: [&str; 2] = ["llama/model.safetensors", "gguf/llama.gguf"];
const POINTER: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:0123abcd\nsize 269060552\n";
const PAGE: &str = "\n<!DOCTYPE html>\n<html><body>Sign in</body></html>";

/// Opens a folder in which `bytes` stand in for the fixture `original`.
fn open_with(original: &str, bytes: &[u8]) -> Result<()> {
    let folder = folder_with(&["llama/config.json"]);
    fs::write(folder.path().join(fixture(original).file_name().unwrap()), bytes).unwrap();
    Checkpoint::open(folder.path()).map(drop)
}

#[test]
fn stand_ins_for_weights_are_told_apart() {
    for original in WEIGHTS {
        let name = original.split_once('/').unwrap().1;
        let pointer = format!("Git LFS pointer of {} bytes", POINTER.len());
        assert_refused(
            open_with(original, POINTER.as_bytes()),
            &[name, &pointer, "269060552", "git lfs pull"],
        );
        let page = format!("HTML page of {} bytes", PAGE.len());
        assert_refused(open_with(original, PAGE.as_bytes()), &[name, &page]);
        assert_refused(open_with(original, b""), &[name, "is empty"]);
        assert_refused(open_with(original, b"Entry not found"), &[name, "is not a"]);
    }
}

#[test]
fn a_truncated_file_gives_both_sizes() {
    for original in WEIGHTS {
        let bytes = fs::read(fixture(original)).unwrap();
        for len in [bytes.len() / 2, bytes.len() - 1] {
            let sizes = format!("should have {} bytes but has {len}", bytes.len());
            assert_refused(open_with(original, &bytes[..len]), &["is truncated", &sizes]);
        }
        for len in [1, 7, 8, 30, 1000] {
            assert_refused(open_with(original, &bytes[..len]), &["is truncated", &format!("but has {len};")]);
        }
    }
}

#[test]
fn a_gguf_cut_anywhere_in_its_header_is_truncated() {
    let bytes = fs::read(fixture("gguf/llama.gguf")).unwrap();
    let data_start = parse(&bytes).unwrap().tensors[0].offset as usize;
    for len in 1..=data_start {
        assert_refused(parse(&bytes[..len]), &["is truncated"]);
    }
}

#[test]
fn damaged_text_files_are_told_apart() {
    let folder = folder_with(&[]);
    let path = folder.path().join("tokenizer.json");
    for (bytes, expected) in [
        (POINTER.as_bytes(), "Git LFS pointer"),
        (PAGE.as_bytes(), "HTML page"),
        (b"", "is empty"),
        (b"{\"a\": [1,", "is truncated"),
        (b"{\"a\": 1,}", "not valid JSON"),
        (b"\xff\xfe{\0}\0", "is UTF-16"),
        (b"{\0}\0", "is UTF-16"),
        (b"{\"\xe9\": 1}", "not UTF-8 text (see byte 2)"),
        (format!("[{}0]", "0,".repeat(1 << 20)).as_bytes(), "over 1048576 JSON values"),
    ] {
        fs::write(&path, bytes).unwrap();
        assert_refused(read_json(&path), &["tokenizer.json", expected]);
    }
    let commas = format!("\"{}", ",".repeat(2 << 20));
    fs::write(&path, serde_json::json!(commas).to_string()).unwrap();
    assert!(read_json(&path).unwrap() == commas);
    fs::File::create(&path).unwrap().set_len(129 << 20).unwrap();
    assert_refused(read_text(&path), &["over 128 MiB"]);
    #[cfg(unix)]
    assert_refused(read_json("/dev/zero".as_ref()), &["not a regular file"]);
    assert_refused(read_text(folder.path()), &["is a folder"]);
}
