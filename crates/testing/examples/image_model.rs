//! Expands one of the image fixtures and prints its path, for tests that are not written in Rust:
//! `cargo run -p pewter-testing --example image_model flux2-klein`.

use std::process::ExitCode;

fn main() -> ExitCode {
    let [name] = &Vec::from_iter(std::env::args().skip(1))[..] else {
        eprintln!("give the name of one fixture, such as flux2-klein or esrgan-x4");
        return ExitCode::FAILURE;
    };
    println!("{}", pewter_testing::image_model(name).display());
    ExitCode::SUCCESS
}
