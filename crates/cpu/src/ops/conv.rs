//! Convolution as the product of its weight with the input's patches, which exist only as they are packed.

use std::ops::Range;

use pewter_graph::{Result, Window};

use super::Ops;
use super::matmul::{Batch, Factor, Product};
use super::strided::Plane;
use super::vectors::{Rows, Vectors};
use crate::array::{Array, Target};

/// A row for each channel and tap of the weight, and a column for each pixel of the result.
struct Patches<'a> {
    x: Array<'a>,
    /// Where its image begins.
    start: usize,
    taps: [usize; 2],
    window: Window,
    out_width: usize,
}

impl Factor for Patches<'_> {
    fn pack(&self, v: &dyn Vectors, terms: Range<usize>, pixels: Range<usize>, out: Rows<'_>) {
        let (Window { stride, before, .. }, [height, width]) = (self.window, self.x.dims());
        let first = [pixels.start / self.out_width, pixels.start % self.out_width];
        for (term, row) in terms.zip(out.values.chunks_mut(out.stride)) {
            let (line, tap) = (term / self.taps[1], term % self.taps[1]);
            let (channel, tap_row) = (line / self.taps[0], line % self.taps[0]);
            // The columns of the result for which this tap is not in the padding.
            let inside = [0, width].map(|edge| (before[1] + edge).saturating_sub(tap).div_ceil(stride[1]));
            let ([mut y, mut x], mut rest) = (first, &mut row[..pixels.len()]);
            while !rest.is_empty() {
                let run;
                (run, rest) = rest.split_at_mut(rest.len().min(self.out_width - x));
                let [from, to] = inside.map(|column| column.clamp(x, x + run.len()) - x);
                match (y * stride[0] + tap_row).checked_sub(before[0]) {
                    Some(source) if source < height && from < to => {
                        let column = (x + from) * stride[1] + tap - before[1];
                        let at = self.start + (channel * height + source) * width + column;
                        run[..from].fill(0.0);
                        self.x.load(v, at, stride[1], &mut run[from..to]);
                        run[to..].fill(0.0);
                    }
                    _ => run.fill(0.0),
                }
                (y, x) = (y + 1, 0);
            }
        }
    }
}

impl Ops {
    pub(super) fn conv2d(
        &mut self,
        [x, weight]: [Array; 2],
        bias: Option<Array>,
        window: Window,
        out: &Target,
    ) -> Result<()> {
        let [count, filters, height, out_width] = out.dims();
        let (terms, pixels) = (weight.info.shape.row_len(), height * out_width);
        let batch = Batch { count, dims: [filters, terms, pixels], alpha: 1.0, beta: 1.0, out };
        self.multiply(&batch, &|item| Product {
            a: Plane { array: weight, start: 0, strides: [terms, 1] },
            b: Patches { x, start: item * x.info.shape.row_len(), taps: weight.dims(), window, out_width },
            addend: bias.map(|bias| Plane::new(bias, 0).transposed()),
            out: Plane { array: **out, start: item * filters * pixels, strides: [pixels, 1] },
        })
    }
}
