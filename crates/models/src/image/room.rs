//! Cuts work into pieces that a device has room for.

use std::ops::Range;

use pewter_runtime::tensor::Device;

/// A layer has up to five pieces alive, beside its whole tensors and its weights.
const PIECE_SHARE: u64 = 12;
/// Larger pieces would make the CPU no faster.
const CPU_PIECE_BYTES: u64 = 64 << 20;

/// The most F32 values in one piece.
pub fn piece_len(device: &Device) -> usize {
    let info = device.info();
    let bytes = info.memory_limit.map_or(CPU_PIECE_BYTES, |limit| limit / PIECE_SHARE);
    // A tensor's memory is rounded up by as much as an eighth.
    (bytes.min(info.largest_tensor.map_or(u64::MAX, |largest| largest / 9 * 8)) / 4) as usize
}

/// `rows` in the fewest even runs of at most `most` rows, or of one.
pub fn runs(rows: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    let (each, end) = (rows.len().div_ceil(rows.len().div_ceil(most.max(1)).max(1)).max(1), rows.end);
    rows.step_by(each).map(move |start| start..end.min(start + each))
}

/// `rows` of `width` values, in pieces.
pub fn pieces(
    device: &Device,
    rows: Range<usize>,
    width: usize,
) -> impl Iterator<Item = Range<usize>> + use<> {
    runs(rows, piece_len(device) / width)
}
