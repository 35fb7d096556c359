//! Several models and all kinds of work at once, in as little memory as they can be loaded in.

use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use pewter_engine::speech::{TranscribeOptions, Transcriber};
use pewter_engine::{
    Bytes, EmbedInput, Engine, Error, LoadOptions, Pooling, Prompt, Request, Result, Speculation, TextModel,
    TextOptions,
};
use pewter_graph::blocks::Random;
use pewter_media::sound::Sound;
use pewter_runtime::{Devices, Options, Tier};
use pewter_testing::fixture;

use crate::Device;
use crate::pictures::{ask, picture};

const CONTEXT: usize = 512;
const CLIENTS: u64 = 12;
const JOBS: u64 = 24;

struct Models {
    /// One with towers and slots, and one with a draft model.
    text: [TextModel; 2],
    speech: Transcriber,
}

#[derive(Debug)]
enum Answer {
    Tokens(Vec<u32>),
    Vector(Vec<f32>),
}

impl Models {
    fn load(memory: u64, kv_memory: Option<Bytes>) -> Result<Self> {
        let (threads, memory) = (NonZeroUsize::new(2), Some(Bytes(memory)));
        let runtime = Options { threads, memory, devices: Devices::private(), ..Device::cpu().options };
        let speech = LoadOptions { runtime, ..LoadOptions::default() };
        let (context, pooling) = (NonZeroUsize::new(CONTEXT), Some(Pooling::Mean));
        let text = |name, speculation| {
            let options = LoadOptions { context, pooling, speculation, kv_memory, ..speech.clone() };
            TextModel::load(&fixture(name), &options, &TextOptions::default())
        };
        Ok(Self {
            speech: Transcriber::load(&fixture("whisper"), &speech, None)?,
            text: [text("qwen3_5", Speculation::Off)?, text("llama", Speculation::Draft(fixture("llama")))?],
        })
    }

    fn steps(&self) -> u64 {
        self.speech.stats().steps + self.text.iter().map(|model| model.engine().stats().steps).sum::<u64>()
    }

    fn run(&self, job: u64, cancelled: &mut dyn FnMut() -> bool) -> Result<Answer> {
        let (model, len) = (&self.text[(job / 6 % 2) as usize], 40 + below(job, 300));
        // Prompts start in one of two ways, so that they share pages and snapshots.
        let seed = |at| if at < 140 { job % 2 } else { job } * 1000 + at;
        let tokens = Vec::from_iter((0..len).map(|at| 10 + below(seed(at), 200) as u32));
        let (model, mut request) = match job % 6 {
            0 => return Ok(Answer::Vector(model.embed(&EmbedInput::Tokens(tokens), cancelled)?.vector)),
            1 if job < 12 => {
                let sound =
                    Sound::from_file(&fixture("sound").join(["short.mp3", "hello.flac"][job as usize / 6]))?;
                let mut go_on =
                    || if cancelled() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
                let segments =
                    self.speech.transcribe(&sound, &TranscribeOptions::default(), &mut |_| go_on())?.segments;
                return Ok(Answer::Tokens(segments.into_iter().flat_map(|segment| segment.tokens).collect()));
            }
            2 => (
                &self.text[0],
                ask(&[picture(["tall.webp", "flipped.png"][job as usize / 12])], &job.to_string()),
            ),
            _ => (model, Request::new(Prompt::Tokens(tokens))),
        };
        (request.max_tokens, request.sampling.temperature) = (Some(150), Some(0.0));
        let mut reply = model.generate_unless(&request, cancelled)?;
        std::iter::from_fn(|| reply.next_unless(cancelled)).try_for_each(|piece| piece.map(drop))?;
        Ok(Answer::Tokens(reply.tokens().into()))
    }
}

fn below(seed: u64, end: u64) -> u64 {
    Random(seed).bits() % end
}

