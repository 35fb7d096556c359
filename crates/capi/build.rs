//! Gives the shared library the name that programs load it by. `scripts/install-c` installs it under that.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let target = |key: &str| std::env::var(format!("CARGO_CFG_TARGET_{key}")).unwrap_or_default();
    if target("VENDOR") == "apple" {
        println!("cargo::rustc-link-arg-cdylib=-Wl,-install_name,@rpath/libpewter.1.dylib");
    } else if target("FAMILY") == "unix" {
        // Its worker threads outlive every handle, so `dlclose` must not unmap their code.
        println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libpewter.so.1,-z,nodelete");
        // llguidance has a C API of its own, which would be exported too.
        println!("cargo::rustc-link-arg-cdylib=-Wl,--exclude-libs,ALL");
    }
}
