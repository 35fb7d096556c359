//! Pictures and sound through `generate`, `chat` and the library, against `tools/reference/oracle_replies.py`.

use pewter::{ErrorKind, LoadOptions, Message, Request};
use pewter_testing::fixture;
use serde_json::{Value, json};

use crate::chat::said;
use crate::support::{Home, Ran, Run, ids};

const GREEDY: &str = "--device cpu -t 1 --temp 0";

/// One message of the user, and how transformers starts its reply.
struct Case {
    model: String,
    /// Each with `image` or `audio`.
    files: Vec<(&'static str, String)>,
    question: String,
    prompt_tokens: usize,
    tokens: Vec<u32>,
}

fn cases() -> Vec<Case> {
    let cases: Vec<Value> = serde_json::from_slice(&bytes("replies.json")).unwrap();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let file = |name: String| (if name.ends_with(".png") { "image" } else { "audio" }, name);
    let case = |case: &Value| Case {
        model: text(&case["model"]),
        files: case["files"].as_array().unwrap().iter().map(text).map(file).collect(),
        question: text(&case["question"]),
        prompt_tokens: case["prompt_tokens"].as_u64().unwrap() as usize,
        tokens: ids(&case["tokens"]),
    };
    cases.iter().map(case).collect()
}

fn bytes(name: &str) -> Vec<u8> {
    std::fs::read(fixture("attachments").join(name)).unwrap()
}

fn home() -> Home {
    let home = Home::new();
    ["rings.png", "stripes.png", "chirp.wav"].into_iter().for_each(|name| home.write(name, bytes(name)));
    home
}

fn run(home: &Home, model: &str, arguments: &str, input: &str) -> Ran {
    home.pewter(&format!("{arguments} {GREEDY}"))
        .arg("-m")
        .arg(fixture(model))
        .run_with_input(input.as_bytes())
}

impl Case {
    fn generate(&self, home: &Home, model: &str) -> Value {
        let files = String::from_iter(self.files.iter().map(|(kind, name)| format!(" --{kind} {name}")));
        run(home, model, &format!("generate --json -n {}{files}", self.tokens.len()), &self.question).json()
    }

