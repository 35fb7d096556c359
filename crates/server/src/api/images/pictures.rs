//! The pictures of an edit, and the part that each plays in it.

use pewter_engine::image::{ImageRequest, Raster};
use pewter_engine::{Attachment, Error};

use crate::error::{ApiError, Result};

/// In all the pictures of a request. Room for a dozen of a phone's photos.
const MAX_PIXELS: usize = 150_000_000;

/// As the files that they came in.
#[derive(Default)]
pub(super) struct Pictures {
    pub images: Vec<Attachment>,
    pub mask: Option<Attachment>,
}

impl Pictures {
    /// Reads only their headers.
    pub fn check(&self) -> Result<()> {
        let mut pixels = 0;
        let images = self.images.iter().map(|file| (file, "image"));
        for (file, param) in images.chain(self.mask.iter().map(|file| (file, "mask"))) {
            let [height, width] = file.picture_size().map_err(|error| ApiError::from(error).about(param))?;
            pixels += height * width;
            if pixels > MAX_PIXELS {
                let message = format!(
                    "the pictures have more than {} million pixels in all; scale them down",
                    MAX_PIXELS / 1_000_000
                );
                return Err(ApiError::bad_request("invalid_value", message).about(param));
            }
        }
        Ok(())
    }

    /// The first is the one to start from if the request or the model implies that. The rest are references.
    pub fn add_to(&self, mut request: ImageRequest, takes_references: bool) -> Result<ImageRequest> {
        let decode = |file: &Attachment, param: &str| {
            Raster::decode(&file.name, &file.bytes)
                .map_err(|error| ApiError::from(Error::from(error)).about(param))
        };
        let starts_from_first = self.mask.is_some() || request.strength.is_some() || !takes_references;
        for (index, file) in self.images.iter().enumerate() {
            let picture = decode(file, "image")?.over_white();
            if index == 0 && starts_from_first {
                request.init = Some(picture);
            } else {
                request.references.push(picture);
            }
        }
        if let Some(file) = &self.mask {
            request.mask = Some(decode(file, "mask")?.into_mask());
        }
        Ok(request)
    }
}
