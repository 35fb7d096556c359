//! Turns a track's packets into samples. Symphonia has all the codecs but Opus.

use opus_pure::OpusMSDecoder;
use symphonia::core::codecs::audio::well_known::{CODEC_ID_OPUS, CODEC_ID_PCM_ALAW, CODEC_ID_PCM_MULAW};
use symphonia::core::codecs::audio::{AudioCodecParameters, AudioDecoder, AudioDecoderOptions};
use symphonia::core::errors::{Error as Fault, Result};
use symphonia::core::packet::Packet;

const OPUS_RATE: u32 = 48_000;
const OPUS_MOST_FRAMES: usize = 5760;
/// A decoder allocates for the packet that a header states, so a damaged one must not state more than this.
const MAX_PACKET_SAMPLES: u64 = 1 << 22;

pub(super) enum Codec {
    Symphonia(Box<dyn AudioDecoder>),
    Opus(Opus),
}

pub(super) struct Opus {
    decoder: OpusMSDecoder,
    gain: f32,
    /// The frames of the encoder's delay that are still to come.
    delay: usize,
}

impl Codec {
    pub fn new(parameters: &AudioCodecParameters) -> Result<Self> {
        if parameters.codec == CODEC_ID_OPUS {
            return Opus::new(parameters.extra_data.as_deref().unwrap_or_default()).map(Self::Opus);
        }
        let channels = parameters.channels.as_ref().map_or(1, |channels| channels.count() as u64);
        if parameters.max_frames_per_packet.unwrap_or(0).saturating_mul(channels) > MAX_PACKET_SAMPLES {
            return Err(Fault::DecodeError("its packets are too large"));
        }
        let mut parameters = parameters.clone();
        // CAF states the 8 bits that are stored, where the decoder expects the 16 that they stand for.
        if matches!(parameters.codec, CODEC_ID_PCM_ALAW | CODEC_ID_PCM_MULAW) {
            (parameters.bits_per_sample, parameters.bits_per_coded_sample) = (None, None);
        }
        let options = AudioDecoderOptions::default();
        symphonia::default::get_codecs().make_audio_decoder(&parameters, &options).map(Self::Symphonia)
    }

    /// As the header has it.
    pub fn rate(&self) -> Option<u32> {
        match self {
            Self::Symphonia(decoder) => decoder.codec_params().sample_rate,
            Self::Opus(_) => Some(OPUS_RATE),
        }
    }

    /// Replaces `interleaved`, and returns its rate and its number of channels.
    pub fn decode(&mut self, packet: &Packet, interleaved: &mut Vec<f32>) -> Result<(u32, usize)> {
        match self {
            Self::Symphonia(decoder) => {
                let decoded = decoder.decode(packet)?;
                decoded.copy_to_vec_interleaved(interleaved);
                Ok((decoded.spec().rate(), decoded.num_planes()))
            }
            Self::Opus(opus) => opus.decode(packet, interleaved).map(|channels| (OPUS_RATE, channels)),
        }
    }
}

impl Opus {
    /// From the header of RFC 7845, section 5.1.
    fn new(head: &[u8]) -> Result<Self> {
        let Some(&[version, channels, d0, d1, _, _, _, _, g0, g1, family, ..]) =
            head.strip_prefix(b"OpusHead")
        else {
            return Err(Fault::DecodeError("its Opus header is cut short"));
        };
        let (delay, gain) = match version {
            // MP4's form, in which the edit list covers the delay.
            0 => (0, i16::from_be_bytes([g0, g1])),
            _ => (u16::from_le_bytes([d0, d1]), i16::from_le_bytes([g0, g1])),
        };
        let decoder = OpusMSDecoder::new(OPUS_RATE as i32, channels.into(), family);
        let decoder = decoder.map_err(|_| Fault::Unsupported("its layout of channels"))?;
        Ok(Self { decoder, gain: 10f32.powf(f32::from(gain) / (20.0 * 256.0)), delay: delay.into() })
    }

    fn decode(&mut self, packet: &Packet, interleaved: &mut Vec<f32>) -> Result<usize> {
        let channels = self.decoder.channels();
        interleaved.resize(OPUS_MOST_FRAMES * channels, 0.0);
        let frames = self.decoder.decode(&packet.data, OPUS_MOST_FRAMES, interleaved);
        let frames = frames.map_err(|_| Fault::DecodeError("an Opus packet is damaged"))?;
        let end = frames.saturating_sub(packet.trim_end.get() as usize);
        let start = self.delay.min(end);
        self.delay -= start;
        interleaved.truncate(end * channels);
        interleaved.drain(..start * channels);
        interleaved.iter_mut().for_each(|sample| *sample *= self.gain);
        Ok(channels)
    }
}
