//! JSON Schemas, through the command and the library.

use pewter::{ErrorKind, LoadOptions, Message, Request};
use serde_json::Value;

use crate::support::{Home, Run, llama};

const PAIR: &str = r#"{"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}"#;

#[track_caller]
fn assert_pair(text: &str) {
    assert!(serde_json::from_str::<[bool; 2]>(text).is_ok(), "{text:?}");
}

#[test]
fn the_command_prints_json_that_fits() {
    let home = Home::new();
    home.write("pair.json", format!("\u{feff}{PAIR}\r\n"));
    assert_pair(&home.pewter("generate --device cpu -t 1 --schema pair.json hi").ok().stdout);
    let reply: Value = home.pewter("generate --device cpu -t 1 --schema pair.json --raw --json hi").json();
    assert_pair(reply["text"].as_str().unwrap());
    assert_eq!(reply["finish_reason"], "stop");
}

#[test]
fn a_schema_that_is_wrong_is_named() {
    let home = Home::new();
    home.write("pair.json", PAIR);
    home.write("broken.json", "{");
    home.write("linked.json", r#"{"$ref": "pair.json"}"#);
    for (file, message) in [
        ("missing.json", "cannot read missing.json"),
        ("broken.json", "broken.json: the schema is not valid JSON"),
        ("linked.json", "a $ref can only be a path in the same schema"),
    ] {
        home.pewter(&format!("generate --device cpu hi --schema {file}")).fails(1, message);
    }
    home.pewter("generate --schema - -f -").fails(2, "standard input can be read once");
}

#[test]
fn the_library_takes_a_schema_and_counts_cached_tokens() {
    let model = LoadOptions::new().device("cpu").threads(1).load(llama()).unwrap();
    let request = Request::new("0123456789".repeat(14)).json_schema(PAIR);
    for cached in [0, 128] {
        let mut reply = model.generate(&request).unwrap();
        assert_pair(&reply.text().unwrap());
        assert_eq!(reply.cached_tokens(), cached);
    }
    for schema in ["{", r#"{"type": "text"}"#] {
        assert_eq!(
            model.generate(&request.clone().json_schema(schema)).unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
    }

    // A last message of the assistant is a whole turn, which JSON need not go on from.
    let request = Request::chat([Message::user("Hi"), Message::assistant("Hello")]).json_schema(PAIR);
    assert_pair(&model.generate(&request).unwrap().text().unwrap());
}
