//! Progress, cancelling, broken weights and requests that make no sense.

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use half::bf16;
use pewter_engine::Error;
use pewter_engine::image::{
    ImageModel, ImageRequest, MAX_REFERENCES, MAX_SIDE, MAX_STEPS, Progress, Size, Stage, Upscaler,
};
use pewter_runtime::Tier;
use pewter_testing::image_model;
use tempfile::TempDir;

use super::cases::{Case, picture};
use super::{carry_on, raster};
use crate::Device;
use crate::draft::{read_tensors, write_tensors};

/// Keeps every report, and lets the work go on.
fn recording(reports: &mut Vec<Progress>) -> impl FnMut(Progress) -> ControlFlow<()> {
    |progress| {
        reports.push(progress);
        ControlFlow::Continue(())
    }
}

fn stop_at(stage: Stage) -> impl FnMut(Progress) -> ControlFlow<()> {
    move |progress| if progress.stage == stage { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
}

/// The stages in their order, after a check that progress rose.
#[track_caller]
fn stages_of(reports: &[Progress]) -> Vec<Stage> {
    let done = Vec::from_iter(reports.iter().map(|progress| progress.done));
    assert!(done.is_sorted() && done.iter().all(|done| (0.0..=1.0).contains(done)), "{done:?}");
    assert!(done.first() < done.last(), "{done:?}");
    let mut stages = Vec::from_iter(reports.iter().map(|progress| progress.stage));
    stages.dedup();
    stages
}

fn stages_of_generating(model: &ImageModel, request: &ImageRequest) -> Vec<Stage> {
    let mut reports = Vec::new();
    model.generate(request, &mut recording(&mut reports)).unwrap();
    stages_of(&reports)
}

#[test]
fn progress_never_falls() {
    // Several pictures to encode, two prompts, and skipped steps.
    for (name, steps, encodes) in
        [("flux2-klein-edit", 4, true), ("z-image-guidance", 3, false), ("z-image-init", 3, true)]
    {
        let case = Case::named(name);
        let stages = stages_of_generating(&case.load(&Device::cpu()), &case.request());
        let is_step = |stage: &&Stage| matches!(stage, Stage::Step { count, .. } if *count == steps);
        assert_eq!(stages.iter().filter(is_step).count(), steps, "{name}: {stages:?}");
        assert_eq!(stages.contains(&Stage::Encode), encodes, "{name}: {stages:?}");
        assert_eq!(stages.len(), steps + 2 + usize::from(encodes), "{name}: {stages:?}");
        assert_eq!((stages[0], stages[stages.len() - 1]), (Stage::Text, Stage::Decode), "{name}");
    }
}

fn check_cancelling(device: &Device) {
    let case = Case::named("z-image-init");
    let request = case.request();
    let stages = stages_of_generating(&case.load(&Device::cpu()), &request);
    let model = case.load(device);
    for stage in stages {
        let error = model.generate(&request, &mut stop_at(stage)).err();
        assert!(matches!(error, Some(Error::Cancelled)), "{stage}: {error:?}");
        if device.runs_everything() || stage == Stage::Decode {
            case.compare(&model, device).unwrap();
        }
    }
}

#[test]
fn each_stage_can_be_cancelled_on_the_cpu() {
    check_cancelling(&Device::cpu());
}

#[test]
fn each_stage_can_be_cancelled_on_the_gpu() {
    Device::gpu(Tier::Portable).inspect(check_cancelling);
}

#[test]
fn upscaling_reports_progress_and_can_be_cancelled() {
    let upscaler = Upscaler::load(&image_model("esrgan-x2"), &Device::cpu().load_options()).unwrap();
    let (small, mut reports) = (raster("small.png"), Vec::new());
    let first = upscaler.upscale(&small, Some(32), &mut recording(&mut reports)).unwrap();
    assert_eq!(stages_of(&reports), [Stage::Upscale]);
    let error = upscaler.upscale(&small, Some(32), &mut stop_at(Stage::Upscale)).err();
    assert!(matches!(error, Some(Error::Cancelled)), "{error:?}");
    assert!(upscaler.upscale(&small, Some(32), &mut carry_on).unwrap() == first);

    let error = upscaler.upscale(&small, Some(15), &mut carry_on).err();
    assert!(matches!(&error, Some(Error::Invalid(message)) if message.contains("16")), "{error:?}");
}

/// Copies a model's folders, with NaN as the first value of the BF16 tensor `name`.
fn copy_with_nan(from: &Path, to: &Path, name: &str) {
    fs::create_dir_all(to).unwrap();
    for path in from.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let copy = to.join(path.file_name().unwrap());
        if path.is_dir() {
            copy_with_nan(&path, &copy, name);
        } else if path.extension().is_some_and(|extension| extension == "safetensors") {
            let mut tensors = read_tensors(&path);
            if let Some(tensor) = tensors.get_mut(name) {
                tensor.bytes[..2].copy_from_slice(&bf16::NAN.to_le_bytes());
            }
            write_tensors(&copy, &tensors);
        } else {
            fs::copy(path, copy).unwrap();
        }
    }
}

