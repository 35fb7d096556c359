//! Rotary embedding, by the positions of a step's tokens or from tables.

use pewter_graph::{Result, Rope, RopePairs, Rows};

use super::rows::EachRow;
use super::strided::Walk;
use super::{GRAIN, Ops};
use crate::array::{Array, Strided, Target};
use crate::memory::carve;
use crate::simd::Simd;

/// The scaled sine and cosine for each token and pair, which the layers of a step share.
#[derive(Default)]
pub struct Angles {
    pub made_for: Option<(Rope, Rows)>,
    sines: Vec<f32>,
    cosines: Vec<f32>,
}

impl<S: Simd> EachRow<'_, S> {
    pub fn rope(self, x: Strided<'_>, rope: &Rope, angles: &mut Angles, out: &mut [f32]) {
        let (Angles { made_for, sines, cosines }, shape) = (angles, &self.call.info().shape);
        if made_for.as_ref().is_none_or(|(other, rows)| other != rope || *rows != shape.rows) {
            *made_for = Some((rope.clone(), shape.rows));
            sines.clear();
            cosines.clear();
            for segment in self.call.step.segments_of(shape.rows).iter() {
                for index in 0..segment.len {
                    for (pair, frequency) in rope.frequencies.iter().enumerate() {
                        let (sin, cos) = (rope.position(pair, segment, index) as f32 * frequency).sin_cos();
                        sines.push(sin * rope.scale);
                        cosines.push(cos * rope.scale);
                    }
                }
            }
        }
        let (pairs, head_dim) = (rope.frequencies.len(), shape.last());
        self.run(
            out,
            #[inline(always)]
            |row, out| {
                let (sines, cosines) = (&sines[row * pairs..][..pairs], &cosines[row * pairs..][..pairs]);
                out.copy_from_slice(x.row(row));
                for head in out.chunks_exact_mut(head_dim) {
                    turn(rope.pairs, &mut head[rope.first..], cosines, sines);
                }
            },
        );
    }
}

impl Ops {
    /// The operands are the vectors, the cosines and the sines.
    pub(super) fn rotate(&mut self, operands: [Array; 3], pairs: RopePairs, out: &Target) -> Result<()> {
        let (walk, parts) =
            (Walk::new(out, operands.map(Some), 1), operands.map(|operand| operand.axis(0).0));
        self.share(walk.count(), GRAIN.div_ceil(parts[0]), &parts, &|v, rows, room| {
            let mut values = carve(room, parts);
            for at in rows.map(|row| walk.at(row)) {
                for (number, operand) in operands.iter().enumerate() {
                    operand.load(v, at[1 + number], operand.axis(0).1, values[number]);
                }
                let [x, cos, sin] = &mut values;
                v.turn(pairs, x, cos, sin);
                // SAFETY: the pool's ranges of rows are disjoint.
                unsafe { out.store(v, at[0], out.axis(0).1, x) };
            }
        })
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
