//! Where entries come from: a line editor on a terminal, or else the lines of standard input.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use clap::Args;
use clap::builder::FalseyValueParser;
use pewter_runtime::Options;
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Cmd, Config, DefaultEditor, KeyCode, KeyEvent, Modifiers};

use super::failure::{Failure, Result};
use super::interrupt::Caught;
use super::{input, terminal};

const PROMPT: &str = ">>> ";
const NEXT_PROMPT: &str = "... ";
const QUOTES: &str = r#"""""#;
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

pub enum Entry<'a> {
    /// It is not blank, and has lost its triple quotes.
    Text(&'a str),
    /// A name and its argument.
    Command(&'a str, &'a str),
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

    /// Hands each entry to `act` until `/exit` or the end of the input, and answers `/help` itself. The command `bare`
    /// takes no argument, like those two. An entry that fails is only reported.
    pub fn each_entry(mut self, help: &str, bare: &str, mut act: impl FnMut(Entry) -> Result) -> Result {
        // On a terminal, a Ctrl-C that just misses the work must not end the program.
        let _interrupts = self.is_terminal().then(Caught::new);
        if self.is_terminal() {
            terminal::note("/help lists the commands, and Ctrl-D leaves");
        }
        let mut failed = 0;
        while let Some(text) = self.next_entry()? {
            let result = match command(&text) {
                None if unquoted(&text).trim().is_empty() => continue,
                None => act(Entry::Text(unquoted(&text))),
                Some(("exit", "")) => break,
                Some(("help", "")) => {
                    terminal::note(help);
                    continue;
                }
                Some((name, argument)) if ["exit", "help", bare].contains(&name) && !argument.is_empty() => {
                    Err(Failure::Failed(format!("/{name} takes nothing after it")))
                }
                Some((name, argument)) => act(Entry::Command(name, argument)),
            };
            match result {
                Ok(()) => {}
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
            let text = command(&entry).map_or(&*entry, |(_, argument)| argument);
            let mut is_open = text.strip_prefix(QUOTES).is_some_and(|rest| !rest.contains(QUOTES));
            while is_open {
                match self.line(NEXT_PROMPT)? {
                    Line::Text(line) => {
                        is_open = !line.trim_end().ends_with(QUOTES);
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

/// A command's name and argument. A path or a comment that starts with a slash is no command.
fn command(text: &str) -> Option<(&str, &str)> {
    let text = text.strip_prefix('/')?;
    let (name, argument) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    let is_name = !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphabetic());
    is_name.then(|| (name, argument.trim()))
}

pub fn unquoted(text: &str) -> &str {
    let inside = text.trim_end().strip_prefix(QUOTES).and_then(|rest| rest.strip_suffix(QUOTES));
    inside.map_or(text, |inside| inside.trim_matches('\n'))
}

/// A file's name as it is typed or dropped, which no shell has seen: without its quotes and with `~` expanded.
pub fn path(name: &str) -> PathBuf {
    let quoted = ['"', '\''].into_iter().find_map(|quote| name.strip_prefix(quote)?.strip_suffix(quote));
    expanded(quoted.unwrap_or(name))
}

/// Names as a shell would part them, unless the whole text names a file or leaves a quote open.
pub fn paths(text: &str) -> Vec<PathBuf> {
    let whole = path(text);
    match words(text).filter(|_| !whole.exists()) {
        Some(words) => words.iter().map(|word| expanded(word)).collect(),
        None => vec![whole],
    }
}

fn expanded(name: &str) -> PathBuf {
    let path = PathBuf::from(name);
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    }
}

fn words(text: &str) -> Option<Vec<String>> {
    let (mut words, mut word, mut quote) = (Vec::new(), String::new(), None);
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        match (character, quote) {
            ('"' | '\'', None) => quote = Some(character),
            _ if quote == Some(character) => quote = None,
            // On Windows it parts folders.
            ('\\', None) if !cfg!(windows) => word.push(characters.next()?),
            // A Mac names its screenshots with a narrow space, which its terminal does not escape.
            (_, None) if character.is_ascii_whitespace() => words.push(std::mem::take(&mut word)),
            _ => word.push(character),
        }
    }
    words.push(word);
    words.retain(|word| !word.is_empty());
    (quote.is_none() && !words.is_empty()).then_some(words)
}
