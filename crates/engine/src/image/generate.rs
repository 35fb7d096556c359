//! An image model on a device, and how it makes a picture, from the prompt to the pixels.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use pewter_graph::{Bytes, Capacity, Graph, MemoryPlan};
use pewter_models::image::{GRAIN, MAX_TOKENS, Pipeline, Recording, Sizes, Task, TextEncoder};
use pewter_runtime::{Network, Options};

use super::pixels::{self, Planes, SIGNED, natural_size};
use super::progress::Meter;
use super::prompt::Prompter;
use super::{
    Image, ImageRequest, ImageTimings, Parts, Profile, Settings, Stage, Trace, Watch, flow, open_network,
};
use crate::cache::Cache;
use crate::{Error, LoadOptions, Result, lock};

/// Each takes up to 25 MB.
const KEPT_PROMPTS: usize = 4;
/// Enough for a picture with guidance and references of two sizes.
const KEPT_RECORDINGS: usize = 6;

/// A generator of any family. It keeps weights, graphs and the latest prompts' embeddings between pictures, as far as
/// there is room.
pub struct ImageModel {
    pipeline: Pipeline,
    prompter: Prompter,
    text_encoder: TextEncoder,
    /// By their prompts' tokens.
    embeddings: Mutex<Cache<Vec<u32>, Vec<f32>>>,
    recordings: Mutex<Cache<Task, Recording>>,
    /// Pictures take turns at this. It says whether needless guidance has been warned of.
    turn: Mutex<bool>,
    network: Network,
    /// The most memory that the CPU may take.
    host_memory: u64,
}

impl ImageModel {
    /// Loads a folder or a transformer's file; [`crate::store::resolve_with`] finds one by name. Each weight goes to the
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
        let options = Options { float_activations: true, ..options.runtime.clone() };
        let host_memory = options.host_limit();
        let (step, words) =
            (pipeline.least_step(), ["the model", "a smaller model, more memory or another device"]);
        let fits = |network: &Network| record_to_fit(&pipeline, network, host_memory, &step, words).map(drop);
        Ok(Self {
            network: open_network(&options, fits)?,
            embeddings: Cache::new(KEPT_PROMPTS, |_| 1).into(),
            recordings: Cache::new(KEPT_RECORDINGS, |_| 1).into(),
            turn: Mutex::default(),
            pipeline,
            prompter,
            text_encoder,
            host_memory,
        })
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
        require!(
            vae.has_encoder || request.init.is_none() && request.references.is_empty(),
            "this VAE has no encoder, so it cannot read a picture; name a whole one with --vae"
        );
        self.recording(&self.step(request, &settings, &prompts))?;
        if self.network.gpu().is_none() {
            coding_tasks(request, &settings).try_for_each(|task| self.recording(&task).map(drop))?;
        }
        Ok(settings)
    }

    /// The tokens of the prompt, and with guidance those of the negative one.
    fn prompts(&self, request: &ImageRequest, settings: &Settings) -> Result<Vec<Vec<u32>>> {
        let negative = settings
            .guidance
            .map(|_| ("the negative prompt", request.negative_prompt.as_deref().unwrap_or("")));
        let both = [("the prompt", &*request.prompt)].into_iter().chain(negative);
        both.map(|(what, prompt)| self.prompter.tokens(what, prompt)).collect()
    }

    fn refers_to_init(&self, request: &ImageRequest) -> bool {
        self.pipeline.family.inpainting.refers_to_picture && request.mask.is_some()
    }

    fn step(&self, request: &ImageRequest, settings: &Settings, prompts: &[Vec<u32>]) -> Task {
        let size = settings.size.height_and_width();
        let init = self.refers_to_init(request).then_some(size);
        Task::Step {
            size,
            references: init.into_iter().chain(request.references.iter().map(natural_size)).collect(),
            texts: prompts.iter().map(|tokens| self.pipeline.denoiser.text_dims(tokens.len())).collect(),
        }
    }

    /// A graph that the device has no room for is refused. On a GPU that can only be a step, since the others can wait
    /// on the host in pieces.
    fn recording(&self, task: &Task) -> Result<Arc<Recording>> {
        lock(&self.recordings).get_or_make(task, || {
            let [height, width] = match task {
                Task::Step { size, .. } => size,
                Task::Encode(size) | Task::Decode(size) if self.network.gpu().is_none() => size,
                _ => return Ok(self.pipeline.record(task, self.network.piece_len())?),
            };
            let remedy = match self.network.gpu() {
                Some(_) => "a smaller size, fewer references, a higher --gpu-memory or --device cpu",
                None => "a smaller size, fewer references or a higher --memory",
            };
            let subject = format!("a picture of {width}x{height}");
            record_to_fit(&self.pipeline, &self.network, self.host_memory, task, [&subject, remedy])
        })
    }
}

