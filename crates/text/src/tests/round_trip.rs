//! Seeded property tests: what a real template writes for a random call is read back as that call.

use serde_json::{Map, Value, json};

use super::tools::{
    DEEPSEEK, GEMMA, GLM, GRANITE, HARMONY, HERMES, LFM, LLAMA3, MISTRAL, XML, calling, read,
};
use super::{Random, real_template, rendered, tagged, user};
use crate::{Chat, Dialect, End, Expected, Parsed, Tool};

pub const NATIVE: [(&str, &Dialect); 24] = [
    ("Qwen-Qwen2.5-7B-Instruct", HERMES),
    ("Qwen-Qwen3-0.6B", HERMES),
    ("Qwen-QwQ-32B", HERMES),
    ("NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use", HERMES),
    ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", HERMES),
    ("Qwen3-Coder", XML),
    ("Qwen3.5-4B", XML),
    ("google-gemma-4-31B-it", GEMMA),
    ("meta-llama-Llama-3.1-8B-Instruct", LLAMA3),
    ("meta-llama-Llama-3.2-3B-Instruct", LLAMA3),
    ("meta-llama-Llama-3.3-70B-Instruct", LLAMA3),
    ("mistralai-Mistral-Nemo-Instruct-2407", MISTRAL[0]),
    ("Mistral-Small-3.2-24B-Instruct-2506", MISTRAL[1]),
    ("mistralai-Ministral-3-14B-Reasoning-2512", MISTRAL[2]),
    ("unsloth-mistral-Devstral-Small-2507", MISTRAL[2]),
    ("openai-gpt-oss-120b", HARMONY),
    ("GLM-4.6", GLM),
    ("GLM-4.7-Flash", GLM),
    ("LFM2-8B-A1B", LFM),
    ("LFM2.5-Instruct", LFM),
    ("ibm-granite-granite-3.3-2B-Instruct", GRANITE),
    ("ibm-granite-granite-4.0", HERMES),
    ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", XML),
    ("deepseek-ai-DeepSeek-V3.1", DEEPSEEK),
];
/// What strings are made of: other values, and the markup of every dialect.
const SCRAPS: [&str; 32] = [
    "a",
    "two words",
    " ",
    "\n",
    "\t",
    "\"",
    "'",
    "\\",
    "\\n",
    "和🌊",
    "12",
    "1e5",
    "true",
    "{\"a\": 1}",
    "[",
    "}",
    ",",
    ":",
    "<",
    "</a>",
    "```",
    "<tool_call>",
    "</tool_call>.",
    "<parameter>3</parameter>",
    "</parameter>.",
    "</function>.",
    "[TOOL_CALLS]",
    "[ARGS]",
    "<|tool_call>",
    "<tool_call|>",
    "</arg_value>.",
    ")]",
];

/// A schema, and a value that fits it.
fn value(random: &mut Random, depth: usize, definitions: &mut Map<String, Value>) -> (Value, Value) {
    let (schema, value) = match random.below(if depth < 3 { 9 } else { 7 }) {
        0..3 => {
            let text = String::from_iter((0..random.below(6)).map(|_| *random.pick(&SCRAPS)));
            (json!({"type": "string"}), text.into())
        }
        3 => (json!({"type": "integer"}), (*random.pick(&[0, -7, 42, i64::MAX])).into()),
        4 => (json!({"type": "number"}), (*random.pick(&[0.5, -1.5e-7, 3e21])).into()),
        5 => (json!({"type": "boolean"}), (random.below(2) == 0).into()),
        6 => (json!({"enum": ["1", "false", "x"]}), (*random.pick(&["1", "false", "x"])).into()),
        7 => {
            let (items, item) = value(random, depth + 1, definitions);
            (json!({"type": "array", "items": items}), vec![item; random.below(3)].into())
        }
        _ => object(random, depth + 1, definitions),
    };
    let or_null = if random.below(2) == 0 { Value::Null } else { value.clone() };
    match random.below(9) {
        0 => (json!({"anyOf": [schema, {"type": "null"}]}), or_null),
        1 => (json!({"allOf": [schema], "nullable": true}), or_null),
        2 => {
            let name = format!("d{}", definitions.len());
            definitions.insert(name.clone(), schema);
            (json!({"$ref": format!("#/$defs/{name}")}), value)
        }
        _ => (schema, value),
    }
}

fn object(random: &mut Random, depth: usize, definitions: &mut Map<String, Value>) -> (Value, Value) {
    let (mut properties, mut members, mut required) = (Map::new(), Map::new(), Vec::new());
    for key in ["path", "old_text", "name", "-n", "größe"] {
        let (schema, member) = value(random, depth, definitions);
        let presence = random.below(4 + 2 * depth);
        required.extend((presence == 0).then_some(key));
        members.extend((presence < 2).then(|| (key.into(), member)));
        properties.extend((presence < 3).then(|| (key.into(), schema)));
    }
    (json!({"type": "object", "properties": properties, "required": required}), members.into())
}

