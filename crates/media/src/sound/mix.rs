//! Makes one channel of several.
//!
//! That is their mean, unless a channel is the opposite of those before it, as from a cable that was wired the
//! wrong way round. The mean would be silence, so such a channel is turned over.

/// How long a channel's past counts.
const MEMORY_SECONDS: f64 = 1.0;
/// A channel whose correlation is below this is weighted by it. Short of -1, that leaves some of what the
/// channels have in common, as well as what they have in opposition.
const OPPOSED: f64 = -0.4;

#[derive(Default)]
pub(super) struct Mixer {
    /// For each channel but the first.
    channels: Vec<Channel>,
}

#[derive(Clone, Default)]
struct Channel {
    /// Fading sums of its squares, of those of the mix before it, and of their products.
    sums: [f64; 3],
    weight: Option<f32>,
}

impl Mixer {
    pub fn mix(&mut self, interleaved: &[f32], count: usize, rate: u32) -> Vec<f32> {
        let frames = || interleaved.chunks_exact(count);
        let mut mix = Vec::from_iter(frames().map(|frame| frame[0]));
        let (len, kept) = (mix.len() as f32, (-(mix.len() as f64) / f64::from(rate) / MEMORY_SECONDS).exp());
        self.channels.resize(count - 1, Channel::default());
        for (channel, index) in self.channels.iter_mut().zip(1..) {
            let [mut own, mut others, mut product] = channel.sums.map(|sum| kept * sum);
            for (frame, &before) in frames().zip(&mix) {
                let (sample, before) = (f64::from(frame[index]), f64::from(before));
                (own, others, product) =
                    (own + sample * sample, others + before * before, product + sample * before);
            }
            channel.sums = [own, others, product];
            let correlation = product / (own * others).sqrt().max(f64::MIN_POSITIVE);
            let weight = if correlation < OPPOSED { correlation.max(-1.0) as f32 } else { 1.0 };
            // A step would click.
            let from = channel.weight.replace(weight).unwrap_or(weight);
            for (at, (frame, sum)) in frames().zip(&mut mix).enumerate() {
                *sum += (from + (weight - from) * at as f32 / len) * frame[index];
            }
        }
        mix.iter_mut().for_each(|sum| *sum /= count as f32);
        mix
    }
}
