//! Rotary embedding from a table that the layers of a step share.

use pewter_graph::{Rope, RopePairs, Segment};

use super::rows::EachRow;
use crate::program::Strided;
use crate::simd::Simd;

/// The scaled sine and cosine for each token and pair.
#[derive(Default)]
pub struct Angles {
    sines: Vec<f32>,
    cosines: Vec<f32>,
}

impl Angles {
    pub fn compute(&mut self, rope: &Rope, segments: &[Segment]) {
        self.sines.clear();
        self.cosines.clear();
        for (segment, index) in
            segments.iter().flat_map(|segment| (0..segment.len).map(move |index| (segment, index)))
        {
            for (pair, frequency) in rope.frequencies.iter().enumerate() {
                let (sin, cos) = (rope.position(pair, segment, index) as f32 * frequency).sin_cos();
                self.sines.push(sin * rope.scale);
                self.cosines.push(cos * rope.scale);
            }
        }
    }

    pub fn rotate<S: Simd>(
        &self,
        each_row: EachRow<'_, S>,
        x: Strided<'_>,
        rope: &Rope,
        head_dim: usize,
        out: &mut [f32],
    ) {
        let pairs = rope.frequencies.len();
        each_row.run(
            out,
            #[inline(always)]
            |row, out| {
                let (sines, cosines) =
                    (&self.sines[row * pairs..][..pairs], &self.cosines[row * pairs..][..pairs]);
                out.copy_from_slice(x.row(row));
                for head in out.chunks_exact_mut(head_dim) {
                    turn(rope.pairs, head, cosines, sines);
                }
            },
        );
    }
}

#[inline(always)]
pub fn turn(pairs: RopePairs, head: &mut [f32], cosines: &[f32], sines: &[f32]) {
    let angles = sines.iter().zip(cosines);
    match pairs {
        RopePairs::Halves => {
            let (first, second) = head.split_at_mut(sines.len());
            for ((a, b), (sin, cos)) in first.iter_mut().zip(second).zip(angles) {
                (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
            }
        }
        RopePairs::Adjacent => {
            for ([a, b], (sin, cos)) in head.as_chunks_mut().0.iter_mut().zip(angles) {
                (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
            }
        }
    }
}