/// Smaller pieces are slower, so they are a last resort. A refusal has this `subject` and `remedy`.
fn record_to_fit(
    pipeline: &Pipeline,
    network: &Network,
    host_memory: u64,
    task: &Task,
    [subject, remedy]: [&str; 2],
) -> Result<Recording> {
    let check = |needs: u64, has: u64, what: &str| {
        let (device, [needed, had]) = (network.name(), [needs, has].map(Bytes));
        let refusal = format!("{subject} needs {needed} in {what}, but {device} has {had}; use {remedy}");
        if needs <= has { Ok(()) } else { Err(Error::out_of_memory(refusal)) }
    };
    let record = |piece_len: usize| {
        let recording = pipeline.record(task, piece_len)?;
        let graph = &recording.graph;
        if let Some(gpu) = network.gpu() {
            check(Network::working_bytes(gpu.target(), graph)?, gpu.memory_limit(), "memory")?;
            let largest = MemoryPlan::for_graph(graph).buffer_bytes(Capacity::default()).max().unwrap_or(0);
            check(largest as u64, gpu.caps().max_binding_bytes, "one buffer")?;
        } else if Network::working_bytes(None, graph)? > host_memory {
            check(staged_bytes(graph)?, host_memory, "memory")?;
        }
        Ok::<_, Error>(recording)
    };
    record(network.piece_len()).or_else(|_| record(network.piece_len() / 4))
}

/// The least memory in which the CPU runs `graph` a layer at a time. The results that wait between layers are in the
/// host's memory too, so all its activations count.
fn staged_bytes(graph: &Graph) -> Result<u64> {
    let mut most = MemoryPlan::for_graph(graph).buffer_bytes(Capacity::default()).sum::<usize>() as u64;
    let layers = (0..graph.layer_count()).map(|layer| graph.layer_nodes(layer..layer + 1));
    for nodes in layers.filter(|nodes| !nodes.is_empty()) {
        most = most.max(Network::working_bytes(None, &graph.stage(nodes)?)?);
    }
    Ok(most)
}

/// The VAE's part in a request: encoding each picture that was given, and decoding the result.
fn coding_tasks(request: &ImageRequest, settings: &Settings) -> impl Iterator<Item = Task> {
    let size = settings.size.height_and_width();
    let given = request.init.iter().map(move |_| size).chain(request.references.iter().map(natural_size));
    given.map(Task::Encode).chain([Task::Decode(size)])
}

type Latents = Vec<f32>;
type Tracer<'a> = &'a mut dyn FnMut(Trace);

/// A prompt as the text encoder read it.
struct Embeddings {
    values: Arc<Vec<f32>>,
    /// How many of its [`MAX_TOKENS`] rows the denoiser reads.
    rows: usize,
}

impl Embeddings {
    fn read(&self) -> &[f32] {
        &self.values[..self.values.len() / MAX_TOKENS * self.rows]
    }
}

struct Job<'a, 'm, 't> {
    model: &'a ImageModel,
    request: &'a ImageRequest,
    settings: Settings,
    meter: Meter<'m>,
    tracer: Option<Tracer<'t>>,
    timings: ImageTimings,
}

impl ImageModel {
    /// Calls from several threads take turns.
    pub fn generate(&self, request: &ImageRequest, watch: Watch) -> Result<Image> {
        self.make(request, Meter::new(&self.network, watch), None)
    }

    pub fn generate_traced(&self, request: &ImageRequest, watch: Watch, trace: Tracer) -> Result<Image> {
        self.make(request, Meter::new(&self.network, watch), Some(trace))
    }

    /// Makes a picture for the time that its kernels take.
    pub fn profile(&self, request: &ImageRequest) -> Result<Profile> {
        Profile::of(&self.network, |meter| self.make(request, meter, None))
    }

