//! Names the shared library by its ABI, which `install` reads back.

/// Raised only by a change that breaks programs built against an earlier header.
const ABI: u32 = 0;

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,liboutrigger.so.{ABI}");
    println!("cargo::rerun-if-changed=build.rs");
}
