//! `pewter image`, against diffusers through `tools/reference/oracle_images.py`.

use pewter_media::picture::{Picture, Raster};
use pewter_testing::{fixture, image_model};
use serde_json::{Value, json};

use crate::pictures::assert_matches;
use crate::support::{Home, Run};

const PROMPT: &str = "A lighthouse on 3 mossy rocks at dawn, it's drawn in ink.";
const INPUTS: [&str; 4] = ["input-0.png", "input-1.png", "init.png", "mask.png"];

/// Draws the reference's prompt from the reference's noise.
fn draw(home: &Home, model: &str, options: &str) -> Raster {
    let family = if model.starts_with("z-image") { "z-image" } else { "flux2-klein" };
    let mut command = home.with_image_model(model, &format!("image --size 112x80 -o out.png {options}"));
    command.arg(PROMPT).arg("--latents").arg(fixture(&format!("images/{family}-noise.safetensors")));
    assert_eq!(command.ok().says("Running on cpu").stdout, "out.png\n");
    home.picture("out.png")
}

#[test]
fn each_mode_gives_diffusers_picture() {
    let home = Home::new();
    home.copy_pictures(&INPUTS);
    for (case, model, options) in [
        ("flux2-klein", "flux2-klein", ""),
        ("flux2-klein-edit", "flux2-klein", "--image input-0.png --image input-1.png"),
        ("flux2-klein-inpaint", "flux2-klein", "--init init.png --mask mask.png"),
        ("z-image-init", "z-image", "--steps 4 --init init.png --strength 0.6"),
        ("z-image-guidance", "z-image", "--steps 3 --guidance 2.5 --negative-prompt blurry"),
    ] {
        assert_matches(&draw(&home, model, options), case);
    }
}

#[test]
fn parts_are_taken_from_where_they_are_named() {
    let (home, files) = (Home::new(), image_model("flux2-klein-files"));
    for (name, folder) in [
        ("flux-2-klein-Q8_0.gguf", "a/m"),
        ("Qwen3-Q8_0.gguf", "b/e"),
        ("vae.safetensors", "c/v"),
        ("tokenizer.json", "d/t"),
    ] {
        std::fs::create_dir_all(home.path(folder)).unwrap();
        std::fs::copy(files.join(name), home.path(folder).join(name)).unwrap();
    }
    let options = "-m a/m/flux-2-klein-Q8_0.gguf --text-encoder b/e/Qwen3-Q8_0.gguf --vae c/v/vae.safetensors \
                   --tokenizer d/t/tokenizer.json";
    assert_matches(&draw(&home, "flux2-klein", options), "flux2-klein-files");
    assert_eq!(home.png_text("out.png", "model"), "flux-2-klein-Q8_0.gguf");
}

#[test]
fn the_transparent_part_of_a_mask_is_repainted() {
    let home = Home::new();
    home.copy_pictures(&INPUTS);
    let mask = home.picture("mask.png").colours;
    let colours = Picture::from_levels(mask.size(), vec![0; mask.levels().len()]).unwrap();
    let alpha = Some(mask.grey().iter().map(|level| 255 - level).collect());
    home.write("clear.png", Raster { colours, alpha }.to_png(&[]).unwrap());
    assert_matches(&draw(&home, "z-image", "--steps 4 --init init.png --mask clear.png"), "z-image-inpaint");
}

#[test]
fn a_count_numbers_the_files_and_the_seeds() {
    let home = Home::new();
    let ran = home.sketch("cup --seed 7 --count 2 -o a.b.PNG").ok().says("seed 7").says("seed 8");
    assert_eq!(ran.stdout, "a.b-1.PNG\na.b-2.PNG\n");
    assert!(!ran.stderr.contains('\x1b'), "{ran:?}");
    home.sketch("cup --seed 8 -o one.png").ok();
    assert_eq!(home.read("a.b-2.PNG"), home.read("one.png"));
    assert_ne!(home.picture("a.b-1.PNG"), home.picture("one.png"));
    assert_eq!(home.sorted_names(), ["a.b-1.PNG", "a.b-2.PNG", "one.png"]);
}

#[test]
fn without_an_output_nothing_is_replaced_and_json_says_how_to_repeat() {
    let home = Home::new();
    home.write("image-2.png", "mine");
    let lines = home.sketch("cup --count 2 --json").ok().stdout;
    let rows: Vec<Value> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(json!([rows[0]["path"], rows[1]["path"]]), json!(["image-1.png", "image-3.png"]));
    assert_eq!(home.read("image-2.png"), b"mine");
    assert_eq!(
        json!(["width", "height", "steps", "guidance"].map(|key| &rows[0][key])),
        json!([32, 32, 2, null])
    );
    assert!(rows[0]["device"].as_str().unwrap().starts_with("cpu"));
    assert!(rows[0]["timings"]["step_seconds"][0].as_f64().unwrap() > 0.0);
    assert_eq!(rows[0]["seed"].as_u64().map(|seed| seed + 1), rows[1]["seed"].as_u64());
    assert_eq!(home.sketch(&format!("cup --seed {}", rows[1]["seed"])).ok().stdout, "image-4.png\n");
    assert_eq!(home.picture("image-4.png"), home.picture("image-3.png"));
}