    fn make(&self, request: &ImageRequest, mut meter: Meter, tracer: Option<Tracer>) -> Result<Image> {
        let settings = self.settings(request)?;
        let prompts = self.prompts(request, &settings)?;
        let mut warned = lock(&self.turn);
        if self.pipeline.distilled && settings.guidance.is_some() && !std::mem::replace(&mut *warned, true) {
            tracing::warn!(
                "this model is distilled to need no guidance, which doubles its time and may spoil pictures"
            );
        }

        let step = self.step(request, &settings, &prompts);
        let is_new = |&(at, tokens): &(usize, &Vec<u32>)| {
            lock(&self.embeddings).get(tokens).is_none() && !prompts[..at].contains(tokens)
        };
        let skipped = settings.strength.map_or(0, |strength| flow::skipped_steps(settings.steps, strength));
        meter.total = prompts.iter().enumerate().filter(is_new).count() as f64 * self.text_encoder.work
            + coding_tasks(request, &settings).map(|task| self.work(&task)).sum::<f64>()
            + (settings.steps - skipped) as f64 * self.work(&step);
        let mut job = Job { model: self, request, settings, meter, tracer, timings: ImageTimings::default() };

        let texts = prompts.iter().map(|tokens| job.read_prompt(tokens)).collect::<Result<Vec<_>>>()?;
        let latents = job.denoise(&step, &texts, skipped)?;
        job.decode(&latents)
    }

    /// About how many multiplications a task takes.
    fn work(&self, task: &Task) -> f64 {
        let area = |size: &[usize; 2]| size[0] * size[1];
        match task {
            Task::Text { .. } => 0.0,
            Task::Step { size, references, texts } => {
                let Sizes { layers, width, ffn_width, .. } = self.pipeline.denoiser.sizes();
                let pictures = references.iter().chain([size]).map(area).sum::<usize>() / (GRAIN * GRAIN);
                let pass = |tokens: usize| {
                    (width * (4 * width + 3 * ffn_width + 2 * tokens)) as f64 * (tokens * layers) as f64
                };
                texts.iter().map(|[rows, _]| pass(rows + pictures)).sum()
            }
            Task::Encode(size) => area(size) as f64 * self.pipeline.vae.pixel_work() / 2.0,
            Task::Decode(size) => area(size) as f64 * self.pipeline.vae.pixel_work(),
        }
    }
}

