use std::ops::ControlFlow;

use pewter::{ErrorKind, ImageModel, ImageRequest, LoadOptions, Pixels};
use pewter_testing::{fixture, image_model};

use crate::support::has_gpu;

const PROMPT: &str = "A lighthouse on 3 mossy rocks at dawn, it's drawn in ink.";

fn on(device: &str) -> LoadOptions {
    LoadOptions::new().device(device).threads(1)
}

fn load(name: &str) -> ImageModel {
    on("cpu").load_image_model(image_model(name)).unwrap()
}

fn picture(name: &str) -> Pixels {
    Pixels::from_file(fixture(&format!("images/{name}.png"))).unwrap()
}

/// What diffusers was asked for, with the noise that it drew.
fn request(family: &str) -> ImageRequest {
    let file = std::fs::read(fixture(&format!("images/{family}-noise.safetensors"))).unwrap();
    let noise = safetensors::SafeTensors::deserialize(&file).unwrap().tensor("latents").unwrap();
    let values = Vec::from_iter(noise.data().as_chunks().0.iter().copied().map(f32::from_le_bytes));
    ImageRequest::new(PROMPT).size(112, 80).steps(4).noise(values, noise.shape())
}

fn tiny(prompt: &str) -> ImageRequest {
    ImageRequest::new(prompt).size(32, 32).steps(2)
}

fn shape(pixels: &Pixels) -> [usize; 3] {
    [pixels.width(), pixels.height(), pixels.channels()]
}

#[track_caller]
fn assert_is(found: pewter::Result<Pixels>, case: &str) {
    let (found, expected) = (found.unwrap(), picture(case));
    assert_eq!(shape(&found), shape(&expected), "{case}");
    let errors = found.bytes().iter().zip(expected.bytes()).map(|(a, b)| f64::from(a.abs_diff(*b)));
    let mean = errors.sum::<f64>() / expected.bytes().len() as f64;
    assert!(mean < 0.4, "{case} is off by {mean} levels on average");
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: pewter::Result<T>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert!(
        error.kind() == kind && error.to_string().contains(words),
        "{error:?} lacks {kind:?} or {words:?}"
    );
}

fn holds(png: &[u8], text: &str) -> bool {
    png.windows(text.len()).any(|bytes| bytes == text.as_bytes())
}

#[test]
fn every_mode_gives_diffusers_picture() {
    for family in ["flux2-klein", "z-image"] {
        let (model, plain) = (load(family), request(family));
        assert_is(model.generate(&plain), family);
        let from_init = plain.clone().init(picture("init"));
        assert_is(model.generate(&from_init), &format!("{family}-init"));
        assert_is(model.generate(&from_init.mask(picture("mask"))), &format!("{family}-inpaint"));
        let edit = model.generate(&plain.reference(picture("input-0")).reference(picture("input-1")));
        match family {
            "flux2-klein" => assert_is(edit, "flux2-klein-edit"),
            _ => assert_fails(edit, ErrorKind::InvalidInput, "reference"),
        }
    }
}

#[test]
fn a_gpu_gives_it_too() {
    if has_gpu() {
        let model = on("gpu").load_image_model(image_model("flux2-klein")).unwrap();
        assert_ne!(model.device(), load("flux2-klein").device());
        assert_is(model.generate(&request("flux2-klein")), "flux2-klein");
    }
}

#[test]
fn guidance_steers_away_from_the_negative_prompt() {
    let model = load("flux2-klein-base");
    assert_is(model.generate(&request("flux2-klein")), "flux2-klein-base");
    let bytes = |request: ImageRequest| model.generate(&request.seed(1)).unwrap().bytes().to_vec();
    let plain = bytes(tiny(PROMPT));
    assert_eq!(bytes(tiny(PROMPT).guidance(4.0).negative_prompt("")), plain);
    assert_ne!(bytes(tiny(PROMPT).guidance(2.0)), plain);
    assert_ne!(bytes(tiny(PROMPT).negative_prompt("fog")), plain);
}

#[test]
fn a_model_loads_from_single_files() {
    let file = |name| image_model("flux2-klein-files").join(name);
    let parts = on("cpu").text_encoder(file("Qwen3-Q8_0.gguf")).vae(file("vae.safetensors"));
    let parts = parts.tokenizer(file("tokenizer.json"));
    let load = |parts: LoadOptions| parts.load_image_model(file("flux-2-klein-Q8_0.gguf"));
    assert_fails(load(parts.clone().text_encoder(file("absent.gguf"))), ErrorKind::Model, "absent.gguf");
    assert_fails(load(parts.clone().vae(file("absent.safetensors"))), ErrorKind::Model, "absent.safetensors");
    assert_fails(load(parts.clone().tokenizer(file("absent.json"))), ErrorKind::Model, "absent.json");
    // Only a base model has the guidance that a negative prompt needs.
    let steered = |parts| load(parts).unwrap().generate(&tiny(PROMPT).negative_prompt("fog")).is_ok();
    assert!(steered(parts.clone().variant(pewter::Variant::Base)) && !steered(parts.clone()));
    assert_is(load(parts).unwrap().generate(&request("flux2-klein")), "flux2-klein-files");
}

