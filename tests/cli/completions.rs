//! Shell completions and man pages.

use crate::support::{Home, Run};

#[test]
fn each_shell_gets_its_own_script() {
    for (shell, registration) in [
        ("bash", "complete -F _pewter"),
        ("ZSH", "#compdef pewter"),
        ("fish", "complete -c pewter"),
        ("elvish", "edit:completion:arg-completer[pewter]"),
        ("powershell", "Register-ArgumentCompleter -Native -CommandName 'pewter'"),
    ] {
        let ran = Home::new().pewter(&format!("completions {shell}")).ok();
        assert!(ran.stdout.contains(registration) && ran.stdout.contains("gpu-memory"), "{shell}");
        assert_eq!(ran.stderr, "");
    }
    Home::new().pewter("completions tcsh").fails(2, "bash, elvish, fish, powershell, zsh");
}

#[cfg(unix)]
#[test]
fn bash_completes_commands_options_and_values() {
    let home = Home::new();
    home.write("script", home.pewter("completions bash").ok().stdout);
    // Calls the function as bash does on Tab: with the command, the word so far, and the word before.
    let tab = r#"source ./script; COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        _pewter pewter "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[@]}""#;
    for (typed, offered) in [
        ("pewter tra", "transcribe\n"),
        ("pewter generate --top", "--top-k --top-p\n"),
        ("pewter shaders export --kv-cache q", "q8_0\n"),
        ("pewter generate -m scr", "script\n"),
    ] {
        let mut bash = std::process::Command::new("bash");
        bash.args(["-c", tab, "bash"]).args(typed.split(' ')).current_dir(home.path(""));
        assert_eq!(bash.ok().stdout, offered, "{typed}");
    }
}

#[test]
fn a_closed_pipe_ends_the_script_quietly() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert_eq!(Home::new().pewter("completions bash").stdout(writer).ok().stderr, "");
}

#[test]
fn every_command_has_a_man_page_with_its_options() {
    let home = Home::new();
    home.pewter("man -o share/man1").ok();
    let page = |name: &str| {
        std::fs::read_to_string(home.path(&format!("share/man1/{name}.1"))).unwrap().replace("\\-", "-")
    };
    let help = home.pewter("--help").ok().stdout;
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands: Vec<&str> = listed.map_while(|line| line.split_whitespace().next()).collect();
    assert!(commands.contains(&"generate"), "{help}");
    for command in commands.into_iter().filter(|command| *command != "help") {
        assert!(page("pewter").contains(&format!("pewter-{command}(1)")), "{command}");
        let (page, help) = (page(&format!("pewter-{command}")), home.pewter(command).arg("-h").ok().stdout);
        let option_lines = help.lines().filter(|line| line.trim_start().starts_with('-'));
        for option in option_lines.filter_map(|line| line.split(' ').find(|word| word.starts_with("--"))) {
            assert!(page.contains(option), "{command} {option}");
        }
    }
    assert!(page("pewter-shaders-export").contains("--target"));
    home.pewter("man -o share/man1/pewter.1").fails(1, "cannot make the folder");
}
