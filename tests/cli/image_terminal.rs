//! `pewter image` on a pseudo-terminal, and under Ctrl-C.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use pewter_media::picture::Raster;

use crate::process::on_terminal;
use crate::support::{Home, Run};
use crate::terminal::{CTRL_C, EDITING, Terminal};

const KITTY: &str = "\x1b_G";
const ITERM: &str = "\x1b]1337;File=";

/// What a terminal with these variables is sent.
fn shown(home: &Home, options: &str, variables: &[(&str, &str)]) -> String {
    let mut command = home.with_image_model("z-image", &format!("image cup --steps 1 -o out.png {options}"));
    command.envs(variables.iter().copied());
    on_terminal(command)
}

#[test]
fn kitty_gets_the_picture_in_chunks() {
    let home = Home::new();
    let shown = shown(&home, "--size 112x80", &[("KITTY_WINDOW_ID", "1")]);
    let chunks = shown.split(KITTY).skip(1).map(|rest| rest.split_once("\x1b\\").unwrap().0);
    let (keys, texts): (Vec<&str>, Vec<&str>) = chunks.map(|chunk| chunk.split_once(';').unwrap()).unzip();
    let ["a=T,f=100,q=2,m=1", middle @ .., "m=0"] = &keys[..] else { panic!("{keys:?}") };
    assert!(middle.iter().all(|keys| *keys == "m=1") && texts.iter().all(|text| text.len() <= 4096));
    let png = STANDARD.decode(texts.concat()).unwrap();
    assert!(png.starts_with(b"\x89PNG"));
    assert_eq!(Raster::decode("it", &png).unwrap(), home.picture("out.png"));
}

#[test]
fn iterm_gets_a_large_picture_scaled_down() {
    let shown = shown(&Home::new(), "--size 800x80", &[("TERM_PROGRAM", "iTerm.app")]);
    let sequence = shown.split_once(ITERM).unwrap().1.split_once('\x07').unwrap().0;
    let (keys, text) = sequence.split_once(':').unwrap();
    let file = STANDARD.decode(text).unwrap();
    assert_eq!(keys, format!("inline=1;size={}", file.len()));
    assert_eq!(Raster::decode("it", &file).unwrap().colours.size(), [64, 640]);
}

#[test]
fn no_picture_goes_where_it_is_not_wanted() {
    let (home, kitty) = (Home::new(), ("KITTY_WINDOW_ID", "1"));
    for shown in [
        shown(&home, "--size 32x32", &[]),
        shown(&home, "--size 32x32 --no-preview", &[kitty]),
        shown(&home, "--size 32x32", &[kitty, ("TMUX", "1")]),
        shown(&home, "--size 32x32", &[kitty, ("TERM_PROGRAM", "vscode")]),
    ] {
        assert!(
            shown.contains("Drew 32x32") && !shown.contains(KITTY) && !shown.contains(ITERM),
            "{shown:?}"
        );
    }
    let ran = home.sketch("cup -o out.png").env("TERM", "xterm-kitty").ok();
    assert!(ran.stdout == "out.png\n" && !ran.stderr.contains('\x1b'), "{ran:?}");
}

#[test]
fn a_terminal_is_asked_for_prompts_and_ctrl_c_stops_only_the_picture() {
    let home = Home::new();
    let mut terminal = Terminal::start(home.sketch("--no-history"));
    assert!(terminal.enter("/help\r").contains("/again"));
    assert!(terminal.enter("a cup\r").contains("image-1.png"));
    assert!(terminal.enter("/size 7\r").contains("error:"));
    terminal.enter("/size 256x256\r");
    assert!(terminal.enter("/steps 1000\r").contains("Size 256x256, steps 1000"));

    terminal.press("a jug\r");
    terminal.expect(" of 1000");
    terminal.expect(" left");
    terminal.press(CTRL_C);
    terminal.expect("Stopped");
    terminal.expect(EDITING);
    assert_eq!(home.names(), ["image-1.png"]);

    terminal.enter("/size 32x48\r");
    terminal.enter("/steps 1\r");
    assert!(terminal.enter("/again\r").contains("image-2.png"));
    terminal.leave();
    assert_eq!(home.png_text("image-2.png", "prompt"), "a jug");
    assert_eq!(home.picture("image-2.png").colours.size(), [48, 32]);
}

#[test]
fn ctrl_c_exits_with_130_and_keeps_only_finished_pictures() {
    let home = Home::new();
    let mut command = home.sketch("cup --count 2000 -o out.png");
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut paths = BufReader::new(child.stdout.take().unwrap()).lines();
    assert_eq!(paths.next().unwrap().unwrap(), "out-1.png");
    // SAFETY: `kill` takes no pointers, and the child has not been waited for, so the id is still its own.
    assert_eq!(unsafe { libc::kill(child.id() as libc::pid_t, libc::SIGINT) }, 0);
    assert_eq!(child.wait().unwrap().code(), Some(130));
    let count = home.names().len();
    assert!((1..2000).contains(&count));
    for number in 1..=count {
        assert_eq!(home.picture(&format!("out-{number}.png")).colours.size(), [32, 32]);
    }
}
