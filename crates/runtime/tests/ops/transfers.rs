use pewter_gpu::{Buffer, Options};

use crate::random::Random;

#[test]
fn any_range_can_be_written_and_read() {
    let Some(adapter) = crate::subjects::adapter() else { return };
    // Longer than the whole staging ring.
    let len = (70 << 20) + 3;
    let buffer = Buffer::new(&adapter.open(&Options::default()).unwrap(), len).unwrap();
    let (mut expected, mut random) = (vec![0u8; len], Random(7));
    let small = (0..9).flat_map(|offset| (0..10).map(move |count| (offset, count)));
    for (offset, count) in [(1, len - 2)].into_iter().chain(small).chain([(len - 1, 1), (len, 0)]) {
        expected[offset..][..count].fill_with(|| random.bits() as u8);
        buffer.write(offset, &expected[offset..][..count]).unwrap();
        // The neighbours must have been kept.
        let around = offset.saturating_sub(5)..len.min(offset + count + 5);
        let mut found = vec![0; around.len()];
        buffer.read(around.start, &mut found).unwrap();
        assert!(found == expected[around], "{count} bytes at {offset}");
    }
    for result in [buffer.write(len, &[1]), buffer.read(usize::MAX, &mut [0])] {
        assert!(result.unwrap_err().to_string().contains("pass the end"));
    }
}
