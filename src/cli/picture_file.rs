//! Where pictures are written, and in which format.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use pewter_engine::image::Raster;

use super::atomic_file::{AtomicFile, is_device};
use super::failure::{Failure, Result};

const JPEG_QUALITY: u8 = 95;

pub struct Output {
    path: PathBuf,
    naming: Naming,
    is_jpeg: bool,
}

/// How the pictures for `OUT.png` are named.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Naming {
    /// There is one, `OUT.png` itself.
    Exact,
    /// `OUT-1.png`, `OUT-2.png` and so on, over any that are there.
    Counted,
    /// With the lowest such numbers that are free.
    Free,
}

impl Output {
    pub fn new(path: PathBuf, naming: Naming) -> Result<Self> {
        let is_jpeg = match path.extension().map(OsStr::to_ascii_lowercase) {
            Some(extension) if extension == "png" => false,
            Some(extension) if extension == "jpg" || extension == "jpeg" => true,
            None if naming == Naming::Exact && is_device(&path) => false,
            _ => {
                let message =
                    format!("{} names no format that can be written; end it in .png or .jpg", path.display());
                return Err(Failure::Usage(message));
            }
        };
        Ok(Self { path, naming, is_jpeg })
    }

    /// Whether `count` pictures can be written, and none over one of the `inputs`.
    pub fn check(&self, count: u64, inputs: &[&PathBuf]) -> Result {
        let inputs = Vec::from_iter(inputs.iter().filter_map(|input| input.canonicalize().ok()));
        // Free names differ in nothing that matters here.
        let count = if self.naming == Naming::Free { 1 } else { count };
        for path in (0..count).map(|index| self.path(index)) {
            if path.canonicalize().is_ok_and(|place| inputs.contains(&place)) {
                let message = format!("the output {} is an input too; name another file", path.display());
                return Err(Failure::Usage(message));
            }
            AtomicFile::check(&path)?;
        }
        Ok(())
    }

    /// Writes picture `index`, counted from 0, and returns its path. Only a PNG holds the `texts`.
    pub fn write(&self, index: u64, raster: &Raster, texts: &[(&str, String)]) -> Result<PathBuf> {
        if self.is_jpeg && raster.alpha.iter().flatten().any(|&alpha| alpha < u8::MAX) {
            tracing::warn!("JPEG has no transparency, so the picture is laid over white; a .png keeps it");
        }
        let bytes = if self.is_jpeg { raster.to_jpeg(JPEG_QUALITY) } else { raster.to_png(texts) }?;
        loop {
            let path = self.path(index);
            let file = AtomicFile::holding(&path, &bytes)?;
            if self.naming != Naming::Free {
                return file.finish().map(|()| path);
            }
            // Another process may have chosen the same name.
            if file.finish_if_free()? {
                return Ok(path);
            }
        }
    }

    fn path(&self, index: u64) -> PathBuf {
        match self.naming {
            Naming::Exact => self.path.clone(),
            Naming::Counted => numbered(&self.path, index + 1),
            Naming::Free => {
                let mut paths = (1..).map(|number| numbered(&self.path, number));
                paths.find(|path| path.symlink_metadata().is_err()).expect("the numbers do not end")
            }
        }
    }
}

fn numbered(path: &Path, number: u64) -> PathBuf {
    let mut name = path.file_stem().unwrap_or_default().to_owned();
    name.push(format!("-{number}"));
    path.with_file_name(name).with_added_extension(path.extension().unwrap_or_default())
}
