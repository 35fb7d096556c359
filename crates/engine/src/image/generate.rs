//! One picture, from its prompt to its pixels.

use std::sync::{Arc, PoisonError};
use std::time::Instant;

use pewter_models::image::{Context, Embeddings, MAX_TOKENS, Planes};
use pewter_runtime::tensor::internal::begin_turn;

use super::model::{Family, Kept};
use super::pixels::{self, GRAIN, SIGNED};
use super::progress::Meter;
use super::{Image, ImageModel, ImageRequest, ImageTimings, Settings, Stage, Trace, Watch, flow};
use crate::Result;

/// Each takes up to 25 MB.
const KEPT_PROMPTS: usize = 4;

type Tracer<'a> = Option<&'a mut dyn FnMut(Trace)>;

/// The latents of the pictures that were given.
struct Given {
    init: Option<Planes>,
    references: Vec<Planes>,
}

struct Job<'a, 'b> {
    model: &'a ImageModel,
    request: &'a ImageRequest,
    settings: Settings,
    meter: Meter<'a>,
    tracer: Tracer<'b>,
    /// The multiplications of one pass through the transformer.
    pass_work: f64,
    timings: ImageTimings,
}

impl ImageModel {
    /// Calls from several threads take turns.
    pub fn generate(&self, request: &ImageRequest, watch: Watch) -> Result<Image> {
        self.make(request, watch, None)
    }

    pub fn generate_traced(
        &self,
        request: &ImageRequest,
        watch: Watch,
        trace: &mut dyn FnMut(Trace),
    ) -> Result<Image> {
        self.make(request, watch, Some(trace))
    }

    fn make(&self, request: &ImageRequest, watch: Watch, tracer: Tracer) -> Result<Image> {
        let settings = self.settings(request)?;
        let (prompts, tokens) = (self.prompts(request, &settings)?, self.tokens(request, &settings));
        let mut kept = self.kept.lock().unwrap_or_else(PoisonError::into_inner);
        let Kept { prompts: known, pooled_tokens, rate, warned_of_guidance } = &mut *kept;
        if self.distilled && settings.guidance.is_some() && !std::mem::replace(warned_of_guidance, true) {
            tracing::warn!(
                "this model is distilled to need no guidance, which doubles its time and may spoil pictures"
            );
        }
        if std::mem::replace(pooled_tokens, tokens) != tokens {
            self.device.clear_pool()?;
        }

        let own_pixels = settings.size.width * settings.size.height;
        let given_pixels = request.init.iter().map(|_| own_pixels);
        let given_pixels = given_pixels
            .chain(request.references.iter().map(|one| pixels::natural_size(one).iter().product()));
        let is_new = |(at, tokens): &(usize, &Vec<u32>)| {
            !known.iter().map(|(known, _)| known).chain(&prompts[..*at]).any(|other| other == *tokens)
        };
        let skipped = settings.strength.map_or(0, |strength| flow::skipped_steps(settings.steps, strength));
        let pass_work = self.extent.step_work(tokens);
        let total = prompts.iter().enumerate().filter(is_new).count() as f64 * self.extent.text_work
            + given_pixels.map(|pixels| self.encoding_work(pixels)).sum::<f64>()
            + ((settings.steps - skipped) * prompts.len()) as f64 * pass_work
            + own_pixels as f64 * self.extent.pixel_work;
        let meter = Meter { device: &self.device, watch, total, done: 0.0, rate };
        let timings = ImageTimings::default();
        let mut job = Job { model: self, request, settings, meter, tracer, pass_work, timings };

        let mut texts = Vec::new();
        for tokens in prompts {
            let found = known.iter().position(|(known, _)| *known == tokens).and_then(|at| known.remove(at));
            let text = found.map_or_else(|| job.read_prompt(&tokens), |(_, text)| Ok(text))?;
            known.push_back((tokens, text.clone()));
            texts.push(text);
        }
        known.drain(..known.len().saturating_sub(KEPT_PROMPTS));
        let given = job.read_pictures()?;
        let latents = job.denoise(&texts, &given, skipped)?;
        job.decode(&latents)
    }

    fn encoding_work(&self, pixels: usize) -> f64 {
        pixels as f64 * self.extent.pixel_work / 2.0
    }
}

impl Job<'_, '_> {
    fn read_prompt(&mut self, tokens: &[u32]) -> Result<Arc<Embeddings>> {
        let (model, start) = (self.model, Instant::now());
        begin_turn(&model.device)?;
        let text = self.meter.run(
            (Stage::Text, model.extent.text_work),
            |tick| model.text_encoder.encode(tokens, model.prompter.padding, tick),
            |text| &text.values,
        )?;
        self.timings.text += start.elapsed();
        Ok(text.into())
    }

