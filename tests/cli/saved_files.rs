//! Each kind of text file that a command reads, as editors and shells save it.

use std::fs::{self, File};

use pewter_testing::{fixture, image_model};

use crate::support::{Home, Run};

const GENERATE: &str = "generate --device cpu -t 1 --temp 0 -n 6";
const CHAT: &str = "chat --device cpu -t 1 --temp 0 -n 4";
const EMBED: &str = "embed --pooling mean --device cpu -t 1";

fn forms(text: &str) -> [(&'static str, Vec<u8>); 6] {
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    [
        ("UTF-16 LE", windows.encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("UTF-16 BE", windows.encode_utf16().flat_map(u16::to_be_bytes).collect()),
        ("BOM and CRLF", windows.into()),
        ("CR", text.replace('\n', "\r").into()),
        ("no final newline", text.trim_end().into()),
        ("blank lines", format!("{text}\n\n").into()),
    ]
}

#[test]
fn each_form_gives_the_same_result() {
    let home = Home::new();
    let saved = fs::read_to_string(fixture("chat-v1.json")).unwrap().replace('\r', "");
    let cases = [
        (format!("{GENERATE} -f FILE.TXT"), "café 🥫\nau lait\n", None),
        (format!("{GENERATE} hi --schema FILE.TXT"), "{\n\"const\": \"é\"\n}\n", None),
        (format!("{GENERATE} --batch FILE.TXT"), "{\"prompt\": \"é\"}\n{\"prompt\": \"b\"}\n", None),
        (
            "tokenize --chat -f FILE.TXT".into(),
            "{\"messages\":\n[{\"role\": \"user\", \"content\": \"é\"}]}\n",
            None,
        ),
        (format!("{EMBED} -f FILE.TXT"), "café\nau lait\n", None),
        (CHAT.into(), "café\nau lait\n", None),
        (CHAT.into(), &saved, Some("/load FILE.TXT\nhi\n")),
    ];
    for (command, text, typed) in cases {
        let result = |bytes: &[u8]| {
            home.write("FILE.TXT", bytes);
            let piped = typed.map_or(if command == CHAT { bytes } else { b"" }, str::as_bytes);
            let printed = home.pewter(&command).run_with_input(piped).ok().stdout;
            Vec::from_iter(printed.lines().map(|line| line.split("\"timings\"").next().unwrap().to_owned()))
        };
        let expected = result(text.as_bytes());
        assert!(!expected.is_empty(), "{command}");
        // A blank line has a vector of its own.
        for (form, bytes) in forms(text).iter().take(if command.starts_with(EMBED) { 5 } else { 6 }) {
            assert_eq!(result(bytes), expected, "{command} with {form}");
        }
    }
}

#[test]
fn lines_end_at_newlines_where_a_file_has_any() {
    let home = Home::new();
    let embed = |input: &str| home.pewter(EMBED).run_with_input(input.as_bytes()).ok().stdout;
    assert_eq!(embed("a\rb\nc\rd").lines().count(), 2);
    assert_eq!(embed("\u{feff}a\n\u{feff}b\n"), embed("a\nb\n"));
}

#[test]
fn a_file_past_its_limit_is_refused_by_name() {
    let home = Home::new();
    File::create(home.path("huge")).unwrap().set_len((1 << 30) + 1).unwrap();
    for (command, message) in [
        (format!("{GENERATE} -f huge"), "huge is larger than 16 MiB"),
        (format!("{GENERATE} hi --schema huge"), "huge is larger than 16 MiB"),
        (format!("{GENERATE} --batch huge"), "line 1 of huge is larger than 16 MiB"),
        (format!("{GENERATE} --image huge"), "huge is larger than 128 MiB"),
        (format!("{EMBED} -f huge"), "line 1 of huge is larger than 16 MiB"),
        ("tokenize -f huge".into(), "huge is larger than 1024 MiB"),
    ] {
        home.pewter(&command).fails(1, message);
    }
    home.pewter(GENERATE)
        .stdin(File::open(home.path("huge")).unwrap())
        .fails(1, "standard input is larger than 16 MiB");
    home.pewter(CHAT).run_with_input(b"/load huge\n").says("huge is larger than 256 MiB");
}

#[test]
fn extensions_may_be_in_upper_case() {
    let home = Home::new();
    for (from, to) in [
        (fixture("gguf/llama.gguf"), "MODEL.GGUF"),
        (fixture("sound/hello.flac"), "HELLO.FLAC"),
        (fixture("images/small.png"), "SMALL.PNG"),
        (image_model("esrgan-x2"), "X2.SAFETENSORS"),
    ] {
        fs::copy(from, home.path(to)).unwrap();
    }
    assert_eq!(home.pewter("info MODEL.GGUF --json").json()["runs"], true);
    home.pewter("upscale SMALL.PNG -m X2.SAFETENSORS -o OUT.JPG --device cpu -t 1").ok();
    assert!(fs::read(home.path("OUT.JPG")).unwrap().starts_with(b"\xff\xd8"));
    home.pewter("transcribe HELLO.FLAC -o OUT.VTT --device cpu -t 1 -m").arg(fixture("whisper")).ok();
    assert!(fs::read(home.path("OUT.VTT")).unwrap().starts_with(b"WEBVTT"));
}
