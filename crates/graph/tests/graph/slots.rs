//! States that are kept in slots, and what they ask of steps.

use pewter_graph::{Builder, Segment, SlotCopy, Slotted, Step};

use crate::{assert_fails, input};

fn rings(windows: &[usize]) -> Option<Slotted> {
    let mut b = Builder::new();
    let x = input(&mut b, &[1, 8]);
    for &window in windows {
        let state = b.ring_state(1, 8, window).unwrap();
        b.cache_write(x, x, state).unwrap();
    }
    b.finish().slotted()
}

#[test]
fn a_ring_has_room_for_its_window_and_a_segment() {
    assert_eq!(rings(&[]), None);
    // A token's key and value take 32 bytes.
    assert_eq!(rings(&[512]), Some(Slotted { bytes: 1024 * 32, longest_segment: 512, rewinds: 512 }));
    assert_eq!(rings(&[512, 24]), Some(Slotted { bytes: 1152 * 32, longest_segment: 104, rewinds: 104 }));
}

#[test]
fn segments_and_copies_may_not_clash() {
    let validate = |segments: &[(usize, Option<u32>)], copies: &[[u32; 2]]| {
        let segments =
            segments.iter().map(|&(len, slot)| Segment { len, slot, ..Segment::default() }).collect();
        let copies = copies.iter().map(|&[from, to]| SlotCopy { from, to }).collect();
        Step { segments, copies, ..Step::default() }.validate_slots(rings(&[24]))
    };
    validate(&[(104, Some(0)), (1, Some(1))], &[[2, 0], [2, 1]]).unwrap();
    assert_fails(validate(&[(105, Some(0))], &[]), "overruns a ring");
    assert_fails(validate(&[(1, None)], &[]), "a slot of its own");
    assert_fails(validate(&[(1, Some(1)), (1, Some(1))], &[]), "a slot of its own");
    assert_fails(validate(&[], &[[0, 1], [2, 1]]), "overlap");
    assert_fails(validate(&[], &[[0, 1], [1, 2]]), "overlap");
}