#[test]
fn a_drawn_seed_repeats_the_picture_and_is_in_its_png() {
    let (model, prompt) = (load("flux2-klein"), "A café in 東京");
    let first = model.generate(&tiny(prompt)).unwrap();
    let seed = first.seed().unwrap();
    let [same, other] = std::thread::scope(|scope| {
        let spawn = |seed| {
            let model = model.clone();
            scope.spawn(move || model.generate(&tiny(prompt).seed(seed)).unwrap())
        };
        [seed, seed + 1].map(spawn).map(|thread| thread.join().unwrap())
    });
    assert_eq!(same.bytes(), first.bytes());
    assert_ne!(other.bytes(), first.bytes());

    let (png, path) = (first.to_png().unwrap(), image_model("flux2-klein"));
    for text in [prompt, &seed.to_string(), path.file_name().unwrap().to_str().unwrap()] {
        assert!(holds(&png, text), "{text}");
    }
    assert!(!holds(&png, path.to_str().unwrap()));
    let decoded = Pixels::decode(&png).unwrap();
    assert_eq!((shape(&decoded), decoded.bytes(), decoded.seed()), ([32, 32, 3], first.bytes(), None));
}

#[test]
fn progress_rises_and_a_cancelled_model_stays_usable() {
    let (model, request) = (load("flux2-klein"), request("flux2-klein"));
    let mut has_cancelled = false;
    let cancelled = model.generate_with(&request, |progress| {
        assert!(!has_cancelled, "it went on to {progress:?}");
        has_cancelled = progress.stage == "step 2 of 4";
        if has_cancelled { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    assert_fails(cancelled, ErrorKind::Cancelled, "cancelled");

    let mut seen = Vec::new();
    let finished = model.generate_with(&request, |progress| {
        seen.push(progress.done);
        ControlFlow::Continue(())
    });
    assert_is(finished, "flux2-klein");
    assert!(seen.is_sorted() && seen[0] >= 0.0 && seen[0] < seen[seen.len() - 1], "{seen:?}");
    assert!(seen[seen.len() - 1] <= 1.0, "{seen:?}");
}

#[test]
fn a_bad_request_is_refused() {
    let model = load("flux2-klein");
    for (request, words) in [
        (tiny("a").size(100, 32), "16"),
        (tiny("a").size(usize::MAX - 15, 32), "4096"),
        (tiny("a").steps(0), "steps"),
        (tiny("a").negative_prompt("fog"), "guidance"),
        (tiny("a").strength(0.5), "strength"),
        (tiny("a").init(picture("init")).strength(f32::NAN), "strength"),
        (tiny("a").mask(picture("mask")), "mask"),
        (tiny("a").noise([0.0; 512], &[1, 128, 4, 1]), "noise"),
        (tiny("a").noise([0.0; 511], &[1, 128, 2, 2]), "noise"),
        (tiny(&"a 1 ".repeat(600)), "512"),
    ] {
        assert_fails(model.generate(&request), ErrorKind::InvalidInput, words);
    }
}

#[test]
fn upscaling_gives_spandrels_picture() {
    let small = picture("small");
    for (case, scale) in [("esrgan-x4", 4), ("esrgan-x2", 2)] {
        let upscaler = on("cpu").load_upscaler(image_model(case)).unwrap();
        assert_eq!(upscaler.scale(), scale);
        assert_fails(
            upscaler.upscale_with(&small, |_| ControlFlow::Break(())),
            ErrorKind::Cancelled,
            "cancelled",
        );
        assert_is(upscaler.upscale(&small), case);
        assert_fails(upscaler.clone().tile(15).upscale(&small), ErrorKind::InvalidInput, "16");
        assert_is(upscaler.tile(16).upscale(&small), case);
    }
}

#[test]
fn pixels_are_checked_and_survive_a_png() {
    for (channels, bytes, expected) in [
        (1, &[1, 2][..], &[1, 1, 1, 2, 2, 2][..]),
        (3, &[1, 2, 3, 4, 5, 6], &[1, 2, 3, 4, 5, 6]),
        (4, &[1, 2, 3, 0, 5, 6, 7, 128], &[1, 2, 3, 0, 5, 6, 7, 128]),
    ] {
        let pixels = Pixels::new(2, 1, channels, bytes).unwrap();
        assert_eq!((shape(&pixels), pixels.bytes()), ([2, 1, channels], bytes));
        let decoded = Pixels::decode(pixels.to_png().unwrap()).unwrap();
        assert_eq!((shape(&decoded), decoded.bytes()), ([2, 1, channels.max(3)], expected));
    }
    for (result, words) in [
        (Pixels::new(1, 1, 2, [0; 2]), "2 channels"),
        (Pixels::new(0, 1, 3, []), "0x1"),
        (Pixels::new(2, 2, 3, [0; 13]), "13 bytes"),
        (Pixels::new(usize::MAX / 2 + 1, 2, 1, []), "0 bytes"),
        (Pixels::decode("text"), "not a picture"),
        (Pixels::from_file("absent.png"), "cannot read absent.png"),
    ] {
        assert_fails(result, ErrorKind::InvalidInput, words);
    }
}
