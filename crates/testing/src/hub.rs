//! A model hub on loopback that answers as Hugging Face's does, and fails when told to.
//!
//! Small files are reached through a redirect within the hub. Weights are in LFS, behind a redirect to
//! a second server that stands for the storage host.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::thread;
use std::time::Duration;

use sha1::{Digest, Sha1};

use crate::{hex, sha256};

/// Entries on a page of a listing: few, so that every client has to follow the links.
const PAGE: usize = 4;

/// A token that the hub refuses for any request.
pub const EXPIRED_TOKEN: &str = "hf_expired";

/// What goes wrong with one request.
#[derive(Debug, Clone)]
pub enum Fault {
    Status(u16),
    /// HTTP 429 with this many seconds in `Retry-After`.
    RetryAfter(u32),
    /// HTTP 429 with this in `RateLimit`.
    RateLimit(&'static str),
    /// The connection closes after this many bytes of the body.
    Cut(usize),
    /// The connection closes before any answer.
    HangUp,
    /// One byte of the body is wrong.
    Corrupt,
    /// The whole file comes, whatever part was asked for.
    IgnoreRange,
    /// The answer comes late.
    Delay(Duration),
    /// This page comes, with HTTP 200.
    Page(&'static str),
    /// A redirect to the same address.
    Loop,
}

/// A request that one of the two servers got.
#[derive(Debug, Clone)]
pub struct Request {
    /// A file's bytes come from `/storage/ORG/NAME/COMMIT/FILE` or `/api/resolve-cache/...`.
    pub path: String,
    pub range: Option<String>,
    pub token: Option<String>,
    /// Whether it went to the storage host.
    pub is_storage: bool,
}

type Files = BTreeMap<String, File>;

struct File {
    bytes: Arc<[u8]>,
    checksum: String,
}

#[derive(Default)]
struct Repo {
    commits: Vec<(String, Files)>,
    /// The commits of branches other than `main`.
    branches: BTreeMap<String, String>,
    /// The token that may download, if the repository is gated.
    token: Option<String>,
}

#[derive(Default)]
struct State {
    repos: BTreeMap<String, Repo>,
    faults: Vec<(String, Fault)>,
    requests: Vec<Request>,
}

/// The servers stop when this is dropped.
pub struct MockHub {
    state: Option<Arc<Mutex<State>>>,
    hub: SocketAddr,
    storage: SocketAddr,
}

impl MockHub {
    pub fn start() -> Self {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").expect("a loopback port"));
        let [hub, storage] = [0, 1].map(|index| listeners[index].local_addr().expect("a bound port"));
        let state = Arc::new(Mutex::default());
        for (listener, is_storage) in listeners.into_iter().zip([false, true]) {
            let server = Server { state: Arc::downgrade(&state), hub, storage, is_storage };
            thread::spawn(move || {
                for stream in listener.incoming().flatten().take_while(|_| server.state.strong_count() > 0) {
                    let server = server.clone();
                    thread::spawn(move || server.serve(stream));
                }
            });
        }
        Self { state: Some(state), hub, storage }
    }

    /// The value for `HF_ENDPOINT`.
    pub fn endpoint(&self) -> String {
        format!("http://{}", self.hub)
    }

    /// Makes these files the newest revision of `repo`, and returns its commit.
    pub fn publish(&self, repo: &str, files: &[(&str, &[u8])]) -> String {
        let file = |name: &str, bytes: &[u8]| File {
            bytes: bytes.into(),
            checksum: if is_lfs(name) { sha256(bytes) } else { git_id(bytes) },
        };
        let files = files.iter().map(|&(name, bytes)| (name.to_owned(), file(name, bytes))).collect();
        let mut state = self.state();
        let commits = &mut state.repos.entry(repo.into()).or_default().commits;
        let commit = git_id(format!("{repo} {}", commits.len()).as_bytes());
        commits.push((commit.clone(), files));
        commit
    }

    /// [`Self::publish`] with the files that lie directly in a folder.
    pub fn publish_folder(&self, repo: &str, folder: &Path) -> String {
        let entries = std::fs::read_dir(folder).expect("a folder").flatten();
        let files: Vec<_> = entries
            .filter_map(|entry| {
                Some((entry.file_name().into_string().ok()?, std::fs::read(entry.path()).ok()?))
            })
            .collect();
        self.publish(repo, &files.iter().map(|(name, bytes)| (name.as_str(), &bytes[..])).collect::<Vec<_>>())
    }

    /// Has `name` stand for a published commit.
    pub fn branch(&self, repo: &str, name: &str, commit: &str) {
        self.state().repos.entry(repo.into()).or_default().branches.insert(name.into(), commit.into());
    }

    /// From now on anyone can list `repo`, but only this token sees its LFS checksums and gets its files.
    pub fn gate(&self, repo: &str, token: &str) {
        self.state().repos.entry(repo.into()).or_default().token = Some(token.into());
    }

    /// Spoils the next `times` answers whose path ends with `suffix` (without the query), redirects aside.
    pub fn fail(&self, suffix: &str, times: usize, fault: Fault) {
        self.state().faults.extend(std::iter::repeat_n((suffix.to_owned(), fault), times));
    }

    /// The requests since the last call.
    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.state().requests)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.as_ref().and_then(|state| state.lock().ok()).expect("a running hub")
    }
}

