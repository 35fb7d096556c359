//! Streams a reply: `cargo run --release --example stream`.

use std::io::Write;

use pewter::{Model, Piece, Request};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = Model::load("HuggingFaceTB/SmolLM2-135M-Instruct")?;
    for piece in model.generate(&Request::new("Why is the sky blue?").max_tokens(200))? {
        if let Piece::Text(text) = piece? {
            print!("{text}");
            std::io::stdout().flush()?;
        }
    }
    println!();
    Ok(())
}
