//! Replies with speculation equal those without it.

use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;

use pewter_engine::{
    Chat, DType, Drafts, Finish, Format, LoadOptions, Piece, Prompt, Request, SamplingOptions, Speculation,
    TextModel, TextOptions, TokenLogprobs,
};
use pewter_runtime::{Faults, Tier};
use pewter_testing::{data, fixture};
use serde_json::json;

fn options(device: &str, speculation: Speculation) -> LoadOptions {
    let (device, threads) = (device.parse().unwrap(), NonZeroUsize::new(1));
    let runtime = pewter_runtime::Options { device, threads, ..Default::default() };
    LoadOptions { runtime, speculation, ..Default::default() }
}

fn load(path: &Path, options: &LoadOptions) -> TextModel {
    TextModel::load(path, options, &TextOptions::default()).unwrap()
}

#[derive(Debug, PartialEq)]
struct Written {
    pieces: Vec<Piece>,
    tokens: Vec<u32>,
    logprobs: Vec<TokenLogprobs>,
    finish: Option<Finish>,
}

fn write(model: &TextModel, request: &Request) -> (Written, Drafts) {
    let mut reply = model.generate(request).unwrap();
    let pieces = reply.by_ref().map(Result::unwrap).collect();
    let logprobs = reply.take_logprobs();
    (Written { pieces, tokens: reply.tokens().into(), logprobs, finish: reply.finish() }, reply.drafts())
}

fn greedy() -> SamplingOptions {
    SamplingOptions { temperature: Some(0.0), ..SamplingOptions::default() }
}

fn sampled() -> SamplingOptions {
    SamplingOptions { temperature: Some(0.8), seed: Some(3), ..SamplingOptions::default() }
}

/// With log-probabilities, which are equal only if the logits have the same bits.
fn request(prompt: Prompt, max_tokens: usize, sampling: SamplingOptions) -> Request {
    Request { max_tokens: Some(max_tokens), logprobs: Some(2), sampling, ..Request::new(prompt) }
}

#[test]
fn every_kind_of_request_is_unchanged() {
    let ids = |len: u32| Prompt::Tokens((0..len).map(|at| 40 + at * at % 23).collect());
    let penalised = SamplingOptions { repeat_penalty: Some(1.3), logit_bias: vec![(50, 2.0)], ..sampled() };
    let frequency =
        SamplingOptions { presence_penalty: Some(0.4), frequency_penalty: Some(0.2), ..sampled() };
    let schema = Format::Schema(json!({"type": "array", "items": {"type": "integer"}, "minItems": 9}));
    for kv_cache in [None, Some(DType::Q8_0)] {
        let open =
            |speculation| load(&fixture("llama"), &LoadOptions { kv_cache, ..options("cpu", speculation) });
        let mut requests = vec![
            request(ids(20), 90, greedy()),
            request(ids(21), 90, sampled()),
            request(ids(22), 90, penalised.clone()),
            request(ids(23), 90, frequency.clone()),
            // The draft model needs three steps to catch up.
            request(ids(1100), 30, greedy()),
            Request { format: schema.clone(), ..request(ids(24), 30, sampled()) },
        ];
        let Piece::Text(stop) = write(&open(Speculation::Off), &requests[1]).0.pieces.remove(12) else {
            panic!()
        };
        requests.push(Request { stop: vec![stop], ..requests[1].clone() });
        let plain = open(Speculation::Off);
        let expected = Vec::from_iter(requests.iter().map(|request| write(&plain, request).0));
        assert_eq!(expected[6].finish, Some(Finish::StopString));

        // As its own draft the model is right. The other model's random weights are not.
        let [own, other] = ["llama", "qwen2"].map(|name| Speculation::Draft(fixture(name)));
        for speculation in [own.clone(), other, Speculation::Lookup] {
            let model = open(speculation.clone());
            for (index, (request, expected)) in requests.iter().zip(&expected).enumerate() {
                let (written, Drafts { drafted, accepted }) = write(&model, request);
                assert_eq!(written, *expected, "request {index} with {speculation:?}");
                match index {
                    5 => assert_eq!(drafted, 0, "a grammar takes no drafts"),
                    0..=2 | 4 if speculation == own => {
                        assert!(accepted > 0 && accepted == drafted, "{index}")
                    }
                    _ => {}
                }
            }
            assert!(model.engine().stats().drafts.drafted > 0, "{speculation:?}");
        }
    }
}

#[test]
fn smollm2_is_unchanged_by_accepted_and_rejected_drafts() {
    let (Some(path), Some(draft)) = (data("gguf/smollm2-q8_0.gguf"), data("gguf/smollm2-q4_0.gguf")) else {
        return;
    };
    let mut chat = Chat::default();
    chat.push("user", "Write a sentence about the sea.");
    // The list goes on by counting, so each line's words are guessed and its numbers are not.
    let list =
        String::from_iter((1..=4).map(|n| format!("Boat {n} leaves the harbour at {n} in the morning.\n")));
    let requests = [request(Prompt::Raw(list), 80, greedy()), request(Prompt::Chat(chat), 30, sampled())];
    let plain = load(&path, &options("cpu", Speculation::Off));
    let expected = requests.each_ref().map(|request| write(&plain, request).0);
    for speculation in [Speculation::Lookup, Speculation::Draft(draft)] {
        let model = load(&path, &options("cpu", speculation.clone()));
        assert_eq!(requests.each_ref().map(|request| write(&model, request).0), expected);
        let Drafts { drafted, accepted } = model.engine().stats().drafts;
        assert!((20..drafted).contains(&accepted), "{speculation:?}: {accepted} of {drafted}");
    }
}