impl Job<'_, '_, '_> {
    fn run_once(&mut self, stage: Stage, task: &Task, input: &[f32]) -> Result<Vec<f32>> {
        self.meter.run_once((stage, self.model.work(task)), &*self.model.recording(task)?, &[input])
    }

    fn read_prompt(&mut self, tokens: &Vec<u32>) -> Result<Embeddings> {
        let ImageModel { text_encoder, prompter, embeddings, pipeline, .. } = self.model;
        let values = lock(embeddings).get_or_make(tokens, || {
            let (start, [rows, mask]) = (Instant::now(), text_encoder.inputs(tokens, prompter.padding)?);
            let work = (Stage::Text, text_encoder.work);
            let values = self.meter.run_once(work, &text_encoder.recording, &[&rows, &mask]);
            self.timings.text += start.elapsed();
            values
        })?;
        Ok(Embeddings { values, rows: if pipeline.family.reads_padding { MAX_TOKENS } else { tokens.len() } })
    }

    /// The latents of the picture to start from, and those of the references.
    fn read_pictures(&mut self) -> Result<(Option<Latents>, Vec<Latents>)> {
        let (model, request, size, start) = (self.model, self.request, self.settings.size, Instant::now());
        let mut encode = |Planes { size, values }| self.run_once(Stage::Encode, &Task::Encode(size), &values);
        let init = request.init.as_ref().map(|init| pixels::stretched(init, size.height_and_width()));
        let init = init.map(|init| encode(pixels::planes(&init, SIGNED))).transpose()?;
        let mut references = Vec::from_iter(init.clone().filter(|_| model.refers_to_init(request)));
        for reference in &request.references {
            references.push(encode(pixels::reference(reference))?);
        }
        self.timings.encode = start.elapsed();
        Ok((init, references))
    }

    /// The second of `texts`, if there is one, is the negative prompt.
    fn denoise(&mut self, step: &Task, texts: &[Embeddings], skipped: usize) -> Result<Vec<f32>> {
        let (init, references) = self.read_pictures()?;
        let (model, Settings { size, steps, seed, guidance, .. }) = (self.model, self.settings);
        let (pipeline, family) = (&model.pipeline, model.pipeline.family);
        let dims @ [_, height, width] = pipeline.vae.latent_dims(size.height_and_width());
        let sigmas =
            flow::sigmas(family, &pipeline.schedule, steps, size.width * size.height / (GRAIN * GRAIN));
        if let Some(trace) = &mut self.tracer {
            trace(Trace::Embeddings(texts[0].read()));
            trace(Trace::Sigmas(&sigmas));
        }
        let noise = match &self.request.noise {
            Some((_, values)) => values.clone(),
            None => flow::noise(seed, dims.iter().product()),
        };
        let mut latents = match &init {
            Some(init) => flow::noised(init, &noise, sigmas[skipped]).collect(),
            None => noise.clone(),
        };
        let by_place = |mask| {
            pixels::mask(mask, size.height_and_width(), size.height / height, family.inpainting.mask_offsets)
        };
        let mask = self.request.mask.as_ref().map(by_place);

        let (mut start, stage) = (Instant::now(), |index| Stage::Step { index, count: steps - skipped });
        let refined = texts.iter().map(|text| self.refine(stage(0), text)).collect::<Result<Vec<_>>>()?;
        let texts =
            texts.iter().zip(&refined).map(|(text, refined)| refined.as_deref().unwrap_or(text.read()));
        // Only the first step has to write these.
        let mut constants = Vec::from_iter(references.iter().map(Vec::as_slice).chain(texts));
        let recording = model.recording(step)?;
        let mut compiled = self.meter.compile(stage(0), &recording)?;
        for (index, pair) in sigmas[skipped..].windows(2).enumerate() {
            let time = pipeline.denoiser.time(pair[0]);
            let inputs = [vec![&latents[..], &time], std::mem::take(&mut constants)].concat();
            let mut velocities = self.meter.run((stage(index), model.work(step)), &mut compiled, &inputs)?;
            if let ([velocity, negative], Some(guidance)) = (&mut velocities[..], guidance) {
                let push = guidance - family.neutral_guidance;
                velocity.iter_mut().zip(negative).for_each(|(own, other)| *own += push * (*own - *other));
            }
            for (x, velocity) in latents.iter_mut().zip(&velocities[0]) {
                *x += (pair[1] - pair[0]) * velocity;
            }
            if let Some((mask, init)) = mask.as_ref().zip(init.as_ref()) {
                let kept = flow::noised(init, &noise, pair[1]);
                for ((x, kept), repainted) in latents.iter_mut().zip(kept).zip(mask.iter().cycle()) {
                    *x = (1.0 - repainted) * kept + repainted * *x;
                }
            }
            self.timings.steps.push(std::mem::replace(&mut start, Instant::now()).elapsed());
            self.trace_latents(&latents, height * width);
        }
        Ok(latents)
    }

    /// What the denoiser makes of a prompt once for all steps, if anything.
    fn refine(&mut self, stage: Stage, text: &Embeddings) -> Result<Option<Vec<f32>>> {
        let task = Task::Text { rows: text.rows };
        let is_needed = !self.model.recording(&task)?.graph.outputs().is_empty();
        is_needed.then(|| self.run_once(stage, &task, text.read())).transpose()
    }

    fn trace_latents(&mut self, values: &[f32], places: usize) {
        let Some(trace) = &mut self.tracer else { return };
        if self.model.pipeline.family.packs_latents {
            let by_place = (0..places).flat_map(|place| values[place..].iter().step_by(places).copied());
            trace(Trace::Latents(&Vec::from_iter(by_place)));
        } else {
            trace(Trace::Latents(values));
        }
    }

    fn decode(mut self, latents: &[f32]) -> Result<Image> {
        let (size, start) = (self.settings.size.height_and_width(), Instant::now());
        let planes = Planes { size, values: self.run_once(Stage::Decode, &Task::Decode(size), latents)? };
        if let Some(trace) = &mut self.tracer {
            trace(Trace::Pixels(&Vec::from_iter(pixels::interleaved(&planes, SIGNED).flatten())));
        }
        let picture = pixels::picture(&planes, SIGNED)?;
        let timings = ImageTimings { decode: start.elapsed(), ..self.timings };
        Ok(Image { picture, settings: self.settings, timings })
    }
}
