//! One picture, from its prompt to its pixels.

use std::sync::{Arc, PoisonError};
use std::time::Instant;

use pewter_models::image::{GRAIN, MAX_TOKENS, Sizes, Task};

use super::pixels::{self, Planes, SIGNED};
use super::progress::Meter;
use super::{Image, ImageModel, ImageRequest, ImageTimings, Profile, Settings, Stage, Trace, Watch, flow};
use crate::Result;

type Tracer<'a> = Option<&'a mut dyn FnMut(Trace)>;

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

/// The latents of the pictures that were given.
struct Given {
    init: Option<Vec<f32>>,
    references: Vec<Vec<f32>>,
}

struct Job<'a, 'b> {
    model: &'a ImageModel,
    request: &'a ImageRequest,
    settings: Settings,
    meter: Meter<'a>,
    tracer: Tracer<'b>,
    timings: ImageTimings,
}

impl ImageModel {
    /// Calls from several threads take turns.
    pub fn generate(&self, request: &ImageRequest, watch: Watch) -> Result<Image> {
        self.make(request, watch, None, None)
    }

    pub fn generate_traced(
        &self,
        request: &ImageRequest,
        watch: Watch,
        trace: &mut dyn FnMut(Trace),
    ) -> Result<Image> {
        self.make(request, watch, Some(trace), None)
    }

    pub(crate) fn make(
        &self,
        request: &ImageRequest,
        watch: Watch,
        tracer: Tracer,
        profile: Option<&mut Profile>,
    ) -> Result<Image> {
        let settings = self.settings(request)?;
        let prompts = self.prompts(request, &settings)?;
        let mut warned = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        if self.pipeline.distilled && settings.guidance.is_some() && !std::mem::replace(&mut *warned, true) {
            tracing::warn!(
                "this model is distilled to need no guidance, which doubles its time and may spoil pictures"
            );
        }

        let (size, step) = (settings.size.height_and_width(), self.step(request, &settings, &prompts));
        let given =
            request.init.iter().map(|_| size).chain(request.references.iter().map(pixels::natural_size));
        let is_new = |&(at, tokens): &(usize, &Vec<u32>)| {
            !self.embeddings.has(tokens) && !prompts[..at].contains(tokens)
        };
        let skipped = settings.strength.map_or(0, |strength| flow::skipped_steps(settings.steps, strength));
        let total = prompts.iter().enumerate().filter(is_new).count() as f64 * self.text_encoder.work
            + given.map(|size| self.work(&Task::Encode(size))).sum::<f64>()
            + (settings.steps - skipped) as f64 * self.work(&step)
            + self.work(&Task::Decode(size));
        let meter = Meter { network: self.network(), watch, total, done: 0.0, profile };
        let mut job = Job { model: self, request, settings, meter, tracer, timings: ImageTimings::default() };

        let texts = prompts.iter().map(|tokens| job.read_prompt(tokens)).collect::<Result<Vec<_>>>()?;
        let given = job.read_pictures()?;
        let latents = job.denoise(&step, &texts, &given, skipped)?;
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

impl Job<'_, '_> {
    fn run_once(&mut self, stage: Stage, task: &Task, input: &[f32]) -> Result<Vec<f32>> {
        self.meter.run_once((stage, self.model.work(task)), &*self.model.recording(task)?, &[input])
    }

    fn read_prompt(&mut self, tokens: &Vec<u32>) -> Result<Embeddings> {
        let ImageModel { text_encoder, prompter, embeddings, pipeline, .. } = self.model;
        let values = embeddings.get_or_make(tokens, || {
            let (start, [rows, mask]) = (Instant::now(), text_encoder.inputs(tokens, prompter.padding)?);
            let values = self.meter.run_once(
                (Stage::Text, text_encoder.work),
                &text_encoder.recording,
                &[&rows, &mask],
            );
            self.timings.text += start.elapsed();
            values
        })?;
        Ok(Embeddings { values, rows: if pipeline.family.reads_padding { MAX_TOKENS } else { tokens.len() } })
    }

    fn read_pictures(&mut self) -> Result<Given> {
        let (model, request, size, start) = (self.model, self.request, self.settings.size, Instant::now());
        let mut encode = |Planes { size, values }| self.run_once(Stage::Encode, &Task::Encode(size), &values);
        let init = request.init.as_ref().map(|init| pixels::stretched(init, size.height_and_width()));
        let init = init.map(|init| encode(pixels::planes(&init, SIGNED))).transpose()?;
        let mut references = Vec::from_iter(init.clone().filter(|_| model.refers_to_init(request)));
        for reference in &request.references {
            references.push(encode(pixels::reference(reference))?);
        }
        self.timings.encode = start.elapsed();
        Ok(Given { init, references })
    }

    /// The second of `texts`, if there is one, is the negative prompt.
    fn denoise(
        &mut self,
        step: &Task,
        texts: &[Embeddings],
        given: &Given,
        skipped: usize,
    ) -> Result<Vec<f32>> {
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
        let mut latents = match &given.init {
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
        let mut constants = Vec::from_iter(given.references.iter().map(Vec::as_slice).chain(texts));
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
            latents
                .iter_mut()
                .zip(&velocities[0])
                .for_each(|(x, velocity)| *x += (pair[1] - pair[0]) * velocity);
            if let Some((mask, init)) = mask.as_ref().zip(given.init.as_ref()) {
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
        Ok(Image {
            picture,
            settings: self.settings,
            timings: ImageTimings { decode: start.elapsed(), ..self.timings },
        })
    }
}
