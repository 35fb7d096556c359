//! Every command that writes a file, when it is stopped and when the disk is full or closed to it.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use pewter_testing::hub::{Fault, MockHub};
use pewter_testing::{fixture, image_model};

use crate::downloads::online;
use crate::process::{send, unprivileged, wait_until, with_room};
use crate::support::{Home, Ran, Run, llama, read_logits};

const LOGITS: &str = "logits --device cpu -t 1 --tokens 1,2";
const EXPORT: &str = "shaders export --gpu-profile intel-uhd630";

/// Each command, the model that it takes, and what it writes in the folder `out`.
const WRITERS: [(&str, &str, &str); 5] = [
    (LOGITS, "llama", "logits"),
    (EXPORT, "llama", "new/kernels"),
    ("transcribe hello.flac --device cpu -t 1", "whisper", "hello.json"),
    ("image cup --size 32x32 --steps 1 --device cpu -t 1", "flux2-klein", "cup.png"),
    ("upscale small.png --device cpu -t 1", "esrgan-x2", "large.png"),
];

fn home() -> Home {
    let home = Home::new();
    fs::create_dir(home.path("out")).unwrap();
    fs::copy(fixture("sound/hello.flac"), home.path("hello.flac")).unwrap();
    fs::copy(fixture("images/small.png"), home.path("small.png")).unwrap();
    home
}

fn written(home: &Home) -> Vec<String> {
    let entries = home.path("out").read_dir().unwrap();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

fn set_mode(home: &Home, name: &str, mode: u32) {
    fs::set_permissions(home.path(name), Permissions::from_mode(mode)).unwrap();
}

/// Starts a command, and returns once it waits for a hub that does not answer.
fn stalled(hub: &MockHub, command: &mut Command) -> Child {
    hub.fail("main", 1, Fault::Delay(Duration::from_secs(60)));
    let child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    wait_until(|| !hub.take_requests().is_empty());
    child
}

fn save_chat(mut command: Command, prepare: impl Fn(&mut Command) -> &mut Command) -> Ran {
    let ran = prepare(&mut command).run_with_input(b"/save out/chat.json\n");
    assert_eq!(ran.status, Some(1), "{ran:?}");
    ran.says("cannot write out/chat.json")
}

#[test]
fn no_signal_leaves_a_partial_file() {
    let (home, hub) = (home(), MockHub::start());
    hub.publish_folder("org/tiny", &llama());
    for (command, _, output) in WRITERS {
        for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
            let mut command = online(&home, &hub, &format!("{command} -m org/tiny -o out/{output}"));
            let mut child = stalled(&hub, with_disposition(&mut command, libc::SIG_DFL));
            send(&child, signal);
            let status = child.wait().unwrap();
            assert_eq!(status.code().or(status.signal().map(|signal| 128 + signal)), Some(128 + signal));
            assert_eq!(written(&home), [""; 0], "{command:?} after signal {signal}");
        }
    }
}

fn with_disposition(command: &mut Command, of_hangup: libc::sighandler_t) -> &mut Command {
    // SAFETY: `signal` is safe after a fork, and installs no code here.
    unsafe {
        command.pre_exec(move || {
            libc::signal(libc::SIGHUP, of_hangup);
            Ok(())
        })
    }
}

#[test]
fn under_nohup_a_closed_terminal_changes_nothing() {
    let (home, hub) = (home(), MockHub::start());
    hub.publish_folder("org/tiny", &llama());
    hub.fail("main", 1, Fault::Delay(Duration::from_millis(300)));
    let mut command = online(&home, &hub, &format!("{LOGITS} -m org/tiny -o out/logits"));
    let mut child = with_disposition(&mut command, libc::SIG_IGN).stderr(Stdio::null()).spawn().unwrap();
    wait_until(|| !hub.take_requests().is_empty());
    send(&child, libc::SIGHUP);
    assert!(child.wait().unwrap().success());
    assert_eq!(written(&home), ["logits"]);
}

#[test]
fn a_disk_that_fills_leaves_nothing() {
    let home = home();
    for (command, model, output) in WRITERS {
        let model = Some(fixture(model)).filter(|model| model.exists()).unwrap_or_else(|| image_model(model));
        let mut command = home.pewter(&format!("{command} -o out/{output} -m"));
        with_room(command.arg(model), 50).fails(1, &format!("out/{output}: File too large")).says("has room");
        assert_eq!(written(&home), [""; 0], "{command:?}");
    }
    save_chat(home.pewter("chat --device cpu"), |command| with_room(command, 20));
    assert_eq!(written(&home), [""; 0]);
}

#[test]
fn what_is_read_only_is_refused_before_a_model_is_sought() {
    let home = home();
    home.write("kept", "old");
    set_mode(&home, "kept", 0o444);
    set_mode(&home, "out", 0o555);
    for (command, _, output) in WRITERS {
        let mut command = home.pewter(&format!("{command} -m org/absent -o out/{output}"));
        unprivileged(&mut command).fails(1, &format!("out/{output}: Permission denied"));
    }
    save_chat(home.pewter("chat --device cpu"), unprivileged).says("Permission denied");
    unprivileged(&mut home.pewter(&format!("{LOGITS} -m org/absent -o kept")))
        .fails(1, "kept: Permission denied");
    home.pewter(&format!("{LOGITS} -m org/absent -o new/")).fails(1, "cannot write new/");
}

