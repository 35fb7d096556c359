//! Which replies a grammar lets through.

use serde_json::{Map, Value, json};

use super::{PLAIN, gguf_tokenizer, tiny};
use crate::{CallForm, Calls, EncodeOptions, Grammars, Shape, Thinking, Tokenizer, Tool};

/// Rows of logits that have no token.
const PADDING: usize = 45;

pub struct Model {
    tokenizer: Tokenizer,
    grammars: Grammars,
}

impl Model {
    pub fn new(tokenizer: Tokenizer) -> Self {
        let grammars =
            Grammars::new(&tokenizer, tokenizer.vocabulary_size() + PADDING, tokenizer.end_tokens());
        Self { grammars: grammars.unwrap(), tokenizer }
    }

    /// Whether the masks allow each token of `reply`, and then the end.
    pub fn allows(&self, shape: &Shape, reply: &str) -> bool {
        let size = self.tokenizer.vocabulary_size();
        let mut grammar = self.grammars.compile(shape).unwrap();
        let tokens = self.tokenizer.encode(reply, EncodeOptions { parse_special: true, ..PLAIN }).unwrap();
        tokens.iter().chain(&self.tokenizer.end_tokens()[..1]).all(|&token| {
            let mask = grammar.mask().unwrap();
            let has = |token: usize| mask[token / 32] >> (token % 32) & 1 == 1;
            assert_eq!(mask.len(), (size + PADDING).div_ceil(32));
            assert!(!(size..mask.len() * 32).any(has));
            has(token as usize) && grammar.accept(token).map(|()| true).unwrap()
        })
    }

    #[track_caller]
    pub fn check(&self, shape: &Shape, allowed: &[&str], refused: &[&str]) {
        allowed.iter().for_each(|reply| assert!(self.allows(shape, reply), "{reply:?} is refused"));
        refused.iter().for_each(|reply| assert!(!self.allows(shape, reply), "{reply:?} is allowed"));
    }

    fn refusal(&self, shape: &Shape) -> String {
        self.grammars.compile(shape).err().unwrap_or_else(|| panic!("{shape:?} compiled")).to_string()
    }
}

pub fn person() -> Value {
    let properties = json!({"name": {"type": "string"}, "age": {"$ref": "#/$defs/age"}});
    let age = json!({"type": "integer", "minimum": 0, "maximum": 150});
    json!({"type": "object", "properties": properties, "required": ["name", "age"], "$defs": {"age": age}})
}

const ADA: &str = r#"{"name": "Adá 和", "age": 36}"#;

fn tools() -> Vec<Tool> {
    Tool::list(&[json!({"name": "greet", "parameters": person()}), json!({"name": "now"})]).unwrap()
}

fn tagged(name: &str, arguments: &str) -> String {
    format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>")
}

