//! Adds two vectors: `cargo run --release --example vector_add [DEVICE]`.

use pewter::tensor::DeviceOptions;

fn main() -> pewter::Result<()> {
    let choice = std::env::args().nth(1).unwrap_or("auto".into());
    let device = DeviceOptions::new().device(choice).open()?;
    eprintln!("on {}", device.info().name);

    let a = device.tensor(&[1.0f32, 2.0, 3.0, 4.0], &[4])?;
    let b = device.tensor(&[10.0f32, 20.0, 30.0, 40.0], &[4])?;
    let sum = device.add(&a, &b)?;
    println!("{:?}", sum.to_vec::<f32>()?);
    Ok(())
}