#[test]
fn a_weight_that_is_nan_is_an_error_that_names_the_stage() {
    let (case, device) = (Case::named("z-image-init"), Device::cpu());
    let stages = stages_of_generating(&case.load(&device), &case.request());
    let first_step = *stages.iter().find(|stage| matches!(stage, Stage::Step { .. })).unwrap();
    for (tensor, stage) in [
        ("model.layers.1.mlp.down_proj.weight", Stage::Text),
        ("encoder.conv_in.weight", Stage::Encode),
        ("layers.1.feed_forward.w2.weight", first_step),
        ("decoder.conv_out.weight", Stage::Decode),
    ] {
        let folder = TempDir::new().unwrap();
        copy_with_nan(&image_model("z-image"), folder.path(), tensor);
        let model = case.load_from(folder.path(), &device);
        // What was not finite must not be kept for the next image.
        for _ in 0..2 {
            let message = model.generate(&case.request(), &mut carry_on).expect_err(tensor).to_string();
            assert!(message.contains(&stage.to_string()) && message.contains("not finite"), "{message}");
        }
    }
}

#[test]
fn a_folders_own_template_and_padding_are_applied() {
    let (case, folder) = (Case::named("flux2-klein"), TempDir::new().unwrap());
    copy_with_nan(&image_model("flux2-klein"), folder.path(), "no tensor");
    let file = folder.path().join("tokenizer/tokenizer_config.json");
    let published = pewter_formats::read_json(&file).unwrap();
    let draw = |key: &str, value: &str, prompt: &str| {
        let mut config = published.clone();
        config[key] = value.into();
        fs::write(&file, config.to_string()).unwrap();
        let model = ImageModel::load(folder.path(), &Device::cpu().load_options(), &Default::default())?;
        let request = ImageRequest { prompt: prompt.into(), steps: Some(1), ..case.request() };
        model.generate(&request, &mut carry_on).map(|image| image.picture)
    };
    let plain = draw("padding_side", "right", "a red cup").unwrap();
    let template = published["chat_template"].as_str().unwrap().replace("{{ m.content", "a red {{ m.content");
    assert!(draw("chat_template", &template, "cup").unwrap() == plain);
    assert!(draw("pad_token", "<|im_end|>", "a red cup").unwrap() != plain);
    assert!(draw("padding_side", "left", "cup").unwrap_err().to_string().contains("padding_side"));
}

#[test]
fn klein_kv_draws_but_takes_no_references() {
    let home = TempDir::new().unwrap();
    let folder = home.path().join("FLUX.2-klein-9b-kv");
    copy_with_nan(&image_model("flux2-klein"), &folder, "no tensor");
    let model = Case::named("flux2-klein").load_from(&folder, &Device::cpu());
    model.settings(&Case::named("flux2-klein").request()).unwrap();
    for name in ["flux2-klein-edit", "flux2-klein-inpaint"] {
        assert_refused(&model, &Case::named(name).request(), "klein KV");
    }
}

#[track_caller]
fn assert_refused(model: &ImageModel, request: &ImageRequest, cause: &str) {
    let mut reports = Vec::new();
    let generated = model.generate(request, &mut recording(&mut reports)).err();
    for error in [model.settings(request).err(), generated] {
        let names_cause = matches!(&error, Some(Error::Invalid(message)) if message.contains(cause));
        assert!(names_cause, "{}, {cause}: {error:?}", model.family());
    }
    assert!(reports.is_empty(), "{cause}: work had started");
}

#[test]
fn a_bad_request_is_refused_before_any_work() {
    for (name, other_family) in [("flux2-klein", "z-image"), ("z-image", "flux2-klein")] {
        let case = Case::named(name);
        let model = case.load(&Device::cpu());
        let good = || ImageRequest { noise: None, ..case.request() };
        let refuse = |request: ImageRequest, cause: &str| assert_refused(&model, &request, cause);
        assert_eq!((model.family(), model.settings(&good()).unwrap().steps), (name, 4));

        let most = MAX_SIDE.to_string();
        for (width, height, cause) in
            [(100, 80, "16"), (112, 88, "16"), (0, 80, "16"), (MAX_SIDE + 16, 80, most.as_str())]
        {
            refuse(ImageRequest { size: Some(Size { width, height }), ..good() }, cause);
        }
        for steps in [0, MAX_STEPS + 1] {
            refuse(ImageRequest { steps: Some(steps), ..good() }, "steps");
        }
        let init = || Some(picture("init.png"));
        for strength in [-0.1, 0.0, 1.1, f32::NAN] {
            refuse(ImageRequest { init: init(), strength: Some(strength), ..good() }, "strength");
        }
        refuse(ImageRequest { strength: Some(0.5), ..good() }, "strength");
        refuse(ImageRequest { mask: Some(picture("mask.png")), ..good() }, "mask");
        refuse(ImageRequest { guidance: Some(f32::NAN), ..good() }, "guidance");
        refuse(ImageRequest { negative_prompt: Some("blurry".into()), ..good() }, "guidance");
        let references = if name == "z-image" { 1 } else { MAX_REFERENCES + 1 };
        refuse(ImageRequest { references: vec![picture("input-0.png"); references], ..good() }, "reference");

        // The other family's noise, the right number of values on their side, and too few values.
        let (shape, values) = case.request().noise.unwrap();
        let turned = vec![shape[0], shape[1], shape[3], shape[2]];
        let short = values[1..].to_vec();
        for noise in [Case::named(other_family).request().noise, Some((turned, values)), Some((shape, short))]
        {
            refuse(ImageRequest { noise, ..good() }, "noise");
        }
        // Each digit is a token.
        refuse(ImageRequest { prompt: "7".repeat(512), ..good() }, "512");
        assert!(model.settings(&ImageRequest { prompt: "7".repeat(480), ..good() }).is_ok());
    }
}