#[test]
fn random_mixes_finish_with_the_answers_that_each_gets_alone() {
    let roomy = Models::load(1 << 40, None).unwrap();
    let alone = Arc::new(Vec::from_iter((0..JOBS).map(|job| roomy.run(job, &mut || false).unwrap())));
    let (mut short, mut enough) = (0, 1 << 30);
    while enough - short > 1 << 18 {
        let memory = u64::midpoint(short, enough);
        *if Models::load(memory, None).is_ok() { &mut enough } else { &mut short } = memory;
    }
    // The room for the towers is much for such small models, so later rounds keep them from borrowing it. Whether one
    // preempts a sequence depends on how its threads meet, so they go on until one has.
    for round in 0..10 {
        let kv_memory = (round > 0).then_some(Bytes(12 << 16));
        let models = Arc::new(Models::load(enough, kv_memory).unwrap());
        let client = |client: u64| {
            let (models, alone) = (models.clone(), alone.clone());
            thread::spawn(move || {
                for seed in (0..6).map(|turn| 3 * (1000 * round + 10 * client + turn)) {
                    let job = below(seed, JOBS);
                    let mut patience = if below(seed + 1, 4) == 0 { below(seed + 2, 12) } else { u64::MAX };
                    let mut cancelled = || {
                        patience = patience.saturating_sub(1);
                        patience == 0
                    };
                    match (models.run(job, &mut cancelled), &alone[job as usize]) {
                        (Ok(Answer::Tokens(found)), Answer::Tokens(expected)) => {
                            assert_eq!(&found, expected, "job {job}")
                        }
                        (Ok(Answer::Vector(found)), Answer::Vector(expected)) => {
                            assert!(
                                found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-4),
                                "job {job}"
                            )
                        }
                        (Err(Error::Cancelled), _) if patience == 0 => {}
                        (other, _) => panic!("job {job} gave {other:?}"),
                    }
                }
            })
        };
        let clients = Vec::from_iter((0..CLIENTS).map(client));
        while !clients.iter().all(|client| client.is_finished()) {
            assert!(models.steps() < 20 * roomy.steps(), "the work goes round in circles");
            thread::sleep(Duration::from_millis(20));
        }
        clients.into_iter().for_each(|client| client.join().unwrap());
        let stats = models.text.each_ref().map(|model| model.engine().stats());
        println!("{} steps in {}, and {} alone: {stats:?}", models.steps(), Bytes(enough), roomy.steps());
        assert!(stats.iter().all(|stats| stats.pages_in_use + stats.slots_in_use == 0), "{stats:?}");
        if kv_memory.is_some() && stats.iter().any(|stats| stats.preemptions > 0) {
            return;
        }
    }
    panic!("no round preempted a sequence");
}

#[test]
fn models_share_a_gpu_until_it_is_lost() {
    let Some(gpu) = Device::gpu(Tier::Portable) else { return };
    let options =
        LoadOptions { runtime: Options { devices: Devices::private(), ..gpu.options }, ..Default::default() };
    let load = || Engine::load(&fixture("llama"), &options).unwrap();
    let (first, second) = (load(), load());
    let expected = second.logits(&[1, 2, 3], None).unwrap();
    first.gpus()[0].wgpu_device().0.destroy();
    assert!(first.logits(&[1, 2, 3], None).is_err() && second.is_lost());
    assert_eq!(load().logits(&[1, 2, 3], None).unwrap(), expected);
}

#[test]
fn a_gpu_keeps_the_pages_and_snapshots_that_it_moves_to_give_memory_back() {
    let Some(gpu) = Device::gpu(Tier::Matrix) else { return };
    let runtime = Options { devices: Devices::private(), ..gpu.options };
    let options = LoadOptions { runtime, context: NonZeroUsize::new(192), ..Default::default() };
    let model = TextModel::load(&fixture("qwen3_5"), &options, &TextOptions::default()).unwrap();
    let outcome = |seed: u64| {
        let tokens = (0..140).map(|at| 10 + below(1000 * seed + at, 200) as u32).collect();
        let mut request =
            Request { max_tokens: Some(2), logprobs: Some(0), ..Request::new(Prompt::Tokens(tokens)) };
        request.sampling.temperature = Some(0.0);
        let mut reply = model.generate(&request).unwrap();
        reply.by_ref().for_each(|piece| drop(piece.unwrap()));
        (reply.cached_tokens(), reply.take_logprobs().iter().map(|token| token.chosen.logprob).sum::<f32>())
    };
    let [first, _, last] = [0, 1, 2].map(outcome);
    let ledger = model.engine().gpus()[0].ledger();
    while ledger.reclaim(1) {}
    assert_eq!(model.engine().stats().pages_reserved, 3);
    let again = outcome(2);
    assert!(again.0 == 128 && (again.1 - last.1).abs() < 1e-3, "{again:?} after {last:?}");
    assert!((first.1 - last.1).abs() > 1e-2 && outcome(0).0 == 0, "{first:?}");
}
