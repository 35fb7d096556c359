use std::fs;
use std::time::Instant;

use pewter_formats::Checkpoint;
use pewter_formats::gguf::{Gguf, Header, Prefix, SplitName, Strings, Value, is_gguf};
use pewter_testing::fixture;
use tempfile::{NamedTempFile, TempDir};

use crate::draft::Draft;
use crate::writer::{Writer, array, parse, string};
use crate::{assert_refused, folder_with};

const SPLIT: [&str; 3] =
    ["gguf/qwen2-00001-of-00003.gguf", "gguf/qwen2-00002-of-00003.gguf", "gguf/qwen2-00003-of-00003.gguf"];

fn saved(writer: &Writer) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, writer.bytes()).unwrap();
    file
}

#[test]
fn every_value_type_is_read() {
    let cases = [
        (0, vec![200], Value::Integer(200)),
        (1, vec![0xff], Value::Integer(-1)),
        (2, vec![1, 0x80], Value::Integer(32769)),
        (3, vec![0, 0x80], Value::Integer(-32768)),
        (4, vec![0xff; 4], Value::Integer(u32::MAX.into())),
        (5, vec![0xff; 4], Value::Integer(-1)),
        (6, 1.5f32.to_le_bytes().into(), Value::Float(1.5)),
        (7, vec![1], Value::Bool(true)),
        (8, string("和"), Value::String("和".into())),
        (9, array(1, 2, &[1, 0xfe]), Value::Integers(vec![1, -2])),
        (9, array(6, 1, &2f32.to_le_bytes()), Value::Floats(vec![2.0])),
        (9, array(7, 2, &[0, 1]), Value::Bools(vec![false, true])),
        (9, array(8, 2, &[string(""), string("é")].concat()), Value::Strings(Strings::from_iter(["", "é"]))),
        (9, array(9, 1, &array(0, 1, &[7])), Value::Arrays(vec![Value::Integers(vec![7])])),
        (10, vec![0xff; 8], Value::Integer(u64::MAX.into())),
        (11, vec![0xff; 8], Value::Integer(-1)),
        (12, 0.1f64.to_le_bytes().into(), Value::Float(0.1)),
    ];
    for version in [2, 3] {
        for (kind, bytes, expected) in &cases {
            let mut writer = Writer::new().value("key", *kind, bytes).u32("next", 5);
            writer.version = version;
            let metadata = writer.header().unwrap().metadata;
            assert_eq!(metadata.value("key"), Some(expected));
            assert_eq!(metadata.require::<u32>("next").unwrap(), 5);
        }
    }
}

#[test]
fn getters_name_the_key_and_the_file() {
    let metadata =
        Writer::new().text("a.name", "x").value("a.size", 5, &[0xff; 4]).header().unwrap().metadata;
    assert_eq!(metadata.get::<u32>("a.absent").unwrap(), None);
    assert_refused(metadata.require::<u32>("a.absent"), &["test.gguf", "a.absent"]);
    assert_refused(
        metadata.get::<f32>("a.name"),
        &["test.gguf", "a.name should be a number but is a string"],
    );
    assert_refused(metadata.get::<usize>("a.size"), &["a.size", "is -1"]);
}

