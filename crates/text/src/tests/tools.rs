//! Calls as models write them, slips included.

use serde_json::{Value, json};

use crate::dialects::DIALECTS;
use crate::{Dialect, End, Expected, Parsed, ReplyParser, Tool, ToolCall};

pub const HERMES: &Dialect = DIALECTS[0];
pub const XML: &Dialect = DIALECTS[1];
pub const GEMMA: &Dialect = DIALECTS[2];
pub const LLAMA3: &Dialect = DIALECTS[3];
pub const MISTRAL: [&Dialect; 3] = [DIALECTS[4], DIALECTS[5], DIALECTS[6]];
pub const HARMONY: &Dialect = DIALECTS[7];
pub const GLM: &Dialect = DIALECTS[8];
pub const LFM: &Dialect = DIALECTS[9];
pub const GRANITE: &Dialect = DIALECTS[10];
pub const DEEPSEEK: &Dialect = DIALECTS[11];

pub fn offered() -> Vec<Value> {
    let properties = json!({
        "text": {"type": "string"},
        "code": {"type": "string"},
        "count": {"type": "number"},
        "force": {"type": "boolean"},
        "tags": {"type": "array", "items": {"type": "string"}},
    });
    let parameters = json!({"type": "object", "properties": properties});
    let path = json!({"type": "string"});
    let copy = json!({"properties": {"source": path, "target": path}, "required": ["source", "target"]});
    vec![
        json!({"type": "function", "function": {"name": "write", "description": "Takes notes", "parameters": parameters}}),
        json!({"type": "function", "function": {"name": "now"}}),
        json!({"type": "function", "function": {"name": "copy", "parameters": copy}}),
    ]
}

pub fn arguments() -> Value {
    let text = "和 \"}\n</tool_call> {\"name\": \\";
    json!({"text": text, "code": "12", "count": -1.5e-7, "force": true, "tags": ["a", "}"]})
}

/// As an OpenAI client sends it.
pub fn calling(calls: &[(&str, &str, Value)]) -> Value {
    let call = |(id, name, arguments): &(&str, &str, Value)| json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments.to_string()}});
    json!({"role": "assistant", "content": null, "tool_calls": Vec::from_iter(calls.iter().map(call))})
}

/// What the pieces are read as, without what is only streamed. That must add up to the calls.
#[track_caller]
pub fn read(expected: &Expected, pieces: &[&str], end: End) -> Vec<Parsed> {
    let mut parser = ReplyParser::new(expected.clone());
    let mut parts = Vec::from_iter(pieces.iter().flat_map(|piece| parser.push(piece)));
    parts.extend(parser.finish(end));
    let (mut kept, mut streamed) = (Vec::new(), None::<ToolCall>);
    for part in parts {
        assert_ne!(part, Parsed::Text(String::new()));
        match (part, streamed.take()) {
            (Parsed::CallName(name), None) => streamed = Some(ToolCall { name, arguments: String::new() }),
            (Parsed::CallArguments(more), Some(call)) => {
                streamed = Some(ToolCall { arguments: call.arguments + &more, ..call });
            }
            (Parsed::Call(call), streamed) => {
                assert!(streamed.is_none_or(|streamed| streamed == call), "{pieces:?}");
                kept.push(Parsed::Call(call));
            }
            (part @ (Parsed::CallName(_) | Parsed::CallArguments(_)), _) => {
                panic!("{part:?} is out of place")
            }
            (part, broken) => {
                assert!(broken.is_none_or(|call| serde_json::from_str::<Value>(&call.arguments).is_err()));
                kept.push(part);
            }
        }
    }
    Parsed::joined(kept)
}

/// What a whole reply is read as, which must be the same wherever it is split.
#[track_caller]
pub fn parse(expected: &Expected, text: &str) -> Vec<Parsed> {
    let run = |pieces: &[&str]| read(expected, pieces, End::Finished);
    let whole = run(&[text]);
    for (at, _) in text.char_indices() {
        assert_eq!(run(&[&text[..at], &text[at..]]), whole, "{text:?} split at {at}");
    }
    assert_eq!(run(&Vec::from_iter(text.split_inclusive(|_| true))), whole, "{text:?} by characters");
    whole
}

