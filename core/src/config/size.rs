//! Sizes in bytes.

use core::fmt;

/// Why text is not a size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SizeError {
    /// It is not a whole number with a known unit.
    Malformed,
    /// It does not fit in 64 bits.
    TooLarge,
}

impl fmt::Display for SizeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Malformed => "a size is a whole number of bytes, or of K, M or G, such as 16M",
            Self::TooLarge => "a size must be less than 2^64 bytes",
        })
    }
}

impl core::error::Error for SizeError {}

/// Reads `4096`, `64K`, `16M` or `1G`. Units are powers of 1024, also when spelt `MB` or `MiB`.
pub fn parse_size(text: &str) -> Result<u64, SizeError> {
    const UNITS: [&[&str]; 4] =
        [&["", "B"], &["K", "KB", "KiB"], &["M", "MB", "MiB"], &["G", "GB", "GiB"]];
    let text = text.trim();
    let (digits, unit) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    let is_unit = |name: &&str| name.eq_ignore_ascii_case(unit.trim_start());
    let power = UNITS.iter().position(|names| names.iter().any(is_unit));
    let power = power.filter(|_| !digits.is_empty()).ok_or(SizeError::Malformed)?;
    let number: u64 = digits.parse().map_err(|_| SizeError::TooLarge)?;
    number.checked_mul(1 << (10 * power)).ok_or(SizeError::TooLarge)
}
