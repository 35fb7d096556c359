//! Generated and upscaled pictures, against diffusers and spandrel through `tools/reference/oracle_images.py`.

mod cases;
mod pieces;
mod requests;

use std::fs;
use std::ops::ControlFlow;

use pewter_engine::image::{ImageRequest, Progress, Raster, Size, Stage, Upscaler};
use pewter_engine::{Bytes, LoadOptions};
use pewter_runtime::{Devices, Tier};
use pewter_testing::{fixture, image_model};

use self::cases::{Case, MEAN_LEVELS, mean_error};
use crate::Device;

/// What a software rasteriser runs: each family, quantised weights, and large activations where f16 is used.
const ON_SOFTWARE: [(&str, Tier); 4] = [
    ("flux2-klein-inpaint-reference", Tier::Portable),
    ("z-image-files", Tier::Subgroup),
    ("flux2-klein-large", Tier::Matrix),
    ("z-image-large", Tier::Matrix),
];

fn carry_on(_: Progress) -> ControlFlow<()> {
    ControlFlow::Continue(())
}

fn raster(name: &str) -> Raster {
    Raster::decode(name, &fs::read(fixture("images").join(name)).unwrap()).unwrap()
}

impl Device {
    fn load_options(&self) -> LoadOptions {
        LoadOptions { runtime: self.options.clone(), ..Default::default() }
    }

    /// Runs every case before it fails, since the pattern of failures points to their cause.
    fn check_all_images(&self) {
        let is_chosen = |case: &Case| {
            self.runs_everything()
                || ON_SOFTWARE.iter().any(|&(name, tier)| name == case.name && self.runs_in(tier))
        };
        let mut failures = Vec::new();
        for case in Case::all().into_iter().filter(is_chosen) {
            failures.extend(case.compare(&case.load(self), self).err());
        }
        assert!(failures.is_empty(), "outside the limits:\n{}", failures.join("\n"));
    }

    fn check_upscalers(&self) {
        let small = raster("small.png");
        for (name, scale, software_tier) in [("esrgan-x4", 4, Tier::Matrix), ("esrgan-x2", 2, Tier::Portable)]
        {
            if !self.runs_in(software_tier) {
                continue;
            }
            let upscaler = Upscaler::load(&image_model(name), &self.load_options()).unwrap();
            let expected = raster(&format!("{name}.png"));
            assert_eq!(upscaler.scale(), scale);
            // With their margins, the tiles are four times the work.
            let tiles = if self.is_software && scale == 4 { &[None][..] } else { &[None, Some(32)] };
            for &tile in tiles {
                let large = upscaler.upscale(&small, tile, &mut carry_on).unwrap();
                assert_eq!(large.colours.size(), small.colours.size().map(|side| side * scale));
                let (actual, wanted) = (large.colours.levels(), expected.colours.levels());
                let mean = mean_error(actual, wanted);
                let worst = actual.iter().zip(wanted).map(|(a, b)| a.abs_diff(*b)).max().unwrap();
                println!("{:8} {name} tile {tile:?}: mean {mean:.4} levels, worst {worst}", self.label);
                // A seam or a wrong border is too thin to move the mean.
                assert!(mean < MEAN_LEVELS && worst <= 2, "{name} with tile {tile:?}");
                assert!(large.alpha == expected.alpha, "{name}: alpha is not Pillow's");
            }
        }
    }
}

#[test]
fn cpu() {
    Device::cpu().check_all_images();
}

#[test]
fn gpu_portable() {
    Device::gpu(Tier::Portable).inspect(Device::check_all_images);
}

#[test]
fn gpu_subgroup() {
    Device::gpu(Tier::Subgroup).inspect(Device::check_all_images);
}

#[test]
fn gpu_matrix() {
    Device::gpu(Tier::Matrix).inspect(Device::check_all_images);
}

#[test]
fn upscalers_on_the_cpu() {
    Device::cpu().check_upscalers();
}

#[test]
fn upscalers_on_the_gpu() {
    for tier in [Tier::Portable, Tier::Subgroup, Tier::Matrix] {
        Device::gpu(tier).inspect(Device::check_upscalers);
    }
}

#[test]
fn a_gpu_with_less_memory_than_the_weights_meets_the_same_limits() {
    // Z-Image's transformer has 17 MiB of weights, and all of Flux has 10. A map of the VAE at full size is over
    // 1 MiB, which is more than a twelfth of either limit, so it is cut into bands.
    for (name, mebibytes) in [("z-image-init", 12), ("flux2-klein-edit-odd", 6)] {
        let Some(mut device) = Device::gpu(Tier::Portable) else { return };
        device.options.gpu_memory = Some(Bytes(mebibytes << 20));
        device.options.devices = Devices::private();
        device.label = format!("{mebibytes} MiB");
        let case = Case::named(name);
        let model = case.load(&device);
        case.compare(&model, &device).unwrap();
        assert!(model.network().gpu().unwrap().ledger().used() <= mebibytes << 20);

        let huge =
            ImageRequest { size: Some(Size { width: 2048, height: 2048 }), noise: None, ..case.request() };
        let refusal = model.settings(&huge).unwrap_err().to_string();
        assert!(refusal.contains("2048x2048 needs") && refusal.contains("--gpu-memory"), "{refusal}");
    }
}

