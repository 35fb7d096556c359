//! Templates, conversations and replies.

use std::fs;

use pewter_testing::fixture;
use pewter_text::{Chat, ChatTemplate, DIALECTS, Dialect, EncodeOptions, End, Expected, Parsed, ReplyParser, Tokenizer, Tool};
use serde_json::{Map, Value, json};

use crate::{Case, Cases};

const MODELS: [&str; 3] = ["gemma4", "idefics3", "qwen3_5"];
const CHATS: &str = include_str!("../../crates/text/src/tests/data/chats.json");
const SNIPPETS: &str = include_str!("../../crates/text/src/tests/data/snippets.json");
const REPLIES: [&str; 5] = [
    "[THINK]a[/THINK][TOOL_CALLS]f[CALL_ID]a1[ARGS]{'n': True,}[TOOL_CALLS][{\"name\": \"f\"}]```json\n{",
    "<think>a</think>So <tool_call>\n{\"name\": \"f\", \"arguments\": {\"n\": 1e3, \"s\": \"é\\n\"}}\n</tool_call>",
    "<tool_call><function=f><parameter=n>\n12\n</parameter><parameter=s>True</parameter></function></tool_call>",
    "<|channel>thought a<channel|><|tool_call>call:f{n:[1,None,{}],s:<|\"|>é<|\"|>,\"k\":\"v\"}<tool_call|>",
    "{\"name\": \"f\", \"parameters\": {\"n\": -1}}; {\"type\": \"function\", \"name\": \"f\", \"parameters\": \"{}\"}",
];

pub fn use_tokenizer(tokenizer: Tokenizer) {
    const TEXT: &str = " It's  12345 e\u{301}和🌊\r\n\t<s><|im_end|> the ";
    for parse_special in [false, true] {
        let Ok(tokens) = tokenizer.encode(TEXT, EncodeOptions { add_bos: true, parse_special }) else {
            return;
        };
        let mut all = tokens.iter().copied().chain(tokenizer.appended_token());
        assert!(all.all(|id| (id as usize) < tokenizer.vocabulary_size()));
        tokenizer.decode(&tokens);
    }
}

pub fn templates() -> Cases {
    let sources = MODELS.map(|model| fs::read(fixture(model).join("chat_template.jinja")).unwrap());
    let snippets = values(SNIPPETS).filter_map(|snippet| Some(snippet.as_str()?.into()));
    let tokenizer = Tokenizer::from_folder(&fixture("qwen3_5")).unwrap();
    let chats = values(CHATS).map(|chat| Chat::from_json(chat).unwrap());
    let chat = chats.max_by_key(|chat| (chat.tools.len(), chat.messages.len())).unwrap();
    let run = Box::new(move |source: &[u8]| {
        let template = ChatTemplate::new("it", &String::from_utf8_lossy(source));
        let _ = template.and_then(|template| template.render(&chat, &tokenizer));
    });
    [("template".into(), Case { seeds: sources.into_iter().chain(snippets).collect(), run })].into()
}

pub fn chats() -> Cases {
    let case = |model: &str| {
        let tokenizer = Tokenizer::from_folder(&fixture(model)).unwrap();
        let template = ChatTemplate::from_folder(&fixture(model)).unwrap();
        let run = Box::new(move |json: &[u8]| {
            let Ok(Ok(chat)) = serde_json::from_slice(json).map(Chat::from_json) else { return };
            let _ = Tool::list(&chat.tools);
            let _ = template.adapt(&chat, &tokenizer, |chat| template.encode_continuing(chat, &tokenizer));
        });
        (model.into(), Case { seeds: values(CHATS).map(|chat| chat.to_string().into()).collect(), run })
    };
    MODELS.map(case).into()
}

/// A reply gives the same text and calls whole as it does a character at a time.
pub fn calls() -> Cases {
    let case = |dialect: &'static Dialect| {
        let properties =
            json!({ "n": { "anyOf": [{ "type": "number" }, { "$ref": "#" }] }, "s": { "type": "string" } });
        let tools =
            Tool::list(&[json!({ "name": "f", "parameters": { "properties": properties } })]).unwrap();
        let expected = Expected { dialect, tools, ..Expected::default() };
        let run = Box::new(move |reply: &[u8]| {
            let reply = String::from_utf8_lossy(reply);
            let characters = reply.split_inclusive(|_| true);
            assert_eq!(parse(expected.clone(), [&*reply]), parse(expected.clone(), characters));
            let (reasoning, is_reasoning) = (Some(dialect.reasoning), reply.len().is_multiple_of(2));
            parse(Expected { reasoning, is_reasoning, ..expected.clone() }, reply.split_inclusive(['>', ']', ' ']));
        });
        (dialect.name.into(), Case { seeds: REPLIES.map(Vec::from).into(), run })
    };
    DIALECTS.map(case).into()
}

fn parse<'a>(expected: Expected, pieces: impl IntoIterator<Item = &'a str>) -> Vec<Parsed> {
    let mut parser = ReplyParser::new(expected);
    let mut parts = Vec::from_iter(pieces.into_iter().flat_map(|piece| parser.push(piece)));
    parts.extend(parser.finish(End::Finished));
    // How much of a broken call was streamed depends on the pieces.
    let parts = Parsed::joined(parts.into_iter().filter(|part| !matches!(part, Parsed::CallName(_) | Parsed::CallArguments(_))));
    for part in &parts {
        if let Parsed::Call(call) = part {
            serde_json::from_str::<Map<_, _>>(&call.arguments).expect("arguments are an object");
        }
    }
    parts
}

fn values(object: &str) -> impl Iterator<Item = Value> + use<> {
    serde_json::from_str::<Map<_, _>>(object).unwrap().into_values()
}
