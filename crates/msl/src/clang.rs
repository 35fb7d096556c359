//! Finds clang and runs it on MSL. What it makes is kept beside the build, under a hash of all that went into it.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Mutex, OnceLock};

use sha2::{Digest, Sha256};

use crate::Source;
use crate::source::with_bool_casts;

macro_rules! included {
    ($($name:literal),+) => { [$(($name, include_str!(concat!("../include/", $name)))),+] };
}
const FILES: [(&str, &str); 6] =
    included!["flags", "host.c", "host.h", "metal_stdlib", "simd/simd.h", "types.h"];

/// Older ones lack built-in functions that the headers use. `scripts/setup.sh` has the same number.
const OLDEST_VERSION: u32 = 19;
const PROCESSOR: &str = if cfg!(target_arch = "x86_64") { "-march=native" } else { "-mcpu=native" };
/// The lowest level at which fast math reorders anything.
const CODE: [&str; 5] = [PROCESSOR, "-O1", "-ffast-math", "-fno-strict-aliasing", "-fPIC"];
const MAX_ERROR_LINES: usize = 40;

pub struct Clang {
    program: PathBuf,
    folder: PathBuf,
    /// The hashes of the sources that it has found valid, which are also the lines of the file `valid`.
    valid: Mutex<HashSet<String>>,
}

impl Clang {
    /// `PEWTER_TEST_CLANG` or one on the path, or `None` after [`pewter_testing::skip`].
    pub fn find() -> Option<&'static Self> {
        static FOUND: OnceLock<Option<Clang>> = OnceLock::new();
        let found = FOUND.get_or_init(|| {
            let numbered =
                (OLDEST_VERSION..OLDEST_VERSION + 10).map(|version| format!("clang-{version}").into());
            let named =
                std::env::var_os("PEWTER_TEST_CLANG").into_iter().chain(["clang".into()]).chain(numbered);
            let (program, macros) = named.map(PathBuf::from).find_map(|program| {
                let macros = predefined_macros(&program)?;
                Some((program, macros))
            })?;
            Some(
                Self::prepare(program, &macros)
                    .unwrap_or_else(|error| panic!("cannot set clang up: {error}")),
            )
        });
        if found.is_none() {
            pewter_testing::skip(&format!("clang {OLDEST_VERSION} or later"));
        }
        found.as_ref()
    }

    fn prepare(program: PathBuf, macros: &str) -> io::Result<Self> {
        let inputs = FILES.iter().map(|(_, text)| *text).chain([
            macros,
            include_str!("clang.rs"),
            include_str!("source.rs"),
        ]);
        // A test is `target/PROFILE/deps/NAME`.
        let build = std::env::current_exe()?.ancestors().nth(2).map(Path::to_owned).unwrap_or_default();
        let folder = build.join("msl").join(hash(&String::from_iter(inputs)));
        let valid = fs::read_to_string(folder.join("valid")).unwrap_or_default();
        let clang = Self { program, folder, valid: Mutex::new(valid.lines().map(String::from).collect()) };
        fs::create_dir_all(clang.folder.join("simd"))?;
        let mut ready = File::options().create(true).append(true).open(clang.folder.join("ready"))?;
        ready.lock()?;
        if ready.metadata()?.len() == 0 {
            FILES.iter().try_for_each(|(name, text)| fs::write(clang.folder.join(name), text))?;
            let header =
                ["-x", "clcpp", "@flags", "-Xclang", "-emit-pch", "-c", "metal_stdlib", "-o", "library.pch"];
            clang.run(&header, "").map_err(io::Error::other)?;
            clang.run(&["-fvisibility=hidden", "-c", "host.c"], "").map_err(io::Error::other)?;
            ready.write_all(b"yes")?;
        }
        Ok(clang)
    }

    /// Gives clang's errors. One run takes many sources, since starting it takes longer than checking one.
    /// A source that has passed before is left out.
    pub fn type_check(&self, sources: &[Source]) -> Result<(), String> {
        let (mut code, mut new) = (String::new(), HashSet::new());
        for (number, Source { label, text, name, .. }) in sources.iter().enumerate() {
            let hash = hash(text);
            if !self.valid.lock().unwrap().contains(&hash) && new.insert(hash) {
                code += &format!("#undef {name}\n#define {name} kernel{number}\n");
                code += &format!("namespace source{number} {{\n#line 1 {label:?}\n{text}}}\n");
            }
        }
        if new.is_empty() {
            return Ok(());
        }
        self.run_on_msl(&["-fsyntax-only"], &code)?;
        let lines = String::from_iter(new.iter().flat_map(|hash| [hash, "\n"]));
        self.valid.lock().unwrap().extend(new);
        let file = File::options().create(true).append(true).open(self.folder.join("valid"));
        file.and_then(|mut file| file.write_all(lines.as_bytes())).map_err(|error| error.to_string())
    }

    /// Compiles `code` to a shared library, and leaves it beside that with the extension `metal`.
    pub(crate) fn library(&self, code: &str) -> Result<PathBuf, String> {
        let path = self.folder.join(hash(code)).with_extension("so");
        if !path.exists() {
            let partial = format!("{}-{:?}.partial", std::process::id(), std::thread::current().id());
            // The start files of fast math would flush denormals in the whole process.
            self.run_on_msl(&["-shared", "-nostartfiles", "-o", &partial, "-Wl,host.o", "-lm"], code)?;
            let kept = fs::write(path.with_extension("metal"), code);
            kept.and_then(|()| fs::rename(self.folder.join(partial), &path))
                .map_err(|error| error.to_string())?;
        }
        Ok(path)
    }

    fn run_on_msl(&self, arguments: &[&str], code: &str) -> Result<(), String> {
        let language = ["-x", "clcpp", "@flags", "-I.", "-include-pch", "library.pch", "-"];
        self.run(&[&language, arguments].concat(), &with_bool_casts(code))
    }

    fn run(&self, arguments: &[&str], input: &str) -> Result<(), String> {
        let mut command = Command::new(&self.program);
        command
            .current_dir(&self.folder)
            .args(CODE)
            .args(arguments)
            .stdin(Stdio::piped())
            .stderr(Stdio::piped());
        let output = command.spawn().and_then(|mut child| {
            // If it stops before it has read everything, its own errors say why.
            drop(child.stdin.take().map(|mut stdin| stdin.write_all(input.as_bytes())));
            child.wait_with_output()
        });
        let output = output.map_err(|error| format!("cannot run {}: {error}", self.program.display()))?;
        let errors = String::from_utf8_lossy(&output.stderr);
        let shown = || Vec::from_iter(errors.lines().take(MAX_ERROR_LINES)).join("\n");
        if output.status.success() {
            Ok(())
        } else {
            Err(format!("clang ended with {}:\n{}", output.status, shown()))
        }
    }
}

/// They tell its version and the processor's features. One that is missing or too old has none.
fn predefined_macros(program: &Path) -> Option<String> {
    let output = Command::new(program).args([PROCESSOR, "-x", "c", "-E", "-dM", "-"]).output().ok()?;
    let macros = String::from_utf8(output.stdout).ok()?;
    let version = macros.lines().find_map(|line| line.strip_prefix("#define __clang_major__ "))?;
    (version.parse::<u32>().ok()? >= OLDEST_VERSION).then_some(macros)
}

fn hash(text: &str) -> String {
    Sha256::digest(text)[..12].iter().map(|byte| format!("{byte:02x}")).collect()
}
