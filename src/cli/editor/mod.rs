//! Where entries come from: a line editor on a terminal, or else the lines of standard input.

pub mod paths;
pub mod syntax;

use std::io::{self, IsTerminal};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use clap::Args;
use clap::builder::FalseyValueParser;
use pewter_runtime::Options;
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Cmd, Config, DefaultEditor, KeyCode, KeyEvent, Modifiers};

use self::syntax::{closes_quotes, opens_quotes};
use super::failure::{Failure, Result};
use super::interrupt::Caught;
use super::{input, terminal};

const PROMPT: &str = ">>> ";
const NEXT_PROMPT: &str = "... ";
const HISTORY_ENTRIES: usize = 1000;

#[derive(Args)]
pub struct HistoryOption {
    /// Neither read nor keep the history of what is typed
    #[arg(long, env = "PEWTER_NO_HISTORY", hide_env = true, value_parser = FalseyValueParser::new())]
    no_history: bool,
}

impl HistoryOption {
    pub fn file(&self, options: &Options, name: &str) -> Option<PathBuf> {
        options.cache_dir().filter(|_| !self.no_history).map(|folder| folder.join(name))
    }
}

pub enum Source {
    Terminal { editor: Box<DefaultEditor>, history: Option<PathBuf> },
    Pipe(input::Lines),
}

enum Line {
    Text(String),
    Interrupted,
    End,
}

impl Source {
    /// `history` is the file that keeps what is typed from one run to the next.
    pub fn open(history: Option<PathBuf>) -> Result<Self> {
        if !io::stdin().is_terminal() {
            return Ok(Self::Pipe(input::Lines::open(Path::new(input::STDIN))?));
        }
        // With the replies going to a file, the prompt must not go there too.
        let behavior = if io::stdout().is_terminal() { Behavior::Stdio } else { Behavior::PreferTerm };
        let config = Config::builder().behavior(behavior).history_ignore_space(true);
        let config = config.max_history_size(HISTORY_ENTRIES).map_err(unusable)?.build();
        let mut editor = Box::new(DefaultEditor::with_config(config).map_err(unusable)?);
        editor.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
        let history = history.filter(|path| {
            let loaded = if path.exists() { editor.load_history(path) } else { Ok(()) };
            loaded.inspect_err(|error| warn_of_history(path, error)).is_ok()
        });
        Ok(Self::Terminal { editor, history })
    }

    /// Hands each entry to `act` until it breaks or the input ends. An entry that fails is only reported.
    pub fn each_entry(mut self, mut act: impl FnMut(&str) -> Result<ControlFlow<()>>) -> Result {
        // On a terminal, a Ctrl-C that just misses the work must not end the program.
        let _interrupts = self.is_terminal().then(Caught::new);
        if self.is_terminal() {
            terminal::note("/help lists the commands, and Ctrl-D leaves");
        }
        let mut failed = 0;
        while let Some(text) = self.next_entry()? {
            match act(&text) {
                Ok(ControlFlow::Continue(())) => {}
                Ok(ControlFlow::Break(())) => break,
                Err(Failure::Failed(message) | Failure::Usage(message)) => {
                    terminal::error(&message);
                    failed += 1;
                }
                Err(Failure::ClosedPipe) => return Err(Failure::ClosedPipe),
            }
        }
        // A person has seen the errors. A script learns of them here.
        if failed > 0 && !self.is_terminal() {
            return Err(Failure::Failed(format!("{failed} of the entries failed; see above")));
        }
        Ok(())
    }

    fn is_terminal(&self) -> bool {
        matches!(self, Self::Terminal { .. })
    }

    /// The next entry, of however many lines, or `None` at the end of the input.
    fn next_entry(&mut self) -> Result<Option<String>> {
        'entry: loop {
            let mut entry = match self.line(PROMPT)? {
                Line::Text(line) => line,
                Line::Interrupted => {
                    terminal::note("Ctrl-D or /exit leaves");
                    continue;
                }
                Line::End => return Ok(None),
            };
            let mut is_open = opens_quotes(&entry);
            while is_open {
                match self.line(NEXT_PROMPT)? {
                    Line::Text(line) => {
                        is_open = !closes_quotes(&line);
                        entry.extend(["\n", &line]);
                    }
                    Line::End if !self.is_terminal() => {
                        let message = r#"the input ended within """; close it with another """"#;
                        return Err(Failure::Failed(message.into()));
                    }
                    Line::Interrupted | Line::End => continue 'entry,
                }
            }
            self.remember(&entry);
            return Ok(Some(entry));
        }
    }

    fn line(&mut self, prompt: &str) -> Result<Line> {
        match self {
            Self::Pipe(lines) => lines
                .next()
                .map_or(Ok(Line::End), |line| line?.text_in(Path::new(input::STDIN)).map(Line::Text)),
            Self::Terminal { editor, .. } => loop {
                return match editor.readline(prompt) {
                    Ok(line) => Ok(Line::Text(line)),
                    Err(ReadlineError::Interrupted) => Ok(Line::Interrupted),
                    Err(ReadlineError::Eof) => Ok(Line::End),
                    // A stray byte must not cost the conversation.
                    Err(ReadlineError::Io(error)) if error.kind() == io::ErrorKind::InvalidData => {
                        terminal::error("that was not UTF-8 text; set the terminal to UTF-8");
                        continue;
                    }
                    Err(error) => Err(unusable(error)),
                };
            },
        }
    }

    /// Writes at once, so that neither a crash nor a second process loses an entry.
    fn remember(&mut self, entry: &str) {
        let Self::Terminal { editor, history } = self else { return };
        let is_new = editor.add_history_entry(entry).unwrap_or(false);
        *history = history.take().filter(|path| {
            let mut append = || {
                path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
                editor.append_history(path)
            };
            !is_new || append().inspect_err(|error| warn_of_history(path, error)).is_ok()
        });
    }
}

fn warn_of_history(path: &Path, error: &ReadlineError) {
    tracing::warn!(
        "cannot use {} ({error}), so the history is not kept; PEWTER_CACHE_DIR sets another folder",
        path.display()
    );
}

fn unusable(error: ReadlineError) -> Failure {
    Failure::Failed(format!("cannot read from the terminal: {error}; pipe the messages in instead"))
}
