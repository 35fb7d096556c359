//! Ends a streamed text at a given string.

/// Passes text on up to the first stop string, however the text is cut into pieces.
#[derive(Debug, Clone, Default)]
pub struct StopStrings {
    stops: Vec<String>,
    /// Text that may be the start of a stop string.
    held: String,
    /// The one that has been seen.
    stopped: Option<usize>,
}

impl StopStrings {
    /// An empty string stops nothing.
    pub fn new(stops: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let stops = stops.into_iter().map(Into::into).filter(|stop: &String| !stop.is_empty()).collect();
        Self { stops, ..Self::default() }
    }

    /// The text that is safe to show now. The stop string and what follows it never are.
    pub fn push(&mut self, text: &str) -> String {
        if self.is_stopped() {
            return String::new();
        }
        self.held.push_str(text);
        // The one that ends first, since a finer cut of the same text would meet that one first.
        let found = self
            .stops
            .iter()
            .enumerate()
            .filter_map(|(index, stop)| self.held.find(stop).map(|start| (start + stop.len(), start, index)))
            .min();
        if let Some((_, start, index)) = found {
            self.stopped = Some(index);
            self.held.truncate(start);
            return self.finish();
        }
        let undecided = self.stops.iter().map(|stop| overlap(&self.held, stop)).max().unwrap_or(0);
        self.held.drain(..self.held.len() - undecided).collect()
    }

    /// Whether a stop string has been seen.
    pub fn is_stopped(&self) -> bool {
        self.stopped.is_some()
    }

    /// The stop string that has been seen.
    pub fn seen(&self) -> Option<&str> {
        self.stopped.map(|index| self.stops[index].as_str())
    }

    /// What was held back, for when the text ends some other way.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

/// The length of the longest end of `text` that `marker` starts with.
fn overlap(text: &str, marker: &str) -> usize {
    let longest = text.len().min(marker.len());
    (1..=longest).rev().find(|&len| marker.get(..len).is_some_and(|start| text.ends_with(start))).unwrap_or(0)
}
