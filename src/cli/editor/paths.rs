//! Names of files as they are typed, or dropped on a terminal. No shell has seen them.

use std::path::PathBuf;

/// One name, without its quotes and with `~` expanded.
pub fn one(name: &str) -> PathBuf {
    let quoted = ['"', '\''].into_iter().find_map(|quote| name.strip_prefix(quote)?.strip_suffix(quote));
    expanded(quoted.unwrap_or(name))
}

/// Names as a shell would part them, unless the whole text names a file or leaves a quote open.
pub fn several(text: &str) -> Vec<PathBuf> {
    let whole = one(text);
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