/// A tool, and arguments for it.
fn tool(random: &mut Random, name: &str) -> (Value, Value) {
    let mut definitions = Map::new();
    let (mut parameters, arguments) = object(random, 0, &mut definitions);
    parameters["$defs"] = definitions.into();
    (json!({"type": "function", "function": {"name": name, "parameters": parameters}}), arguments)
}

#[test]
fn the_dialect_is_learnt_from_the_template() {
    // The last escapes nothing in its strings, so what it writes cannot always be read back.
    let others = [
        ("google-gemma-2-2b-it", None),
        ("microsoft-Phi-3.5-mini-instruct", None),
        ("LFM2.5-8B-A1B", Some(LFM)),
    ];
    for (name, dialect) in NATIVE.map(|(name, dialect)| (name, Some(dialect))).into_iter().chain(others) {
        let Some(template) = real_template(name) else { return };
        let found = template.unwrap().dialect(&tagged()).unwrap();
        assert_eq!(found.map(|it| it.name), dialect.map(|it| it.name), "{name}");
    }
}

#[test]
fn what_a_template_writes_is_read_back_whole_or_in_any_pieces() {
    let (random, tokenizer) = (&mut Random(17), tagged());
    for (name, dialect) in NATIVE {
        let Some(template) = real_template(name) else { return };
        let template = template.unwrap();
        for _ in 0..60 {
            let has_channels = dialect.reasoning.has_channels;
            let count = if has_channels || name.contains("meta-llama") { 1 } else { 1 + random.below(3) };
            let names = &["edit", "mcp__notes.find", "edit_all"][..count];
            let (tools, arguments): (Vec<_>, Vec<_>) = names.iter().map(|name| tool(random, name)).unzip();
            let calls =
                Vec::from_iter(names.iter().zip(arguments).map(|(&name, arguments)| (name, name, arguments)));
            // The template gets plain tools, since some fail on schemas that they did not foresee.
            let plain = Vec::from_iter(names.iter().map(|name| json!({"name": name})));
            let mut chat = Chat { tools: plain, add_generation_prompt: false, ..user("Go_on_now.") };
            chat.messages.push(calling(&calls));
            let prompt = rendered(&template, &tokenizer, chat);
            let turn = prompt.split_once("Go_on_now.").unwrap().1;
            let turn =
                turn[turn.find(if has_channels { " to=" } else { dialect.openers[0] }).unwrap()..].trim_end();
            let ends = [
                "<|im_end|>",
                "<|eot_id|>",
                "</s>",
                "<|tool_response>",
                "<|call|>",
                "<|end_of_text|>",
                "<｜end▁of▁sentence｜>",
            ];
            let turn = ends.iter().find_map(|end| turn.strip_suffix(end)).unwrap_or(turn);

            let (reasoning, tools) = (has_channels.then_some(dialect.reasoning), Tool::list(&tools).unwrap());
            let expected = Expected { dialect, reasoning, tools, ..Expected::default() };
            let whole = read(&expected, &[turn], End::Finished);
            let found = whole.iter().map(|part| match part {
                Parsed::Call(call) => (&*call.name, serde_json::from_str::<Value>(&call.arguments).unwrap()),
                other => panic!("{name}: {other:?} is left of {turn:?}"),
            });
            assert_eq!(
                Vec::from_iter(found),
                Vec::from_iter(calls.into_iter().map(|(_, name, value)| (name, value))),
                "{name}: {turn}"
            );
            for rarity in [1, 3, 20] {
                let pieces = Vec::from_iter(turn.split_inclusive(|_| random.below(rarity) == 0));
                assert_eq!(read(&expected, &pieces, End::Finished), whole, "{name}: {pieces:?}");
            }
        }
    }
}

#[test]
fn whatever_tags_a_model_drops_no_call_has_markup_or_lacks_an_argument() {
    let random = &mut Random(18);
    let expected = super::tools::expecting(XML);
    let whole = super::tools::xml("copy", &[("source", "x.txt"), ("target", "y.txt")]);
    let (lines, mut made) = (Vec::from_iter(whole.lines().chain(whole.lines())), 0);
    for _ in 0..3000 {
        let reply = Vec::from_iter(lines.iter().copied().filter(|_| random.below(6) != 0)).join("\n");
        let parts = read(&expected, &[&reply], End::Finished);
        assert_eq!(read(&expected, &Vec::from_iter(reply.split_inclusive(|_| true)), End::Finished), parts);
        for part in parts {
            let Parsed::Call(call) = part else { continue };
            let arguments: Value = serde_json::from_str(&call.arguments).unwrap();
            assert!(!call.arguments.contains('<'), "{reply}\nis read as {call:?}");
            assert!(arguments["source"].is_string() && arguments["target"].is_string(), "{reply}");
            made += 1;
        }
    }
    assert!(made > 1500, "{made}");
}
