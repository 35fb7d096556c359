//! A small decoder-only transformer, from tokens to logits:
//! `cargo run --release --example transformer [DEVICE] [f32|bf16]`.
//!
//! Its weights are made up, so its logits mean nothing. It prints a row of them for each token.

use pewter::Result;
use pewter::tensor::{Activation, AttentionOptions, DType, Device, DeviceOptions, Tensor, Weight};

const VOCABULARY: usize = 10;
const LONGEST: usize = 16;
const WIDTH: usize = 32;
const HEADS: usize = 4;
const HIDDEN: usize = 64;
const LAYERS: usize = 2;
const EPS: f32 = 1e-5;

/// Stands in for a checkpoint, whose matrices would come from `Device::weight_from_file`.
struct Checkpoint<'a> {
    device: &'a Device,
    state: u32,
}

impl Checkpoint<'_> {
    fn matrix(&mut self, outputs: usize, inputs: usize) -> Result<Weight> {
        let mut next = || {
            self.state = self.state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            ((self.state >> 16) as f32 / 32768.0 - 1.0) * 2.0 / (inputs as f32).sqrt()
        };
        let values: Vec<f32> = (0..outputs * inputs).map(|_| next()).collect();
        // A weight is constant, and goes to the device once.
        self.device.weight(&values, &[outputs, inputs])
    }
}

struct Block {
    qkv: Weight,
    out: Weight,
    up: Weight,
    down: Weight,
}

impl Block {
    fn load(checkpoint: &mut Checkpoint) -> Result<Self> {
        Ok(Self {
            qkv: checkpoint.matrix(3 * WIDTH, WIDTH)?,
            out: checkpoint.matrix(WIDTH, WIDTH)?,
            up: checkpoint.matrix(HIDDEN, WIDTH)?,
            down: checkpoint.matrix(WIDTH, HIDDEN)?,
        })
    }

    /// Updates `x`, `[tokens, WIDTH]`. Each result has the type of its op's first operand, and so that of `x`.
    fn run(&self, device: &Device, x: &Tensor) -> Result<()> {
        let tokens = x.dims()[0];
        let qkv = device.linear(&device.layer_norm(x, None, None, EPS)?, &self.qkv, None)?;
        // Reshapes and splits are views, so nothing is copied here.
        let heads = qkv.reshape(&[tokens, 3 * HEADS, WIDTH / HEADS])?.split(1, &[HEADS; 3])?;
        let mixed =
            device.attention(&heads[0], &heads[1], &heads[2], &AttentionOptions::new().causal(true))?;
        let update = device.linear(&mixed.reshape(&[tokens, WIDTH])?, &self.out, None)?;
        // `output` sends a result into a given tensor, which may be one of the operands.
        device.output(x).add(x, &update)?;

        let hidden = device.linear(&device.layer_norm(x, None, None, EPS)?, &self.up, None)?;
        device.output(&hidden).activate(&hidden, Activation::Gelu)?;
        device.output(x).add(x, &device.linear(&hidden, &self.down, None)?)?;
        // The other tensors now go back to the device's pool, for the next block to reuse.
        Ok(())
    }
}

struct Transformer {
    device: Device,
    embeddings: Weight,
    positions: Weight,
    blocks: Vec<Block>,
    head: Weight,
}

impl Transformer {
    fn load(device: &Device) -> Result<Self> {
        let checkpoint = &mut Checkpoint { device, state: 1 };
        let encoding = |index: usize| {
            let (position, column) = (index / WIDTH, index % WIDTH);
            let angle = position as f32 / 10_000f32.powf((column / 2 * 2) as f32 / WIDTH as f32);
            if column % 2 == 0 { angle.sin() } else { angle.cos() }
        };
        let encodings: Vec<f32> = (0..LONGEST * WIDTH).map(encoding).collect();
        Ok(Self {
            device: device.clone(),
            embeddings: checkpoint.matrix(VOCABULARY, WIDTH)?,
            positions: device.weight(&encodings, &[LONGEST, WIDTH])?,
            blocks: (0..LAYERS).map(|_| Block::load(checkpoint)).collect::<Result<_>>()?,
            head: checkpoint.matrix(VOCABULARY, WIDTH)?,
        })
    }

    /// `[tokens, VOCABULARY]`, worked out with activations of `dtype`.
    fn logits(&self, tokens: &[u32], dtype: DType) -> Result<Tensor> {
        let device = &self.device;
        // Ops only queue their work, and in a batch it all reaches the GPU as one submission.
        let batch = device.batch();
        let embedded = device.embedding(&self.embeddings, tokens)?;
        let positions = self.positions.slice(0, ..tokens.len())?;
        let x = device.output_type(dtype).add_scaled(&positions, &embedded, (WIDTH as f32).sqrt())?;
        for block in &self.blocks {
            block.run(device, &x)?;
        }
        let normed = device.layer_norm(&x, None, None, EPS)?;
        let logits = device.output_type(DType::F32).linear(&normed, &self.head, None)?;
        batch.end()?;
        Ok(logits)
    }
}

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let device = DeviceOptions::new().device(arguments.next().unwrap_or("auto".into())).open()?;
    let dtype = match arguments.next().as_deref() {
        None | Some("f32") => DType::F32,
        Some("bf16") => DType::BF16,
        Some(other) => return Err(format!("{other} is not a type; use f32 or bf16").into()),
    };
    eprintln!("on {}, in {dtype}", device.info().name);

    let logits = Transformer::load(&device)?.logits(&[3, 1, 4, 1, 5, 9], dtype)?;
    // Only this read waits for the device.
    for row in logits.to_vec::<f32>()?.chunks(VOCABULARY) {
        println!("{}", row.iter().map(|logit| format!("{logit:10.6}")).collect::<String>());
    }
    Ok(())
}
