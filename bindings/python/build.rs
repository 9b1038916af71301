//! Names the module, so that the backend finds the loaded copy wherever the package is installed.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,liboutrigger-python.so");
    println!("cargo::rerun-if-changed=build.rs");
}
