//! Expands the image models that its arguments name, and prints their paths, for tests in other languages.

fn main() {
    for name in std::env::args().skip(1) {
        println!("{}", pewter_testing::image_model(&name).display());
    }
}