    fn read_pictures(&mut self) -> Result<Given> {
        let (model, request, size, start) = (self.model, self.request, self.settings.size, Instant::now());
        let mut encode = |picture: Planes| -> Result<Planes> {
            begin_turn(&model.device)?;
            let work = model.encoding_work(picture.dims[1] * picture.dims[2]);
            self.meter.run(
                (Stage::Encode, work),
                |tick| model.vae.encode(&picture, tick),
                |latents| &latents.values,
            )
        };
        let init = request.init.as_ref().map(|init| pixels::stretched(init, size.height_and_width()));
        let init = init.map(|init| encode(pixels::planes(&init, SIGNED))).transpose()?;
        let mut references = Vec::from_iter(init.clone().filter(|_| model.refers_to_init(request)));
        for reference in &request.references {
            references.push(encode(pixels::reference(reference))?);
        }
        self.timings.encode = start.elapsed();
        Ok(Given { init, references })
    }

    fn denoise(&mut self, texts: &[Arc<Embeddings>], given: &Given, skipped: usize) -> Result<Planes> {
        let (model, Settings { size, steps, seed, .. }) = (self.model, self.settings);
        let dims = model.vae.latent_dims(size.height_and_width());
        let sigmas =
            flow::sigmas(model.family, &model.schedule, steps, size.width * size.height / (GRAIN * GRAIN));
        if let Some(trace) = &mut self.tracer {
            trace(Trace::Embeddings(texts[0].rows(if model.family == Family::Flux2 {
                MAX_TOKENS
            } else {
                texts[0].tokens
            })));
            trace(Trace::Sigmas(&sigmas));
        }
        let noise = match &self.request.noise {
            Some((_, values)) => values.clone(),
            None => flow::noise(seed, dims.iter().product()),
        };
        let values = match &given.init {
            Some(init) => flow::noised(&init.values, &noise, sigmas[skipped]).collect(),
            None => noise.clone(),
        };
        let (mut latents, mask) = (Planes { dims, values }, self.mask(dims));

        let mut start = Instant::now();
        begin_turn(&model.device)?;
        let contexts = texts.iter().map(|text| Ok(model.denoiser.context(text, dims, &given.references)?));
        let contexts: Vec<Context> = contexts.collect::<Result<_>>()?;
        for (index, pair) in sigmas[skipped..].windows(2).enumerate() {
            let velocity =
                self.velocity(Stage::Step { index, count: steps - skipped }, &contexts, &latents, pair[0])?;
            latents
                .values
                .iter_mut()
                .zip(velocity)
                .for_each(|(x, velocity)| *x += (pair[1] - pair[0]) * velocity);
            if let Some((mask, init)) = mask.as_ref().zip(given.init.as_ref()) {
                let kept = flow::noised(&init.values, &noise, pair[1]);
                for ((x, kept), repainted) in latents.values.iter_mut().zip(kept).zip(mask.iter().cycle()) {
                    *x = (1.0 - repainted) * kept + repainted * *x;
                }
            }
            self.timings.steps.push(std::mem::replace(&mut start, Instant::now()).elapsed());
            self.trace_latents(&latents);
        }
        Ok(latents)
    }

    /// For each place of the latents. Flux.2 looks at the middle of a place's pixels, and Z-Image at its corner.
    fn mask(&self, [_, height, _]: [usize; 3]) -> Option<Vec<f32>> {
        let (size, side) = (self.settings.size.height_and_width(), self.settings.size.height / height);
        let offsets: &[usize] =
            if self.model.family == Family::Flux2 { &[side / 2 - 1, side / 2] } else { &[0] };
        self.request.mask.as_ref().map(|mask| pixels::mask(mask, size, side, offsets))
    }

    /// The second of `contexts`, if there is one, is the negative prompt's.
    fn velocity(
        &mut self,
        stage: Stage,
        contexts: &[Context],
        latents: &Planes,
        sigma: f32,
    ) -> Result<Vec<f32>> {
        let (model, work) = (self.model, (stage, self.pass_work));
        let mut pass = |context: &Context| {
            self.meter.run(work, |tick| model.denoiser.velocity(context, latents, sigma, tick), Vec::as_slice)
        };
        let mut velocity = pass(&contexts[0])?;
        if let Some((negative, guidance)) = contexts.get(1).zip(self.settings.guidance) {
            let push = model.family.push(guidance);
            velocity.iter_mut().zip(pass(negative)?).for_each(|(own, other)| *own += push * (*own - other));
        }
        Ok(velocity)
    }

    fn trace_latents(&mut self, Planes { dims: [_, height, width], values }: &Planes) {
        let Some(trace) = &mut self.tracer else { return };
        let places = height * width;
        match self.model.family {
            Family::ZImage => trace(Trace::Latents(values)),
            Family::Flux2 => {
                let by_place = (0..places).flat_map(|place| values[place..].iter().step_by(places).copied());
                trace(Trace::Latents(&Vec::from_iter(by_place)));
            }
        }
    }

    fn decode(mut self, latents: &Planes) -> Result<Image> {
        let (model, size, start) = (self.model, self.settings.size, Instant::now());
        begin_turn(&model.device)?;
        let work = (size.width * size.height) as f64 * model.extent.pixel_work;
        let planes = self.meter.run(
            (Stage::Decode, work),
            |tick| model.vae.decode(latents, tick),
            |planes| &planes.values,
        )?;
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