pub fn expecting(dialect: &'static Dialect) -> Expected {
    Expected { dialect, tools: Tool::list(&offered()).unwrap(), ..Expected::default() }
}

fn with_tool(dialect: &'static Dialect, parameters: Value) -> Expected {
    Expected {
        tools: Tool::list(&[json!({"name": "f", "parameters": parameters})]).unwrap(),
        ..expecting(dialect)
    }
}

pub fn text(text: &str) -> Parsed {
    Parsed::Text(text.into())
}

pub fn call(name: &str, arguments: &str) -> Parsed {
    Parsed::Call(ToolCall { name: name.into(), arguments: arguments.into() })
}

pub fn xml(name: &str, values: &[(&str, &str)]) -> String {
    let each = values.iter().map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n"));
    format!("<tool_call>\n<function={name}>\n{}</function>\n</tool_call>", String::from_iter(each))
}

const COPY: &str = r#"{"source": "x.txt", "target": "y.txt"}"#;

/// Each reply must be read as nothing but this one call.
#[track_caller]
fn assert_call(expected: &Expected, replies: &[impl AsRef<str>], name: &str, arguments: &str) {
    let value = |json: &str| serde_json::from_str::<Value>(json).unwrap();
    for reply in replies.iter().map(AsRef::as_ref) {
        match &parse(expected, reply)[..] {
            [Parsed::Call(call)] => {
                assert_eq!((&*call.name, value(&call.arguments)), (name, value(arguments)), "{reply:?}")
            }
            other => panic!("{reply:?} is read as {other:?}"),
        }
    }
}

#[track_caller]
fn assert_text(expected: &Expected, replies: &[impl AsRef<str>]) {
    replies.iter().for_each(|reply| assert_eq!(parse(expected, reply.as_ref()), [text(reply.as_ref())]));
}

