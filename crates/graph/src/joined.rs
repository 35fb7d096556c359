//! A matrix made of the rows of others.

use std::io;
use std::sync::{Arc, OnceLock};

use crate::{Result, Storage, Weight, ensure};

impl Weight {
    /// The rows of `parts` in turn. They are read from there each time, and so are not resident twice.
    pub fn join(name: &str, parts: Vec<Self>) -> Result<Self> {
        let form = |part: &Self| (part.dtype(), part.columns());
        ensure!(
            !parts.is_empty() && parts.iter().all(|part| form(part) == form(&parts[0])),
            "cannot make tensor {name} of {parts:?}, whose types or rows differ"
        );
        let ((dtype, columns), rows) = (form(&parts[0]), parts.iter().map(Self::rows).sum());
        Self::new(name, dtype, &[rows, columns], Arc::new(Joined { parts, whole: OnceLock::new() }), 0)
    }
}

struct Joined {
    parts: Vec<Weight>,
    /// Made only if the bytes are wanted in place.
    whole: OnceLock<Vec<u8>>,
}

impl Storage for Joined {
    fn bytes(&self) -> &[u8] {
        self.whole.get_or_init(|| {
            let mut whole = vec![0; self.len()];
            match self.read_at(0, &mut whole) {
                Ok(()) => whole,
                Err(_) => self.parts.iter().flat_map(Weight::bytes).copied().collect(),
            }
        })
    }

    fn is_converted(&self) -> bool {
        true
    }

    fn len(&self) -> usize {
        self.parts.iter().map(Weight::byte_len).sum()
    }

    fn read_at(&self, mut offset: usize, mut out: &mut [u8]) -> io::Result<()> {
        for part in &self.parts {
            let (storage, range) = part.location();
            let len = range.len().saturating_sub(offset).min(out.len());
            if let Some(share) = out.split_off_mut(..len).filter(|share| !share.is_empty()) {
                storage.read_at(range.start + offset, share)?;
            }
            offset = offset.saturating_sub(range.len());
        }
        Ok(())
    }
}
