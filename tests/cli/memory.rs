//! Servers within `--memory` and `--gpu-memory`.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

use crate::support::{Home, Run, has_gpu};

struct Server {
    process: Child,
    address: String,
}

impl Server {
    fn start(mut command: Command) -> Self {
        let mut process = command.args(["--port", "0"]).stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(process.stderr.take().unwrap()).lines().map(Result::unwrap);
        let address = |line: String| Some(line.split_once("Listening on http://")?.1.to_owned());
        let address = log.by_ref().inspect(|line| println!("{line}")).find_map(address).unwrap();
        std::thread::spawn(|| log.for_each(drop));
        Self { process, address }
    }

    fn send(&self, request: &str, body: &str) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        let head = format!("Host: {}\r\nConnection: close\r\nContent-Length: {}", self.address, body.len());
        write!(stream, "{request} HTTP/1.1\r\n{head}\r\n\r\n{body}").unwrap();
        stream
    }

    /// Starts a reply of `count` tokens to a prompt of `len`, which differs with each `seed`.
    fn complete(&self, model: &str, seed: u64, len: u64, count: u64) -> TcpStream {
        let prompt = Vec::from_iter((0..len).map(|at| 10 + (seed + at) % 300));
        let body = json!({ "model": model, "prompt": prompt, "max_tokens": count, "ignore_eos": true });
        self.send("POST /v1/completions", &body.to_string())
    }

    /// A figure of /proc/PID/status.
    #[cfg(target_os = "linux")]
    fn bytes(&self, name: &str) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
        1024 * line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }
}

fn answer(mut stream: TcpStream) -> Value {
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");
    serde_json::from_str(&answer[answer.find('{').unwrap()..=answer.rfind('}').unwrap()]).unwrap()
}

#[test]
fn two_models_and_a_draft_share_a_gpu_and_all_fill_their_contexts_at_once() {
    if !has_gpu() {
        return;
    }
    let home = Home::with_model();
    let needed = |context: u64| {
        let info = home.pewter(&format!("info --json -c {context}")).json();
        info["gpus"][0]["needed_bytes"].as_u64().unwrap()
    };
    let kib = (3 * needed(640)).div_ceil(1024);
    let server = Server::start(
        home.pewter(&format!("serve -m a=model -m b=model --draft model --device gpu --gpu-memory {kib}KiB")),
    );
    let models = answer(server.send("GET /v1/models", ""));
    let contexts = [0, 1].map(|index| models["data"][index]["context_length"].as_u64().unwrap());
    assert!(
        contexts.iter().all(|&context| context > 512 && 3 * needed(context) <= kib * 1024),
        "{contexts:?}"
    );
    for (reply, context) in [("a", contexts[0]), ("b", contexts[1])]
        .map(|(model, context)| (server.complete(model, 0, context - 8, 8), context))
    {
        assert_eq!(answer(reply)["usage"]["total_tokens"], context);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn long_requests_stay_within_the_limit_and_their_memory_goes_back() {
    const MIB: u64 = 1 << 20;
    // A token has 1 KiB of keys and values, so these would take 64 MiB together.
    let (home, requests, tokens, limit) = (Home::new(), 32, 2000, 32 * MIB);
    let server = Server::start(home.pewter("serve --device cpu -t 1 -c 2560 --memory 32MiB"));
    answer(server.complete("", 99, 9, 2));
    let before = server.bytes("VmRSS");
    for reply in Vec::from_iter((0..requests).map(|seed| server.complete("", seed, tokens, 100))) {
        answer(reply);
    }
    // The last reply's sequence may still be open, but it is closed by the end of this one.
    answer(server.complete("", 99, 9, 2));
    let [peak, after] = ["VmHWM", "VmRSS"].map(|name| server.bytes(name).saturating_sub(before));
    println!("{before} bytes before, {peak} more at the peak, {after} more afterwards");
    // The requests and their threads take some too.
    assert!((limit * 3 / 4..limit + 8 * MIB).contains(&peak), "{peak}");
    assert!(after + limit / 2 < peak, "{after} of {peak}");
}
