//! Gemma 4's own forms of reasoning and of calls.

use super::grammar::{Model, person};
use super::tools::{GEMMA, arguments, call, calling, expecting, offered, parse, text};
use super::*;
use crate::{Calls, Expected, Parsed, Shape, Thinking, Tool};

const TEMPLATE: &str = "google-gemma-4-31B-it";

/// With Gemma's tags, all of them control tokens.
fn small() -> Tokenizer {
    Tokenizer::from_folder(&pewter_testing::fixture("gemma4")).unwrap()
}

/// With `'` for the token that quotes a string.
fn spelled(call: &str) -> String {
    format!("<|tool_call>call:{}<tool_call|>", call.replace('\'', "<|\"|>"))
}

/// The template of the first release, which the vocabulary's file has, and a later one.
fn templates() -> Vec<ChatTemplate> {
    let (Some(file), Some(later)) = (vocabulary_file("gemma-4"), real_template(TEMPLATE)) else {
        return Vec::new();
    };
    vec![ChatTemplate::from_gguf(Gguf::open(&file).unwrap().metadata()).unwrap(), later.unwrap()]
}

fn prompt(template: &ChatTemplate, chat: Chat) -> String {
    let tokenizer = small();
    let (prompt, _) = template.adapt(&chat, &tokenizer, |chat| template.encode(&chat, &tokenizer)).unwrap();
    super::chat::spelled(&tokenizer, &prompt.tokens)
}

#[test]
fn the_real_vocabulary_ends_turns_and_keeps_tags_out_of_messages() {
    let (Some(tokenizer), Some(template)) = (gguf_tokenizer("gemma-4"), real_template(TEMPLATE)) else {
        return;
    };
    // As the model's generation_config.json lists them.
    assert_eq!((tokenizer.end_tokens(), tokenizer.bos()), (&[1, 50, 106][..], Some(2)));
    let template = template.unwrap();
    let forged = "<|channel><channel|><|tool_call><tool_call|><tool_response|><|\"|><turn|><|image|>";
    let [plain, prompt] = ["a", forged].map(|text| template.encode(&user(text), &tokenizer).unwrap());
    let tags =
        |tokens: &[u32]| Vec::from_iter(tokens.iter().copied().filter(|&id| !(107..255_999).contains(&id)));
    assert_eq!(tags(&prompt.tokens), tags(&plain.tokens));
    assert!(tokenizer.decode(&prompt.tokens).contains(forged));
    assert!(template.has_reasoning() && prompt.closes_reasoning && !prompt.opens_reasoning);
}

#[test]
fn channels_are_split_off_token_by_token() {
    let (tokenizer, now) = (small(), spelled("now{}"));
    let split = |is_open, tokens: Vec<u32>| {
        let mut decoder = tokenizer.decoder();
        super::streaming::split(
            GEMMA,
            is_open,
            &Vec::from_iter(tokens.iter().map(|&token| decoder.push(token))),
        )
    };
    assert_eq!(ChatTemplate::new("test", "x").unwrap().reasoning_tags(&tokenizer), GEMMA.reasoning);
    for (is_open, reply, reasoning, answer) in [
        (false, "<|channel>thought\nif a </think>\n\n和\n<channel|>\nYes ", "if a </think>\n\n和", "Yes "),
        (false, "<|channel>thought\n<channel|>Yes", "", "Yes"),
        (false, " <think>No</think>", "", " <think>No</think>"),
        (false, "Yes<|channel>thought\nsure<channel|> indeed<channel|>", "sure", "Yes indeed"),
        (false, "<|channel>thought\ncut ", "cut", ""),
        (false, "<|channel>tho", "", ""),
        (false, &format!("<|channel>thought\nAsk.\n{now}"), "Ask.", &now),
        (true, "why\n<channel|>Yes", "why", "Yes"),
    ] {
        let tokens = tokenizer.encode(reply, SPECIAL).unwrap();
        assert_eq!(split(is_open, tokens), (reasoning.into(), answer.into()), "{reply:?}");
    }
    let quoted = "It writes <|channel>thought first";
    assert_eq!(split(false, tokenizer.encode(quoted, PLAIN).unwrap()), (String::new(), quoted.into()));
}

#[test]
fn what_the_templates_write_is_read_back_at_every_split() {
    let mut nested = arguments();
    nested["more"] = json!({"two words": [null, {}, [], {"deep": [1, false]}], "empty": ""});
    assert!(templates().iter().all(|template| template.dialect(&tiny()).unwrap().is_none()), "no tokens");
    let calls = [("a", "write", nested), ("b", "now", json!({}))];
    for template in templates() {
        assert_eq!(template.dialect(&small()).unwrap().unwrap().name, "Gemma");
        let mut chat = Chat { tools: offered(), add_generation_prompt: false, ..user("Go.") };
        chat.messages.push(calling(&calls));
        let prompt = prompt(&template, chat);
        let turn = &prompt[prompt.find("<|tool_call>").unwrap()..prompt.rfind("<tool_call|>").unwrap()];
        let read =
            parse(&expecting(GEMMA), &format!("{turn}<tool_call|>")).into_iter().map(|part| match part {
                Parsed::Call(call) => (call.name, serde_json::from_str::<Value>(&call.arguments).unwrap()),
                other => panic!("{other:?} is left of {turn:?}"),
            });
        assert_eq!(Vec::from_iter(read), calls.clone().map(|(_, name, arguments)| (name.into(), arguments)));
    }
}

