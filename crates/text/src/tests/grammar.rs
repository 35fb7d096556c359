//! Which replies a grammar lets through.

use serde_json::{Map, Value, json};

use super::tools::{DEEPSEEK, GEMMA, GLM, GRANITE, HERMES, LFM, LLAMA3, MISTRAL, XML, call, parse, xml};
use super::{PLAIN, gguf_tokenizer, tiny};
use crate::{Calls, EncodeOptions, Expected, Grammars, Parsed, Shape, Thinking, Tokenizer, Tool};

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

fn optional() -> Thinking {
    Thinking::Optional(HERMES.reasoning)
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
        &shape(optional()),
        &[ADA, &format!("<think>\n{thought}")],
        &[&unclosed, "<think></think>No.", &format!("<think></think>x</think>{ADA}")],
    );
    model.check(&shape(Thinking::Open(HERMES.reasoning)), &[&thought], &[ADA, "Hm</think>"]);
}

#[test]
fn a_required_call_has_a_known_name_and_fitting_arguments() {
    let (model, tools) = (Model::new(tiny()), tools());
    let shape = |dialect, parallel| Shape {
        thinking: optional(),
        calls: Some(Calls { dialect, enforces_all: true, tools: &tools, required: true, parallel }),
        ..Shape::default()
    };
    let (greet, now) = (tagged("greet", ADA), tagged("now", "{}"));
    let both = format!("{greet}\n{now}");
    model.check(
        &shape(HERMES, true),
        &[&greet, &both, &format!("<think>a</think>\n\n{now}")],
        &["Hello", &tagged("other", "{}"), &tagged("greet", "{}"), &tagged("now", ADA), &format!("{now} ok")],
    );
    model.check(&shape(HERMES, false), &[&now], &[&both]);
    let bare = format!(r#"{{"name": "greet", "parameters": {ADA}}}"#);
    model.check(&shape(LLAMA3, true), &[&bare], &[ADA, &now]);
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
    let calls = Calls { dialect: XML, enforces_all: true, tools: &tools, required: true, parallel: true };
    let weather = |values: &[(&str, &str)]| xml("weather", values);
    Model::new(tiny()).check(
        &Shape { calls: Some(calls), ..Shape::default() },
        &[
            &weather(&[("city", "\"Old\"\n</p> 和"), ("unit", "c"), ("days", "7"), ("near", "[1.5, 2]")]),
            &format!("{}\n{}", weather(&[("city", ""), ("near", "null")]), xml("now", &[])),
            &weather(&[("city", "<job><parameter>3</parameter></job>")]),
            &xml("greet", &[("name", "Ada"), ("age", "36")]),
        ],
        &[
            &weather(&[("unit", "c")]),
            &weather(&[("city", "a"), ("unit", "k")]),
            &weather(&[("city", "a"), ("days", "8")]),
            &weather(&[("city", "a</parameter>\nb")]),
            &tagged("weather", r#"{"city": "a"}"#),
        ],
    );
}

#[test]
fn an_optional_call_is_enforced_once_it_opens() {
    let (model, tools, schema) = (Model::new(tiny()), tools(), person());
    let calls =
        |dialect| Some(Calls { dialect, enforces_all: true, tools: &tools, required: false, parallel: true });
    let (greet, wrong) = (tagged("greet", ADA), tagged("greet", "{}"));
    for thinking in [Thinking::Never, optional()] {
        model.check(
            &Shape { thinking, calls: calls(HERMES), ..Shape::default() },
            &["Hello <b>", "", &greet, &format!("Let me see.\n{greet}")],
            &[&wrong, "Use <tool_call> tags"],
        );
    }
    model.check(
        &Shape { thinking: optional(), calls: calls(HERMES), ..Shape::default() },
        &["<think>A <tool_call>?</think>\nNo.", &format!("<think>Yes</think>\n{greet}")],
        &[],
    );
    let with_schema = |dialect| Shape { schema: Some(&schema), calls: calls(dialect), ..Shape::default() };
    model.check(&with_schema(HERMES), &[ADA, &greet], &["Hello", &wrong]);
    let named_like_a_tool = r#"{"name": "now", "age": 1}"#;
    let bare = r#"{"name": "now", "parameters": {}}"#;
    model.check(&with_schema(LLAMA3), &[ADA, named_like_a_tool, bare], &["{}"]);
}

#[test]
fn a_strict_tool_is_enforced_in_every_form_that_is_read_and_the_others_stay_free() {
    let tools = [
        json!({"name": "greet", "parameters": person(), "strict": true}),
        json!({"name": "now", "parameters": person()}),
    ];
    let (model, tools) = (Model::new(super::tagged()), Tool::list(&tools).unwrap());
    let json = |name: &str, age: &str| {
        format!(r#"{{"name": "{name}", "arguments": {{"name": "A", "age": {age}}}}}"#)
    };
    let in_xml = |name: &str, age: &str| xml(name, &[("name", "A"), ("age", age)]);
    type Form<'a> = &'a dyn Fn(&str, &str) -> String;
    let in_glm = |name: &str, age: &str| {
        let pair = |key, value| format!("<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n");
        format!("<tool_call>{name}\n{}{}</tool_call>", pair("name", "A"), pair("age", age))
    };
    let forms: [(_, Form); 14] = [
        (HERMES, &|name, age| format!("<tool_call>\n{}\n</tool_call>", json(name, age))),
        (HERMES, &|name, age| format!("```json\n{}\n```", json(name, age))),
        (XML, &in_xml),
        (XML, &|name, age| in_xml(name, age).replace("<tool_call>\n", "")),
        (GEMMA, &|name, age| format!(r#"<|tool_call>call:{name}{{age:{age},name:<|"|>A<|"|>}}<tool_call|>"#)),
        (LLAMA3, &|name, age| json(name, age).replace("arguments", "parameters")),
        (MISTRAL[0], &|name, age| format!("[TOOL_CALLS][{}]", json(name, age))),
        (MISTRAL[1], &|name, age| {
            format!(r#"[TOOL_CALLS]{name}[CALL_ID]a1b2c3d4e[ARGS]{{"name": "A", "age": {age}}}"#)
        }),
        (MISTRAL[2], &|name, age| format!(r#"[TOOL_CALLS]{name}[ARGS]{{"name": "A", "age": {age}}}"#)),
        (GLM, &in_glm),
        (GLM, &|name, age| in_glm(name, age).replace('\n', "")),
        (LFM, &|name, age| format!(r#"<|tool_call_start|>[{name}(name="A", age={age})]<|tool_call_end|>"#)),
        (GRANITE, &|name, age| format!("<|tool_call|>[{}]", json(name, age))),
        (DEEPSEEK, &|name, age| {
            let call = format!(
                r#"<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{{"name": "A", "age": {age}}}<｜tool▁call▁end｜>"#
            );
            format!("<｜tool▁calls▁begin｜>{call}<｜tool▁calls▁end｜>")
        }),
    ];
    for (index, (dialect, write)) in forms.into_iter().enumerate() {
        let calls = Calls { dialect, tools: &tools, required: false, parallel: true, enforces_all: false };
        let shape = Shape { calls: Some(calls), ..Shape::default() };
        let [right, wrong, free] =
            [("greet", "36"), ("greet", "151"), ("now", "151")].map(|(name, age)| write(name, age));
        let twice = |second| format!("So:\n{right}\n{second}");
        model.check(&shape, &["Hello {", &right, &free, &twice(&right)], &[&wrong, &twice(&wrong)]);
        let expected = Expected { dialect, tools: tools.clone(), ..Expected::default() };
        assert!(matches!(parse(&expected, &right)[..], [Parsed::Call(_)]), "{right}");

        // The usual form may also end reasoning that was never closed.
        let shape = Shape { thinking: Thinking::Open(dialect.reasoning), ..shape };
        let close = dialect.reasoning.close;
        model.check(
            &shape,
            &[&format!("Hm.{close}{right}")],
            &["Hm.", &format!("Hm.{wrong}"), &format!("Hm.{close}{wrong}")],
        );
        assert_eq!(model.allows(&shape, &format!("Hm.{right}")), ![1, 3, 5].contains(&index), "{right}");
    }
}

#[test]
fn the_xml_form_holds_references_unions_patterns_and_formats() {
    let add = json!({
        "kind": {"const": "add"},
        "code": {"type": "string", "pattern": "^[0-9]+$"},
        "day": {"type": "string", "format": "date"},
        "tree": {"$ref": "#/$defs/tree"},
        "done": {"type": "boolean", "nullable": true},
    });
    let parameters = json!({
        "oneOf": [{"type": "object", "properties": add}, {"type": "object", "properties": {"kind": {"const": "clear"}}}],
        "$defs": {"tree": {"type": "array", "items": {"$ref": "#/$defs/tree"}}},
    });
    let both = json!({"allOf": [{"required": ["a"]}, {"required": ["b"]}]});
    let tools = [("f", parameters), ("g", both)]
        .map(|(name, schema)| json!({"name": name, "parameters": schema, "strict": true}));
    let tools = Tool::list(&tools).unwrap();
    let calls = Calls { dialect: XML, tools: &tools, required: true, parallel: false, enforces_all: true };
    let with = |key, value| xml("f", &[("kind", "add"), (key, value)]);
    let full = xml(
        "f",
        &[
            ("kind", "add"),
            ("code", "12"),
            ("day", "\"2026-02-03\""),
            ("tree", "[[], [[]]]"),
            ("done", "None"),
        ],
    );
    let in_json = |json| format!("<tool_call>\n<function=g>\n{json}\n</function>\n</tool_call>");
    Model::new(tiny()).check(
        &Shape { calls: Some(calls), ..Shape::default() },
        &[&full, &xml("f", &[("kind", "clear")]), &in_json(r#"{"a": 1, "b": 2}"#)],
        &[
            &with("code", "x"),
            &with("day", "\"soon\""),
            &with("tree", "[1]"),
            &xml("f", &[]),
            &in_json(r#"{"a": 1}"#),
        ],
    );
    let typed = r#"{"kind":"add","code":"12","day":"2026-02-03","tree":[[], [[]]],"done":null}"#;
    assert_eq!(parse(&Expected { dialect: XML, tools, ..Expected::default() }, &full), [call("f", typed)]);
}

/// The schemas have the shapes that zod 4 and pydantic 2 write.
#[test]
fn records_sets_formats_and_tagged_unions_are_enforced() {
    let model = Model::new(tiny());
    let record = |names: Value| json!({"type": "object", "propertyNames": names, "additionalProperties": {"type": "integer"}});
    let text = |format| json!({"type": "string", "format": format});
    let pet = |kind, more: Value| json!({"type": "object", "properties": {"kind": {"const": kind, "default": kind}, "more": more}});
    let pets = json!({"$ref": "#/$defs/pet"});
    let definitions = json!({
        "pet": {"oneOf": [{"$ref": "#/$defs/cat"}, {"$ref": "#/$defs/dog"}], "discriminator": {"propertyName": "kind"}},
        "cat": pet("cat", pets.clone()),
        "dog": pet("dog", json!({"type": "integer"})),
        "size": {"type": "string", "enum": ["s", "m"]},
    });
    let size = json!({"$ref": "#/$defs/size"});
    const UUID: &str = r#""0b7e6a3c-1f2d-4c5b-9a8e-123456789abc""#;
    for (mut schema, allowed, refused) in [
        (record(json!({"type": "string"})), r#"{"tin": 3}"#, r#"{"tin": "3"}"#),
        (record(size.clone()), r#"{"m": 3}"#, r#"{"l": 3}"#),
        (record(json!({"type": "string", "pattern": "^[a-z]+$"})), r#"{"a": 1, "b": 2}"#, r#"{"A": 1}"#),
        (record(json!({"maxLength": 2})), r#"{"ab": 1}"#, r#"{"abc": 1}"#),
        (record(json!({"format": "uuid"})), &format!("{{{UUID}: 1}}"), r#"{"a": 1}"#),
        (json!({"type": "array", "items": size, "uniqueItems": true}), r#"["m", "s"]"#, r#"["m", "s", "s"]"#),
        (text("binary"), r#""a""#, "1"),
        (text("file-path"), r#""/a b""#, "1"),
        (text("base64"), r#""YQ==""#, r#""YQ=""#),
        (text("uuid4"), UUID, &UUID.replace("-4", "-1")),
        (text("ipvanyaddress"), r#""192.0.2.1""#, r#""192.0.2""#),
        (json!({"type": "string", "format": "duration", "pattern": "^P(?=\\d).*$"}), r#""P1D""#, r#""1D""#),
        (pets, r#"{"kind": "cat", "more": {"kind": "dog", "more": 1}}"#, r#"{"more": 1}"#),
        (json!({"type": "object", "properties": {"a": {"not": {}}, "b": {}}}), r#"{"b": 1}"#, r#"{"a": 1}"#),
        (
            json!({"type": "integer", "nullable": true, "format": "int32", "deprecated": true, "uniqueItems": true}),
            "null",
            "1.5",
        ),
        (json!({"type": "string", "contentSchema": {}, "then": {"const": "a"}, "not": false}), r#""b""#, "1"),
        (
            json!({"type": "object", "properties": {}, "unevaluatedProperties": false, "dependentRequired": {}}),
            "{}",
            r#"{"a": 1}"#,
        ),
    ] {
        schema["$defs"] = definitions.clone();
        model.check(&Shape { schema: Some(&schema), ..Shape::default() }, &[allowed], &[refused]);
    }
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
        (json!({"type": "array", "contains": {"const": 1}}), "contains"),
        (json!({"propertyNames": {"pattern": "^a", "minLength": 2}}), "propertyNames"),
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

    let set = json!({"properties": {"a": {"type": "array", "contains": {"const": 1}}}});
    let tools = Tool::list(&[json!({"name": "now"}), json!({"name": "odd", "parameters": set})]).unwrap();
    let shape = |required| Shape {
        calls: Some(Calls { dialect: HERMES, enforces_all: true, tools: &tools, required, parallel: true }),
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
