//! Real weights of SmolLM3-3B, against transformers (see `tools/reference/oracle_greedy.py`).

use std::fs;

use pewter_testing::{data, fixture};
use serde_json::Value;

use crate::support::{Home, Run, all_cores};

#[test]
#[ignore = "needs HuggingFaceTB/SmolLM3-3B, 6 GB, as smollm3 in $PEWTER_TEST_DATA"]
fn it_writes_the_greedy_text_of_transformers() {
    let path = data("smollm3").expect("the model's folder");
    let expected: Value = serde_json::from_slice(&fs::read(fixture("smollm3-greedy.json")).unwrap()).unwrap();
    let (home, _cores) = (Home::new(), all_cores());
    let template = fs::read_to_string(path.join("chat_template.jinja")).unwrap();
    home.write("dated.jinja", template.replace(r#"strftime_now("%d %B %Y")"#, &expected["date"].to_string()));
    for case in expected["cases"].as_array().unwrap() {
        let think = if case["thinks"] == true { "on" } else { "off" };
        let options =
            format!("--device cpu --temp 0 -n 32 --json --chat-template dated.jinja --think {think}");
        let question = case["question"].as_str().unwrap();
        let reply = home.pewter(&format!("generate {options} -m")).arg(&path).arg(question).json();
        assert_eq!(reply["prompt_tokens"], case["prompt"].as_array().unwrap().len(), "{question}");
        assert_eq!(reply["tokens"], case["tokens"], "{reply} should be {}", case["text"]);
    }
}
