//! Every op, weight type and tier against the CPU reference, on odd sizes and with poisoned memory.

#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
mod arrays;
mod cases;
mod exact;
mod fast_math;
mod harness;
mod linear;
#[cfg(target_os = "linux")]
mod msl;
mod networks;
mod random;
mod sampling;
mod slots;
mod subjects;
mod transfers;
mod trust;
mod tuning;

macro_rules! tables {
    ($($name:ident: $cases:path,)+) => {
        mod cpu {
            $(#[test]
            fn $name() {
                crate::harness::check(&crate::subjects::cpus(), $cases());
            })+
        }

        mod gpu {
            $(#[test]
            fn $name() {
                crate::harness::check(&crate::subjects::gpus(), $cases());
            })+
        }
    };
}

tables! {
    rows: crate::cases::rows,
    weight_types: crate::cases::weight_types,
    products: crate::cases::products,
    linear_options: crate::linear::options,
    fused: crate::linear::fused,
    heads: crate::cases::heads,
    attention: crate::cases::attention,
    attention_settings: crate::cases::attention_settings,
    arrays_attention: crate::arrays::attention_settings,
    quantized_cache: crate::cases::quantized_cache,
    sampling: crate::sampling::cases,
    slots: crate::slots::cases,
}

#[test]
fn matrices_larger_than_a_buffer_are_split() {
    harness::check(&subjects::with_small_buffers(), cases::pieces());
    harness::check(&subjects::with_small_buffers(), linear::options_in_pieces());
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
    harness::check(&subjects::subgroup_tier(&adapter), cases::reductions());
}

/// Too slow for a software driver, so it is run by hand on real GPUs.
#[test]
#[ignore = "needs a real GPU"]
fn real_dimensions() {
    harness::check(&subjects::gpus(), cases::real_dimensions());
}

#[test]
#[ignore = "needs a real GPU"]
fn real_dimensions_in_slots() {
    harness::check(&subjects::gpus(), slots::real_dimensions());
}