impl Drop for MockHub {
    fn drop(&mut self) {
        self.state = None;
        // Each listener notices at its next connection.
        for address in [self.hub, self.storage] {
            let _ = TcpStream::connect(address);
        }
    }
}

#[derive(Clone)]
struct Server {
    state: Weak<Mutex<State>>,
    hub: SocketAddr,
    storage: SocketAddr,
    is_storage: bool,
}

struct Response {
    status: u16,
    headers: String,
    body: Arc<[u8]>,
}

impl Response {
    fn new(status: u16, headers: String, body: &str) -> Self {
        Self { status, headers, body: body.as_bytes().into() }
    }

    fn empty(status: u16) -> Self {
        Self::new(status, String::new(), "")
    }
}

impl Server {
    fn serve(&self, mut stream: TcpStream) -> Option<()> {
        let lines: Vec<_> = BufReader::new(&stream)
            .lines()
            .map_while(|line| line.ok().filter(|line| !line.is_empty()))
            .collect();
        let header = |name: &str| {
            let mut headers = lines.iter().filter_map(|line| line.split_once(": "));
            headers.find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value)
        };
        let target = lines.first()?.split(' ').nth(1)?;
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let request = Request {
            path: unescape(path)?,
            range: header("range").map(String::from),
            token: header("authorization").map(|value| value.trim_start_matches("Bearer ").into()),
            is_storage: self.is_storage,
        };
        let (mut response, fault) = {
            let state = self.state.upgrade()?;
            let mut state = state.lock().ok()?;
            state.requests.push(request.clone());
            let response = self.answer(&state, &request, path, query).unwrap_or(Response::empty(404));
            let due = state
                .faults
                .iter()
                .position(|(suffix, _)| request.path.ends_with(suffix) && response.status == 200);
            (response, due.map(|index| state.faults.remove(index).1))
        };

