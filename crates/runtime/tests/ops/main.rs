//! Every op, weight type and tier against the CPU reference, on odd sizes and with poisoned memory.

mod cases;
mod harness;
mod random;
mod sampling;
mod subjects;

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
    heads: crate::cases::heads,
    attention: crate::cases::attention,
    sampling: crate::sampling::cases,
}

/// Too slow for a software driver, so it is run by hand on real GPUs.
#[test]
#[ignore = "needs a real GPU"]
fn real_dimensions() {
    harness::check(&subjects::gpus(), cases::real_dimensions());
}
