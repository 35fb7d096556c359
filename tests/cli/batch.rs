//! `generate --batch`.

use serde_json::{Value, json};

use crate::support::{Home, Ran, Run};

const GENERATE: &str = "generate --device cpu -t 1";

fn lines(ran: &Ran) -> Vec<Value> {
    ran.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn each_line_gets_the_reply_that_it_gets_alone() {
    let home = Home::new();
    let cases = [
        (json!({"prompt": "slow", "max_tokens": 30}), "--system terse --temp 0 -n 30 slow"),
        (json!({"prompt": "plain", "seed": null}), "--system terse --temp 0 -n 4 plain"),
        (json!({"messages": [{"role": "user", "content": "hi"}]}), "--system terse --temp 0 -n 4 hi"),
        (
            json!({"messages": [{"role": "system", "content": "own"}, {"role": "user", "content": "hi"}]}),
            "--system own --temp 0 -n 4 hi",
        ),
        (
            json!({"prompt": "hot", "temperature": 2, "top_k": 9.0, "seed": 5.0}),
            "--system terse --temp 2 --top-k 9 --seed 5 -n 4 hot",
        ),
    ];
    let file: String = cases.iter().map(|(line, _)| format!("{line}\r\n \r\n")).collect();
    home.write("requests", format!("\u{feff}{file}"));
    let ran = home.pewter(&format!("{GENERATE} --system terse --temp 0 -n 4 --batch requests")).ok();
    let results = lines(&ran.says("replies were cut"));
    assert_eq!(results.len(), cases.len());
    for (mut result, (_, options)) in results.into_iter().zip(cases) {
        let mut alone = home.pewter(&format!("{GENERATE} --json {options}")).json();
        assert!(result["timings"].take().is_object() && alone["timings"].take().is_object());
        assert_eq!(result, alone, "{options}");
    }
}

#[test]
fn more_lines_than_threads_come_back_in_order() {
    let line =
        |index: usize| format!("{}\n", json!({"prompt": "x", "schema": {"const": format!("n{index}")}}));
    let input: String = (0..80).map(line).collect();
    let ran = Home::new().pewter(&format!("{GENERATE} --batch -")).run_with_input(input.as_bytes()).ok();
    let texts = Vec::from_iter(lines(&ran).into_iter().map(|result| result["text"].clone()));
    assert_eq!(texts, Vec::from_iter((0..80).map(|index| json!(format!("\"n{index}\"")))));
}

#[test]
fn a_bad_line_is_named_and_the_others_still_run() {
    let bad: [(&[u8], &str); 11] = [
        (b"{\"prompt\": ", "not valid JSON"),
        (b"{\"prompt\": \"\xff\"}", "not UTF-8"),
        (br#"{"messages": [{"role": "User", "content": "a"}]}"#, r#"the role "User"; write "user""#),
        (br#"{"prompt": "a", "seed": 1.5}"#, "seed is wrong"),
        (b"[1]", "not a JSON object"),
        (b"{}", "either a prompt or messages"),
        (br#"{"prompt": "a", "messages": []}"#, "either a prompt or messages"),
        (br#"{"messages": []}"#, "no messages"),
        (br#"{"prompt": "a", "temp": 1}"#, "\"temp\" is not a field"),
        (br#"{"prompt": "a", "max_tokens": -1}"#, "max_tokens is wrong"),
        (br#"{"prompt": "a", "top_p": 95}"#, "top-p is 95"),
    ];
    let home = Home::new();
    let good = br#"{"prompt": "a"}"#.as_slice();
    home.write("requests", [&[good, b""], &bad.map(|(line, _)| line)[..], &[good]].concat().join(&b'\n'));
    let ran = home.pewter(&format!("{GENERATE} --temp 0 -n 2 --batch requests")).run();
    let ran = ran.says("11 of 13 requests in requests failed, first line 3");
    let results = lines(&ran);
    assert_eq!((ran.status, results.len()), (Some(1), 13));
    assert!(results[0]["tokens"].is_array() && results[0]["tokens"] == results[12]["tokens"]);
    for ((result, (_, cause)), number) in results[1..].iter().zip(bad).zip(3..) {
        let error = result["error"].as_str().unwrap();
        assert!(error.starts_with(&format!("line {number}: ")) && error.contains(cause), "{error}");
        assert_eq!(result["line"], number);
    }
    home.pewter("generate --batch requests hi").fails(2, "cannot be used with");
    home.pewter("generate --batch missing").fails(1, "cannot read missing");
    home.pewter(&format!("{GENERATE} --batch -")).ok().says("standard input holds no requests");
}

#[test]
fn a_missing_reasoning_switch_is_reported_once() {
    let input = "{\"prompt\": \"a\"}\n".repeat(3);
    let home = Home::new();
    let ran =
        home.pewter(&format!("{GENERATE} --think on -n 1 --batch -")).run_with_input(input.as_bytes()).ok();
    assert_eq!(ran.stderr.matches("no switch for reasoning").count(), 1, "{ran:?}");
}

#[cfg(target_os = "linux")]
#[test]
fn a_gigabyte_of_addresses_is_enough_for_many_lines_at_once() {
    use std::os::unix::process::CommandExt;
    let (home, limit) = (Home::new(), libc::rlimit { rlim_cur: 1 << 30, rlim_max: 1 << 30 });
    let mut command = home.pewter(&format!("{GENERATE} -n 2 --batch -"));
    // SAFETY: `setrlimit` is safe after a fork, and its pointer outlives the call.
    unsafe {
        command.pre_exec(move || crate::process::succeeded(libc::setrlimit(libc::RLIMIT_AS, &limit)));
    }
    assert_eq!(lines(&command.run_with_input(&b"{\"prompt\": \"a\"}\n".repeat(200)).ok()).len(), 200);
}

#[test]
fn an_array_or_indented_objects_are_the_same_batch() {
    let requests = json!([{"prompt": "a"}, {"prompt": "b", "temp": 1}, {"prompt": "c", "stop": ["x", "y"]}]);
    let each = requests.as_array().unwrap();
    let run = |text: String| {
        Home::new().pewter(&format!("{GENERATE} --temp 0 -n 3 --batch -")).run_with_input(text.as_bytes())
    };
    let outcome =
        |ran: &Ran| Vec::from_iter(lines(ran).iter().map(|one| json!([one["tokens"], one["line"]])));
    let expected = outcome(&run(each.iter().map(|one| format!("{one}\n")).collect()));
    assert!(expected[0][0].is_array() && expected[1][1] == 2 && expected.len() == 3);
    for text in [
        requests.to_string(),
        format!("\u{feff}\n{requests:#}\n").replace('\n', "\r\n"),
        each.iter().map(|one| format!("{one:#}\n")).collect(),
    ] {
        assert_eq!(outcome(&run(text).says("1 of 3 requests").says("first request 2")), expected);
    }
    let cut = run("[\n\n  {\"prompt\": \"a\"},\n  {prompt}\n]".into()).says("not valid JSON").says("line 4");
    assert_eq!((cut.status, cut.stdout.as_str()), (Some(1), ""));
}

#[cfg(unix)]
#[test]
fn a_signal_keeps_what_finished_behind_a_slow_line() {
    use std::os::unix::process::ExitStatusExt;
    use std::process::Stdio;
    const WINDOW: usize = 256;
    for (signal, status) in [(libc::SIGINT, 130 << 8), (libc::SIGTERM, libc::SIGTERM)] {
        // A line whose picture is a pipe stays unfinished for as long as the test holds that open.
        let home = Home::new();
        let pipes = ["first", "last"].map(|name| home.path(name));
        assert!(std::process::Command::new("mkfifo").args(&pipes).status().unwrap().success());
        let [first, last] =
            ["first", "last"].map(|name| format!("{}\n", json!({"prompt": "a", "image": name})));
        let quick = |count| "{\"prompt\": \"a\"}\n".repeat(count);
        home.write("requests", [first, quick(WINDOW - 2), last, quick(3000)].concat());
        let mut command = home.pewter(&format!("{GENERATE} -n 1 --batch requests"));
        let child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let _open = pipes.map(|pipe| std::fs::File::options().write(true).open(pipe).unwrap());
        crate::process::send(&child, signal);
        let output = child.wait_with_output().unwrap();
        assert_eq!(output.status.into_raw(), status);

        // When the last line of the window began, at most 30 others were still running.
        let results = lines(&output.into());
        let finished = results.iter().filter(|result| result["tokens"].is_array()).count();
        assert!((WINDOW - 32..WINDOW - 1).contains(&finished) && results.len() < WINDOW, "{finished}");
        assert_eq!(results[0], json!({"error": "line 1: it was interrupted; send it again", "line": 1}));
        assert!(
            results.iter().zip(1..).all(|(one, number)| one["tokens"].is_array() || one["line"] == number)
        );
    }
}
