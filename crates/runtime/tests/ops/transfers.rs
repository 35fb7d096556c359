use pewter_gpu::{Buffer, Options, Queue};

use crate::harness::random::Random;

#[test]
fn any_range_can_be_read_and_any_words_written() {
    let Some(adapter) = crate::subjects::adapter() else { return };
    let gpu = adapter.open(&Options::default()).unwrap();
    // Longer than the whole staging ring.
    let len = (40 << 20) + 12;
    let (buffer, mut queue) = (Buffer::new(&gpu, len).unwrap(), Queue::new(&gpu).unwrap());
    let (mut expected, mut random) = (vec![0u8; len], Random(7));
    let small = (0..3).flat_map(|offset| (0..3).map(move |count| (4 * offset, 4 * count)));
    for (offset, count) in [(4, len - 8)].into_iter().chain(small).chain([(len - 4, 4), (len, 0)]) {
        expected[offset..][..count].fill_with(|| random.bits() as u8);
        queue.write(&buffer, offset, &expected[offset..][..count]).unwrap();
        // The neighbours must have been kept.
        for margin in if count > 8 { 3..4 } else { 1..6 } {
            let around = offset.saturating_sub(margin)..len.min(offset + count + margin);
            let mut found = vec![0; around.len()];
            queue.read(&buffer, around.start, &mut found).unwrap();
            assert!(found == expected[around], "{count} bytes at {offset}");
        }
    }
    for result in [queue.write(&buffer, len, &[1]), queue.read(&buffer, usize::MAX, &mut [0])] {
        assert!(result.unwrap_err().to_string().contains("pass the end"));
    }
}
