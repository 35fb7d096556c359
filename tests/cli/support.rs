//! Runs the binary in a home of its own, where it can reach no hub but a mock.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use serde_json::Value;
use tempfile::TempDir;

/// What the binary needs to start and to find a GPU driver.
const INHERITED: [&str; 10] =
    ["GALLIVM_", "PATH", "SYSTEMROOT", "TMP", "LD_", "DYLD_", "VK_", "LP_", "MESA_", "XDG_"];

/// A user's home and working folder.
pub struct Home(TempDir);

impl Home {
    pub fn new() -> Self {
        Self(tempfile::Builder::new().prefix("pewter é ").tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), bytes).unwrap();
    }

    pub fn names(&self) -> Vec<String> {
        let entries = self.0.path().read_dir().unwrap();
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
    }

    /// Copies the Llama fixture to the folder `model`, for a test to change.
    pub fn with_model() -> Self {
        let home = Self::new();
        std::fs::create_dir(home.path("model")).unwrap();
        for entry in llama().read_dir().unwrap().map(Result::unwrap) {
            std::fs::copy(entry.path(), home.path("model").join(entry.file_name())).unwrap();
        }
        home
    }

    pub fn edit_json(&self, name: &str, edit: impl FnOnce(&mut Value)) {
        let mut value = serde_json::from_slice(&std::fs::read(self.path(name)).unwrap()).unwrap();
        edit(&mut value);
        self.write(name, value.to_string());
    }

    /// `pewter` with these arguments, split at spaces. Its default model is the Llama fixture.
    pub fn pewter(&self, arguments: &str) -> Command {
        let is_inherited = |name: &str| INHERITED.iter().any(|start| name.to_uppercase().starts_with(start));
        let mut command = Command::new(env!("CARGO_BIN_EXE_pewter"));
        command.args(arguments.split_whitespace()).current_dir(&self.0).stdin(Stdio::null());
        command
            .env_clear()
            .envs(std::env::vars_os().filter(|(name, _)| is_inherited(&name.to_string_lossy())));
        // The driver keeps its real shader cache, as a software one takes long to compile.
        if let (None, Some(home)) = (std::env::var_os("XDG_CACHE_HOME"), std::env::home_dir()) {
            command.env("XDG_CACHE_HOME", home.join(".cache"));
        }
        command.env("HOME", self.0.path()).env("USERPROFILE", self.0.path()).env("HF_HOME", self.path("hf"));
        command
            .env("OLLAMA_MODELS", self.path("ollama"))
            .env("HF_HUB_OFFLINE", "1")
            // Shared, so that a model's kernels are checked once.
            .env("PEWTER_CACHE_DIR", Path::new(env!("CARGO_TARGET_TMPDIR")).join("cache"))
            .env("PEWTER_MODEL", llama());
        command
    }
}

pub fn llama() -> PathBuf {
    pewter_testing::fixture("llama")
}

/// Whether there is an adapter, a software one included. If not, the test is skipped.
pub fn has_gpu() -> bool {
    static FOUND: LazyLock<bool> =
        LazyLock::new(|| Home::new().pewter("devices --json").json()[0]["id"] == "gpu:0");
    if !*FOUND {
        pewter_testing::skip("a GPU adapter");
    }
    *FOUND
}

/// Held by tests that keep every core busy, which would only slow each other down.
pub fn all_cores() -> MutexGuard<'static, ()> {
    static CORES: Mutex<()> = Mutex::new(());
    CORES.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn ids(value: &Value) -> Vec<u32> {
    serde_json::from_value(value.clone()).unwrap()
}

pub fn joined(ids: &[u32]) -> String {
    Vec::from_iter(ids.iter().map(u32::to_string)).join(",")
}

/// The rows of the file that `pewter logits` wrote.
pub fn read_logits(path: &Path) -> Vec<Vec<f32>> {
    let bytes = std::fs::read(path).unwrap();
    let tensor = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensor("logits").unwrap();
    assert_eq!((tensor.dtype(), tensor.shape().len()), (safetensors::Dtype::F32, 2));
    let row = |bytes: &[u8]| bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
    tensor.data().chunks(4 * tensor.shape()[1]).map(row).collect()
}

#[derive(Debug)]
pub struct Ran {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { status: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }
}

impl Ran {
    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.status, Some(0), "{self:?}");
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.status, Some(0), "{self:?}");
        serde_json::from_str(&self.stdout).unwrap()
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "{text:?} is not in {self:?}");
        self
    }
}

pub trait Run {
    fn run(&mut self) -> Ran;

    fn run_with_input(&mut self, input: &[u8]) -> Ran;

    #[track_caller]
    fn ok(&mut self) -> Ran {
        self.run().ok()
    }

    #[track_caller]
    fn json(&mut self) -> Value {
        self.run().json()
    }

    /// Expects this exit status, no result, and one error that holds `message`.
    #[track_caller]
    fn fails(&mut self, status: i32, message: &str) -> Ran {
        let ran = self.run();
        assert_eq!((ran.status, ran.stdout.as_str()), (Some(status), ""), "{ran:?}");
        assert_eq!(ran.stderr.lines().filter(|line| line.starts_with("error:")).count(), 1, "{ran:?}");
        ran.says(message)
    }
}

impl Run for Command {
    fn run(&mut self) -> Ran {
        self.output().unwrap().into()
    }

    fn run_with_input(&mut self, input: &[u8]) -> Ran {
        // Filled before the command starts, so that it never finds the pipe silent.
        let (reader, mut writer) = std::io::pipe().unwrap();
        writer.write_all(input).unwrap();
        drop(writer);
        self.stdin(reader).run()
    }
}
