//! Every op, weight type and tier against the CPU reference, on odd sizes and with poisoned memory.
//!
//! `cases` lists the cases, and `harness` takes them to each of the subjects below and in `msl`.

#[macro_use]
mod cases;

mod anchors;
mod exact;
mod fast_math;
mod fusion;
mod harness;
mod library;
#[cfg(target_os = "linux")]
mod msl;
mod networks;
mod subjects;
mod tensor;
mod transfers;
mod trust;
mod tuning;

use cases::{decoder, experts, linear, slots};
use harness::Table;

mod cpu {
    test_graphs!(|table| table.check(&crate::subjects::cpus()));
    test_calls!(|table| table.check(&crate::subjects::cpus()));
}

mod gpu {
    test_graphs!(|table| table.check(&crate::subjects::gpus_for_graphs()));
    test_calls!(|table| table.check(&crate::subjects::gpus()));
}

mod library_on_the_gpu {
    test_calls!(crate::library::check_on_the_gpu);
}

/// The reference on typed views and weights, against itself on the same values in dense arrays.
mod reference {
    test_calls!(|table| table.check(&[crate::subjects::reference()]));
}

#[test]
fn matrices_larger_than_a_buffer_are_split() {
    let subjects = subjects::with_small_buffers();
    harness::check(&subjects, &decoder::pieces());
    harness::check(&subjects, &linear::options_in_pieces());
    harness::check(&subjects, &experts::in_pieces());
}

/// Lavapipe's subgroups are as wide as its vectors, which a variable sets when it is loaded.
#[test]
fn subgroups_of_16() {
    const WIDTH: &str = "LP_NATIVE_VECTOR_WIDTH";
    let Some(adapter) = subjects::adapter().filter(|adapter| adapter.caps().name.contains("llvmpipe")) else {
        return;
    };
    if std::env::var_os(WIDTH).is_none() {
        let mut again = std::process::Command::new(std::env::current_exe().unwrap());
        let ran = again.args(["--exact", "subgroups_of_16"]).env(WIDTH, "512").output().unwrap();
        let report = String::from_utf8_lossy(&ran.stdout);
        return assert!(ran.status.success() && report.contains("1 passed"), "{report}");
    }
    assert_eq!(adapter.caps().subgroup_widths, Some((16, 16)));
    harness::check(&subjects::subgroup_tier(&adapter), &decoder::reductions());
}

/// Too slow for a software driver, so it is run by hand on real GPUs.
#[test]
#[ignore = "needs a real GPU"]
fn real_dimensions() {
    harness::check(&subjects::gpus(), &decoder::real_dimensions());
}

#[test]
#[ignore = "needs a real GPU"]
fn real_dimensions_of_experts() {
    harness::check(&subjects::gpus(), &experts::real_dimensions());
}

#[test]
#[ignore = "needs a real GPU"]
fn real_dimensions_in_slots() {
    harness::check(&subjects::gpus(), &slots::real_dimensions());
}

#[test]
#[ignore = "needs a real GPU"]
fn real_dimensions_in_the_library() {
    library::check_on_the_gpu(Table::Calls(cases::real::real_dimensions));
}
