//! Names the shared library by its ABI, which `install` reads back.

/// Raised only by a change that breaks programs built against an earlier header.
const ABI: u32 = 0;

fn main() {
    // Cargo would pass `rustc-link-arg-cdylib` on to the Python module, which contains this crate.
    println!("cargo::rustc-link-arg=-Wl,-soname,liboutrigger.so.{ABI}");
    println!("cargo::rerun-if-changed=build.rs");
}
