//! The linker's options. As RUSTFLAGS they would be lost whenever a user sets that variable.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let system = std::env::var("CARGO_CFG_TARGET_OS").unwrap_or_default();
    if system == "linux" || system == "android" {
        // Else the library exports its crates' C functions, which an app's own llguidance could be confused with.
        println!("cargo::rustc-link-arg-cdylib=-Wl,--exclude-libs,ALL");
    }
    if system == "android" {
        // Phones with 16 KB pages load nothing that is aligned for 4 KB ones.
        println!("cargo::rustc-link-arg=-Wl,-z,max-page-size=16384");
    }
}
