//! The requests in `cases.json`, and how far from diffusers each stage may be.

use std::fs;
use std::path::Path;

use pewter_engine::image::{ImageModel, ImageRequest, Parts, Picture, Size, Trace, read_noise};
use pewter_testing::{fixture, image_model};
use serde_json::{Map, Value};

use super::carry_on;
use crate::Device;
use crate::draft::{Stored, read_tensors};

const RELATIVE_L2: f64 = 0.02;
/// In levels of 255. `cases.json` has what rounding to f16 costs, and what some bugs would.
pub const MEAN_LEVELS: f64 = 0.4;
const SIGMA_ERROR: f32 = 1e-5;

pub struct Case {
    pub name: String,
    json: Value,
}

#[derive(Default)]
struct Traced {
    /// The prompt's, and then those of a negative prompt.
    embeddings: Vec<Vec<f32>>,
    sigmas: Vec<f32>,
    latents: Vec<Vec<f32>>,
    pixels: Vec<f32>,
}

impl Case {
    pub fn all() -> Vec<Self> {
        let cases = pewter_formats::read_json(&fixture("images/cases.json")).unwrap();
        let cases: Map<String, Value> = serde_json::from_value(cases).unwrap();
        cases.into_iter().map(|(name, json)| Self { name, json }).collect()
    }

    pub fn named(name: &str) -> Self {
        Self::all().into_iter().find(|case| case.name == name).unwrap()
    }

    pub fn load(&self, device: &Device) -> ImageModel {
        self.load_from(&image_model(self.json["model"].as_str().unwrap()), device)
    }

    pub fn load_from(&self, folder: &Path, device: &Device) -> ImageModel {
        let file = |key: &str| self.json[key].as_str().map(|name| folder.join(name));
        let parts = Parts {
            text_encoder: file("text_encoder"),
            vae: file("vae"),
            tokenizer: file("tokenizer"),
            variant: None,
        };
        let path = file("transformer").unwrap_or_else(|| folder.into());
        ImageModel::load(&path, &device.load_options(), &parts)
            .unwrap_or_else(|error| panic!("{}: {error}", self.name))
    }

    /// What the case leaves out stays unset, so the defaults are held against diffusers' too.
    pub fn request(&self) -> ImageRequest {
        let json = &self.json;
        let number = |key: &str| json[key].as_f64().map(|number| number as f32);
        let references = json["references"].as_array().into_iter().flatten();
        ImageRequest {
            prompt: json["prompt"].as_str().unwrap().into(),
            negative_prompt: json["negative_prompt"].as_str().map(String::from),
            size: Some(Size { width: self.count("width"), height: self.count("height") }),
            steps: Some(self.count("steps")),
            guidance: number("guidance"),
            references: references.map(|name| picture(name.as_str().unwrap())).collect(),
            init: json["init"].as_str().map(picture),
            strength: number("strength"),
            mask: json["mask"].as_str().map(picture),
            noise: Some(read_noise(&fixture("images").join(json["noise"].as_str().unwrap())).unwrap()),
            ..ImageRequest::default()
        }
    }

    fn count(&self, key: &str) -> usize {
        self.json[key].as_u64().unwrap() as usize
    }

    /// Prints the error of each stage. The same line is the error if one is outside its limit.
    pub fn compare(&self, model: &ImageModel, device: &Device) -> Result<(), String> {
        let label = format!("{:8} {:30}", device.label, self.name);
        let mut traced = Traced::default();
        let image = model.generate_traced(&self.request(), &mut carry_on, &mut |trace| match trace {
            Trace::Embeddings(values) => traced.embeddings.push(values.into()),
            Trace::Sigmas(values) => traced.sigmas = values.into(),
            Trace::Latents(values) => traced.latents.push(values.into()),
            Trace::Pixels(values) => traced.pixels = values.into(),
        });
        let image = image.map_err(|error| format!("{label} {error}"))?;
        let expected = read_tensors(&fixture("images").join(format!("{}.safetensors", self.name)));

        let (width, rows) =
            (expected["embeddings"].shape[1], self.json["embedding_rows"].as_array().unwrap());
        assert_eq!(traced.embeddings[0].len(), self.count("embedding_count") * width, "{label} embeddings");
        let row = |row: &Value| &traced.embeddings[0][row.as_u64().unwrap() as usize * width..][..width];
        let kept = Vec::from_iter(rows.iter().flat_map(row).copied());
        let embeddings = relative_l2(&kept, &floats(&expected["embeddings"]));

        // A strength skips the first steps, and the reference has only the rest.
        let sigmas = floats(&expected["sigmas"]);
        let are_close = |last: &[f32]| last.iter().zip(&sigmas).all(|(a, b)| (a - b).abs() < SIGMA_ERROR);
        if !traced.sigmas.rchunks_exact(sigmas.len()).next().is_some_and(are_close) {
            return Err(format!("{label} sigmas are {:?}, not {sigmas:?}", traced.sigmas));
        }

        let (steps, latents) = (sigmas.len() - 1, floats(&expected["latents"]));
        assert_eq!(traced.latents.len(), steps, "{label} steps");
        let pairs = traced.latents.iter().zip(latents.chunks(latents.len() / steps));
        let latents = Vec::from_iter(pairs.map(|(actual, expected)| relative_l2(actual, expected)));

        let stored = expected["pixels"].bytes.as_chunks().0.iter();
        let levels = Vec::from_iter(stored.map(|&bytes| f32::from(u16::from_le_bytes(bytes)) / 257.0));
        let pixels = mean_error(&Vec::from_iter(traced.pixels.iter().map(|value| value * 255.0)), &levels);
        let reference = picture(&format!("{}.png", self.name));
        assert_eq!(image.picture.size(), reference.size(), "{label} size");
        let rounded = mean_error(image.picture.levels(), reference.levels());

        let line = format!(
            "{label} embeddings {embeddings:.5}  latents {latents:.5?}  pixels {pixels:.4} levels \
             ({rounded:.4} in 8 bits)"
        );
        println!("{line}");
        // Each is false for NaN.
        let stages_are_close = latents.iter().chain([&embeddings]).all(|&error| error < RELATIVE_L2);
        if stages_are_close && pixels < MEAN_LEVELS && rounded < MEAN_LEVELS { Ok(()) } else { Err(line) }
    }
}

pub fn picture(name: &str) -> Picture {
    Picture::decode(name, &fs::read(fixture("images").join(name)).unwrap()).unwrap()
}

fn floats(tensor: &Stored) -> Vec<f32> {
    tensor.bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
}

pub fn relative_l2(actual: &[f32], expected: &[f32]) -> f64 {
    assert_eq!(actual.len(), expected.len());
    let error: f64 = actual.iter().zip(expected).map(|(&a, &e)| f64::from(a - e).powi(2)).sum();
    (error / expected.iter().map(|&e| f64::from(e).powi(2)).sum::<f64>()).sqrt()
}

pub fn mean_error<T: Copy + Into<f64>>(actual: &[T], expected: &[T]) -> f64 {
    assert_eq!(actual.len(), expected.len());
    let total: f64 = actual.iter().zip(expected).map(|(&a, &e)| (a.into() - e.into()).abs()).sum();
    total / expected.len() as f64
}
