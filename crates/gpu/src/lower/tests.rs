//! `crates/msl` lowers and compiles every kernel of each Mac. This is what no Mac shows.

use crate::{Profile, Tuning};

/// Neither a Mac nor a software driver has these, and they have the most tiles.
#[test]
fn matrices_of_16_have_no_more_options_than_tests_try() {
    let mut caps =
        Profile::ALL.map(Profile::caps).into_iter().find(|caps| caps.matrices().is_some()).unwrap();
    caps.workgroup_memory_bytes = 48 << 10;
    let (tuning, matrices) = (Tuning::for_device(&caps), crate::Matrices { side: 16, width: 32 });
    let tiles = |rows| tuning.tiles(&caps, matrices, rows, 4096).len();
    assert_eq!((1..=512).map(tiles).max(), Some(Tuning::MAX_OPTIONS));
}