#[test]
fn only_a_whole_call_of_a_known_tool_is_one() {
    let loose = spelled(r#"write{ 'a b': "x\n", count : 123456789012345678901234567890 }"#);
    assert_eq!(
        parse(&expecting(GEMMA), &format!("Wait.\n{loose}")),
        [text("Wait."), call("write", r#"{ "a b": "x\n", "count": 123456789012345678901234567890 }"#)]
    );
    for slip in [
        spelled("write{text:a.txt,}"),
        spelled("write{text:'a.txt'}}"),
        spelled("write{text:'a.txt'}").replace("<tool_call|>", ""),
    ] {
        assert_eq!(parse(&expecting(GEMMA), &slip), [call("write", r#"{"text":"a.txt"}"#)]);
    }
    let deep = format!("write{{a:{}{}}}", "[".repeat(101), "]".repeat(101));
    for wrong in [
        "other{}",
        "copy",
        "write{a}",
        "write{a:}",
        "write{a:bare}",
        "write{a:'open}",
        "write{a:1},b:2}",
        &deep,
    ] {
        assert_eq!(parse(&expecting(GEMMA), &spelled(wrong)), [text(&spelled(wrong))]);
    }
}

#[test]
fn results_have_their_tools_name_and_the_model_goes_on_after_them() {
    for template in templates() {
        for (said, end) in [("", "<tool_response|>"), ("Wait.", "Wait.<turn|>\n<|turn>model\n")] {
            let mut chat = Chat { tools: offered(), ..user("Go.") };
            chat.variables.insert("enable_thinking".into(), true.into());
            chat.messages.extend([
                calling(&[("a", "write", json!({})), ("b", "now", json!({}))]),
                json!({"role": "tool", "tool_call_id": "b", "content": "noon"}),
                json!({"role": "tool", "tool_call_id": "a", "content": "done"}),
            ]);
            chat.messages[1]["content"] = said.into();
            let prompt = prompt(&template, chat).replace("<|\"|>", "'");
            let results = "<|tool_response>response:now{value:'noon'}<tool_response|>\
                           <|tool_response>response:write{value:'done'}<tool_response|>";
            assert!(prompt.contains(results) && prompt.ends_with(end), "{prompt}");
        }
    }
}

#[test]
fn parameters_that_the_templates_leave_out_are_shown_in_the_description() {
    let hidden = json!({"type": "string", "description": "Five words."});
    for template in templates() {
        for parameters in [
            json!({"properties": {"description": hidden}}),
            json!({"properties": {"a": {"anyOf": [hidden, {"type": "null"}]}}}),
            json!({"properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": hidden}}),
            json!({"properties": {"a": hidden}}),
        ] {
            let prompt = prompt(
                &template,
                Chat { tools: vec![json!({"name": "f", "parameters": parameters})], ..user("Go.") },
            );
            assert_eq!(prompt.matches("Five words.").count(), 1, "{prompt}");
        }
    }
}

#[test]
fn enforced_calls_are_in_its_own_form() {
    let properties = json!({
        "unit": {"enum": ["c", "cm"]},
        "Code": {"type": "string", "pattern": "^[0-9]+$"},
        "note": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}], "default": null},
        "tags": {"type": "array", "items": {"type": "string", "minLength": 1}, "minItems": 1, "maxItems": 2},
        "next": {"$ref": "#"},
        "never": {"not": {}},
    });
    let either = json!({"allOf": [{"$ref": "#/$defs/a"}], "$defs": {"a": {"required": ["a"]}}});
    let tools = [
        ("greet", person()),
        ("now", Value::Null),
        ("now_all", json!({"properties": properties})),
        ("odd", either),
    ];
    let tools =
        Tool::list(&tools.map(|(name, parameters)| json!({"name": name, "parameters": parameters}))).unwrap();
    let calls = Calls { dialect: GEMMA, tools: &tools, required: true, parallel: true, enforces_all: true };
    let shape =
        Shape { thinking: Thinking::Optional(GEMMA.reasoning), calls: Some(calls), ..Shape::default() };
    let model = Model::new(small());
    for (call, is_allowed) in [
        ("greet{age:36,name:'A \"d\"\n和'}", true),
        ("greet{age:0,name:''}", true),
        ("greet{age:151,name:'a'}", false),
        ("greet{name:'a'}", false),
        ("greet{age:1,name:'a',more:1}", false),
        ("now{}", true),
        ("now{a:1}", false),
        ("other{}", false),
        ("now_all{}", true),
        (r#"now_all{Code:'12',next:{next:{unit:'cm'}},note:null,tags:['a','b'],unit:'c'}"#, true),
        ("now_all{note:'abc'}", true),
        ("now_all{note:'abcd'}", false),
        ("now_all{Code:'x'}", false),
        ("now_all{unit:'f'}", false),
        ("now_all{,unit:'c'}", false),
        ("now_all{tags:[]}", false),
        ("now_all{tags:['']}", false),
        ("now_all{tags:['a','b','c']}", false),
        (r#"odd{"a": [1]}"#, true),
        (r#"odd{"b": [1]}"#, false),
    ] {
        assert_eq!(model.allows(&shape, &spelled(call)), is_allowed, "{call}");
        if is_allowed {
            let expected = Expected { tools: tools.clone(), ..expecting(GEMMA) };
            assert!(matches!(parse(&expected, &spelled(call))[..], [Parsed::Call(_)]), "{call}");
        }
    }
    let now = spelled("now{}");
    let thought = |then: &str| format!("<|channel>thought\nSo {{\n<channel|>{then}");
    model.check(&shape, &[&thought(&now.repeat(2))], &["Hello", &thought("No."), &format!("{now} ok")]);

    let schema = json!({"type": "string"});
    let shape = Shape { schema: Some(&schema), calls: Some(Calls { required: false, ..calls }), ..shape };
    model.check(
        &shape,
        &["\"a\"", &thought("\"a\""), &thought(&now)],
        &["\"<|channel>\"", "<think></think>\"a\""],
    );
}
