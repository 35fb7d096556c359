//! A server on a thread, and just enough HTTP to send it what no real client would.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::num::NonZeroUsize;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use pewter_engine::image::Parts;
use pewter_engine::{LoadOptions, Pooling, TextOptions};
use pewter_runtime::{DeviceChoice, Options};
use pewter_server::{Config, Model, Server, Stopper};
use serde_json::{Value, json};

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
pub const RESPONSES: &str = "/v1/responses";
pub const MESSAGES: &str = "/v1/messages";
pub const EMBEDDINGS: &str = "/v1/embeddings";
pub const FORM: &str = "Content-Type: multipart/form-data; boundary=between";
/// Long enough that neither filling it nor reading it ends within a test.
pub const CONTEXT: usize = 200_000;
const PATIENCE: Duration = Duration::from_secs(120);

pub fn model(fixture: &str) -> Model {
    let runtime = Options { device: DeviceChoice::Cpu, threads: NonZeroUsize::new(1), ..Options::default() };
    let (context, pooling) = (NonZeroUsize::new(CONTEXT), Some(Pooling::Mean));
    let load = LoadOptions { runtime, context, pooling, ..LoadOptions::default() };
    Model {
        name: fixture.into(),
        path: pewter_testing::fixture(fixture),
        load,
        text: TextOptions::default(),
        parts: Parts::default(),
    }
}

pub fn config() -> Config {
    Config { models: vec![model("llama")], port: 0, ..Config::default() }
}

/// A short request that suits both chat APIs, with `fields` added.
pub fn chat(fields: Value) -> Value {
    let mut request = json!({ "messages": [{ "role": "user", "content": "Hi" }], "max_tokens": 2 });
    request.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    request
}

pub fn endless(stream: bool) -> Value {
    chat(json!({ "max_tokens": CONTEXT, "ignore_eos": true, "stream": stream }))
}

pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "it never happened that {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

pub struct Running {
    pub address: SocketAddr,
    pub stopper: Stopper,
    pub thread: JoinHandle<()>,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.stopper.stop();
        self.stopper.stop();
    }
}

impl Running {
    pub fn new(config: &Config) -> Self {
        let server = Server::open(config).unwrap();
        Self { address: server.address(), stopper: server.stopper(), thread: thread::spawn(|| server.run()) }
    }

    /// `request` is a method and a path. Host and Content-Length are added unless `headers` settle them.
    pub fn send(&self, request: &str, headers: &[&str], body: &str) -> Call {
        self.send_bytes(request, headers, body.as_bytes())
    }

    pub fn send_bytes(&self, request: &str, headers: &[&str], body: &[u8]) -> Call {
        let mut stream = TcpStream::connect(self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let lacks = |name: &str| !headers.iter().any(|header| header.starts_with(name));
        let mut lines = vec![format!("{request} HTTP/1.1")];
        lines.extend(headers.iter().map(|&header| header.into()));
        lines.extend(lacks("Host").then(|| format!("Host: {}", self.address)));
        let is_unsized = lacks("Content-Length") && lacks("Transfer-Encoding");
        lines.extend(is_unsized.then(|| format!("Content-Length: {}", body.len())));
        stream.write_all(&[lines.join("\r\n").as_bytes(), b"\r\n\r\n", body].concat()).unwrap();
        Call(BufReader::new(stream))
    }

    pub fn start(&self, path: &str, body: &Value) -> Call {
        self.send(&format!("POST {path}"), &[], &body.to_string())
    }

    /// `fields` are `name=value`, parted by spaces.
    pub fn start_form(&self, path: &str, files: &[(&str, &[u8])], fields: &str) -> Call {
        let texts = fields.split_whitespace().filter_map(|field| field.split_once('='));
        let fields = texts.map(|(name, value)| (name, value.as_bytes())).chain(files.iter().copied());
        let part = |(name, value): (&str, &[u8])| {
            let head = format!("--between\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n");
            [head.as_bytes(), value, b"\r\n"].concat()
        };
        let body = Vec::from_iter(fields.flat_map(part).chain(*b"--between--\r\n"));
        self.send_bytes(&format!("POST {path}"), &[FORM], &body)
    }

    pub fn post(&self, path: &str, body: &Value) -> Answer {
        self.start(path, body).answer()
    }

    pub fn get(&self, path: &str, headers: &[&str]) -> Answer {
        self.send(&format!("GET {path}"), headers, "").answer()
    }

    /// The sum of its series.
    pub fn metric(&self, name: &str) -> u64 {
        let (text, start) = (self.get("/metrics", &[]).body, format!("pewter_{name}{{"));
        let series = text.lines().filter(|line| line.starts_with(&start));
        series
            .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap())
            .reduce(|a, b| a + b)
            .unwrap()
    }

    pub fn wait_for(&self, metric: &str, value: u64) {
        wait_until(&format!("{metric} is {value}"), || self.metric(metric) == value);
    }
}

/// Dropping it hangs up.
pub struct Call(BufReader<TcpStream>);

impl Call {
    fn line(&mut self) -> String {
        let mut line = String::new();
        assert_ne!(self.0.read_line(&mut line).unwrap(), 0, "the server hung up");
        line.trim_end().into()
    }

    fn text(&mut self, length: usize) -> String {
        let mut bytes = vec![0; length];
        self.0.read_exact(&mut bytes).unwrap();
        String::from_utf8(bytes).unwrap()
    }

    /// An answer without its body.
    pub fn head(&mut self) -> Answer {
        let status = self.line().split(' ').nth(1).unwrap().parse().unwrap();
        let headers = std::iter::repeat_with(|| self.line()).take_while(|line| !line.is_empty()).collect();
        Answer { status, headers, body: String::new() }
    }

    pub fn chunk(&mut self) -> Option<String> {
        let length = usize::from_str_radix(&self.line(), 16).unwrap();
        let chunk = self.text(length);
        self.line();
        (length > 0).then_some(chunk)
    }

    pub fn rest(&mut self) -> String {
        std::iter::from_fn(|| self.chunk()).collect()
    }

    pub fn answer(mut self) -> Answer {
        let head = self.head();
        let body = match head.header("transfer-encoding") {
            Some(_) => self.rest(),
            None => self.text(head.header("content-length").map_or(0, |length| length.parse().unwrap())),
        };
        Answer { body, ..head }
    }
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    headers: Vec<String>,
    pub body: String,
}

impl Answer {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find_map(|header| header.strip_prefix(name)?.strip_prefix(": "))
    }

    #[track_caller]
    pub fn ok(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.body);
        serde_json::from_str(&self.body).unwrap()
    }

    /// The `error` object of either API.
    #[track_caller]
    pub fn error(&self, status: u16) -> Value {
        assert_eq!(
            (self.status, self.header("content-type")),
            (status, Some("application/json")),
            "{}",
            self.body
        );
        serde_json::from_str::<Value>(&self.body).unwrap()["error"].take()
    }
}

pub fn events(stream: &str) -> Vec<Value> {
    stream.lines().filter_map(|line| serde_json::from_str(line.strip_prefix("data: ")?).ok()).collect()
}
