//! Lays the program out for QEMU's `virt` board.

fn main() {
    println!("cargo::rerun-if-changed=virt.ld");
    println!("cargo::rustc-link-arg-bins=-T{}/virt.ld", env!("CARGO_MANIFEST_DIR"));
}
