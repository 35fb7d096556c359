//! Responses that later requests name.

use serde_json::{Value, json};

use crate::client::{Answer, RESPONSES, Running, config};

const MIB: usize = 1 << 20;

fn post(server: &Running, mut request: Value) -> Answer {
    (request["max_output_tokens"], request["temperature"]) = (8.into(), 0.into());
    request["ignore_eos"] = true.into();
    server.post(RESPONSES, &request)
}

fn user(text: &str) -> Value {
    json!({ "role": "user", "content": text })
}

#[test]
fn a_name_stands_for_what_it_names() {
    let server = Running::new(&config());
    let reply = |request: Value| {
        let answer = post(&server, request).ok();
        (answer["usage"]["input_tokens"].clone(), answer["output"][0]["content"].clone())
    };
    let first = post(&server, json!({ "instructions": "Only for this turn.", "input": "Tin?" })).ok();
    let said = &first["output"][0];
    let expected = reply(json!({ "input": [user("Tin?"), said, user("Lead?")] }));
    assert_ne!(expected, reply(json!({ "input": "Lead?" })));
    assert_eq!(reply(json!({ "previous_response_id": first["id"], "input": "Lead?" })), expected);
    for reference in [json!({ "type": "item_reference", "id": said["id"] }), json!({ "id": said["id"] })] {
        assert_eq!(reply(json!({ "input": [user("Tin?"), reference, user("Lead?")] })), expected);
    }

    let second = post(&server, json!({ "previous_response_id": first["id"], "input": "Lead?" })).ok();
    assert_eq!((&second["previous_response_id"], &second["store"]), (&first["id"], &json!(true)));
    assert_eq!(
        reply(json!({ "previous_response_id": second["id"], "input": "Zinc?" })),
        reply(json!({ "input": [user("Tin?"), said, user("Lead?"), second["output"][0], user("Zinc?")] }))
    );
}

#[test]
fn nothing_is_kept_with_store_false() {
    let server = Running::new(&config());
    let first = post(&server, json!({ "input": "Tin?", "store": false })).ok();
    let error = post(&server, json!({ "previous_response_id": first["id"], "input": "Lead?" })).error(400);
    assert_eq!(error["code"], "previous_response_not_found");
    let error = post(&server, json!({ "input": [{ "id": first["output"][0]["id"] }] })).error(400);
    assert_eq!(error["code"], "item_not_found");
}

#[test]
fn the_conversation_used_longest_ago_is_forgotten_but_not_its_items() {
    let server = Running::new(&config());
    let goes_on = |from: &Value| {
        post(&server, json!({ "previous_response_id": from["id"], "input": "More.", "store": false })).status
            == 200
    };
    let [unused, used] = ["Tin?", "Lead?"].map(|text| post(&server, json!({ "input": text })).ok());
    // The model is not shown the field.
    let large = json!({ "input": [{ "role": "user", "content": "Zinc?", "padding": "a".repeat(13 * MIB) }] });
    for _ in 0..6 {
        assert!(goes_on(&used));
        post(&server, large.clone()).ok();
    }
    assert_eq!([goes_on(&unused), goes_on(&used)], [false, true]);
    post(&server, json!({ "input": [user("Tin?"), { "id": unused["output"][0]["id"] }, user("More.")] }))
        .ok();
}