        match fault {
            Some(Fault::Status(status)) => response = Response::empty(status),
            Some(Fault::RetryAfter(seconds)) => {
                response = Response::new(429, format!("retry-after: {seconds}\r\n"), "")
            }
            Some(Fault::RateLimit(limits)) => {
                response = Response::new(429, format!("ratelimit: {limits}\r\n"), "")
            }
            Some(Fault::Page(page)) => response = Response::new(200, String::new(), page),
            Some(Fault::Loop) => response = Response::new(302, format!("location: {target}\r\n"), ""),
            Some(Fault::HangUp) => return None,
            Some(Fault::Delay(delay)) => thread::sleep(delay),
            Some(Fault::Corrupt) => *Arc::make_mut(&mut response.body).last_mut()? ^= 1,
            _ => {}
        }
        let Response { mut status, mut headers, body } = response;
        let mut body = &body[..];
        let is_whole = status != 200 || matches!(fault, Some(Fault::IgnoreRange | Fault::Page(_)));
        if let Some(range) = request.range.filter(|_| !is_whole) {
            let (first, last) = range.strip_prefix("bytes=")?.split_once('-')?;
            let (first, last) =
                (first.parse().ok()?, last.parse().unwrap_or(usize::MAX).min(body.len().checked_sub(1)?));
            headers += &format!("content-range: bytes {first}-{last}/{}\r\n", body.len());
            (status, body) = (206, body.get(first..=last)?);
        }
        let head = format!(
            "HTTP/1.1 {status} Mock\r\ncontent-length: {}\r\nconnection: close\r\n{headers}\r\n",
            body.len()
        );
        if let Some(Fault::Cut(len)) = fault {
            body = &body[..len.min(body.len())];
        }
        stream.write_all(head.as_bytes()).and_then(|()| stream.write_all(body)).ok()
    }

    fn answer(&self, state: &State, request: &Request, raw_path: &str, query: &str) -> Option<Response> {
        if request.token.as_deref() == Some(EXPIRED_TOKEN) {
            return Some(Response::empty(401));
        }
        // A revision's own slashes are escaped.
        let parts = raw_path[1..].split('/').map(unescape).collect::<Option<Vec<_>>>()?;
        let parts = Vec::from_iter(parts.iter().map(String::as_str));
        let (route, owner, name, revision, file) = match parts[..] {
            ["api", "models", owner, name, route @ ("revision" | "tree"), revision] => {
                (route, owner, name, revision, &[][..])
            }
            ["api", "resolve-cache", owner, name, revision, ref file @ ..]
            | ["storage", owner, name, revision, ref file @ ..] => ("bytes", owner, name, revision, file),
            [owner, name, "resolve", revision, ref file @ ..] => ("resolve", owner, name, revision, file),
            _ => return None,
        };
        let repo = state.repos.get(&format!("{owner}/{name}"))?;
        let revision = repo.branches.get(revision).map_or(revision, String::as_str);
        let (commit, files) =
            repo.commits.iter().rfind(|(commit, _)| revision == "main" || commit.starts_with(revision))?;
        let has_access = repo.token.is_none() || repo.token == request.token || self.is_storage;
        Some(match route {
            "revision" => Response::new(200, String::new(), &format!(r#"{{"sha": "{commit}"}}"#)),
            "tree" => {
                let start = query.split_once("cursor=").map_or(Some(0), |(_, cursor)| cursor.parse().ok())?;
                let nodes: Vec<_> = files
                    .iter()
                    .skip(start)
                    .take(PAGE)
                    .map(|(path, file)| node(path, file, has_access))
                    .collect();
                let link = format!(
                    "link: <http://{}{raw_path}?cursor={}>; rel=\"next\"\r\n",
                    self.hub,
                    start + PAGE
                );
                let link = if start + PAGE < files.len() { link } else { String::new() };
                Response::new(200, link, &format!("[{}]", nodes.join(",")))
            }
            _ if !has_access => Response::empty(if request.token.is_some() { 403 } else { 401 }),
            "resolve" => {
                let place = if is_lfs(raw_path) {
                    format!("http://{}/storage", self.storage)
                } else {
                    "/api/resolve-cache".into()
                };
                Response::new(
                    302,
                    format!("location: {place}{}\r\n", raw_path.replacen("/resolve/", "/", 1)),
                    "",
                )
            }
            _ => Response { body: files.get(&file.join("/"))?.bytes.clone(), ..Response::empty(200) },
        })
    }
}

fn node(path: &str, File { bytes, checksum }: &File, has_access: bool) -> String {
    let size = bytes.len();
    let ids = if is_lfs(path) {
        let shown = if has_access { checksum.clone() } else { "*".repeat(64) };
        format!(r#""oid": "{}", "lfs": {{"oid": "{shown}", "size": {size}}}"#, git_id(checksum.as_bytes()))
    } else {
        format!(r#""oid": "{checksum}""#)
    };
    format!(r#"{{"type": "file", "path": {path:?}, "size": {size}, {ids}}}"#)
}

fn is_lfs(name: &str) -> bool {
    [".safetensors", ".gguf", ".bin", ".pth", ".onnx"].iter().any(|extension| name.ends_with(extension))
}

/// Git's SHA-1 of a blob.
fn git_id(bytes: &[u8]) -> String {
    hex(&Sha1::new_with_prefix(format!("blob {}\0", bytes.len())).chain_update(bytes).finalize())
}

fn unescape(path: &str) -> Option<String> {
    let mut parts = path.split('%');
    let mut bytes = parts.next()?.as_bytes().to_vec();
    for part in parts {
        bytes.push(u8::from_str_radix(part.get(..2)?, 16).ok()?);
        bytes.extend(part[2..].bytes());
    }
    String::from_utf8(bytes).ok()
}
