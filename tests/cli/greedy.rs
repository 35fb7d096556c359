//! Real models of over 1 GB, against transformers (see `tools/reference/oracle_greedy.py`).

use std::fs;

use pewter_testing::{data, fixture};
use serde_json::Value;

use crate::support::{Home, Run, all_cores};

fn expected(model: &str) -> Value {
    serde_json::from_slice(&fs::read(fixture(&format!("{model}-greedy.json"))).unwrap()).unwrap()
}

fn check(home: &Home, model: &str, case: &Value, options: [&str; 2]) {
    let (path, question) = (data(model).expect("the model's folder"), case["question"].as_str().unwrap());
    let mut command = home.pewter("generate --device cpu --temp 0 -n 32 --json -m");
    let reply = command.arg(path).args(options).arg(question).json();
    assert_eq!(reply["prompt_tokens"], case["prompt"].as_array().unwrap().len(), "{question}");
    assert_eq!(reply["tokens"], case["tokens"], "{reply} should be {}", case["text"]);
}

#[test]
#[ignore = "needs HuggingFaceTB/SmolLM3-3B, 6 GB, as smollm3 in $PEWTER_TEST_DATA"]
fn smollm3() {
    let (expected, home, _cores) = (expected("smollm3"), Home::new(), all_cores());
    let template = fs::read_to_string(data("smollm3/chat_template.jinja").expect("its template")).unwrap();
    home.write("dated.jinja", template.replace(r#"strftime_now("%d %B %Y")"#, &expected["date"].to_string()));
    for case in expected["cases"].as_array().unwrap() {
        let think = if case["thinks"] == true { "--think=on" } else { "--think=off" };
        check(&home, "smollm3", case, ["--chat-template=dated.jinja", think]);
    }
}

#[test]
#[ignore = "needs ibm-granite/granite-3.1-1b-a400m-instruct, 2.7 GB, as granite in $PEWTER_TEST_DATA"]
fn granite() {
    let (expected, home, _cores) = (expected("granite"), Home::new(), all_cores());
    for case in expected["cases"].as_array().unwrap() {
        check(&home, "granite", case, ["--system", expected["system"].as_str().unwrap()]);
    }
}