#[test]
fn a_png_holds_the_prompt_from_wherever_it_came() {
    let home = Home::new();
    home.write("prompt.txt", "\u{feff}灯台 🌊\r\nat dawn\r\n");
    home.sketch("-f prompt.txt --seed 5 -o file.png").ok();
    let texts = ["prompt", "seed", "model"].map(|keyword| home.png_text("file.png", keyword));
    assert_eq!(texts, ["灯台 🌊\nat dawn", "5", "z-image"]);
    assert_eq!(home.png_text("file.png", "Software"), concat!("Pewter ", env!("CARGO_PKG_VERSION")));
    assert!(home.png_text("file.png", "steps").parse::<usize>().is_ok());
    home.sketch("-o pipe.png").run_with_input(b"a cup\n").ok();
    assert_eq!(home.png_text("pipe.png", "prompt"), "a cup");
    home.sketch("tin -o both.png").run_with_input(b"a cup\n").ok();
    assert_eq!(home.png_text("both.png", "prompt"), "a cup\n\ntin");
}

#[test]
fn the_extension_chooses_jpeg() {
    let home = Home::new();
    for name in ["a.jpg", "b.JPEG"] {
        home.sketch(&format!("cup -o {name}")).ok();
        assert!(home.read(name).starts_with(b"\xff\xd8\xff"));
        assert_eq!(home.picture(name).colours.size(), [32, 32]);
    }
}

#[test]
fn files_are_checked_before_the_model_is_looked_for() {
    let home = Home::new();
    home.copy_pictures(&["init.png"]);
    home.write("text.png", "not a picture");
    std::fs::create_dir(home.path("out-2.png")).unwrap();
    for (arguments, status, message) in [
        ("", 2, "the prompt is empty"),
        ("cup -o out.webp", 2, "end it in .png or .jpg"),
        ("cup -o out", 2, "end it in .png or .jpg"),
        ("cup --init init.png -o ./init.png", 2, "is an input too"),
        ("cup --count 0", 2, "--count"),
        ("cup --size 512", 2, "--size"),
        ("cup --strength 0.5", 2, "--init"),
        ("cup --mask init.png", 2, "--init"),
        ("cup --interactive", 2, "cannot be used with"),
        ("cup -o missing/out.png", 1, "cannot write missing"),
        ("cup -o out.png --count 3", 1, "cannot write out-2.png"),
        ("cup --image missing.png", 1, "cannot read missing.png"),
        ("cup --init text.png", 1, "text.png is not a picture"),
        ("cup --latents text.png", 1, "text.png"),
    ] {
        home.pewter(&format!("image -m missing.gguf {arguments}")).fails(status, message);
    }
    assert_eq!(home.sorted_names(), ["init.png", "out-2.png", "text.png"]);
}

#[test]
fn a_request_that_the_model_cannot_take_is_wrong_usage() {
    let home = Home::new();
    home.copy_pictures(&["init.png", "z-image-noise.safetensors"]);
    for (options, message) in [
        ("--size 100x100", "16"),
        ("--steps 0", "step"),
        ("--init init.png --strength 2", "strength"),
        ("--image init.png", "reference"),
        ("--negative-prompt blurry", "guidance"),
        ("--seed 18446744073709551615 --count 2", "smaller seed"),
        ("--latents z-image-noise.safetensors --count 2", "leave out --count"),
    ] {
        home.with_image_model("z-image", &format!("image cup {options}")).fails(2, message);
    }
    home.with_image_model("esrgan-x2", "image cup").fails(1, "pewter upscale");
    assert_eq!(home.names().len(), 2);
}

#[test]
fn piped_entries_change_settings_and_outlive_errors() {
    let home = Home::new();
    home.copy_pictures(&["init.png", "mask.png"]);
    home.write("out-1.png", "mine");
    let entries = "/again\n/seed 3\ncup\n\n/steps 0\n/steps many\n/nothing\n/mask mask.png\n/size 112x80\n\
                   /init init.png\n/strength 1\n/mask mask.png\n/again\n/init -\n/size\n/again\n/exit\nnever\n";
    let ran = home.sketch("--interactive -o out.png").run_with_input(entries.as_bytes());
    assert_eq!((ran.status, ran.stdout.as_str()), (Some(1), "out-2.png\nout-3.png\nout-4.png\n"), "{ran:?}");
    ran.says("5 of the entries failed").says("Size 112x80, steps 2, seed 3\n");
    assert_eq!(home.read("out-1.png"), b"mine");
    for (name, options) in [
        ("out-2.png", "--size 32x32"),
        ("out-3.png", "--size 112x80 --init init.png --strength 1 --mask mask.png"),
        ("out-4.png", "--size 112x80"),
    ] {
        home.with_image_model("z-image", &format!("image cup --seed 3 --steps 2 -o one.png {options}")).ok();
        assert_eq!(home.picture(name), home.picture("one.png"), "{name}");
    }
}

#[test]
fn a_published_name_or_the_option_tells_the_variant() {
    let (home, files) = (Home::new(), image_model("z-image-files"));
    for (from, to) in [
        ("z-image-turbo-Q8_0.gguf", "z_image_bf16.gguf"),
        ("z-image-turbo-Q8_0.gguf", "mine.gguf"),
        ("Qwen3-Q8_0.gguf", "encoder.gguf"),
        ("ae.safetensors", "ae.safetensors"),
    ] {
        std::fs::copy(files.join(from), home.path(to)).unwrap();
    }
    let draw = |model: &str| {
        home.pewter(&format!("image cup --size 32x32 --steps 1 --device cpu --json -m {model}"))
    };
    draw("mine.gguf").fails(1, "--variant base");
    for (model, guidance) in [
        ("z_image_bf16.gguf", json!(4.0)),
        ("mine.gguf --variant base", json!(4.0)),
        ("z_image_bf16.gguf --variant distilled", Value::Null),
    ] {
        assert_eq!(draw(model).json()["guidance"], guidance, "{model}");
    }
}