#[test]
fn text_around_calls_stays_text() {
    let big = r#"{"count": 123456789012345678901234567890}"#;
    let tagged = format!(r#"<tool_call>{{"arguments": {big}, "name": "write"}}</tool_call>"#);
    let bare = r#"{"type": "function", "name": "now", "parameters": {}}"#;
    let now = || call("now", "{}");
    for (dialect, reply, expected) in [
        (HERMES, format!("If 1 < 2:\n{tagged}\n"), vec![text("If 1 < 2:"), call("write", big)]),
        (HERMES, format!("{tagged}\nDone. "), vec![call("write", big), text("\nDone. ")]),
        (HERMES, format!("<tool_call>{{ {tagged}"), vec![text("<tool_call>{"), call("write", big)]),
        (HERMES, format!("```\nls\n```\n{tagged}"), vec![text("```\nls\n```"), call("write", big)]),
        (HERMES, format!("I will look.\n```json\n{bare}\n```"), vec![text("I will look."), now()]),
        (HERMES, format!("<tool_call>\n{bare}\n{bare}\n</tool_call>"), vec![now(), now()]),
        (HERMES, format!("<tool_call>{bare}\n<tool_call>{bare}"), vec![now(), now()]),
        (
            XML,
            "Let me look.\n\n<function=now>\n</function>\n</tool_call>".into(),
            vec![text("Let me look."), now()],
        ),
        (LLAMA3, format!("Wait {{x}}. {bare}"), vec![text("Wait {x}."), now()]),
        (LLAMA3, format!("{bare}; {bare}\n"), vec![now(), now()]),
        (MISTRAL[0], format!("So.[TOOL_CALLS][{bare}, {bare}]"), vec![text("So."), now(), now()]),
        (MISTRAL[2], "[TOOL_CALLS]now[ARGS]{}[TOOL_CALLS]now{}".into(), vec![now(), now()]),
    ] {
        assert_eq!(parse(&expecting(dialect), &reply), expected);
    }
    let in_json = |dialect| Expected { schema: Some(json!({})), ..expecting(dialect) };
    assert_text(&in_json(LLAMA3), &[format!(r#"{{"example": {bare}}}"#)]);
    assert_text(&in_json(HERMES), &[bare]);
    assert_call(&in_json(LLAMA3), &[bare], "now", "{}");
}

#[test]
fn slips_in_json_are_mended() {
    let whole = format!(r#"{{"name": "copy", "arguments": {COPY}}}"#);
    let bodies = [
        whole[..whole.len() - 1].to_owned(),
        format!("{whole}}}"),
        format!("[{whole}]"),
        whole.replace('"', "'"),
        whole.replace("\"}", "\",}"),
        whole.replace("\"source\"", "source"),
        whole.replace("copy", "functions.Copy"),
        json!({"name": "copy", "arguments": COPY}).to_string(),
    ];
    for dialect in [HERMES, XML] {
        assert_call(
            &expecting(dialect),
            &bodies.each_ref().map(|body| format!("<tool_call>\n{body}\n</tool_call>")),
            "copy",
            COPY,
        );
        assert_call(
            &expecting(dialect),
            &bodies.each_ref().map(|body| format!("<tool_call>\n{body}\n")),
            "copy",
            COPY,
        );
    }
    for dialect in DIALECTS {
        let wrapped = [
            format!("```json\n{whole}\n```"),
            format!("```\n{whole}\n```\n"),
            format!("```json\n{whole}"),
            format!("<tools>\n{whole}\n</tools>"),
            format!("{whole}\n"),
        ];
        assert_call(&expecting(dialect), &wrapped, "copy", COPY);
    }
    assert_call(
        &expecting(HERMES),
        &[format!("```xml\n<tool_call>\n{whole}\n</tool_call>\n```")],
        "copy",
        COPY,
    );
    let loose = "<tool_call>{\"name\": \"write\", \"arguments\": {\"text\": \"a\n\\d \\' \\ud83c\\udf0a \\users\", \"force\": True}}";
    assert_call(&expecting(HERMES), &[loose], "write", r#"{"text": "a\n\\d ' 🌊 \\users", "force": true}"#);
}

#[test]
fn slips_in_xml_are_mended() {
    let whole = xml("copy", &[("source", "x.txt"), ("target", "y.txt")]);
    let without = |tags: &[&str]| tags.iter().fold(whole.clone(), |text, tag| text.replace(tag, ""));
    let replies = [
        whole.replacen("</parameter>\n", "", 1),
        without(&["</parameter>\n"]),
        without(&["</parameter>\n", "</function>\n"]),
        without(&["</parameter>\n", "\n</tool_call>"]),
        without(&["<tool_call>\n"]),
        without(&["<tool_call>\n", "</tool_call>"]),
        without(&["</tool_call>"]),
        without(&["</function>\n"]),
        without(&["</function>\n", "</tool_call>"]),
        without(&["\n"]),
        whole.replacen("</parameter>", "</source>", 1),
        whole.replace("</parameter>", "</parameter"),
        whole.replace("</parameter>", "</parameter>\n</parameter>"),
        whole.replace("=source>", " name=\"source\">").replace("=copy>", " name=\"copy\">"),
        whole.replace("=source>", "=source"),
        xml("copy", &[("source", "x.txt"), ("target", "y.txt"), ("source", "x.txt")]),
        format!("<tool_call>\n<function=copy>\n{COPY}\n</function>\n</tool_call>"),
    ];
    assert_call(&expecting(XML), &replies, "copy", COPY);
    let unknown = xml("write", &[("text", "a"), ("mode", "b")]).replacen("</parameter>\n", "", 1);
    assert_call(&expecting(XML), &[unknown], "write", r#"{"text": "a", "mode": "b"}"#);
}

#[test]
fn markup_in_a_value_that_is_closed_is_text() {
    for value in [
        "<job><parameter>3</parameter></job>",
        "<function><parameter>3</parameter></function>",
        "<a>\n<parameter name=\"x\">1</parameter>\n<parameter name=\"y\">2</parameter>\n</a>",
        "<parameter=x>\n1\n</parameter>\n<parameter=y>\n2\n</parameter>",
        "Close it with </parameter> and then </function>.",
        "Open it with <parameter=text> or <parameter>.",
        "<a>\n  <parameter name=\"code\">1</parameter>\n  <parameter>2</parameter>\n  <parameter name=\"z\"/>\n</a>",
        "<parameters>\n<parameter name=\"code\" value=\"1\"/>\n</parameters>",
        "a</parameter>",
        "<text>a</text>",
        "Use <tool_call> and </tool_call>.",
        "a\n</function>",
        &xml("write", &[("code", "b")]),
    ] {
        for values in [&[("text", value)][..], &[("text", value), ("code", "c")]] {
            let arguments = Value::from_iter(values.iter().copied()).to_string();
            assert_call(&expecting(XML), &[xml("write", values)], "write", &arguments);
        }
    }
}

#[test]
fn what_is_not_a_call_comes_back_whole() {
    let plain = [
        " \n",
        "a <tool_c",
        "Use <tool_call> tags. ",
        "<tool_call>\n{\"name\": \"write\", \"arguments\": {\"count\": }}\n</tool_call>\n",
        r#"<tool_call>{"name": "other", "arguments": {}}</tool_call>"#,
        r#"<tool_call>{"name": "write", "arguments": [1]}</tool_call>"#,
        r#"<tool_call>{"name": "write", "count": 1}</tool_call>"#,
        r#"<tool_call>{"name": "write", "arguments": {"text": "a"}, "count": 1}</tool_call>"#,
        r#"<tool_call>{"name": "write", "arguments": {"text": "a}}</tool_call>"#,
        r#"<tool_call>{"name": "copy", "arguments": {"source": "x"}}</tool_call>"#,
        "```json\n{\"name\": \"Ada\", \"arguments\": {}}\n```",
        r#"{"name": "Ada", "age": 36}"#,
        r#"{"name": "now"}"#,
        "[1, 2]\n```js\nfn main() { }\n```",
        "[TOOL_CALLS]copy[ARGS]{}",
    ];
    DIALECTS.iter().for_each(|&dialect| assert_text(&expecting(dialect), &plain));
    let example = "Write\n```json\n{\"name\": \"now\", \"arguments\": {}}\n```\nto call it.";
    assert_text(&expecting(HERMES), &[example]);
    let copy = xml("copy", &[("source", "x"), ("target", "y")]);
    let replies = [
        xml("copy", &[("source", "x")]),
        xml("copy", &[("source", "x"), ("target", "y"), ("source", "z")]),
        copy.replacen("</parameter>", "</parameter>\nand", 1),
        copy.replace("</function>", "so\n</function>"),
        "<tool_call>\n<function=write>\n<parameter=text>\nhalf a".into(),
    ];
    assert_text(&expecting(XML), &replies);
    let abandoned = "<tool_call>\n<function=copy>\n<parameter=source>\nx";
    assert_eq!(
        parse(&expecting(XML), &format!("{abandoned}\n{copy}")),
        [text(abandoned), call("copy", r#"{"source":"x","target":"y"}"#)]
    );
}

#[test]
fn a_reply_that_is_cut_has_a_call_only_if_its_arguments_are_whole() {
    for (dialect, whole, end) in [
        (HERMES, format!("<tool_call>\n{{\"name\": \"copy\", \"arguments\": {COPY}}}"), "\n</tool_call>"),
        (XML, xml("write", &[("text", "a"), ("code", "b")]).replace("\n</tool_call>", ""), "\n</tool_call>"),
        (MISTRAL[2], format!("[TOOL_CALLS]copy[ARGS]{COPY}"), ""),
    ] {
        let cut = |reply: &str| read(&expecting(dialect), &[reply], End::Cut);
        (1..whole.len()).for_each(|len| assert_eq!(cut(&whole[..len]), [text(&whole[..len])]));
        assert!(matches!(cut(&format!("{whole}{end}"))[..], [Parsed::Call(_)]));
    }
}

#[test]
fn text_and_arguments_are_passed_on_as_soon_as_they_are_certain() {
    let pushed = |dialect, pieces: &[&str]| {
        let mut parser = ReplyParser::new(expecting(dialect));
        Vec::from_iter(pieces.iter().map(|piece| parser.push(piece)))
    };
    assert_eq!(pushed(HERMES, &["Hello <tool", "_call> is "]), [[text("Hello")], [text(" <tool_call> is")]]);
    assert_eq!(pushed(LLAMA3, &[r#"{"name": "Ada", "a"#]), [[text(r#"{"name": "Ada", "a"#)]]);
    let mut parser = ReplyParser::new(expecting(XML));
    let parts =
        [parser.push("<tool_call>\n<function=write>\n<parameter=text>\nhalf"), parser.finish(End::Cut)]
            .concat();
    assert_eq!(parts.iter().filter(|part| matches!(part, Parsed::CallName(_))).count(), 1, "{parts:?}");
    let (name, more) = (|| Parsed::CallName("copy".into()), |json: &str| Parsed::CallArguments(json.into()));
    for (dialect, pieces) in [
        (
            HERMES,
            [r#"<tool_call>{"name": "copy", "arguments": {"source":"x","#, r#""target":"first"#, r"\nnext"],
        ),
        (
            XML,
            ["<function=copy>\n<parameter=source>\nx\n</parameter>\n", "<parameter=target>\nfirst\n", "next"],
        ),
        (GEMMA, [r#"<|tool_call>call:copy{source:<|"|>x<|"|>,"#, r#"target:<|"|>first"#, "\nnext"]),
        (MISTRAL[2], [r#"[TOOL_CALLS]copy[ARGS]{"source":"x","#, r#""target":"first"#, r"\nnext"]),
    ] {
        let expected =
            [vec![], vec![name(), more(r#"{"source":"x","target":"first"#)], vec![more(r"\nnext")]];
        assert_eq!(pushed(dialect, &pieces), expected, "{}", dialect.name);
    }
}

#[test]
fn values_take_their_type_from_the_schema() {
    const BIG: &str = "12345678901234567890123";
    let or_null = json!({"anyOf": [{"type": "string"}, {"type": "null"}]});
    for (schema, written, expected) in [
        (or_null.clone(), "7", r#""7""#),
        (or_null, "None", "null"),
        (json!({"type": "string"}), "null", r#""null""#),
        (json!({"type": "string", "nullable": true}), "null", "null"),
        (json!({"type": "integer", "nullable": true}), "None", "null"),
        (json!({"type": "string"}), BIG, &format!("\"{BIG}\"")),
        (json!({"type": "integer"}), BIG, BIG),
        (json!({"type": ["string", "integer"]}), "1.5", r#""1.5""#),
        (json!({"type": "string"}), "\n x\n", r#""\n x\n""#),
        (json!({"$ref": "#/$defs/size"}), "1", r#""1""#),
        (json!({"allOf": [{"$ref": "#/$defs/size"}], "description": "A size"}), "2", r#""2""#),
        (json!({"oneOf": [{"const": "true"}, {"const": 1}]}), "true", r#""true""#),
        (json!({"type": "boolean"}), "True", "true"),
        (json!({"type": "array", "items": {"type": "string"}}), "['a', 2]", r#"["a", "2"]"#),
        (json!({"type": "integer"}), "many", r#""many""#),
        (json!({"$ref": "#/properties/a"}), "[1]", "[1]"),
    ] {
        let object = json!({"properties": {"a": schema}});
        let size = json!({"enum": ["1", "2"]});
        for mut root in [object.clone(), json!({"allOf": [{}, object]}), json!({"$ref": "#/$defs/all"})] {
            root["$defs"] = json!({"size": size, "all": object});
            let parsed = parse(&with_tool(XML, root), &xml("f", &[("a", written)]));
            assert_eq!(parsed, [call("f", &format!(r#"{{"a":{expected}}}"#))], "{schema}");
        }
    }
    let quoted = r#"<tool_call>{"name": "write", "arguments": {"text": {"a": 1}, "code": 1.10, "count": "3", "force": "false", "tags": "[\"a\"]"}}"#;
    let typed = r#"{"text": "{\"a\": 1}", "code": "1.10", "count": 3, "force": false, "tags": ["a"]}"#;
    assert_eq!(parse(&expecting(HERMES), quoted), [call("write", typed)]);
}

#[test]
fn a_unions_tag_decides_the_types_and_what_is_required() {
    let variant = |kind, id| json!({"properties": {"kind": {"const": kind}, "id": {"type": id}}, "required": ["kind", "id"]});
    let clear = json!({"properties": {"kind": {"const": "clear"}}, "required": ["kind"]});
    let expected =
        with_tool(XML, json!({"oneOf": [variant("add", "string"), variant("drop", "integer"), clear]}));
    for (kind, id) in [("add", r#""42""#), ("drop", "42")] {
        let replies = [xml("f", &[("kind", kind), ("id", "42")]), xml("f", &[("id", "42"), ("kind", kind)])];
        assert_call(&expected, &replies, "f", &format!(r#"{{"kind": "{kind}", "id": {id}}}"#));
    }
    assert_call(&expected, &[xml("f", &[("kind", "clear")])], "f", r#"{"kind": "clear"}"#);
    assert_text(
        &expected,
        &[&xml("f", &[("kind", "add")]), r#"<tool_call>{"name": "f", "arguments": {"kind": "add"}}"#],
    );
}

#[test]
fn a_call_in_reasoning_counts_only_if_it_ends_the_reply() {
    let expected = Expected { reasoning: Some(XML.reasoning), is_reasoning: true, ..expecting(XML) };
    let (now, draft) = (xml("now", &[]), xml("write", &[("text", "a")]));
    let (thought, made) = (|text: &str| Parsed::Reasoning(text.into()), || call("now", "{}"));
    let (redrafted, long) = (format!("{draft}\nNo."), format!("{now}{}", " hm".repeat(80)));
    let unfinished = "<function=write>\n<parameter=text>\na";
    for (reply, parts) in [
        (format!("Look.\n\n{now}"), vec![thought("Look."), made()]),
        (format!("{now}\n{now}\nWait."), vec![thought("\nWait."), made(), made()]),
        (format!("{redrafted}\n{now}"), vec![thought(&redrafted), made()]),
        (format!("{draft}\n</think>\n\nNo."), vec![thought(&draft), text("No.")]),
        (format!("{draft}</think>{now}"), vec![thought(&draft), made()]),
        (format!("{unfinished}</think>a\n</parameter>"), vec![thought(unfinished), text("a\n</parameter>")]),
        (long.clone(), vec![thought(&long)]),
    ] {
        assert_eq!(parse(&expected, &reply), parts, "{reply:?}");
    }
    assert_eq!(read(&expected, &[&now], End::Cut), [thought(&now)]);
}

#[test]
fn an_enforced_set_holds_no_item_twice() {
    let set = |least| json!({"properties": {"a": {"type": "array", "uniqueItems": true, "minItems": least}, "b": {}}});
    let written = r#"{"a": [1, "x", 1.0, {"k": 1}, "x", {"k": 1}], "b": [1, 1]}"#;
    let answer = |least| parse(&Expected { schema: Some(set(least)), ..Expected::default() }, written);
    let mended = r#"{"a": [1, "x", {"k": 1}], "b": [1, 1]}"#;
    assert_eq!(answer(3), [text(mended)]);
    assert_eq!(answer(4).last(), Some(&Parsed::SetTooSmall));
    let mut expected = with_tool(LLAMA3, set(0));
    let reply = format!(r#"{{"name": "f", "parameters": {written}}}"#);
    assert_eq!(parse(&expected, &reply), [call("f", written)]);
    expected.tools[0].strict = true;
    assert_eq!(parse(&expected, &reply), [call("f", mended)]);
}

#[test]
fn calls_in_pythons_form() {
    let tagged = |calls: &str| format!("<|tool_call_start|>{calls}<|tool_call_end|>");
    let forms = [
        r#"[write(text="it's, (so)", count=-2.5, force=True, tags=["a"])]"#,
        r"[write(text='it\'s, (so)', count=-2.5, force=true, tags=['a'])]",
        "write( text = 'it's, (so)',\n count=-2.5 , force=True, tags=['a'], )",
        r#"[write(**{"text":"it's, (so)","count":-2.5,"force":true,"tags":["a"]})]"#,
    ];
    let arguments = r#"{"text":"it's, (so)","count":-2.5,"force":true,"tags":["a"]}"#;
    assert_call(&expecting(LFM), &forms.map(tagged), "write", arguments);
    // An argument without a name, one that is missing, and one that is no literal.
    for calls in [r#"[copy("a", "b")]"#, r#"[copy(source="a")]"#, "[write(count=len(x))]"] {
        assert_text(&expecting(LFM), &[&tagged(calls)]);
    }
}

#[test]
fn a_value_of_glm_that_is_not_closed_makes_no_call() {
    let pair = |key: &str, end: &str| format!("<arg_key>{key}</arg_key><arg_value>x{end}");
    let reply =
        format!("<tool_call>copy{}{}</tool_call>", pair("source", ""), pair("target", "</arg_value>"));
    assert_text(&expecting(GLM), &[&reply]);
}