#[test]
fn a_file_is_known_by_its_magic_and_may_set_its_alignment() {
    let mut writer = Writer::new().u32("general.alignment", 256);
    writer.alignment = 256;
    let values: Vec<u8> = (1..=6).flat_map(|n| (n as f32).to_le_bytes()).collect();
    let file = saved(&writer.tensor("first", &[1], 0, &[0; 4]).tensor("second", &[3, 2], 0, &values));
    assert!(
        is_gguf(file.path()) && !is_gguf(&fixture("llama/model.safetensors")) && !is_gguf(&fixture("llama"))
    );
    let weight = Gguf::open(file.path()).unwrap().tensors.weight("second").unwrap().unwrap();
    assert_eq!((weight.dims(), weight.bytes()), (&[2, 3][..], &values[..]));
    assert_eq!(weight.to_f32().unwrap(), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
    assert_refused(Gguf::open(&fixture("llama/model.safetensors")), &["not a GGUF file", "folder"]);
}

#[test]
fn other_versions_and_byte_orders_are_refused_by_name() {
    for (version, expected) in [(3u32.swap_bytes(), "big-endian"), (1, "version 1"), (4, "version 4")] {
        let mut writer = Writer::new();
        writer.version = version;
        assert_refused(writer.header(), &[expected]);
    }
    assert_refused(parse(b"tjgg\x03\0\0\0"), &["old GGML format"]);
}

#[test]
fn impossible_headers_are_refused() {
    let new = Writer::new;
    let nested = (0..100).fold(array(0, 0, &[]), |inner, _| array(9, 1, &inner));
    let data = new().tensor("a", &[16], 0, &[0; 64]);
    for (writer, expected) in [
        (new().value("k", 8, &u64::MAX.to_le_bytes()), "truncated"),
        (new().value("k", 9, &array(8, 1 << 60, &[])), "truncated"),
        (new().value("k", 9, &array(10, u64::MAX, &[])), "truncated"),
        (new().value("k", 9, &nested), "nests"),
        (new().value("k", 13, &[]), "unknown value type 13"),
        (new().u32("general.alignment", 0), "power of two"),
        (new().entry("t", &[1; 9], 0, 0), "9 dimensions"),
        (new().entry("t", &[1 << 40, 1 << 40], 0, 0), "cannot have the shape"),
        (new().entry("t", &[33], 8, 0), "Q8_0 cannot have the shape [33]"),
        (new().entry("t", &[8], 0, u64::MAX - 31), "truncated"),
        (data.clone().entry("b", &[8], 0, 32), "overlaps"),
        (data.clone().entry("b", &[1], 0, 65), "misaligned"),
    ] {
        assert_refused(writer.header(), &["test.gguf", expected]);
    }
    assert_refused(Gguf::open(saved(&data.tensor("a", &[1], 0, &[0; 4])).path()), &["tensor a occurs twice"]);
}

#[test]
fn an_unsupported_block_type_can_be_inspected_but_not_run() {
    for (kind, name) in [(35, "TQ2_0"), (99, "type 99")] {
        let file = saved(&Writer::model("llama").tensor("blk.0.ffn_up.weight", &[256, 1], kind, &[0; 66]));
        let checkpoint = Checkpoint::open(file.path()).unwrap();
        assert_eq!(checkpoint.architecture().unwrap(), "llama");
        assert_eq!(checkpoint.summary().bytes_by_type[1].0, name);
        let expected = [name, "blk.0.ffn_up.weight", "Q4_K", "IQ4_XS"];
        assert_refused(checkpoint.weights_as_named().get("blk.0.ffn_up.weight", &[1, 256]), &expected);
    }
}

#[test]
fn a_prefix_asks_for_more_until_it_holds_the_header() {
    let bytes = fs::read(fixture("gguf/llama.gguf")).unwrap();
    let (size, whole) = (bytes.len() as u64, parse(&bytes).unwrap());
    let mut len = 0;
    let header = loop {
        match Header::parse_prefix("remote.gguf", &bytes[..len], size).unwrap() {
            Prefix::Complete(header) => break header,
            Prefix::NeedMore { at_least } => {
                assert!(at_least as usize > len);
                len = at_least as usize;
            }
        }
    };
    assert!(len as u64 <= whole.tensors[0].offset);
    assert_eq!(header.tensors, whole.tensors);
    assert!(matches!(Header::parse_prefix("remote.gguf", &bytes[..len], u64::MAX), Ok(Prefix::Complete(_))));
}

#[test]
fn a_split_model_opens_from_any_file_or_its_folder() {
    let expected = Draft::of("qwen2").tensors;
    let parameters: usize = expected.values().map(|tensor| tensor.shape.iter().product::<usize>()).sum();
    let folder = folder_with(&SPLIT);
    for path in SPLIT.map(fixture).into_iter().chain([folder.path().into()]) {
        let checkpoint = Checkpoint::open(&path).unwrap();
        let summary = checkpoint.summary();
        assert_eq!((summary.tensors, summary.files.len()), (expected.len(), 3));
        assert_eq!(summary.parameters, parameters as u64);
        assert_eq!(
            checkpoint.gguf().unwrap().metadata().require::<usize>("qwen2.embedding_length").unwrap(),
            128
        );
    }
}

#[test]
fn a_missing_renamed_or_misplaced_sibling_is_named() {
    let folder = folder_with(&[SPLIT[0], SPLIT[2]]);
    let path = |number: usize| folder.path().join(format!("qwen2-0000{number}-of-00003.gguf"));
    assert_refused(Gguf::open(&path(3)), &["qwen2-00002-of-00003.gguf is missing"]);
    fs::copy(path(3), path(2)).unwrap();
    assert_refused(Gguf::open(&path(1)), &["qwen2-00002-of-00003.gguf", "not file 2 of 3"]);
    fs::rename(path(1), folder.path().join("qwen2.gguf")).unwrap();
    assert_refused(Gguf::open(&folder.path().join("qwen2.gguf")), &["one of 3 files", "-00001-of-00003"]);
}

#[test]
fn split_names_are_parsed_from_their_end() {
    let name = SplitName::parse("best-of-n-00002-of-00012.gguf").unwrap();
    assert_eq!((name.stem, name.number, name.count), ("best-of-n", 2, 12));
    assert_eq!(name.sibling(12), "best-of-n-00012-of-00012.gguf");
    for name in ["best-of-n.gguf", "a-1-of-2.gguf", "a-+0001-of-00002.gguf", "a-00001-of-0000é"] {
        assert_eq!(SplitName::parse(name), None);
    }
}

#[test]
fn a_folder_must_hold_one_model() {
    let folder = folder_with(&["gguf/llama.gguf", "llama/config.json"]);
    for stray in ["mmproj-F16.gguf", "._llama.gguf", "model.safetensors.index.json"] {
        fs::write(folder.path().join(stray), "not read").unwrap();
    }
    assert_eq!(Checkpoint::open(folder.path()).unwrap().path(), folder.path().join("llama.gguf"));
    assert_refused(
        Checkpoint::open(&fixture("gguf")),
        &["several GGUF models", "llama.gguf", "llama-mixed.gguf"],
    );
    assert_refused(Checkpoint::open(TempDir::new().unwrap().path()), &["holds no weights"]);
}

#[test]
fn the_sizes_of_blocks_account_for_a_file_of_many_types() {
    let summary = Gguf::open(&fixture("gguf/llama-mixed.gguf")).unwrap().tensors.summary();
    assert!(summary.bytes_by_type.len() > 12, "{summary:?}");
    // With the sizes of all blocks right, only the header and padding are left over.
    let (stored, size) =
        (summary.bytes_by_type.iter().map(|(_, bytes)| bytes).sum::<u64>(), summary.files[0].1);
    assert!(size - stored < 10_000, "{stored} of {size}");
}

#[test]
fn a_real_vocabulary_opens_without_weights() {
    let Some(path) = pewter_testing::data("vocab/ggml-vocab-qwen2.gguf") else { return };
    let start = Instant::now();
    let checkpoint = Checkpoint::open(&path).unwrap();
    println!("opened in {:?}", start.elapsed());
    let tokens: &Strings = checkpoint.gguf().unwrap().metadata().require("tokenizer.ggml.tokens").unwrap();
    assert_eq!((tokens.len(), tokens.get(151_645), tokens.get(151_936)), (151_936, Some("<|im_end|>"), None));
    assert_eq!(checkpoint.generation_defaults().unwrap().end_tokens, [151_643, 151_645]);
}

#[test]
fn a_count_that_a_large_file_has_bytes_for_is_still_bounded() {
    let new = Writer::new;
    for (writer, expected) in [
        (new().value("k", 8, &(1u64 << 30).to_le_bytes()), "over 134217728 bytes"),
        (new().value("k", 9, &array(0, 9 << 20, &[])), "over 8388608 items"),
        (new().value("k", 9, &array(9, 1 << 18, &[])), "over 131072 keys, lists and tensors"),
        (new().u32(&"k".repeat(1 << 16), 0), "over 65535 bytes in a name"),
    ] {
        let mut start = writer.bytes();
        start.resize(10 << 20, 0);
        assert_refused(Header::parse_prefix("test.gguf", &start, 8 << 30), &["test.gguf", expected]);
    }
}
