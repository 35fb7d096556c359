//! Expands the fixtures and prints their folder, for tests in other languages.

fn main() {
    println!("{}", pewter_testing::fixtures().display());
}