#[test]
fn the_cpu_refuses_a_picture_that_is_too_large_for_its_memory() {
    let mut device = Device::cpu();
    device.options.memory = Some(Bytes(12 << 20));
    device.options.devices = Devices::private();
    // The transformer's 17 MiB of weights do not fit at once, so it runs in stages.
    let case = Case::named("z-image-init");
    let model = case.load(&device);
    case.compare(&model, &device).unwrap();

    // At the smaller size the steps fit, and only the decoding does not.
    for side in [256, 2048] {
        let size = Some(Size { width: side, height: side });
        let request = ImageRequest { prompt: "A tin cup".into(), size, ..ImageRequest::default() };
        let error = model.generate(&request, &mut |_| panic!("the work has begun")).unwrap_err().to_string();
        let expected = [&format!("a picture of {side}x{side} needs"), "has 12.0 MiB", "a higher --memory"];
        assert!(expected.iter().all(|part| error.contains(part)), "{error}");
    }
}

#[test]
fn a_seed_gives_the_same_picture_on_every_device() {
    let case = Case::named("z-image");
    let request = |seed| ImageRequest { seed, noise: None, steps: Some(2), ..case.request() };
    let model = case.load(&Device::cpu());
    let draw = |seed| model.generate(&request(seed), &mut carry_on).unwrap();
    let first = draw(Some(7)).picture;
    assert!(draw(Some(7)).picture == first);
    for other in [8, 7 + (1 << 32)] {
        assert!(mean_error(draw(Some(other)).picture.levels(), first.levels()) > 10.0, "seed {other}");
    }
    let unseeded = draw(None);
    assert!(draw(Some(unseeded.settings.seed)).picture == unseeded.picture);

    let Some(gpu) = Device::gpu(Tier::Portable) else { return };
    let on_gpu = case.load(&gpu).generate(&request(Some(7)), &mut carry_on).unwrap().picture;
    let error = mean_error(on_gpu.levels(), first.levels());
    println!("one seed on two devices: {error:.4} levels");
    assert!(error < MEAN_LEVELS);
}

#[test]
fn a_second_image_reuses_the_embeddings_and_the_weights() {
    let Some(mut device) = Device::gpu(Tier::Portable) else { return };
    device.options.devices = Devices::private();
    let case = Case::named("z-image");
    let model = case.load(&device);
    let gpu = model.network().gpu().unwrap();
    let weight_bytes = || gpu.counters().copied_bytes + gpu.counters().wrapped_bytes;
    let generate = |prompt: &str| {
        let request = ImageRequest { prompt: prompt.into(), steps: Some(1), ..case.request() };
        let before = (weight_bytes(), gpu.compiled_kernels());
        let image = model.generate(&request, &mut carry_on).unwrap();
        (image, weight_bytes() - before.0, gpu.compiled_kernels() - before.1)
    };
    // The transformer alone has 17 MiB.
    let (first, uploaded, _) = generate("Tin 1");
    assert!(uploaded > 17 << 20, "{uploaded}");
    let (second, uploaded, compiled) = generate("Tin 1");
    assert!(second.picture == first.picture && second.timings.text.is_zero());
    assert_eq!((uploaded, compiled), (0, 0));

    // As many tokens, so the encoder is all the work that differs.
    let (other, uploaded, compiled) = generate("Tin 2");
    assert!(other.picture != first.picture && !other.timings.text.is_zero());
    assert_eq!((uploaded, compiled), (0, 0));
}

#[test]
fn a_profile_parts_the_kernels_by_stage() {
    let (case, size) = (Case::named("z-image"), Size { width: 32, height: 32 });
    let request = ImageRequest { size: Some(size), steps: Some(2), noise: None, ..case.request() };
    let refusal = case.load(&Device::cpu()).profile(&request).err().unwrap().to_string();
    assert!(refusal.contains("only on a GPU"), "{refusal}");

    let Some(on_gpu) = Device::gpu(Tier::Portable).map(|device| case.load(&device)) else { return };
    let profile = on_gpu.profile(&request).unwrap();
    let names = [Stage::Step { index: 1, count: 2 }, Stage::Decode]
        .map(|stage| Vec::from_iter(profile.kernels(stage).into_iter().map(|kernel| kernel.name)).join(", "));
    assert_eq!(names.each_ref().map(|names| names.contains("attend")), [true, false], "{names:?}");
    assert_eq!(names.each_ref().map(|names| names.contains("conv")), [false, true], "{names:?}");
}