#[test]
fn smollm2_is_unchanged_by_a_draft_rejected_across_pages() {
    let Some(path) = data("gguf/smollm2-q8_0.gguf") else { return };
    let [plain, model] = [Speculation::Off, Speculation::Lookup].map(|how| load(&path, &options("cpu", how)));
    let encode = |text: &str| plain.text().encode_plain(text).unwrap();
    // The bias makes position 62 " the". Lookup then has one match, and guesses " old mill" for 63 and 64,
    // where the bias gives " the" again.
    let (start, end, the) = (encode("We met by the old mill."), encode(" We met by"), encode(" the")[0]);
    let filler = (1000..).take(62 - start.len() - end.len());
    let prompt = Vec::from_iter(start.into_iter().chain(filler).chain(end));
    let sampling = SamplingOptions { logit_bias: vec![(the, 100.0)], ..greedy() };
    let first = request(Prompt::Tokens(prompt.clone()), 4, sampling);
    let (written, drafts) = write(&model, &first);
    assert_eq!((&written, drafts), (&write(&plain, &first).0, Drafts { drafted: 2, accepted: 0 }));

    // The next turn reads the first page from the cache.
    let second = request(Prompt::Tokens([prompt, written.tokens].concat()), 4, greedy());
    assert_eq!(write(&model, &second).0, write(&plain, &second).0);
    assert_eq!(model.engine().stats().cached_tokens, 64);
}

#[test]
fn gemma_4_takes_drafts_back_from_its_rings() {
    let open = |speculation| load(&fixture("gemma4"), &options("cpu", speculation));
    // Its rings hold 128 tokens, and so turn twice.
    let request = request(
        Prompt::Tokens((40..70).collect()),
        250,
        SamplingOptions { logit_bias: vec![(1, -100.0), (12, -100.0)], ..sampled() },
    );
    let expected = write(&open(Speculation::Off), &request).0;
    // With a slightly shorter window, the same weights draft most tokens rightly but not all.
    let draft = tempfile::tempdir().unwrap();
    for file in fixture("gemma4").read_dir().unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), draft.path().join(file.file_name())).unwrap();
    }
    let mut config = pewter_formats::read_json(&fixture("gemma4/config.json")).unwrap();
    config["text_config"]["sliding_window"] = json!(23);
    std::fs::write(draft.path().join("config.json"), config.to_string()).unwrap();
    let (written, drafts) = write(&open(Speculation::Draft(draft.path().into())), &request);
    assert_eq!((written.tokens.len(), &written), (250, &expected));
    assert!((1..drafts.drafted).contains(&drafts.accepted), "{drafts:?}");
}

#[test]
fn a_recurrent_state_cannot_take_a_draft_back() {
    let refusal =
        TextModel::load(&fixture("qwen3_5"), &options("cpu", Speculation::Lookup), &TextOptions::default());
    let message = refusal.err().unwrap().to_string();
    assert!(message.contains("run it without speculation"), "{message}");
}

#[test]
fn a_gpu_whose_short_steps_are_not_exact_gets_no_drafts() {
    if options("gpu", Speculation::Off).runtime.adapters().is_empty() {
        return pewter_testing::skip("a GPU adapter");
    }
    let sum = "var value = fma(sums.x, scale, extra.bias);";
    let nudge = format!("{sum} if row > 0u {{ value = bitcast<f32>(bitcast<u32>(value) ^ 1u); }}");
    let edit = Arc::new(move |_: &str, source: String| source.replace(sum, &nudge));
    let sampling = SamplingOptions { logit_bias: vec![(50, 100.0)], ..greedy() };
    let request = request(Prompt::Tokens(vec![50; 6]), 8, sampling);
    for is_exact in [true, false] {
        let cache = tempfile::tempdir().unwrap();
        for speculation in [Speculation::Lookup, Speculation::Draft(fixture("llama"))] {
            let mut options = options("gpu", speculation);
            let runtime = &mut options.runtime;
            (runtime.cache_dir, runtime.max_tier) = (Some(cache.path().into()), Some(Tier::Portable));
            runtime.faults =
                Faults { edit_kernel: (!is_exact).then(|| edit.clone() as _), ..Faults::default() };
            let (written, drafts) = write(&load(&fixture("llama"), &options), &request);
            assert_eq!(
                (written.tokens, drafts.drafted > 0),
                (vec![50; 8], is_exact),
                "{:?}",
                options.speculation
            );
        }
    }
}
