//! The forms that a transcript is written in.

use super::{Segment, Transcript};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TranscriptFormat {
    /// A line for each segment.
    Text,
    Srt,
    Vtt,
}

impl TranscriptFormat {
    pub fn head(self) -> &'static str {
        if self == Self::Vtt { "WEBVTT\n\n" } else { "" }
    }

    /// `index` counts from 0.
    pub fn entry(self, index: usize, segment: &Segment) -> String {
        // A blank line would end a subtitle, and an arrow would start the next.
        let text = Vec::from_iter(segment.text.split_whitespace()).join(" ");
        let times =
            |point: char| format!("{} --> {}", clock(segment.start, point), clock(segment.end, point));
        match self {
            Self::Text => format!("{text}\n"),
            Self::Srt => format!("{}\n{}\n{}\n\n", index + 1, times(','), text.replace("-->", "→")),
            Self::Vtt => {
                let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
                format!("{}\n{text}\n\n", times('.'))
            }
        }
    }

    pub fn whole(self, transcript: &Transcript) -> String {
        let entries =
            transcript.segments.iter().enumerate().map(|(index, segment)| self.entry(index, segment));
        [self.head().to_owned()].into_iter().chain(entries).collect()
    }
}

fn clock(seconds: f64, point: char) -> String {
    let millis = (1000.0 * seconds).round() as u64;
    let (hours, minutes, seconds) = (millis / 3_600_000, millis / 60_000 % 60, millis / 1000 % 60);
    format!("{hours:02}:{minutes:02}:{seconds:02}{point}{:03}", millis % 1000)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn speech_cannot_pass_for_markup() {
        let segment = Segment {
            start: 59.9996,
            end: 3723.04,
            text: " R&D\n\n<b> --> é".into(),
            tokens: Vec::new(),
            first_frame: 0,
            scores: Default::default(),
        };
        let entry = |format: TranscriptFormat| format.entry(1, &segment);
        assert_eq!(entry(TranscriptFormat::Srt), "2\n00:01:00,000 --> 01:02:03,040\nR&D <b> → é\n\n");
        assert_eq!(
            entry(TranscriptFormat::Vtt),
            "00:01:00.000 --> 01:02:03.040\nR&amp;D &lt;b&gt; --&gt; é\n\n"
        );
    }
}
