//! The tables of cases. One that is listed at the end becomes a test for every subject.

pub mod arrays;
pub mod decoder;
pub mod experts;
pub mod grid;
pub mod linear;
pub mod real;
pub mod sampling;
pub mod slots;

use crate::harness::Table;

/// Defines, for each list of tables, a macro that makes a test of each. Its argument checks a table.
macro_rules! tables {
    ($($tests:ident { $($kind:ident($module:ident::$name:ident),)+ })+) => {$(
        macro_rules! $tests {
            ($check:expr) => {$(
                #[test]
                fn $name() {
                    let check: fn(crate::harness::Table) = $check;
                    check(crate::harness::Table::$kind(crate::cases::$module::$name));
                }
            )+};
        }
    )+

    #[cfg_attr(not(target_os = "linux"), allow(dead_code))]
    pub const TABLES: &[(&str, Table)] = &[$($((stringify!($name), Table::$kind($module::$name)),)+)+];
    };
}

tables! {
    test_graphs {
        Graphs(decoder::rows),
        Graphs(decoder::weight_types),
        Graphs(decoder::products),
        Graphs(decoder::heads),
        Graphs(decoder::attention),
        Graphs(decoder::attention_settings),
        Graphs(decoder::quantized_cache),
        Graphs(experts::experts),
        Graphs(linear::linear_options),
        Graphs(linear::fused),
        Graphs(sampling::sampling),
        Graphs(slots::slots),
        Graphs(arrays::arrays),
        Graphs(arrays::settings_over_tensors),
    }
    test_calls {
        Calls(grid::arithmetic),
        Calls(grid::activations),
        Calls(grid::moves),
        Calls(grid::rotations),
        Calls(grid::embedding),
        Calls(grid::softmax),
        Calls(grid::norms),
        Calls(grid::group_norm),
        Calls(grid::gemm),
        Calls(grid::gemm_of_one_row),
        Calls(grid::linear),
        Calls(grid::linear_of_few_rows),
        Calls(grid::linear_of_blocks),
        Calls(grid::conv2d),
        Calls(grid::attention_over_tensors),
        Calls(grid::attention_of_few_queries),
    }
}
