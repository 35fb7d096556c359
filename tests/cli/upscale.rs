//! `pewter upscale`, against spandrel through `tools/reference/oracle_images.py`.

use pewter_testing::fixture;
use pewter_testing::hub::MockHub;
use serde_json::json;

use crate::downloads::online;
use crate::pictures::{assert_matches, reference};
use crate::support::{Home, Run};

fn home() -> Home {
    let home = Home::new();
    home.copy_pictures(&["small.png"]);
    home
}

#[test]
fn each_scale_gives_spandrels_picture_whole_and_in_tiles() {
    let home = home();
    for (model, options) in [("esrgan-x4", ""), ("esrgan-x2", ""), ("esrgan-x4", "--tile 32")] {
        let ran = home.with_image_model(model, &format!("upscale small.png -o out.png {options}")).ok();
        assert_eq!(ran.says("Running on cpu").stdout, "out.png\n");
        assert_matches(&home.picture("out.png"), model);
    }
}

#[test]
fn without_an_output_nothing_is_replaced() {
    let home = home();
    home.write("small-upscaled-1.png", "mine");
    let result = home.with_image_model("esrgan-x2", "upscale small.png --json").json();
    let [height, width] = reference("esrgan-x2").colours.size();
    let found = json!(["path", "width", "height", "scale"].map(|key| &result[key]));
    assert_eq!(found, json!(["small-upscaled-2.png", width, height, 2]));
    assert_eq!(home.read("small-upscaled-1.png"), b"mine");
    assert_matches(&home.picture("small-upscaled-2.png"), "esrgan-x2");
}

#[test]
fn a_jpeg_says_that_it_loses_transparency() {
    let home = home();
    home.with_image_model("esrgan-x2", "upscale small.png -o out.jpg").ok().says("laid over white");
    assert!(home.read("out.jpg").starts_with(b"\xff\xd8\xff"));
}

#[test]
fn mistakes_are_named_and_leave_no_file() {
    let home = home();
    for (arguments, status, message) in [
        ("small.png -o small.png", 2, "is an input too"),
        ("small.png -o out.tiff", 2, "end it in .png or .jpg"),
        ("small.png --tile 15", 2, "--tile"),
        ("small.png -o missing/out.png", 1, "cannot write missing"),
        ("large.png", 1, "cannot read large.png"),
    ] {
        home.pewter(&format!("upscale -m missing.safetensors {arguments}")).fails(status, message);
    }
    home.with_image_model("z-image", "upscale small.png").fails(1, "pewter image");
    assert_eq!(home.names(), ["small.png"]);
}

#[test]
fn a_pth_file_from_the_hub_gives_the_picture_of_its_weights() {
    let (home, hub, pickles) = (home(), MockHub::start(), fixture("images/pickles"));
    hub.publish_folder("org/esrgan", &pickles);
    let upscale = |file: &str| {
        online(&home, &hub, &format!("upscale small.png -o out.png --device cpu -m org/esrgan:{file}")).ok();
        home.picture("out.png")
    };
    let expected = upscale("weights.safetensors");
    assert!(["zip.pth", "legacy.pth", "views.pth"].into_iter().all(|file| upscale(file) == expected));
}