#[test]
fn a_link_is_written_through_and_a_name_may_be_as_long_as_any() {
    let home = home();
    let long = "n".repeat(250);
    symlink(&long, home.path("out/link")).unwrap();
    // First the link leads nowhere, and then to the first run's file.
    for (tokens, rows) in [("", 2), (",3", 3)] {
        home.pewter(&format!("{LOGITS}{tokens} -o out/link")).ok();
        assert!(home.path("out/link").is_symlink());
        assert_eq!(read_logits(&home.path("out").join(&long)).len(), rows);
    }
}

#[test]
fn an_export_replaces_another_but_not_a_projects_own_files() {
    let home = home();
    home.write("out/notes", "mine");
    for _ in 0..2 {
        let ran = home.pewter(&format!("{EXPORT} -o out")).ok();
        assert!(
            ran.stdout.contains("sh out/build.sh") && ran.stdout.contains(" out/kernels.metallib"),
            "{ran:?}"
        );
    }
    assert!(home.path("out/notes").exists() && written(&home).iter().all(|name| !name.contains("partial")));
    for name in ["build.sh", "manifest.json"] {
        home.write(name, "{}");
        home.pewter(&format!("{EXPORT} -o .")).fails(1, &format!("{name} is not part of an export"));
    }
}

#[test]
fn a_transcript_for_a_dash_is_printed() {
    let home = home();
    let mut command = home.pewter("transcribe hello.flac --device cpu -t 1 --json -o - -m");
    assert!(command.arg(fixture("whisper")).json()["segments"].is_array() && !home.path("-").exists());
}

#[test]
fn ctrl_c_leaves_a_download_incomplete_and_the_next_resumes_it() {
    let (home, hub) = (Home::new(), MockHub::start());
    hub.publish_folder("org/tiny", &llama());
    hub.fail(".safetensors", 1, Fault::Cut(1000));
    hub.fail(".safetensors", 1, Fault::Delay(Duration::from_secs(60)));
    let mut child = online(&home, &hub, "pull org/tiny").stderr(Stdio::null()).spawn().unwrap();
    wait_until(|| resumes_at(&hub, 1000));
    send(&child, libc::SIGINT);
    assert_eq!(child.wait().unwrap().code(), Some(130));
    assert_resumes(&home, &hub, 1000);
}

#[test]
fn a_disk_that_fills_leaves_a_download_incomplete_and_the_next_resumes_it() {
    let (home, hub) = (Home::new(), MockHub::start());
    hub.publish_folder("org/tiny", &llama());
    let room = llama().join("model.safetensors").metadata().unwrap().len() - 1;
    with_room(&mut online(&home, &hub, "pull org/tiny"), room as _).fails(1, "HF_HOME");
    assert_resumes(&home, &hub, room);
}

fn resumes_at(hub: &MockHub, byte: u64) -> bool {
    let requests = hub.take_requests().into_iter().filter(|request| request.is_storage);
    requests.filter_map(|request| request.range).any(|range| range.starts_with(&format!("bytes={byte}-")))
}

#[track_caller]
fn assert_resumes(home: &Home, hub: &MockHub, byte: u64) {
    assert!(home.pewter("list").ok().stdout.contains("no: incomplete"));
    home.pewter("info org/tiny").fails(1, "org/tiny (incomplete)");
    hub.take_requests();
    let folder = online(home, hub, "pull org/tiny").ok().stdout;
    assert!(resumes_at(hub, byte));
    let weights = |folder: &std::path::Path| fs::read(folder.join("model.safetensors")).unwrap();
    assert!(weights(folder.trim_end().as_ref()) == weights(&llama()));
}

#[test]
fn a_read_only_cache_serves_what_it_holds_and_names_itself_otherwise() {
    let (home, hub) = (Home::new(), MockHub::start());
    for repo in ["org/held", "org/other"] {
        hub.publish_folder(repo, &llama());
    }
    online(&home, &hub, "pull org/held").ok();
    let chmod = |mode| Command::new("chmod").args(["-R", mode]).arg(home.path("hf")).ok();
    chmod("a-w");
    let run = |arguments: &str| unprivileged(&mut online(&home, &hub, arguments)).run();
    run("generate hi -n 1 --device cpu -m org/held").ok();
    run("pull org/held").ok();
    assert_eq!(run("pull org/other").says("set HF_HOME to a folder that you can write to").status, Some(1));
    assert_eq!(run("rm org/held").says("Permission denied").status, Some(1));
    set_mode(&home, "hf", 0o000);
    run("list").ok().says("cannot list the downloads");
    run("info hf/hub/model.gguf").says("cannot open hf/hub/model.gguf: Permission denied");
    set_mode(&home, "hf", 0o755);
    chmod("u+w");
}
