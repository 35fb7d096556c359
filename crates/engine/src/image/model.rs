//! An image model on a device, and what it keeps between pictures.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use pewter_graph::{Bytes, Capacity, Graph, MemoryPlan};
use pewter_models::image::{Pipeline, Recording, Task, TextEncoder};
use pewter_runtime::{DeviceChoice, Network, Options};

use super::pixels::natural_size;
use super::prompt::Prompter;
use super::{ImageRequest, Parts, Settings};
use crate::{DeviceError, Error, LoadOptions, Result};

/// Each takes up to 25 MB.
const KEPT_PROMPTS: usize = 4;
/// Enough for a picture with guidance and references of two sizes.
const KEPT_RECORDINGS: usize = 6;

/// The values that were used last, the latest at the end.
pub(super) struct Latest<K, V> {
    entries: Mutex<VecDeque<(K, Arc<V>)>>,
    most: usize,
}

impl<K: PartialEq + Clone, V> Latest<K, V> {
    pub fn new(most: usize) -> Self {
        Self { entries: Mutex::default(), most }
    }

    pub fn has(&self, key: &K) -> bool {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner).iter().any(|(known, _)| known == key)
    }

    pub fn get_or_make(&self, key: &K, make: impl FnOnce() -> Result<V>) -> Result<Arc<V>> {
        let mut entries = self.entries.lock().unwrap_or_else(PoisonError::into_inner);
        let found = entries.iter().position(|(known, _)| known == key).and_then(|at| entries.remove(at));
        let value = found.map_or_else(|| make().map(Arc::new), |(_, value)| Ok(value))?;
        if entries.len() == self.most {
            entries.pop_front();
        }
        entries.push_back((key.clone(), value.clone()));
        Ok(value)
    }
}

/// A generator of any family. It keeps weights, graphs and the latest prompts' embeddings between pictures, as far as
/// there is room.
pub struct ImageModel {
    pub(super) pipeline: Pipeline,
    pub(super) prompter: Prompter,
    pub(super) text_encoder: TextEncoder,
    /// By their prompts' tokens.
    pub(super) embeddings: Latest<Vec<u32>, Vec<f32>>,
    recordings: Latest<Task, Recording>,
    /// Pictures take turns at this. It says whether needless guidance has been warned of.
    pub(super) turn: Mutex<bool>,
    network: Network,
}

impl ImageModel {
    /// Loads a folder or a transformer's file; [`crate::store::resolve`] finds one by name. Each weight goes to the
    /// device at its first use.
    pub fn load(path: &Path, options: &LoadOptions, parts: &Parts) -> Result<Self> {
        let mut pipeline = Pipeline::open(path, parts)?;
        if let Some(dtype) = options.quantize {
            pipeline.quantize_at_load(dtype)?;
        }
        let prompter = Prompter::new(&pipeline)?;
        pipeline.check_weights()?;
        let text_encoder = TextEncoder::record(&pipeline)?;
        // With activations of 8 bits, pictures are off by half a level.
        let network =
            open_network(&Options { float_activations: true, ..options.runtime.clone() }, |network| {
                record_to_fit(
                    &pipeline,
                    network,
                    &pipeline.least_step(),
                    ["the model", "a smaller model or another device"],
                )
                .map(drop)
            })?;
        let (embeddings, recordings) = (Latest::new(KEPT_PROMPTS), Latest::new(KEPT_RECORDINGS));
        Ok(Self { pipeline, prompter, text_encoder, embeddings, recordings, turn: Mutex::default(), network })
    }

    pub fn device(&self) -> &str {
        self.network.name()
    }

    pub fn network(&self) -> &Network {
        &self.network
    }