#[test]
fn only_json_that_fits_the_schema_passes() {
    let schema = person();
    let blanks = format!("{{\n{}\"name\": \"\", \"age\": 1}}", " ".repeat(40));
    for tokenizer in [Some(tiny()), gguf_tokenizer("qwen2")].into_iter().flatten() {
        Model::new(tokenizer).check(
            &Shape { schema: Some(&schema), ..Shape::default() },
            &[ADA, r#"{"name":"","age":0}"#, "{\n  \"name\": \"<think>\",\n  \"age\": 150\n}"],
            &[
                "",
                r#"{"name": "Ada", "age": 151}"#,
                r#"{"name": "Ada"}"#,
                r#"{"name": "Ada", "age": 36"#,
                r#"{"name": "Ada", "age": 36, "more": 1}"#,
                r#"{"name": "Ada", "age": 36}."#,
                "{\n\n\"name\": \"\", \"age\": 1}",
                &blanks,
                &format!("<think></think>{ADA}"),
            ],
        );
    }
}

#[test]
fn an_object_is_closed_only_where_that_keeps_its_meaning() {
    let model = Model::new(tiny());
    let part =
        |key: &str| json!({"type": "object", "properties": {key: {"type": "integer"}}, "required": [key]});
    for schema in [
        json!({"allOf": [part("a"), part("b")]}),
        json!({"properties": {"a": {}}, "required": ["a", "b"]}),
        json!({"properties": {"a": {}}, "additionalProperties": true}),
        json!({"properties": {"a": {}}, "anyOf": [{"required": ["b"]}]}),
        json!({"type": "object"}),
        json!(true),
    ] {
        model.check(&Shape { schema: Some(&schema), ..Shape::default() }, &[r#"{"a": 1, "b": 2}"#], &[]);
    }
}

#[test]
fn reasoning_before_the_answer_is_free() {
    let (model, schema) = (Model::new(tiny()), person());
    let shape = |thinking| Shape { thinking, schema: Some(&schema), ..Shape::default() };
    let thought = format!("So {{ <tool_call>\n</think>\n\n{ADA}");
    let unclosed = format!("<think>{ADA}");
    model.check(
        &shape(Thinking::Optional),
        &[ADA, &format!("<think>\n{thought}")],
        &[&unclosed, "<think></think>No.", &format!("<think></think>x</think>{ADA}")],
    );
    model.check(&shape(Thinking::Open), &[&thought], &[ADA, "Hm</think>"]);
}

#[test]
fn a_required_call_has_a_known_name_and_fitting_arguments() {
    let (model, tools) = (Model::new(tiny()), tools());
    let shape = |form, parallel| Shape {
        thinking: Thinking::Optional,
        calls: Some(Calls { form, tools: &tools, required: true, parallel }),
        ..Shape::default()
    };
    let (greet, now) = (tagged("greet", ADA), tagged("now", "{}"));
    let both = format!("{greet}\n{now}");
    model.check(
        &shape(CallForm::Tagged, true),
        &[&greet, &both, &format!("<think>a</think>\n\n{now}")],
        &["Hello", &tagged("other", "{}"), &tagged("greet", "{}"), &tagged("now", ADA), &format!("{now} ok")],
    );
    model.check(&shape(CallForm::Tagged, false), &[&now], &[&both]);
    let bare = format!(r#"{{"name": "greet", "parameters": {ADA}}}"#);
    model.check(&shape(CallForm::Llama3, true), &[&bare], &[ADA, &now]);
}

#[test]
fn a_model_of_the_xml_form_is_held_to_that_form() {
    let properties = json!({
        "city": {"type": "string", "description": "Where"},
        "unit": {"type": "string", "enum": ["c", "f"]},
        "days": {"type": "integer", "maximum": 7},
        "near": {"type": ["array", "null"], "items": {"type": "number"}},
    });
    let weather = json!({"name": "weather", "parameters": {"properties": properties, "required": ["city"]}});
    let tools = [tools(), Tool::list(&[weather]).unwrap()].concat();
    let calls = Calls { form: CallForm::Xml, tools: &tools, required: true, parallel: true };
    let xml = |name: &str, values: &[(&str, &str)]| {
        let each = values.iter().map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n"));
        format!("<tool_call>\n<function={name}>\n{}</function>\n</tool_call>", String::from_iter(each))
    };
    let weather = |values: &[(&str, &str)]| xml("weather", values);
    Model::new(tiny()).check(
        &Shape { calls: Some(calls), ..Shape::default() },
        &[
            &weather(&[("city", "\"Old\"\n</p> 和"), ("unit", "c"), ("days", "7"), ("near", "[1.5, 2]")]),
            &format!("{}\n{}", weather(&[("city", ""), ("near", "null")]), xml("now", &[])),
            // Its schema has a reference, which only JSON can follow.
            &tagged("greet", ADA),
        ],
        &[
            &weather(&[("unit", "c")]),
            &weather(&[("city", "a"), ("unit", "k")]),
            &weather(&[("city", "a"), ("days", "8")]),
            &weather(&[("city", "a</parameter>b")]),
            &tagged("weather", r#"{"city": "a"}"#),
        ],
    );
}

#[test]
fn an_optional_call_is_enforced_once_it_opens() {
    let (model, tools, schema) = (Model::new(tiny()), tools(), person());
    let calls = |form| Some(Calls { form, tools: &tools, required: false, parallel: true });
    let (greet, wrong) = (tagged("greet", ADA), tagged("greet", "{}"));
    for thinking in [Thinking::Never, Thinking::Optional] {
        model.check(
            &Shape { thinking, calls: calls(CallForm::Tagged), ..Shape::default() },
            &["Hello <b>", "", &greet, &format!("Let me see.\n{greet}")],
            &[&wrong, "Use <tool_call> tags"],
        );
    }
    model.check(
        &Shape { thinking: Thinking::Optional, calls: calls(CallForm::Tagged), ..Shape::default() },
        &["<think>A <tool_call>?</think>\nNo.", &format!("<think>Yes</think>\n{greet}")],
        &[],
    );
    let with_schema = |form| Shape { schema: Some(&schema), calls: calls(form), ..Shape::default() };
    model.check(&with_schema(CallForm::Tagged), &[ADA, &greet], &["Hello", &wrong]);
    let named_like_a_tool = r#"{"name": "now", "age": 1}"#;
    let bare = r#"{"name": "now", "parameters": {}}"#;
    model.check(&with_schema(CallForm::Llama3), &[ADA, named_like_a_tool, bare], &["{}"]);
}

#[test]
fn json_goes_on_from_what_is_written() {
    let (model, schema) = (Model::new(tiny()), person());
    let shape = |written| Shape { schema: Some(&schema), written, ..Shape::default() };
    // This tokenizer starts each text with a space.
    model.check(&shape(r#"{"name": "Ada","#), &[r#""age": 36}"#], &[ADA]);
    model.check(&shape(ADA), &[""], &["x"]);
    assert!(model.refusal(&shape("Sure!")).contains("not the start of JSON"));
}

#[test]
fn a_schema_that_cannot_be_enforced_is_refused_with_its_cause() {
    let model = Model::new(tiny());
    let deep = (0..200).fold(json!({}), |inner, _| json!({"items": inner}));
    for (schema, cause) in [
        (json!("object"), "is not a JSON object"),
        (json!(false), "no JSON can satisfy it"),
        (json!({"type": "text"}), "text"),
        (json!({"type": "array", "uniqueItems": true}), "uniqueItems"),
        (json!({"type": "string", "format": "colour"}), "colour"),
        (json!({"type": "string", "pattern": "(?=a)"}), "look-around"),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), "minimum"),
        (json!({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "oneOf"),
        (json!({"$ref": "#/$defs/missing"}), "$defs"),
        (json!({"$ref": "#"}), "leads only to more references"),
        (json!({"required": Vec::from_iter((0..2001).map(|name| name.to_string()))}), "has 2001 properties"),
        (json!({"items": {"$ref": "other.json"}}), "refers to \"other.json\""),
        (json!({"$ref": "https://schemas.invalid/a"}), "only be a path in the same schema"),
        (json!({"enum": Vec::from_iter(0..30_000)}), "is too large"),
        (deep, "nested more than 100 deep"),
    ] {
        let message = model.refusal(&Shape { schema: Some(&schema), ..Shape::default() });
        assert!(message.starts_with("the schema ") && message.contains(cause), "{message}");
        assert!(!message.contains('\n') && !message.contains("verbose"), "{message}");
    }

    let set = json!({"properties": {"a": {"type": "array", "uniqueItems": true}}});
    let tools = Tool::list(&[json!({"name": "now"}), json!({"name": "odd", "parameters": set})]).unwrap();
    let shape = |required| Shape {
        calls: Some(Calls { form: CallForm::Tagged, tools: &tools, required, parallel: true }),
        ..Shape::default()
    };
    assert!(model.refusal(&shape(true)).starts_with("the schema of the tool \"odd\" cannot be enforced"));
    model.check(&shape(false), &[&tagged("odd", r#"{"a": []}"#)], &[&tagged("odd", r#"{"a": 1}"#)]);
}

#[test]
fn the_largest_schemas_compile_or_fail_in_time() {
    let model = Model::new(tiny());
    let named = |count: usize, each: &dyn Fn(usize) -> Value| {
        Map::from_iter((0..count).map(|index| (format!("n{index}"), each(index))))
    };
    let next = |index: usize| json!({"$ref": format!("#/$defs/n{}", index + 1)});
    let linked = |count: usize, each: &dyn Fn(usize) -> Value| {
        let mut definitions = named(count, each);
        definitions.insert(format!("n{count}"), json!({"anyOf": [{"minimum": 1}, {"maxLength": 1}]}));
        json!({"$ref": "#/$defs/n0", "$defs": definitions})
    };
    for schema in [
        linked(6_000, &|index| json!({"items": next(index)})),
        linked(60, &|index| json!({"allOf": [next(index), next(index)]})),
        json!({"type": "object", "properties": named(2_000, &|_| json!(true))}),
        json!({"type": "object", "properties": named(2_000, &|_| json!(true)), "additionalProperties": true}),
        json!({"prefixItems": vec![true; 19_000]}),
        json!({"prefixItems": Vec::from_iter((0..1_000).map(|n| json!({"minItems": n, "maxItems": 99_999 + n})))}),
        json!({"enum": Vec::from_iter(0..19_000)}),
        json!({"oneOf": Vec::from_iter((0..9_000).map(|value| json!({"const": value})))}),
        json!({"type": "array", "minItems": 1_000_000_000}),
        json!({"type": "string", "pattern": "(a{1000}){1000}[ab]*a[ab]{40}", "maxLength": 4_000_000_000_u64}),
    ] {
        let failure = model.grammars.compile(&Shape { schema: Some(&schema), ..Shape::default() }).err();
        let message = failure.map(|error| error.to_string()).unwrap_or_default();
        assert!(!message.contains("did not compile in") && !message.contains("panic"), "{message}");
    }
}

#[test]
fn as_many_optional_properties_as_allowed_can_be_followed() {
    let properties =
        Map::from_iter((0..2_000).map(|index| (format!("n{index}"), json!({"type": "integer"}))));
    let schema = json!({"type": "object", "properties": properties});
    let shape = Shape { schema: Some(&schema), ..Shape::default() };
    Model::new(tiny()).check(&shape, &[r#"{"n0": 1, "n1": 2, "n1999": 3}"#], &[r#"{"n2000": 1}"#]);
}
