//! The lines of a file, and faults at a place in them.

use alloc::borrow::Cow;
use alloc::format;
use alloc::string::{String, ToString};
use core::fmt;

use encoding_rs::UTF_8;
use memchr::{memchr, memchr2};

/// A fault at one place in a file. Lines and columns count from 1, and columns are characters.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{line}:{column}: {cause}")]
pub struct Diagnostic {
    pub line: u32,
    pub column: u32,
    pub cause: String,
}

impl Diagnostic {
    #[cold]
    pub(super) fn new(line: u32, column: u32, cause: impl fmt::Display) -> Self {
        Self { line, column, cause: cause.to_string() }
    }
}

/// Displays a user's text in backquotes, cut short, with invisible characters spelt out.
#[derive(Clone, Copy, Debug)]
pub struct Quoted<'a>(pub &'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut characters = self.0.chars();
        f.write_str("`")?;
        characters.by_ref().take(64).try_for_each(|c| match c {
            '"' | '\'' | '\\' => write!(f, "{c}"),
            _ => write!(f, "{}", c.escape_debug()),
        })?;
        f.write_str(if characters.next().is_some() { "...`" } else { "`" })
    }
}

/// Decodes UTF-8, or UTF-16 that has a byte-order mark. Any other byte becomes U+FFFD, which the
/// parsers accept only in a comment.
pub fn decode(bytes: &[u8]) -> Cow<'_, str> {
    UTF_8.decode(bytes).0
}

/// Splits at LF, CRLF and CR. Joining two files leaves a byte-order mark at the start of a line.
pub fn split_lines(text: &str) -> impl Iterator<Item = &str> {
    let mut rest = text;
    core::iter::from_fn(move || {
        let end = memchr2(b'\n', b'\r', rest.as_bytes()).unwrap_or(rest.len());
        let (line, ending) = Some(rest).filter(|rest| !rest.is_empty())?.split_at(end);
        rest = ending.strip_prefix("\r\n").or(ending.get(1..)).unwrap_or_default();
        Some(line.trim_start_matches('\u{feff}'))
    })
}

/// As [`str::split_once`] with an ASCII character, but several times quicker on a short line.
#[inline]
pub(super) fn split_once(text: &str, separator: u8) -> Option<(&str, &str)> {
    memchr(separator, text.as_bytes()).map(|at| (&text[..at], &text[at + 1..]))
}

/// One line without its `#` comment. All but its spaces are ASCII.
#[derive(Clone, Copy, Debug)]
pub(super) struct Line<'a> {
    pub number: u32,
    pub text: &'a str,
}

impl<'a> Line<'a> {
    /// The lines of `text` that hold more than spaces and a comment.
    pub fn all(text: &'a str) -> impl Iterator<Item = Result<Self, Diagnostic>> {
        let lines = split_lines(text).zip(1..).map(|(whole, number)| Self::new(number, whole));
        lines.filter(|line| !line.as_ref().is_ok_and(|line| line.text.is_empty()))
    }

    fn new(number: u32, whole: &'a str) -> Result<Self, Diagnostic> {
        // One pass with no early exit, which the compiler vectorises, clears nearly every line.
        let is_special = |byte: u8| byte.cast_signed() <= 0 || byte == b'#';
        if !whole.bytes().fold(false, |found, byte| found | is_special(byte)) {
            return Ok(Self { number, text: whole.trim_end() });
        }
        // A NUL is refused even in a comment, since the rest of the file cannot be trusted either.
        if let Some(at) = memchr(0, whole.as_bytes()) {
            let cause = "a NUL character: the file is UTF-16 without a byte-order mark, is UTF-32, \
                         mixes encodings or is not text; save it as UTF-8";
            return Err(Self { number, text: whole }.fault(&whole[at..], cause));
        }
        let text = split_once(whole, b'#').map_or(whole, |(text, _)| text).trim_end();
        let line = Self { number, text };
        if text.is_ascii() {
            return Ok(line);
        }
        let rest = text.trim_start_matches(|c: char| c.is_ascii() || c.is_whitespace());
        let cause = match rest.chars().next() {
            None => return Ok(line),
            Some('\u{fffd}') => "this is neither UTF-8 nor UTF-16; save the file as UTF-8".into(),
            Some(c) => {
                format!("`{}` (U+{:04X}) is not an ASCII character", c.escape_debug(), c as u32)
            }
        };
        Err(line.fault(rest, cause))
    }

    /// The column where `part`, a slice of this line, begins.
    pub fn column(&self, part: &str) -> u32 {
        let before = &self.text[..part.as_ptr().addr() - self.text.as_ptr().addr()];
        before.chars().count() as u32 + 1
    }

    /// A fault that begins where `part`, a slice of this line, does.
    pub fn fault(&self, part: &str, cause: impl fmt::Display) -> Diagnostic {
        Diagnostic::new(self.number, self.column(part), cause)
    }

    /// The empty slice after the last character.
    pub fn end(&self) -> &'a str {
        &self.text[self.text.len()..]
    }
}
