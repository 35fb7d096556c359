//! Quantisers, with the bytes that ggml's reference quantiser gives.

use half::f16;

fn write_step(step: f32, block: &mut [u8]) -> bool {
    let step = f16::from_f32(step);
    block[..2].copy_from_slice(&step.to_le_bytes());
    step.is_finite()
}

fn reciprocal(step: f32) -> f32 {
    if step == 0.0 { 0.0 } else { 1.0 / step }
}

pub fn q8_0(values: &[f32], block: &mut [u8]) -> bool {
    let (values, codes) = (&values[..32], &mut block[2..]);
    let step = values.iter().fold(0.0f32, |largest, value| largest.max(value.abs())) / 127.0;
    let inverse = reciprocal(step);
    for (code, value) in codes.iter_mut().zip(values) {
        // The same as `round`, which is a library call on baseline x86-64.
        let scaled = value * inverse;
        *code = (scaled + 0.5f32.next_down().copysign(scaled)) as i8 as u8;
    }
    write_step(step, block)
}

pub fn q4_0(values: &[f32], block: &mut [u8]) -> bool {
    let (values, codes) = (&values[..32], &mut block[2..]);
    let extreme =
        values.iter().fold(0.0f32, |best, &value| if value.abs() > best.abs() { value } else { best });
    let step = extreme / -8.0;
    let inverse = reciprocal(step);
    let code = |value: f32| ((value * inverse + 8.5) as u8).min(15);
    for (i, byte) in codes.iter_mut().enumerate() {
        *byte = code(values[i]) | code(values[i + 16]) << 4;
    }
    write_step(step, block)
}