    pub fn family(&self) -> &'static str {
        self.pipeline.family.name
    }

    /// Checks all of a request, and does none of its work.
    pub fn settings(&self, request: &ImageRequest) -> Result<Settings> {
        let Pipeline { family, vae, distilled, refuses_references, .. } = &self.pipeline;
        let has_references = self.refers_to_init(request) || !request.references.is_empty();
        if let Some(refusal) = refuses_references.filter(|_| has_references) {
            return Err(Error::Invalid(refusal.into()));
        }
        let settings = request.settings(family, *distilled)?;
        request.check_noise(settings.size, vae.latent_dims(settings.size.height_and_width()))?;
        let prompts = self.prompts(request, &settings)?;
        if !vae.has_encoder && (request.init.is_some() || !request.references.is_empty()) {
            return Err(Error::Invalid(
                "this VAE has no encoder, so it cannot read a picture; name a whole one with --vae".into(),
            ));
        }
        self.recording(&self.step(request, &settings, &prompts))?;
        Ok(settings)
    }

    /// The tokens of the prompt, and with guidance those of the negative one.
    pub(super) fn prompts(&self, request: &ImageRequest, settings: &Settings) -> Result<Vec<Vec<u32>>> {
        let negative = settings
            .guidance
            .map(|_| ("the negative prompt", request.negative_prompt.as_deref().unwrap_or("")));
        let both = [("the prompt", &*request.prompt)].into_iter().chain(negative);
        both.map(|(what, prompt)| self.prompter.tokens(what, prompt)).collect()
    }

    pub(super) fn refers_to_init(&self, request: &ImageRequest) -> bool {
        self.pipeline.family.inpainting.refers_to_picture && request.mask.is_some()
    }

    pub(super) fn step(&self, request: &ImageRequest, settings: &Settings, prompts: &[Vec<u32>]) -> Task {
        let size = settings.size.height_and_width();
        let init = self.refers_to_init(request).then_some(size);
        Task::Step {
            size,
            references: init.into_iter().chain(request.references.iter().map(natural_size)).collect(),
            texts: prompts.iter().map(|tokens| self.pipeline.denoiser.text_dims(tokens.len())).collect(),
        }
    }

    /// A step that the device has no room for is refused. The other graphs can always be cut to fit.
    pub(super) fn recording(&self, task: &Task) -> Result<Arc<Recording>> {
        self.recordings.get_or_make(task, || match task {
            Task::Step { size: [height, width], .. } => {
                let remedy = "a smaller size, fewer references, a higher --gpu-memory or --device cpu";
                record_to_fit(
                    &self.pipeline,
                    &self.network,
                    task,
                    [&format!("a picture of {width}x{height}"), remedy],
                )
            }
            _ => Ok(self.pipeline.record(task, self.network.piece_len())?),
        })
    }
}

/// Smaller pieces are slower, so they are a last resort. `words` are the subject and the remedy of a refusal.
fn record_to_fit(pipeline: &Pipeline, network: &Network, step: &Task, words: [&str; 2]) -> Result<Recording> {
    let record = |piece_len: usize| {
        let recording = pipeline.record(step, piece_len)?;
        check_room(network, &recording.graph, words).map(|()| recording)
    };
    record(network.piece_len()).or_else(|_| record(network.piece_len() / 4))
}

fn check_room(network: &Network, graph: &Graph, [subject, remedy]: [&str; 2]) -> Result<()> {
    let Some(gpu) = network.gpu() else { return Ok(()) };
    let check = |needs: u64, has: u64, what: &str| match needs <= has {
        true => Ok(()),
        false => Err(Error::Device(DeviceError::OutOfMemory(format!(
            "{subject} needs {} in {what}, but {} has {}; use {remedy}",
            Bytes(needs),
            network.name(),
            Bytes(has)
        )))),
    };
    check(Network::working_bytes(gpu.target(), graph)?, gpu.memory_limit(), "memory")?;
    let largest = MemoryPlan::for_graph(graph).buffer_bytes(Capacity::default()).max().unwrap_or(0);
    check(largest as u64, gpu.caps().max_binding_bytes, "one buffer")
}

/// The first of the chosen devices that passes `check`.
pub(super) fn open_network(options: &Options, check: impl Fn(&Network) -> Result<()>) -> Result<Network> {
    let open = |choice: &DeviceChoice| -> Result<Network> {
        let network = Network::open(&Options { device: choice.clone(), ..options.clone() })?;
        check(&network).map(|()| network)
    };
    let choices = match &options.device {
        DeviceChoice::List(list) => list.clone(),
        DeviceChoice::Auto => vec![DeviceChoice::Auto, DeviceChoice::Cpu],
        choice => vec![choice.clone()],
    };
    choices[1..].iter().fold(open(&choices[0]), |opened, next| {
        opened.or_else(|error| {
            tracing::warn!("using the next device, because {error}");
            open(next)
        })
    })
}