    #[track_caller]
    fn check(&self, result: &Value) {
        let found = (ids(&result["tokens"]), &result["prompt_tokens"]);
        assert_eq!(
            found,
            (self.tokens.clone(), &self.prompt_tokens.into()),
            "{} {:?}",
            self.model,
            self.files
        );
    }
}

#[test]
fn generate_replies_as_transformers_does_from_either_format() {
    let home = home();
    for case in cases() {
        case.check(&case.generate(&home, &case.model));
        // The small processor's settings are not the published ones, which an mmproj file implies.
        let (source, converted) = (fixture(&case.model), fixture("gguf").join(&case.model));
        let settings = ["preprocessor_config.json", "processor_config.json"].map(|name| source.join(name));
        let (folder, files) = (tempfile::tempdir().unwrap(), converted.read_dir().unwrap());
        for file in files.map(|entry| entry.unwrap().path()).chain(settings).filter(|file| file.exists()) {
            std::fs::copy(&file, folder.path().join(file.file_name().unwrap())).unwrap();
        }
        case.check(&case.generate(&home, folder.path().to_str().unwrap()));
    }
}

#[test]
fn a_batch_takes_files_from_options_fields_and_parts() {
    let (home, case) = (home(), &cases()[2]);
    assert_eq!(case.files, [("image", "stripes.png".into()), ("image", "rings.png".into())]);
    let parts = json!([{"type": "image", "path": "rings.png"}, {"type": "text", "text": case.question}]);
    let lines = [
        json!({"prompt": case.question, "image": "rings.png"}),
        json!({"messages": [{"role": "user", "content": case.question}], "image": ["rings.png"]}),
        json!({"messages": [{"role": "user", "content": parts}]}),
        json!({"prompt": "a", "image": "absent.png"}),
        json!({"messages": [{"role": "user", "content": [{"type": "image"}]}]}),
        json!({"prompt": "a", "audio": "chirp.wav"}),
    ];
    let arguments = format!("generate --batch - --image stripes.png -n {}", case.tokens.len());
    let ran = run(&home, &case.model, &arguments, &lines.map(|line| format!("{line}\n")).concat());
    let results = Vec::from_iter(ran.stdout.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    assert_eq!((ran.status, results.len()), (Some(1), 6), "{ran:?}");
    results[..3].iter().for_each(|result| case.check(result));
    for (result, fault) in
        results[3..].iter().zip(["cannot read absent.png", "has no path", "takes no recordings"])
    {
        assert!(result["error"].as_str().unwrap().contains(fault), "{result}");
    }
}

#[test]
fn a_recording_can_be_the_whole_prompt_and_wrong_files_are_named() {
    let home = home();
    home.write("notes.png", "not a picture");
    run(&home, "gemma4", "generate -n 1 --audio chirp.wav", "").ok();
    for (model, option, fault) in [
        ("llama", "--image rings.png", "takes no pictures"),
        ("gemma4", "--image absent.png", "cannot read absent.png"),
        ("gemma4", "--image .", "cannot read ."),
        ("gemma4", "--image notes.png", "notes.png"),
        ("gemma4", "--audio rings.png", "rings.png"),
    ] {
        home.pewter(&format!("generate hi {option} {GREEDY} -m")).arg(fixture(model)).fails(1, fault);
    }
    // Spelled in a message, a placeholder is text.
    run(&home, "gemma4", "generate -n 1 --image rings.png <|image|>", "").ok();
}

#[test]
fn a_chat_keeps_its_attachments_through_saving() {
    let (home, case) = (home(), cases().pop().unwrap());
    assert_eq!(case.files, [("audio", "chirp.wav".into()), ("image", "rings.png".into())]);
    let chat = |model, input: &str| run(&home, model, &format!("chat -n {}", case.tokens.len()), input);
    let attach = "/image stripes.png\n/audio ~/chirp.wav\n/image -\n/image 'rings.png'";
    let ran = chat("gemma4", &format!("{attach}\n{}\n/save a\nMore\n/save b\n", case.question)).ok();
    ran.says("Took back stripes.png").says(&format!("Read {} tokens", case.prompt_tokens));
    assert_eq!(said(&home, "a", "assistant"), [case.generate(&home, "gemma4")["text"].as_str().unwrap()]);

    ["rings.png", "chirp.wav"].into_iter().for_each(|name| std::fs::remove_file(home.path(name)).unwrap());
    chat("gemma4", "/load a\nMore\n/save c\n").ok();
    let read = |name| std::fs::read_to_string(home.path(name)).unwrap();
    assert!(read("b").contains("\"version\": 2") && read("c") == read("b"));
    chat("llama", "/load a\n/save d\n").says("takes no recordings").says("Saved 0 turns");
    home.write("e", read("a").replacen("\"data\": \"", "\"data\": \"!", 1));
    chat("gemma4", "/load e\n").says("message 1 has an unreadable attachment");
}

#[test]
fn a_chat_of_version_2_loads_and_is_saved_as_it_was() {
    let (home, sample) = (Home::new(), std::fs::read_to_string(fixture("chat-v2.json")).unwrap());
    home.write("v2", &sample);
    run(&home, "qwen3_5", "chat", "/load v2\n/save a\n").ok().says("Loaded 1 turn");
    assert_eq!(std::fs::read_to_string(home.path("a")).unwrap(), sample.replace("\r\n", "\n"));
}

#[cfg(unix)]
#[test]
fn a_chat_takes_paths_as_terminals_drop_them() {
    let home = home();
    let names = ["my cat.png", "it's (1).png", "at 9\u{202f}AM.png"];
    names.into_iter().for_each(|name| home.write(name, bytes("rings.png")));
    home.write("notes.png", "not a picture");
    let input = "/image my cat.png\n/image it's (1).png\n/image it\\'s\\ \\(1\\).png at\\ 9\u{202f}AM.png \n\
                 /image 'it'\\''s (1).png' \"~/my cat.png\"\n/image rings.png notes.png\n/image\n/audio chirp.wav\n";
    let ran =
        run(&home, "qwen3_5", "chat", input).says("3 of the entries failed").says("takes no recordings");
    let count = |name| ran.stderr.matches(&format!("{name} goes with the next message")).count();
    assert_eq!((names.map(count), count("rings.png")), ([2, 3, 1], 0), "{ran:?}");
    ran.says("the chat ended without my cat.png");
}

#[test]
fn the_library_replies_as_transformers_does() {
    let load = |name: &str| LoadOptions::new().device("cpu").threads(1).load(fixture(name)).unwrap();
    for case in cases() {
        let model = load(&case.model);
        assert_eq!((model.takes_images(), model.takes_audio()), (true, case.model == "gemma4"));
        let (mut message, mut request) = (Message::user(&case.question), Request::new(&case.question));
        for (kind, name) in &case.files {
            (message, request) = match *kind {
                "image" => (message.image(bytes(name)), request.image(bytes(name))),
                _ => (message.audio(bytes(name)), request.audio(bytes(name))),
            };
        }
        for request in [request, Request::chat([message])] {
            let mut reply = model.generate(&request.temperature(0.0).max_tokens(case.tokens.len())).unwrap();
            reply.text().unwrap();
            case.check(&json!({"tokens": reply.tokens(), "prompt_tokens": reply.prompt_tokens()}));
        }
    }
    let model = load("qwen3_5");
    let in_system = Request::chat([Message::system("a").image(bytes("rings.png")), Message::user("b")]);
    let in_user = Request::chat([Message::system("a"), Message::user("b").image(bytes("rings.png"))]);
    let [moved, placed] =
        [in_system, in_user].map(|request| model.generate(&request).unwrap().prompt_tokens());
    assert_eq!(moved, placed);
    let error = model.generate(&Request::new("a").image(bytes("rings.png")).image(b"none")).unwrap_err();
    assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains("attachment 2"), "{error}");
}
