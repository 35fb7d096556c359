use pewter_server::{Config, Error, Server};
use serde_json::json;

use crate::client::{CHAT, MESSAGES, Running, chat, config, model};

#[test]
fn the_key_guards_all_but_health_and_the_page() {
    let server = Running::new(&Config { api_key: Some("s3cret".into()), ..config() });
    for path in ["/v1/models", "/v1/models/llama", "/metrics"] {
        for wrong in
            ["Accept: */*", "Authorization: Bearer s3cre", "Authorization: s3cret", "x-api-key: s3crett"]
        {
            assert_eq!(server.get(path, &[wrong]).error(401)["code"], "invalid_api_key");
        }
        for right in ["Authorization: Bearer s3cret", "Authorization: bearer s3cret", "x-api-key: s3cret"] {
            assert_eq!(server.get(path, &[right]).status, 200);
        }
    }
    for path in
        [CHAT, "/v1/completions", "/v1/embeddings", "/v1/responses", MESSAGES, "/v1/messages/count_tokens"]
    {
        assert_eq!(server.post(path, &chat(json!({}))).error(401)["type"], "authentication_error");
    }
    assert_eq!(server.get("/health", &[]).ok(), json!({ "status": "ok" }));
    assert_eq!(server.get("/", &[]).status, 200);
}

#[test]
fn foreign_hosts_are_refused_unless_allowed() {
    let server = Running::new(&Config { allowed_hosts: vec!["LLM.example".into()], ..config() });
    assert!(server.address.ip().is_loopback());
    let guests =
        ["host.docker.internal:8080", "host.containers.internal", "host.lima.internal", "10.0.2.2:8080"];
    for host in
        ["localhost", "a.localhost:1", "127.0.0.1:80", "[::1]:8080", "llm.EXAMPLE:443"].iter().chain(&guests)
    {
        assert_eq!(server.get("/v1/models", &[&format!("Host: {host}")]).status, 200, "{host}");
    }
    let lookalikes = ["localhost.example", "127.0.0.1.example", "host.docker.internal.example", "alocalhost"];
    for host in ["other.example", "a@localhost", "192.0.2.1", ""].iter().chain(&lookalikes) {
        for path in ["/", "/health", "/v1/models"] {
            assert_eq!(server.get(path, &[&format!("Host: {host}")]).error(403)["code"], "host_not_allowed");
        }
    }
}

#[test]
fn foreign_origins_are_refused_unless_allowed() {
    let allowed_origins = vec!["https://app.example/".into()];
    let server = Running::new(&Config { allowed_origins, api_key: Some("k".into()), ..config() });
    let from = |method: &str, origin: &str| {
        let headers = [&format!("Origin: {origin}"), "x-api-key: k", "Content-Type: text/plain"];
        server.send(&format!("{method} {CHAT}"), &headers, &chat(json!({})).to_string()).answer()
    };
    let allowed = "access-control-allow-origin";
    for origin in ["https://other.example", "http://app.example", "http://127.0.0.1:1", "null"] {
        for answer in [from("POST", origin), from("OPTIONS", origin)] {
            assert_eq!(answer.error(403)["code"], "origin_not_allowed");
            assert_eq!(answer.header(allowed), None);
        }
    }
    from("POST", &format!("http://{}", server.address)).ok();
    let answer = from("POST", "https://app.example");
    assert_eq!((answer.status, answer.header(allowed)), (200, Some("https://app.example")));

    // A browser asks without the key, and must be able to read a 401.
    let headers =
        ["Origin: https://app.example", "Access-Control-Request-Headers: authorization,x-stainless-os"];
    let answer = server.send(&format!("OPTIONS {CHAT}"), &headers, "").answer();
    assert_eq!((answer.status, answer.header(allowed)), (204, Some("https://app.example")));
    assert_eq!(answer.header("access-control-allow-headers"), Some("authorization,x-stainless-os"));
    let answer = server.get("/v1/models", &headers);
    assert_eq!((answer.status, answer.header(allowed)), (401, Some("https://app.example")));
}

#[test]
fn a_star_allows_any() {
    let any = || vec!["*".into()];
    let server = Running::new(&Config { allowed_origins: any(), allowed_hosts: any(), ..config() });
    server.get("/v1/models", &["Host: a.example", "Origin: https://b.example"]).ok();
}

#[test]
fn senseless_settings_are_refused() {
    for (config, expected) in [
        (Config { api_key: Some(String::new()), ..config() }, "the API key is empty"),
        (Config { allowed_origins: vec!["app.example".into()], ..config() }, "is not an origin"),
        (Config { allowed_hosts: vec!["http://a.example".into()], ..config() }, "is not a host name"),
        (Config { models: vec![model("llama"), model("llama")], ..config() }, "two models are called llama"),
    ] {
        assert!(
            matches!(Server::open(&config), Err(Error::Config(it)) if it.contains(expected)),
            "{expected}"
        );
    }
    let first = Running::new(&config());
    assert!(matches!(
        Server::open(&Config { port: first.address.port(), ..config() }),
        Err(Error::Listen { .. })
    ));
}

#[test]
fn wrong_routes_get_json() {
    let server = Running::new(&config());
    assert_eq!(server.get("/v1/nothing", &[]).error(404)["code"], "unknown_url");
    assert_eq!(server.get("/v1/messages/batches", &[]).error(404)["type"], "not_found_error");
    assert_eq!(server.get(CHAT, &[]).error(405)["code"], "method_not_allowed");
}
