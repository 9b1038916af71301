use std::ffi::c_char;

/// The header's version. Compare it with the library's `outrigger_version()`.
pub const OUTRIGGER_VERSION_MAJOR: u32 = 0;
pub const OUTRIGGER_VERSION_MINOR: u32 = 1;
pub const OUTRIGGER_VERSION_PATCH: u32 = 0;
pub const OUTRIGGER_VERSION: u32 =
    OUTRIGGER_VERSION_MAJOR * 1_000_000 + OUTRIGGER_VERSION_MINOR * 1000 + OUTRIGGER_VERSION_PATCH;

/// The library's version, as major * 1000000 + minor * 1000 + patch.
#[unsafe(no_mangle)]
pub extern "C" fn outrigger_version() -> u32 {
    OUTRIGGER_VERSION
}

/// The same as text, such as "1.2.3".
#[unsafe(no_mangle)]
pub extern "C" fn outrigger_version_string() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Whether the library was built with RDMA. Such a build also runs where libibverbs is missing.
#[unsafe(no_mangle)]
pub extern "C" fn outrigger_has_rdma() -> bool {
    cfg!(feature = "verbs-dlopen")
}
