use pewter_gpu::{Buffer, Options, Queue};
use pewter_graph::{Backend, Builder, DType, Rows, Shape, Step, blocks};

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

/// A conversion has the threads of the upload share its work, so a thread may begin one piece inside another.
#[test]
fn a_weight_that_is_converted_as_it_is_read_arrives_whole() {
    const DIMS: [usize; 2] = [8192, 512];
    let Some(adapter) = crate::subjects::adapter() else { return };
    let fill = |first: usize, out: &mut [u8]| {
        std::thread::yield_now();
        for (index, element) in out.as_chunks_mut().0.iter_mut().enumerate() {
            *element = ((first + index / DIMS[1]) as f32).to_le_bytes();
        }
        Ok(())
    };
    let mut g = Builder::new();
    let weight = g.weight(blocks::converted("rows", DType::F32, &DIMS, 4 * DIMS[1], fill).unwrap());
    let x = g.input(Shape::new(Rows::Fixed(1), &DIMS[1..]));
    let sums = g.linear(x, weight, None).and_then(|sums| g.output(sums)).unwrap();
    let (gpu, graph) = (adapter.open(&Options::default()).unwrap(), g.finish());
    let pool = rayon::ThreadPoolBuilder::new().num_threads(12).build().unwrap();
    let mut program = pool.install(|| gpu.compile(&graph)).unwrap();
    program.reserve(Step::default().needs()).unwrap();
    program.write(x, bytemuck::cast_slice(&[1.0f32; DIMS[1]])).unwrap();
    program.submit(&Step::default(), &[sums]).unwrap();
    let found: Vec<f32> = bytemuck::pod_collect_to_vec(&program.wait().unwrap()[0]);
    assert!(found == Vec::from_iter((0..DIMS[0]).map(|row| (row * DIMS[1]) as f32)));
}
